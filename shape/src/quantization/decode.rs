//! Expands one block. The order of the float operations is GGML's, so the bits match.

use std::array::from_fn;

use super::Quantization;
use crate::f16;

pub(super) fn block(format: Quantization, block: &[u8], out: &mut [f32]) {
    let scales = match format {
        Quantization::Q6K => [&block[208..], &block[192..208]],
        _ => [block, &block[4..]],
    };
    for (run, out) in out.chunks_exact_mut(32).enumerate() {
        scaled(format, scales, run, codes(format, block, run), out);
    }
}

/// The codes of one run of 32 values.
#[inline]
pub(super) fn codes(format: Quantization, block: &[u8], run: usize) -> [u8; 32] {
    // Of 32 values, the first 16 are the low halves of the bytes and the rest the high halves.
    let nibble = |at: usize, i: usize| block[at + i % 16] >> (i / 16 * 4) & 15;
    let five = |at: usize, i: usize| nibble(at + 4, i) | (block[at + i / 8] >> (i % 8) & 1) << 4;
    // Some bits of each of 32 bytes.
    let field = |at: usize, shift: usize, mask: u8| -> [u8; 32] {
        let bytes = &block[at..at + 32];
        from_fn(|i| bytes[i] >> shift & mask)
    };
    let joined = |low: [u8; 32], high: [u8; 32]| from_fn(|i| low[i] | high[i] << 4);
    match format {
        Quantization::Q4_0 => from_fn(|i| nibble(2, i)),
        Quantization::Q4_1 => from_fn(|i| nibble(4, i)),
        Quantization::Q5_0 => from_fn(|i| five(2, i)),
        Quantization::Q5_1 => from_fn(|i| five(4, i)),
        Quantization::Q8_0 => field(2, 0, 255),
        Quantization::Q4K => field(16 + run / 2 * 32, run % 2 * 4, 15),
        Quantization::Q5K => joined(field(48 + run / 2 * 32, run % 2 * 4, 15), field(16, run, 1)),
        Quantization::Q6K => {
            let (side, run) = (run / 4, run % 4);
            joined(
                field(side * 64 + run % 2 * 32, run / 2 * 4, 15),
                field(128 + side * 32, run * 2, 3),
            )
        }
    }
}

/// The values of one run's codes, given the block's f16 scales and its small ones.
#[inline]
pub(super) fn scaled(
    format: Quantization,
    [halves, small]: [&[u8]; 2],
    run: usize,
    codes: [u8; 32],
    out: &mut [f32],
) {
    let half = |at: usize| f16::from_le_bytes([halves[2 * at], halves[2 * at + 1]]).to_f32();
    let (scale, code) = (half(0), |i: usize| f32::from(codes[i]));
    match format {
        Quantization::Q4_0 => fill(out, |i| (code(i) - 8.0) * scale),
        Quantization::Q5_0 => fill(out, |i| (code(i) - 16.0) * scale),
        Quantization::Q8_0 => fill(out, |i| f32::from(codes[i].cast_signed()) * scale),
        Quantization::Q4_1 | Quantization::Q5_1 => {
            let min = half(1);
            fill(out, |i| code(i) * scale + min);
        }
        Quantization::Q4K | Quantization::Q5K => {
            let (step, min) = step_and_min(small, run);
            let (step, min) = (scale * f32::from(step), half(1) * f32::from(min));
            fill(out, |i| step * code(i) - min);
        }
        Quantization::Q6K => {
            let steps = [0, 1].map(|side| scale * f32::from(small[2 * run + side].cast_signed()));
            fill(out, |i| steps[i / 16] * (code(i) - 32.0));
        }
    }
}

fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    out[..32].iter_mut().enumerate().for_each(|(i, out)| *out = value(i));
}

/// Sixteen 6-bit numbers share 12 bytes: the later groups borrow the earlier ones' spare top bits.
fn step_and_min(packed: &[u8], group: usize) -> (u8, u8) {
    match group {
        ..4 => (packed[group] & 63, packed[group + 4] & 63),
        _ => (
            packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
            packed[group + 4] >> 4 | packed[group] >> 6 << 4,
        ),
    }
}
