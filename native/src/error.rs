//! The one error type of this crate.

/// Why a call was refused. Nothing has been written when one of these is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Two sizes that must agree do not.
    #[error("{what} is {actual}, but {expected} is needed")]
    Shape {
        /// The size at fault.
        what: &'static str,
        /// What the other operands call for.
        expected: usize,
        /// What was given.
        actual: usize,
    },
    /// A view reaches past the end of its slice.
    #[error("the view needs {needed} elements, but its slice has {len}")]
    OutOfBounds {
        /// Elements that the shape and strides span, or `usize::MAX` if that overflows.
        needed: usize,
        /// Elements in the slice.
        len: usize,
    },
    /// The strides of an output make two of its elements share memory.
    #[error("the output's strides make its elements overlap")]
    Overlap,
    /// An operand has a number type or layout that this call does not take.
    #[error("{0}")]
    Unsupported(&'static str),
    /// A token id has no row in the table.
    #[error("token {token} is outside the vocabulary of {vocabulary}")]
    Token {
        /// The id at fault.
        token: u32,
        /// Rows in the table.
        vocabulary: usize,
    },
    /// No kernel of this name runs on this processor.
    #[error("no kernel named `{name}` runs on this processor; the available ones are {available}")]
    Kernel {
        /// The name asked for.
        name: String,
        /// The names that would work, separated by commas.
        available: String,
    },
    /// The system refused an allocation.
    #[error("the system could not provide {bytes} bytes of memory")]
    OutOfMemory {
        /// The size asked for, or `usize::MAX` if that overflows.
        bytes: usize,
    },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) fn same(what: &'static str, actual: usize, expected: usize) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::Shape { what, expected, actual }) }
}

pub(crate) fn in_vocabulary(tokens: &[u32], vocabulary: usize) -> Result<()> {
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(&token) => Err(Error::Token { token, vocabulary }),
        None => Ok(()),
    }
}
