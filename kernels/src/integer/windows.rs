//! A convolution of bytes, as a product whose tokens are copies of its windows.

use zmlc_kernel_abi::{ConvLayout, Filter, Slide};

use super::{
    BAND, IntegerBranch, IntegerInput, Room, has_dot, multiply,
    pack::Panel,
    run,
    tile::ROWS,
    tokens::{Source, Tokens},
};
use crate::{
    Cpu, Misfit, OutBytes, fits,
    panel::part,
    scratch::{Scratch, Use},
    simd::{Integers, dispatch},
    slides::check_slides,
    volume,
};

/// A short run is copied with fewer than this many bytes after it, for which a token has room.
pub(super) const SHORT: usize = 64;

impl Cpu {
    /// Cross-correlates dense images with a filter that has a row of taps and inputs for each output. Each group has a matrix of its own.
    pub fn convolve_integers(
        &self,
        layout: &ConvLayout,
        input: &IntegerInput<'_>,
        branch: IntegerBranch<'_>,
        out: OutBytes<'_>,
    ) -> Result<(), Misfit> {
        let &ConvLayout { images, slides, filter: Filter { sizes, groups, .. }, .. } = layout;
        let count = volume([images, slides[0].outputs, slides[1].outputs]);
        check_slides(images, &slides, 1, count)?;
        let is_plain = groups > 0
            && sizes[0].is_multiple_of(groups)
            && slides.iter().all(|it| it.spread == 1)
            && layout.is_dense();
        fits(is_plain && slides.map(|it| it.taps) == sizes[2..], "layout")?;
        fits(sizes[0] == branch.outputs && sizes[1] > 0, "filter")?;
        fits(
            input.quantize.is_none() && input.values.len() == volume(layout.input_sizes()),
            "input",
        )?;
        let sizes = [1, count, volume([sizes[1], sizes[2], sizes[3]])];
        dispatch!(self.level, |s| {
            let source = Source { input, windows: Some(layout), group: 0, whole: has_dot(s) };
            match groups {
                1 => multiply(s, self, sizes, source, vec![(branch, out)]),
                _ => branch.check(sizes, groups, out).map(|room| {
                    multiply_groups(s, self, (sizes, groups), source, (&branch, &room))
                }),
            }
        })
    }
}

/// A task takes some pixels through all groups. All must have been checked.
fn multiply_groups<S: Integers>(
    s: S,
    cpu: &Cpu,
    ([_, count, depth], groups): ([usize; 3], usize),
    source: Source<'_>,
    (branch, room): (&IntegerBranch<'_>, &Room<'_>),
) {
    let (each, has_zeros, units) =
        (branch.outputs / groups, branch.has_zeros(), count.div_ceil(ROWS));
    let bands = count.div_ceil(BAND).next_multiple_of(cpu.pool.threads()).min(units);
    cpu.pool.for_each(bands, volume([count, depth, branch.outputs]), |band| {
        let (own, mut scratch) = (part(units, bands, band), Scratch::take(Use::Task));
        let rows = own.start * ROWS..count.min(own.end * ROWS);
        for group in 0..groups {
            let form = Tokens::form::<S>(Source { group, ..source }, [count, depth], has_zeros);
            let tokens = form.of_some(s, rows.clone(), &mut scratch);
            for index in 0..each.div_ceil(S::PANEL) {
                let panel = Panel::of::<S>(branch.packed, [each, depth], [group, index]);
                let columns = group * each + index * S::PANEL..(group + 1) * each;
                // SAFETY: no other task has these rows.
                unsafe { run(s, (&tokens, rows.clone()), (&panel, columns), (branch, room)) };
            }
        }
    });
}

/// The windows of one output after another.
pub(super) struct Windows<'a> {
    slides: [Slide; 2],
    /// Those of one group, and of a pixel.
    channels: [usize; 2],
    /// From the group's first on.
    values: &'a [u8],
    zero: u8,
    /// The image, the row and the column of the next.
    place: [usize; 3],
}

impl<'a> Windows<'a> {
    #[inline(always)]
    pub fn new(
        layout: &ConvLayout,
        input: &IntegerInput<'a>,
        [first, group]: [usize; 2],
    ) -> Windows<'a> {
        let (slides, channels) = (layout.slides, [layout.filter.sizes[1], layout.input_sizes()[3]]);
        let [height, width] = [slides[0].outputs, slides[1].outputs];
        let place = [first / width / height, first / width % height, first % width];
        Windows {
            slides,
            channels,
            values: &input.values[group * channels[0]..],
            zero: input.zero,
            place,
        }
    }

    /// `to` must have [`SHORT`] bytes more than a window, which get any values.
    #[inline(always)]
    pub fn copy_next(&mut self, to: &mut [u8]) {
        let Windows {
            slides: [down, across],
            channels: [channels, pixel],
            values,
            place: [image, row, column],
            ..
        } = *self;
        let origin =
            |slide: &Slide, output: usize| ((output * slide.stride) as i64 - slide.pad) as usize;
        let ([top, left], line) =
            ([origin(&down, row), origin(&across, column)], across.inputs * pixel);
        let is_inside = |slide: &Slide, first: usize| {
            first < slide.inputs && first + (slide.taps - 1) * slide.dilation < slide.inputs
        };
        let start = |y: usize, x: usize| (image * down.inputs + y) * line + x * pixel;
        if is_inside(&down, top) && is_inside(&across, left) {
            let (from, step) = (start(top, left), across.dilation * pixel);
            let (runs, len) = if step == channels {
                (1, across.taps * channels)
            } else {
                (across.taps, channels)
            };
            for tap in 0..down.taps {
                for run in 0..runs {
                    copy(
                        &values[from + tap * down.dilation * line + run * step..],
                        &mut to[(tap * runs + run) * len..],
                        len,
                    );
                }
            }
        } else {
            for tap in 0..down.taps {
                for run in 0..across.taps {
                    let (y, x) = (
                        top.wrapping_add(tap * down.dilation),
                        left.wrapping_add(run * across.dilation),
                    );
                    let to = &mut to[(tap * across.taps + run) * channels..];
                    match y < down.inputs && x < across.inputs {
                        true => copy(&values[start(y, x)..], to, channels),
                        false if channels <= SHORT => copy(&[self.zero; SHORT], to, channels),
                        false => to[..channels].fill(self.zero),
                    }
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

/// It may copy more than `len` bytes, as far as there are any.
#[inline(always)]
fn copy(from: &[u8], to: &mut [u8], len: usize) {
    macro_rules! at_once {
        ($($size:expr),*) => {$(
            if len <= $size && let (Some(from), Some(to)) = (from.first_chunk::<{ $size }>(), to.first_chunk_mut()) {
                return *to = *from;
            }
        )*};
    }
    at_once!(SHORT / 2, SHORT, 2 * SHORT, 3 * SHORT);
    to[..len].copy_from_slice(&from[..len]);
}
