//! Products with weights that are packed in panels.
//!
//! A panel is [`Simd::PANEL`] columns of a matrix, with a line of them for each term of the sum.
//! Panels follow each other in memory, in the order in which they are read.

mod matrices;
pub(crate) mod narrow;
pub(crate) mod tile;

use std::ops::Range;

use zmlc_kernel_abi::PACKED_CHANNELS;

use self::{
    narrow::Lines,
    tile::{Pass, Place, Run, Start},
};
use crate::{
    Floats, Out,
    finish::Finish,
    pool::Pool,
    prefetch,
    scratch::{Scratch, Use},
    simd::{Simd, amx::SIDE, vectorized},
};

/// The most rows in one task.
pub(crate) const BAND: usize = 256;
/// The tasks that each thread should have, so that one that starts late or is slowed delays little.
const TASKS: usize = 8;

/// The most lines of a panel that are multiplied in one pass. A narrow panel's stay in the first-level
/// cache. A wide one's stream from the second anyway, and longer passes store the sums less often.
pub(crate) const fn pass_lines<S: Simd>() -> usize {
    if S::ROOMY { 512 } else { 256 }
}

/// A packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    pub values: &'a [f32],
    pub lines: usize,
    pub columns: usize,
    pub stored: Lines,
}

impl Panels<'_> {
    /// Where a panel starts, its columns, and the distance between its lines.
    pub fn panel<S: Simd>(&self, index: usize) -> (usize, Range<usize>, usize) {
        let columns = index * S::PANEL..self.columns.min((index + 1) * S::PANEL);
        let stride = columns.len().next_multiple_of(PACKED_CHANNELS);
        (self.room(columns.start * self.lines), columns, stride)
    }

    /// The floats that hold so many values of its lines.
    fn room(&self, values: usize) -> usize {
        if self.stored == Lines::Narrow { values / 2 } else { values }
    }
}

/// The runs of a whole sum, grouped into passes.
pub(crate) struct Terms {
    runs: Vec<Run>,
    /// Where each pass ends among the runs. There is at least one.
    ends: Vec<usize>,
    /// Whether the weights are in the core's own cache already, where fetching them would only hinder.
    pub are_cached: bool,
}

impl Terms {
    /// Joins the runs that continue each other, and cuts them into passes of equal length.
    pub fn new<S: Simd>(given: impl Iterator<Item = Run> + Clone) -> Terms {
        let total: usize = given.clone().map(|run| run.len).sum();
        let limit = total.div_ceil(total.div_ceil(pass_lines::<S>()).max(1)).next_multiple_of(SIDE);
        let (mut runs, mut ends, mut room) = (Vec::<Run>::new(), Vec::new(), limit);
        for mut run in given {
            while run.len > 0 {
                if room == 0 {
                    ends.push(runs.len());
                    room = limit;
                }
                let len = run.len.min(room);
                let continued = |last: &&mut Run| {
                    room < limit
                        && (last.input + last.len, last.line + last.len) == (run.input, run.line)
                };
                match runs.last_mut().filter(continued) {
                    Some(last) => last.len += len,
                    None => runs.push(Run { len, ..run }),
                }
                run = Run { input: run.input + len, line: run.line + len, len: run.len - len };
                room -= len;
            }
        }
        ends.push(runs.len());
        Terms { runs, ends, are_cached: false }
    }

    /// A sum over `len` adjacent values.
    pub fn plain<S: Simd>(len: usize) -> Terms {
        Terms::new::<S>([Run { input: 0, line: 0, len }].into_iter())
    }
}

/// Rows of an input times a packed matrix.
pub(crate) struct Product<'a> {
    pub input: &'a [f32],
    pub terms: &'a Terms,
    pub weights: Panels<'a>,
    pub out: &'a Out<'a>,
    /// Where the matrix's first column is, in a row of the output and in the bias.
    pub column: usize,
    pub finish: Finish<'a>,
}

