//! The one error type: a sentence that names the cause and the remedy, and a kind to branch on.

use std::cell::Cell;
use std::panic;
use std::path::Path;
use std::sync::Once;

/// What went wrong, in words fit to show to a user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The classes of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is out of range, or contradicts another.
    Usage,
    /// A model, tokenizer or data file is damaged, unsupported or does not suit the others.
    Input,
    /// A file could not be read or written.
    Io,
    /// A download is needed, but the network is absent or switched off.
    Offline,
    /// The work does not fit in the device's memory.
    Memory,
    /// The device is missing or has failed.
    Device,
    /// The loss or the gradient stopped being finite. The weights are those of the last good step.
    Diverged,
    /// The caller asked for the work to stop.
    Interrupted,
}

/// The result of everything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says where the error arose.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

impl From<tilegrad_native::Error> for Error {
    fn from(error: tilegrad_native::Error) -> Self {
        let kind = match error {
            tilegrad_native::Error::Kernel { .. } => ErrorKind::Usage,
            tilegrad_native::Error::OutOfMemory { .. } => ErrorKind::Memory,
            _ => ErrorKind::Input,
        };
        Self::new(kind, error.to_string())
    }
}

/// `error!(Kind, "format", ...)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// `ensure!(condition, Kind, "format", ...)` returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}
pub(crate) use {ensure, error};

/// Runs a crate's parser that may panic on a damaged file, with no word of that on standard error.
pub(crate) fn unless_it_panics<T>(parse: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_PARSING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |cause| _ = (!IS_PARSING.get()).then(|| earlier(cause))));
    });
    // Where a panic cannot be caught, as in a browser, its message is all that there is.
    let was_parsing = IS_PARSING.replace(cfg!(panic = "unwind"));
    let parsed = panic::catch_unwind(panic::AssertUnwindSafe(parse)).ok();
    IS_PARSING.set(was_parsing);
    parsed
}

/// Puts the action and the file into an I/O error.
pub(crate) trait IoContext<T> {
    fn or_cannot(self, action: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for std::io::Result<T> {
    fn or_cannot(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| error!(Io, "cannot {action} {}: {cause}", path.display()))
    }
}
