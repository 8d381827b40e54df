//! Products with the less common formats. One loop reads a format's description as it goes, so that they all share its code.

use std::mem::MaybeUninit;

use zmlc_shape::{Codes, Planes, Quantization, Steps};

use super::{
    Operands,
    unpacked::{TOKENS, codes, halves, widened},
};
use crate::{
    matrix::{GROUP, RUN},
    simd::{AHEAD, Integers, Rounded, vectorized},
};

/// A format, whose codes are multiplied as unsigned numbers.
struct Described {
    planes: Planes,
    /// The runs in a block, and its bytes for a group of rows.
    runs: usize,
    size: usize,
    /// What each of those numbers is too large by.
    bias: f32,
    /// Those of the codes, if they are not the codes themselves.
    table: Option<[u8; 16]>,
    /// Whether they may be too large for sums of 16 bits.
    is_wide: bool,
}

#[inline(always)]
pub(super) fn multiply<S: Integers>(
    s: S,
    format: Quantization,
    Operands { weights, x, runs }: Operands<'_>,
    (out, stride): (&mut [MaybeUninit<f32>], usize),
) {
    let format = &Described::of(format);
    let size = runs / format.runs * format.size;
    assert!(runs.is_multiple_of(format.runs) && weights.len() == stride / GROUP * size);
    for (index, weights) in weights.chunks_exact(size).enumerate() {
        for (part, x) in x.chunks(TOKENS * runs).enumerate() {
            let (operands, out) =
                (Operands { weights, x, runs }, &mut out[part * TOKENS * stride + index * GROUP..]);
            // SAFETY: the sizes were just checked, and `Matrix` checked the alignment.
            unsafe {
                match format.planes.codes {
                    Codes::Fp8 => {
                        vectorized!(s.floats(), format.floats(s.floats(), operands, (out, stride)))
                    }
                    _ if x.len() == runs => {
                        vectorized!(s, format.integers::<S, 1>(s, operands, (out, stride)))
                    }
                    _ => vectorized!(s, format.integers::<S, TOKENS>(s, operands, (out, stride))),
                }
            }
        }
    }
}

impl Described {
    #[inline(never)]
    fn of(format: Quantization) -> Described {
        let (planes, runs, size) =
            (format.planes(), format.block_len() / RUN, GROUP * format.planar_size());
        let (bias, table) = match planes.codes {
            Codes::Centred => (1 << (planes.bits - 1), None),
            Codes::Table(table) => {
                let least = table.iter().fold(0, |least, &it| it.min(least));
                (least.unsigned_abs(), Some(table.map(|it| it.abs_diff(least))))
            }
            _ => (0, None),
        };
        Described {
            planes,
            runs,
            size,
            bias: bias.into(),
            table,
            is_wide: planes.bits == 8 || bias > 16,
        }
    }

    /// One group of rows times up to `T` tokens.
    ///
    /// # Safety
    /// `weights` must be whole blocks with `runs` runs in all, aligned for f16, and `x` at least one token.
    #[inline(always)]
    unsafe fn integers<S: Integers, const T: usize>(
        &self,
        s: S,
        Operands { weights, x, runs }: Operands<'_>,
        (out, stride): (&mut [MaybeUninit<f32>], usize),
    ) {
        let (tokens, bits) = (if T == 1 { 1 } else { T.min(x.len() / runs) }, self.planes.bits);
        for lane in (0..GROUP).step_by(S::LANES) {
            let (mut totals, mut first) = ([s.zero(); T], x.as_ptr());
            for block in weights.chunks_exact(self.size).map(<[u8]>::as_ptr) {
                for run in 0..self.runs {
                    // SAFETY: the caller's promise keeps every address within the block and the tokens.
                    unsafe {
                        let words = block
                            .add(GROUP * (self.planes.header() + 4 * run * bits) + 4 * lane)
                            .cast::<i32>();
                        let mut codes = match bits {
                            2 => fetched(s, words, 2),
                            3 => fetched(s, words, 3),
                            4 => fetched(s, words, 4),
                            5 => fetched(s, words, 5),
                            _ => fetched(s, words, 8),
                        };
                        if let Some(table) = &self.table {
                            for four in 0..8 {
                                codes[four] = s.shuffle(table, codes[four]);
                            }
                        }
                        let totals = &mut totals[..tokens];
                        if self.planes.is_halved() {
                            let [step, offset] = self.scaling(s, block, 2 * run, lane);
                            let [later_step, later] = self.scaling(s, block, 2 * run + 1, lane);
                            let extra = s.sub(offset, later);
                            for (token, total) in totals.iter_mut().enumerate() {
                                let x = &*first.add(token * runs);
                                let [low, high] = halves(s, &codes, x, [0; 2]);
                                let sums = s.fma(
                                    s.to_floats(widened(s, high)),
                                    later_step,
                                    s.mul(s.to_floats(widened(s, low)), step),
                                );
                                let offsets =
                                    s.fma(extra, s.splat(x.first), s.mul(later, s.splat(x.total)));
                                *total = s.add(*total, s.fma(sums, s.splat(x.scale), offsets));
                            }
                        } else {
                            let [step, offset] = self.scaling(s, block, run, lane);
                            if self.is_wide && (!S::DOT || S::SIGNED) {
                                let mut high = codes;
                                for four in 0..8 {
                                    high[four] = s.field(codes[four], 4, 0x0f0f_0f0f);
                                    codes[four] = s.field(codes[four], 0, 0x0f0f_0f0f);
                                }
                                add(
                                    s,
                                    totals,
                                    &high,
                                    [s.mul(step, s.splat(16.0)), s.zero()],
                                    (first, runs),
                                );
                            }
                            add(s, totals, &codes, [step, offset], (first, runs));
                        }
                        first = first.add(1);
                    }
                }
            }
            for token in 0..tokens {
                s.write(&mut out[token * stride + lane..][..S::LANES], totals[token]);
            }
        }
    }

