//! How a request's data was read, and what of it would be learned: what `tilegrad data` shows, and a line of the plan.

use super::Request;
use super::selection::Selection;
use crate::data::{Reading, Window};
use crate::error::ensure;
use crate::model::load::FoundModel;
use crate::progress::listed;
use crate::{Dataset, Progress, Result, Tokenizer, TrainOptions};
use ahash::{AHashSet, RandomState};
use indicatif::HumanCount;
use serde::Serialize;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hasher};

/// What became of the rows, in training and validation together.
#[derive(Serialize)]
pub(crate) struct Counts {
    pub container: String,
    pub shape: String,
    pub unused_fields: BTreeSet<String>,
    pub rows: u64,
    pub kept: u64,
    /// Rows that could not be read.
    pub skipped: u64,
    /// Rows that have no reply within the sequence length.
    pub without_reply: u64,
    /// Kept rows that lose some of their replies to that length.
    pub cut: u64,
    /// Of the tokens that the model sees.
    pub learned_share: f64,
    /// Rows of validation that training has too. Running text is searched for them only in a survey.
    pub repeated: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct Survey {
    #[serde(flatten)]
    pub counts: Counts,
    /// What is wrong with the first rows that were skipped.
    pub problems: Vec<String>,
    pub seq_len: usize,
    pub tokens: u64,
    pub validation_tokens: u64,
    /// Unless it is running text.
    pub examples: Option<u64>,
    pub validation_examples: Option<u64>,
    /// In tokens, of examples before they are cut, or of documents.
    pub lengths: Lengths,
    pub samples: Vec<Vec<Stretch>>,
    /// Of preferences: the other side of each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rejected: Vec<Vec<Stretch>>,
}

#[derive(Serialize)]
pub(crate) struct Lengths {
    pub min: usize,
    pub median: usize,
    pub p90: usize,
    pub p99: usize,
    pub max: usize,
}

/// Tokens in a row that are all learned, or all not.
#[derive(Serialize, serde::Deserialize)]
pub(crate) struct Stretch {
    pub text: String,
    pub tokens: Vec<u32>,
    pub learned: bool,
}

impl Counts {
    pub(super) fn of(selection: &Selection) -> Self {
        let Selection { training, validation, fitted, readings, .. } = selection;
        let names = |of: fn(&Reading) -> &BTreeSet<&'static str>| {
            Vec::from_iter(readings.iter().flat_map(of).copied().collect::<BTreeSet<_>>()).join(" and ")
        };
        let is_text = training.example_count().is_none();
        let skipped = readings.iter().map(|reading| reading.skipped).sum();
        let rows = if is_text {
            readings.iter().map(|reading| reading.rows).sum()
        } else {
            fitted.kept_rows + fitted.dropped_rows + skipped
        };
        let (targets, tokens) = [training]
            .into_iter()
            .chain(validation)
            .flat_map(Dataset::rows)
            .flatten()
            .fold((0, 0), |(targets, tokens), example| (targets + example.targets, tokens + example.len()));
        Self {
            container: names(|reading| &reading.containers),
            shape: names(|reading| &reading.shapes),
            unused_fields: readings.iter().flat_map(|reading| reading.unused_fields.clone()).collect(),
            rows,
            kept: rows - skipped - fitted.dropped_rows,
            skipped,
            without_reply: fitted.dropped_rows,
            cut: fitted.cut_rows,
            learned_share: if is_text { 1.0 } else { targets as f64 / tokens.max(1) as f64 },
            repeated: validation
                .as_ref()
                .filter(|_| !is_text)
                .map(|validation| repeated([training, validation], Dataset::rows)),
        }
    }
}

/// The line in a plan.
impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.container.is_empty() {
            write!(f, "{} as {}: ", self.container, self.shape)?;
        }
        let [kept, skipped, cut] = [self.kept, self.skipped + self.without_reply, self.cut].map(HumanCount);
        write!(
            f,
            "rows kept {kept}, skipped {skipped}, cut {cut}; {:.0}% of tokens learned",
            100.0 * self.learned_share
        )?;
        if !self.unused_fields.is_empty() {
            write!(f, "; unused fields: {}", listed(&self.unused_fields))?;
        }
        self.repeated
            .filter(|&rows| rows > 0)
            .map_or(Ok(()), |rows| write!(f, "; validation rows also in training: {}", HumanCount(rows)))
    }
}

/// How many of the validation data's rows have the tokens of one of the training data's.
fn repeated<'a, Rows: Iterator<Item: AsRef<[Window]>>>(
    [training, validation]: [&'a Dataset; 2],
    rows: impl Fn(&'a Dataset) -> Rows,
) -> u64 {
    let hashes = |data: &'a Dataset| {
        rows(data).map(move |row| {
            let mut hasher = RandomState::with_seeds(1, 2, 3, 4).build_hasher();
            row.as_ref().iter().flat_map(|window| data.marked(window)).for_each(|(token, _)| hasher.write_u32(token));
            hasher.finish()
        })
    };
    let seen: AHashSet<_> = hashes(training).collect();
    hashes(validation).filter(|hash| seen.contains(hash)).count() as u64
}

impl Survey {
    /// Reads the data as training would, with no need of the model's weights, and shows so many `samples` of it.
    pub fn of(mut request: Request, samples: usize, progress: &Progress) -> Result<Self> {
        let sources = request.find_sources(progress)?;
        let model = request.outline_model(&sources, progress)?;
        ensure!(model.tokenizer.is_some(), Input, "{} has no tokenizer; add its tokenizer.json", request.model);
        let data = request.read(&sources, model.tokenizer.as_ref(), model.architecture.config.context)?;
        Self::of_data(&data, &model, request.options, samples, progress)
    }

