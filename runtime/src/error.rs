use std::{io, path::PathBuf};

use zmlc_shape::Escaped;

use crate::{Mismatch, Shape};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong while loading or running a program.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(transparent)]
    Shape(#[from] zmlc_shape::Error),
    #[error(transparent)]
    Plugin(#[from] zmlc_pjrt_plugins::Error),
    #[error(transparent)]
    Weights(Box<zmlc_weights::Error>),
    #[error("cannot {action} {}: {cause}", .path.display())]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    /// A failure that XLA reported, with its status code, such as `INVALID_ARGUMENT`.
    #[error("XLA could not {action}: {message}")]
    #[non_exhaustive]
    Xla { action: &'static str, code: &'static str, message: String },
    #[error("the {platform} platform is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable { platform: crate::PlatformKind, reason: String },
    #[error("{name} is `{}`, but must be {expected}", Escaped(.value))]
    #[non_exhaustive]
    Setting { name: &'static str, value: String, expected: String },
    #[error("unknown target `{}`; the targets are {}", Escaped(.0), crate::Target::alternatives(.0))]
    UnknownTarget(String),
    #[error(
        "the program does not fit in the memory of {target}\n  it needs:    {} bytes: {} of arguments, {} more of results and {} of temporaries\n  each device: {memory} bytes\n  help: use narrower weights, smaller shapes, or more devices",
        .needs.total(), .needs.arguments, .needs.results.saturating_sub(.needs.aliased), .needs.temporaries
    )]
    #[non_exhaustive]
    DoesNotFit { target: String, needs: crate::MemoryNeeds, memory: u64 },
    #[error("cannot shard the program: {0}")]
    Sharding(String),
    /// A valid program, or target, that zmlc cannot handle.
    #[error("{0}")]
    Unsupported(String),
    /// An upload, copy or call would pass [`PlatformOptions::memory_limit`](crate::PlatformOptions::memory_limit).
    #[error(
        "cannot {request} within the memory limit of {device}\n  it needs: {needed} bytes\n  in use:   {in_use} bytes\n  limit:    {limit} bytes\n  help: drop buffers that are no longer needed, or raise the limit"
    )]
    #[non_exhaustive]
    MemoryLimit { device: String, request: String, needed: u64, in_use: u64, limit: u64 },

    /// The arguments of a call do not have the number or the names that the program takes.
    #[error("{problem}\n  the program takes: {expected}")]
    #[non_exhaustive]
    Arguments { problem: String, expected: String },
    #[error("{role} `{}` must be {expected}, but is {got}", Escaped(.name))]
    #[non_exhaustive]
    WrongShape { role: &'static str, name: String, expected: Shape, got: Shape },
    #[error("{role} `{}` is on {got}, but the program runs on {expected}", Escaped(.name))]
    #[non_exhaustive]
    WrongDevice { role: &'static str, name: String, expected: String, got: String },
    #[error("argument `{}` is donated, so it must be moved into the call, not lent", Escaped(.name))]
    #[non_exhaustive]
    LentDonation { name: String },
    #[error("weight `{}` is not bound\n  help: call `bind` with the uploaded weights first", Escaped(.name))]
    #[non_exhaustive]
    Unbound { name: String },
    #[error(
        "{origin} stores no weights, and its program takes `{}`\n  help: build it with `weights`, or give them when loading it",
        Escaped(.name)
    )]
    #[non_exhaustive]
    NoWeights { origin: String, name: String },
    #[error("custom op `{}` {problem}", Escaped(.name))]
    #[non_exhaustive]
    UnboundOp { name: String, problem: String },
    /// A value is one that an op cannot take, such as an index past its table.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    Check { op: String, problem: String },
    /// A size that follows the data, and has no bound of its own, is above the limit that the program was compiled with.
    #[error(
        "{op}: it gives the size {size}, which is above the limit of {limit}\n  help: compile the model with a higher --limit"
    )]
    #[non_exhaustive]
    Limit { op: String, size: u64, limit: u64 },
    /// A custom op returned an error or panicked. The message names it.
    #[error("{0}")]
    Callback(String),
    #[error("tap `{}` differs from the reference: {problem}", Escaped(.name))]
    #[non_exhaustive]
    TapMismatch { name: String, problem: String },
    #[error("there is no {kind} `{}`\n  {hint}", Escaped(.name))]
    #[non_exhaustive]
    NotFound { kind: &'static str, name: String, hint: String },
    /// A [`Value`](crate::Value) was used as if it had another structure.
    #[error("expected {expected}, but the value holds {got}")]
    #[non_exhaustive]
    Structure { expected: String, got: String },
    #[error("invalid signature: {0}")]
    Signature(String),
    /// Sizes cannot be added to a [`Dims`](crate::artifact::Dims).
    #[error("{0}")]
    Dims(String),

    #[error("{origin} is not a zmlc {kind}")]
    #[non_exhaustive]
    WrongFormat { origin: String, kind: &'static str },
    #[error(
        "{origin} has format version {found}, and this zmlc reads up to version {supported}\n  help: upgrade zmlc"
    )]
    #[non_exhaustive]
    NewerFormat { origin: String, found: u32, supported: u32 },
    #[error("{origin} is damaged: {problem}")]
    #[non_exhaustive]
    Damaged { origin: String, problem: String },
    #[error("{origin} has no executable for this machine\n{mismatch}\n  help: {help}")]
    #[non_exhaustive]
    Incompatible { origin: String, mismatch: Box<Mismatch>, help: &'static str },
    #[error(
        "this process was forked after a platform was made, and XLA's threads did not come along\n  help: on the CPU, make a new platform and load again; otherwise fork before making any platform, or start a new program"
    )]
    Forked,
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl From<zmlc_weights::Error> for Error {
    fn from(error: zmlc_weights::Error) -> Error {
        Error::Weights(Box::new(error))
    }
}

impl Error {
    /// Lists the choices if there are few, and otherwise the nearest.
    pub(crate) fn not_found<'a>(
        kind: &'static str,
        name: &str,
        among: impl IntoIterator<Item = &'a str>,
    ) -> Error {
        let among: Vec<&str> = among.into_iter().collect();
        let hint = match among.len() {
            0 => "there are none".to_owned(),
            1..=8 => format!("there are: {}", quoted(among)),
            _ => format!("nearest names: {}", quoted(zmlc_weights::internal::nearest(name, among))),
        };
        Error::NotFound { kind, name: name.to_owned(), hint }
    }
}

pub(crate) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{}`", Escaped(name))).collect::<Vec<_>>().join(", ")
}
