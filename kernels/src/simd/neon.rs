//! A vector is two of NEON's 32 registers, which makes 16 of 8 lanes, as AVX2 has. So a tile of 6 rows
//! by 2 vectors keeps its sums in 24 registers, its weights in 4, and a broadcast value in 1.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{Integers, Rounded, Simd, intrinsics, memory_intrinsics};
use crate::Isa;

/// With whether it has the instructions for bf16.
#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOTPROD: bool>(bool);

type F = [float32x4_t; 2];
type I = [int32x4_t; 2];

/// The pair of what `$body` gives for each register of the named vectors, as the types that it needs.
macro_rules! both {
    (|$($vector:ident),*| $body:expr) => {
        [both!(0, |$($vector),*| $body), both!(1, |$($vector),*| $body)]
    };
    ($half:literal, |$($vector:ident),*| $body:expr) => {{
        $(let $vector = cast($vector[$half]);)*
        cast($body)
    }};
}

/// Assembly that touches only its operands.
macro_rules! pure_asm {
    ($($arguments:tt)*) => {
        asm!($($arguments)*, options(pure, nomem, nostack, preserves_flags))
    };
}

impl<const DOTPROD: bool> Neon<DOTPROD> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (!DOTPROD || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Neon(false))
    }

    pub fn with_bf16(self) -> Option<Self> {
        is_aarch64_feature_detected!("bf16").then_some(Neon(true))
    }
}

/// Rounds a vector to bf16, in one register.
///
/// # Safety
/// The processor must have the instructions.
#[inline(always)]
unsafe fn narrow([low, high]: F) -> uint16x8_t {
    let halves;
    // SAFETY: the caller's promise, and only the operands are touched.
    unsafe {
        pure_asm!(
            ".arch_extension bf16", "bfcvtn {0:v}.4h, {1:v}.4s", "bfcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) halves, in(vreg) low, in(vreg) high
        )
    };
    halves
}

/// The first byte of each 16-bit half of a vector, and the second.
#[target_feature(enable = "neon")]
#[inline]
fn unzip(a: I) -> [int8x16_t; 2] {
    let [low, high] = cast(a);
    [vuzp1q_s8(low, high), vuzp2q_s8(low, high)]
}

/// Adds to each half the products of its two signed bytes of `a` and `b`, or subtracts them.
#[target_feature(enable = "neon")]
#[inline]
fn pairs<const SUBTRACT: bool>(sums: I, a: I, b: I) -> I {
    let ([mut low, mut high], a, b) = (sums, unzip(a), unzip(b));
    // From intrinsics, the compiler copies out the upper bytes of what several calls share, and runs out of registers.
    macro_rules! with {
        ($name:literal) => {
            pure_asm!(
                concat!(
                    $name, " {0:v}.8h, {2:v}.8b, {4:v}.8b\n", $name, "2 {1:v}.8h, {2:v}.16b, {4:v}.16b\n",
                    $name, " {0:v}.8h, {3:v}.8b, {5:v}.8b\n", $name, "2 {1:v}.8h, {3:v}.16b, {5:v}.16b"
                ),
                inout(vreg) low, inout(vreg) high, in(vreg) a[0], in(vreg) a[1], in(vreg) b[0], in(vreg) b[1]
            )
        };
    }
    // SAFETY: the feature is enabled, and only the operands are touched.
    unsafe { if SUBTRACT { with!("smlsl") } else { with!("smlal") } }
    [low, high]
}

/// Adds to each lane the two halves of the other's.
#[target_feature(enable = "neon")]
#[inline]
fn add_widened(sums: I, halves: I) -> I {
    both!(|sums, halves| vpadalq_s16(sums, halves))
}

/// Adds the products of each lane's four signed bytes. The intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and only the operands are touched.
    unsafe {
        pure_asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b)
    };
    sums
}