    /// `data` is the training data, then any separate validation data.
    pub fn of_data(
        data: &[Dataset],
        model: &FoundModel,
        mut options: TrainOptions,
        samples: usize,
        progress: &Progress,
    ) -> Result<Self> {
        let (tokenizer, context, recipe) = (model.tokenizer()?, model.architecture.config.context, model.recipe());
        ensure!(!data[0].is_empty(), Input, "the data holds no rows and no text");
        let documents = |data| Dataset::documents(data, tokenizer.end_token);
        let lengths = |data| -> Vec<_> {
            match Dataset::example_count(data) {
                Some(_) => {
                    Dataset::rows(data).flatten().flat_map(|example| data.sides(example)).map(Window::len).collect()
                }
                None => documents(data).map(|document| document.len()).collect(),
            }
        };
        let lengths = Lengths::of(data.iter().flat_map(lengths).collect());

        let selection = Selection::new(data.to_vec(), &mut options, context, recipe, 1)?;
        let (Selection { training, validation, seq_len, readings, .. }, mut counts) =
            (&selection, Counts::of(&selection));
        selection
            .check(context)
            .unwrap_or_else(|error| progress.notice(&format!("Training would stop here: {error}.")));
        if let Some(validation) = validation.as_ref().filter(|_| training.example_count().is_none()) {
            counts.repeated = Some(repeated([training, validation], |data| documents(data).map(|document| [document])));
        }
        let windows = [training].into_iter().chain(validation).flat_map(|data| {
            let (count, apart) = data.consecutive(*seq_len);
            (0..count).map(move |index| (data, data.window(index * apart, *seq_len)))
        });
        Ok(Self {
            counts,
            problems: readings.iter().flat_map(|reading| reading.problems.clone()).collect(),
            seq_len: *seq_len,
            tokens: training.len(),
            validation_tokens: validation.as_ref().map_or(0, Dataset::len),
            examples: training.example_count(),
            validation_examples: validation.as_ref().and_then(Dataset::example_count),
            lengths,
            rejected: windows
                .clone()
                .take(samples)
                .filter_map(|(data, window)| Some(stretches(data, data.rejected(&window)?, tokenizer)))
                .collect::<Result<_>>()?,
            samples: windows
                .take(samples)
                .map(|(data, window)| stretches(data, &window, tokenizer))
                .collect::<Result<_>>()?,
        })
    }

    /// For people: each a label, and what was found.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let Counts { container, shape, unused_fields, learned_share, repeated, .. } = &self.counts;
        let Counts { rows, kept, skipped, without_reply, cut, .. } = self.counts;
        let [rows, kept, skipped, without_reply, cut] = [rows, kept, skipped, without_reply, cut].map(HumanCount);
        let Lengths { min, median, p90, p99, max } = self.lengths;
        let amount = |tokens, examples: Option<u64>| {
            let examples = examples.map_or(String::new(), |examples| format!(" in {} examples", HumanCount(examples)));
            format!("{} tokens{examples}", HumanCount(tokens))
        };
        let fates = match self.examples {
            Some(_) => format!(", {without_reply} with no reply in reach; {cut} cut at {} tokens", self.seq_len),
            None => "; none cut, since running text is taken whole".to_owned(),
        };
        let mut lines = vec![("container", container.clone()), ("shape", shape.clone())];
        lines.extend((!unused_fields.is_empty()).then(|| ("unused", listed(unused_fields))));
        lines.push(("rows", format!("{rows}: {kept} kept, {skipped} skipped as bad{fates}")));
        lines.extend(self.problems.iter().map(|problem| ("skipped", problem.clone())));
        lines.extend([
            ("lengths", format!("{min} to {max} tokens; median {median}, 90% within {p90}, 99% within {p99}")),
            ("training", amount(self.tokens, self.examples)),
            ("validation", amount(self.validation_tokens, self.validation_examples)),
            ("learned", format!("{:.1}% of the tokens", 100.0 * learned_share)),
        ]);
        let in_both = |rows| ("repeated", format!("{} rows of validation are also in training", HumanCount(rows)));
        lines.extend(repeated.map(in_both));
        lines
    }
}

impl Lengths {
    fn of(mut lengths: Vec<usize>) -> Self {
        lengths.sort_unstable();
        let at = |percent: usize| {
            lengths.get((lengths.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0)
        };
        Self { min: at(0), median: at(50), p90: at(90), p99: at(99), max: at(100) }
    }
}

fn stretches(data: &Dataset, window: &Window, tokenizer: &Tokenizer) -> Result<Vec<Stretch>> {
    let marked: Vec<_> =
        data.marked(window).enumerate().map(|(index, (token, learned))| (token, learned && index > 0)).collect();
    let (mut stretches, mut stream) = (Vec::<Stretch>::new(), crate::data::TextStream::after(tokenizer, &[])?);
    for part in marked.chunk_by(|a, b| a.1 == b.1) {
        let tokens: Vec<_> = part.iter().map(|&(token, _)| token).collect();
        let text = tokens.iter().map(|&token| stream.push(tokenizer, token)).collect::<Result<_>>()?;
        stretches.push(Stretch { text, tokens, learned: part[0].1 });
    }
    if let Some(last) = stretches.last_mut() {
        last.text += &stream.held(tokenizer)?;
    }
    Ok(stretches)
}
