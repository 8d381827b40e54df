//! The vector operations of products of 8-bit integers. All of their arithmetic wraps.

use super::{Simd, portable::Portable};

/// A lane of [`Simd::I`] is an i32, two halves of 16 bits, or four bytes.
pub(crate) trait Integers: Simd {
    /// Whether [`dot`](Self::dot) is one instruction, which never saturates.
    const DOT: bool;
    /// Whether there is that instruction, and it takes the bytes of `x` as signed.
    const SIGNED: bool = false;

    fn splat_i32(self, value: i32) -> Self::I;
    fn add_i32(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor_i32(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_i32(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_halves(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_halves(self, a: Self::I, b: Self::I) -> Self::I;
    /// The sum of the products of each lane's two halves.
    fn dot_halves(self, a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each half the products of its two unsigned bytes of `x`, which must be at most 128,
    /// with its two signed ones of `weights`.
    fn dot_pairs(self, sums: Self::I, x: Self::I, weights: Self::I) -> Self::I;
    /// Likewise for each lane and its four bytes. With [`DOT`](Self::DOT), `x` has no limit.
    fn dot(self, sums: Self::I, x: Self::I, weights: Self::I) -> Self::I;

    /// Adds to each lane its two `halves`.
    #[inline(always)]
    fn add_widened(self, sums: Self::I, halves: Self::I) -> Self::I {
        self.add_i32(sums, self.dot_halves(halves, self.splat_i32(0x0001_0001)))
    }

    /// `a >> shift & mask`, for a shift below 32.
    fn field(self, a: Self::I, shift: usize, mask: i32) -> Self::I;
    /// For a shift below 32.
    fn shift_left(self, a: Self::I, shift: usize) -> Self::I;
    /// For each lane, that of `a` with its index, which must be below `LANES`.
    fn permute(self, a: Self::F, indices: Self::I) -> Self::F;
    /// For each byte, the entry with that index, which must be below 16.
    fn shuffle(self, table: &[u8; 16], indices: Self::I) -> Self::I;
    fn to_floats(self, a: Self::I) -> Self::F;
    /// The same bits.
    fn as_floats(self, a: Self::I) -> Self::F;
    fn round_ties_even(self, a: Self::F) -> Self::F;

    /// # Safety
    /// This and the next three need `LANES` values at the pointer.
    unsafe fn load_i32(self, from: *const i32) -> Self::I;
    /// # Safety
    /// See `load_i32`.
    unsafe fn store_i32(self, to: *mut i32, value: Self::I);
    /// # Safety
    /// See `load_i32`.
    unsafe fn load_u8(self, from: *const u8) -> Self::F;
    /// Stores the low byte of each lane's whole part, which is 0 for NaN.
    ///
    /// # Safety
    /// See `load_i32`.
    unsafe fn store_u8(self, to: *mut u8, value: Self::F);

    /// For each lane, the entry of the byte that [`store_u8`](Self::store_u8) would make of it.
    #[inline(always)]
    fn look_up(self, table: &[u8; 256], bytes: Self::F) -> Self::F {
        let mut lanes = [0; super::WIDEST];
        // SAFETY: the array is as long as any vector.
        unsafe {
            self.store_u8(lanes.as_mut_ptr(), bytes);
            lanes[..Self::LANES].iter_mut().for_each(|byte| *byte = table[usize::from(*byte)]);
            self.load_u8(lanes.as_ptr())
        }
    }

    /// As many of `count` bytes as there are lanes, each with these bits flipped. Other lanes get any numbers.
    ///
    /// # Safety
    /// This and the next need those bytes at the pointer.
    #[inline(always)]
    unsafe fn load_some_u8(self, from: *const u8, count: usize, flip: u8) -> Self::F {
        debug_assert!(Self::LANES == 8);
        // SAFETY: the caller's promise, and a word has a byte for each lane.
        unsafe {
            let word = match count {
                8.. => u64::from_le_bytes(*from.cast()),
                _ => (0..count).fold(0, |word, at| word | u64::from(*from.add(at)) << (8 * at)),
            };
            self.load_u8((word ^ u64::from_le_bytes([flip; 8])).to_le_bytes().as_ptr())
        }
    }

    /// # Safety
    /// See `load_some_u8`.
    #[inline(always)]
    unsafe fn store_some_u8(self, to: *mut u8, count: usize, value: Self::F) {
        // SAFETY: the caller's promise, and the array is as long as any vector.
        unsafe {
            if count >= Self::LANES {
                return self.store_u8(to, value);
            }
            let mut bytes = [0; super::WIDEST];
            self.store_u8(bytes.as_mut_ptr(), value);
            to.copy_from_nonoverlapping(bytes.as_ptr(), count);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Integers;
    use crate::simd::{Avx2, Avx512, intrinsics, memory_intrinsics};

    const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

    impl Integers for Avx2 {
        const DOT: bool = false;

        intrinsics! {
            fn splat_i32(value: i32) -> __m256i { _mm256_set1_epi32(value) }
            fn add_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
            fn xor_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
            fn add_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
            fn shift_left(a: __m256i, shift: usize) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(shift as i32)) }
            fn mul_i32(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
            fn mul_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi16(a, b) }
            fn dot_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
            fn dot_pairs(sums: __m256i, x: __m256i, weights: __m256i) -> __m256i {
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(x, weights))
            }
            fn dot(sums: __m256i, x: __m256i, weights: __m256i) -> __m256i {
                _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(x, weights), _mm256_set1_epi16(1)))
            }
            fn field(a: __m256i, shift: usize, mask: i32) -> __m256i {
                _mm256_and_si256(_mm256_srlv_epi32(a, _mm256_set1_epi32(shift as i32)), _mm256_set1_epi32(mask))
            }
            fn permute(a: __m256, indices: __m256i) -> __m256 { _mm256_permutevar8x32_ps(a, indices) }
            fn shuffle(table: &[u8; 16], indices: __m256i) -> __m256i {
                _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), indices)
            }
            fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
            fn as_floats(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
            fn round_ties_even(a: __m256) -> __m256 { _mm256_round_ps::<NEAREST>(a) }
        }

        memory_intrinsics! {
            fn load_i32(from: *const i32) -> __m256i { _mm256_loadu_si256(from.cast()) }
            fn store_i32(to: *mut i32, value: __m256i) -> () { _mm256_storeu_si256(to.cast(), value) }
            fn load_u8(from: *const u8) -> __m256 { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))) }
            fn store_u8(to: *mut u8, value: __m256) -> () {
                let low = _mm256_shuffle_epi8(_mm256_cvttps_epi32(value), _mm256_set1_epi32(0x0c08_0400));
                _mm_storel_epi64(to.cast(), _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
            }
        }
    }

    impl<const VNNI: bool> Integers for Avx512<VNNI> {
        const DOT: bool = VNNI;

        intrinsics! {
            fn splat_i32(value: i32) -> __m512i { _mm512_set1_epi32(value) }
            fn add_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
            fn xor_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
            fn add_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
            fn shift_left(a: __m512i, shift: usize) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(shift as i32)) }
            fn mul_i32(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
            fn mul_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi16(a, b) }
            fn dot_halves(a: __m512i, b: __m512i) -> __m512i { _mm512_madd_epi16(a, b) }
            fn dot_pairs(sums: __m512i, x: __m512i, weights: __m512i) -> __m512i {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(x, weights))
            }
            fn dot(sums: __m512i, x: __m512i, weights: __m512i) -> __m512i {
                if VNNI {
                    _mm512_dpbusd_epi32(sums, x, weights)
                } else {
                    _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(x, weights), _mm512_set1_epi16(1)))
                }
            }
            fn field(a: __m512i, shift: usize, mask: i32) -> __m512i {
                _mm512_and_si512(_mm512_srlv_epi32(a, _mm512_set1_epi32(shift as i32)), _mm512_set1_epi32(mask))
            }
            fn permute(a: __m512, indices: __m512i) -> __m512 { _mm512_permutexvar_ps(indices, a) }
            fn shuffle(table: &[u8; 16], indices: __m512i) -> __m512i {
                _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), indices)
            }
            fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
            fn as_floats(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
            fn look_up(table: &[u8; 256], bytes: __m512) -> __m512 {
                let ([a, b, c, d], bytes): ([__m512i; 4], _) = (std::mem::transmute::<[u8; 256], [__m512i; 4]>(*table), _mm512_cvttps_epi32(bytes));
                let (words, is_high) = (_mm512_srli_epi32::<2>(bytes), _mm512_test_epi32_mask(bytes, _mm512_set1_epi32(128)));
                let words = _mm512_mask_blend_epi32(is_high, _mm512_permutex2var_epi32(a, words, b), _mm512_permutex2var_epi32(c, words, d));
                let entries = _mm512_rorv_epi32(words, _mm512_slli_epi32::<3>(bytes));
                _mm512_cvtepi32_ps(_mm512_and_si512(entries, _mm512_set1_epi32(255)))
            }
            fn round_ties_even(a: __m512) -> __m512 { _mm512_roundscale_ps::<NEAREST>(a) }
        }

        memory_intrinsics! {
            fn load_i32(from: *const i32) -> __m512i { _mm512_loadu_si512(from.cast()) }
            fn store_i32(to: *mut i32, value: __m512i) -> () { _mm512_storeu_si512(to.cast(), value) }
            fn load_u8(from: *const u8) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) }
            fn store_u8(to: *mut u8, value: __m512) -> () {
                _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value)))
            }
            fn load_some_u8(from: *const u8, count: usize, flip: u8) -> __m512 {
                let bytes = match count {
                    16.. => _mm_loadu_si128(from.cast()),
                    _ => _mm_maskz_loadu_epi8(!(u16::MAX << count), from.cast()),
                };
                _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_xor_si128(bytes, _mm_set1_epi8(flip.cast_signed()))))
            }
            fn store_some_u8(to: *mut u8, count: usize, value: __m512) -> () {
                let bytes = _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(value));
                match count {
                    16.. => _mm_storeu_si128(to.cast(), bytes),
                    _ => _mm_mask_storeu_epi8(to.cast(), !(u16::MAX << count), bytes),
                }
            }
        }
    }
}

