//! Which `ptxas` a CUDA plugin runs. It must not be one that another user could have put there.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::Error;

const PTXAS: &str = "bin/ptxas";
/// What XLA runs of a toolkit, and what it links into programs.
const TOOLS: [&str; 2] = [PTXAS, "nvvm/libdevice/libdevice.10.bc"];
/// Where NVIDIA's wheels put one, for CUDA 13 and before.
const WHEELS: [&str; 2] = ["nvidia/cu13", "nvidia/cuda_nvcc"];

/// The toolkit that was unpacked with the plugin's wheel, by zmlc or by pip.
pub(crate) fn installed_with(plugin: &Path) -> Option<PathBuf> {
    let packages = plugin.ancestors().nth(2).filter(|it| it.ends_with("jax_plugins"))?.parent()?;
    Some(packages.join(WHEELS[0])).filter(|toolkit| toolkit.join(PTXAS).is_file())
}

/// Refuses the plugin if XLA could take a tool that other users can change. Without one from the
/// plugin's own install, XLA looks in the folders above the plugin and in the current one.
pub(crate) fn check(plugin: &Path) -> Result<(), Error> {
    let above = plugin.ancestors().skip(1).take(5);
    let searched = above.flat_map(|root| WHEELS.map(|it| (root.to_owned(), root.join(it))));
    let here = std::env::current_dir().map(|root| (root.clone(), root.join("cuda_sdk_lib")));
    let own = installed_with(plugin);
    let toolkits = searched.chain(here).filter(|it| own.as_ref().is_none_or(|own| *own == it.1));
    for (root, toolkit) in toolkits {
        for tool in TOOLS.map(|it| toolkit.join(it)) {
            let Ok(real) = tool.canonicalize() else { continue };
            let parts = tool.ancestors().chain(real.ancestors());
            let mut parts = parts.filter(|part| *part == root || !root.starts_with(part));
            if let Some(open) = parts.find(|part| is_open_to_others(part, plugin)) {
                let reason = format!(
                    "it could use {}, but other users can write to {}\n  help: let only its owner write there, or move the plugin and NVIDIA's tools",
                    tool.display(),
                    open.display()
                );
                return Err(Error::Load { path: plugin.into(), reason });
            }
        }
    }
    Ok(())
}

/// The owner of the plugin's folder is trusted, and its group if that can write there.
fn is_open_to_others(path: &Path, plugin: &Path) -> bool {
    let folder = plugin.parent().unwrap_or(plugin);
    let (Ok(it), Ok(folder)) = (fs::metadata(path), fs::metadata(folder)) else { return true };
    // SAFETY: it only reads a number.
    let user = unsafe { libc::geteuid() };
    let trusts_group = it.gid() == folder.gid() && folder.mode() & 0o020 != 0;
    ![0, user, folder.uid()].contains(&it.uid())
        || it.mode() & if trusts_group { 0o002 } else { 0o022 } != 0
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_private_toolkit_of_the_plugins_own_install_is_taken() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let files = ["jax_plugins/xla_cuda13/plugin.so", "a/b/plugin.so", "nvidia/cu13/bin/ptxas"];
        let [installed, stray, _] = files.map(|name| {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), "").unwrap();
            root.join(name)
        });
        assert_eq!(installed_with(&installed), Some(root.join("nvidia/cu13")));
        assert_eq!(installed_with(&stray), None);
        for plugin in [&installed, &stray] {
            for open in ["", "nvidia", "nvidia/cu13/bin", files[2]].map(|it| root.join(it)) {
                check(plugin).unwrap();
                fs::set_permissions(&open, PermissionsExt::from_mode(0o1777)).unwrap();
                let error = check(plugin).unwrap_err().to_string();
                assert!(error.contains("other users can write to"), "{error}");
                fs::set_permissions(&open, PermissionsExt::from_mode(0o755)).unwrap();
            }
        }
    }
}
