//! Files that go along with an export, under names that users also give to their own: a README and a Modelfile.
//!
//! Each ends in a comment with a checksum of the rest. So one that we wrote, and that nobody has edited since, is told
//! from any other, and no other is ever replaced.

use crate::Result;
use crate::files::{Destination, read_small_text};
use std::path::Path;

/// How a comment starts and ends.
pub(super) type Comment = [&'static str; 2];

fn signed(body: &str, [start, end]: Comment) -> String {
    format!("{body}\n{start}Written by tilegrad, {:08x}{end}\n", crc32fast::hash(body.as_bytes()))
}

/// Whether nothing is at `path`, or else a file of ours that `is_outdated`.
pub(super) fn is_replaceable(path: &Path, comment: Comment, is_outdated: impl Fn(&str) -> bool) -> bool {
    let is_ours = |text: String| {
        let body = text.trim_end().rsplit_once('\n').map(|(body, _)| body);
        body.is_some_and(|body| signed(body, comment) == text && is_outdated(body))
    };
    path.symlink_metadata().is_err() || (path.is_file() && read_small_text(path).is_ok_and(is_ours))
}

/// Returns whether it was written.
pub(super) fn write_unless_users(to: &mut dyn Destination, path: &Path, body: &str, comment: Comment) -> Result<bool> {
    let is_free = is_replaceable(path, comment, |_| true);
    is_free.then(|| to.put(path, signed(body, comment).as_bytes())).transpose().map(|_| is_free)
}
