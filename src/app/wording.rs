//! The library's messages name flags. Here they come to name controls.

use super::controls::{Control, Group};

/// What the app has in another form than a control.
const PHRASES: [(&str, &str); 6] = [
    ("export --format hf", "an export as “Hugging Face folder”"),
    ("--format hf", "“Hugging Face folder”"),
    ("--format gguf", "“GGUF”"),
    ("`tilegrad data`", "the Data step"),
    ("; --out names a folder", ", where a folder is needed"),
    (
        "name those to use with --prompt-field and --reply-field, a list of messages with --reply-field alone, or a document with --text-field",
        "under “Columns”, mark a “Prompt” and a “Reply”, a list of messages as “Reply” alone, or a document as “Text”",
    ),
];

/// The flag that a word is, and what follows it.
fn flag_in(word: &str) -> Option<(&str, &str)> {
    let name = word.strip_prefix("--").filter(|name| name.starts_with(|c: char| c.is_ascii_lowercase()))?;
    Some(name.split_at(name.find(|c: char| !c.is_ascii_alphanumeric() && c != '-').unwrap_or(name.len())))
}

/// A sentence, without any remedy that only the command line has. `group` is that of the controls in use.
pub(super) fn for_people(message: &str, group: Group) -> String {
    let message = PHRASES.iter().fold(message.to_owned(), |message, (from, to)| message.replace(from, to));
    let has_controls =
        |clause: &str| clause.split(' ').filter_map(flag_in).all(|(flag, _)| Control::of_flag(flag, group).is_some());
    let clauses = message.split("; ").enumerate().filter(|&(index, clause)| index == 0 || has_controls(clause));
    sentence(&Vec::from_iter(clauses.map(|(_, clause)| with_labels(clause, group))).join("; "))
}

fn with_labels(clause: &str, group: Group) -> String {
    let mut words: Vec<String> = Vec::new();
    for word in clause.split(' ') {
        let Some((control, rest)) = flag_in(word).and_then(|(flag, rest)| Some((Control::of_flag(flag, group)?, rest)))
        else {
            words.push(word.to_owned());
            continue;
        };
        // Settings in a row, as in `--batch-size 1 --recompute`.
        if let [.., label, value] = &mut words[..]
            && label.ends_with('”')
            && value.parse::<f64>().is_ok()
        {
            value.push(',');
        }
        words.push(format!("“{}”{rest}", control.label));
    }
    words.join(" ")
}

fn sentence(text: &str) -> String {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    // A file's name stays as it is.
    let is_word = text.split(' ').next().is_some_and(|word| word.chars().all(|c| c.is_ascii_lowercase()));
    let first = if is_word { first.to_uppercase() } else { first.to_owned() };
    crate::progress::printable(&format!("{first}{}.", rest.trim_end_matches('.')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_labels_and_names_stay() {
        for (message, expected) in [
            ("--steps must be from 1 to 9", "“Steps” must be from 1 to 9."),
            (
                "it needs more; it would fit with --batch-size 1 --grad-accum 4 --recompute",
                "It needs more; it would fit with “Batch size” 1, “Batches a step” 4, “Recompute”.",
            ),
            ("a--lr.txt is full; continue with: tilegrad train --resume a", "a--lr.txt is full."),
        ] {
            assert_eq!(for_people(message, Group::Training), expected);
        }
        assert_eq!(for_people("lower --weights", Group::Exporting), "Lower “Weights”.");
    }

    /// A new flag in a message must get a control, or be listed here.
    #[test]
    fn every_flag_that_the_library_names_has_a_control_or_is_left_out() {
        let left_out = [
            "adapter",
            "beta",
            "chat",
            "choices-field",
            "config",
            "features",
            "format",
            "generate",
            "gpu-limits",
            "kernel",
            "lora",
            "max-disk",
            "merge",
            "min-p",
            "repetition-penalty",
            "resume",
            "stop",
            "threads",
        ];
        let folders = ["backend", "formats", "data", "model", "generate", "evaluate", "train"];
        let files = folders.iter().flat_map(|folder| walkdir::WalkDir::new(format!("src/{folder}"))).flatten();
        let source = String::from_iter(files.filter_map(|file| std::fs::read_to_string(file.path()).ok()));
        let flags = Vec::from_iter(source.split([' ', '"']).filter_map(flag_in).map(|(flag, _)| flag));
        let unknown = |flag: &&&str| Control::of_flag(flag, Group::Picked).is_none() && !left_out.contains(flag);
        assert!(flags.len() > 100);
        assert_eq!(Vec::from_iter(flags.iter().filter(unknown)), [&""; 0]);
    }
}
