use std::{
    env::consts::{ARCH, OS},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, PlatformKind,
    wheels::{self, Wheel},
};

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
    /// Every wheel of a full install, starting with the plugin's own.
    pub wheels: &'static [Wheel],
    arch: &'static str,
}

const PINS: &[Pin] = &[
    Pin::new(PlatformKind::Cpu, "x86_64", &[wheels::CPU]),
    Pin::new(PlatformKind::Cpu, "aarch64", &[wheels::CPU_AARCH64]),
    Pin::new(PlatformKind::Cuda, "x86_64", wheels::CUDA),
    Pin::new(PlatformKind::Rocm, "x86_64", &[wheels::ROCM]),
    Pin::new(PlatformKind::Tpu, "x86_64", &[wheels::TPU]),
];

impl Pin {
    pub(crate) const fn new(
        kind: PlatformKind,
        arch: &'static str,
        wheels: &'static [Wheel],
    ) -> Pin {
        let Wheel { package, version, licence, .. } = wheels[0];
        Pin { kind, package, version, licence, wheels, arch }
    }

    /// The pinned build of `kind` for this machine.
    pub fn of(kind: PlatformKind) -> Result<&'static Pin, Error> {
        let here = |pin: &&Pin| pin.kind == kind && pin.arch == ARCH && OS == "linux";
        PINS.iter().find(here).ok_or(Error::NotPinned { kind })
    }

    /// Named after the wheels' hashes, so versions of zmlc with different pins can share one home.
    pub(crate) fn folder(&self, home: &Path) -> PathBuf {
        let hash = match self.wheels {
            [only] => only.sha256.to_owned(),
            wheels => {
                let all: String = wheels.iter().map(|wheel| wheel.sha256).collect();
                format!("{:016x}", xxh3_64(all.as_bytes()))
            }
        };
        home.join("plugins").join(format!("{}-{}-{}", self.kind, self.version, &hash[..8]))
    }

    /// Where a wheel's file goes. A vendor's plugin looks for the rest where pip would put it.
    pub(crate) fn path(&self, home: &Path, file: &str) -> PathBuf {
        self.folder(home).join(self.relative(file))
    }

    fn relative<'a>(&self, file: &'a str) -> &'a str {
        file.rsplit_once('/')
            .filter(|_| self.kind == PlatformKind::Cpu)
            .map_or(file, |(_, name)| name)
    }

    /// The paths of a full install within its folder, the library first.
    pub(crate) fn files(&self) -> impl Iterator<Item = &'static str> {
        self.wheels.iter().flat_map(|wheel| wheel.files).map(|file| self.relative(file))
    }

    pub(crate) fn library(&self, home: &Path) -> PathBuf {
        self.path(home, self.wheels[0].files[0])
    }

    /// Whether every file of the chosen wheels exists.
    pub(crate) fn has(&self, home: &Path, chosen: impl Fn(&Wheel) -> bool) -> bool {
        let mut files =
            self.wheels.iter().filter(|wheel| chosen(wheel)).flat_map(|wheel| wheel.files);
        files.all(|file| self.path(home, file).is_file())
    }
}
