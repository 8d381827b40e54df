//! Read-only copies of artifacts. Processes map those, and so share memory that overwriting the user's file cannot change.

use std::{
    cmp::Reverse,
    fs::{self, DirBuilder, File, Metadata, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, symlink},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::process::{Resource, geteuid, getrlimit};
use xxhash_rust::xxh3::xxh3_64;
use zmlc_shape::AlignedBytes;

use crate::{
    CacheUsage, Result,
    compile::cache::{LIMIT_VARIABLE, size_variable},
    plugins,
};

const EXTENSION: &str = "zmlc";
/// The extension of the link from a snapshot to the file that it was taken of.
const SOURCE: &str = "source";
const UNFINISHED: &str = "unfinished";
/// Large writes get large pages of the page cache, which are quicker to map.
const CHUNK: usize = 8 << 20;

/// The folders in which this user's snapshots are kept.
///
/// A snapshot appears by rename and never changes. It is locked for as long as any process maps it, and is not removed meanwhile.
pub struct Snapshots {
    /// In the order in which they are tried.
    folders: Vec<PathBuf>,
    limit: Option<u64>,
}

/// An open snapshot.
pub(crate) struct Snapshot {
    pub file: File,
    pub path: PathBuf,
}

impl Snapshots {
    /// In zmlc's cache, or else among the temporary files.
    pub fn new() -> Result<Snapshots> {
        let name = format!("zmlc-snapshots-{}", geteuid().as_raw());
        let cache = plugins::home().map(|home| home.join("cache"));
        let parents = cache.into_iter().chain([std::env::temp_dir()]);
        Ok(Snapshots {
            folders: parents.map(|parent| parent.join(&name)).collect(),
            limit: size_variable("ZMLC_SNAPSHOT_LIMIT")?.or(size_variable(LIMIT_VARIABLE)?),
        })
    }

    /// What they hold now.
    pub fn usage(&self) -> CacheUsage {
        total(self.private().flat_map(|folder| stored(folder)))
    }

    /// Removes all that are not in use, and says what went.
    pub fn clean(&self) -> CacheUsage {
        let sweep = |folder: &PathBuf| {
            let _turn = Turn::take(folder).ok()?;
            Some(Vec::from_iter(stored(folder).into_iter().filter(|it| remove(&it.0))))
        };
        total(self.private().filter_map(sweep).flatten())
    }

    fn private(&self) -> impl Iterator<Item = &PathBuf> {
        self.folders.iter().filter(|folder| is_private(fs::symlink_metadata(folder)))
    }

    /// The snapshot of `file`, which was opened at `path`, and whose manifest has this checksum. `None` if there is no room for one.
    pub(crate) fn of(&self, file: &File, path: &Path, manifest: u128) -> Option<Snapshot> {
        let metadata = file.metadata().ok()?;
        let name = format!("{}-{manifest:032x}.{EXTENSION}", version(&metadata));
        let take = |folder: &PathBuf| {
            let taken = self.take(file, path, &folder.join(&name));
            let explain = |error| tracing::debug!("no snapshot in {}: {error}", folder.display());
            taken.map_err(explain).ok()
        };
        let known = self.private().find_map(|it| open(&it.join(&name), metadata.len()).ok());
        known.or_else(|| self.folders.iter().find_map(take))
    }

    fn take(&self, file: &File, source: &Path, path: &Path) -> io::Result<Snapshot> {
        let (folder, before) = (path.parent().unwrap_or(path), file.metadata()?);
        // To write past the process's own limit would kill it.
        let limits = [self.limit, getrlimit(Resource::Fsize).current];
        if limits.into_iter().flatten().any(|limit| limit < before.len()) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        folder.parent().map(fs::create_dir_all).transpose()?;
        let _ = DirBuilder::new().mode(0o700).create(folder);
        if !is_private(fs::symlink_metadata(folder)) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let _turn = Turn::take(folder)?;
        // Workers that start together wait here for the first.
        if let Ok(snapshot) = open(path, before.len()) {
            return Ok(snapshot);
        }
        self.make_room(folder, before.len())?;
        let unfinished = folder.join(UNFINISHED);
        let written = copy(file, &unfinished).and_then(|()| {
            if version(&file.metadata()?) != version(&before) {
                return Err(io::Error::other("the file changed while it was copied"));
            }
            let _ = fs::remove_file(path.with_extension(SOURCE));
            symlink(source.canonicalize()?, path.with_extension(SOURCE))?;
            fs::rename(&unfinished, path)
        });
        written.inspect_err(|_| _ = fs::remove_file(&unfinished))?;
        open(path, before.len())
    }

    /// Removes the snapshots of files that have changed or gone, and then those that were used longest ago.
    fn make_room(&self, folder: &Path, size: u64) -> io::Result<()> {
        let mut kept = stored(folder);
        kept.retain(|(path, _)| is_current(path) || !remove(path));
        kept.sort_unstable_by_key(|(_, metadata)| Reverse(metadata.mtime()));
        let (disk, mut used) = (rustix::fs::statvfs(folder)?, total(kept.clone()).bytes);
        let room = disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(used);
        let limit = self.limit.map_or(room / 2, |limit| limit.min(room));
        while size <= limit
            && used + size > limit
            && let Some((path, metadata)) = kept.pop()
        {
            used -= if remove(&path) { metadata.len() } else { 0 };
        }
        if used + size <= limit { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }
}

/// The right to change a folder.
struct Turn(File);

impl Turn {
    fn take(folder: &Path) -> io::Result<Turn> {
        let file = File::create(folder.join("lock"))?;
        file.lock()?;
        // A writer was killed.
        let _ = fs::remove_file(folder.join(UNFINISHED));
        Ok(Turn(file))
    }
}

impl Drop for Turn {
    /// Closing would not do: a child that was forked meanwhile has the file open too.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// It differs for each file, and after each write.
fn version(file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let parts = [[file.dev(), file.ino(), file.len(), 0], times.map(i64::cast_unsigned)];
    format!("{:016x}", xxh3_64(bytemuck::bytes_of(&parts)))
}

/// Whether it is this user's alone. An artifact holds machine code, so nobody else may supply one.
fn is_private(metadata: io::Result<Metadata>) -> bool {
    metadata.is_ok_and(|it| it.uid() == geteuid().as_raw() && it.mode() & 0o077 == 0)
}

fn is_current(snapshot: &Path) -> bool {
    let name = snapshot.file_name().unwrap_or_default().to_string_lossy();
    fs::metadata(snapshot.with_extension(SOURCE)).is_ok_and(|it| name.starts_with(&version(&it)))
}

fn open(path: &Path, size: u64) -> io::Result<Snapshot> {
    let file = File::open(path)?;
    // A mapping keeps the lock after the file is closed.
    file.lock_shared()?;
    if !is_private(file.metadata()) || file.metadata()?.len() != size {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let _ = file.set_modified(SystemTime::now());
    Ok(Snapshot { file, path: path.into() })
}

/// It is not synced. Every section is checked before it is used, and one that a crash damaged is read from the user's file.
fn copy(from: &File, path: &Path) -> io::Result<()> {
    let to = File::options().write(true).create_new(true).mode(0o400).open(path)?;
    if rustix::fs::ioctl_ficlone(&to, from).is_ok() {
        return Ok(());
    }
    let size = from.metadata()?.len();
    let mut chunk = AlignedBytes::zeroed(CHUNK).map_err(io::Error::other)?;
    (0..size).step_by(CHUNK).try_for_each(|at| {
        let chunk = &mut chunk[..CHUNK.min((size - at) as usize)];
        from.read_exact_at(chunk, at).and_then(|()| to.write_all_at(chunk, at))
    })
}

fn stored(folder: &Path) -> Vec<(PathBuf, Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let snapshots = entries.filter(|it| it.path().extension().is_some_and(|it| it == EXTENSION));
    snapshots.filter_map(|it| Some((it.path(), it.metadata().ok()?))).collect()
}

fn total(snapshots: impl IntoIterator<Item = (PathBuf, Metadata)>) -> CacheUsage {
    snapshots.into_iter().fold(CacheUsage::default(), |sum, (_, metadata)| CacheUsage {
        entries: sum.entries + 1,
        bytes: sum.bytes + metadata.len(),
    })
}

/// Gives whether it went. One that is in use would free no room.
fn remove(snapshot: &Path) -> bool {
    let is_in_use = File::open(snapshot)
        .is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    !is_in_use && discard(snapshot)
}

/// Removes a snapshot even if it is in use, and gives whether it went.
pub(crate) fn discard(snapshot: &Path) -> bool {
    let _ = fs::remove_file(snapshot.with_extension(SOURCE));
    fs::remove_file(snapshot).is_ok()
}
