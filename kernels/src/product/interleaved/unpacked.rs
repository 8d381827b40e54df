//! Products with the formats that take some work to unpack. A run's codes are unpacked once, and stay
//! in registers while the tokens pass by.

use std::mem::MaybeUninit;

use super::{
    Operands,
    format::{Format, RUNS, word},
};
use crate::{
    matrix::GROUP,
    simd::{AHEAD, Integers, Rounded, vectorized},
};

/// The most tokens that share one unpacking.
const TOKENS: usize = 16;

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
                    let (codes, scales) =
                        (codes::<S, F>(s, block, run, vector * S::LANES), scales[vector][run]);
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

/// A run's codes, four to a lane in each of eight vectors.
///
/// # Safety
/// As for [`Format::scales`], and the block must have the run.
#[inline(always)]
unsafe fn codes<S: Integers, F: Format>(
    s: S,
    block: *const u8,
    run: usize,
    lane: usize,
) -> [S::I; 8] {
    let (first, bits) = (F::PLANES.scales / 4 + run * F::PLANES.bits, F::PLANES.bits);
    let mut codes = [s.splat_i32(0); 8];
    for four in 0..8 {
        // SAFETY: the caller's promise.
        let low = unsafe { word::<S, F>(s, block, first + four % 4, lane) };
        codes[four] = s.field(low, four / 4 * 4, 0x0f0f_0f0f);
        if bits > 4 {
            let (index, bit) = F::PLANES.further(four);
            // SAFETY: the caller's promise.
            let high = unsafe { word::<S, F>(s, block, first + index, lane) };
            let mask = if bits == 5 { 0x1010_1010 } else { 0x3030_3030 };
            let high = s.field(
                s.shift_left(high, 4usize.saturating_sub(bit)),
                bit.saturating_sub(4),
                mask,
            );
            codes[four] = s.or_i32(codes[four], high);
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
    let starts = if F::HALVED { x.middles } else { [0; 2] };
    let mut halves = [s.splat_i32(starts[0]), s.splat_i32(starts[1])];
    for four in 0..8 {
        let (sums, x) = (&mut halves[four / 4], s.splat_i32(x.values[four]));
        *sums =
            if S::DOT { s.dot(*sums, codes[four], x) } else { s.dot_pairs(*sums, codes[four], x) };
    }
    let [low, high] = halves;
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

#[inline(always)]
fn widened<S: Integers>(s: S, sums: S::I) -> S::I {
    if S::DOT { sums } else { s.add_widened(s.splat_i32(0), sums) }
}
