use std::{io, path::PathBuf};

use crate::PlatformKind;

/// libtpu has a wheel for each version of Python, and one of them is pinned.
const PIP: &str = "pip download --no-deps --python-version 3.11";

/// Why a plugin could not be found, installed or loaded.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("unknown platform `{}`; the platforms are cpu, cuda, rocm and tpu", .0.escape_debug())]
    UnknownPlatform(String),
    #[error(
        "the {kind} plugin is not installed\n  help: run `zmlc plugin install {kind}`, or point {} at a PJRT plugin",
        .kind.plugin_variable()
    )]
    #[non_exhaustive]
    NotInstalled { kind: PlatformKind },
    #[error(
        "zmlc pins no {kind} plugin for {}-{}\n  help: point {} at a PJRT plugin",
        std::env::consts::ARCH, std::env::consts::OS, .kind.plugin_variable()
    )]
    #[non_exhaustive]
    NotPinned { kind: PlatformKind },
    #[error("{} names the plugin {}, which is not a file", .kind.plugin_variable(), .path.display())]
    #[non_exhaustive]
    BadOverride { kind: PlatformKind, path: PathBuf },
    #[error("there is no folder for plugins and caches\n  help: set ZMLC_HOME")]
    NoHome,
    #[error("cannot load the plugin {}: {reason}", .path.display())]
    #[non_exhaustive]
    Load { path: PathBuf, reason: String },
    #[error(
        "cannot load the plugin {}: these libraries are missing: {}\n  \
         help: install {install}, or add the folders that hold them to LD_LIBRARY_PATH",
        .path.display(), .libraries.join(", ")
    )]
    #[non_exhaustive]
    MissingLibraries { path: PathBuf, libraries: Vec<String>, install: String },
    #[error(
        "the {kind} plugin is installed for compiling only, without the libraries needed to run\n  \
         help: run `zmlc plugin install {kind}` to add them"
    )]
    #[non_exhaustive]
    CompileOnly { kind: PlatformKind },
    #[error(
        "the {kind} plugin needs wheels that were not given: {}\n  help: get them with `{PIP} {}`",
        .requirements.join(", "), .requirements.join(" ")
    )]
    #[non_exhaustive]
    MissingWheels { kind: PlatformKind, requirements: Vec<String> },
    #[error(
        "cannot download {requirement}: {reason}\n  help: get the wheel elsewhere with \
         `{PIP} {requirement}`, then use `zmlc plugin install {kind} --from WHEEL`"
    )]
    #[non_exhaustive]
    Download { kind: PlatformKind, requirement: String, reason: String },
    #[error("{} is not the pinned wheel\n  expected sha256: {expected}\n  its sha256:      {got}", .path.display())]
    #[non_exhaustive]
    Checksum { path: PathBuf, expected: &'static str, got: String },
    #[error("cannot {action} {}: {cause}", .path.display())]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

/// The message, since this is what a `main` that returns the error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl Error {
    pub(crate) fn io(
        action: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, path: path.into(), cause }
    }
}
