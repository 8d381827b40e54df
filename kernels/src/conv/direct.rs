//! A convolution as a product whose rows are windows.
//!
//! Windows are read where they lie. If some reach into the padding, or the channels do not lie
//! innermost or must be rounded or computed, each task first copies the patch of the input that it needs, with zeros around it.

use std::ops::Range;

use zmlc_kernel_abi::{ConvLayout, Filter, Method, Slide};

use super::{Convolution, linked::Source, phase::Phase};
use crate::{
    Cpu, Floats, Out,
    gather::Strided,
    panel::{
        self, BAND, Panels, Product, Terms, cuts,
        narrow::{Lines, pair_up, write_pairs},
        part,
        tile::{Place, Run},
    },
    pool::Pool,
    scratch::{Scratch, Use},
    simd::{Simd, vectorized},
    volume,
};

/// Where the values come from, and whether the result is stored as pairs of bf16.
type Ends<'a> = (Source<'a>, bool);

pub(super) fn convolve<S: Simd>(s: S, cpu: &Cpu, convolution: &Convolution<'_>, ends: Ends<'_>) {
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
            Job::new(s, &cpu.pool, convolution, ends, [down, across]).run(s, cpu);
        }
    }
}

/// The outputs of one phase of each axis.
struct Job<'a> {
    convolution: &'a Convolution<'a>,
    ends: Ends<'a>,
    phases: [&'a Phase; 2],
    /// The images, and the outputs down and across.
    sizes: [usize; 3],
    /// Into how many parts each of those is cut.
    parts: [usize; 3],
    /// Into how many parts the panels are cut.
    cuts: usize,
    /// Whether tasks copy their patch.
    staged: bool,
    stored: Lines,
    /// Those of the input or of a patch, along the images, down and across.
    strides: [usize; 3],
    terms: Terms,
}

