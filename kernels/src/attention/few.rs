//! One query at a time, as in decoding. The lanes of a vector are features.
//!
//! The heads that share their keys read them together. A long row of keys is cut into parts, whose
//! results are merged afterwards, so that threads have work even if there are few heads.

use std::ops::Range;

use super::{Head, Job};
use crate::{
    AttentionLayout,
    floats::{Element, typed},
    pool::Pool,
    scratch::{Scratch, Use},
    simd::{Simd, WIDEST, vectorized},
    volume,
};

/// The most keys in a part.
const PART: usize = 512;
/// The most heads in a task, so that threads have work even if all heads share their keys.
const GROUP: usize = 12;
/// How many rows ahead keys and values are prefetched.
const LEAD: usize = 32;
/// A head's result for one part is its greatest score, the sum of its weights, and then its mix.
const SUMS: usize = 2;

/// Some of the keys of one query.
struct Part {
    item: usize,
    query: usize,
    keys: Range<usize>,
}

/// Attends with each of these queries of these items.
pub(super) fn attend<S: Simd>(s: S, pool: &Pool, job: Job<'_>, queries: &[(usize, usize)]) {
    let AttentionLayout { queries: [_, heads, _], keys: [shared, _], widths, .. } =
        job.attention.layout;
    let (size, mut scratch) = (SUMS + widths[1], Scratch::take(Use::Job));
    // This bounds the scratch memory.
    for queries in queries.chunks(64) {
        let (mut parts, mut seen) = (Vec::new(), 0);
        for &(item, query) in queries {
            let keys = job.visible(item, query..query + 1);
            let starts = (keys.start..keys.end.max(keys.start + 1)).step_by(PART);
            parts.extend(starts.map(|at| Part { item, query, keys: at..keys.end.min(at + PART) }));
            seen += keys.len();
        }
        let results = scratch.slice(parts.len() * heads * size);
        // The multiplications wait on memory, and count for more.
        let work = volume([4, heads, seen, widths[0] + widths[1]]);
        // Neighbouring tasks have the same keys where they can, as a sequence's drafts do.
        let group_size = (1..=GROUP).rfind(|&it| (heads / shared).is_multiple_of(it)).unwrap_or(1);
        pool.for_chunks(results, group_size * size, work, |task, results| {
            let part = &parts[task % parts.len()];
            group(s, job.head(part.item, task / parts.len() * group_size), part, results);
        });
        let mut done = 0;
        for own in parts.chunk_by(|a, b| (a.item, a.query) == (b.item, b.query)) {
            for head in 0..heads {
                let first =
                    (head / group_size * parts.len() + done) * group_size + head % group_size;
                let results = results[first * size..].chunks_exact(size).step_by(group_size);
                merge(s, &job.head(own[0].item, head), own[0].query, results.take(own.len()));
            }
            done += own.len();
        }
    }
}

/// Writes a query's output from the results of its parts.
fn merge<'a, S: Simd>(
    s: S,
    head: &Head<'_>,
    query: usize,
    results: impl Iterator<Item = &'a [f32]> + Clone,
) {
    // SAFETY: the job's tasks are over, and each query comes here once for each head.
    let out = unsafe { head.output(query) };
    vectorized!(s, {
        let [sink, weight] = head.start();
        let most = results.clone().fold(sink, |most, result| most.max(result[0]));
        let share = if weight == 0.0 { 0.0 } else { (sink - most).exp() };
        for at in (0..out.len()).step_by(S::LANES) {
            let (mut total, mut mixed) = (s.splat(share), s.zero());
            for result in results.clone() {
                let shrink =
                    if result[0] == most { s.splat(1.0) } else { s.exp(s.splat(result[0] - most)) };
                total = s.fma(shrink, s.splat(result[1]), total);
                mixed = s.fma(shrink, s.read(&result[SUMS + at..]), mixed);
            }
            let is_blind = s.lanes(total)[0] == 0.0;
            s.write(&mut out[at..], if is_blind { s.zero() } else { s.div(mixed, total) });
        }
    })
}

