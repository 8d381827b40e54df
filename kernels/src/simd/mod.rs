//! The vector operations that kernels are written in, once for each instruction set.
//!
//! A value of a [`Simd`] type proves that the processor has its instructions. Everything that uses
//! one is `#[inline(always)]`, down from the closure given to [`Simd::run`]: only there does the
//! compiler have those instructions enabled.

pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

#[cfg(target_arch = "aarch64")]
use self::neon::Neon;
#[cfg(target_arch = "x86_64")]
use self::{avx2::Avx2, avx512::Avx512};
pub(crate) use self::{integer::Integers, portable::Portable};
use crate::{Isa, floats::Element, output::Slot};

/// How far ahead weights are prefetched, in bytes, always in the order of their addresses: several
/// streams at once can halve a core's bandwidth.
pub(crate) const AHEAD: usize = 8192;
/// No vector has more lanes.
pub(crate) const WIDEST: usize = 16;
/// Adding this leaves a whole number, with the exponent's bias, in the low bits.
const MAGIC: f32 = 12_582_912.0 + 127.0;

#[derive(Clone, Copy)]
pub(crate) enum Level {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(Neon<true>),
}

/// Evaluates `$body` with `$s` as the level's [`Simd`].
macro_rules! dispatch {
    ($level:expr, |$s:ident| $body:expr) => {
        match $level {
            $crate::simd::Level::Portable($s) if const { $crate::HAS_PORTABLE } => $body,
            $crate::simd::Level::Portable(_) => unreachable!("this build has no portable kernels"),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512Vnni($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Dotprod($s) => $body,
        }
    };
}
pub(crate) use dispatch;

/// [`dispatch`] for code that multiplies no integers, of which levels that differ only in that share one copy.
macro_rules! dispatch_floats {
    ($level:expr, |$s:ident| $body:expr) => {
        match $level {
            $crate::simd::Level::Portable($s) if const { $crate::HAS_PORTABLE } => $body,
            $crate::simd::Level::Portable(_) => unreachable!("this build has no portable kernels"),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512Vnni(vnni) => {
                let $s = $crate::simd::Simd::floats(vnni);
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Dotprod(dotprod) => {
                let $s = $crate::simd::Simd::floats(dotprod);
                $body
            }
        }
    };
}
pub(crate) use dispatch_floats;

/// Evaluates `$body` in a function of its own that has the instructions of `$s` enabled.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $crate::simd::Simd::run(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

impl Level {
    pub fn best(limit: Isa) -> Level {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().and_then(|it| it.with(amx::Amx::detect()?)).map(Level::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Level::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().and_then(Neon::with_bf16).map(Level::Dotprod),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Level::Dotprod),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Level::Neon),
            None::<Level>,
        ];
        let best = levels.into_iter().flatten().find(|level| level.isa() <= limit);
        best.unwrap_or(Level::Portable(Portable))
    }

    /// AVX-512 with a stand-in for the matrix registers.
    #[cfg(test)]
    pub fn with_stand_in() -> Option<Level> {
        #[cfg(target_arch = "x86_64")]
        return Avx512::detect()?.with(amx::Amx::StandIn).map(Level::Avx512Vnni);
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    pub fn isa(self) -> Isa {
        if let Level::Portable(s) = self { s.isa() } else { dispatch!(self, |s| s.isa()) }
    }
}

/// 32 activations, rounded to bytes that share a scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rounded {
    /// Four signed bytes each, from -127 to 127.
    pub values: [i32; 8],
    pub scale: f32,
    /// The values' sum times -8 and times -128, which undo the bias of unsigned 4-bit and 8-bit weights.
    pub offsets: [i32; 2],
    /// The values' sum times the scale. This and all below are 0 until [`sum_up`](Self::sum_up).
    pub total: f32,
    /// The first half's part of that.
    pub first: f32,
    /// For each half, what makes 6-bit weights count from 32, in the form of the level's running sums.
    pub middles: [i32; 2],
}

