use std::{
    env::consts::{ARCH, OS},
    path::{Path, PathBuf},
};

use crate::{Error, PlatformKind};

/// The exact build of a plugin that this version of zmlc installs.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pin {
    /// The platform that the plugin serves.
    pub kind: PlatformKind,
    /// The Python package that ships it.
    pub package: &'static str,
    /// That package's version.
    pub version: &'static str,
    /// Its licence, as an SPDX expression.
    pub licence: &'static str,
    pub(crate) arch: &'static str,
    pub(crate) wheel_sha256: &'static str,
    /// The library's path inside the wheel.
    pub(crate) library: &'static str,
}

const CPU: Pin = Pin {
    kind: PlatformKind::Cpu,
    package: "xla-cpu-pjrt",
    version: "0.0.1",
    licence: "Apache-2.0",
    arch: "x86_64",
    wheel_sha256: "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
    library: "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",
};

const PINS: &[Pin] = &[
    CPU,
    Pin {
        arch: "aarch64",
        wheel_sha256: "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
        ..CPU
    },
];

impl Pin {
    /// The pinned build of `kind` for this machine.
    pub fn of(kind: PlatformKind) -> Result<&'static Pin, Error> {
        let here = |pin: &&Pin| pin.kind == kind && pin.arch == ARCH && OS == "linux";
        PINS.iter().find(here).ok_or(Error::NotPinned { kind })
    }

    /// Named after the wheel's hash, so versions of zmlc with different pins can share one home.
    pub(crate) fn folder(&self, home: &Path) -> PathBuf {
        let name = format!("{}-{}-{}", self.kind, self.version, &self.wheel_sha256[..8]);
        home.join("plugins").join(name)
    }

    pub(crate) fn file_name(&self) -> &'static str {
        self.library.rsplit('/').next().unwrap_or(self.library)
    }
}
