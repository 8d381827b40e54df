//! Depthwise convolutions with the usual windows, unrolled along a row so that each input is loaded once for all its taps.
//!
//! The loop over the channels makes no choices. It reads pixels through a table, in which the padding leads to zeros.

use std::ops::Range;

use zmlc_kernel_abi::{PACKED_CHANNELS, Slide};

use super::channelwise::Channelwise;
use crate::{
    Floats,
    activation::clamp,
    scratch::{Scratch, Use},
    simd::{Simd, vectorized},
};

/// The outputs in a tile. With their weights, they fit 16 registers.
const PIXELS: usize = 7;
/// The most lines in a window, and columns in the windows of a tile.
const LINES: usize = 7;
const COLUMNS: usize = 17;

/// A job that it has a loop for.
pub(super) struct Sliding<'a> {
    job: &'a Channelwise<'a>,
    weights: &'a [f32],
    bias: Option<&'a [f32]>,
    /// A pixel of zeros, and one for the outputs past a row's end.
    scratch: Scratch,
}

impl<'a> Sliding<'a> {
    pub fn new<S: Simd>(job: &'a Channelwise<'a>, weights: &'a [f32]) -> Option<Sliding<'a>> {
        let [down, Slide { taps, stride, dilation, spread, .. }] = job.slides;
        let is_usual =
            matches!([taps, stride, dilation, spread], [3 | 5, 1 | 2, 1, 1] | [7, 1, 1, 1]);
        let bias = match job.finish.bias {
            Some(Floats::F32(bias)) => Some(bias),
            Some(_) => return None,
            None => None,
        };
        (is_usual && down.taps <= LINES && job.channels >= S::LANES).then(|| {
            let mut scratch = Scratch::take(Use::Task);
            scratch.floats([job.channels; 2])[0].fill(0.0);
            Sliding { job, weights, bias, scratch }
        })
    }

    /// Some outputs of one row. `lines` has the first pixel and tap of each line of its windows.
    pub fn run<S: Simd>(&mut self, s: S, row: (usize, &[[usize; 2]]), outputs: Range<usize>) {
        match [self.job.slides[1].taps, self.job.slides[1].stride] {
            [3, 1] => self.tiles::<S, 3, 1>(s, row, outputs),
            [3, _] => self.tiles::<S, 3, 2>(s, row, outputs),
            [5, 1] => self.tiles::<S, 5, 1>(s, row, outputs),
            [5, _] => self.tiles::<S, 5, 2>(s, row, outputs),
            _ => self.tiles::<S, 7, 1>(s, row, outputs),
        }
    }

    fn tiles<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &mut self,
        s: S,
        (row, lines): (usize, &[[usize; 2]]),
        outputs: Range<usize>,
    ) {
        let &Channelwise { slides: [_, across], channels, input, finish, out, .. } = self.job;
        let (pitch, ((added, limits), costly)) =
            (channels.next_multiple_of(PACKED_CHANNELS), finish.split());
        let [zeros, spare] = self.scratch.floats([channels; 2]).map(|it| it.as_mut_ptr());
        let (zeros, weights) = (zeros.cast_const(), self.weights);
        let bias = self.bias.map_or(zeros, |bias| bias[..channels].as_ptr());
        // For each line, its weights and its pixels.
        let mut table = [(zeros, [zeros; COLUMNS]); LINES];
        let table = &mut table[..lines.len()];
        for (entry, &[pixel, tap]) in table.iter_mut().zip(lines) {
            assert!((pixel + across.inputs) * channels <= input.len());
            entry.0 = weights[tap * pitch..][..TAPS * pitch].as_ptr();
        }
        assert!((row * across.outputs + outputs.end) * channels <= out.len());
        // SAFETY: each entry leads to a pixel of a line that was checked, or to scratch memory. No other task has these outputs.
        vectorized!(s, unsafe {
            let (channels, pitch, bias, added, limits) = (channels, pitch, bias, added, limits);
            for first in outputs.clone().step_by(PIXELS) {
                let (left, count) =
                    (((first * STRIDE) as i64 - across.pad) as usize, outputs.end - first);
                for ((_, pixels), &[line, _]) in table.iter_mut().zip(lines) {
                    for column in 0..(PIXELS - 1) * STRIDE + TAPS {
                        let x = left.wrapping_add(column);
                        let pixel = input
                            .as_ptr()
                            .wrapping_add(line.wrapping_add(x).wrapping_mul(channels));
                        pixels[column] = if x < across.inputs { pixel } else { zeros };
                    }
                }
                let (mut results, mut residuals) = ([spare; PIXELS], [zeros; PIXELS]);
                for output in 0..PIXELS.min(count) {
                    let at = (row * across.outputs + first + output) * channels;
                    results[output] = out.start().add(at);
                    residuals[output] = added.map_or(zeros, |it| it.as_ptr().add(at));
                }
                for vector in 0..channels.div_ceil(S::LANES) {
                    // The last vector moves back, and makes some values again.
                    let channel = (vector * S::LANES).min(channels - S::LANES);
                    let mut sums = [s.load(bias.add(channel)); PIXELS];
                    for (line, pixels) in &*table {
                        let mut weights = [s.zero(); TAPS];
                        for tap in 0..TAPS {
                            weights[tap] = s.load(line.add(tap * pitch + channel));
                        }
                        macro_rules! columns {
                            ($($column:literal)*) => {$(
                                if $column < (PIXELS - 1) * STRIDE + TAPS {
                                    let x = s.load(pixels[$column].add(channel));
                                    for output in 0..PIXELS {
                                        if let Some(&weight) = weights.get(usize::wrapping_sub($column, output * STRIDE)) {
                                            sums[output] = s.fma(x, weight, sums[output]);
                                        }
                                    }
                                }
                            )*};
                        }
                        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
                    }
                    if added.is_some() {
                        for output in 0..PIXELS {
                            sums[output] =
                                s.add(sums[output], s.load(residuals[output].add(channel)));
                        }
                    }
                    if let Some(limits) = limits {
                        for output in 0..PIXELS {
                            sums[output] = clamp(s, sums[output], limits);
                        }
                    }
                    for output in 0..PIXELS {
                        s.store(results[output].add(channel), sums[output]);
                    }
                }
                if let Some(costly) = costly {
                    let start = (row * across.outputs + first) * channels;
                    costly.apply_in_place(
                        s,
                        out,
                        std::iter::once(start),
                        PIXELS.min(count) * channels,
                    );
                }
            }
        });
    }
}
