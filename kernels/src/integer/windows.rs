//! A convolution of bytes, as a product whose tokens are copies of its windows.

use std::mem::MaybeUninit;

use zmlc_kernel_abi::{ConvLayout, Filter, Slide};

use super::{IntegerBranch, IntegerInput, has_dot, multiply, tokens::Source};
use crate::{Cpu, Misfit, conv::check_slides, fits, simd::dispatch, volume};

/// A run of up to this many bytes is copied with its neighbours, for which a token has room.
pub(super) const SHORT: usize = 64;

impl Cpu {
    /// Cross-correlates dense images with a filter that has a row of taps and inputs for each output.
    pub fn convolve_integers(
        &self,
        layout: &ConvLayout,
        input: &IntegerInput<'_>,
        branch: IntegerBranch<'_>,
        out: &mut [MaybeUninit<u8>],
    ) -> Result<(), Misfit> {
        let &ConvLayout { images, slides, filter: Filter { sizes, groups, .. }, .. } = layout;
        let count = volume([images, slides[0].outputs, slides[1].outputs]);
        check_slides(images, &slides, 1, count)?;
        let is_plain = groups == 1 && slides.iter().all(|it| it.spread == 1) && layout.is_dense();
        fits(is_plain && slides.map(|it| it.taps) == sizes[2..], "layout")?;
        fits(sizes[0] == branch.outputs && sizes[1] > 0, "filter")?;
        fits(
            input.quantize.is_none() && input.values.len() == volume(layout.input_sizes()),
            "input",
        )?;
        let sizes = [1, count, volume([sizes[1], sizes[2], sizes[3]])];
        dispatch!(self.level, |s| {
            let source = Source { input, windows: Some(layout), whole: has_dot(s) };
            multiply(s, self, sizes, source, vec![(branch, out)])
        })
    }
}

/// The windows of one output after another.
pub(super) struct Windows<'a> {
    layout: &'a ConvLayout,
    input: &'a IntegerInput<'a>,
    /// The image, the row and the column of the next.
    place: [usize; 3],
}

impl<'a> Windows<'a> {
    pub fn new(layout: &'a ConvLayout, input: &'a IntegerInput<'a>, first: usize) -> Windows<'a> {
        let [height, width] = layout.slides.map(|it| it.outputs);
        Windows {
            layout,
            input,
            place: [first / width / height, first / width % height, first % width],
        }
    }

    /// `to` must have [`SHORT`] bytes more than a window, which get any values.
    #[inline(always)]
    pub fn copy_next(&mut self, to: &mut [u8]) {
        let ([down, across], channels) = (&self.layout.slides, self.layout.filter.sizes[1]);
        let ([image, row, column], IntegerInput { values, zero, .. }) = (self.place, *self.input);
        let origin = |slide: &Slide, output: usize| (output * slide.stride) as i64 - slide.pad;
        let (top, left) = (origin(down, row), origin(across, column));
        // The taps of a line are one run if they are neighbours, and none is padding.
        let is_run =
            across.dilation == 1 && left >= 0 && left as usize + across.taps <= across.inputs;
        let (runs, len) =
            if is_run { (1, across.taps * channels) } else { (across.taps, channels) };
        for tap in 0..down.taps {
            let y = (top + (tap * down.dilation) as i64) as usize;
            for run in 0..runs {
                let x = (left + (run * across.dilation) as i64) as usize;
                let to = &mut to[(tap * runs + run) * len..];
                if y >= down.inputs || x >= across.inputs {
                    to[..len].fill(zero);
                    continue;
                }
                let from = &values[((image * down.inputs + y) * across.inputs + x) * channels..];
                match (from.first_chunk::<SHORT>(), to.first_chunk_mut()) {
                    (Some(from), Some(to)) if len <= SHORT => *to = *from,
                    _ => to[..len].copy_from_slice(&from[..len]),
                }
            }
        }
        self.place = match (column + 1 < across.outputs, row + 1 < down.outputs) {
            (true, _) => [image, row, column + 1],
            (false, true) => [image, row + 1, 0],
            (false, false) => [image + 1, 0, 0],
        };
    }
}
