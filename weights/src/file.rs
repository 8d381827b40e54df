//! Mapping files and replacing them whole. Shared with the other zmlc crates; not public API.

use std::{
    borrow::Cow,
    fs::{self, File, Metadata, Permissions},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use bytes::Bytes;
use memmap2::{Mmap, UncheckedAdvice};
use zmlc_shape::AlignedBytes;

/// Maps a file read-only. A pipe is read into aligned memory instead.
pub fn map(path: &Path) -> io::Result<Bytes> {
    Ok(map_releasable(path)?.0)
}

/// Like [`map`], but always a copy.
pub fn read(path: &Path) -> io::Result<Bytes> {
    read_open(&File::open(path)?)
}

/// [`read`] of a file that is open already.
pub fn read_open(mut file: &File) -> io::Result<Bytes> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(map_open(file)?.0);
    }
    let mut bytes = AlignedBytes::zeroed(metadata.len() as usize).map_err(io::Error::other)?;
    file.read_exact(&mut bytes).map(|()| bytes.into())
}

/// Like [`map`], and also gives the mapping if there is one.
pub fn map_releasable(path: &Path) -> io::Result<(Bytes, Option<Mapping>)> {
    let file = File::open(path)?;
    let (metadata, (bytes, mapping)) = (file.metadata()?, map_open(&file)?);
    if let Some(Mapping(map)) = &mapping {
        let path = std::path::absolute(path)?;
        let mut watched = watched();
        watched.retain(|it| it.map.strong_count() > 0);
        watched.push(Arc::new(Watched { map: Arc::downgrade(map), path, metadata }));
    }
    Ok((bytes, mapping))
}

/// A file that was mapped by its path, as it was then.
struct Watched {
    map: Weak<Mmap>,
    path: PathBuf,
    metadata: Metadata,
}

fn watched() -> MutexGuard<'static, Vec<Arc<Watched>>> {
    static WATCHED: Mutex<Vec<Arc<Watched>>> = Mutex::new(Vec::new());
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn file_under(bytes: &[u8]) -> Option<Arc<Watched>> {
    let holds = |map: Arc<Mmap>| map.as_ptr_range().contains(&bytes.as_ptr());
    watched().iter().find(|it| it.map.upgrade().is_some_and(holds)).cloned()
}

/// Whether `bytes` lie in a file from [`map`], and so would change with it.
pub fn is_mapped(bytes: &[u8]) -> bool {
    file_under(bytes).is_some()
}

/// Fails if `bytes` lie in a file from [`map`] that has been written to since. It does not read them, which might then kill the process.
pub fn check_unchanged(bytes: &[u8]) -> io::Result<()> {
    let Some(file) = file_under(bytes) else { return Ok(()) };
    let (identity, version) =
        (|it: &Metadata| (it.dev(), it.ino()), |it: &Metadata| (it.len(), it.modified().ok()));
    // A file that was replaced by rename, or removed, lives on as it was.
    match fs::metadata(&file.path).ok().filter(|now| identity(now) == identity(&file.metadata)) {
        Some(now) if version(&now) != version(&file.metadata) => Err(io::Error::other(format!(
            "{} was overwritten after it was opened\n  help: open it again",
            file.path.display()
        ))),
        _ => Ok(()),
    }
}

/// [`map_releasable`] of a file that is open already.
#[allow(unsafe_code)]
pub fn map_open(mut file: &File) -> io::Result<(Bytes, Option<Mapping>)> {
    if !file.metadata()?.is_file() {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        return Ok((AlignedBytes::copy_of(&bytes).map_err(io::Error::other)?.into(), None));
    }
    // SAFETY: sound while nothing rewrites the file in place. What runs on a device maps only zmlc's own
    // read-only files, and readers of any other call `check_unchanged`.
    // zmlc itself only ever replaces files by renaming, which leaves a mapping intact.
    let mapping = Mapping(Arc::new(unsafe { Mmap::map(file)? }));
    Ok((Bytes::from_owner(mapping.clone()), Some(mapping)))
}

/// A read-only mapping of a file.
#[derive(Clone)]
pub struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Mapping {
    /// The same bytes, whose pages stop being resident when the last clone is dropped. They stay
    /// readable through the mapping.
    pub fn released_after_use(&self, part: Bytes) -> Bytes {
        Bytes::from_owner(Lease { mapping: self.clone(), part })
    }
}

struct Lease {
    mapping: Mapping,
    part: Bytes,
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        &self.part
    }
}

impl Drop for Lease {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        /// A fault also maps neighbouring pages, up to a huge one, which may have been released before.
        const AROUND: usize = 2 << 20;

        let map = &self.mapping.0;
        let start = self.part.as_ptr().addr().wrapping_sub(map.as_ptr().addr());
        if start < map.len() {
            let end = (start + self.part.len()).next_multiple_of(AROUND).min(map.len());
            let start = start - start % AROUND;
            // SAFETY: the range is within a shared, read-only mapping of a file, so the next read
            // of a dropped page finds the same bytes.
            let _ = unsafe {
                map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start)
            };
        }
    }
}

/// The text of a file, in UTF-8 unless a byte-order mark says otherwise. Windows editors add one, and PowerShell's `>` writes UTF-16.
pub fn text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => {
            let message = format!("it is not {} text", encoding.name());
            Err(io::Error::new(io::ErrorKind::InvalidData, message))
        }
    }
}

/// The folder that `path` lies in, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// Writes `path` under a temporary name and renames it, so a failure leaves any old file whole.
pub fn replace(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        // Renaming would destroy a device or a pipe. For a folder, this reports the error.
        return write(&mut File::options().write(true).open(path)?);
    }
    // A symbolic link keeps pointing at the new content.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = folder_of(&path);
    if !folder.is_dir() {
        let message = format!("there is no folder {}", folder.display());
        return Err(io::Error::new(io::ErrorKind::NotFound, message));
    }
    let temporary = tempfile::Builder::new()
        .prefix(".zmlc-")
        .permissions(
            existing.map_or(Permissions::from_mode(0o666), |metadata| metadata.permissions()),
        )
        .tempfile_in(folder)?;
    let mut writer = BufWriter::new(temporary.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    temporary.persist(&path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("out");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let half =
            |out: &mut dyn Write| out.write_all(b"ne").and(Err(io::ErrorKind::StorageFull.into()));
        assert!(replace(&path, half).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn links_and_mappings_survive_a_replacement() {
        let dir = tempfile::tempdir().unwrap();
        let (target, link) = (dir.path().join("target"), dir.path().join("link"));
        fs::write(&target, "old").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mapped = map(&link).unwrap();
        replace(&link, |out| out.write_all(b"newer")).unwrap();
        assert!(link.is_symlink());
        assert_eq!((&mapped[..], &fs::read(&target).unwrap()[..]), (&b"old"[..], &b"newer"[..]));
    }
}