impl<'a> Job<'a> {
    fn new<S: Simd>(
        s: S,
        pool: &Pool,
        convolution: &'a Convolution<'a>,
        ends: Ends<'a>,
        phases: [&'a Phase; 2],
    ) -> Job<'a> {
        let &ConvLayout { images, slides, filter, strides } = convolution.layout;
        let Filter { sizes: [outputs, inputs, _, taps_across], groups, .. } = filter;
        let stored = Lines::new(s, filter.method == Method::BF16);
        let inputs = stored.count(inputs);
        let ([down, across], channels) = (phases, inputs * groups);
        let sizes = [images, down.count, across.count];
        let read = |phase: &Phase| phase.advance.min(phase.taps.len());
        let weights = outputs * inputs * down.taps.len() * across.taps.len();
        let inside = |axis: usize| {
            let reach = phases[axis].reach(&(0..phases[axis].count));
            reach.start >= 0 && reach.end <= slides[axis].inputs as isize
        };
        let (strides, is_ready) = match ends.0 {
            Source::Floats => {
                (strides, stored != Lines::Paired && (strides[3] == 1 || channels == 1))
            }
            Source::Pairs => (strides.map(|it| it / 2), true),
            Source::Made(_) => (strides, false),
        };
        let staged = !(is_ready && inside(0) && inside(1));

        let (rows, values) = (volume(sizes), channels * read(down) * read(across));
        let (mut room, threads) = (panel::band(values, weights), pool.threads());
        let keeps_rows = panel::keeps_rows(pool, rows, values + outputs, weights);
        if keeps_rows {
            // A patch would be copied again for each cut, so its bands are made short instead.
            let bands = if staged { (rows / threads / 48).clamp(1, 4) } else { 1 };
            room = room.min(rows.div_ceil(bands * threads));
        }
        let mut parts = [1; 3];
        for axis in (0..3).rev() {
            parts[axis] = sizes[axis].div_ceil(room);
            room = if parts[axis] > 1 { 1 } else { room / sizes[axis] };
        }
        if keeps_rows
            && let Some(axis) = (0..3).find(|&axis| parts[axis] < sizes[axis] && parts[axis] > 1)
        {
            let ends_together =
                |&it: &usize| (volume(parts) / parts[axis] * it).is_multiple_of(threads);
            let mut more = parts[axis]..=sizes[axis].min(2 * parts[axis]);
            parts[axis] = more.find(ends_together).unwrap_or(parts[axis]);
        }
        let panels = groups * (outputs / groups).div_ceil(S::PANEL);
        let cuts = match staged {
            true if keeps_rows && volume(parts).is_multiple_of(threads) => 1,
            true => cuts(pool, 4 * volume(parts), panels),
            false => cuts(pool, volume(parts), panels),
        };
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
            ends,
            phases,
            sizes,
            parts,
            cuts,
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
        let cuts = self.cuts;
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
                let mut place = [read * from, (to + across.output(columns.start)) * outputs];
                let steps = [read * across.advance * strides[2], across.outputs[1] * outputs];
                for slot in &mut places[count..count + columns.len()] {
                    (*slot, place) = (place, [place[0] + steps[0], place[1] + steps[1]]);
                }
                count += columns.len();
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
            unsafe {
                match self.ends {
                    (_, true) => {
                        own.for_each(|index| narrowed(s, &product, &places[..count], index))
                    }
                    (_, false) => product.run(s, &places[..count], own),
                }
            }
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
                let (input, is_paired) = (self.convolution.input, self.stored == Lines::Paired);
                let pixels = || first / strides[2]..first / strides[2] + real.len();
                match self.ends.0 {
                    Source::Floats if is_paired => {
                        pair_up(s, &input[first..][..2 * (end - start)], &mut line[start..end])
                    }
                    Source::Pairs => {
                        line[start..end].copy_from_slice(&input[first / 2..][..end - start])
                    }
                    Source::Made(make) if is_paired => {
                        let mut scratch = Scratch::take(Use::Piece);
                        let values = scratch.slice(2 * (end - start));
                        make(pixels(), values);
                        pair_up(s, values, &mut line[start..end]);
                    }
                    Source::Made(make) => make(pixels(), &mut line[start..end]),
                    Source::Floats => {
                        let values = Floats::F32(input);
                        let source =
                            Strided { values, start: first, strides: [strides[2], strides[3]] };
                        match source.strides == [channels, 1] {
                            true => source.gather(s, [1, end - start], &mut line[start..], 0),
                            false => source.gather(
                                s,
                                [real.len(), channels],
                                &mut line[start..],
                                channels,
                            ),
                        }
                    }
                }
            }
        }
    }
}

/// Computes one panel in scratch memory, and stores it as pairs.
///
/// # Safety
/// As for [`Product::run`], with places that count halves.
unsafe fn narrowed<S: Simd>(s: S, product: &Product<'_>, places: &[Place], index: usize) {
    let (start, columns, _) = product.weights.panel::<S>(index);
    let (mut scratch, first) = (Scratch::take(Use::Piece), product.column + columns.start);
    let (sums, mut own) = (scratch.slice(first + places.len() * S::PANEL), [[0; 2]; BAND]);
    for (row, (own, place)) in own.iter_mut().zip(places).enumerate() {
        *own = [place[0], row * S::PANEL];
    }
    let weights = Panels {
        values: &product.weights.values[start..],
        columns: columns.len(),
        ..product.weights
    };
    let out = &Out::from(&mut *sums);
    // SAFETY: the scratch memory is this task's own.
    unsafe {
        Product { weights, out, column: first, ..*product }.run(s, &own[..places.len()], 0..1)
    };
    vectorized!(s, {
        for (place, sums) in places.iter().zip(sums[first..].chunks_exact(S::PANEL)) {
            // SAFETY: the caller's promise.
            let pairs = unsafe { product.out.part((place[1] + first) / 2, columns.len() / 2) };
            write_pairs(s, &sums[..columns.len()], pairs);
        }
    });
}
