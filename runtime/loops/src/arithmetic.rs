//! Arithmetic in f32, on arrays of any float type.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use zmlc_kernel_abi::{BinaryStep, Float, UnaryStep};

use crate::axes::{merged, walk};

/// The elements that are widened at a time.
const CHUNK: usize = 1024;

/// Widens the elements from `start` on into `to`.
pub(crate) fn load((float, bytes): (Float, &[u8]), start: usize, to: &mut [f32]) {
    let bytes = &bytes[start * float.size()..][..to.len() * float.size()];
    match float {
        Float::F32 => to.copy_from_slice(cast_slice(bytes)),
        Float::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(to),
        Float::BF16 => cast_slice::<_, bf16>(bytes).convert_to_f32_slice(to),
    }
}

/// Rounds into `out` each chunk that `make` fills, given where the chunk starts.
fn store((float, out): (Float, &mut [u8]), mut make: impl FnMut(usize, &mut [f32])) {
    let mut room = [0.0; CHUNK];
    for (index, bytes) in out.chunks_mut(CHUNK * float.size()).enumerate() {
        let chunk = &mut room[..bytes.len() / float.size()];
        make(index * CHUNK, chunk);
        match float {
            Float::F32 => cast_slice_mut(bytes).copy_from_slice(chunk),
            Float::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(chunk),
            Float::BF16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(chunk),
        }
    }
}

/// Applies a function to each element.
pub fn unary(step: UnaryStep, from: (Float, &[u8]), out: (Float, &mut [u8])) {
    fn each(chunk: &mut [f32], function: impl Fn(f32) -> f32) {
        chunk.iter_mut().for_each(|x| *x = function(*x));
    }
    store(out, |start, chunk| {
        load(from, start, chunk);
        match step {
            UnaryStep::Convert => {}
            UnaryStep::Negate => each(chunk, |x| -x),
            UnaryStep::Abs => each(chunk, f32::abs),
            UnaryStep::Sqrt => each(chunk, f32::sqrt),
            UnaryStep::Rsqrt => each(chunk, |x| x.sqrt().recip()),
            UnaryStep::Exp => each(chunk, f32::exp),
            UnaryStep::Log => each(chunk, f32::ln),
            UnaryStep::Tanh => each(chunk, f32::tanh),
        }
    });
}

/// Applies a function to each pair of elements.
pub fn binary(step: BinaryStep, [left, right]: [(Float, &[u8]); 2], out: (Float, &mut [u8])) {
    fn each(chunk: &mut [f32], other: &[f32], function: impl Fn(f32, f32) -> f32) {
        chunk.iter_mut().zip(other).for_each(|(x, &y)| *x = function(*x, y));
    }
    let mut room = [0.0; CHUNK];
    store(out, |start, chunk| {
        let other = &mut room[..chunk.len()];
        load(left, start, chunk);
        load(right, start, other);
        match step {
            BinaryStep::Add => each(chunk, other, |x, y| x + y),
            BinaryStep::Subtract => each(chunk, other, |x, y| x - y),
            BinaryStep::Multiply => each(chunk, other, |x, y| x * y),
            BinaryStep::Divide => each(chunk, other, |x, y| x / y),
            BinaryStep::Maximum => {
                each(chunk, other, |x, y| if x > y || x.is_nan() { x } else { y })
            }
            BinaryStep::Minimum => {
                each(chunk, other, |x, y| if x < y || x.is_nan() { x } else { y })
            }
        }
    });
}

/// Sums an array of these `sizes` over `axes`.
pub fn sum(from: (Float, &[u8]), sizes: &[usize], axes: &[usize], out: (Float, &mut [u8])) {
    if from.1.is_empty() {
        return;
    }
    let (mut strides, mut len) = (vec![0; sizes.len()], 1);
    for axis in (0..sizes.len()).rev().filter(|axis| !axes.contains(axis)) {
        strides[axis] = len as i64;
        len *= sizes[axis];
    }
    let (mut totals, mut room) = (vec![0.0; len], [0.0; CHUNK]);
    let (inner, outer) = merged(sizes, &strides);
    walk(&outer, 0, |row, total| {
        for left in (0..inner.size).step_by(CHUNK) {
            let chunk = &mut room[..CHUNK.min(inner.size - left)];
            load(from, row + left, chunk);
            match inner.stride {
                0 => totals[total] += chunk.iter().sum::<f32>(),
                _ => totals[total + left..].iter_mut().zip(chunk).for_each(|(sum, x)| *sum += *x),
            }
        }
    });
    store(out, |start, chunk| chunk.copy_from_slice(&totals[start..][..chunk.len()]));
}
