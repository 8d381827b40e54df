//! Depthwise convolutions with the usual windows, unrolled along a row so that each input is loaded once for all its taps.

use std::ops::Range;

use zmlc_kernel_abi::{PACKED_CHANNELS, Slide};

use super::channelwise::Channelwise;
use crate::{
    finish,
    simd::{Simd, vectorized},
};

/// The outputs in a tile. With their weights, they fit 16 registers.
const PIXELS: usize = 7;

/// Some outputs of one row. `lines` has the first pixel and tap of each line of its windows.
pub(super) struct Row<'a> {
    pub job: &'a Channelwise<'a>,
    pub weights: &'a [f32],
    pub row: usize,
    pub lines: &'a [[usize; 2]],
    pub outputs: Range<usize>,
}

impl Row<'_> {
    /// Does nothing, and gives false, if it has no loop for this window.
    pub fn run<S: Simd>(&self, s: S) -> bool {
        let Slide { taps, stride, dilation, spread, .. } = self.job.slides[1];
        match [taps, stride, dilation, spread] {
            [3, 1, 1, 1] => self.tiles::<S, 3, 1>(s),
            [3, 2, 1, 1] => self.tiles::<S, 3, 2>(s),
            [5, 1, 1, 1] => self.tiles::<S, 5, 1>(s),
            [5, 2, 1, 1] => self.tiles::<S, 5, 2>(s),
            [7, 1, 1, 1] => self.tiles::<S, 7, 1>(s),
            _ => return false,
        }
        true
    }

    fn tiles<S: Simd, const TAPS: usize, const STRIDE: usize>(&self, s: S) {
        let &Channelwise { slides: [_, across], channels, input, finish, out, .. } = self.job;
        let (pitch, (cheap, costly)) = (channels.next_multiple_of(PACKED_CHANNELS), finish.split());
        for &[pixel, tap] in self.lines {
            assert!((pixel + across.inputs) * channels <= input.len());
            assert!((tap + TAPS) * pitch <= self.weights.len());
        }
        assert!((self.row * across.outputs + self.outputs.end) * channels <= out.len());
        for first in self.outputs.clone().step_by(PIXELS) {
            let (left, count) =
                ((first * STRIDE) as i64 - across.pad, PIXELS.min(self.outputs.end - first));
            // A bit for each column of the tile's windows that is no padding.
            let below = |column: i64| (1u32 << (column - left).clamp(0, 31)) - 1;
            let (real, start) = (
                below(across.inputs as i64) & !below(0),
                (self.row * across.outputs + first) * channels,
            );
            // SAFETY: only real columns are read, of lines that were checked, and no other task has these outputs.
            vectorized!(s, unsafe {
                for channel in (0..channels).step_by(S::LANES) {
                    let lanes = channels - channel;
                    let bias =
                        if let Some(bias) = finish.bias { bias.read(s, channel) } else { s.zero() };
                    let mut sums = [bias; PIXELS];
                    for &[pixel, tap] in self.lines {
                        let mut weights = [s.zero(); TAPS];
                        for at in 0..TAPS {
                            weights[at] =
                                s.load(self.weights.as_ptr().add((tap + at) * pitch + channel));
                        }
                        let line = input.as_ptr().wrapping_offset(
                            (pixel as isize + left as isize) * channels as isize + channel as isize,
                        );
                        macro_rules! columns {
                            ($($column:literal)*) => {$(
                                if $column < (PIXELS - 1) * STRIDE + TAPS && real >> $column & 1 != 0 {
                                    let x = s.load_some(line.wrapping_add($column * channels), lanes);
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
                    for output in 0..PIXELS {
                        if output < count {
                            finish::store(
                                s,
                                cheap,
                                sums[output],
                                out,
                                [start + output * channels + channel, lanes],
                            );
                        }
                    }
                }
            });
            if let Some(costly) = costly {
                // SAFETY: this task has just written these pixels.
                unsafe { costly.apply_in_place(s, out, std::iter::once(start), count * channels) };
            }
        }
    }
}
