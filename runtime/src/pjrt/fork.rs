//! A forked child has none of XLA's threads, and would wait for them for ever.

use std::sync::{
    Once,
    atomic::{AtomicBool, Ordering},
};

use crate::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// From now on, a child of this process fails [`check`].
pub(super) fn watch() {
    extern "C" fn in_child() {
        IS_CHILD.store(true, Ordering::Relaxed);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which a child may do at once.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Some of XLA's threads serve the whole process, so a platform that the child makes is no help.
#[inline]
pub fn check() -> Result<()> {
    if IS_CHILD.load(Ordering::Relaxed) { Err(Error::Forked) } else { Ok(()) }
}
