//! One query at a time, as in decoding. The lanes of a vector are features.

use std::mem::MaybeUninit;

use super::Head;
use crate::{
    floats::{Element, typed},
    product::dense::{Rows, dots},
    scratch::{Scratch, Use},
    simd::{Simd, vectorized},
};

pub(super) fn attend<S: Simd>(s: S, head: &Head<'_>, query: usize) {
    let attention = head.attention;
    let ([width, value_width], keys) =
        (attention.layout.widths, attention.visible(head.batch, query..query + 1));
    // SAFETY: this task has the query.
    let (out, count) = (unsafe { head.output(query) }, keys.len());
    if count == 0 {
        return out.fill(MaybeUninit::new(0.0));
    }
    let mut scratch = Scratch::take(Use::Task);
    let [scores] = scratch.floats([count.next_multiple_of(S::LANES)]);
    let x = &attention.queries[head.place(0, query)[0]..][..width];
    let [start, stride] = head.place(1, keys.start);
    typed!(attention.keys, |all| {
        dots(s, Rows { values: &all[start..], count, depth: width, stride }, x, scores)
    });

    let total = vectorized!(s, {
        scores.iter_mut().for_each(|score| *score *= attention.scale);
        if let Some(mask) = &attention.mask {
            for (score, key) in scores.iter_mut().zip(keys.clone()) {
                *score = head.masked(mask, query, key, *score);
            }
        }
        scores[count..].fill(f32::NEG_INFINITY);
        exponentiate(s, scores)
    });
    if total == 0.0 {
        return out.fill(MaybeUninit::new(0.0));
    }
    let [start, stride] = head.place(2, keys.start);
    typed!(attention.values, |all| {
        let values = Rows { values: &all[start..], count, depth: value_width, stride };
        vectorized!(s, mix(s, values, scores, total.recip(), out))
    });
}

/// The softmax before its division. Gives the divisor.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32]) -> f32 {
    // Starting above minus infinity keeps hidden keys at 0 when all are hidden.
    let mut most = s.splat(f32::MIN);
    for vector in scores.chunks_exact(S::LANES) {
        most = s.max(s.read(vector), most);
    }
    let most = s.splat(s.lanes(most)[..S::LANES].iter().copied().fold(f32::MIN, f32::max));
    let mut total = s.zero();
    for vector in scores.chunks_exact_mut(S::LANES) {
        let weights = s.exp(s.sub(s.read(vector), most));
        s.write(vector, weights);
        total = s.add(total, weights);
    }
    s.sum(total)
}

/// The weighted sum of rows, times `scale`.
#[inline(always)]
fn mix<S: Simd, E: Element>(
    s: S,
    rows: Rows<'_, E>,
    weights: &[f32],
    scale: f32,
    out: &mut [MaybeUninit<f32>],
) {
    let mut at = 0;
    while at < rows.depth {
        at += match rows.depth - at >= 4 * S::LANES {
            true => columns::<S, E, 4>(s, rows, at, weights, scale, &mut out[at..]),
            false => columns::<S, E, 1>(s, rows, at, weights, scale, &mut out[at..]),
        };
    }
}

/// [`mix`] for `V` vectors of columns from `at`. Gives their width.
#[inline(always)]
fn columns<S: Simd, E: Element, const V: usize>(
    s: S,
    rows: Rows<'_, E>,
    at: usize,
    weights: &[f32],
    scale: f32,
    out: &mut [MaybeUninit<f32>],
) -> usize {
    let (mut sums, width) =
        ([s.zero(); V], if V > 1 { V * S::LANES } else { S::LANES.min(out.len()) });
    for (row, &weight) in weights[..rows.count].iter().enumerate() {
        let values = &rows.values[row * rows.stride + at..][..width];
        for v in 0..V {
            s.prefetch(values.as_ptr().wrapping_add(16 * rows.stride + v * S::LANES));
            sums[v] = s.fma(s.splat(weight), s.read(&values[v * S::LANES..]), sums[v]);
        }
    }
    for v in 0..V {
        s.write(&mut out[v * S::LANES..], s.mul(sums[v], s.splat(scale)));
    }
    width
}