impl Rounded {
    /// What to multiply by before rounding.
    #[inline(always)]
    fn inverse(largest: f32) -> f32 {
        if largest > 1e-35 { 127.0 / largest } else { 0.0 }
    }

    /// The bytes of a block with an infinity mean nothing, not even their signs, so its scale is NaN.
    #[inline(always)]
    fn new(values: [i32; 8], largest: f32, sum: i32) -> Rounded {
        let scale = if largest.is_finite() { largest * (1.0 / 127.0) } else { f32::NAN };
        Rounded {
            values,
            scale,
            offsets: [sum * -8, sum * -128],
            total: 0.0,
            first: 0.0,
            middles: [0; 2],
        }
    }

    #[inline(always)]
    pub fn sum_up<S: Integers>(&mut self) {
        self.total = (self.offsets[0] / -8) as f32 * self.scale;
        let bytes: [[[i8; 4]; 4]; 2] = bytemuck::cast(self.values);
        self.first = bytes[0].as_flattened().iter().map(|&it| i32::from(it)).sum::<i32>() as f32
            * self.scale;
        for (middle, half) in self.middles.iter_mut().zip(bytes) {
            let pairs = |at: usize| {
                half.iter().map(|four| i32::from(four[at]) + i32::from(four[at + 1])).sum::<i32>()
                    * -32
            };
            *middle = if S::DOT { pairs(0) + pairs(2) } else { pairs(0) & 0xffff | pairs(2) << 16 };
        }
    }
}

pub(crate) trait Simd: Copy + Send + Sync {
    /// 8 or 16.
    const LANES: usize;
    /// Whether the registers hold 32 vectors, and not 16.
    const ROOMY: bool;
    /// The columns in a panel of packed weights: as many vectors as a tile has registers for.
    const PANEL: usize = Self::LANES * if Self::ROOMY { 4 } else { 2 };
    /// Whether any processor of this level [multiplies pairs](Self::multiplies_pairs).
    const PAIRS: bool = false;
    /// The level without its extensions for integers.
    type Floats: Integers;
    /// A vector of f32.
    type F: Copy;
    /// A vector of running integer sums, or of four weight bytes in each lane.
    type I: Copy;

    fn isa(self) -> Isa;
    fn floats(self) -> Self::Floats;
    fn run<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    fn sqrt(self, a: Self::F) -> Self::F;
    /// `a * b + c`.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::F, b: Self::F, then: Self::F, otherwise: Self::F) -> Self::F;
    fn or(self, a: Self::F, b: Self::F) -> Self::F;
    /// The float whose exponent field is the low bits of `a`.
    fn shift_to_exponent(self, a: Self::F) -> Self::F;
    /// The sum of each vector's lanes.
    fn sums(self, vectors: [Self::F; 4]) -> [f32; 4];

    /// # Safety
    /// This and the next three need `LANES` values at the pointer.
    unsafe fn load(self, from: *const f32) -> Self::F;
    /// # Safety
    /// See `load`.
    unsafe fn load_f16(self, from: *const f16) -> Self::F;
    /// # Safety
    /// See `load`.
    unsafe fn load_bf16(self, from: *const bf16) -> Self::F;
    /// # Safety
    /// See `load`.
    unsafe fn store(self, to: *mut f32, value: Self::F);
    /// The first `count` lanes, and zeros.
    ///
    /// # Safety
    /// This and the next need `count` values at the pointer, and fewer than `LANES`.
    unsafe fn load_first(self, from: *const f32, count: usize) -> Self::F;
    /// # Safety
    /// See `load_first`.
    unsafe fn store_first(self, to: *mut f32, count: usize, value: Self::F);
    /// # Safety
    /// Both sides need 8 rows of 8 values, at their strides.
    unsafe fn transpose8(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    );

