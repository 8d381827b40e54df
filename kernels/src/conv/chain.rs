//! Convolutions that feed each other, run a strip of rows at a time.
//!
//! A thread takes some rows of the last result. What lies between the convolutions exists only as a
//! few rows of its own scratch memory, so it stays in that thread's cache.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use zmlc_kernel_abi::{ConvLayout, Slide};

use super::Stage;
use crate::{
    Cpu, Finish, Misfit, Out, fits,
    panel::part,
    pool::{Pool, rehearsal::is_rehearsal},
    scratch::{Scratch, Use},
    volume,
};

/// The floats that one strip should have between its convolutions: part of a second-level cache.
const STRIP: usize = 80 << 10;
/// The strips that each thread should have, so that others can take over from one that is slowed.
const STRIPS: usize = 8;
/// With fewer rows than this for each thread, all of them share each convolution instead.
const FEWEST: usize = 4;

impl Cpu {
    /// Gives each convolution the result of the one before it. Only the last may add an array, and none
    /// may spread its rows or use Winograd's methods.
    pub fn convolve_chain<'a>(
        &self,
        stages: &[Stage<'_>],
        input: &[f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let out = &out.into();
        check(stages, input.len(), out.len())?;
        let ConvLayout { images, slides: [down, _], .. } = stages[stages.len() - 1].layout;
        let threads = self.pool.threads();
        let rows = down.outputs * images / threads;
        let alone = Cpu { pool: Pool::new(1), ..*self };
        let (cpu, runs, tallest, room) = match threads > 1 && rows >= FEWEST {
            true => (&alone, threads, (rows / STRIPS).max(2), STRIP),
            false => (self, 1, down.outputs, STRIP * threads),
        };
        let mut chain = Chain { stages, input, out, cpu, height: 1 };
        let suits = |&height: &usize| chain.window_lens(height).sum::<usize>() <= room;
        chain.height = (2..=tallest.min(down.outputs)).take_while(suits).last().unwrap_or(1);
        let strips = images * down.outputs.div_ceil(chain.height);
        let left = Mutex::new(Vec::from_iter((0..runs).map(|run| part(strips, runs, run))));
        let work = stages.iter().map(|it| volume([images, it.pixels(), it.weights.len()]));
        self.pool.for_each(runs, work.fold(0, usize::saturating_add), |run| {
            chain.task(|| claim(&mut left.lock().unwrap_or_else(PoisonError::into_inner), run));
        });
        Ok(())
    }
}

/// The next strip of a run. One that has none left first takes the later half of the longest, since
/// a strip that follows the last reuses the rows that they share.
fn claim(left: &mut [Range<usize>], run: usize) -> Option<usize> {
    if left[run].is_empty() && !is_rehearsal() {
        let longest = left.iter_mut().max_by_key(|strips| strips.len())?;
        let taken = longest.start + longest.len() / 2..longest.end;
        longest.end = taken.start;
        left[run] = taken;
    }
    left[run].next()
}

/// The inputs that some outputs read, and how the window moves over only those.
pub(super) fn strip(slide: Slide, outputs: &Range<usize>) -> (Range<usize>, Slide) {
    let top = (outputs.start * slide.stride) as i64 - slide.pad;
    let reach = (outputs.len() - 1) * slide.stride + (slide.taps - 1) * slide.dilation;
    // Windows that lie wholly in the padding are given the nearest row.
    let [first, last] =
        [top, top + reach as i64].map(|y| y.clamp(0, slide.inputs as i64 - 1) as usize);
    let (inputs, outputs, pad) = (last + 1 - first, outputs.len(), first as i64 - top);
    (first..last + 1, Slide { inputs, outputs, pad, ..slide })
}

fn check(stages: &[Stage<'_>], mut input: usize, out: usize) -> Result<(), Misfit> {
    for (index, stage) in stages.iter().enumerate() {
        let made = volume(stage.layout.output_sizes());
        stage.check(input, made)?;
        let follows = index == 0 || stage.layout.follows(&stages[index - 1].layout);
        fits(follows && stage.layout.runs_in_strips(), "layout")?;
        let adds = stage.finish.before.or(stage.finish.after).is_some();
        fits(!adds || index + 1 == stages.len(), "residual")?;
        input = made;
    }
    fits(!stages.is_empty() && input == out, "output")
}

/// Operands that fit each other.
struct Chain<'a> {
    stages: &'a [Stage<'a>],
    input: &'a [f32],
    out: &'a Out<'a>,
    /// What runs each convolution of a strip.
    cpu: &'a Cpu,
    /// The most rows of the last result in a strip.
    height: usize,
}

