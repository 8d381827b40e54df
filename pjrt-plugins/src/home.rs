use std::path::PathBuf;

use crate::Error;

/// The folder for plugins and caches: `$ZMLC_HOME`, else `$XDG_CACHE_HOME/zmlc`, else `~/.cache/zmlc`.
pub fn home() -> Result<PathBuf, Error> {
    path_variable("ZMLC_HOME")
        .or_else(|| Some(path_variable("XDG_CACHE_HOME")?.join("zmlc")))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/zmlc")))
        .ok_or(Error::NoHome)
}

/// An empty variable counts as unset.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
