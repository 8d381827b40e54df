//! Rounding the rows of a matrix to fp8 (E4M3), each with a scale.

use bytemuck::{cast_slice, cast_slice_mut};
use zmlc_kernel_abi::{FP8_LARGEST, Float};

use crate::arithmetic::load;

/// The elements that are worth a thread.
const SHARE: usize = 1 << 20;

/// Gives each row the f32 scale that brings its largest magnitude to [`FP8_LARGEST`].
pub fn fp8_scales(matrix: (Float, &[u8]), out: &mut [u8]) {
    each_row(matrix, out.len() / 4, out, &|_, row, out| {
        // As integers, magnitudes keep their order, and NaN is the greatest.
        let largest =
            f32::from_bits(row.iter().fold(0, |largest, it| it.abs().to_bits().max(largest)));
        cast_slice_mut(out)[0] = (largest / FP8_LARGEST).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    });
}

/// Rounds each element over its row's scale.
pub fn fp8(matrix: (Float, &[u8]), scales: &[u8], out: &mut [u8]) {
    let scales: &[f32] = cast_slice(scales);
    each_row(matrix, scales.len(), out, &|index, row, out| {
        out.iter_mut().zip(row).for_each(|(byte, it)| *byte = rounded(it / scales[index]));
    });
}

type Task<'a> = &'a (dyn Fn(usize, &[f32], &mut [u8]) + Sync);

/// Calls `task` with the index, the values and the part of `out` of each of the `rows`.
fn each_row(matrix: (Float, &[u8]), rows: usize, out: &mut [u8], task: Task<'_>) {
    let (len, own) = (matrix.1.len() / matrix.0.size() / rows, out.len() / rows);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = rows.div_ceil(threads).max(SHARE / len.max(1));
    std::thread::scope(|scope| {
        for (part, out) in out.chunks_mut(share * own).enumerate() {
            scope.spawn(move || {
                let mut row = vec![0.0; len];
                for (index, out) in (part * share..).zip(out.chunks_mut(own)) {
                    load(matrix, index * len, &mut row);
                    task(index, &row, out);
                }
            });
        }
    });
}

/// To the nearest, or of two, to the even one.
fn rounded(value: f32) -> u8 {
    let (sign, size) = (value.to_bits() >> 24 & 0x80, value.abs().min(FP8_LARGEST));
    // The sum's last bit is the step between subnormals.
    let subnormal = (size + 16384.0).to_bits() & 0xff;
    let normal =
        ((size.to_bits() + 0x7_ffff + (size.to_bits() >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    let code = if size < 1.0 / 64.0 { subnormal } else { normal };
    (sign | if value.is_nan() { 0x7f } else { code }) as u8
}
