//! Winograd's minimal filtering, for 3x3 convolutions with a stride of 1.
//!
//! A tile of `M` by `M` outputs takes `N` by `N` multiplications for each pair of channels, where `N` is
//! `M + 2`. A task transforms the inputs of some tiles, does one product for each of the `N * N`
//! positions, and transforms the sums back, all within the second-level cache.

use std::ops::Range;

use zmlc_kernel_abi::{Filter, Method};

use super::Convolution;
use crate::{
    Cpu, Out,
    finish::{self, Finish},
    panel::{BAND, Panels, Product, Terms, keeps_rows, narrow::Lines, part, rows_at, tile::Run},
    scratch::{Scratch, Use},
    simd::{Simd, prefetch_far, vectorized},
    volume,
};

// F(4, 3) interpolates at 0, ±A, ±B and infinity. These round several times less than ±1 and ±2.
const A: f32 = 0.625;
const B: f32 = 1.5;
/// The floats of transformed input that a task should have: a part of the second-level cache.
const TRANSFORMED: usize = 48 << 10;
/// The floats of weights that it has room for beside them.
const FETCHED: usize = 48 << 10;

/// The transforms along one axis.
trait Transform<const M: usize, const N: usize> {
    fn filter(taps: [f64; 3]) -> [f64; N];
    fn input<S: Simd>(s: S, pixels: [S::F; N]) -> [S::F; N];
    fn output<S: Simd>(s: S, sums: [S::F; N]) -> [S::F; M];
}

struct Two;

impl Transform<2, 4> for Two {
    fn filter([a, b, c]: [f64; 3]) -> [f64; 4] {
        [a, (a + b + c) / 2.0, (a - b + c) / 2.0, c]
    }

    #[inline(always)]
    fn input<S: Simd>(s: S, d: [S::F; 4]) -> [S::F; 4] {
        [s.sub(d[0], d[2]), s.add(d[1], d[2]), s.sub(d[2], d[1]), s.sub(d[3], d[1])]
    }

    #[inline(always)]
    fn output<S: Simd>(s: S, m: [S::F; 4]) -> [S::F; 2] {
        [s.add(m[0], s.add(m[1], m[2])), s.add(m[3], s.sub(m[1], m[2]))]
    }
}

struct Four;

impl Transform<4, 6> for Four {
    fn filter(g: [f64; 3]) -> [f64; 6] {
        let (a, b) = (f64::from(A), f64::from(B));
        let at = |p: f64, other: f64| {
            (g[0] + p * g[1] + p * p * g[2]) / (2.0 * p * p * (p * p - other * other))
        };
        [g[0] / (a * a * b * b), at(a, b), at(-a, b), at(b, a), at(-b, a), g[2]]
    }

    #[inline(always)]
    fn input<S: Simd>(s: S, d: [S::F; 6]) -> [S::F; 6] {
        let (product, sum) = (s.splat(A * A * B * B), s.splat(-(A * A + B * B)));
        let (even_a, odd_a) =
            (s.fma(d[2], s.splat(-B * B), d[4]), s.fma(d[1], s.splat(-B * B), d[3]));
        let (even_b, odd_b) =
            (s.fma(d[2], s.splat(-A * A), d[4]), s.fma(d[1], s.splat(-A * A), d[3]));
        [
            s.fma(d[0], product, s.fma(d[2], sum, d[4])),
            s.fma(odd_a, s.splat(A), even_a),
            s.fma(odd_a, s.splat(-A), even_a),
            s.fma(odd_b, s.splat(B), even_b),
            s.fma(odd_b, s.splat(-B), even_b),
            s.fma(d[1], product, s.fma(d[3], sum, d[5])),
        ]
    }

    #[inline(always)]
    fn output<S: Simd>(s: S, m: [S::F; 6]) -> [S::F; 4] {
        let (even_a, odd_a) = (s.add(m[1], m[2]), s.sub(m[1], m[2]));
        let (even_b, odd_b) = (s.add(m[3], m[4]), s.sub(m[3], m[4]));
        [
            s.add(m[0], s.add(even_a, even_b)),
            s.fma(odd_a, s.splat(A), s.mul(odd_b, s.splat(B))),
            s.fma(even_a, s.splat(A * A), s.mul(even_b, s.splat(B * B))),
            s.fma(odd_a, s.splat(A * A * A), s.fma(odd_b, s.splat(B * B * B), m[5])),
        ]
    }
}

/// From a plane of weights for each of the 9 taps, to one for each position.
pub(crate) fn transform_filter(method: Method, taps: &[f32], out: &mut [f32]) {
    fn each<const M: usize, const N: usize, T: Transform<M, N>>(taps: &[f32], out: &mut [f32]) {
        let plane = taps.len() / 9;
        for at in 0..plane {
            let tap = |y: usize, x: usize| f64::from(taps[(3 * y + x) * plane + at]);
            let columns = [0, 1, 2].map(|x| T::filter([0, 1, 2].map(|y| tap(y, x))));
            for y in 0..N {
                for (x, value) in T::filter(columns.map(|column| column[y])).into_iter().enumerate()
                {
                    out[(N * y + x) * plane + at] = value as f32;
                }
            }
        }
    }
    match method {
        Method::Winograd2 => each::<2, 4, Two>(taps, out),
        _ => each::<4, 6, Four>(taps, out),
    }
}