/// One part for the heads that share the keys of `first`.
fn group<S: Simd>(s: S, first: Head<'_>, part: &Part, results: &mut [f32]) {
    let (attention, count) = (first.attention, part.keys.len());
    let ([width, value_width], padded) = (attention.layout.widths, count.next_multiple_of(WIDEST));
    let size = SUMS + value_width;
    if count == 0 {
        results.fill(0.0);
        return results.iter_mut().step_by(size).for_each(|most| *most = f32::MIN);
    }
    let (heads, mut scratch) = (results.len() / size, Scratch::take(Use::Task));
    let [scores, cells] = scratch.floats([heads * padded, 2 * (padded + LEAD)]);
    let cells: &mut [usize] = bytemuck::cast_slice_mut(cells);
    let mut filled = 0;
    for run in first.cells(part.keys.clone()) {
        let len = run.len();
        cells[filled..].iter_mut().zip(run).for_each(|(slot, cell)| *slot = cell);
        filled += len;
    }
    let last = cells[count - 1];
    cells[count..].fill(last);

    // Three heads fill 16 registers.
    let turns = heads.div_ceil(3);
    let turns = (0..turns).map(|turn| crate::panel::part(heads, turns, turn));
    macro_rules! by_heads {
        ($heads:expr, $function:ident $arguments:tt) => {
            match $heads.len() {
                1 => vectorized!(s, $function::<S, _, 1> $arguments),
                2 => vectorized!(s, $function::<S, _, 2> $arguments),
                _ => vectorized!(s, $function::<S, _, 3> $arguments),
            }
        };
    }
    let ([at, _], between) = (first.place(0, part.query), attention.layout.strides[0][1]);
    typed!(attention.keys, |all| {
        let keys = Rows::new(s, all, first.place(1, 0), (cells, count), width);
        for turn in turns.clone() {
            let (x, scores) = (
                &attention.queries[at + turn.start * between..],
                &mut scores[turn.start * padded..],
            );
            by_heads!(turn, score(s, keys, (x, between), (scores, padded)));
        }
    });
    typed!(attention.values, |all| {
        let values = Rows::new(s, all, first.place(2, 0), (cells, count), value_width);
        weigh(s, first, part, scores, results);
        for turn in turns {
            let (weights, out) =
                (&scores[turn.start * padded..], &mut results[turn.start * size..]);
            by_heads!(turn, mix(s, values, (weights, padded), out));
        }
    });
}

/// The keys or the values of a part.
#[derive(Clone, Copy)]
struct Rows<'a, E> {
    values: &'a [E],
    stride: usize,
    /// The last of the `count` is repeated up to a multiple of [`WIDEST`], and [`LEAD`] times more.
    cells: &'a [usize],
    count: usize,
    width: usize,
}

