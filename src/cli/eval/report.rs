//! What `eval` prints, and its file of predictions.

use crate::Result;
use crate::cli::Out;
use crate::error::error;
use crate::evaluate::{Marks, Prediction, Scores};
use crate::files::{AtomicFile, Sink};
use crate::formats::run_folder::check_replaceable;
use crate::progress::{ends, json_line};
use serde_json::{Value, json};
use std::io::{BufRead, Read};
use std::path::Path;

/// Examples that are shown of those that got better, and of those that got worse.
const SHOWN: usize = 3;

/// A model's name, and its marks.
type Named<'a> = (&'a str, Marks);

/// With `is_paired`, the two models had the same examples.
pub(super) fn print(out: Out, (name, own): &Named, other: Option<&Named>, is_paired: bool) -> Result<()> {
    let Some((other_name, other)) = other else { return out.result(&own.scores, line(&own.scores)) };
    let difference = own.against(other).filter(|_| is_paired);
    let pairs = own.predictions.iter().zip(&other.predictions).enumerate();
    let changed: Vec<_> = pairs.filter(|(_, (own, other))| own.correct != other.correct).collect();

    let mut json = json!(own.scores);
    (json["against"], json["difference"]) = (json!(other.scores), json!(difference));
    (json["model"], json["against"]["model"]) = (json!(name), json!(other_name));
    let indexed = |&(index, (own, other)): &(usize, _)| {
        let mut json = beside(own, Some(other));
        json["index"] = json!(index);
        json
    };
    json["changed"] = changed.iter().map(indexed).collect();

    let width = name.chars().count().max(other_name.chars().count());
    let mut lines = vec![
        format!("{name:width$}  {}", line(&own.scores)),
        format!("{other_name:width$}  {}", line(&other.scores)),
        own.scores.verdict(name, difference.as_ref()),
    ];
    for (is_better, how) in [(true, "better"), (false, "worse")] {
        for (index, (own, other)) in changed.iter().filter(|(_, (own, _))| own.correct == is_better).take(SHOWN) {
            let width = width.max("reference".len());
            let texts = [&own.prompt, &own.reference, &own.prediction, &other.prediction];
            lines.push(format!("\nExample {}, {how}:", index + 1));
            for (label, text) in ["prompt", "reference", name, other_name].into_iter().zip(texts) {
                lines.push(format!(
                    "  {label:width$}  {}",
                    ends(text.trim()).replace('\n', &format!("\n    {:width$}", ""))
                ));
            }
        }
    }
    out.result(&json, lines.join("\n"))
}

fn line(scores: &Scores) -> String {
    let percent = |fraction: f64| format!("{:.1}%", 100.0 * fraction);
    let share = |fraction, correct, examples, [low, high]: [f64; 2]| {
        format!("{} ({correct} of {examples}; 95% interval {} to {})", percent(fraction), percent(low), percent(high))
    };
    match *scores {
        Scores::Loss(found) => {
            format!("loss {:.4}  perplexity {:.2}  on {} tokens", found.loss, found.perplexity, found.tokens)
        }
        Scores::Preferences { accuracy, correct, examples, interval, lead, of_chosen } => {
            let share = share(accuracy, correct, examples, interval);
            format!("chosen reply likelier in {share}  lead {lead:.2}  its loss {:.4}", of_chosen.loss)
        }
        Scores::Answers { exact_match, correct, examples, interval, f1, cut } => {
            let cut = if cut > 0 { format!("  {cut} cut off by --max-tokens") } else { String::new() };
            format!("exact match {}  F1 {f1:.3}{cut}", share(exact_match, correct, examples, interval))
        }
        Scores::Choices { acc, acc_norm, correct, examples, interval, .. } => {
            format!("acc {}  acc_norm {}", share(acc, correct, examples, interval), percent(acc_norm))
        }
    }
}

fn beside(own: &Prediction, other: Option<&Prediction>) -> Value {
    let mut json = json!(own);
    if let Some(other) = other {
        (json["against_prediction"], json["against_correct"]) = (json!(other.prediction), json!(other.correct));
    }
    json
}

/// Fails now if the file could not be written afterwards. Earlier predictions may be replaced without asking.
pub(super) fn check_predictions_file(path: &Path, overwrite: bool) -> Result<()> {
    let first_line = || std::io::BufReader::new(std::fs::File::open(path).ok()?.take(64 << 20)).lines().next()?.ok();
    let first = path.is_file().then(first_line).flatten().and_then(|line| serde_json::from_str::<Value>(&line).ok());
    let is_ours = first.is_some_and(|first| {
        let has = |name: &str| first.get(name).is_some();
        ["prompt", "reference", "prediction", "correct"].into_iter().all(has)
            && (has("finish_reason") || has("correct_norm"))
    });
    check_replaceable(&[path.to_owned()], overwrite || is_ours)?;
    AtomicFile::create(path).map(drop)
}

pub(super) fn write_predictions(path: &Path, own: &Marks, other: Option<&Marks>) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    for (index, prediction) in own.predictions.iter().enumerate() {
        let line = json_line(&beside(prediction, other.map(|other| &other.predictions[index])));
        file.write(line.map_err(|cause| error!(Io, "cannot write JSON: {cause}"))?.as_bytes())?;
    }
    file.commit()
}
