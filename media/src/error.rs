/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong with an image, a recording or their models.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Model(#[from] zmlc_text::Error),
    #[error("cannot read {origin}: {reason}")]
    #[non_exhaustive]
    Unreadable { origin: String, reason: String },
    #[error("{0}")]
    Invalid(String),
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl From<zmlc_runtime::Error> for Error {
    fn from(error: zmlc_runtime::Error) -> Error {
        Error::Model(error.into())
    }
}

impl From<zmlc_runtime::shapes::Error> for Error {
    fn from(error: zmlc_runtime::shapes::Error) -> Error {
        Error::Model(error.into())
    }
}
