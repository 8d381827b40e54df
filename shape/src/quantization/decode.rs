//! Expands one block. The order of the float operations is GGML's, so the bits match.

use super::Quantization;
use crate::f16;

pub(super) fn block(format: Quantization, block: &[u8], out: &mut [f32]) {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    // Of 32 values, the first 16 are the low halves of the bytes and the rest the high halves.
    let nibble = |at: usize, i: usize| block[at + i % 16] >> (i / 16 * 4) & 15;
    let five = |at: usize, i: usize| nibble(at + 4, i) | (block[at + i / 8] >> (i % 8) & 1) << 4;
    let scale = half(if format == Quantization::Q6K { 208 } else { 0 });
    match format {
        Quantization::Q4_0 => fill(out, |i| (f32::from(nibble(2, i)) - 8.0) * scale),
        Quantization::Q5_0 => fill(out, |i| (f32::from(five(2, i)) - 16.0) * scale),
        Quantization::Q8_0 => fill(out, |i| f32::from(block[2 + i].cast_signed()) * scale),
        Quantization::Q4_1 => {
            let min = half(2);
            fill(out, |i| f32::from(nibble(4, i)) * scale + min);
        }
        Quantization::Q5_1 => {
            let min = half(2);
            fill(out, |i| f32::from(five(4, i)) * scale + min);
        }
        Quantization::Q4K | Quantization::Q5K => {
            let (high, low) = block[16..].split_at(block.len() - 16 - 128);
            for (group, out) in out.chunks_exact_mut(32).enumerate() {
                let (step, min) = step_and_min(&block[4..16], group);
                let (step, min) = (scale * f32::from(step), half(2) * f32::from(min));
                fill(out, |i| {
                    let low = low[group / 2 * 32 + i] >> (group % 2 * 4) & 15;
                    let high = high.get(i).map_or(0, |bits| bits >> group & 1);
                    step * f32::from(low | high << 4) - min
                });
            }
        }
        Quantization::Q6K => fill(out, |i| {
            let (side, group, lane) = (i / 128, i / 32 % 4, i % 32);
            let low = block[side * 64 + group % 2 * 32 + lane] >> (group / 2 * 4) & 15;
            let high = block[128 + side * 32 + lane] >> (group * 2) & 3;
            let step = scale * f32::from(block[192 + i / 16].cast_signed());
            step * (f32::from(low | high << 4) - 32.0)
        }),
    }
}

fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    out.iter_mut().enumerate().for_each(|(i, out)| *out = value(i));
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
