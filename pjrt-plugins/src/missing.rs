//! The shared libraries that the dynamic loader does not find for a plugin. It stops at the first.

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{
    Error,
    elf::{Dependencies, Elf},
};

/// How the names of ROCm's own copies of the system's libraries begin.
const SYSDEPS: &str = "librocm_sysdeps_";

/// Loads those copies that a plugin needs. They lie in a folder within ROCm's, which its run path lacks.
pub(crate) fn preload_rocm(path: &Path) {
    let wants = Elf::open(path).and_then(|elf| elf.dependencies()).unwrap_or_default();
    let own = std::env::var_os("ROCM_PATH").map(|root| Path::new(&root).join("lib"));
    let folders = Vec::from_iter(own.into_iter().chain(folders(path, &wants)));
    for name in wants.needed.iter().filter(|it| it.starts_with(SYSDEPS)) {
        let found =
            folders.iter().map(|it| it.join("rocm_sysdeps/lib").join(name)).find(|it| it.is_file());
        // SAFETY: the plugin asks for this library. If it fails to load, so does the plugin, whose error names it.
        std::mem::forget(found.map(|it| unsafe { Library::open(Some(&it), RTLD_LAZY) }));
    }
}

/// Its run path.
fn folders(path: &Path, wants: &Dependencies) -> Vec<PathBuf> {
    let origin = path.parent().unwrap_or(path).to_string_lossy();
    wants
        .folders
        .iter()
        .map(|it| it.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into())
        .collect()
}

/// The error for a plugin that the dynamic loader refused with `reason`.
pub(crate) fn explain(path: &Path, reason: String) -> Error {
    let path = path.to_owned();
    if let Some(version) =
        reason.split_once("version `").and_then(|it| it.1.split_once("' not found")).map(|it| it.0)
    {
        let needed = version
            .strip_prefix("GLIBC_")
            .map_or(format!("a libstdc++ with {version}"), |it| format!("glibc {it}"));
        let reason = format!(
            "it needs {needed}, which is newer than this system's ({reason})\n  help: run zmlc on a newer system, or in a container of one"
        );
        return Error::Load { path, reason };
    }
    let first = reason.split_once(": cannot open shared object file").map(|(name, _)| name);
    let Some(first) = first.filter(|name| Path::new(name) != path) else {
        return Error::Load { path, reason };
    };
    let wants = Elf::open(&path).and_then(|elf| elf.dependencies()).unwrap_or_default();
    let folders = folders(&path, &wants);
    let beside = |name: &str| folders.iter().any(|folder| folder.join(name).is_file());
    let mut libraries = wants.needed.clone();
    libraries.retain(|name| !beside(name) && !on_system(name));
    // It may be what one of the plugin's libraries needs in turn.
    if !libraries.iter().any(|name| name == first) {
        libraries.push(first.to_owned());
    }
    let rocm = wants.needed.iter().find_map(|name| name.strip_prefix("libamdhip64.so."));
    let install = match rocm {
        Some("7") if wants.needed.iter().any(|it| it.starts_with(SYSDEPS)) => {
            "ROCm 7.14 in /opt/rocm".into()
        }
        Some(version) => format!("ROCm {version} in /opt/rocm"),
        None => "the packages that provide them".into(),
    };
    Error::MissingLibraries { path, libraries, install }
}

fn on_system(name: &str) -> bool {
    // SAFETY: RTLD_NOLOAD searches for the library, but runs none of its code.
    let found = unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) };
    // One that is found but not loaded fails with no message.
    !matches!(found, Err(libloading::Error::DlOpen { .. }))
}

#[test]
fn a_system_that_is_too_old_is_named() {
    let reason = "/lib64/libm.so.6: version `GLIBC_2.31' not found (required by /p.so)";
    let message = explain("/p.so".as_ref(), reason.into()).to_string();
    assert!(
        message.contains("it needs glibc 2.31, which is newer than this system's"),
        "{message}"
    );
}
