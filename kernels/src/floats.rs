//! Slices of any of the three float types, read as f32.

use half::{bf16, f16};

use crate::{
    Float, Misfit,
    output::Slot,
    simd::{Simd, WIDEST},
};

/// A slice of some [`Float`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
}

/// Evaluates `$body` with `$slice` as the typed slice.
macro_rules! typed {
    ($floats:expr, |$slice:ident| $body:expr) => {
        match $floats {
            $crate::Floats::F32($slice) => $body,
            $crate::Floats::F16($slice) => $body,
            $crate::Floats::BF16($slice) => $body,
        }
    };
}
pub(crate) use typed;

impl<'a> Floats<'a> {
    /// Views bytes, which must be aligned for the type.
    #[inline]
    pub fn new(float: Float, bytes: &'a [u8]) -> Result<Floats<'a>, Misfit> {
        let floats = match float {
            Float::F32 => bytemuck::try_cast_slice(bytes).map(Floats::F32),
            Float::F16 => bytemuck::try_cast_slice(bytes).map(Floats::F16),
            Float::BF16 => bytemuck::try_cast_slice(bytes).map(Floats::BF16),
        };
        floats.map_err(|_| Misfit("alignment"))
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        typed!(self, |slice| slice.len())
    }

    /// One vector from `at`, with zeros past the end.
    #[inline(always)]
    pub(crate) fn read<S: Simd>(self, s: S, at: usize) -> S::F {
        typed!(self, |slice| s.read(&slice[at..]))
    }

    /// Fills `out` with the values from `at`.
    #[inline(always)]
    pub(crate) fn widen<S: Simd, T: Slot>(self, s: S, at: usize, out: &mut [T]) {
        typed!(self, |slice| {
            let slice = &slice[at..][..out.len()];
            let whole = out.len() / S::LANES * S::LANES;
            for (from, to) in slice.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                s.write(to, s.read(from));
            }
            if whole < out.len() {
                s.write(&mut out[whole..], s.read(&slice[whole..]));
            }
        })
    }
}

pub(crate) trait Element: Copy + Default + Sync {
    /// # Safety
    /// `from` must point at `S::LANES` values.
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F;

    /// Fewer values than a vector holds, then zeros.
    #[inline(always)]
    fn read_short<S: Simd>(s: S, from: &[Self]) -> S::F {
        // SAFETY: the array is as long as any vector.
        unsafe { Self::load(s, padded(from).as_ptr()) }
    }
}

// Out of line, so that the loops around `read` stay small.
#[cold]
#[inline(never)]
fn padded<E: Element>(from: &[E]) -> [E; WIDEST] {
    let mut lanes = [E::default(); WIDEST];
    lanes[..from.len()].copy_from_slice(from);
    lanes
}

macro_rules! elements {
    ($($type:ty => $load:ident { $($more:item)? })*) => {$(
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F {
                // SAFETY: the caller's promise.
                unsafe { s.$load(from) }
            }

            $($more)?
        }
    )*};
}

elements! {
    f32 => load {
        #[inline(always)]
        fn read_short<S: Simd>(s: S, from: &[f32]) -> S::F {
            // SAFETY: the slice has that many values.
            unsafe { s.load_some(from.as_ptr(), from.len()) }
        }
    }
    f16 => load_f16 {}
    bf16 => load_bf16 {}
}
