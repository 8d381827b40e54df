//! Depthwise convolutions with the usual windows, unrolled along a row so that each input is loaded once for all its taps.
//!
//! The loop over the channels makes no choices. It reads pixels through a table, in which the padding leads to zeros.

use std::ops::Range;

use zmlc_kernel_abi::{PACKED_CHANNELS, Slide};

use crate::{
    Finish, Floats, Out, Scaling,
    activation::clamp,
    scratch::{Scratch, Use},
    simd::{Integers, vectorized},
};

/// The outputs in a tile. With their weights, they fit 16 registers.
pub(super) const PIXELS: usize = 7;
/// The most lines in a window, and columns in the windows of a tile.
const LINES: usize = 7;
const COLUMNS: usize = 17;

/// Dense images.
#[derive(Clone, Copy)]
pub(super) enum Images<'a> {
    Floats(&'a [f32]),
    Bytes(&'a [u8], Scaling),
}

/// A convolution that it has a loop for.
pub(super) struct Sliding<'a> {
    across: Slide,
    channels: usize,
    input: Images<'a>,
    weights: &'a [f32],
    bias: Option<&'a [f32]>,
    finish: Finish<'a>,
    /// A pixel of zeros, one of padding, and one for the outputs past a row's end.
    scratch: Scratch,
}

