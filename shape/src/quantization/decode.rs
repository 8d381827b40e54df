//! Expands one block. The order of the float operations is GGML's, so the bits match.

use super::{Planes, Steps, formats::Format};
use crate::f16;

pub(super) fn block(format: &Format, block: &[u8], out: &mut [f32]) {
    let scales = format.starts.map(|start| &block[start..]);
    for (run, out) in out.chunks_exact_mut(32).enumerate() {
        scaled(format.planes, scales, run, (format.codes)(block, run), out);
    }
}

/// The values of one run's codes, given the block's f16 scales and its small ones.
#[inline]
pub(super) fn scaled(
    Planes { bits, steps, .. }: Planes,
    [halves, small]: [&[u8]; 2],
    run: usize,
    codes: [u8; 32],
    out: &mut [f32],
) {
    let half = |at: usize| f16::from_le_bytes([halves[2 * at], halves[2 * at + 1]]).to_f32();
    let (scale, middle, code) =
        (half(0), f32::from(1u8 << (bits - 1)), |i: usize| f32::from(codes[i]));
    match steps {
        Steps::One if bits == 8 => fill(out, |i| f32::from(codes[i].cast_signed()) * scale),
        Steps::One => fill(out, |i| (code(i) - middle) * scale),
        Steps::Shifted => {
            let min = half(1);
            fill(out, |i| code(i) * scale + min);
        }
        Steps::WithMinima(sides) => {
            let [step, min] = [0, 1].map(|side| {
                let parts = sides[side][run / 4]
                    .iter()
                    .map(|it| small[4 * it.word + run % 4] >> it.shift & it.mask);
                half(side) * f32::from(parts.fold(0, |all, part| all | part))
            });
            fill(out, |i| step * code(i) - min);
        }
        Steps::Halved => {
            let steps = [0, 1].map(|side| scale * f32::from(small[2 * run + side].cast_signed()));
            fill(out, |i| steps[i / 16] * (code(i) - middle));
        }
    }
}

fn fill(out: &mut [f32], value: impl Fn(usize) -> f32) {
    out[..32].iter_mut().enumerate().for_each(|(i, out)| *out = value(i));
}
