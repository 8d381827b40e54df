//! Keys and values in pairs of bf16, which are rounded once for all the queries that meet them.

use std::ops::Range;

use super::{
    Head, Job,
    many::{KEYS, rows},
};
use crate::{
    panel::narrow::pair_up,
    pool::Pool,
    scratch::{Scratch, Use},
    simd::{Simd, vectorized},
};

/// With fewer queries or keys than this, rounding costs more than it saves.
const FEWEST: usize = 32;

/// A block for each batch of keys of each head. It has a row for each key, and then one for each feature of the values.
#[derive(Clone, Copy)]
pub(super) struct Narrowed<'a> {
    blocks: &'a [f32],
}

impl<'a> Narrowed<'a> {
    /// `None` if it would not pay.
    pub fn new<S: Simd>(s: S, pool: &Pool, job: Job<'_>, scratch: &'a mut Scratch) -> Option<Self> {
        let (layout, is_causal) = (job.attention.layout, job.attention.causal.is_some());
        let ([batch, heads, len], [shared, span], [width, features]) =
            (layout.queries, layout.keys, layout.widths);
        (s.multiplies_pairs() && !is_causal && width.is_multiple_of(2) && len.min(span) >= FEWEST)
            .then_some(())?;
        let ([room, size], batches) = (sizes(layout.widths, span), span.div_ceil(KEYS));
        let blocks = scratch.slice(batch * shared * batches * size);
        pool.for_chunks(
            blocks,
            size,
            32 * batch * shared * span * (width + features),
            |index, block| {
                let (own, first) = (index / batches, index % batches * KEYS);
                let (head, keys) = (
                    job.head(own / shared, own % shared * (heads / shared)),
                    first..span.min(first + KEYS),
                );
                let (mut scratch, (paired, turned)) =
                    (Scratch::take(Use::Task), block.split_at_mut(room * width));
                let [spare, zipped] = scratch.floats([KEYS * width.max(features), room * features]);
                let given = rows(s, &head, 1, keys.clone(), spare);
                for (key, row) in paired.chunks_exact_mut(width / 2).take(keys.len()).enumerate() {
                    pair_up(s, &given.values[key * given.stride..][..width], row);
                }
                let given = rows(s, &head, 2, keys.clone(), spare);
                vectorized!(s, {
                    let row = |key: usize| &given.values[key * given.stride..][..features];
                    for (key, zipped) in
                        (0..keys.len()).step_by(2).zip(zipped.chunks_exact_mut(features))
                    {
                        for at in (0..features).step_by(S::LANES) {
                            let next = if key + 1 < keys.len() {
                                s.read(&row(key + 1)[at..])
                            } else {
                                s.zero()
                            };
                            s.write(
                                &mut zipped[at..],
                                s.zip_to_pairs(s.read(&row(key)[at..]), next),
                            );
                        }
                    }
                    s.transpose(
                        (zipped, features),
                        (turned, room),
                        [keys.len().div_ceil(2), features],
                    );
                });
            },
        );
        Some(Narrowed { blocks })
    }

    /// The rows of a batch of keys and those of its values, each with their stride.
    pub fn of(self, head: &Head<'_>, keys: &Range<usize>) -> [(&'a [f32], usize); 2] {
        let layout = &head.attention.layout;
        let ([shared, span], [room, size]) = (layout.keys, sizes(layout.widths, layout.keys[1]));
        let own = head.batch * shared + head.head / (layout.queries[1] / shared);
        let block = &self.blocks[(own * span.div_ceil(KEYS) + keys.start / KEYS) * size..][..size];
        let (keys, values) = block.split_at(room * layout.widths[0]);
        [(keys, layout.widths[0] / 2), (values, room)]
    }
}

/// The pairs of keys that a block has room for, and its length.
fn sizes([width, features]: [usize; 2], span: usize) -> [usize; 2] {
    let room = span.min(KEYS).div_ceil(2).next_multiple_of(16);
    [room, room * (width + features)]
}
