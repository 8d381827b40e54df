//! A forked child has none of a plugin's threads, some of which serve the whole process.

use std::{
    fs::File,
    io,
    os::fd::{FromRawFd, IntoRawFd},
    path::{Path, PathBuf},
    sync::{
        Once,
        atomic::{AtomicPtr, AtomicU32, Ordering},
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

/// It differs between a process and a child that was forked after a plugin was loaded.
#[inline]
pub fn count() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// A static that a forked child makes afresh. Its parent's may be locked by a thread that the child lacks.
pub struct PerProcess<T: 'static> {
    /// Null, or a leaked value with the [`count`] of the process that made it.
    current: AtomicPtr<(u32, T)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    /// `make` may run twice if threads race, and then one result is dropped.
    pub const fn new(make: fn() -> T) -> PerProcess<T> {
        PerProcess { current: AtomicPtr::new(std::ptr::null_mut()), make }
    }

    /// This process's value.
    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: what was once stored is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0 == count()) {
                return value;
            }
            watch();
            let made = Box::into_raw(Box::new((count(), (self.make)())));
            let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
            if self.current.compare_exchange(seen, made, success, failure).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(made) });
            }
        }
    }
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