    fn round(self, values: &[f32; 32]) -> Rounded;
    /// Unpacks 4-bit weights: the low halves of the bytes, then the high ones.
    ///
    /// # Safety
    /// There must be `4 * LANES` bytes at the pointer.
    unsafe fn load_nibbles(self, from: *const u8) -> [Self::I; 2];
    /// Loads 8-bit weights in the form that `accumulate` wants.
    ///
    /// # Safety
    /// There must be `4 * LANES` bytes at the pointer.
    unsafe fn load_bytes(self, from: *const u8) -> Self::I;
    /// Starts the sums of one block. `Q8` says whether the weights have 8 bits or 4.
    fn begin<const Q8: bool>(self, x: &Rounded) -> Self::I;
    /// Adds the products of each lane's four weights with the four bytes of `x`, up to 8 times.
    fn accumulate<const Q8: bool>(self, sums: Self::I, weights: Self::I, x: i32) -> Self::I;
    fn finish<const Q8: bool>(self, sums: Self::I, x: &Rounded) -> Self::F;

    /// Whether it has the next three, for which each lane holds a pair of bf16.
    #[inline(always)]
    fn multiplies_pairs(self) -> bool {
        false
    }

    /// The lanes of `a`, then those of `b`.
    fn round_to_pairs(self, _a: Self::F, _b: Self::F) -> Self::F {
        unreachable!("{:?} has no bf16", self.isa())
    }

    /// Each lane of `a`, with that of `b`.
    fn zip_to_pairs(self, _a: Self::F, _b: Self::F) -> Self::F {
        unreachable!("{:?} has no bf16", self.isa())
    }

    /// `c` plus both products of each pair.
    ///
    /// # Safety
    /// It must [have that instruction](Self::multiplies_pairs).
    unsafe fn fma_pairs(self, _a: Self::F, _b: Self::F, _c: Self::F) -> Self::F {
        unreachable!("{:?} has no bf16", self.isa())
    }

    /// Its matrix registers, if it has them and may use them.
    #[inline(always)]
    fn amx(self) -> Option<amx::Amx> {
        None
    }

    /// Any address will do.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}

    /// As many of `count` values as there are lanes, then zeros.
    ///
    /// # Safety
    /// This and the next need those values at the pointer.
    #[inline(always)]
    unsafe fn load_some(self, from: *const f32, count: usize) -> Self::F {
        // SAFETY: the caller's promise.
        unsafe { if count >= Self::LANES { self.load(from) } else { self.load_first(from, count) } }
    }

    /// # Safety
    /// See `load_some`.
    #[inline(always)]
    unsafe fn store_some(self, to: *mut f32, count: usize, value: Self::F) {
        // SAFETY: the caller's promise.
        unsafe {
            if count >= Self::LANES {
                self.store(to, value)
            } else {
                self.store_first(to, count, value)
            }
        }
    }

