//! Compiled programs on disk. Processes share it without locks: entries appear by rename and never change.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{
    Bytes, Error, PlatformOptions, Result,
    data::container::{Container, Kind, SectionId, Writer},
    platform::select,
    plugins,
};

const ENTRY: Kind = Kind { magic: *b"\x89ZMLK\r\n\x1a", name: "cache entry", version: 1 };
const EXTENSION: &str = "exe";

/// How the names of unfinished entries begin.
const UNFINISHED: &str = ".zmlc-";
pub(crate) const LIMIT_VARIABLE: &str = "ZMLC_CACHE_LIMIT";
const DEFAULT_LIMIT: u64 = 2 << 30;

/// The folder in which compiled programs are kept. A [`Platform`](crate::Platform) uses it by itself.
#[derive(Debug, Clone)]
pub struct CompileCache {
    dir: Arc<Path>,
    limit: u64,
}

/// What a [`CompileCache`] holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    /// The number of programs.
    pub entries: usize,
    /// Their size, with anything that a killed writer left.
    pub bytes: u64,
}

/// One of the cache's own files.
struct Stored {
    used: SystemTime,
    size: u64,
    path: PathBuf,
    finished: bool,
}

/// Everything that decides what XLA generates, as named parts.
pub(crate) struct Key<'a>(pub &'a [(&'a str, String)]);

pub(crate) struct Entry<'a> {
    cache: &'a CompileCache,
    path: PathBuf,
    key: String,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    key: String,
    executable: SectionId,
}

impl CompileCache {
    /// The cache that a platform with these options would use.
    pub fn new(options: &PlatformOptions) -> Result<CompileCache> {
        let limit = match options.cache_limit {
            Some(given) => given,
            None => size_variable(LIMIT_VARIABLE)?.unwrap_or(DEFAULT_LIMIT),
        };
        let dir = options
            .cache_dir
            .clone()
            .map_or_else(|| plugins::home().map(|home| home.join("cache")), Ok)?;
        Ok(CompileCache { dir: dir.into(), limit })
    }

    /// The folder, which need not exist yet.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Past this many bytes, the programs that were used longest ago are removed.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// What it holds now.
    pub fn usage(&self) -> Result<CacheUsage> {
        Ok(usage(&self.files()?))
    }

    /// Removes every program, and says what went. Other processes may be using the cache meanwhile.
    pub fn clean(&self) -> Result<CacheUsage> {
        let files = self.files()?;
        for Stored { path, .. } in &files {
            match fs::remove_file(path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(Error::Io { action: "remove", path: path.clone(), cause });
                }
                _ => {}
            }
        }
        Ok(usage(&files))
    }

    fn files(&self) -> Result<Vec<Stored>> {
        let describe = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            let name = path.file_name()?.to_str()?;
            // The folder may be one that the user keeps other things in.
            let is_hash =
                |stem: &str| stem.len() == 32 && stem.bytes().all(|byte| byte.is_ascii_hexdigit());
            let finished =
                name.split_once('.').is_some_and(|(stem, rest)| is_hash(stem) && rest == EXTENSION);
            let (used, size) = (metadata.modified().ok()?, metadata.len());
            (finished || name.starts_with(UNFINISHED)).then_some(Stored {
                used,
                size,
                path,
                finished,
            })
        };
        match fs::read_dir(&self.dir) {
            Ok(entries) => Ok(entries.flatten().filter_map(describe).collect()),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(Error::Io { action: "read", path: self.dir.to_path_buf(), cause }),
        }
    }

    pub(crate) fn entry(&self, Key(parts): &Key<'_>) -> Entry<'_> {
        let key: String =
            parts.iter().map(|(name, value)| format!("{name}: {value:?}\n")).collect();
        let path = self.dir.join(format!("{:032x}.{EXTENSION}", xxh3_128(key.as_bytes())));
        tracing::debug!("cache key of {}:\n{key}", path.display());
        Entry { cache: self, path, key }
    }

    fn evict(&self) {
        let (mut files, mut kept) = (self.files().unwrap_or_default(), 0);
        files.sort_unstable_by_key(|file| std::cmp::Reverse(file.used));
        for file in files {
            kept += file.size;
            if kept > self.limit {
                let _ = fs::remove_file(file.path);
            }
        }
    }
}

fn usage(files: &[Stored]) -> CacheUsage {
    let entries = files.iter().filter(|file| file.finished).count();
    CacheUsage { entries, bytes: files.iter().map(|file| file.size).sum() }
}

/// The bytes that an environment variable gives, if it is set.
pub(crate) fn size_variable(name: &'static str) -> Result<Option<u64>> {
    let expected = "a size, such as 500MB or 2GiB";
    let parse = |value: String| {
        size(&value).ok_or_else(|| Error::Setting { name, value, expected: expected.into() })
    };
    select::variable(name).map(parse).transpose()
}

fn size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (unit, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |unit| (unit, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit)?;
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some((number * base.powi(power as i32)) as u64)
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
    fn sizes_have_decimal_or_binary_units() {
        let sizes = ["0", "12", "500MB", " 1.5 GiB", "2k", "3b", "-1", "lots", "MB", ""].map(size);
        let good = [0, 12, 500_000_000, 3 << 29, 2000, 3].map(Some);
        assert_eq!(sizes[..], [&good[..], &[None; 4]].concat());
    }

    #[test]
    fn the_least_recently_used_entry_is_evicted() {
        let dir = tempfile::tempdir().unwrap();
        let cache = CompileCache { dir: dir.path().into(), limit: 25_000 };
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
