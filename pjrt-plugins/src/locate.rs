use std::path::{Path, PathBuf};

use crate::{Error, Pin, PlatformKind, home, home::path_variable};

/// How a plugin was found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// `ZMLC_<PLATFORM>_PLUGIN` names it.
    Variable,
    /// It is the pinned build, in [`home()`].
    Installed,
}

/// A plugin's library on disk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PluginFile {
    /// The shared library.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
}

impl PluginFile {
    /// A hash of the library's content, remembered until the file's size or modification time changes.
    pub fn id(&self) -> Result<String, Error> {
        crate::identity::identify(&self.path)
    }

    pub(crate) fn installed(pin: &Pin, home: &Path) -> Option<PluginFile> {
        let path = pin.folder(home).join(pin.file_name());
        path.is_file().then_some(PluginFile { path, origin: Origin::Installed })
    }
}

/// Finds the plugin for `kind`: the one that `ZMLC_<PLATFORM>_PLUGIN` names, else the installed one.
pub fn locate(kind: PlatformKind) -> Result<PluginFile, Error> {
    match path_variable(&kind.plugin_variable()) {
        Some(path) if path.is_file() => Ok(PluginFile { path, origin: Origin::Variable }),
        Some(path) => Err(Error::BadOverride { kind, path }),
        None => PluginFile::installed(Pin::of(kind)?, &home()?).ok_or(Error::NotInstalled { kind }),
    }
}
