//! The few kinds of failure that a host can tell apart, and the names of a generation's ends.

use zmlc_runtime::Error;
use zmlc_text::Finish;

/// Where the fault lies.
#[derive(Clone, Copy)]
pub enum Kind {
    /// In what the caller gave.
    Argument,
    /// In a file that cannot be read, is damaged, or does not suit this release or this machine.
    File,
    /// In a plugin or a device that is missing or cannot be used.
    Platform,
    /// In a program, as it was compiled or ran.
    Run,
}

impl From<&Error> for Kind {
    fn from(error: &Error) -> Kind {
        match error {
            Error::Io { .. }
            | Error::Weights(_)
            | Error::WrongFormat { .. }
            | Error::NewerFormat { .. }
            | Error::Damaged { .. }
            | Error::Incompatible { .. } => Kind::File,
            Error::Plugin(_) | Error::Unavailable { .. } | Error::Forked => Kind::Platform,
            Error::Xla { .. }
            | Error::MemoryLimit { .. }
            | Error::Callback(_)
            | Error::TapMismatch { .. } => Kind::Run,
            _ => Kind::Argument,
        }
    }
}

impl From<&zmlc_text::Error> for Kind {
    fn from(error: &zmlc_text::Error) -> Kind {
        match error {
            zmlc_text::Error::Runtime(error) => error.into(),
            zmlc_text::Error::NotFinite | zmlc_text::Error::Engine(_) => Kind::Run,
            _ => Kind::Argument,
        }
    }
}

/// As the manuals of both bindings spell it.
pub fn finish_name(finish: Finish) -> &'static std::ffi::CStr {
    match finish {
        Finish::StopToken => c"stop_token",
        Finish::StopString => c"stop_string",
        Finish::MaxTokens => c"max_tokens",
        Finish::ContextFull => c"context_full",
        _ => c"failed",
    }
}
