//! Where the files that a run names may be now, if they were moved or copied along with it.
//!
//! A run stores absolute paths. The end of such a path is looked for in the folders above the run. These are only
//! guesses, to be checked against the checksums that the run also stores.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// How far above a run its project's folder may be.
const LEVELS: usize = 3;

/// The parts of an absolute path, which another system may have written. Any other name has none.
fn parts(path: &Path) -> Vec<&str> {
    let text = path.to_str().unwrap_or_default();
    let is_absolute =
        text.starts_with(['/', '\\']) || text.get(1..3).is_some_and(|drive| [":\\", ":/"].contains(&drive));
    text.split(['/', '\\']).filter(|part| is_absolute && !part.is_empty()).collect()
}

/// Other places for all the `stored` paths, the likeliest first. In each, at least one of them is found near `run`.
pub(crate) fn guesses(stored: &[PathBuf], run: &Path) -> Vec<Vec<PathBuf>> {
    let all_parts: Vec<_> = stored.iter().map(|path| parts(path)).collect();
    // Each folder that may have been the project's. The shortest come first, since they leave the most to match.
    let old_folders: BTreeSet<_> =
        all_parts.iter().flat_map(|parts| (0..parts.len()).map(|len| (len, &parts[..len]))).collect();
    let mut found = Vec::new();
    // A link to a run may lie in the project, or lead into it.
    for run in [std::path::absolute(run), run.canonicalize()].into_iter().flatten() {
        for (_, old) in &old_folders {
            for new in run.ancestors().skip(1).take(LEVELS) {
                let moved = |(path, parts): (&PathBuf, &Vec<&str>)| {
                    let rest = parts.strip_prefix(*old).filter(|rest| !rest.is_empty());
                    let moved = rest.map(|rest| new.join(PathBuf::from_iter(rest)));
                    moved.filter(|moved| moved.exists()).unwrap_or_else(|| path.clone())
                };
                let guess: Vec<_> = stored.iter().zip(&all_parts).map(moved).collect();
                if guess != stored && !found.contains(&guess) {
                    found.push(guess);
                }
            }
        }
    }
    found
}

/// For what has no checksum: `name` itself, unless it is a path that leads nowhere and a guess does.
pub(crate) fn existing(name: &str, run: &Path) -> String {
    let guess = (!Path::new(name).exists()).then(|| guesses(&[name.into()], run).into_iter().flatten().next());
    guess.flatten().map_or(name.to_owned(), |path| path.to_string_lossy().into_owned())
}

/// A name that tells nothing of the machine: the last part of a path, or all of any other name.
pub(crate) fn public_name(name: &str) -> String {
    match parts(Path::new(name))[..] {
        [] => name.to_owned(),
        [.., run, file @ ("best.safetensors" | "latest.safetensors")] => format!("{run}/{file}"),
        [.., last] => last.to_owned(),
    }
}
