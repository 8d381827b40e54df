//! Products with the formats that take some work to unpack. A run's codes are unpacked once, and stay
//! in registers while the tokens pass by.

use std::mem::MaybeUninit;

use zmlc_shape::{Field, Planes};

use super::{
    Operands,
    format::{Format, RUNS},
};
use crate::{
    matrix::GROUP,
    simd::{AHEAD, Integers, Rounded, vectorized},
};

/// The most tokens that share one unpacking.
pub(super) const TOKENS: usize = 16;

#[inline(always)]
pub(super) fn multiply<S: Integers, F: Format>(
    s: S,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): (&mut [MaybeUninit<f32>], usize),
) {
    let size = runs / F::RUNS * F::SIZE;
    assert!(runs.is_multiple_of(F::RUNS) && weights.len() == stride / GROUP * size);
    for (index, weights) in weights.chunks_exact(size).enumerate() {
        for (part, x) in x.chunks(TOKENS * runs).enumerate() {
            let (operands, out) =
                (Operands { weights, x, runs }, &mut out[part * TOKENS * stride + index * GROUP..]);
            // SAFETY: the sizes were just checked, and `Matrix` checked the alignment.
            unsafe {
                match x.len() == runs {
                    true => vectorized!(s, group::<S, F, 1>(s, operands, (out, stride))),
                    false => vectorized!(s, group::<S, F, TOKENS>(s, operands, (out, stride))),
                }
            }
        }
    }
}

/// One group of rows times up to `T` tokens.
///
/// # Safety
/// `weights` must be whole blocks with `runs` runs in all, aligned for f16, and `x` at least one token.
#[inline(always)]
unsafe fn group<S: Integers, F: Format, const T: usize>(
    s: S,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): (&mut [MaybeUninit<f32>], usize),
) {
    let (tokens, vectors) = (if T == 1 { 1 } else { T.min(x.len() / runs) }, GROUP / S::LANES);
    let (mut totals, mut scales) = ([[s.zero(); T]; 2], [[[s.zero(); 2]; RUNS]; 2]);
    for (index, block) in weights.chunks_exact(F::SIZE).map(<[u8]>::as_ptr).enumerate() {
        // SAFETY: the caller's promise keeps every address within the block and the tokens.
        unsafe {
            for vector in 0..vectors {
                F::scales(s, block, vector * S::LANES, &mut scales[vector]);
            }
            for run in 0..F::RUNS {
                let lines = F::SIZE.div_ceil(64 * F::RUNS);
                for line in 0..lines {
                    s.prefetch(block.wrapping_add(AHEAD + 64 * (run * lines + line)));
                }
                let first = x.as_ptr().add(index * F::RUNS + run);
                for vector in 0..vectors {
                    let words = block.add(
                        GROUP * (F::PLANES.header() + 4 * run * F::PLANES.bits)
                            + 4 * vector * S::LANES,
                    );
                    let (codes, scales) =
                        (codes(s, words.cast(), F::PLANES.bits), scales[vector][run]);
                    for (token, total) in totals[vector][..tokens].iter_mut().enumerate() {
                        *total = add::<S, F>(s, *total, &codes, scales, &*first.add(token * runs));
                    }
                }
            }
        }
    }
    for token in 0..tokens {
        for vector in 0..vectors {
            s.write(
                &mut out[token * stride + vector * S::LANES..][..S::LANES],
                totals[vector][token],
            );
        }
    }
}

/// A run's codes of so many `bits`, four to a lane in each of eight vectors.
///
/// # Safety
/// Its words for a vector of rows must lie at the pointer, [`GROUP`] apart.
#[inline(always)]
pub(super) unsafe fn codes<S: Integers>(s: S, run: *const i32, bits: usize) -> [S::I; 8] {
    let ([low, high], mut codes) = (Planes::of_codes(bits), [s.splat_i32(0); 8]);
    for four in 0..8 {
        let Field { word, shift, mask } = low.field(four);
        // SAFETY: the caller's promise.
        codes[four] = s.field(
            unsafe { s.load_i32(run.add(GROUP * word)) },
            shift,
            i32::from_le_bytes([mask; 4]),
        );
        if high.bits > 0 {
            let Field { word, shift, mask } = high.field(four);
            // SAFETY: the caller's promise.
            let bits = s.shift_left(
                unsafe { s.load_i32(run.add(GROUP * word)) },
                high.up.saturating_sub(shift),
            );
            let bits = s.field(
                bits,
                shift.saturating_sub(high.up),
                i32::from_le_bytes([mask << high.up; 4]),
            );
            codes[four] = s.or_i32(codes[four], bits);
        }
    }
    codes
}

/// Adds one run's product with one token.
#[inline(always)]
fn add<S: Integers, F: Format>(
    s: S,
    total: S::F,
    codes: &[S::I; 8],
    [step, other]: [S::F; 2],
    x: &Rounded,
) -> S::F {
    // Without a `dot` instruction the sums have 16 bits. Those hold a whole run of 4-bit codes, half a
    // run of 5-bit ones, and half a run of 6-bit ones if they count from their middle.
    let [low, high] = halves(s, codes, x, if F::HALVED { x.middles } else { [0; 2] });
    if F::HALVED {
        let [low, high] = [s.to_floats(widened(s, low)), s.to_floats(widened(s, high))];
        return s.fma(s.fma(high, other, s.mul(low, step)), s.splat(x.scale), total);
    }
    let sums = match F::PLANES.bits == 4 && !S::DOT {
        true => widened(s, s.add_halves(low, high)),
        false => s.add_i32(widened(s, low), widened(s, high)),
    };
    let total = s.fma(other, s.splat(x.total), total);
    s.fma(s.to_floats(sums), s.mul(step, s.splat(x.scale)), total)
}

/// The running sums of each half of a run, from these `starts`.
#[inline(always)]
pub(super) fn halves<S: Integers>(
    s: S,
    codes: &[S::I; 8],
    x: &Rounded,
    starts: [i32; 2],
) -> [S::I; 2] {
    let mut halves = [s.splat_i32(starts[0]), s.splat_i32(starts[1])];
    for four in 0..8 {
        let (sums, x) = (&mut halves[four / 4], s.splat_i32(x.values[four]));
        *sums =
            if S::DOT { s.dot(*sums, codes[four], x) } else { s.dot_pairs(*sums, codes[four], x) };
    }
    halves
}

#[inline(always)]
pub(super) fn widened<S: Integers>(s: S, sums: S::I) -> S::I {
    if S::DOT { sums } else { s.add_widened(s.splat_i32(0), sums) }
}