/// Some rows of the result of a stage that is not the last.
struct Window<'a> {
    values: &'a mut [f32],
    rows: Range<usize>,
}

impl Chain<'_> {
    /// Computes strips, which are counted through all images, while there are any.
    fn task(&self, next: impl FnMut() -> Option<usize>) {
        let mut scratch = Scratch::take(Use::Job);
        let mut room = scratch.slice(self.window_lens(self.height).sum());
        let mut windows = Vec::from_iter(self.window_lens(self.height).map(|len| Window {
            values: room.split_off_mut(..len).unwrap_or_default(),
            rows: 0..0,
        }));
        windows.reverse();

        let last = self.stages.len() - 1;
        let (rows, row) = (self.stages[last].layout.slides[0].outputs, self.stages[last].row());
        let (strips, mut following) = (rows.div_ceil(self.height), 0);
        for index in std::iter::from_fn(next) {
            let (image, strip) = (index / strips, part(rows, strips, index % strips));
            if index != following || strip.start == 0 {
                windows.iter_mut().for_each(|window| window.rows = 0..0);
            }
            following = index + 1;
            let start = image * self.stages[last].pixels() * self.stages[last].channels();
            let span = start + strip.start * row..start + strip.end * row;
            let Finish { before, after, .. } = self.stages[last].finish;
            let [before, after] = [before, after].map(|added| added.map(|it| &it[span.clone()]));
            // SAFETY: no other task has these rows of this image.
            let out = unsafe { self.out.within(span.start, span.len()) };
            self.compute(image, &mut windows, strip, [before, after], &out);
        }
    }

    /// The most floats that each window holds for a strip of this height, last first.
    fn window_lens(&self, mut height: usize) -> impl Iterator<Item = usize> {
        self.stages.windows(2).rev().map(move |pair| {
            let Slide { inputs, taps, stride, dilation, .. } = pair[1].layout.slides[0];
            height = inputs.min((height - 1) * stride + (taps - 1) * dilation + 1);
            (height * pair[0].row()).next_multiple_of(16)
        })
    }

    /// Computes some rows of the stage that comes after `windows`, and first what those lack for it.
    fn compute(
        &self,
        image: usize,
        windows: &mut [Window<'_>],
        rows: Range<usize>,
        [before, after]: [Option<&[f32]>; 2],
        out: &Out<'_>,
    ) {
        let (index, mut stage) = (windows.len(), self.stages[windows.len()]);
        let ((read, down), strides) = (strip(stage.layout.slides[0], &rows), stage.layout.strides);
        let (first, last) = (read.start, read.end - 1);
        let input = match windows {
            [] => &self.input[image * strides[0] + first * strides[1]..],
            [earlier @ .., window] => {
                let (row, held) = (self.stages[index - 1].row(), window.rows.clone());
                let fresh = held.end.max(first)..last + 1;
                if first < held.end {
                    window.values.copy_within((first - held.start) * row..held.len() * row, 0);
                }
                window.rows = first..last + 1;
                if !fresh.is_empty() {
                    let room =
                        &mut window.values[(fresh.start - first) * row..][..fresh.len() * row];
                    self.compute(image, earlier, fresh, [None; 2], &Out::from(room));
                }
                &*window.values
            }
        };
        stage.layout.slides[0] = down;
        stage.layout.images = 1;
        stage.finish = Finish { before, after, ..stage.finish };
        stage.run(self.cpu, input, out);
    }
}

impl Stage<'_> {
    fn channels(&self) -> usize {
        self.layout.filter.sizes[0]
    }

    /// The floats in a row of its result.
    fn row(&self) -> usize {
        self.layout.slides[1].outputs * self.channels()
    }

    /// Those in one image of its result.
    fn pixels(&self) -> usize {
        self.layout.slides[0].outputs * self.layout.slides[1].outputs
    }
}
