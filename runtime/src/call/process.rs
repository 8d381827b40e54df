//! Telling what a forked child inherited.

use crate::{Error, Result, plugins::internal::fork_count};

/// The process that made a handle.
#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    /// This one.
    #[inline]
    pub fn current() -> Process {
        Process(fork_count())
    }

    /// Fails in a forked child. Ask before taking a handle's lock, which a thread of the parent may have held at the fork.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.0 == fork_count() { Ok(()) } else { Err(Error::Forked) }
    }
}
