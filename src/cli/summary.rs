//! What `train` says at its end: how the run went, and what to do with it.

use crate::Event;
use std::path::Path;

/// What the commands that follow a run need to know of it.
pub(super) struct Outlook<'a> {
    pub folder: Option<&'a Path>,
    pub is_chat: bool,
    pub has_pairs: bool,
    /// Whether it was tuned from another model, and whether it has held-out data in files.
    pub has_base: bool,
    pub has_held_out: bool,
    pub system: Option<&'a str>,
    pub fits_gguf: bool,
}

/// A word as a shell takes it.
pub(super) fn quoted(word: &str) -> String {
    if cfg!(windows) {
        // A backslash escapes nothing there.
        return if word.contains(' ') { format!("\"{word}\"") } else { word.to_owned() };
    }
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

/// If the run overfitted, or did more harm than good.
pub(super) fn warning(done: &Event) -> Option<String> {
    let Event::Done { overfitted: true, loss_before, best_loss: Some(best), best_step: Some(step), .. } = *done else {
        return None;
    };
    Some(match loss_before.is_some_and(|before| before < best) {
        true => "the validation loss is higher than before training, so the model overfitted or diverged; try a lower --lr or more data".to_owned(),
        false => format!("the validation loss has risen since step {step}, so the model overfitted; take --checkpoint best, or train with --patience, fewer steps or more data"),
    })
}

pub(super) fn lines(done: &Event, outlook: &Outlook) -> Vec<String> {
    let Event::Done { stopped_early, loss_before, best_loss, best_step, last_loss, .. } = *done else {
        return Vec::new();
    };
    let losses = [
        loss_before.map(|loss| format!("{loss:.4} before")),
        best_loss.zip(best_step).map(|(loss, step)| format!("{loss:.4} at best (step {step})")),
        last_loss.map(|loss| format!("{loss:.4} last")),
    ];
    let losses = Vec::from_iter(losses.into_iter().flatten()).join(", ");
    let mut lines =
        vec![("loss", if losses.is_empty() { "not validated".to_owned() } else { losses + ", on held-out data" })];
    lines.extend(warning(done).map(|warning| ("warning", warning)));
    if stopped_early {
        lines.push(("note", "its --patience ran out; --resume with a higher one, or 0, goes on".to_owned()));
    }
    match outlook.folder {
        Some(folder) => lines.extend(commands(folder, outlook, best_loss < last_loss)),
        None => lines.push(("run", "not saved, since there was no --out".to_owned())),
    }
    lines.into_iter().map(|(label, text)| format!("{label:8}{text}")).collect()
}

fn commands(folder: &Path, outlook: &Outlook, takes_best: bool) -> [(&'static str, String); 4] {
    let only_if = |applies: bool, flags: &'static str| if applies { flags } else { "" };
    let path = folder.to_string_lossy();
    // Otherwise the name would be taken for a flag.
    let model = quoted(&format!("{}{path}", only_if(path.starts_with('-'), "./")));
    let model = format!("--model {model}{}", only_if(takes_best, " --checkpoint best"));
    let judge = [
        only_if(!outlook.has_held_out, " --data TEST_FILE"),
        only_if(outlook.is_chat && !outlook.has_pairs, " --generate"),
        only_if(outlook.has_base, " --against base"),
    ];
    let system = outlook.system.map_or(String::new(), |text| format!(" --system={}", quoted(text)));
    let talk =
        if outlook.is_chat { format!("chat {model}{system}") } else { format!("generate {model} --prompt \"The\"") };
    let name = folder.file_name().map_or("model".into(), |name| name.to_string_lossy());
    let name = name.trim_start_matches('-');
    let export = match outlook.fits_gguf {
        true => format!("gguf --weights q8 --out {}", quoted(&format!("{name}.gguf"))),
        false => format!("hf --out {}", quoted(&format!("{name}-hf"))),
    };
    [
        ("run", path.to_string()),
        ("judge", format!("tilegrad eval {model}{}", judge.concat())),
        ("talk", format!("tilegrad {talk}")),
        ("export", format!("tilegrad export {model} --format {export}")),
    ]
}
