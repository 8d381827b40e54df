use std::io;

use zmlc_runtime::shapes::Escaped;

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can keep a server from starting.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io { action: String, cause: io::Error },
    #[error("cannot serve `{}`: {reason}", Escaped(.id))]
    #[non_exhaustive]
    Model { id: String, reason: String },
    #[error("{0}")]
    Option(&'static str),
    #[error("{0}")]
    Repository(crate::Cause),
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl Error {
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
        |cause| Error::Io { action: action.into(), cause }
    }
}