type I = [i32; 8];
type F = [f32; 8];

#[inline(always)]
fn zipped<T: Copy, const N: usize>(mut a: [T; N], b: [T; N], f: impl Fn(T, T) -> T) -> [T; N] {
    for lane in 0..N {
        a[lane] = f(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn by_halves(a: I, b: I, f: impl Fn(i16, i16) -> i16) -> I {
    bytemuck::cast(zipped::<i16, 16>(bytemuck::cast(a), bytemuck::cast(b), f))
}

impl Integers for Portable {
    const DOT: bool = false;

    #[inline(always)]
    fn splat_i32(self, value: i32) -> I {
        [value; 8]
    }

    #[inline(always)]
    fn add_i32(self, a: I, b: I) -> I {
        zipped(a, b, i32::wrapping_add)
    }

    #[inline(always)]
    fn xor_i32(self, a: I, b: I) -> I {
        zipped(a, b, |a, b| a ^ b)
    }

    #[inline(always)]
    fn add_halves(self, a: I, b: I) -> I {
        by_halves(a, b, i16::wrapping_add)
    }

    #[inline(always)]
    fn shift_left(self, a: I, shift: usize) -> I {
        a.map(|lane| lane << shift)
    }

    #[inline(always)]
    fn mul_i32(self, a: I, b: I) -> I {
        zipped(a, b, i32::wrapping_mul)
    }

    #[inline(always)]
    fn mul_halves(self, a: I, b: I) -> I {
        by_halves(a, b, i16::wrapping_mul)
    }

    #[inline(always)]
    fn dot_halves(self, a: I, b: I) -> I {
        let low = |lane: i32| i32::from(lane as i16);
        zipped(a, b, |a, b| (low(a) * low(b)).wrapping_add((a >> 16) * (b >> 16)))
    }

    #[inline(always)]
    fn dot_pairs(self, sums: I, x: I, weights: I) -> I {
        let low = by_halves(x, weights, |x, w| (x & 255).wrapping_mul(w << 8 >> 8));
        let high = by_halves(x, weights, |x, w| (x >> 8 & 255).wrapping_mul(w >> 8));
        by_halves(sums, by_halves(low, high, i16::wrapping_add), i16::wrapping_add)
    }

    /// It takes any `x`, as VNNI does.
    #[inline(always)]
    fn dot(self, sums: I, x: I, weights: I) -> I {
        let low = by_halves(x, weights, |x, w| (x & 255).wrapping_mul(w << 8 >> 8));
        let high = by_halves(x, weights, |x, w| (x >> 8 & 255).wrapping_mul(w >> 8));
        let [low, high] = [low, high].map(|it| self.dot_halves(it, [0x0001_0001; 8]));
        self.add_i32(sums, self.add_i32(low, high))
    }

    #[inline(always)]
    fn field(self, a: I, shift: usize, mask: i32) -> I {
        a.map(|lane| lane >> shift & mask)
    }

    #[inline(always)]
    fn permute(self, a: F, indices: I) -> F {
        indices.map(|index| a[index as usize % 8])
    }

    #[inline(always)]
    fn shuffle(self, table: &[u8; 16], indices: I) -> I {
        bytemuck::cast(
            bytemuck::cast::<I, [u8; 32]>(indices).map(|index| table[usize::from(index & 15)]),
        )
    }

    #[inline(always)]
    fn to_floats(self, a: I) -> F {
        a.map(|lane| lane as f32)
    }

    #[inline(always)]
    fn as_floats(self, a: I) -> F {
        bytemuck::cast(a)
    }

    #[inline(always)]
    fn round_ties_even(self, a: F) -> F {
        a.map(f32::round_ties_even)
    }

    #[inline(always)]
    unsafe fn load_i32(self, from: *const i32) -> I {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store_i32(self, to: *mut i32, value: I) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = value }
    }

    #[inline(always)]
    unsafe fn load_u8(self, from: *const u8) -> F {
        // SAFETY: the caller's promise.
        unsafe { *from.cast::<[u8; 8]>() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn store_u8(self, to: *mut u8, value: F) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = value.map(|lane| lane as i32 as u8) }
    }
}
