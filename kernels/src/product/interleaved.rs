//! Inner loops for interleaved Q4_0 and Q8_0 blocks.
//!
//! The lanes of a vector are rows, so nothing is ever summed across lanes. The activations are
//! rounded to bytes, and each block is multiplied in integers.

use std::mem::MaybeUninit;

use bytemuck::Zeroable;

use crate::{
    matrix::{BLOCK, GROUP, group_size},
    output::Slot,
    simd::{AHEAD, Rounded, Simd, vectorized},
};

#[inline(always)]
pub(crate) fn round<S: Simd>(s: S, values: &[f32], out: &mut [Rounded]) {
    for (block, out) in values.as_chunks::<BLOCK>().0.iter().zip(out) {
        *out = s.round(block);
    }
}

/// Whole groups of rows times tokens of `blocks` blocks each, into `out[token * stride + row]`.
#[inline(always)]
pub(crate) fn multiply<S: Simd, T: Slot, const Q8: bool>(
    s: S,
    (weights, x, blocks): (&[u8], &[Rounded], usize),
    (out, stride): (&mut [T], usize),
) {
    // One token is a function of its own, whose few instructions outside the products count.
    if x.len() == blocks {
        return vectorized!(s, single::<S, _, Q8>(s, weights, x, &mut out[..stride]));
    }
    assert!(weights.len() == stride / GROUP * blocks * group_size(Q8));
    let tokens = x.len() / blocks;
    vectorized!(s, {
        for row in (0..stride / GROUP * GROUP).step_by(S::LANES) {
            let mut done = 0;
            macro_rules! tiles {
                ($count:literal) => {
                    while tokens - done >= $count {
                        // SAFETY: the rows are in a whole group, and this many tokens are left.
                        let [ys] = unsafe {
                            tile::<S, Q8, 1, $count>(s, weights, row, &x[done * blocks..], blocks)
                        };
                        for y in ys {
                            s.write(&mut out[done * stride + row..][..S::LANES], y);
                            done += 1;
                        }
                    }
                };
            }
            if S::ROOMY {
                tiles!(8);
            }
            tiles!(4);
            tiles!(1);
        }
    })
}

/// The most columns that [`small`] takes.
pub(crate) const SMALL: usize = 8 * BLOCK;

/// Rounds one short token and multiplies by it, with no scratch memory and no further call.
#[inline(always)]
pub(crate) fn small<S: Simd, const Q8: bool>(
    s: S,
    weights: &[u8],
    x: &[f32],
    out: &mut [MaybeUninit<f32>],
) {
    vectorized!(s, {
        let rounded = &mut [Rounded::zeroed(); SMALL / BLOCK][..x.len() / BLOCK];
        round(s, x, rounded);
        single::<S, _, Q8>(s, weights, rounded, out);
    })
}

/// Whole groups of rows times one token. The vectors of a group share each load of the token.
#[inline(always)]
fn single<S: Simd, T: Slot, const Q8: bool>(s: S, weights: &[u8], x: &[Rounded], out: &mut [T]) {
    let groups = out.as_chunks_mut::<GROUP>().0;
    assert!(weights.len() == groups.len() * x.len() * group_size(Q8));
    for (index, out) in groups.iter_mut().enumerate() {
        macro_rules! group {
            ($vectors:literal) => {{
                let row = index * GROUP;
                // SAFETY: the rows are a whole group, and there is one token.
                let ys = unsafe { tile::<S, Q8, $vectors, 1>(s, weights, row, x, x.len()) };
                for v in 0..$vectors {
                    s.write(&mut out[v * S::LANES..], ys[v][0]);
                }
            }};
        }
        if S::LANES == GROUP { group!(1) } else { group!(2) }
    }
}

/// `V` vectors of rows times `T` tokens.
///
/// # Safety
/// `row` must be a multiple of the lanes. The vectors must lie in one group, all of which is in
/// `weights`, and `x` must have `T` tokens.
#[inline(always)]
unsafe fn tile<S: Simd, const Q8: bool, const V: usize, const T: usize>(
    s: S,
    weights: &[u8],
    row: usize,
    x: &[Rounded],
    blocks: usize,
) -> [[S::F; T]; V] {
    let (first, lane) = (row / GROUP * blocks, row % GROUP);
    let mut totals = [[s.zero(); T]; V];
    for block in 0..blocks {
        let group = weights.as_ptr().wrapping_add((first + block) * group_size(Q8));
        if lane == 0 {
            for line in 0..group_size(Q8).div_ceil(64) {
                s.prefetch(group.wrapping_add(AHEAD + 64 * line));
            }
        }
        // SAFETY: the caller's promise; `Matrix` checked the scales' alignment.
        unsafe {
            let token = |t: usize| x.get_unchecked(t * blocks + block);
            let mut sums = [s.begin::<Q8>(token(0)); T];
            for t in 1..T {
                sums[t] = s.begin::<Q8>(token(t));
            }
            let mut sums = [sums; V];
            for line in 0..if Q8 { 8 } else { 4 } {
                for v in 0..V {
                    let from = group.add(2 * GROUP + 4 * (GROUP * line + lane + v * S::LANES));
                    let sums = &mut sums[v];
                    if Q8 {
                        let weights = s.load_bytes(from);
                        for t in 0..T {
                            sums[t] = s.accumulate::<Q8>(sums[t], weights, token(t).values[line]);
                        }
                    } else {
                        let [low, high] = s.load_nibbles(from);
                        for t in 0..T {
                            sums[t] = s.accumulate::<Q8>(sums[t], low, token(t).values[line]);
                            sums[t] = s.accumulate::<Q8>(sums[t], high, token(t).values[line + 4]);
                        }
                    }
                }
            }
            for v in 0..V {
                let scales = s.load_f16(group.add(2 * (lane + v * S::LANES)).cast());
                for t in 0..T {
                    let scale = s.mul(scales, s.splat(token(t).scale));
                    totals[v][t] = s.fma(s.finish::<Q8>(sums[v][t], token(t)), scale, totals[v][t]);
                }
            }
        }
    }
    totals
}