pub(super) fn convolve<S: Simd>(s: S, cpu: &Cpu, convolution: &Convolution<'_>) {
    match convolution.layout.filter.method {
        Method::Winograd2 => Tiles::<2, 4>(convolution).run::<S, Two>(s, cpu),
        _ => Tiles::<4, 6>(convolution).run::<S, Four>(s, cpu),
    }
}

struct Tiles<'a, const M: usize, const N: usize>(&'a Convolution<'a>);

impl<const M: usize, const N: usize> Tiles<'_, M, N> {
    fn run<S: Simd, T: Transform<M, N>>(&self, s: S, cpu: &Cpu) {
        let (layout, threads) = (self.0.layout, cpu.pool.threads());
        let (Filter { sizes: [outputs, inputs, ..], groups, .. }, [down, across]) =
            (layout.filter, self.grid());
        let (tiles, panels) =
            (layout.images * down * across, groups * (outputs / groups).div_ceil(S::PANEL));
        // Each band reads the whole filter, so one that the cache cannot keep wants fewer and longer ones.
        let least = if self.0.weights.len() > 160 << 10 && groups == 1 { 50 } else { 12 };
        let bands = tiles.div_ceil((TRANSFORMED / (N * N * inputs * groups)).clamp(least, BAND));
        let keeps_rows = keeps_rows(
            &cpu.pool,
            tiles,
            M * M * (inputs * groups + outputs),
            4 * self.0.weights.len(),
        );
        let (bands, cuts) = match bands < threads && !keeps_rows {
            true => (bands, threads.div_ceil(bands).min(panels)),
            false => (bands.next_multiple_of(threads).min(tiles), 1),
        };
        let terms = |position: usize| {
            Terms::new::<S>([Run { input: 0, line: position * inputs, len: inputs }].into_iter())
        };
        let terms: Vec<Terms> = (0..N * N).map(terms).collect();
        cpu.pool.for_each(bands * cuts, volume([tiles, self.0.weights.len()]), |task| {
            self.task::<S, T>(
                s,
                &terms,
                part(tiles, bands, task / cuts),
                part(panels, cuts, task % cuts),
            );
        });
    }

    /// The tiles down and across an image.
    fn grid(&self) -> [usize; 2] {
        self.0.layout.slides.map(|slide| slide.outputs.div_ceil(M))
    }

    /// A tile's image, and its first output down and across.
    fn origin(&self, tile: usize) -> [usize; 3] {
        let [down, across] = self.grid();
        [tile / across / down, tile / across % down * M, tile % across * M]
    }

    fn task<S: Simd, T: Transform<M, N>>(
        &self,
        s: S,
        terms: &[Terms],
        tiles: Range<usize>,
        panels: Range<usize>,
    ) {
        let Filter { sizes: [outputs, inputs, ..], groups, .. } = self.0.layout.filter;
        let (pitch, each) =
            ((inputs * groups).next_multiple_of(16), (outputs / groups).div_ceil(S::PANEL));
        let panel = |index: usize| {
            let (group, values) = (index / each, self.0.weights);
            let values = &values[group * (values.len() / groups)..];
            let all = Panels {
                values,
                lines: N * N * inputs,
                columns: outputs / groups,
                stored: Lines::Wide,
            };
            let ((start, columns, _), first) = (all.panel::<S>(index % each), group * all.columns);
            (
                Panels { values: &values[start..], columns: columns.len(), ..all },
                first + columns.start..first + columns.end,
            )
        };
        // Planes a power of two apart would share the sets of the cache.
        let planes = [pitch, S::PANEL].map(|width| (tiles.len() * width) | 16);
        let mut scratch = Scratch::take(Use::Task);
        let [zeros, transformed, sums] =
            scratch.floats([pitch, N * N * planes[0], N * N * planes[1]]);
        zeros.fill(0.0);
        // Memory would idle meanwhile, so the first weights are fetched.
        let first = panel(panels.start).0.values;
        let first = &first[..first.len().min(FETCHED)];
        let mut fetched = first.chunks(first.len().div_ceil(tiles.len()).min(4 * N * N * pitch));
        for (index, tile) in tiles.clone().enumerate() {
            fetched
                .next()
                .into_iter()
                .flat_map(|it| it.iter().step_by(16))
                .for_each(|it| prefetch_far(std::ptr::from_ref(it).addr()));
            self.spread::<S, T>(s, tile, zeros, (&mut transformed[index * pitch..], planes[0]));
        }
        let mut room = [[0; 2]; BAND];
        let places = rows_at(&mut room, 0..tiles.len(), [pitch, S::PANEL]);
        for index in panels {
            let (weights, columns) = panel(index);
            for (position, terms) in terms.iter().enumerate() {
                let input = &transformed[position * planes[0] + index / each * inputs..];
                let out = &Out::from(&mut sums[position * planes[1]..]);
                let product =
                    Product { input, terms, weights, out, column: 0, finish: Finish::default() };
                // SAFETY: the scratch memory is this task's own.
                unsafe { product.run(s, places, 0..1) };
            }
            for (index, tile) in tiles.clone().enumerate() {
                self.collect::<S, T>(s, tile, &columns, (&sums[index * S::PANEL..], planes[1]));
            }
        }
    }

    /// Transforms a tile's inputs, into a row of each plane.
    fn spread<S: Simd, T: Transform<M, N>>(
        &self,
        s: S,
        tile: usize,
        zeros: &[f32],
        (to, plane): (&mut [f32], usize),
    ) {
        let (layout, [image, top, left]) = (self.0.layout, self.origin(tile));
        let ([down, across], channels) = (&layout.slides, layout.input_sizes()[3]);
        assert!(
            (N * N - 1) * plane + zeros.len() <= to.len()
                && channels.next_multiple_of(16) == zeros.len()
        );
        let mut pixels = [[zeros.as_ptr(); N]; N];
        for row in 0..N {
            for column in 0..N {
                let (y, x) = ((top + row) as i64 - down.pad, (left + column) as i64 - across.pad);
                if (0..down.inputs as i64).contains(&y) && (0..across.inputs as i64).contains(&x) {
                    let pixel = (image * down.inputs + y as usize) * across.inputs + x as usize;
                    pixels[row][column] = self.0.input[pixel * channels..][..channels].as_ptr();
                }
            }
        }
        vectorized!(s, {
            for channel in (0..channels).step_by(S::LANES) {
                let mut half = [[s.zero(); N]; N];
                for column in 0..N {
                    let mut line = [s.zero(); N];
                    for row in 0..N {
                        // SAFETY: each pixel has this many channels.
                        line[row] = unsafe {
                            s.load_some(pixels[row][column].add(channel), channels - channel)
                        };
                    }
                    let line = T::input(s, line);
                    for row in 0..N {
                        half[row][column] = line[row];
                    }
                }
                for row in 0..N {
                    let line = T::input(s, half[row]);
                    for column in 0..N {
                        // SAFETY: each plane was checked to have room for whole vectors.
                        unsafe {
                            s.store(
                                to.as_mut_ptr().add((N * row + column) * plane + channel),
                                line[column],
                            )
                        };
                    }
                }
            }
        })
    }

    /// Transforms a tile's sums, from a row of each plane, and finishes them as these channels of the output.
    fn collect<S: Simd, T: Transform<M, N>>(
        &self,
        s: S,
        tile: usize,
        channels: &Range<usize>,
        (sums, plane): (&[f32], usize),
    ) {
        let (&Convolution { layout, finish, out, .. }, [image, top, left]) =
            (self.0, self.origin(tile));
        let ([height, width], outputs) =
            (layout.slides.map(|slide| slide.outputs), layout.filter.sizes[0]);
        let (rows, columns, (cheap, costly)) =
            (M.min(height - top), M.min(width - left), finish.split());
        let at = |y: usize, x: usize| {
            ((image * height + top + y) * width + left + x) * outputs + channels.start
        };
        assert!((N * N - 1) * plane + S::PANEL <= sums.len() && channels.len() <= S::PANEL);
        assert!(at(rows - 1, columns - 1) + channels.len() <= out.len());
        vectorized!(s, {
            for channel in (0..channels.len()).step_by(S::LANES) {
                let mut half = [[s.zero(); N]; M];
                for column in 0..N {
                    let mut line = [s.zero(); N];
                    for row in 0..N {
                        // SAFETY: each plane was checked to have a whole panel's row.
                        line[row] = unsafe {
                            s.load(sums.as_ptr().add((N * row + column) * plane + channel))
                        };
                    }
                    let line = T::output(s, line);
                    for y in 0..M {
                        half[y][column] = line[y];
                    }
                }
                let bias = match finish.bias {
                    Some(bias) => bias.read(s, channels.start + channel),
                    None => s.zero(),
                };
                for y in 0..rows {
                    let line = T::output(s, half[y]);
                    for x in (0..M).filter(|&x| x < columns) {
                        let place = [at(y, x) + channel, channels.len() - channel];
                        // SAFETY: the last pixel was checked, and no other task has these channels of this tile.
                        unsafe { finish::store(s, cheap, s.add(line[x], bias), out, place) };
                    }
                }
            }
        });
        if let Some(costly) = costly {
            let starts = (0..rows).flat_map(|y| (0..columns).map(move |x| at(y, x)));
            // SAFETY: they were just written.
            unsafe { costly.apply_in_place(s, out, starts, channels.len()) };
        }
    }
}