    /// For the stretch of a block that has this index: the step between numbers, and what is added to `step * number`.
    ///
    /// # Safety
    /// A whole block must lie at the pointer, aligned for f16, and the vector within its group.
    #[inline(always)]
    unsafe fn scaling<S: Integers>(
        &self,
        s: S,
        block: *const u8,
        index: usize,
        lane: usize,
    ) -> [S::F; 2] {
        let (zero, halves) = (s.zero(), block.wrapping_add(2 * lane));
        let small = block.wrapping_add(2 * GROUP * self.planes.halves + 4 * lane).cast::<i32>();
        let (own, shift) = (small.wrapping_add(index / 4 * GROUP), index % 4 * 8);
        // SAFETY: the caller's promise, and each kind reads only the scales that it has.
        let step = unsafe {
            match self.planes.steps {
                Steps::One => s.load_f16(halves.cast()),
                Steps::Wide => s.load_bf16(halves.cast()),
                Steps::Signed => {
                    // A byte at the top of a lane has its sign, and is 2^24 times too large.
                    let top = s.field(s.shift_left(s.load_i32(own), 24 - shift), 0, -1 << 24);
                    s.mul(
                        s.mul(s.to_floats(top), s.splat(1.0 / 16_777_216.0)),
                        s.load_f16(halves.cast()),
                    )
                }
                Steps::Shifted => {
                    return [s.load_f16(halves.cast()), s.load_f16(halves.add(2 * GROUP).cast())];
                }
                Steps::Nibbles => {
                    let bytes = s.load_i32(own);
                    let step =
                        s.mul(s.to_floats(s.field(bytes, shift, 15)), s.load_f16(halves.cast()));
                    let minimum = s.mul(
                        s.to_floats(s.field(bytes, shift + 4, 15)),
                        s.load_f16(halves.add(2 * GROUP).cast()),
                    );
                    return [step, s.sub(zero, minimum)];
                }
                _ => {
                    let word = s.load_i32(small);
                    let step = s.as_floats(s.field(word, 0, !255));
                    return [step, s.mul(s.sub(zero, step), s.to_floats(s.field(word, 0, 255)))];
                }
            }
        };
        [step, s.mul(step, s.splat(-self.bias))]
    }

    /// One group of rows of 8-bit floats times up to [`TOKENS`] tokens.
    ///
    /// # Safety
    /// As for [`integers`](Self::integers).
    #[inline(always)]
    unsafe fn floats<S: Integers>(
        &self,
        s: S,
        Operands { weights, x, runs }: Operands<'_>,
        (out, stride): (&mut [MaybeUninit<f32>], usize),
    ) {
        let (tokens, mut inputs) = (TOKENS.min(x.len() / runs), [[0f32; RUN]; TOKENS]);
        let (mut totals, mut first) = ([[s.zero(); TOKENS]; 2], x.as_ptr());
        for block in weights.chunks_exact(self.size).map(<[u8]>::as_ptr) {
            for run in 0..self.runs {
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
                            for (total, inputs) in totals[vector][..tokens].iter_mut().zip(&inputs)
                            {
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
}

/// A run's [`codes`], with those of a later one on their way.
///
/// # Safety
/// As for that.
#[inline(always)]
unsafe fn fetched<S: Integers>(s: S, words: *const i32, bits: usize) -> [S::I; 8] {
    // One more line for the scales.
    (0..=bits).for_each(|line| s.prefetch(words.wrapping_byte_add(AHEAD + 64 * line)));
    // SAFETY: the caller's promise.
    unsafe { codes(s, words, bits) }
}

/// Adds one run's product with each token. Without a `dot` instruction, its numbers must have at most five bits.
///
/// # Safety
/// A run of each token must lie at the pointer, so many apart.
#[inline(always)]
unsafe fn add<S: Integers>(
    s: S,
    totals: &mut [S::F],
    numbers: &[S::I; 8],
    [step, offset]: [S::F; 2],
    (first, runs): (*const Rounded, usize),
) {
    for (token, total) in totals.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let x = unsafe { &*first.add(token * runs) };
        let [low, high] = halves(s, numbers, x, [0; 2]);
        let sums = s.to_floats(s.add_i32(widened(s, low), widened(s, high)));
        *total = s.add(
            *total,
            s.fma(sums, s.mul(step, s.splat(x.scale)), s.mul(offset, s.splat(x.total))),
        );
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
