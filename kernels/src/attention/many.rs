//! A run of queries at once, as in reading a prompt. The lanes of a vector are queries, so the
//! softmax needs no sum across lanes. It is kept up to date as the keys come, a batch at a time.

use std::{f32::consts::LOG2_E, ops::Range};

use super::{Head, Mask, narrow::Narrowed};
use crate::{
    Out,
    panel::{
        narrow::write_pairs,
        part, rows_at,
        tile::{Pass, Run, Start},
    },
    product::dense::{self, Rows},
    scratch::{Scratch, Use},
    simd::{Simd, WIDEST, vectorized},
};

/// The most keys in a batch.
pub(super) const KEYS: usize = 128;

/// There are at most [`Simd::PANEL`] queries.
pub(super) fn attend<S: Simd>(
    s: S,
    head: &Head<'_>,
    narrowed: Option<Narrowed<'_>>,
    queries: Range<usize>,
) {
    let (attention, lanes) = (head.attention, S::LANES);
    let ([width, value_width], count) = (attention.layout.widths, queries.len());
    let (across, is_paired) = (count.next_multiple_of(lanes), narrowed.is_some());
    let mut scratch = Scratch::take(Use::Task);
    let [packed, scores, mixed, spare, masks] = scratch.floats([
        width * across,
        KEYS * across,
        value_width * across,
        KEYS * width.max(value_width),
        2 * KEYS * lanes,
    ]);
    let [start, stride] = head.place(0, queries.start);
    vectorized!(s, {
        if count < across {
            packed.fill(0.0);
        }
        if is_paired {
            let (scaled, rest) = spare.split_at_mut(width);
            for (query, row) in rest.chunks_exact_mut(width / 2).take(count).enumerate() {
                let given = &attention.queries[start + query * stride..][..width];
                scaled.iter_mut().zip(given).for_each(|(to, x)| *to = x * attention.scale);
                write_pairs(s, scaled, row);
            }
            return s.transpose((rest, width / 2), (packed, across), [count, width / 2]);
        }
        s.transpose((&attention.queries[start..], stride), (packed, across), [count, width]);
        for vector in packed.chunks_exact_mut(lanes) {
            s.write(vector, s.mul(s.read(vector), s.splat(attention.scale)));
        }
    });
    mixed.fill(0.0);

    let [most, total] = head.start();
    let mut running = [Running { most: [most; WIDEST], total: [total; WIDEST] }; 4];
    let (visible, mut room) = (head.visible(queries.clone()), [[0; 2]; KEYS]);
    let batches = visible.len().div_ceil(KEYS);
    for index in 0..batches {
        let batch = match is_paired {
            true => index * KEYS..visible.len().min((index + 1) * KEYS),
            false => part(visible.len(), batches, index),
        };
        let (first, len) = (visible.start + batch.start, batch.len());
        let pairs = narrowed.map(|it| it.of(head, &batch));
        let (keys, stride, depth) = match pairs {
            Some([(keys, stride), _]) => (keys, stride, width / 2),
            None => {
                let keys = rows(s, head, 1, first..first + len, spare);
                (keys.values, keys.stride, width)
            }
        };
        let (runs, out) = ([Run { input: 0, line: 0, len: depth }], Out::from(&mut *scores));
        let pass = Pass { is_paired, ..Pass::new((keys, &runs), (packed, across), (&out, across)) };
        // SAFETY: the scratch memory is this task's own.
        unsafe { pass.run(s, rows_at(&mut room, 0..len, [stride, across]), None) };

        let scores = &mut scores[..len * across];
        vectorized!(s, {
            head.bend(s, scores);
            for (vector, running) in running[..across / lanes].iter_mut().enumerate() {
                let (at, query) = (vector * lanes, queries.start + vector * lanes);
                let scores = &mut scores[at..];
                hide(
                    s,
                    head,
                    query..queries.end.min(query + lanes),
                    first..first + len,
                    (scores, across),
                    masks,
                );
                let shrink = running.absorb(s, (scores, across), is_paired);
                for row in mixed.chunks_exact_mut(across) {
                    let sums = &mut row[at..];
                    s.write(sums, s.mul(s.read(sums), shrink));
                }
            }
        });

        // With the strides from one feature to the next, and from one key or pair of keys to the next.
        let (values, [stride, step], len) = match pairs {
            Some([_, (values, stride)]) => (values, [stride, 1], len.div_ceil(2)),
            None => {
                let values = rows(s, head, 2, first..first + len, spare);
                (values.values, [1, values.stride], len)
            }
        };
        let (runs, out) = ([Run { input: 0, line: 0, len }], Out::from(&mut *mixed));
        let pass = Pass::new((values, &runs), (scores, across), (&out, across));
        let pass = Pass { step, is_paired, start: Start::Resume, ..pass };
        for feature in (0..value_width).step_by(KEYS) {
            let features = feature..value_width.min(feature + KEYS);
            // SAFETY: the scratch memory is this task's own, and was filled.
            unsafe { pass.run(s, rows_at(&mut room, features, [stride, across]), None) };
        }
    }

    vectorized!(s, {
        s.transpose((mixed, across), (spare, value_width), [value_width, count]);
        for (index, row) in spare.chunks_exact(value_width).take(count).enumerate() {
            let total = running[index / lanes].total[index % lanes];
            // SAFETY: this task has the query.
            let out = unsafe { head.output(queries.start + index) };
            for (from, to) in row.chunks(lanes).zip(out.chunks_mut(lanes)) {
                s.write(
                    to,
                    if total == 0.0 {
                        s.zero()
                    } else {
                        s.mul(s.read(from), s.splat(total.recip()))
                    },
                );
            }
        }
    });
}