impl<'a, E: Element> Rows<'a, E> {
    /// Starts to fetch the first ones.
    fn new<S: Simd>(
        s: S,
        all: &'a [E],
        [start, stride]: [usize; 2],
        (cells, count): (&'a [usize], usize),
        width: usize,
    ) -> Self {
        let rows = Rows { values: &all[start..], stride, cells, count, width };
        let greatest = cells.iter().max().copied().unwrap_or(0);
        assert!(greatest * stride + width <= rows.values.len());
        assert!(cells.len() >= count.next_multiple_of(WIDEST) + LEAD);
        // SAFETY: there are that many cells.
        (0..LEAD.min(count)).for_each(|row| unsafe { rows.prefetch(s, row) });
        rows
    }

    /// `width` values lie there.
    ///
    /// # Safety
    /// This and the next need a row that has a cell.
    #[inline(always)]
    unsafe fn row(&self, row: usize) -> *const E {
        // SAFETY: the caller's promise, and `new` checked every cell.
        unsafe { self.values.as_ptr().add(self.cells.get_unchecked(row) * self.stride) }
    }

    /// # Safety
    /// See `row`.
    #[inline(always)]
    unsafe fn prefetch<S: Simd>(&self, s: S, row: usize) {
        // SAFETY: the caller's promise.
        let (start, mut at) = (unsafe { self.row(row) }, 0);
        while at < self.width {
            s.prefetch(start.wrapping_add(at));
            at += 64 / size_of::<E>();
        }
    }

    /// The last values of a row, fewer than a vector.
    #[inline(always)]
    fn tail<S: Simd>(&self, s: S, row: usize, at: usize) -> S::F {
        s.read(&self.values[self.cells[row] * self.stride..][at..self.width])
    }
}

/// The products of `G` queries with each key, four keys at a time.
#[inline(always)]
fn score<S: Simd, E: Element, const G: usize>(
    s: S,
    keys: Rows<'_, E>,
    (x, between): (&[f32], usize),
    (scores, stride): (&mut [f32], usize),
) {
    let whole = keys.width / S::LANES * S::LANES;
    assert!((G - 1) * between + keys.width <= x.len());
    for first in (0..keys.count).step_by(4) {
        let (mut sums, mut rows) = ([[s.zero(); 4]; G], [std::ptr::null(); 4]);
        // SAFETY: the cells are padded, and whole vectors lie within each row and each query.
        unsafe {
            for row in 0..4 {
                keys.prefetch(s, first + row + LEAD);
                rows[row] = keys.row(first + row);
            }
            let mut at = 0;
            while at < whole {
                let mut queries = [s.zero(); G];
                for g in 0..G {
                    queries[g] = s.load(x.as_ptr().add(g * between + at));
                }
                for row in 0..4 {
                    let key = E::load(s, rows[row].add(at));
                    for g in 0..G {
                        sums[g][row] = s.fma(key, queries[g], sums[g][row]);
                    }
                }
                at += S::LANES;
            }
        }
        for g in 0..G {
            scores[g * stride + first..][..4].copy_from_slice(&s.sums(sums[g]));
        }
    }
    for g in 0..if whole < keys.width { G } else { 0 } {
        let query = s.read(&x[g * between..][whole..keys.width]);
        for row in 0..keys.count {
            scores[g * stride + row] += s.sum(s.mul(keys.tail(s, row, whole), query));
        }
    }
}

/// Turns each head's scores into the softmax before its division, and starts its result.
fn weigh<S: Simd>(s: S, first: Head<'_>, part: &Part, scores: &mut [f32], results: &mut [f32]) {
    let (attention, count) = (first.attention, part.keys.len());
    let results = results.chunks_exact_mut(SUMS + attention.layout.widths[1]);
    vectorized!(s, {
        let each = scores.chunks_exact_mut(count.next_multiple_of(WIDEST)).zip(results);
        for (index, (scores, result)) in each.enumerate() {
            scores.iter_mut().for_each(|score| *score *= attention.scale);
            first.bend(s, scores);
            if let Some(mask) = &attention.mask {
                let head = Head { head: first.head + index, ..first };
                for (score, key) in scores.iter_mut().zip(part.keys.clone()) {
                    *score = head.masked(mask, part.query, key, *score);
                }
            }
            scores[count..].fill(f32::NEG_INFINITY);
            // Starting above minus infinity keeps hidden keys at 0 when all are hidden.
            let mut most = s.splat(f32::MIN);
            for vector in scores.chunks_exact(S::LANES) {
                most = s.max(s.read(vector), most);
            }
            result[0] = s.lanes(most)[..S::LANES].iter().copied().fold(f32::MIN, f32::max);
            let (most, mut total) = (s.splat(result[0]), s.zero());
            for vector in scores.chunks_exact_mut(S::LANES) {
                let weights = s.exp(s.sub(s.read(vector), most));
                s.write(vector, weights);
                total = s.add(total, weights);
            }
            result[1] = s.sum(total);
        }
    })
}

/// The weighted sums of the values, into the results of `G` heads.
#[inline(always)]
fn mix<S: Simd, E: Element, const G: usize>(
    s: S,
    values: Rows<'_, E>,
    (weights, stride): (&[f32], usize),
    results: &mut [f32],
) {
    let (size, whole) = (SUMS + values.width, values.width / (4 * S::LANES) * (4 * S::LANES));
    assert!((G - 1) * stride + values.count <= weights.len());
    for at in (0..whole).step_by(4 * S::LANES) {
        let mut sums = [[s.zero(); 4]; G];
        for row in 0..values.count {
            // SAFETY: the cells are padded, the vectors lie within the row, and each head has a weight for it.
            unsafe {
                if at == 0 {
                    values.prefetch(s, row + LEAD);
                }
                let mut shares = [s.zero(); G];
                for g in 0..G {
                    shares[g] = s.splat(*weights.get_unchecked(g * stride + row));
                }
                for v in 0..4 {
                    let value = E::load(s, values.row(row).add(at + v * S::LANES));
                    for g in 0..G {
                        sums[g][v] = s.fma(shares[g], value, sums[g][v]);
                    }
                }
            }
        }
        for g in 0..G {
            for v in 0..4 {
                s.write(
                    &mut results[g * size + SUMS + at + v * S::LANES..][..S::LANES],
                    sums[g][v],
                );
            }
        }
    }
    for at in (whole..values.width).step_by(S::LANES) {
        let mut sums = [s.zero(); G];
        for row in 0..values.count {
            let value = values.tail(s, row, at);
            for g in 0..G {
                sums[g] = s.fma(s.splat(weights[g * stride + row]), value, sums[g]);
            }
        }
        for g in 0..G {
            s.write(&mut results[g * size..][SUMS + at..size], sums[g]);
        }
    }
}
