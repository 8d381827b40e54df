use std::{io, path::PathBuf};

use zmlc_shape::Escaped;

/// Why weights could not be read or written.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot {action} {}: {cause}", Escaped(&.path.to_string_lossy()))]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {reason}", Escaped(.origin))]
    #[non_exhaustive]
    Invalid { origin: String, reason: String },
    #[error("cannot write {}: {reason}", Escaped(&.path.to_string_lossy()))]
    #[non_exhaustive]
    Unwritable { path: PathBuf, reason: String },
    #[error("no weight `{}` in {}\n  {}", Escaped(.name), Escaped(.origin), nearest_line(.nearest))]
    #[non_exhaustive]
    Missing { name: String, origin: String, nearest: Vec<String> },
    #[error(
        "weight `{}` in {} has the wrong shape\n  expected: {expected}\n  found:    {found}\n  {}",
        Escaped(.name), Escaped(.origin), nearest_line(.nearest)
    )]
    #[non_exhaustive]
    Misshapen {
        name: String,
        origin: String,
        expected: String,
        found: zmlc_shape::Shape,
        nearest: Vec<String>,
    },
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

fn nearest_line(nearest: &[String]) -> String {
    match nearest {
        [] => "there are no other tensors".into(),
        _ => format!("nearest names: {}", nearest.join(", ")),
    }
}

/// What a reader found wrong with a file; the caller adds which file it was.
#[derive(Debug)]
pub(crate) struct Fault(pub String);

impl<E: std::error::Error> From<E> for Fault {
    fn from(error: E) -> Fault {
        // Other crates quote names as they found them.
        Fault(Escaped(&error.to_string()).to_string())
    }
}

impl Fault {
    pub fn of(self, origin: &str) -> Error {
        Error::Invalid { origin: origin.to_owned(), reason: self.0 }
    }

    pub fn in_tensor(self, name: &str) -> Fault {
        Fault(format!("tensor `{}`: {}", Escaped(name), self.0))
    }
}

macro_rules! fault {
    ($($format:tt)*) => { $crate::error::Fault(format!($($format)*)) };
}
pub(crate) use fault;
