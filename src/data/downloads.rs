//! Data that is named, not given: a dataset on the hub, and tiny Shakespeare.

use super::containers::extension;
use super::splits::{Split, is_description};
use crate::error::{ensure, error};
use crate::formats::hub::{Repository, is_plain_name};
use crate::progress::listed;
use crate::{Progress, Result};
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub(super) const HUB_PREFIX: &str = "hf:";
/// A repository may hold the same rows in several containers. The first of these that a split has is read.
const EXTENSIONS: [&[&str]; 4] = [&["parquet"], &["jsonl", "ndjson", "json"], &["csv", "tsv"], &["txt"]];
/// Where a dataset with several subsets keeps its usual one.
const USUAL_SUBSETS: [&str; 4] = ["data", "default", "main", ""];

/// A file of a repository that may hold rows.
struct DataFile<'a> {
    path: &'a str,
    subset: String,
    split: Option<Split>,
    /// Its place in [`EXTENSIONS`].
    container: usize,
}

/// The repository of `hf:OWNER/NAME`, and the paths of its data files. `hf:OWNER/NAME/PATH` is a folder or file of it,
/// or those that match if it has a `*`.
pub(super) fn dataset_files(name: &str, progress: &Progress) -> Result<(Repository, Vec<String>)> {
    let address = name[HUB_PREFIX.len()..].trim_start_matches("//datasets/").trim_end_matches('/');
    let mut parts = address.splitn(3, '/');
    let [owner, dataset, within] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    ensure!(is_plain_name(owner) && is_plain_name(dataset), Usage, "`{name}` is not of the form hf:OWNER/NAME");
    let repository = Repository::of_dataset(&format!("{owner}/{dataset}"), progress)?;
    let all = repository.files()?;
    if all.iter().any(|path| path == within) {
        return Ok((repository, vec![within.to_owned()]));
    }

    let pattern = Regex::new(&format!("^{}(/|$)", regex::escape(within).replace(r"\*", ".*")))
        .map_err(|cause| error!(Usage, "`{name}` cannot be matched: {cause}"))?;
    let mut files = data_files(all.iter().filter(|path| within.is_empty() || pattern.is_match(path)));
    ensure!(
        !files.is_empty(),
        Input,
        "{name} has no Parquet, JSON, CSV or text files; the repository holds {}",
        listed(&all)
    );
    if within.is_empty() {
        let subset = usual_subset(&files, name, progress)?;
        files.retain(|file| file.subset == subset);
    }
    let mut best = BTreeMap::new();
    for file in &files {
        best.entry(file.split)
            .and_modify(|best: &mut usize| *best = file.container.min(*best))
            .or_insert(file.container);
    }
    // Beside a file that is named for training, one of no split is something else.
    if best.contains_key(&Some(Split::Training)) {
        best.remove(&None);
    }
    files.retain(|file| best.get(&file.split) == Some(&file.container));
    let paths = files.iter().map(|file| file.path.to_owned()).collect();
    Ok((repository, paths))
}

fn data_files<'a>(paths: impl Iterator<Item = &'a String>) -> Vec<DataFile<'a>> {
    let container = |path: &str| EXTENSIONS.iter().position(|known| known.contains(&extension(path).as_str()));
    let (paths, containers): (Vec<_>, Vec<_>) =
        paths.filter(|path| !is_description(path)).filter_map(|path| Some((path.as_str(), container(path)?))).unzip();
    let files = paths.iter().zip(Split::of_each(&paths)).zip(containers);
    files.map(|((path, split), container)| DataFile { path, subset: subset_of(path), split, container }).collect()
}

/// A stray file makes no subset: only those count that are named for training or, if none is, in the best container.
fn usual_subset(files: &[DataFile], name: &str, progress: &Progress) -> Result<String> {
    let rank = |file: &DataFile| (file.split != Some(Split::Training)).then_some(file.container);
    let best = files.iter().map(rank).min();
    let subsets: BTreeSet<_> =
        files.iter().filter(|file| Some(rank(file)) == best).map(|file| file.subset.as_str()).collect();
    if let (Some(&only), 1) = (subsets.first(), subsets.len()) {
        return Ok(only.to_owned());
    }
    let choice = format!("{name} has the subsets {}", listed(subsets.iter().filter(|subset| !subset.is_empty())));
    let usual = USUAL_SUBSETS.into_iter().find(|usual| subsets.contains(usual));
    let usual = usual.ok_or_else(|| error!(Input, "{choice}; name one, as in {name}/SUBSET"))?;
    progress.notice(&format!("{choice}; reading {name}/{usual}."));
    Ok(usual.to_owned())
}

/// The folders of a path, as far as the first that names a split.
fn subset_of(path: &str) -> String {
    let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
    folders.take_while(|folder| Split::of(folder).is_none()).collect::<Vec<_>>().join("/")
}

/// Andrej Karpathy's 1 MB of Shakespeare, from the cache or the web.
pub(super) fn tiny_shakespeare(progress: &Progress) -> Result<PathBuf> {
    let cache = crate::files::user_cache()
        .ok_or_else(|| error!(Io, "there is no home folder for downloads; set XDG_CACHE_HOME"))?;
    let path = cache.join("tilegrad/tinyshakespeare.txt");
    if !path.is_file() {
        crate::formats::hub::ensure_online("tinyshakespeare")?;
        #[cfg(feature = "hub")]
        {
            use crate::formats::download::{Client, Expected};
            const URL: &str =
                "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt";
            const SHA256: &str = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed";
            let url = std::env::var("TILEGRAD_TINYSHAKESPEARE_URL").unwrap_or_else(|_| URL.to_owned());
            let expected = Expected { size: Some(1_115_394), sha256: Some(SHA256) };
            Client::new(&url, None, progress).download(
                &url,
                &path,
                &path.with_extension("lock"),
                expected,
                "Downloading tinyshakespeare",
            )?;
        }
    }
    let _ = progress;
    Ok(path)
}
