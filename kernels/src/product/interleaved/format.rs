//! What the loops know of a block format, and the unpacking of its codes and scales.

use zmlc_shape::{Codes, Field, Planes, Quantization, Steps};

use crate::{
    matrix::{GROUP, RUN},
    simd::Integers,
};

/// The most runs in a block.
pub(super) const RUNS: usize = 8;

/// Its codes are multiplied as unsigned numbers. Where it is a constant, all that depends on it folds away.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub planes: Planes,
    /// The runs in a block, and its bytes for a group of rows.
    pub runs: usize,
    pub size: usize,
    /// What each of those numbers is too large by.
    pub bias: u8,
    /// Those of the codes, if they are not the codes themselves.
    table: Option<[u8; 16]>,
}

/// For one run of a vector of rows.
#[derive(Clone, Copy)]
pub(super) struct Scaling<F> {
    /// Between numbers, in each half of the run. Unless it is [halved](Planes::is_halved), only the first counts.
    pub steps: [F; 2],
    /// What is added to each value of the run, and then to each of its first half.
    pub offsets: [F; 2],
}

impl Format {
    pub const fn of<S: Integers>(format: Quantization) -> Format {
        let planes = format.planes();
        let (bias, table) = match planes.codes {
            Codes::Centred if planes.is_halved() => (32, None),
            Codes::Centred => (1 << (planes.bits - 1), None),
            Codes::Table(levels) => {
                let (mut table, mut at) = ([0; 16], 0);
                let bias = if levels[0] < -16 || S::DOT && !S::SIGNED { 128u8 } else { 16 };
                while at < 16 {
                    table[at] = bias.wrapping_add_signed(levels[at]);
                    at += 1;
                }
                (bias, Some(table))
            }
            _ => (0, None),
        };
        let (runs, size) = (format.block_len() / RUN, GROUP * format.planar_size());
        Format { planes, runs, size, bias, table }
    }

    /// Whether its numbers take all of a byte.
    #[inline(always)]
    pub fn is_wide(&self) -> bool {
        self.planes.bits == 8 || self.bias == 128
    }

    /// The numbers of one run for the vector of rows at `lane`, four to a lane in each of eight vectors.
    ///
    /// # Safety
    /// A whole block must lie at the pointer, aligned for f16, and the vector within its group.
    #[inline(always)]
    pub unsafe fn numbers<S: Integers>(
        &self,
        s: S,
        block: *const u8,
        run: usize,
        lane: usize,
    ) -> [S::I; 8] {
        let bits = self.planes.bits;
        // SAFETY: the caller's promise.
        let mut codes = unsafe {
            let words =
                block.add(GROUP * (self.planes.header() + 4 * run * bits) + 4 * lane).cast();
            match bits {
                2 => codes(s, words, 2),
                // These count from 32, as those of six bits do.
                3 => {
                    let mut codes = codes(s, words, 3);
                    for four in 0..8 {
                        codes[four] = s.add_i32(codes[four], s.splat_i32(0x1c1c_1c1c));
                    }
                    codes
                }
                4 => codes(s, words, 4),
                5 => codes(s, words, 5),
                6 => codes(s, words, 6),
                _ => codes(s, words, 8),
            }
        };
        if let Some(table) = &self.table {
            for four in 0..8 {
                codes[four] = s.shuffle(table, codes[four]);
            }
        }
        codes
    }

