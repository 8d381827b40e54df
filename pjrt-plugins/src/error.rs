use std::{io, path::PathBuf};

use crate::PlatformKind;

/// Why a plugin could not be found, installed or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("unknown platform `{}`; the platforms are cpu, cuda, rocm and tpu", .0.escape_debug())]
    UnknownPlatform(String),
    #[error(
        "the {kind} plugin is not installed\n  help: run `zmlc plugin install {kind}`, or point {} at a PJRT plugin",
        .kind.plugin_variable()
    )]
    NotInstalled { kind: PlatformKind },
    #[error(
        "zmlc pins no {kind} plugin for {}-{}\n  help: point {} at a PJRT plugin",
        std::env::consts::ARCH, std::env::consts::OS, .kind.plugin_variable()
    )]
    NotPinned { kind: PlatformKind },
    #[error("{} names the plugin {}, which is not a file", .kind.plugin_variable(), .path.display())]
    BadOverride { kind: PlatformKind, path: PathBuf },
    #[error("there is no folder for plugins and caches\n  help: set ZMLC_HOME")]
    NoHome,
    #[error("cannot load the plugin {}: {reason}", .path.display())]
    Load { path: PathBuf, reason: String },
    #[error(
        "cannot download {requirement}: {reason}\n  help: get the wheel elsewhere with \
         `pip download --no-deps {requirement}`, then use `zmlc plugin install {kind} --from WHEEL`"
    )]
    Download { kind: PlatformKind, requirement: String, reason: String },
    #[error("{} is not the pinned wheel\n  expected sha256: {expected}\n  its sha256:      {got}", .path.display())]
    Checksum { path: PathBuf, expected: &'static str, got: String },
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn io(
        action: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, path: path.into(), cause }
    }
}
