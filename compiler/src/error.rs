use std::{fmt, panic::Location};

use zmlc_runtime::{plugins, shapes, weights};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong while tracing a model or building an artifact.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model made a mistake with shapes or dtypes.
    #[error(transparent)]
    Trace(#[from] TraceError),
    /// Weights, plugins, XLA or files failed.
    #[error(transparent)]
    Runtime(#[from] zmlc_runtime::Error),
    /// A request cannot be met as it stands. The message says why.
    #[error("{0}")]
    Invalid(String),
    /// MLIR refused what zmlc generated, which is a bug in zmlc.
    #[error("internal error while generating MLIR: {0}")]
    Mlir(String),
}

/// The message, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

macro_rules! through_runtime {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Error {
                Error::Runtime(error.into())
            }
        }
    )*};
}
through_runtime!(shapes::Error, weights::Error, plugins::Error);

/// The first mistake in a trace: the op, what was wrong, its operands and the user's source line.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub struct TraceError {
    pub(crate) op: &'static str,
    pub(crate) problem: String,
    pub(crate) operands: Vec<String>,
    pub(crate) location: &'static Location<'static>,
    pub(crate) label: Option<&'static str>,
}

/// The message, since this is what a `main` that returns the error prints.
impl fmt::Debug for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl TraceError {
    /// The op that failed.
    pub fn op(&self) -> &str {
        self.op
    }

    /// Where the model called it.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (problem, help) =
            self.problem.split_once('\n').map_or((&*self.problem, None), |(a, b)| (a, Some(b)));
        writeln!(f, "{}: {problem}", self.op)?;
        match &self.operands[..] {
            [only] => writeln!(f, "  input: {only}")?,
            [left, right] => writeln!(f, "  left:  {left}\n  right: {right}")?,
            many => many
                .iter()
                .enumerate()
                .try_for_each(|(i, operand)| writeln!(f, "  operand {i}: {operand}"))?,
        }
        // The advice is for those who write Rust.
        if let Some(label) = self.label {
            return write!(f, "  at {label}");
        }
        write!(f, "  at {}", self.location)?;
        help.map_or(Ok(()), |help| write!(f, "\n  help: {help}"))
    }
}

/// What an op found wrong. A second line, if there is one, is advice.
#[derive(Debug)]
pub(crate) struct Fault(pub String);

impl From<shapes::Error> for Fault {
    fn from(error: shapes::Error) -> Fault {
        Fault(error.to_string())
    }
}

/// Returns a [`Fault`] from the enclosing op.
macro_rules! refuse {
    ($($format:tt)*) => { return Err($crate::error::Fault(format!($($format)*))) };
}

/// Returns a [`Fault`] from the enclosing op unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($format:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Fault(format!($($format)*)));
        }
    };
}

pub(crate) use {ensure, refuse};