impl Product<'_> {
    /// Computes the rows at `places`, for some of the panels.
    ///
    /// # Safety
    /// Nothing else may use those panels' columns of those rows of the output meanwhile.
    pub unsafe fn run<S: Simd>(&self, s: S, places: &[Place], panels: Range<usize>) {
        let Product { input, terms, weights, out, .. } = *self;
        let ((residual, limits), rest) = self.finish.split();
        for index in panels {
            let (first, columns, stride) = weights.panel::<S>(index);
            let (panel, column) = (&weights.values[first..], self.column + columns.start);
            prefetch::note(&panel[..weights.room(weights.lines * stride)]);
            let mut bias = [0.0; 64];
            let mut start = self.finish.bias.map_or(Start::Zero, |all| {
                vectorized!(s, all.widen(s, column, &mut bias[..columns.len()]));
                Start::Bias(&bias)
            });
            let mut begin = 0;
            for &end in &terms.ends {
                let (runs, last) = (&terms.runs[begin..end], end == terms.runs.len());
                let lines = runs.last().map_or(0..0, |run| runs[0].line..run.line + run.len);
                // After the last panel, the first serves the next rows.
                let next = Some(&panel[weights.room(lines.end * stride)..])
                    .filter(|next| !next.is_empty());
                let next = if terms.are_cached { &[] } else { next.unwrap_or(weights.values) };
                let (mut scratch, moved);
                let (runs, panel) = match weights.stored {
                    Lines::Narrow => {
                        scratch = Scratch::take(Use::Panel);
                        let (wide, narrow) =
                            (scratch.slice(lines.len() * stride), bytemuck::cast_slice(panel));
                        vectorized!(s, Floats::BF16(narrow).widen(s, lines.start * stride, wide));
                        moved = Vec::from_iter(
                            runs.iter().map(|&run| Run { line: run.line - lines.start, ..run }),
                        );
                        (&moved[..], &*wide)
                    }
                    _ => (runs, panel),
                };
                let pass = Pass {
                    is_paired: weights.stored == Lines::Paired,
                    column,
                    start,
                    residual: residual.filter(|_| last),
                    limits: limits.filter(|_| last),
                    next: &next[..next.len().min(lines.len().min(pass_lines::<S>()) * stride)],
                    ..Pass::new((input, runs), (panel, stride), (out, columns.len()))
                };
                let finish = rest.filter(|_| last).map(|rest| {
                    let len = columns.len();
                    move |rows: &[Place]| {
                        // Rows that follow each other are one.
                        let are_one = rows.windows(2).all(|two| two[0][1] + len == two[1][1]);
                        let (rows, len) =
                            if are_one { (&rows[..1], rows.len() * len) } else { (rows, len) };
                        let starts = rows.iter().map(|&[_, to]| to + column);
                        // SAFETY: the caller's promise, and these rows were just written.
                        unsafe { rest.apply_in_place(s, out, starts, len) };
                    }
                });
                // SAFETY: the caller's promise. Only later passes resume.
                unsafe { pass.run(s, places, finish.as_ref().map(|finish| finish as _)) };
                (begin, start) = (end, Start::Resume);
            }
        }
    }
}

/// How many rows a task should take, if each has `inputs` floats that stay in the second-level cache
/// while `weights` floats pass by.
pub(crate) fn band(inputs: usize, weights: usize) -> usize {
    match weights <= 48 << 10 {
        // The weights stay there too, and short bands keep the output's stream in order. But a task must repay its start.
        true => ((128 << 10) / weights.max(1)).clamp(48, 240),
        // 400 KiB of inputs, but enough rows to repay fetching the weights.
        false => ((100 << 10) / inputs.max(1)).clamp(96, BAND),
    }
}

/// Into how many tasks to cut the `panels` of each of `bands`, so that the threads end together.
pub(crate) fn cuts(pool: &Pool, bands: usize, panels: usize) -> usize {
    let wanted = if pool.threads() > 1 { TASKS * pool.threads() } else { 1 };
    let least = wanted.div_ceil(bands).min(panels);
    (least..panels).find(|&cuts| panels.is_multiple_of(cuts)).unwrap_or(panels)
}

/// Whether each thread should take its own `rows` and read all `weights`, instead of the reverse. A row has `values` in its input and its result.
///
/// A thread then reads what it wrote itself in the last layer. That is far faster to get than another core's
/// values, which unlike weights cannot be fetched ahead.
pub(crate) fn keeps_rows(pool: &Pool, rows: usize, values: usize, weights: usize) -> bool {
    pool.threads() > 1 && rows >= 20 * pool.threads() && weights <= 3 * rows * values
}

/// The part with this index, of `parts` nearly equal ones.
pub(crate) fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// The places of some of the rows of two matrices with these strides, kept in `room`.
#[inline(always)]
pub(crate) fn rows_at(room: &mut [Place], rows: Range<usize>, [from, to]: [usize; 2]) -> &[Place] {
    let places = &mut room[..rows.len()];
    places.iter_mut().zip(rows).for_each(|(place, row)| *place = [row * from, row * to]);
    places
}