/// Some keys (1) or values (2) as f32: where they lie, or else gathered into `spare`.
pub(super) fn rows<'a, S: Simd>(
    s: S,
    head: &Head<'a>,
    operand: usize,
    keys: Range<usize>,
    spare: &'a mut [f32],
) -> Rows<'a, f32> {
    let (attention, count) = (head.attention, keys.len());
    let (floats, depth) =
        ([attention.keys, attention.values][operand - 1], attention.layout.widths[operand - 1]);
    let mut done = 0;
    for cells in head.cells(keys) {
        let (place, sizes) = (head.place(operand, cells.start), [cells.len(), depth]);
        if cells.len() == count {
            return dense::widened(s, floats, place, sizes, spare);
        }
        dense::widen(s, floats, place, sizes, &mut spare[done * depth..]);
        done += cells.len();
    }
    Rows { values: spare, count, depth, stride: depth }
}

/// Applies the mask and causality to the scores of one vector of queries, which has a line for each key.
/// `room` holds two vectors for each key of a batch.
#[inline(always)]
fn hide<S: Simd>(
    s: S,
    head: &Head<'_>,
    queries: Range<usize>,
    keys: Range<usize>,
    (scores, stride): (&mut [f32], usize),
    room: &mut [f32],
) {
    let (attention, hidden) = (head.attention, s.splat(f32::NEG_INFINITY));
    match &attention.mask {
        None => {}
        // The same for every query, as a padding mask is.
        Some(mask @ (Mask::Visible(_, [_, _, 0, _]) | Mask::Added(_, [_, _, 0, _]))) => {
            for (key, vector) in keys.clone().zip(scores.chunks_mut(stride)) {
                match head.masked(mask, 0, key, 0.0) {
                    0.0 => {}
                    f32::NEG_INFINITY if matches!(mask, Mask::Visible(..)) => {
                        s.write(vector, hidden)
                    }
                    added => s.write(vector, s.add(s.read(vector), s.splat(added))),
                }
            }
        }
        // A row for each query, as exporters write it. It is turned to lie as the scores do.
        Some(mask @ (Mask::Visible(_, strides @ [.., 1]) | Mask::Added(_, strides @ [.., 1]))) => {
            let start = head.mask_offset(strides, queries.start, keys.start);
            let (turned, widened) = room.split_at_mut(KEYS * S::LANES);
            let rows = match mask {
                Mask::Added(values, _) => (&values[start..], strides[2]),
                Mask::Visible(values, _) => {
                    for (query, row) in widened.chunks_mut(KEYS).take(queries.len()).enumerate() {
                        let bytes = &values[start + query * strides[2]..][..keys.len()];
                        row.iter_mut().zip(bytes).for_each(|(to, &byte)| *to = byte.into());
                    }
                    (&*widened, KEYS)
                }
            };
            s.transpose(rows, (turned, S::LANES), [queries.len(), keys.len()]);
            for (line, vector) in turned.chunks(S::LANES).zip(scores.chunks_mut(stride)) {
                let (line, score) = (s.read(line), s.read(vector));
                let masked = match mask {
                    Mask::Visible(..) => s.if_less(s.zero(), line, score, hidden),
                    Mask::Added(..) => s.add(score, line),
                };
                s.write(vector, masked);
            }
        }
        Some(mask) => {
            for (key, vector) in keys.clone().zip(scores.chunks_mut(stride)) {
                for (score, query) in vector.iter_mut().zip(queries.clone()) {
                    *score = head.masked(mask, query, key, *score);
                }
            }
        }
    }
    let Some((position, window)) = attention.position(head.batch, queries.start) else { return };
    let lane_numbers = s.read(&std::array::from_fn::<f32, WIDEST, _>(|lane| lane as f32));
    for (key, vector) in keys.zip(scores.chunks_mut(stride)) {
        // The lanes from `own` on have reached this key, and those from `own + window` have left it behind.
        let own = key as i64 - position;
        let first = if head.is_mutual() { 0 } else { own };
        if first > 0 || own + window < S::LANES as i64 {
            let x = s.if_less(lane_numbers, s.splat(first as f32), hidden, s.read(vector));
            s.write(vector, s.if_less(lane_numbers, s.splat((own + window) as f32), x, hidden));
        }
    }
}