impl<'a> Sliding<'a> {
    pub fn new<S: Integers>(
        ([down, across], channels): ([Slide; 2], usize),
        input: Images<'a>,
        (weights, finish): (&'a [f32], Finish<'a>),
    ) -> Option<Sliding<'a>> {
        let is_usual = match [across.taps, across.stride, across.dilation, across.spread] {
            [3, 1 | 2, 1, 1] | [5, 1, 1, 1] => true,
            [5, 2, 1, 1] | [7, 1, 1, 1] => matches!(input, Images::Floats(_)),
            _ => false,
        };
        let bias = match finish.bias {
            Some(Floats::F32(bias)) => Some(bias),
            Some(_) => return None,
            None => None,
        };
        (is_usual && down.taps <= LINES && channels >= S::LANES).then(|| {
            let mut scratch = Scratch::take(Use::Task);
            let [zeros, padding, _] = scratch.floats([channels; 3]);
            zeros.fill(0.0);
            bytemuck::cast_slice_mut(padding).fill(if let Images::Bytes(_, it) = input {
                it.zero
            } else {
                0
            });
            Sliding { across, channels, input, weights, bias, finish, scratch }
        })
    }

    /// Computes some outputs of one row, of which the first goes to `start`. `lines` has the first pixel and tap of each line of their windows.
    ///
    /// # Safety
    /// Nothing else may use that part of `out` meanwhile, and an array to add must be as long as `out`.
    pub unsafe fn run<S: Integers>(
        &mut self,
        s: S,
        lines: &[[usize; 2]],
        outputs: Range<usize>,
        to: (&Out<'_>, usize),
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.input, self.across.taps, self.across.stride) {
                (Images::Floats(_), 3, 1) => self.tiles::<S, 3, 1, false>(s, lines, outputs, to),
                (Images::Floats(_), 3, _) => self.tiles::<S, 3, 2, false>(s, lines, outputs, to),
                (Images::Floats(_), 5, 1) => self.tiles::<S, 5, 1, false>(s, lines, outputs, to),
                (Images::Floats(_), 5, _) => self.tiles::<S, 5, 2, false>(s, lines, outputs, to),
                (Images::Floats(_), ..) => self.tiles::<S, 7, 1, false>(s, lines, outputs, to),
                (Images::Bytes(..), 3, 1) => self.tiles::<S, 3, 1, true>(s, lines, outputs, to),
                (Images::Bytes(..), 3, _) => self.tiles::<S, 3, 2, true>(s, lines, outputs, to),
                (Images::Bytes(..), ..) => self.tiles::<S, 5, 1, true>(s, lines, outputs, to),
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn tiles<S: Integers, const TAPS: usize, const STRIDE: usize, const BYTES: bool>(
        &mut self,
        s: S,
        lines: &[[usize; 2]],
        outputs: Range<usize>,
        (out, start): (&Out<'_>, usize),
    ) {
        let Sliding { across, channels, weights, finish, .. } = *self;
        let (input, scaling): (&[u8], _) = match self.input {
            Images::Floats(values) => (bytemuck::cast_slice(values), None),
            Images::Bytes(bytes, scaling) => (bytes, Some(scaling)),
        };
        let (size, pitch) = (if BYTES { 1 } else { 4 }, channels.next_multiple_of(PACKED_CHANNELS));
        let [zeros, padding, spare] = self.scratch.floats([channels; 3]).map(|it| it.as_mut_ptr());
        let (zeros, padding, ((added, limits), costly)) =
            (zeros.cast_const(), padding.cast_const().cast::<u8>(), finish.split());
        let bias = self.bias.map_or(zeros, |bias| bias[..channels].as_ptr());
        // For each line, its weights and its pixels.
        let mut table = [(zeros, [padding; COLUMNS]); LINES];
        let table = &mut table[..lines.len()];
        for (entry, &[pixel, tap]) in table.iter_mut().zip(lines) {
            assert!((pixel + across.inputs) * channels * size <= input.len());
            entry.0 = weights[tap * pitch..][..TAPS * pitch].as_ptr();
        }
        assert!(start + outputs.len() * channels <= out.len() && scaling.is_some() == BYTES);
        // SAFETY: the caller's promise, and each entry leads to a pixel of a line that was checked, or to scratch memory.
        vectorized!(s, unsafe {
            let (channels, pitch, bias, added, limits) = (channels, pitch, bias, added, limits);
            let (input, width, padding, scaling) =
                (input.as_ptr(), across.inputs, padding, scaling.filter(|_| BYTES));
            let (spare, results) = (spare, out.start());
            for first in outputs.clone().step_by(PIXELS) {
                let left = ((first * STRIDE) as i64 - across.pad) as usize;
                let (start, count) =
                    (start + (first - outputs.start) * channels, PIXELS.min(outputs.end - first));
                for ((_, pixels), &[line, _]) in table.iter_mut().zip(lines) {
                    let mut pixel =
                        input.wrapping_add(line.wrapping_add(left).wrapping_mul(channels * size));
                    for column in 0..(PIXELS - 1) * STRIDE + TAPS {
                        pixels[column] = std::hint::select_unpredictable(
                            left.wrapping_add(column) < width,
                            pixel,
                            padding,
                        );
                        pixel = pixel.wrapping_add(channels * size);
                    }
                }
                let or_spare = |array: *mut f32, output: usize| {
                    if output < count { array.add(start + output * channels) } else { spare }
                };
                for vector in 0..channels.div_ceil(S::LANES) {
                    // The last vector moves back, and makes some values again.
                    let channel = (vector * S::LANES).min(channels - S::LANES);
                    let bias = s.load(bias.add(channel));
                    let mut sums = [if BYTES { s.zero() } else { bias }; PIXELS];
                    for (line, pixels) in &*table {
                        let mut weights = [s.zero(); TAPS];
                        for tap in 0..TAPS {
                            weights[tap] = s.load(line.add(tap * pitch + channel));
                        }
                        macro_rules! columns {
                            ($($column:literal)*) => {$(
                                if $column < (PIXELS - 1) * STRIDE + TAPS {
                                    let x = match BYTES {
                                        true => scaling.unwrap_unchecked().steps(s, pixels[$column].add(channel), S::LANES),
                                        false => s.load(pixels[$column].cast::<f32>().add(channel)),
                                    };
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
                    if let Some(Scaling { scale, .. }) = scaling {
                        for output in 0..PIXELS {
                            sums[output] = s.fma(sums[output], s.splat(scale), bias);
                        }
                    }
                    if let Some(added) = added {
                        for output in 0..PIXELS {
                            sums[output] = s.add(
                                sums[output],
                                s.load(or_spare(added.as_ptr().cast_mut(), output).add(channel)),
                            );
                        }
                    }
                    if let Some(limits) = limits {
                        for output in 0..PIXELS {
                            sums[output] = clamp(s, sums[output], limits);
                        }
                    }
                    for output in 0..PIXELS {
                        s.store(or_spare(results, output).add(channel), sums[output]);
                    }
                }
                if let Some(costly) = costly {
                    costly.apply_in_place(s, out, std::iter::once(start), count * channels);
                }
            }
        });
    }
}
