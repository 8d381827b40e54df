//! Installing a pinned plugin: download, check, unpack beside the destination, rename.

mod archive;
mod given;
mod pip;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{Error, Origin, Pin, PlatformKind, PluginFile, Wheel, home, identity::identify_under};

/// What an install is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields count bytes")]
pub enum Progress {
    /// Another process is installing the same plugin.
    Waiting,
    /// This wheel will be installed. All of them are announced before any is downloaded.
    Needs(&'static Wheel),
    /// The reports that follow are about this wheel.
    Starting(&'static Wheel),
    /// The wheel is being downloaded.
    #[non_exhaustive]
    Downloading { done: u64 },
    /// The wheel's sha256 is being computed.
    #[non_exhaustive]
    Checking { done: u64, total: u64 },
    /// Its files are being unpacked.
    #[non_exhaustive]
    Unpacking { done: u64, total: u64 },
}

/// Installs the pinned build of a plugin. Safe to interrupt, and to run in several processes at once.
#[derive(Debug, Clone)]
pub struct Installer {
    kind: PlatformKind,
    wheels: Vec<PathBuf>,
    compile_only: bool,
    home: Option<PathBuf>,
}

impl Installer {
    /// An installer that downloads with `python3 -m pip`, which honours the user's mirror.
    pub fn new(kind: PlatformKind) -> Installer {
        Installer { kind, wheels: Vec::new(), compile_only: false, home: None }
    }

    /// Uses a wheel on disk, or a folder of wheels, instead. Call it once for each.
    ///
    /// Nothing is downloaded then, so neither Python nor a network is needed.
    pub fn wheel(mut self, path: impl Into<PathBuf>) -> Installer {
        self.wheels.push(path.into());
        self
    }

    /// Leaves out the libraries that only running needs. Only CUDA has any; those already there stay.
    pub fn compile_only(mut self, compile_only: bool) -> Installer {
        self.compile_only = compile_only;
        self
    }

    /// Installs under this folder instead of [`home()`].
    pub fn home(mut self, path: impl Into<PathBuf>) -> Installer {
        self.home = Some(path.into());
        self
    }

    /// Installs whatever part of the plugin is missing or damaged.
    pub fn install(&self, mut progress: impl FnMut(Progress)) -> Result<PluginFile, Error> {
        self.install_pin(Pin::of(self.kind)?, &mut progress)
    }

    fn install_pin(&self, pin: &Pin, progress: Report<'_>) -> Result<PluginFile, Error> {
        let home = &self.home.clone().map_or_else(home, Ok)?;
        let installed =
            PluginFile { path: pin.library(home), origin: Origin::Installed, kind: pin.kind };
        let mut lacking: Vec<&'static Wheel> = pin.wheels.iter().collect();
        lacking.retain(|wheel| !(self.compile_only && wheel.only_for_running));
        lacking.retain(|wheel| !is_intact(pin, wheel, home));
        let mut given = given::check(pin, &self.wheels, &lacking, progress)?;
        if lacking.is_empty() {
            return Ok(installed);
        }
        let folder = pin.folder(home);
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        let _lock = lock(&folder.join("lock"), progress).map_err(Error::io("lock", &folder))?;
        lacking.retain(|wheel| !is_intact(pin, wheel, home));

        let absent = lacking.iter().filter(|wheel| !given.contains_key(wheel.package));
        let requirements: Vec<_> = absent.map(|wheel| wheel.requirement()).collect();
        if !self.wheels.is_empty() && !requirements.is_empty() {
            return Err(Error::MissingWheels { kind: pin.kind, requirements });
        }
        lacking.iter().for_each(|wheel| progress(Progress::Needs(wheel)));

        // One fixed name, used under the lock, so each install clears what a killed one left.
        let staging = folder.join("staging");
        let result = lacking.into_iter().try_for_each(|wheel| {
            progress(Progress::Starting(wheel));
            let _ = fs::remove_dir_all(&staging);
            fs::create_dir(&staging).map_err(Error::io("create", &staging))?;
            let file = match given.remove(wheel.package) {
                Some(file) => file,
                None => {
                    let path = pip::download(pin.kind, wheel, &staging, progress)?;
                    archive::checked(wheel, &path, progress)?
                }
            };
            archive::unpack(wheel, file, &staging, progress)
                .map_err(Error::io("write into", &staging))?;
            publish(pin, wheel, &staging, home)
        });
        let _ = fs::remove_dir_all(&staging);
        result.map(|()| installed)
    }
}

type Report<'a> = &'a mut dyn FnMut(Progress);

impl Wheel {
    /// As pip spells it.
    fn requirement(&self) -> String {
        format!("{}=={}", self.package, self.version)
    }
}

/// Renames the unpacked files into place, so a process that has an old one open keeps it whole.
fn publish(pin: &Pin, wheel: &Wheel, staging: &Path, home: &Path) -> Result<(), Error> {
    for (index, file) in wheel.files.iter().enumerate() {
        let path = pin.path(home, file);
        fs::create_dir_all(path.parent().unwrap_or(home))
            .and_then(|()| fs::rename(staging.join(index.to_string()), &path))
            .map_err(Error::io("write", &path))?;
    }
    let receipt = receipt(pin, wheel, home);
    fs::write(&receipt, identities(pin, wheel, home)?).map_err(Error::io("write", &receipt))
}

/// The file that holds the [`identities`] of a wheel's files when they were unpacked.
fn receipt(pin: &Pin, wheel: &Wheel, home: &Path) -> PathBuf {
    let name =
        if wheel.package == pin.package { "id".into() } else { format!("{}.id", wheel.package) };
    pin.folder(home).join(name)
}

fn identities(pin: &Pin, wheel: &Wheel, home: &Path) -> Result<String, Error> {
    let ids = wheel.files.iter().map(|file| identify_under(&pin.path(home, file), home));
    Ok(ids.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn is_intact(pin: &Pin, wheel: &Wheel, home: &Path) -> bool {
    let runs = |file: &&str| {
        fs::metadata(pin.path(home, file)).is_ok_and(|file| file.permissions().mode() & 0o100 != 0)
    };
    fs::read_to_string(receipt(pin, wheel, home))
        .is_ok_and(|then| identities(pin, wheel, home).is_ok_and(|now| now == then))
        && wheel.files.iter().filter(|file| archive::is_program(file)).all(runs)
}

fn lock(path: &Path, progress: Report<'_>) -> io::Result<File> {
    let file = File::create(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            progress(Progress::Waiting);
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}
