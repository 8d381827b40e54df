//! A convolution as a product whose rows are windows.
//!
//! Windows are read where they lie. If some reach into the padding, or the channels do not lie
//! innermost or must be rounded, each task first copies the patch of the input that it needs, with zeros around it.

use std::ops::Range;

use zmlc_kernel_abi::{ConvLayout, Filter, Method, Slide};

use super::{Convolution, phase::Phase};
use crate::{
    Cpu, Floats,
    gather::Strided,
    panel::{
        self, BAND, Panels, Product, Terms, cuts,
        narrow::{Lines, pair_up},
        part,
        tile::Run,
    },
    scratch::{Scratch, Use},
    simd::Simd,
    volume,
};

pub(super) fn convolve<S: Simd>(s: S, cpu: &Cpu, convolution: &Convolution<'_>) {
    let mut layout = *convolution.layout;
    let [images, height, width, channels] = layout.input_sizes();
    if layout.slides.iter().all(|it| *it == Slide::pointwise(it.inputs)) && layout.is_dense() {
        // One row of pixels can be cut anywhere.
        let slides = [1, images * height * width].map(Slide::pointwise);
        layout = ConvLayout { images: 1, slides, strides: [0, 0, channels, 1], ..layout };
    }
    let convolution = &Convolution { layout: &layout, ..*convolution };
    let [down, across] = layout.slides.each_ref().map(Phase::without_padding);
    for down in &down {
        for across in &across {
            Job::new(s, convolution, [down, across]).run(s, cpu);
        }
    }
}

/// The outputs of one phase of each axis.
struct Job<'a> {
    convolution: &'a Convolution<'a>,
    phases: [&'a Phase; 2],
    /// The images, and the outputs down and across.
    sizes: [usize; 3],
    /// Into how many parts each of those is cut.
    parts: [usize; 3],
    /// Whether tasks copy their patch.
    staged: bool,
    stored: Lines,
    /// Those of the input or of a patch, along the images, down and across.
    strides: [usize; 3],
    terms: Terms,
}

