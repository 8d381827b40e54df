//! Products with Q4_0 and Q8_0 blocks, which cost so little to unpack that it is the sums which stay in registers.

use std::mem::MaybeUninit;

use super::Operands;
use crate::{
    matrix::GROUP,
    simd::{AHEAD, Integers, Rounded, vectorized},
};

/// The bytes in one block of a group of rows.
const fn size(is_q8: bool) -> usize {
    GROUP * if is_q8 { 34 } else { 18 }
}

#[inline(always)]
pub(super) fn multiply<S: Integers, const Q8: bool>(
    s: S,
    Operands { weights, x, runs: blocks }: Operands<'_>,
    (out, stride): (&mut [MaybeUninit<f32>], usize),
) {
    // One token is a function of its own, whose few instructions outside the products count.
    if x.len() == blocks {
        return vectorized!(s, single::<S, Q8>(s, weights, x, &mut out[..stride]));
    }
    assert!(weights.len() == stride / GROUP * blocks * size(Q8));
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

/// Whole groups of rows times one token. The vectors of a group share each load of the token.
#[inline(always)]
pub(super) fn single<S: Integers, const Q8: bool>(
    s: S,
    weights: &[u8],
    x: &[Rounded],
    out: &mut [MaybeUninit<f32>],
) {
    let groups = out.as_chunks_mut::<GROUP>().0;
    assert!(weights.len() == groups.len() * x.len() * size(Q8));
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
unsafe fn tile<S: Integers, const Q8: bool, const V: usize, const T: usize>(
    s: S,
    weights: &[u8],
    row: usize,
    x: &[Rounded],
    blocks: usize,
) -> [[S::F; T]; V] {
    let (first, lane) = (row / GROUP * blocks, row % GROUP);
    let mut totals = [[s.zero(); T]; V];
    for block in 0..blocks {
        let group = weights.as_ptr().wrapping_add((first + block) * size(Q8));
        if lane == 0 {
            for line in 0..size(Q8).div_ceil(64) {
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
                let step = s.load_f16(group.add(2 * (lane + v * S::LANES)).cast());
                for t in 0..T {
                    let scale = s.mul(step, s.splat(token(t).scale));
                    totals[v][t] = s.fma(s.finish::<Q8>(sums[v][t], token(t)), scale, totals[v][t]);
                }
            }
        }
    }
    totals
}
