//! Memory that a kernel fills. It may start uninitialized, so nothing here reads it first.

use crate::{Misfit, fits, volume};
use std::{marker::PhantomData, mem::MaybeUninit};

const HUGE_PAGE: usize = 2 << 20;

/// Room for floats, of which each task writes its own part.
pub struct Out<'a> {
    start: *mut f32,
    len: usize,
    capacity: usize,
    /// Whether a kernel has written all `len`.
    pub(crate) filled: bool,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it hands out only parts that the caller of `part` promises are not shared.
unsafe impl Sync for Out<'_> {}

/// Kernels write only numbers, so the slice stays initialized.
impl<'a, T: AsMut<[f32]> + ?Sized> From<&'a mut T> for Out<'a> {
    #[inline(always)]
    fn from(floats: &'a mut T) -> Out<'a> {
        let floats = floats.as_mut();
        Out::at(floats.as_mut_ptr(), floats.len())
    }
}

impl<'a> Out<'a> {
    #[inline(always)]
    fn at(start: *mut f32, len: usize) -> Out<'a> {
        Out { start, len, capacity: len, filled: false, borrow: PhantomData }
    }

    /// Views bytes, which must be aligned for floats.
    #[inline]
    pub fn uninit(bytes: &'a mut [MaybeUninit<u8>]) -> Result<Out<'a>, Misfit> {
        let start = bytes.as_mut_ptr().cast::<f32>();
        fits(start.is_aligned() && bytes.len().is_multiple_of(4), "alignment")?;
        if bytes.len() >= 2 * HUGE_PAGE {
            ask_for_huge_pages(bytes);
        }
        Ok(Out::at(start, bytes.len() / 4))
    }

    /// Its two halves.
    pub fn halves(self) -> [Out<'a>; 2] {
        let half = self.len / 2;
        [Out::at(self.start, half), Out::at(self.start.wrapping_add(half), half)]
    }

    /// The same room, to be filled with only `len` floats this time.
    #[inline(always)]
    pub fn resized(self, len: usize) -> Result<Out<'a>, Misfit> {
        fits(len <= self.capacity, "output")?;
        Ok(Out { len, filled: false, ..self })
    }

    /// What the kernel that it was last given to wrote.
    #[inline(always)]
    pub fn values(&self) -> Result<&[f32], Misfit> {
        fits(self.filled, "input")?;
        // SAFETY: all of it has been written, and nothing writes while this borrow lasts.
        Ok(unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    /// Fills it with zeros.
    pub fn zeroed(self) -> &'a mut [f32] {
        // SAFETY: the room is ours for `'a`, and is initialized here.
        unsafe {
            self.start.write_bytes(0, self.len);
            std::slice::from_raw_parts_mut(self.start, self.len)
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> *mut f32 {
        self.start
    }

    /// # Safety
    /// No other part that overlaps this one may be in use, and only numbers may be written.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &mut [MaybeUninit<f32>] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the part lies in the room, and the caller promises that it is its own.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start).cast(), len) }
    }

    /// A part, as room of its own.
    ///
    /// # Safety
    /// No other part that overlaps it may be in use.
    pub(crate) unsafe fn within(&self, start: usize, len: usize) -> Out<'_> {
        // SAFETY: the caller's promise, and kernels write only numbers.
        Out::at(unsafe { self.part(start, len) }.as_mut_ptr().cast(), len)
    }

    /// All of it.
    pub(crate) fn slots(self) -> &'a mut [MaybeUninit<f32>] {
        // SAFETY: the room is ours for `'a`, and this crate writes only numbers.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

/// Room for bytes.
pub struct OutBytes<'a>(pub(crate) &'a mut [MaybeUninit<u8>]);

impl<'a> From<&'a mut [MaybeUninit<u8>]> for OutBytes<'a> {
    fn from(bytes: &'a mut [MaybeUninit<u8>]) -> OutBytes<'a> {
        OutBytes(bytes)
    }
}

impl<'a> From<&'a mut [u8]> for OutBytes<'a> {
    fn from(bytes: &'a mut [u8]) -> OutBytes<'a> {
        // SAFETY: kernels write only initialized bytes.
        OutBytes(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) })
    }
}

/// XLA allocates its temporaries anew for each call, and large ones come as untouched pages. A fault for each 4 KiB
/// of them can take longer than the kernel. A system that refuses the advice has only those.
#[cold]
fn ask_for_huge_pages(bytes: &mut [MaybeUninit<u8>]) {
    let skipped = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let pages = &mut bytes[skipped..];
    // SAFETY: the memory is ours, and this advice changes none of its contents.
    unsafe {
        libc::madvise(
            pages.as_mut_ptr().cast(),
            pages.len() / HUGE_PAGE * HUGE_PAGE,
            libc::MADV_HUGEPAGE,
        )
    };
}

/// Where a float can be stored: scratch memory or an output.
///
/// # Safety
/// It must have the layout of an `f32`.
pub(crate) unsafe trait Slot: Copy + Send {
    fn of(value: f32) -> Self;

    /// The same memory, for code that is compiled once for both kinds.
    ///
    /// # Safety
    /// Only numbers may be written to it.
    #[inline(always)]
    unsafe fn erased(slots: &mut [Self]) -> &mut [MaybeUninit<f32>] {
        // SAFETY: the layouts are the same, and the caller keeps it initialized.
        unsafe { std::slice::from_raw_parts_mut(slots.as_mut_ptr().cast(), slots.len()) }
    }
}

// SAFETY: it is one.
unsafe impl Slot for f32 {
    #[inline(always)]
    fn of(value: f32) -> f32 {
        value
    }
}

// SAFETY: `MaybeUninit` has the layout of what it holds.
unsafe impl Slot for MaybeUninit<f32> {
    #[inline(always)]
    fn of(value: f32) -> Self {
        MaybeUninit::new(value)
    }
}

/// Room for results, of which each task writes its own part.
pub(crate) struct Room<'a>(pub *mut u8, PhantomData<&'a mut [u8]>);

// SAFETY: tasks write parts that do not overlap.
unsafe impl Sync for Room<'_> {}

impl<'a> Room<'a> {
    /// For `len` results of this size.
    pub fn new(OutBytes(out): OutBytes<'a>, len: usize, size: usize) -> Result<Self, Misfit> {
        fits(out.len() == volume([len, size]), "output")?;
        fits(out.as_ptr().addr().is_multiple_of(size), "alignment")?;
        Ok(Room(out.as_mut_ptr().cast(), PhantomData))
    }
}
