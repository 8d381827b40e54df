//! Working memory that each thread keeps between kernels.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// What the memory is for. A thread may hold one of each.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Job,
    Task,
    Panel,
    /// A piece of a task's input or result.
    Piece,
    /// A map's registers.
    Map,
}

thread_local! {
    static KEPT: [Cell<Vec<Line>>; 5] = const { [const { Cell::new(Vec::new()) }; 5] };
}

/// Aligned memory with stale contents, which goes back to the thread when dropped.
pub(crate) struct Scratch(Vec<Line>, Use);

impl Scratch {
    #[inline]
    pub fn take(purpose: Use) -> Scratch {
        // In an `atexit` handler, the thread's storage is gone.
        Scratch(KEPT.try_with(|kept| kept[purpose as usize].take()).unwrap_or_default(), purpose)
    }

    #[inline]
    pub fn slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        if self.0.len() * size_of::<Line>() < bytes {
            self.0 = vec![Line::zeroed(); bytes.div_ceil(size_of::<Line>())];
        }
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }

    /// Several slices, each starting on a cache line.
    #[inline]
    pub fn floats<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = self.slice(lens.iter().map(|len| len.next_multiple_of(16)).sum());
        lens.map(|len| {
            let part;
            (part, rest) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(16));
            &mut part[..len]
        })
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        let _ = KEPT.try_with(|kept| kept[self.1 as usize].set(std::mem::take(&mut self.0)));
    }
}
