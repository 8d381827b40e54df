//! Windows that keep channels apart, or nearly: depthwise and narrowly grouped convolutions, and pooling. The lanes of a vector are channels.

use std::ops::Range;

use zmlc_kernel_abi::{Filter, PACKED_CHANNELS, Pooling, Slide};

use super::{
    grouped,
    phase::Phase,
    sliding::{Images, Sliding},
};
use crate::{
    Cpu, Out,
    finish::{self, Finish},
    panel::part,
    simd::{Integers, Simd, vectorized},
    volume,
};

/// The outputs of one task, in floats.
const TASK: usize = 16 << 10;
/// The pixels that share each load of a weight.
const PIXELS: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Combine<'a> {
    /// By a line of weights for each tap.
    Weigh(&'a [f32]),
    /// By a line for each tap and each input of a group.
    Mix(&'a Filter, &'a [f32]),
    Pool(Pooling),
}

/// Operands that fit each other.
pub(super) struct Channelwise<'a> {
    pub images: usize,
    pub slides: [Slide; 2],
    pub channels: usize,
    pub input: &'a [f32],
    pub combine: Combine<'a>,
    pub finish: Finish<'a>,
    pub out: &'a Out<'a>,
}

/// Where one tap is in the input and in the weights.
type Tap = [usize; 2];

/// Pixels in a row whose windows have the same taps.
pub(super) struct Pixels<'a> {
    /// Those of the first.
    pub taps: &'a [Tap],
    pub count: usize,
    /// The first's place in the output.
    pub first: usize,
    /// From one to the next, in the input and in the output.
    pub steps: [usize; 2],
}

/// The first pixel and tap of each line of the windows of a row, which is counted through all images.
pub(super) fn find_lines(
    [down, across]: &[Slide; 2],
    phases: &[Phase],
    row: usize,
    lines: &mut Vec<Tap>,
) {
    let (image, y) = (row / down.outputs, row % down.outputs);
    let within = phases[y % down.spread].taps_within(y / down.spread, down.inputs);
    lines.clear();
    lines.extend(
        within.map(|[tap, y]| [(image * down.inputs + y) * across.inputs, tap * across.taps]),
    );
}

