use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Rounded, Simd, intrinsics, memory_intrinsics};
use crate::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

type F = __m256;
type I = __m256i;

/// A mask of the first `count` lanes.
#[inline(always)]
fn first(count: usize) -> I {
    const EDGE: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&EDGE[8 - count % 8..][..8]))
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const ROOMY: bool = false;
    type Floats = Avx2;
    type F = F;
    type I = I;

    fn floats(self) -> Avx2 {
        self
    }

    fn isa(self) -> Isa {
        Isa::Avx2
    }

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has these.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: a prefetch reads nothing, and never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    intrinsics! {
        fn splat(value: f32) -> F { _mm256_set1_ps(value) }
        fn add(a: F, b: F) -> F { _mm256_add_ps(a, b) }
        fn sub(a: F, b: F) -> F { _mm256_sub_ps(a, b) }
        fn mul(a: F, b: F) -> F { _mm256_mul_ps(a, b) }
        fn div(a: F, b: F) -> F { _mm256_div_ps(a, b) }
        fn sqrt(a: F) -> F { _mm256_sqrt_ps(a) }
        fn fma(a: F, b: F, c: F) -> F { _mm256_fmadd_ps(a, b, c) }
        fn max(a: F, b: F) -> F { _mm256_max_ps(a, b) }
        fn min(a: F, b: F) -> F { _mm256_min_ps(a, b) }
        fn if_less(a: F, b: F, then: F, otherwise: F) -> F {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn or(a: F, b: F) -> F { _mm256_or_ps(a, b) }
        fn shift_to_exponent(a: F) -> F {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }
        fn sums(vectors: [F; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }

        fn round(values: &[f32; 32]) -> Rounded {
            let vectors: [F; 4] = bytemuck::cast(*values);
            // As integers, magnitudes keep their order and NaN is the greatest.
            let mut most = _mm256_setzero_si256();
            for vector in vectors {
                let magnitude = _mm256_and_si256(_mm256_castps_si256(vector), _mm256_set1_epi32(i32::MAX));
                most = _mm256_max_epi32(most, magnitude);
            }
            let most = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256::<1>(most));
            let most = _mm_max_epi32(most, _mm_shuffle_epi32::<0b01_00_11_10>(most));
            let most = _mm_max_epi32(most, _mm_shuffle_epi32::<0b10_11_00_01>(most));
            let largest = _mm_cvtss_f32(_mm_castsi128_ps(most));

            let (inverse, mut whole) = (_mm256_set1_ps(Rounded::inverse(largest)), [_mm256_setzero_si256(); 4]);
            for i in 0..4 {
                whole[i] = _mm256_cvtps_epi32(_mm256_mul_ps(vectors[i], inverse));
            }
            let [a, b, c, d] = whole;
            let sum = _mm256_add_epi32(_mm256_add_epi32(a, b), _mm256_add_epi32(c, d));
            let sum = _mm_add_epi32(_mm256_castsi256_si128(sum), _mm256_extracti128_si256::<1>(sum));
            let sum = _mm_add_epi32(sum, _mm_shuffle_epi32::<0b01_00_11_10>(sum));
            let sum = _mm_add_epi32(sum, _mm_shuffle_epi32::<0b10_11_00_01>(sum));
            // Packing works within each half, which the permutation undoes.
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            // A NaN converts to the least integer; its block's sum does not matter, but must not overflow.
            Rounded::new(bytemuck::cast(bytes), largest, i32::from(_mm_cvtsi128_si32(sum) as i16))
        }

        fn begin<const Q8: bool>(_x: &Rounded) -> I { _mm256_setzero_si256() }
        fn accumulate<const Q8: bool>(sums: I, weights: I, x: i32) -> I {
            let x = _mm256_set1_epi32(x);
            if Q8 {
                // The multiplication wants one side unsigned, so the weights' signs move to `x`.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            } else {
                // 16 products of at most 15 * 127 fit in 16 bits.
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, x))
            }
        }
        fn finish<const Q8: bool>(sums: I, x: &Rounded) -> F {
            _mm256_cvtepi32_ps(if Q8 {
                sums
            } else {
                _mm256_add_epi32(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)), _mm256_set1_epi32(x.offsets[0]))
            })
        }
    }

    memory_intrinsics! {
        fn load(from: *const f32) -> F { _mm256_loadu_ps(from) }
        fn load_f16(from: *const f16) -> F { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn load_bf16(from: *const bf16) -> F {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        fn store(to: *mut f32, value: F) -> () { _mm256_storeu_ps(to, value) }
        fn load_first(from: *const f32, count: usize) -> F { _mm256_maskload_ps(from, first(count)) }
        fn store_first(to: *mut f32, count: usize, value: F) -> () { _mm256_maskstore_ps(to, first(count), value) }
        fn load_bytes(from: *const u8) -> I { _mm256_loadu_si256(from.cast()) }
        fn load_nibbles(from: *const u8) -> [I; 2] {
            let (packed, low) = (_mm256_loadu_si256(from.cast()), _mm256_set1_epi8(15));
            [_mm256_and_si256(packed, low), _mm256_and_si256(_mm256_srli_epi16::<4>(packed), low)]
        }
        fn transpose8(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) -> () {
            for half in [0, 4] {
                // Rows r and r + 4 share a vector, which leaves a 4 by 4 transpose within each half.
                let mut r = [_mm256_setzero_ps(); 4];
                for row in 0..4 {
                    let upper = from.add(row * from_stride + half);
                    r[row] = _mm256_loadu2_m128(upper.add(4 * from_stride), upper);
                }
                let (a, b) = (_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpacklo_ps(r[2], r[3]));
                let (c, d) = (_mm256_unpackhi_ps(r[0], r[1]), _mm256_unpackhi_ps(r[2], r[3]));
                _mm256_storeu_ps(to.add(half * to_stride), _mm256_shuffle_ps::<0x44>(a, b));
                _mm256_storeu_ps(to.add((half + 1) * to_stride), _mm256_shuffle_ps::<0xee>(a, b));
                _mm256_storeu_ps(to.add((half + 2) * to_stride), _mm256_shuffle_ps::<0x44>(c, d));
                _mm256_storeu_ps(to.add((half + 3) * to_stride), _mm256_shuffle_ps::<0xee>(c, d));
            }
        }
    }
}