    /// The scaling of each of a block's runs. The offsets take the bias off too, unless it is halved.
    ///
    /// # Safety
    /// As for [`numbers`](Self::numbers).
    #[inline(always)]
    pub unsafe fn scales<S: Integers>(
        &self,
        s: S,
        block: *const u8,
        lane: usize,
        out: &mut [Scaling<S::F>; RUNS],
    ) {
        let (zero, halves) = (s.zero(), block.wrapping_add(2 * lane));
        let (first, second) = (halves.cast(), halves.wrapping_add(2 * GROUP).cast());
        let words = block.wrapping_add(2 * GROUP * self.planes.halves + 4 * lane).cast::<i32>();
        let bias = s.splat(-f32::from(self.bias));
        // SAFETY: the caller's promise, and each kind reads only the scales that it has.
        unsafe {
            let (step, offset) = match self.planes.steps {
                Steps::One => (s.load_f16(first), s.mul(s.load_f16(first), bias)),
                Steps::Wide => {
                    (s.load_bf16(halves.cast()), s.mul(s.load_bf16(halves.cast()), bias))
                }
                Steps::Shifted => (s.load_f16(first), s.load_f16(second)),
                Steps::Word | Steps::Zeroed => {
                    let word = s.load_i32(words);
                    let step = s.as_floats(s.field(word, 0, !255));
                    (step, s.mul(s.sub(zero, step), s.to_floats(s.field(word, 0, 255))))
                }
                Steps::Signed => {
                    // A byte at the top of a lane has its sign, and is 2^24 times too large.
                    let scale = s.mul(s.load_f16(first), s.splat(1.0 / 16_777_216.0));
                    for word in 0..self.planes.scales / 4 {
                        let bytes = s.load_i32(words.add(word * GROUP));
                        for at in 0..4 {
                            let top = s.field(s.shift_left(bytes, 24 - 8 * at), 0, -1 << 24);
                            let (step, index) = (s.mul(s.to_floats(top), scale), 4 * word + at);
                            if self.planes.is_halved() {
                                out[index / 2 % RUNS].steps[index % 2] = step;
                            } else {
                                out[index % RUNS].steps[0] = step;
                                out[index % RUNS].offsets[0] = s.mul(step, bias);
                            }
                        }
                    }
                    return;
                }
                Steps::Nibbles => {
                    let (scale, less) = (s.load_f16(first), s.sub(zero, s.load_f16(second)));
                    for word in 0..4 {
                        let bytes = s.load_i32(words.add(word * GROUP));
                        for at in 0..2 {
                            let mut small = [zero; 4];
                            for nibble in 0..4 {
                                small[nibble] =
                                    s.to_floats(s.field(bytes, 16 * at + 4 * nibble, 15));
                            }
                            out[2 * word + at] = Scaling {
                                steps: [s.mul(small[0], scale), s.mul(small[2], scale)],
                                offsets: [
                                    s.mul(small[3], less),
                                    s.mul(s.sub(small[1], small[3]), less),
                                ],
                            };
                        }
                    }
                    return;
                }
                Steps::WithMinima([steps, minima]) => {
                    let (scale, less) = (s.load_f16(first), s.sub(zero, s.load_f16(second)));
                    for four in 0..2 {
                        let [steps, minima] =
                            [gathered(s, words, steps[four]), gathered(s, words, minima[four])];
                        for at in 0..4 {
                            let out = &mut out[4 * four + at];
                            out.steps[0] = s.mul(s.to_floats(s.field(steps, 8 * at, 255)), scale);
                            out.offsets[0] = s.mul(s.to_floats(s.field(minima, 8 * at, 255)), less);
                        }
                    }
                    return;
                }
            };
            for out in &mut out[..self.runs.min(RUNS)] {
                (out.steps[0], out.offsets[0]) = (step, offset);
            }
        }
    }
}

/// The bytes that some fields make together.
///
/// # Safety
/// Their words for a vector of rows must lie at the pointer, [`GROUP`] apart.
#[inline(always)]
unsafe fn gathered<S: Integers>(s: S, words: *const i32, fields: &[Field]) -> S::I {
    let mut bytes = s.splat_i32(0);
    for field in fields {
        // SAFETY: the caller's promise.
        let word = unsafe { s.load_i32(words.add(field.word * GROUP)) };
        bytes = s.xor_i32(bytes, s.field(word, field.shift, i32::from_le_bytes([field.mask; 4])));
    }
    bytes
}

/// A run's codes of so many `bits`, four to a lane in each of eight vectors.
///
/// # Safety
/// Its words for a vector of rows must lie at the pointer, [`GROUP`] apart.
#[inline(always)]
unsafe fn codes<S: Integers>(s: S, run: *const i32, bits: usize) -> [S::I; 8] {
    let ([low, high], mut codes) = (Planes::of_codes(bits), [s.splat_i32(0); 8]);
    for four in 0..8 {
        let Field { word, shift, mask } = low.field(four);
        // SAFETY: the caller's promise.
        codes[four] = s.field(
            unsafe { s.load_i32(run.add(GROUP * word)) },
            shift,
            i32::from_le_bytes([mask; 4]),
        );
        if high.bits > 0 {
            let Field { word, shift, mask } = high.field(four);
            // SAFETY: the caller's promise.
            let bits = s.shift_left(
                unsafe { s.load_i32(run.add(GROUP * word)) },
                high.up.saturating_sub(shift),
            );
            let bits = s.field(
                bits,
                shift.saturating_sub(high.up),
                i32::from_le_bytes([mask << high.up; 4]),
            );
            codes[four] = s.xor_i32(codes[four], bits);
        }
    }
    codes
}