impl Channelwise<'_> {
    pub fn run<S: Integers>(&self, s: S, cpu: &Cpu) {
        let ([down, across], phases) = (self.slides, self.slides.each_ref().map(Phase::all));
        let (rows, row) = (self.images * down.outputs, across.outputs * self.channels);
        let (bands, cuts) = (rows.div_ceil((TASK / row).max(1)), (row / (2 * TASK)).max(1));
        let bands = bands.next_multiple_of(cpu.pool.threads()).min(rows);
        let work = volume([self.out.len(), down.taps, across.taps, 4]);
        cpu.pool.for_each(bands * cuts, work, |task| {
            let (mut lines, mut taps) = (Vec::new(), Vec::new());
            let mut sliding = match self.combine {
                Combine::Weigh(weights) => Sliding::new::<S>(
                    (self.slides, self.channels),
                    Images::Floats(self.input),
                    (weights, self.finish),
                ),
                Combine::Mix(..) | Combine::Pool(_) => None,
            };
            for row in part(rows, bands, task / cuts) {
                find_lines(&self.slides, &phases[0], row, &mut lines);
                if let Some(sliding) = &mut sliding {
                    let outputs = part(across.outputs, cuts, task % cuts);
                    let start = (row * across.outputs + outputs.start) * self.channels;
                    // SAFETY: no other task has these outputs, and the operands fit.
                    unsafe { sliding.run(s, &lines, outputs, (self.out, start)) };
                    continue;
                }
                for phase in &phases[1] {
                    self.row(
                        s,
                        (row, &lines),
                        phase,
                        part(phase.count, cuts, task % cuts),
                        &mut taps,
                    );
                }
            }
        });
    }

    /// Some outputs of one phase of a row. `lines` has the first pixel and tap of each line of its windows.
    fn row<S: Integers>(
        &self,
        s: S,
        (row, lines): (usize, &[Tap]),
        phase: &Phase,
        mut outputs: Range<usize>,
        taps: &mut Vec<Tap>,
    ) {
        let (across, channels) = (&self.slides[1], self.channels);
        // The channels of the input, and the lines for each tap.
        let (read, each) = match self.combine {
            Combine::Mix(filter, _) => (filter.groups * filter.sizes[1], filter.sizes[1]),
            _ => (channels, 1),
        };
        let stride = each * channels.next_multiple_of(PACKED_CHANNELS);
        while !outputs.is_empty() {
            let (within, reach) = (
                phase.taps_within(outputs.start, across.inputs),
                phase.reach(&(outputs.start..outputs.start + 1)),
            );
            taps.clear();
            for &[pixel, first] in lines {
                taps.extend(
                    within.clone().map(|[tap, x]| [(pixel + x) * read, (first + tap) * stride]),
                );
            }
            // A window that is whole is followed by more, until one meets the padding.
            let count = match usize::try_from(across.inputs as isize - reach.end) {
                Ok(room) if reach.start >= 0 => outputs.len().min(room / phase.advance + 1),
                _ => 1,
            };
            let first = (row * across.outputs + phase.output(outputs.start)) * channels;
            let steps = [phase.advance * read, phase.outputs[1] * channels];
            let pixels = Pixels { taps, count, first, steps };
            let last = |at: usize, step: usize| at + (count - 1) * step;
            assert!(
                taps.last().is_none_or(|tap| last(tap[0], steps[0]) + read <= self.input.len())
            );
            assert!(last(first, steps[1]) + channels <= self.out.len());
            macro_rules! combine {
                ($weights:expr, $start:expr, |$sum:ident, $x:ident, $weight:pat_param| $next:expr) => {
                    // SAFETY: the taps ascend and the last lies in the input, each has a line of weights,
                    // and no other task has these pixels.
                    vectorized!(s, unsafe {
                        self.pixels(s, &pixels, ($weights, $start), #[inline(always)] |$sum, $x, $weight| $next)
                    })
                };
            }
            match self.combine {
                Combine::Weigh(weights) => {
                    combine!(Some(weights), 0.0, |sum, x, weight| s.fma(x, weight, sum))
                }
                // SAFETY: as in the macro.
                Combine::Mix(filter, weights) => unsafe {
                    grouped::mix(s, self, &pixels, (filter, weights))
                },
                Combine::Pool(Pooling::Sum) => combine!(None, 0.0, |sum, x, _| s.add(sum, x)),
                Combine::Pool(Pooling::Max) => {
                    combine!(None, f32::NEG_INFINITY, |most, x, _| s.greatest(most, x))
                }
            }
            if let (_, Some(rest)) = self.finish.split() {
                let starts = (0..count).map(|pixel| first + pixel * steps[1]);
                // SAFETY: this task has just written these pixels.
                unsafe { rest.apply_in_place(s, self.out, starts, channels) };
            }
            outputs.start += count;
        }
    }

    /// # Safety
    /// Every tap of every pixel must lie in the input and the weights, and the pixels in the output,
    /// where nothing else may use them meanwhile.
    #[inline(always)]
    unsafe fn pixels<S: Simd>(
        &self,
        s: S,
        pixels: &Pixels<'_>,
        operands: (Option<&[f32]>, f32),
        next: impl Fn(S::F, S::F, S::F) -> S::F + Copy,
    ) {
        let mut pixel = 0;
        macro_rules! tiles {
            ($pixels:expr, $vectors:literal) => {
                while pixels.count - pixel >= $pixels {
                    let mut channel = 0;
                    // SAFETY: the caller's promise, for pixels and channels that there are.
                    unsafe {
                        while channel + $vectors * S::LANES <= self.channels {
                            let at = [pixel, channel, S::LANES];
                            self.tile::<S, { $pixels }, $vectors>(s, pixels, at, operands, next);
                            channel += $vectors * S::LANES;
                        }
                        while channel < self.channels {
                            let at = [pixel, channel, self.channels - channel];
                            self.tile::<S, { $pixels }, 1>(s, pixels, at, operands, next);
                            channel += S::LANES;
                        }
                    }
                    pixel += $pixels;
                }
            };
        }
        tiles!(PIXELS, 2);
        tiles!(1, 4);
    }

    /// `P` pixels by `V` vectors, of each of which `count` lanes are channels.
    ///
    /// # Safety
    /// As for [`pixels`](Self::pixels), and the tile must lie within them and the channels.
    #[inline(always)]
    unsafe fn tile<S: Simd, const P: usize, const V: usize>(
        &self,
        s: S,
        pixels: &Pixels<'_>,
        [pixel, channel, count]: [usize; 3],
        (weights, start): (Option<&[f32]>, f32),
        next: impl Fn(S::F, S::F, S::F) -> S::F,
    ) {
        let (&Pixels { taps, first, steps, .. }, mut sums) = (pixels, [[s.splat(start); V]; P]);
        if let Some(bias) = self.finish.bias {
            for v in 0..V {
                let bias = bias.read(s, channel + v * S::LANES);
                for p in 0..P {
                    sums[p][v] = bias;
                }
            }
        }
        // SAFETY: the caller's promise. A line of weights holds whole vectors.
        unsafe {
            let input = self.input.as_ptr().wrapping_add(pixel * steps[0] + channel);
            for &[from, line] in taps {
                for v in 0..V {
                    let weight = match weights {
                        Some(weights) => {
                            s.load(weights.as_ptr().add(line + channel + v * S::LANES))
                        }
                        None => s.zero(),
                    };
                    for p in 0..P {
                        let x = s.load_some(input.add(from + p * steps[0] + v * S::LANES), count);
                        sums[p][v] = next(sums[p][v], x, weight);
                    }
                }
            }
            let (cheap, _) = self.finish.split();
            for p in 0..P {
                for v in 0..V {
                    let at = first + (pixel + p) * steps[1] + channel + v * S::LANES;
                    finish::store(s, cheap, sums[p][v], self.out, [at, count]);
                }
            }
        }
    }
}
