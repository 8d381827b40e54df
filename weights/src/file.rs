//! Mapping files and replacing them whole. Shared with the other zmlc crates; not public API.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use bytes::Bytes;
use zmlc_shape::AlignedBytes;

/// Maps a file read-only. A pipe is read into aligned memory instead.
#[allow(unsafe_code)]
pub fn map(path: &Path) -> io::Result<Bytes> {
    let mut file = File::open(path)?;
    if !file.metadata()?.is_file() {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        return Ok(AlignedBytes::copy_of(&bytes).map_err(io::Error::other)?.into());
    }
    // SAFETY: sound while nothing rewrites the file in place, which the docs ask of callers.
    // zmlc itself only ever replaces files by renaming, which leaves a mapping intact.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file)? }))
}

/// Text as UTF-8 without a byte-order mark. Windows editors add one, and PowerShell's `>` writes UTF-16.
pub fn utf8(text: Bytes) -> Bytes {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = text[2..].as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into()
    };
    match text[..] {
        [0xef, 0xbb, 0xbf, ..] => text.slice(3..),
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => text,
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
