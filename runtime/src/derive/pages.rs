//! The memory that a step's result is written to.

use std::ops::Range;

use memmap2::MmapMut;
use zmlc_shape::AlignedBytes;

use crate::{Bytes, Result};

/// From this size on, a result gets pages of its own. The allocator would keep those of a dead
/// intermediate resident.
const MAPPED: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;

struct Pages {
    map: MmapMut,
    used: Range<usize>,
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

/// `len` bytes that start as zeros at a multiple of 64, once `fill` has written to them.
pub(super) fn filled(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Bytes> {
    if len < MAPPED {
        let mut bytes = AlignedBytes::zeroed(len)?;
        return fill(&mut bytes).map(|()| bytes.into());
    }
    // What is never written never becomes resident, so the room for aligning is free.
    let room = if len < HUGE_PAGE { 0 } else { HUGE_PAGE };
    let mut map = MmapMut::map_anon(len.saturating_add(room))
        .map_err(|_| zmlc_shape::Error::OutOfMemory { bytes: len })?;
    let start = map.as_ptr().addr().wrapping_neg() % room.max(1);
    // Kernels stream through weights, and miss the TLB far less on huge pages. The tail stays on
    // small ones, or it would be rounded up. A system that refuses the advice has only those.
    #[cfg(target_os = "linux")]
    if room != 0 {
        let _ = map.advise(memmap2::Advice::NoHugePage);
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
    }
    let used = start..start + len;
    fill(&mut map[used.clone()])?;
    Ok(Bytes::from_owner(Pages { map, used }))
}