/// Likewise with the same four bytes for every lane, which need no broadcast.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot_word(mut sums: int32x4_t, a: int32x4_t, b: i32) -> int32x4_t {
    // SAFETY: the feature is enabled, and only the operands are touched.
    unsafe {
        pure_asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[0]", inout(vreg) sums, in(vreg) a, in(vreg) b)
    };
    sums
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    const PAIRS: bool = true;
    type Floats = Neon<false>;
    type F = F;
    type I = I;

    fn floats(self) -> Neon<false> {
        Neon(self.0)
    }

    fn isa(self) -> Isa {
        match (DOTPROD, self.0) {
            (_, true) => Isa::Bfdot,
            (true, false) => Isa::Dotprod,
            (false, false) => Isa::Neon,
        }
    }

    #[inline(always)]
    fn multiplies_pairs(self) -> bool {
        self.0
    }

    #[inline(always)]
    fn round_to_pairs(self, a: F, b: F) -> F {
        assert!(self.0);
        // SAFETY: just checked.
        cast(unsafe { [narrow(a), narrow(b)] })
    }

    #[inline(always)]
    fn zip_to_pairs(self, a: F, b: F) -> F {
        let [a, b] = cast(self.round_to_pairs(a, b));
        // SAFETY: `self` proves that the processor has the instructions.
        cast(unsafe { [vzip1q_u16(a, b), vzip2q_u16(a, b)] })
    }

    #[inline(always)]
    unsafe fn fma_pairs(self, a: F, b: F, mut c: F) -> F {
        for half in 0..2 {
            // SAFETY: the caller's promise, and only the operands are touched.
            unsafe {
                pure_asm!(
                    ".arch_extension bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
                    inout(vreg) c[half], in(vreg) a[half], in(vreg) b[half]
                )
            };
        }
        c
    }

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has it.
        if DOTPROD { unsafe { with_dotprod(body) } } else { plain(body) }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: a prefetch reads nothing, and never faults.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }
    }

    intrinsics! {
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 2] }
        fn add(a: F, b: F) -> F { both!(|a, b| vaddq_f32(a, b)) }
        fn sub(a: F, b: F) -> F { both!(|a, b| vsubq_f32(a, b)) }
        fn mul(a: F, b: F) -> F { both!(|a, b| vmulq_f32(a, b)) }
        fn div(a: F, b: F) -> F { both!(|a, b| vdivq_f32(a, b)) }
        fn sqrt(a: F) -> F { both!(|a| vsqrtq_f32(a)) }
        fn fma(a: F, b: F, c: F) -> F { both!(|a, b, c| vfmaq_f32(c, a, b)) }
        // Neither of the processor's two maxima gives its second operand for NaN.
        fn max(a: F, b: F) -> F { both!(|a, b| vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: F, b: F) -> F { both!(|a, b| vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn greatest(a: F, b: F) -> F { both!(|a, b| vmaxq_f32(a, b)) }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            both!(|a, b, then, otherwise| vbslq_f32(vcltq_f32(a, b), then, otherwise))
        }
        fn or(a: F, b: F) -> F { both!(|a, b| vorrq_u32(a, b)) }
        fn shift_to_exponent(a: F) -> F { both!(|a| vshlq_n_u32::<23>(a)) }
        fn sums(vectors: [F; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let [low, high]: F = both!(|a, b, c, d| vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
            cast(vaddq_f32(low, high))
        }

        fn round(values: &[f32; 32]) -> Rounded {
            let registers: [float32x4_t; 8] = cast(*values);
            // As integers, magnitudes keep their order and NaN is the greatest.
            let mut most = vdupq_n_u32(0);
            for register in registers {
                most = vmaxq_u32(most, cast(vabsq_f32(register)));
            }
            let largest = f32::from_bits(vmaxvq_u32(most));

            let (inverse, mut whole) = (Rounded::inverse(largest), [vdupq_n_s16(0); 8]);
            for i in 0..8 {
                whole[i] = cast(vcvtnq_s32_f32(vmulq_n_f32(registers[i], inverse)));
            }
            // Each fits its lowest byte, and NaN has become 0.
            let mut bytes = [vdupq_n_s8(0); 2];
            for (bytes, &[a, b, c, d]) in bytes.iter_mut().zip(whole.as_chunks().0) {
                *bytes = vuzp1q_s8(cast(vuzp1q_s16(a, b)), cast(vuzp1q_s16(c, d)));
            }
            Rounded::new(cast(bytes), largest, vaddlvq_s16(vpadalq_s8(vpaddlq_s8(bytes[0]), bytes[1])))
        }

        fn begin<const Q8: bool>(x: &Rounded) -> I { [vdupq_n_s32(if DOTPROD && !Q8 { x.offsets[0] } else { 0 }); 2] }
        fn accumulate<const Q8: bool>(sums: I, weights: I, x: i32) -> I {
            // 16 bits hold two products of at most 128 * 127, or 16 of 15 * 127.
            match (DOTPROD, Q8) {
                (true, _) => both!(|sums, weights| sdot_word(sums, weights, x)),
                (false, true) => add_widened(sums, pairs::<false>([vdupq_n_s32(0); 2], weights, [vdupq_n_s32(x); 2])),
                (false, false) => pairs::<false>(sums, weights, [vdupq_n_s32(x); 2]),
            }
        }
        fn finish<const Q8: bool>(sums: I, x: &Rounded) -> F {
            let sums = if DOTPROD || Q8 { sums } else { add_widened([vdupq_n_s32(x.offsets[0]); 2], sums) };
            both!(|sums| vcvtq_f32_s32(sums))
        }
    }

    memory_intrinsics! {
        fn load(from: *const f32) -> F { from.cast::<F>().read_unaligned() }
        fn load_f16(from: *const f16) -> F {
            let narrow = vld1q_u16(from.cast());
            let (low, high): (float32x4_t, float32x4_t);
            pure_asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) narrow);
            pure_asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) narrow);
            [low, high]
        }
        fn load_bf16(from: *const bf16) -> F {
            let narrow = vld1q_u16(from.cast());
            cast([vshll_n_u16::<16>(vget_low_u16(narrow)), vshll_high_n_u16::<16>(narrow)])
        }
        fn store(to: *mut f32, value: F) -> () { to.cast::<F>().write_unaligned(value) }
        fn load_first(from: *const f32, count: usize) -> F {
            // A whole register if there is one, and then single lanes.
            let (rest, mut short) = (from.add(count & 4), vdupq_n_f32(0.0));
            if count & 3 > 0 { short = vld1q_lane_f32::<0>(rest, short) }
            if count & 3 > 1 { short = vld1q_lane_f32::<1>(rest.add(1), short) }
            if count & 3 > 2 { short = vld1q_lane_f32::<2>(rest.add(2), short) }
            if count >= 4 { [vld1q_f32(from), short] } else { [short, vdupq_n_f32(0.0)] }
        }
        fn store_first(to: *mut f32, count: usize, value: F) -> () {
            let (rest, short) = (to.add(count & 4), if count >= 4 { value[1] } else { value[0] });
            if count >= 4 { vst1q_f32(to, value[0]) }
            if count & 3 > 0 { vst1q_lane_f32::<0>(rest, short) }
            if count & 3 > 1 { vst1q_lane_f32::<1>(rest.add(1), short) }
            if count & 3 > 2 { vst1q_lane_f32::<2>(rest.add(2), short) }
        }
        fn load_bytes(from: *const u8) -> I { from.cast::<I>().read_unaligned() }
        fn load_nibbles(from: *const u8) -> [I; 2] {
            let packed = from.cast::<I>().read_unaligned();
            [both!(|packed| vandq_u8(packed, vdupq_n_u8(15))), both!(|packed| vshrq_n_u8::<4>(packed))]
        }
        fn transpose8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) -> () {
            for [row, column] in [[0, 0], [4, 0], [0, 4], [4, 4]] {
                let mut r = [vdupq_n_f32(0.0); 4];
                for i in 0..4 {
                    r[i] = vld1q_f32(from.add((row + i) * from_stride + column));
                }
                // Interleaving the two halves of 16 values twice transposes them.
                for _ in 0..2 {
                    let [a, b, c, d] = r;
                    r = [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)];
                }
                for i in 0..4 {
                    vst1q_f32(to.add((column + i) * to_stride + row), r[i]);
                }
            }
        }
    }
}

