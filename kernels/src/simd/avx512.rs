use std::arch::{asm, x86_64::*};

use bytemuck::cast;
use half::{bf16, f16};

use super::{Rounded, Simd, amx::Amx, avx2::Avx2, intrinsics, memory_intrinsics};
use crate::Isa;

/// With whether it has the instructions for bf16, and any matrix registers.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool>(Avx2, bool, Option<Amx>);

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        let has_bf16 = VNNI && is_x86_feature_detected!("avx512bf16");
        Avx2::detect().filter(|_| present).map(|it| Avx512(it, has_bf16, None))
    }

    pub fn with(self, amx: Amx) -> Option<Self> {
        self.1.then_some(Avx512(self.0, true, Some(amx)))
    }

    intrinsics! {
        fn fold(a: F) -> __m256 { _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)) }
    }
}

type F = __m512;
type I = __m512i;

// These two are assembly, since their intrinsics would need another copy of every function around them.

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn round_to_pairs(a: F, b: F) -> F {
    let pairs;
    // SAFETY: the caller has the instruction, which touches only its operands.
    unsafe {
        asm!("vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) pairs, in(zmm_reg) b, in(zmm_reg) a, options(pure, nomem, nostack, preserves_flags))
    };
    pairs
}

#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn fma_pairs(a: F, b: F, mut c: F) -> F {
    // SAFETY: likewise.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags))
    };
    c
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const ROOMY: bool = true;
    const PAIRS: bool = true;
    type Floats = Avx512<false>;
    type F = F;
    type I = I;

    fn floats(self) -> Avx512<false> {
        Avx512(self.0, self.1, self.2)
    }

    fn isa(self) -> Isa {
        match (VNNI, self.2) {
            (_, Some(_)) => Isa::Amx,
            (true, None) => Isa::Avx512,
            (false, None) => Isa::Avx512Bw,
        }
    }

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has these.
        unsafe { if VNNI { with_vnni(body) } else { enabled(body) } }
    }

    /// This level's power of two takes any exponent.
    #[inline(always)]
    fn rough_exp(self, x: F) -> F {
        self.exp2(self.mul(x, self.splat(std::f32::consts::LOG2_E)))
    }

    #[inline(always)]
    fn multiplies_pairs(self) -> bool {
        self.1
    }

    #[inline(always)]
    fn round_to_pairs(self, a: F, b: F) -> F {
        assert!(self.1);
        // SAFETY: just checked.
        unsafe { round_to_pairs(a, b) }
    }

    #[inline(always)]
    fn zip_to_pairs(self, a: F, b: F) -> F {
        let order: [u16; 32] = const {
            let (mut order, mut at) = ([0; 32], 0);
            while at < 32 {
                order[at as usize] = at / 2 + at % 2 * 16;
                at += 1;
            }
            order
        };
        // SAFETY: `self` proves that the processor has the instruction.
        cast(unsafe { _mm512_permutexvar_epi16(cast(order), cast(self.round_to_pairs(a, b))) })
    }

    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        self.2.filter(|it| it.is_granted())
    }

    #[inline(always)]
    unsafe fn fma_pairs(self, a: F, b: F, c: F) -> F {
        // SAFETY: the caller's promise.
        unsafe { fma_pairs(a, b, c) }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [F; 4]) -> [f32; 4] {
        self.0.sums([self.fold(a), self.fold(b), self.fold(c), self.fold(d)])
    }

    #[inline(always)]
    fn round(self, values: &[f32; 32]) -> Rounded {
        self.0.round(values)
    }

    #[inline(always)]
    unsafe fn transpose8(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.0.transpose8(from, from_stride, to, to_stride) }
    }

    intrinsics! {
        fn splat(value: f32) -> F { _mm512_set1_ps(value) }
        fn add(a: F, b: F) -> F { _mm512_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm512_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm512_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm512_div_ps(a, b) }
        fn sqrt(a: F) -> F { _mm512_sqrt_ps(a) }
        fn fma(a: F, b: F, c: F) -> F { _mm512_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm512_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm512_min_ps(a, b) }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn or(a: F, b: F) -> F { _mm512_or_ps(a, b) }
        fn exp2(x: F) -> F {
            // What is left above the next lower whole number, and the least greatest error from 0 to 1.
            let r = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
            let mut series = _mm512_set1_ps(0.001_867_130_5);
            for term in [0.009_017_029, 0.055_799_913, 0.240_164_44, 0.693_151_3, 1.0] {
                series = _mm512_fmadd_ps(series, r, _mm512_set1_ps(term));
            }
            _mm512_scalef_ps(series, x)
        }
        fn shift_to_exponent(a: F) -> F {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }

        fn begin<const Q8: bool>(x: &Rounded) -> I {
            _mm512_set1_epi32(if VNNI { x.offsets[usize::from(Q8)] } else { 0 })
        }
        fn accumulate<const Q8: bool>(sums: I, weights: I, x: i32) -> I {
            let x = _mm512_set1_epi32(x);
            if VNNI {
                _mm512_dpbusd_epi32(sums, weights, x)
            } else if Q8 {
                // As with AVX2, the weights' signs move to `x`.
                let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), x);
                _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
            } else {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, x))
            }
        }
        fn finish<const Q8: bool>(sums: I, x: &Rounded) -> F {
            _mm512_cvtepi32_ps(if VNNI || Q8 {
                sums
            } else {
                _mm512_add_epi32(_mm512_madd_epi16(sums, _mm512_set1_epi16(1)), _mm512_set1_epi32(x.offsets[0]))
            })
        }
    }

    memory_intrinsics! {
        fn load(from: *const f32) -> F { _mm512_loadu_ps(from) }
        fn load_f16(from: *const f16) -> F { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const bf16) -> F {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        fn store(to: *mut f32, value: F) -> () { _mm512_storeu_ps(to, value) }
        fn load_first(from: *const f32, count: usize) -> F { _mm512_maskz_loadu_ps(!(u16::MAX << count), from) }
        fn store_first(to: *mut f32, count: usize, value: F) -> () { _mm512_mask_storeu_ps(to, !(u16::MAX << count), value) }
        fn load_bytes(from: *const u8) -> I {
            // VNNI wants the weights unsigned, so they are raised by 128.
            _mm512_xor_si512(_mm512_loadu_si512(from.cast()), _mm512_set1_epi8(if VNNI { i8::MIN } else { 0 }))
        }
        fn load_nibbles(from: *const u8) -> [I; 2] {
            let (packed, low) = (_mm512_loadu_si512(from.cast()), _mm512_set1_epi8(15));
            [_mm512_and_si512(packed, low), _mm512_and_si512(_mm512_srli_epi16::<4>(packed), low)]
        }
    }
}
