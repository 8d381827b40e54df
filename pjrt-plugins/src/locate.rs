use std::{
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use crate::{Error, Pin, PlatformKind, home, home::path_variable};

/// How a plugin was found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// `ZMLC_<PLATFORM>_PLUGIN` names it.
    Variable,
    /// It lies beside the running program, as in a bundle.
    Bundled,
    /// It is the pinned build, in [`home()`].
    Installed,
    /// It is the CPU plugin's own wheel, where pip put it beside zmlc's Python module.
    Package,
}

/// A plugin's library on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PluginFile {
    /// The shared library.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
    pub(crate) kind: PlatformKind,
}

impl PluginFile {
    /// A hash of the library's content, remembered until the file's size or modification time changes.
    pub fn id(&self) -> Result<String, Error> {
        crate::identity::identify(&self.path)
    }

    /// Whether this is a CUDA install that lacks the libraries needed to run.
    ///
    /// It is false for a plugin that a variable names, whose libraries are the user's to provide.
    pub fn is_compile_only(&self) -> bool {
        self.origin == Origin::Installed
            && Pin::of(PlatformKind::Cuda).is_ok_and(|pin| self.lacks_part_of(pin))
    }

    /// Fails if the install [is compile-only](Self::is_compile_only), saying how to complete it.
    pub fn check_runnable(&self) -> Result<(), Error> {
        if self.is_compile_only() {
            return Err(Error::CompileOnly { kind: PlatformKind::Cuda });
        }
        Ok(())
    }

    pub(crate) fn lacks_part_of(&self, pin: &Pin) -> bool {
        let home = self.path.ancestors().find(|home| pin.library(home) == self.path);
        home.is_some_and(|home| !pin.has(home, |_| true))
    }

    /// A plugin counts as installed once it has all that compiling needs.
    fn installed(pin: &Pin, home: &Path) -> Option<PluginFile> {
        pin.has(home, |wheel| !wheel.only_for_running).then(|| PluginFile {
            path: pin.library(home),
            origin: Origin::Installed,
            kind: pin.kind,
        })
    }
}

/// Each file that a bundle needs of `plugin`, the library first, and its path in the bundle.
pub fn bundled_files(
    plugin: &PluginFile,
    kind: PlatformKind,
) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
    let mut names = Pin::of(kind)?.files().map(PathBuf::from);
    let library = names.next().unwrap_or_default();
    // Another build brings its own libraries, from wherever the system has them.
    let root = plugin.path.ancestors().find(|root| root.join(&library) == plugin.path);
    let root = root.filter(|_| plugin.origin != Origin::Variable);
    let others = names.filter_map(|name| Some((root?.join(&name), name)));
    Ok([(plugin.path.clone(), library)].into_iter().chain(others).collect())
}

static PACKAGES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has [`locate`] also look in these folders of Python packages.
pub fn search_packages(folders: Vec<PathBuf>) {
    *PACKAGES.lock().unwrap_or_else(PoisonError::into_inner) = folders;
}

/// Finds the plugin for `kind`: the one that `ZMLC_<PLATFORM>_PLUGIN` names, else one beside the
/// running program, else the installed one.
pub fn locate(kind: PlatformKind) -> Result<PluginFile, Error> {
    match path_variable(&kind.plugin_variable()) {
        Some(path) if path.is_file() => {
            return Ok(PluginFile { path, origin: Origin::Variable, kind });
        }
        Some(path) => return Err(Error::BadOverride { kind, path }),
        None => {}
    }
    let pin = Pin::of(kind)?;
    let beside = std::env::current_exe()
        .ok()
        .zip(pin.files().next())
        .map(|(program, name)| program.with_file_name(name));
    let packages = PACKAGES.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let packaged = packages.into_iter().filter(|_| kind == PlatformKind::Cpu);
    let packaged = packaged.map(|folder| (folder.join(pin.wheels[0].files[0]), Origin::Package));
    let mut found = beside.map(|path| (path, Origin::Bundled)).into_iter().chain(packaged);
    match found.find(|(path, _)| path.is_file()) {
        Some((path, origin)) => Ok(PluginFile { path, origin, kind }),
        None => PluginFile::installed(pin, &home()?).ok_or(Error::NotInstalled { kind }),
    }
}