impl<const DOTPROD: bool> Integers for Neon<DOTPROD> {
    const DOT: bool = DOTPROD;
    const SIGNED: bool = DOTPROD;

    intrinsics! {
        fn splat_i32(value: i32) -> I { [vdupq_n_s32(value); 2] }
        fn add_i32(a: I, b: I) -> I { both!(|a, b| vaddq_s32(a, b)) }
        fn xor_i32(a: I, b: I) -> I { both!(|a, b| veorq_s32(a, b)) }
        fn mul_i32(a: I, b: I) -> I { both!(|a, b| vmulq_s32(a, b)) }
        fn add_halves(a: I, b: I) -> I { both!(|a, b| vaddq_s16(a, b)) }
        fn mul_halves(a: I, b: I) -> I { both!(|a, b| vmulq_s16(a, b)) }
        fn dot_halves(a: I, b: I) -> I {
            both!(|a, b| vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
        }
        fn add_widened(sums: I, halves: I) -> I { add_widened(sums, halves) }
        // A signed byte holds -128, and not 128.
        fn dot_pairs(sums: I, x: I, weights: I) -> I { pairs::<true>(sums, both!(|x| vnegq_s8(x)), weights) }
        fn dot(sums: I, x: I, weights: I) -> I {
            match DOTPROD {
                true => both!(|sums, x, weights| sdot(sums, x, weights)),
                false => add_widened(sums, pairs::<true>([vdupq_n_s32(0); 2], both!(|x| vnegq_s8(x)), weights)),
            }
        }
        fn field(a: I, shift: usize, mask: i32) -> I {
            both!(|a| vandq_u32(vshlq_u32(a, vdupq_n_s32(-(shift as i32))), vdupq_n_u32(mask.cast_unsigned())))
        }
        fn shift_left(a: I, shift: usize) -> I { both!(|a| vshlq_s32(a, vdupq_n_s32(shift as i32))) }
        fn permute(a: F, indices: I) -> F {
            // The table is looked up by bytes, four for each index.
            let (table, first) = (uint8x16x2_t(cast(a[0]), cast(a[1])), vdupq_n_s32(0x0302_0100));
            both!(|indices| vqtbl2q_u8(table, cast(vmlaq_n_s32(first, indices, 0x0404_0404))))
        }
        fn shuffle(table: &[u8; 16], indices: I) -> I {
            let table = vld1q_u8(table.as_ptr());
            both!(|indices| vqtbl1q_u8(table, cast(indices)))
        }
        fn to_floats(a: I) -> F { both!(|a| vcvtq_f32_s32(a)) }
        fn as_floats(a: I) -> F { both!(|a| vreinterpretq_f32_s32(a)) }
        fn round_ties_even(a: F) -> F { both!(|a| vrndnq_f32(a)) }
    }

    memory_intrinsics! {
        fn load_i32(from: *const i32) -> I { from.cast::<I>().read_unaligned() }
        fn store_i32(to: *mut i32, value: I) -> () { to.cast::<I>().write_unaligned(value) }
        fn load_u8(from: *const u8) -> F {
            let halves = vmovl_u8(vld1_u8(from));
            [vcvtq_f32_u32(vmovl_u16(vget_low_u16(halves))), vcvtq_f32_u32(vmovl_high_u16(halves))]
        }
        fn store_u8(to: *mut u8, value: F) -> () {
            let [low, high] = both!(|value| vcvtq_s32_f32(value));
            vst1_u8(to, vmovn_u16(vuzp1q_u16(low, high)))
        }
    }
}
