//! Data that is named, not given: a dataset on the hub, and tiny Shakespeare.

use super::splits::{Split, is_description};
use crate::error::{ensure, error};
use crate::formats::hub::{Repository, is_plain_name};
use crate::progress::listed;
use crate::{Progress, Result};
use std::collections::BTreeSet;
use std::path::PathBuf;

pub(super) const HUB_PREFIX: &str = "hf:";
/// A repository may hold the same rows in several containers. The first of these that it has is read.
const EXTENSIONS: [&[&str]; 4] = [&[".parquet"], &[".jsonl", ".ndjson", ".json"], &[".csv", ".tsv"], &[".txt"]];
/// Where a dataset with several subsets keeps its usual one.
const USUAL_SUBSETS: [&str; 4] = ["data", "default", "main", ""];

/// The repository of `hf:OWNER/NAME`, and the paths of its data files. `hf:OWNER/NAME/PATH` is a folder or file of it.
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

    let is_within =
        |path: &str| within.is_empty() || path.strip_prefix(within).is_some_and(|rest| rest.starts_with('/'));
    let with_extension = |extensions: &[&str]| -> Vec<_> {
        let has = |path: &str| extensions.iter().any(|end| path.to_lowercase().trim_end_matches(".gz").ends_with(end));
        all.iter().filter(|path| is_within(path) && !is_description(path) && has(path)).cloned().collect()
    };
    let mut paths = EXTENSIONS.into_iter().map(with_extension).find(|paths| !paths.is_empty()).ok_or_else(|| {
        error!(Input, "{name} has no Parquet, JSON, CSV or text files; the repository holds {}", listed(&all))
    })?;
    let subsets: BTreeSet<_> = paths.iter().map(|path| subset_of(path)).collect();
    if subsets.len() > 1 && within.is_empty() {
        let choice = format!("{name} has the subsets {}", listed(subsets.iter().filter(|subset| !subset.is_empty())));
        let usual = USUAL_SUBSETS.into_iter().find(|&usual| subsets.contains(usual));
        let usual = usual.ok_or_else(|| error!(Input, "{choice}; name one, as in {name}/SUBSET"))?;
        progress.notice(&format!("{choice}; reading {name}/{usual}."));
        paths.retain(|path| subset_of(path) == usual);
    }
    Ok((repository, paths))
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
