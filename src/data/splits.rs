//! Which files of a folder are for training, validation and testing, going by their names.

use super::containers::is_named_as_records;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Training,
    Validation,
    Test,
}

impl Split {
    /// The first word of a path that names a split. The words are those of Hugging Face's `datasets`.
    pub(super) fn of(path: &str) -> Option<Self> {
        path.split(|c: char| !c.is_alphabetic()).find_map(|word| match word.to_lowercase().as_str() {
            "train" | "training" => Some(Self::Training),
            "validation" | "valid" | "dev" | "val" => Some(Self::Validation),
            "test" | "testing" | "eval" | "evaluation" => Some(Self::Test),
            _ => None,
        })
    }
}

/// Whether a file of this name describes a dataset, and is no part of it.
pub(super) fn is_description(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path).to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    ["readme", "license", "licence", "citation", "dataset_info", "dataset_infos", "dataset_dict"].contains(&stem)
        || name == "dataset-metadata.json"
}

/// Whether a folder with these files is mostly records. Notes and source code have some JSON among them too.
pub(super) fn is_dataset(paths: &[&str]) -> bool {
    let (records, others): (Vec<&str>, _) =
        paths.iter().filter(|path| !is_description(path)).partition(|path| is_named_as_records(path));
    !records.is_empty() && records.len() >= others.len()
}

/// The split of each of a folder's files, given by their paths within it. A file of none is left out.
/// `None` if the folder is not split: one page of many notes may well be called "test".
pub(super) fn assign(paths: &[&str]) -> Option<Vec<Option<Split>>> {
    let data = || paths.iter().copied().filter(|path| !is_description(path));
    let are_all_named = data().all(|path| Split::of(path).is_some());
    let is_dataset = is_dataset(paths);
    let is_data = |path: &str| !is_description(path) && (are_all_named || (is_dataset && is_named_as_records(path)));
    let has_training = data().any(|path| is_data(path) && Split::of(path) == Some(Split::Training));
    let split = |path: &&str| Split::of(path).or((!has_training).then_some(Split::Training)).filter(|_| is_data(path));
    let splits: Vec<_> = paths.iter().map(split).collect();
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
