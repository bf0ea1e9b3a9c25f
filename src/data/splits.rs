//! Which files of a folder are for training, validation and testing, going by their names.

use super::containers::{extension, is_named_as_records};
use regex::Regex;
use std::collections::BTreeSet;
use std::sync::LazyLock;

/// A run of letters, or a part of one in camel case.
static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\p{Lu}?\p{Ll}+|\p{Lu}+").expect("it is valid"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Split {
    Training,
    Validation,
    Test,
}

fn words(path: &str) -> impl Iterator<Item = String> {
    WORD.find_iter(path).map(|word| word.as_str().to_lowercase())
}

impl Split {
    /// The words are those of Hugging Face's `datasets`, alone or as in `testset`.
    fn of_word(word: &str) -> Option<Self> {
        match ["dataset", "set", "data", "split"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word) {
            "train" | "training" => Some(Self::Training),
            "validation" | "valid" | "dev" | "val" => Some(Self::Validation),
            "test" | "testing" | "eval" | "evaluation" => Some(Self::Test),
            _ => None,
        }
    }

    /// What the first such word of a path names.
    pub(super) fn of(path: &str) -> Option<Self> {
        words(path).find_map(|word| Self::of_word(&word))
    }

    /// The same for several paths. A word that they share, as `code_eval_train` and `code_eval_test` do, counts last.
    pub(super) fn of_each(paths: &[&str]) -> Vec<Option<Self>> {
        let naming: Vec<Vec<_>> =
            paths.iter().map(|path| words(path).filter(|word| Self::of_word(word).is_some()).collect()).collect();
        let named = naming.iter().filter(|words| !words.is_empty()).map(BTreeSet::from_iter);
        let shared = named.reduce(|shared, own| &shared & &own).unwrap_or_default();
        let split = |words: &Vec<String>| Self::of_word(words.iter().min_by_key(|word| shared.contains(word))?);
        naming.iter().map(split).collect()
    }
}

/// Whether a file of this name describes a dataset, and is no part of it.
pub(super) fn is_description(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path).to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    ["readme", "license", "licence", "citation", "dataset_info", "dataset_infos", "dataset_dict"].contains(&stem)
        || ["dataset-metadata.json", "state.json"].contains(&name.as_str())
}

/// Whether a folder with these files is mostly records. Notes and source code have some JSON among them too.
pub(super) fn is_dataset(paths: &[&str]) -> bool {
    let (records, others): (Vec<&str>, _) =
        paths.iter().filter(|path| !is_description(path)).partition(|path| is_named_as_records(path));
    !records.is_empty() && records.len() >= others.len()
}

/// Those that are named for validation or testing.
pub(super) fn held_out<'a>(paths: &[&'a str]) -> Vec<&'a str> {
    let named = paths.iter().zip(Split::of_each(paths));
    named.filter(|(_, split)| split.is_some_and(|split| split != Split::Training)).map(|(&path, _)| path).collect()
}

fn is_named_as_data(path: &str) -> bool {
    is_named_as_records(path) || ["txt", "bin"].contains(&extension(path).as_str())
}

/// Whether, near the top, a training file and a held-out one are named alike but for that and for numbers.
fn has_twins(files: &[(&str, Option<Split>)]) -> bool {
    let rests = |is_training: bool| -> BTreeSet<Vec<_>> {
        let named = files.iter().filter(|(_, split)| split.is_some_and(|s| (s == Split::Training) == is_training));
        let near = named.filter(|(path, _)| is_named_as_data(path) && path.matches(['/', '\\']).count() < 2);
        near.map(|(path, _)| words(path).filter(|word| Split::of_word(word).is_none()).collect()).collect()
    };
    !rests(true).is_disjoint(&rests(false))
}

/// The split of each of a folder's files, given by their paths within it. A file of none is left out.
/// `None` if the folder is not split: one page of many notes may well be called "test".
pub(super) fn assign(paths: &[&str]) -> Option<Vec<Option<Split>>> {
    let files: Vec<_> = paths.iter().copied().zip(Split::of_each(paths)).collect();
    let are_all_named = files.iter().all(|(path, split)| split.is_some() || is_description(path));
    let (is_dataset, has_twins) = (is_dataset(paths), has_twins(&files));
    let is_data = |path: &str| {
        !is_description(path)
            && (are_all_named || (is_dataset && is_named_as_records(path)) || (has_twins && is_named_as_data(path)))
    };
    let has_training = files.iter().any(|&(path, split)| is_data(path) && split == Some(Split::Training));
    let unnamed = (!has_training).then_some(Split::Training);
    let splits: Vec<_> = files.iter().map(|&(path, split)| split.or(unnamed).filter(|_| is_data(path))).collect();
    let first = splits.iter().flatten().next()?;
    splits.iter().flatten().any(|other| other != first).then_some(splits)
}

/// The split that serves where `wanted` is asked for. What is held out never serves for training.
pub(super) fn serving(wanted: Split, splits: &[Option<Split>]) -> Option<Split> {
    let order: &[_] = match wanted {
        Split::Training => &[Split::Training],
        Split::Validation => &[Split::Validation, Split::Test],
        Split::Test => &[Split::Test, Split::Validation],
    };
    order.iter().copied().find(|&split| splits.contains(&Some(split)))
}
