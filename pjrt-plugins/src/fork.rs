//! A forked child has none of a plugin's threads, some of which serve the whole process.

use std::{
    fs::File,
    io,
    os::fd::{FromRawFd, IntoRawFd},
    path::{Path, PathBuf},
    sync::{
        Once,
        atomic::{AtomicU32, Ordering},
    },
};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// From now on, [`count`] is higher in a child than in its parent.
pub(crate) fn watch() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which a child may do at once.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

#[inline]
pub(crate) fn count() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// A copy in memory, for the life of the process. The loader takes it for another library, and so starts it afresh.
pub(crate) fn copy(library: &Path) -> io::Result<PathBuf> {
    // SAFETY: the name is a C string, and a descriptor that this gives is ours.
    let mut copy = match unsafe { libc::memfd_create(c"zmlc-plugin".as_ptr(), libc::MFD_CLOEXEC) } {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: as above.
        descriptor => unsafe { File::from_raw_fd(descriptor) },
    };
    io::copy(&mut File::open(library)?, &mut copy)?;
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()).into())
}
