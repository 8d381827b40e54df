//! Plain Rust over arrays, which the compiler vectorizes as far as the build's target allows.

use std::array::from_fn;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{Rounded, Simd};
use crate::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type F = [f32; 8];
type I = [i32; 8];

macro_rules! lanewise {
    ($($name:ident($($vector:ident),*) = $formula:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: F),*) -> F {
            from_fn(|lane| {
                $(let $vector = $vector[lane];)*
                $formula
            })
        }
    )*};
}

impl Simd for Portable {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    type Floats = Portable;
    type F = F;
    type I = I;

    fn floats(self) -> Portable {
        self
    }

    fn isa(self) -> Isa {
        Isa::Portable
    }

    #[inline(never)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        add(a, b) = a + b;
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        div(a, b) = a / b;
        sqrt(a) = a.sqrt();
        fma(a, b, c) = a * b + c;
        max(a, b) = if a > b { a } else { b };
        min(a, b) = if a < b { a } else { b };
        if_less(a, b, then, otherwise) = if a < b { then } else { otherwise };
        or(a, b) = f32::from_bits(a.to_bits() | b.to_bits());
        shift_to_exponent(a) = f32::from_bits(a.to_bits() << 23);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F {
        [value; 8]
    }

    #[inline(always)]
    fn sums(self, vectors: [F; 4]) -> [f32; 4] {
        vectors.map(|lanes| lanes.iter().sum())
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> F {
        // SAFETY: the caller's promise.
        unsafe { *from.cast() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const f16) -> F {
        let mut wide = [0.0; 8];
        // SAFETY: the caller's promise.
        unsafe { &*from.cast::<[f16; 8]>() }.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const bf16) -> F {
        // SAFETY: the caller's promise.
        unsafe { *from.cast::<[u16; 8]>() }.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: F) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = value }
    }

    #[inline(never)]
    unsafe fn load_first(self, from: *const f32, count: usize) -> F {
        // SAFETY: the caller's promise.
        from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 })
    }

    #[inline(never)]
    unsafe fn store_first(self, to: *mut f32, count: usize, value: F) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(value.as_ptr(), count) }
    }

    #[inline(always)]
    unsafe fn transpose8(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for row in 0..8 {
            for column in 0..8 {
                // SAFETY: the caller's promise.
                unsafe { *to.add(column * to_stride + row) = *from.add(row * from_stride + column) }
            }
        }
    }

    #[inline(always)]
    fn round(self, values: &[f32; 32]) -> Rounded {
        // As integers, magnitudes keep their order and NaN is the greatest.
        let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        let largest = f32::from_bits(largest);
        let inverse = Rounded::inverse(largest);
        let bytes = values.map(|value| (value * inverse).round_ties_even() as i8);
        Rounded::new(bytemuck::cast(bytes), largest, bytes.iter().copied().map(i32::from).sum())
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8) -> [I; 2] {
        // SAFETY: the caller's promise.
        let packed = unsafe { self.load_bytes(from) };
        [packed.map(|four| four & 0x0f0f_0f0f), packed.map(|four| four >> 4 & 0x0f0f_0f0f)]
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> I {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    fn begin<const Q8: bool>(self, x: &Rounded) -> I {
        [if Q8 { 0 } else { x.offsets[0] }; 8]
    }

    #[inline(always)]
    fn accumulate<const Q8: bool>(self, sums: I, weights: I, x: i32) -> I {
        let byte = |four: i32, index: usize| four << (8 * index) >> 24;
        from_fn(|lane| (0..4).fold(sums[lane], |sum, i| sum + byte(weights[lane], i) * byte(x, i)))
    }

    #[inline(always)]
    fn finish<const Q8: bool>(self, sums: I, _: &Rounded) -> F {
        sums.map(|sum| sum as f32)
    }
}
