//! Products with the formats that take some work to unpack. A run's codes are unpacked once, and stay
//! in registers while the tokens pass by.

use std::mem::MaybeUninit;

use zmlc_shape::{Codes, Quantization, Steps};

use super::{
    Operands,
    format::{Format, RUNS, Scaling},
    fp8,
};
use crate::{
    matrix::GROUP,
    simd::{AHEAD, Integers, Rounded, vectorized},
};

/// The most tokens that share one unpacking.
pub(super) const TOKENS: usize = 16;

type Tile<'a> = (&'a mut [MaybeUninit<f32>], usize);

#[inline(never)]
pub(super) fn multiply<S: Integers>(
    s: S,
    blocks: Quantization,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): Tile<'_>,
) {
    let format = Format::of::<S>(blocks);
    let size = runs / format.runs * format.size;
    assert!(runs.is_multiple_of(format.runs) && weights.len() == stride / GROUP * size);
    for (index, weights) in weights.chunks_exact(size).enumerate() {
        for (part, x) in x.chunks(TOKENS * runs).enumerate() {
            let operands = Operands { weights, x, runs };
            let out = (&mut out[part * TOKENS * stride + index * GROUP..], stride);
            macro_rules! with {
                ($format:expr) => {
                    match x.len() == runs {
                        true => vectorized!(s, group::<S, 1>(s, $format, operands, out)),
                        false => vectorized!(s, group::<S, TOKENS>(s, $format, operands, out)),
                    }
                };
            }
            macro_rules! unrolled {
                ($($name:ident)*) => {
                    match blocks {
                        _ if format.planes.codes == Codes::Fp8 => {
                            vectorized!(s.floats(), fp8::group(s.floats(), format, operands, out))
                        }
                        $(Quantization::$name if cfg!(feature = "unrolled") => {
                            with!(&const { Format::of::<S>(Quantization::$name) })
                        })*
                        _ => with!(&format),
                    }
                };
            }
            // SAFETY: the sizes were just checked, and `Matrix` checked the alignment.
            unsafe {
                unrolled!(Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K IQ4NL IQ4XS MXFP4 Int4G32 Int4G64 Int4G128 Int8G32 Int8G128)
            }
        }
    }
}

/// One group of rows times up to `T` tokens.
///
/// # Safety
/// `weights` must be whole blocks with `runs` runs in all, aligned for f16, and `x` at least one token.
#[inline(always)]
unsafe fn group<S: Integers, const T: usize>(
    s: S,
    format: &Format,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): Tile<'_>,
) {
    let (tokens, vectors) = (if T == 1 { 1 } else { T.min(x.len() / runs) }, GROUP / S::LANES);
    let nothing = Scaling { steps: [s.zero(); 2], offsets: [s.zero(); 2] };
    let (mut totals, mut scales) = ([[s.zero(); T]; 2], [[nothing; RUNS]; 2]);
    let lines = format.size.div_ceil(64 * format.runs);
    for (index, block) in weights.chunks_exact(format.size).map(<[u8]>::as_ptr).enumerate() {
        // SAFETY: the caller's promise keeps every address within the block and the tokens.
        unsafe {
            for vector in 0..vectors {
                format.scales(s, block, vector * S::LANES, &mut scales[vector]);
            }
            for run in 0..format.runs {
                for line in 0..lines {
                    s.prefetch(block.wrapping_add(AHEAD + 64 * (run * lines + line)));
                }
                let first = x.as_ptr().add(index * format.runs + run);
                for vector in 0..vectors {
                    let numbers = format.numbers(s, block, run, vector * S::LANES);
                    let scaling = scales[vector][run % RUNS];
                    for (token, total) in totals[vector][..tokens].iter_mut().enumerate() {
                        *total =
                            add(s, format, *total, &numbers, scaling, &*first.add(token * runs));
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

/// Adds one run's product with one token.
///
/// Without a `dot` instruction the sums have 16 bits. Those hold a whole run of 4-bit numbers, half a
/// run of 5-bit ones, and half a run of 6-bit ones if they count from their middle.
#[inline(always)]
fn add<S: Integers>(
    s: S,
    format: &Format,
    mut total: S::F,
    numbers: &[S::I; 8],
    Scaling { steps, offsets }: Scaling<S::F>,
    x: &Rounded,
) -> S::F {
    if format.planes.is_halved() {
        let has_minima = matches!(format.planes.steps, Steps::Nibbles);
        let [low, high] = halves(s, numbers, x, if has_minima { [0; 2] } else { x.middles });
        let [low, high] = [s.to_floats(widened(s, low)), s.to_floats(widened(s, high))];
        if has_minima {
            total = s.add(
                total,
                s.fma(offsets[1], s.splat(x.first), s.mul(offsets[0], s.splat(x.total))),
            );
        }
        return s.fma(s.fma(high, steps[1], s.mul(low, steps[0])), s.splat(x.scale), total);
    }
    let takes_bytes = S::DOT && !S::SIGNED;
    // The token knows what undoes this bias, which saves a multiplication.
    let is_undone = format.bias == 128;
    let sums = if format.is_wide() && !takes_bytes {
        // As signed bytes, the numbers are 128 too small.
        let mut sums = s.splat_i32(if is_undone { 0 } else { x.offsets[1].wrapping_neg() });
        for four in 0..8 {
            let signed = s.xor_i32(numbers[four], s.splat_i32(i32::from_le_bytes([128; 4])));
            sums = s.accumulate::<true>(sums, signed, x.values[four]);
        }
        sums
    } else {
        let [low, high] = halves(s, numbers, x, [if is_undone { x.offsets[1] } else { 0 }, 0]);
        match !S::DOT && format.planes.bits == 4 && format.bias == 0 {
            true => widened(s, s.add_halves(low, high)),
            false => s.add_i32(widened(s, low), widened(s, high)),
        }
    };
    if !is_undone {
        total = s.fma(offsets[0], s.splat(x.total), total);
    }
    s.fma(s.to_floats(sums), s.mul(steps[0], s.splat(x.scale)), total)
}

/// The running sums of each half of a run, from these `starts`.
#[inline(always)]
fn halves<S: Integers>(s: S, codes: &[S::I; 8], x: &Rounded, starts: [i32; 2]) -> [S::I; 2] {
    let mut halves = [s.splat_i32(starts[0]), s.splat_i32(starts[1])];
    for four in 0..8 {
        let (sums, x) = (&mut halves[four / 4], s.splat_i32(x.values[four]));
        *sums =
            if S::DOT { s.dot(*sums, codes[four], x) } else { s.dot_pairs(*sums, codes[four], x) };
    }
    halves
}

#[inline(always)]
fn widened<S: Integers>(s: S, sums: S::I) -> S::I {
    if S::DOT { sums } else { s.add_widened(s.splat_i32(0), sums) }
}
