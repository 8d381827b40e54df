//! Products with 8-bit floats, which are widened in registers.

use std::mem::MaybeUninit;

use super::{Operands, format::Format, unpacked::TOKENS};
use crate::{
    matrix::{GROUP, RUN},
    simd::{AHEAD, Integers},
};

/// One group of rows of 8-bit floats times up to [`TOKENS`] tokens.
///
/// # Safety
/// `weights` must be whole blocks with `runs` runs in all, and `x` at least one token.
#[inline(always)]
pub(super) unsafe fn group<S: Integers>(
    s: S,
    format: Format,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): (&mut [MaybeUninit<f32>], usize),
) {
    let (tokens, mut inputs) = (TOKENS.min(x.len() / runs), [[0f32; RUN]; TOKENS]);
    let (mut totals, mut first) = ([[s.zero(); TOKENS]; 2], x.as_ptr());
    for block in weights.chunks_exact(format.size).map(<[u8]>::as_ptr) {
        for run in 0..format.runs {
            // SAFETY: the caller's promise keeps every address within the block and the tokens.
            unsafe {
                for (token, inputs) in inputs[..tokens].iter_mut().enumerate() {
                    let x = &*first.add(token * runs);
                    let bytes: [i8; RUN] = bytemuck::cast(x.values);
                    for at in 0..RUN {
                        inputs[at] = f32::from(bytes[at]) * x.scale;
                    }
                }
                for vector in 0..GROUP / S::LANES {
                    let words = block.cast::<i32>().add(vector * S::LANES);
                    let step = s.as_floats(s.load_i32(words));
                    for pair in 0..4 {
                        let mut values = [s.zero(); 8];
                        for at in 0..8 {
                            let word = words.add(GROUP * (1 + 8 * run + 2 * pair + at / 4));
                            if at % 4 == 0 {
                                s.prefetch(word.wrapping_byte_add(AHEAD));
                            }
                            values[at] = fp8(s, s.load_i32(word), at % 4);
                        }
                        for (total, inputs) in totals[vector][..tokens].iter_mut().zip(&inputs) {
                            let mut sum = s.mul(values[0], s.splat(inputs[8 * pair]));
                            for at in 1..8 {
                                sum = s.fma(values[at], s.splat(inputs[8 * pair + at]), sum);
                            }
                            *total = s.fma(sum, step, *total);
                        }
                    }
                }
                first = first.add(1);
            }
        }
    }
    for token in 0..tokens {
        for vector in 0..GROUP / S::LANES {
            s.write(
                &mut out[token * stride + vector * S::LANES..][..S::LANES],
                totals[vector][token],
            );
        }
    }
}

/// One byte of each lane as an 8-bit float. It passes through no denormal, which a caller's thread may flush.
#[inline(always)]
fn fp8<S: Integers>(s: S, word: S::I, byte: usize) -> S::F {
    let top = s.shift_left(word, 24 - 8 * byte);
    let normal = s.as_floats(s.add_i32(s.field(top, 4, 0x07f0_0000), s.splat_i32(120 << 23)));
    // The least exponent stands for the one above it, without the leading 1.
    let size = s.min(s.fma(normal, s.splat(2.0), s.splat(-1.0 / 64.0)), normal);
    s.or(size, s.as_floats(s.field(top, 0, i32::MIN)))
}