impl<'a> Job<'a> {
    fn new<S: Simd>(s: S, convolution: &'a Convolution<'a>, phases: [&'a Phase; 2]) -> Job<'a> {
        let &ConvLayout { images, slides, filter, strides } = convolution.layout;
        let Filter { sizes: [outputs, inputs, _, taps_across], groups, .. } = filter;
        let stored = Lines::new(s, filter.method == Method::BF16);
        let inputs = stored.count(inputs);
        let ([down, across], channels) = (phases, inputs * groups);
        let sizes = [images, down.count, across.count];
        let read = |phase: &Phase| phase.advance.min(phase.taps.len());
        let weights = outputs * inputs * down.taps.len() * across.taps.len();
        let mut room = panel::band(channels * read(down) * read(across), weights);
        let mut parts = [1; 3];
        for axis in (0..3).rev() {
            parts[axis] = sizes[axis].div_ceil(room);
            room = if parts[axis] > 1 { 1 } else { room / sizes[axis] };
        }

        let inside = |axis: usize| {
            let reach = phases[axis].reach(&(0..phases[axis].count));
            reach.start >= 0 && reach.end <= slides[axis].inputs as isize
        };
        let staged = stored == Lines::Paired
            || !(inside(0) && inside(1) && (strides[3] == 1 || channels == 1));
        let strides = if staged {
            let span = |axis: usize| {
                phases[axis].reach(&(0..sizes[axis + 1].div_ceil(parts[axis + 1]))).len()
            };
            [span(0) * span(1) * channels, span(1) * channels, channels]
        } else {
            [strides[0], strides[1], strides[2]]
        };
        let runs = down.taps.iter().flat_map(|&(row, y)| {
            across.taps.iter().map(move |&(column, x)| Run {
                input: (y - down.taps[0].1) as usize * strides[1]
                    + (x - across.taps[0].1) as usize * strides[2],
                line: (row * taps_across + column) * inputs,
                len: inputs,
            })
        });
        Job {
            convolution,
            phases,
            sizes,
            parts,
            staged,
            stored,
            strides,
            terms: Terms::new::<S>(runs),
        }
    }

    fn run<S: Simd>(&self, s: S, cpu: &Cpu) {
        let Filter { sizes: [outputs, inputs, ..], groups, .. } = self.convolution.layout.filter;
        let (regions, panels) =
            (volume(self.parts), groups * (outputs / groups).div_ceil(S::PANEL));
        // A patch is copied again for each cut.
        let cuts = cuts(&cpu.pool, if self.staged { 4 * regions } else { regions }, panels);
        let taps = self.phases[0].taps.len() * self.phases[1].taps.len();
        let work = volume([volume(self.sizes), outputs, inputs, taps.max(1)]);
        cpu.pool.for_each(regions * cuts, work, |task| {
            let (region, [_, down, across]) = (task / cuts, self.parts);
            let indices = [region / across / down, region / across % down, region % across];
            let region =
                [0, 1, 2].map(|axis| part(self.sizes[axis], self.parts[axis], indices[axis]));
            self.task(s, region, part(panels, cuts, task % cuts));
        });
    }

    /// `panels` counts through those of all groups.
    fn task<S: Simd>(&self, s: S, region: [Range<usize>; 3], mut panels: Range<usize>) {
        let &Convolution { layout, weights, finish, out, mut input } = self.convolution;
        let Filter { sizes: [outputs, inputs, taps_down, taps_across], groups, .. } = layout.filter;
        let ([down, across], [images, rows, columns], strides) =
            (self.phases, &region, self.strides);
        let (mut scratch, reach) =
            (Scratch::take(Use::Task), [down.reach(rows), across.reach(columns)]);
        // With no taps nothing is read, and the outputs are only finished.
        let blind = down.taps.is_empty() || across.taps.is_empty();
        if self.staged && !blind {
            let patch = scratch.slice(images.len() * strides[0]);
            self.stage(s, images, reach, patch);
            input = patch;
        } else if !blind {
            let [y, x] = reach.map(|reach| reach.start as usize);
            input = &input[images.start * strides[0] + y * strides[1] + x * strides[2]..];
        }

        let (mut places, mut count) = ([[0; 2]; BAND], 0);
        let ([height, width], read) =
            (layout.slides.map(|slide| slide.outputs), usize::from(!blind));
        for (n, image) in images.clone().enumerate() {
            for (y, row) in rows.clone().enumerate() {
                let from = n * strides[0] + y * down.advance * strides[1];
                let to = (image * height + down.output(row)) * width;
                for (x, column) in columns.clone().enumerate() {
                    let from = from + x * across.advance * strides[2];
                    places[count] = [read * from, (to + across.output(column)) * outputs];
                    count += 1;
                }
            }
        }

        let (columns, size) = (outputs / groups, weights.len() / groups);
        let (inputs, stored) = (self.stored.count(inputs), self.stored);
        let (each, lines) = (columns.div_ceil(S::PANEL), taps_down * taps_across * inputs);
        while !panels.is_empty() {
            let (group, first) = (panels.start / each, panels.start % each);
            let own = first..each.min(first + panels.len());
            panels.start += own.len();
            let weights = Panels { values: &weights[group * size..], lines, columns, stored };
            let (input, column) = (&input[read * group * inputs..], group * columns);
            let product = Product { input, terms: &self.terms, weights, out, column, finish };
            // SAFETY: no other task has both these pixels and these panels.
            unsafe { product.run(s, &places[..count], own) };
        }
    }

    fn stage<S: Simd>(
        &self,
        s: S,
        images: &Range<usize>,
        [rows, columns]: [Range<isize>; 2],
        patch: &mut [f32],
    ) {
        let (ConvLayout { slides, strides, .. }, channels) =
            (self.convolution.layout, self.strides[2]);
        let within =
            |x: isize| x.clamp(0, slides[1].inputs as isize).clamp(columns.start, columns.end);
        let real = within(columns.start)..within(columns.end);
        let [start, end] = [real.start, real.end].map(|x| (x - columns.start) as usize * channels);
        for (image, patch) in images.clone().zip(patch.chunks_mut(self.strides[0])) {
            for (y, line) in rows.clone().zip(patch.chunks_mut(self.strides[1])) {
                if real.is_empty() || !(0..slides[0].inputs as isize).contains(&y) {
                    line.fill(0.0);
                    continue;
                }
                line[..start].fill(0.0);
                line[end..].fill(0.0);
                let first =
                    image * strides[0] + y as usize * strides[1] + real.start as usize * strides[2];
                if self.stored == Lines::Paired {
                    let values = &self.convolution.input[first..][..2 * (end - start)];
                    pair_up(s, values, &mut line[start..end]);
                    continue;
                }
                let values = Floats::F32(self.convolution.input);
                let source = Strided { values, start: first, strides: [strides[2], strides[3]] };
                match source.strides == [channels, 1] {
                    true => source.gather(s, [1, end - start], &mut line[start..], 0),
                    false => source.gather(s, [real.len(), channels], &mut line[start..], channels),
                }
            }
        }
    }
}
