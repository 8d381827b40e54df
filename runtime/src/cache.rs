//! Compiled programs on disk. Processes share it without locks: entries appear by rename and never change.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    Bytes, Error, Result,
    container::{Container, Kind, SectionId, Writer},
};

const ENTRY: Kind = Kind { magic: *b"\x89ZMLK\r\n\x1a", name: "cache entry", version: 1 };
const EXTENSION: &str = "exe";

/// Past this many bytes, the entries that were used longest ago are removed.
const LIMIT: u64 = 2 << 30;

#[derive(Clone)]
pub(crate) struct Cache {
    dir: Arc<Path>,
    limit: u64,
}

/// Everything that decides what XLA generates, as named parts.
pub(crate) struct Key<'a>(pub &'a [(&'a str, String)]);

pub(crate) struct Entry<'a> {
    cache: &'a Cache,
    path: PathBuf,
    key: String,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    key: String,
    executable: SectionId,
}

impl Cache {
    pub fn new(dir: PathBuf) -> Cache {
        Cache { dir: dir.into(), limit: LIMIT }
    }

    pub fn entry(&self, Key(parts): &Key<'_>) -> Entry<'_> {
        let key: String =
            parts.iter().map(|(name, value)| format!("{name}: {value:?}\n")).collect();
        let path = self.dir.join(format!("{:032x}.{EXTENSION}", xxh3_128(key.as_bytes())));
        tracing::debug!("cache key of {}:\n{key}", path.display());
        Entry { cache: self, path, key }
    }

    fn evict(&self) {
        let describe = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            (path.extension()? == EXTENSION).then_some((
                metadata.modified().ok()?,
                metadata.len(),
                path,
            ))
        };
        let mut entries: Vec<_> =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().filter_map(describe).collect();
        entries.sort_unstable();
        let mut kept = 0;
        for (_, size, path) in entries.into_iter().rev() {
            kept += size;
            if kept > self.limit {
                let _ = fs::remove_file(path);
            }
        }
    }
}

impl Entry<'_> {
    /// An entry that is absent, damaged or of another key is a miss.
    pub fn read(&self) -> Option<Bytes> {
        let bytes = fs::read(&self.path).ok()?.into();
        let (container, manifest) =
            Container::parse::<Manifest>(&ENTRY, bytes, String::new()).ok()?;
        let executable =
            container.section(manifest.executable).ok().filter(|_| manifest.key == self.key)?;
        let _ = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(executable)
    }

    pub fn write(self, executable: Bytes) -> Result<()> {
        let dir = &self.cache.dir;
        fs::create_dir_all(dir).map_err(|cause| Error::Io {
            action: "create",
            path: dir.to_path_buf(),
            cause,
        })?;
        let mut writer = Writer::default();
        let manifest =
            Manifest { key: self.key, executable: writer.add("executable".into(), executable) };
        writer.save(&ENTRY, &manifest, &self.path)?;
        self.cache.evict();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_is_evicted() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache { dir: dir.path().into(), limit: 25_000 };
        let entry = |name: &str| cache.entry(&Key(&[("program", name.to_owned())]));
        for (name, age) in [("a", 1), ("b", 2)] {
            entry(name).write(vec![1; 10_000].into()).unwrap();
            let long_ago = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age);
            File::open(entry(name).path).unwrap().set_modified(long_ago).unwrap();
        }
        assert!(entry("a").read().is_some());
        entry("c").write(vec![1; 10_000].into()).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| entry(name).read().is_some()), [true, false, true]);
    }
}