    /// The first lanes of `from`, with zeros past its end.
    #[inline(always)]
    fn read<E: Element>(self, from: &[E]) -> Self::F {
        match from.len() >= Self::LANES {
            // SAFETY: just checked.
            true => unsafe { E::load(self, from.as_ptr()) },
            false => E::read_short(self, from),
        }
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    fn write<T: Slot>(self, to: &mut [T], value: Self::F) {
        // SAFETY: the slice has that many slots, each laid out as a float.
        unsafe { self.store_some(to.as_mut_ptr().cast(), to.len(), value) }
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn greatest(self, a: Self::F, b: Self::F) -> Self::F {
        self.or(self.max(a, b), self.max(b, a))
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn lanes(self, value: Self::F) -> [f32; WIDEST] {
        let mut lanes = [0.0; WIDEST];
        // SAFETY: the array is as long as any vector.
        unsafe { self.store(lanes.as_mut_ptr(), value) };
        lanes
    }

    #[inline(always)]
    fn zero(self) -> Self::F {
        self.splat(0.0)
    }

    #[inline(always)]
    fn sum(self, value: Self::F) -> f32 {
        self.sums([value; 4])[0]
    }

    /// Within 2 ulp. It is exactly 0 below -87, infinite above 88.3, and keeps NaN.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        let clamped = self.min(self.splat(89.0), self.max(self.splat(-88.0), x));
        let biased = self.fma(clamped, self.splat(std::f32::consts::LOG2_E), self.splat(MAGIC));
        let n = self.sub(biased, self.splat(MAGIC));
        // ln 2 in two parts, the first with so few bits that its product is exact.
        let r = self.fma(n, self.splat(-355.0 / 512.0), clamped);
        let r = self.fma(n, self.splat(2.121_944_4e-4), r);
        let mut series = self.splat(1.0 / 5040.0);
        for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.fma(series, r, self.splat(term));
        }
        let power = self.mul(series, self.shift_to_exponent(biased));
        self.if_less(x, self.splat(-87.0), self.zero(), power)
    }

    /// Likewise, but its error may grow with `x`, by 1e-7 of the result for each unit.
    #[inline(always)]
    fn rough_exp(self, x: Self::F) -> Self::F {
        self.exp(x)
    }

    /// Two to the power of `x`, which must not be positive, within 2e-7 of it. It keeps NaN, and reaches 0.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        let clamped = self.max(self.splat(-127.0), x);
        let biased = self.add(clamped, self.splat(MAGIC));
        let r = self.sub(clamped, self.sub(biased, self.splat(MAGIC)));
        // The least greatest error from -1/2 to 1/2.
        let mut series = self.splat(0.001_326_472_7);
        #[expect(clippy::approx_constant, reason = "a fitted term, which is only near ln 2")]
        for term in [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0] {
            series = self.fma(series, r, self.splat(term));
        }
        self.mul(series, self.shift_to_exponent(biased))
    }

    /// Writes `rows` rows of `columns` values as that many columns.
    #[inline(always)]
    fn transpose<T: Slot>(
        self,
        (from, from_stride): (&[f32], usize),
        (to, to_stride): (&mut [T], usize),
        [rows, columns]: [usize; 2],
    ) {
        if rows == 0 || columns == 0 {
            return;
        }
        assert!((rows - 1) * from_stride + columns <= from.len());
        assert!((columns - 1) * to_stride + rows <= to.len());
        let (from, to) = ((from.as_ptr(), from_stride), (to.as_mut_ptr().cast(), to_stride));
        // SAFETY: both lie within the bounds that were just checked.
        unsafe { self.transpose_at(from, to, [rows, columns]) }
    }

    /// # Safety
    /// Both sides need those values, at their strides.
    #[inline(always)]
    unsafe fn transpose_at(
        self,
        (from, from_stride): (*const f32, usize),
        (to, to_stride): (*mut f32, usize),
        [rows, columns]: [usize; 2],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let places = |row: usize, column: usize| {
                (from.add(row * from_stride + column), to.add(column * to_stride + row))
            };
            if rows.min(columns) < 8 {
                for row in 0..rows {
                    (0..columns).map(|it| places(row, it)).for_each(|(from, to)| *to = *from);
                }
                return;
            }
            // The last square of a side moves back, and writes some values again.
            for column in (0..columns).step_by(8) {
                for row in (0..rows).step_by(8) {
                    let (from, to) = places(row.min(rows - 8), column.min(columns - 8));
                    self.transpose8(from, from_stride, to, to_stride);
                }
            }
        }
    }
}

/// Asks for a cache line in the second-level cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_far(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, which reads nothing and never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_address));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
    }
}

/// Defines safe methods that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident$(<const $flag:ident: bool>)?($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name$(<const $flag: bool>)?(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and any memory is behind a reference.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Like `intrinsics`, for the methods that take pointers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! memory_intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use memory_intrinsics;