/// For each query, the greatest score so far and the sum of the weights relative to it.
#[derive(Clone, Copy)]
struct Running {
    most: [f32; WIDEST],
    total: [f32; WIDEST],
}

impl Running {
    /// Turns the first vector of each line of scores into weights, and gives the factor by which the earlier weights shrink.
    /// If they are to be `paired`, each two lines become one.
    #[inline(always)]
    fn absorb<S: Simd>(
        &mut self,
        s: S,
        (scores, stride): (&mut [f32], usize),
        paired: bool,
    ) -> S::F {
        let lines = (scores.len() + stride - S::LANES) / stride;
        let (before, scores) = (s.read(&self.most), scores.as_mut_ptr());
        // SAFETY: that many lines have a whole vector.
        unsafe {
            // Four at a time, since each comparison waits for the last.
            let mut four = [before; 4];
            for line in (0..lines).step_by(4) {
                for (at, most) in four.iter_mut().enumerate() {
                    *most = s.max(s.load(scores.add((line + at).min(lines - 1) * stride)), *most);
                }
            }
            let most = s.max(s.max(four[0], four[1]), s.max(four[2], four[3]));
            let shrink = s.exp(s.sub(before, most));
            let mut total = s.mul(s.read(&self.total), shrink);
            macro_rules! weights {
                ($line:expr) => {{
                    let weights = s.exp2(
                        s.mul(s.sub(s.load(scores.add($line * stride)), most), s.splat(LOG2_E)),
                    );
                    total = s.add(total, weights);
                    weights
                }};
            }
            if S::PAIRS && paired {
                for pair in 0..lines.div_ceil(2) {
                    let first = weights!(2 * pair);
                    let second =
                        if 2 * pair + 1 < lines { weights!(2 * pair + 1) } else { s.zero() };
                    s.store(scores.add(pair * stride), s.zip_to_pairs(first, second));
                }
            } else {
                for line in 0..lines {
                    s.store(scores.add(line * stride), weights!(line));
                }
            }
            *self = Running { most: s.lanes(most), total: s.lanes(total) };
            shrink
        }
    }
}
