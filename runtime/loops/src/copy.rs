//! Moving elements without reading them as numbers.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::axes::{Axis, merged, walk};

/// The side of a transposed block: its rows on both sides stay in the first-level cache.
const BLOCK: usize = 32;

/// Whether a view visits consecutive elements in order.
pub fn is_dense(sizes: &[usize], strides: &[i64]) -> bool {
    let (inner, outer) = merged(sizes, strides);
    inner.stride == 1 && outer.is_empty()
}

/// Gathers elements of `width` bytes, which is 1, 2 or 4.
pub fn view(
    width: usize,
    from: &[u8],
    start: usize,
    sizes: &[usize],
    strides: &[i64],
    out: &mut [u8],
) {
    let axes = merged(sizes, strides);
    match width {
        1 => gather(from, start, axes, out),
        2 => gather::<u16>(cast_slice(from), start, axes, cast_slice_mut(out)),
        _ => gather::<u32>(cast_slice(from), start, axes, cast_slice_mut(out)),
    }
}

fn gather<T: Copy>(from: &[T], start: usize, (inner, mut outer): (Axis, Vec<Axis>), out: &mut [T]) {
    let Axis { size, stride, .. } = inner;
    let pick = |first: usize, row: &mut [T]| {
        for (at, element) in row.iter_mut().enumerate() {
            *element = from[first.wrapping_add_signed(at as isize * stride)];
        }
    };
    let nearer =
        |at: &usize| (1..stride.unsigned_abs()).contains(&outer[*at].stride.unsigned_abs());
    let across = (0..outer.len()).filter(nearer).min_by_key(|&at| outer[at].stride.unsigned_abs());
    match (stride, across.map(|at| outer.remove(at))) {
        (0, _) => walk(&outer, start, |to, at| out[to..][..size].fill(from[at])),
        (1, _) => {
            walk(&outer, start, |to, at| out[to..][..size].copy_from_slice(&from[at..][..size]))
        }
        (_, None) => walk(&outer, start, |to, at| pick(at, &mut out[to..][..size])),
        (_, Some(across)) => walk(&outer, start, |to, at| {
            for top in (0..across.size).step_by(BLOCK) {
                for left in (0..size).step_by(BLOCK) {
                    for row in top..across.size.min(top + BLOCK) {
                        let offset = row as isize * across.stride + left as isize * stride;
                        let run = &mut out[to + row * across.dense..][left..size.min(left + BLOCK)];
                        pick(at.wrapping_add_signed(offset), run);
                    }
                }
            }
        }),
    }
}

/// Makes each of the output's `rows` from the same row of every part.
pub fn concat(parts: &[&[u8]], rows: usize, out: &mut [u8]) {
    let (width, mut left) = (out.len() / rows, 0);
    for part in parts.iter().filter(|part| !part.is_empty()) {
        let len = part.len() / rows;
        for (to, from) in out.chunks_exact_mut(width).zip(part.chunks_exact(len)) {
            to[left..][..len].copy_from_slice(from);
        }
        left += len;
    }
}
