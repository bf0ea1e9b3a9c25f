//! An input is a small folder, so that one target reaches every reader that a path can lead to.

use std::path::PathBuf;

/// Starts each file of an input. The rest of that line is the file's name.
const MARK: &[u8] = b"\n==> ";

/// Writes the files of `input` that have one of `names` to a new folder, and returns the first one's path too.
pub fn unpack(mut input: &[u8], names: &[&str]) -> Option<(tempfile::TempDir, PathBuf)> {
    let (folder, mut first) = (tempfile::tempdir().unwrap(), None);
    while let Some(rest) = input.strip_prefix(MARK) {
        let file;
        (file, input) = rest.split_at(rest.windows(MARK.len()).position(|bytes| bytes == MARK).unwrap_or(rest.len()));
        let (name, contents) =
            names.iter().find_map(|name| Some((name, file.strip_prefix(name.as_bytes())?.strip_prefix(b"\n")?)))?;
        std::fs::write(folder.path().join(name), contents).unwrap();
        first.get_or_insert(folder.path().join(name));
    }
    Some((folder, first?))
}
