//! The artifacts that `zmlc serve` is given: files, folders of them, and hub models, which it compiles into a cache.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use zmlc_runtime::{
    Artifact, LoadOptions, LoadedArtifact, Platform, PlatformOptions, Target, plugins,
    weights::ModelFiles,
};
use zmlc_server::{Cause, Repository};

use super::{console::Reported, plugin, stdin};

/// Where compiled hub models are kept.
pub(super) fn cache() -> Result<PathBuf> {
    Ok(plugins::home()?.join("models"))
}

/// The artifact of an address like `hf://org/name`, for the commit that the hub has now. Older ones for that address are removed.
fn compiled(address: &str) -> Result<PathBuf> {
    let files =
        ModelFiles::with_file(address)?.map_or_else(|| ModelFiles::open(address), |it| Ok(it.0))?;
    let hash = |parts: &[&str]| {
        let mut hasher = DefaultHasher::new();
        parts.hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    };
    let platform = plugin::platform(&PlatformOptions::default())?;
    let target = Target::nearest(&platform);
    let target: &str = target.as_ref();
    let folder = cache()?.join(hash(&[address, target]));
    let path =
        folder.join(hash(&[files.commit().unwrap_or_default(), env!("ZMLC_VERSION")]) + ".zmlc");
    drop(platform);
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    // Servers that start together compile it once.
    let lock = fs::File::open(&folder)?;
    lock.lock()?;
    if Artifact::browse(&path).is_err() {
        tracing::info!("compiling {address} into {}", path.display());
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["compile", "--target", target, "--output"]).arg(&path).arg(address);
        ensure!(command.status().context("cannot start the compiler")?.success(), Reported);
        let others = fs::read_dir(&folder)?.flatten().map(|it| it.path()).filter(|it| *it != path);
        others.for_each(|it| drop(fs::remove_file(it)));
    }
    Ok(path)
}

/// Files and folders, by the ids of the first.
pub(super) struct Places(Vec<(String, PathBuf)>);

impl Places {
    pub fn new(sources: &[PathBuf]) -> Result<Places> {
        let place = |path: &PathBuf| match path
            .to_str()
            .and_then(|it| Some((it, it.strip_prefix("hf://")?)))
        {
            Some((address, name)) => Ok((name.trim_end_matches('/').into(), compiled(address)?)),
            None => Ok((id_of(path), path.clone())),
        };
        sources.iter().map(place).collect::<Result<_>>().map(Places)
    }

    /// The artifacts that are there now. One that was named must be there `at_first`.
    pub fn files(&self, at_first: bool) -> Result<Vec<(String, PathBuf)>> {
        let mut all = Vec::<(String, PathBuf)>::new();
        for (id, path) in &self.0 {
            let mut found = Vec::new();
            if path.is_dir() {
                let unreadable = || format!("cannot read {}", path.display());
                ensure!(
                    !path.join("config.json").exists(),
                    "{} is a model's folder\n  help: make an artifact of it with `zmlc compile`",
                    path.display()
                );
                for entry in fs::read_dir(path).with_context(unreadable)? {
                    let file = entry.with_context(unreadable)?.path();
                    let is_artifact =
                        file.extension().is_some_and(|it| it == "zmlc") && file.is_file();
                    found.extend(
                        (is_artifact && !id_of(&file).starts_with('.'))
                            .then(|| (id_of(&file), file)),
                    );
                }
            } else if at_first || path.exists() {
                found.push((id.clone(), path.clone()));
            }
            found.sort();
            for (id, file) in found {
                ensure!(
                    all.iter().all(|it| it.0 != id),
                    "cannot serve `{id}`: each model needs an id of its own"
                );
                all.push((id, file));
            }
        }
        Ok(all)
    }
}

fn id_of(path: &Path) -> String {
    path.file_stem()
        .filter(|_| !stdin::is_stdin(path))
        .map_or("model".into(), |it| it.to_string_lossy().into())
}

/// What tells a file from the one that was in its place.
pub(super) fn version(path: &Path) -> String {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file);
    format!("{:?}", file.map(|it| (it.dev(), it.ino(), it.len(), it.modified().ok())))
}

pub(super) struct Shelf {
    pub places: Places,
    /// Those that were opened before the platform was, which needs to know their devices; each with its version then.
    pub opened: Mutex<BTreeMap<String, (String, Artifact)>>,
    pub open: fn(&Path) -> zmlc_runtime::Result<Artifact>,
    pub platform: Platform,
    pub options: LoadOptions,
}

impl Repository for Shelf {
    fn list(&self) -> Result<Vec<(String, String)>, Cause> {
        let opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        let files = self.places.files(false).map_err(|it| format!("{it:#}"))?.into_iter();
        Ok(files
            .map(|(id, path)| {
                (id.clone(), opened.get(&id).map_or_else(|| version(&path), |it| it.0.clone()))
            })
            .collect())
    }

    fn open(&self, id: &str) -> Result<LoadedArtifact, Cause> {
        let opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner).remove(id);
        let artifact = match opened {
            Some((_, artifact)) => artifact,
            None => (self.open)(
                &self
                    .places
                    .files(false)?
                    .into_iter()
                    .find(|it| it.0 == id)
                    .ok_or("its file is gone")?
                    .1,
            )?,
        };
        Ok(artifact.load_with(&self.platform, self.options.clone()))
    }
}
