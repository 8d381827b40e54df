use zmlc_kernel_abi::{FP8_LARGEST, StepLayout};
use zmlc_runtime::{DType, shape};

use super::{Attention, KvCache, cache::cast};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    ir::Composite,
    ops::{example, kinds::Kind},
    scan,
    trace::site::{as_user, op},
};

/// Where the tokens of one call of a decoder stand: in one sequence, or in several that share a cache.
///
/// A model that gets its positions, its attention and its last tokens from a step serves both. Tokens
/// lie along the axis `s`, and a [`KvCache`] has the axes `[h, s, features]`.
#[doc = example!({
    let (counts, pages) = (Tensor::new([2, 1]), Tensor::new([[0, 1], [2, 3]]));
    nn::Step::paged(4, Tensor::new([0, 5]), counts, pages, 4).positions()
} => "[0, 1, 5, 0]")]
#[derive(Debug, Clone, Copy)]
pub struct Step {
    starts: Tensor,
    positions: Tensor,
    /// The last token of each sequence.
    lasts: Tensor,
    paging: Option<Paging>,
    /// For each token, whether its text is [long](Self::long).
    pub(super) long: Option<Tensor>,
}

#[derive(Debug, Clone, Copy)]
struct Paging {
    counts: Tensor,
    pages: Tensor,
    len: usize,
    /// For each token, whether it is more than padding, its sequence, and that one's row of pages.
    real: Tensor,
    sequence: Tensor,
    rows: Tensor,
}

impl Step {
    /// `tokens` tokens of one sequence from position `start`, of which the first `len` are not padding.
    /// Both are integer scalars. A position is its own cell, and padding is written to the cache too.
    #[track_caller]
    pub fn single(tokens: usize, start: Tensor, len: Tensor) -> Step {
        let starts = op("Step", &[start, len], || {
            Kind::Integer.check(start.dtype()).and(Kind::Integer.check(len.dtype()))?;
            ensure!(start.rank() + len.rank() == 0, "the start and the length must be scalars");
            Ok(start.convert(DType::I32))
        });
        let positions = starts + Tensor::arange(("s", tokens), DType::I32);
        Step { starts, positions, lasts: len - 1, paging: None, long: None }
    }

    /// `tokens` tokens of several sequences, one after another, and then padding.
    ///
    /// Sequence `b` has `counts[b]` of them, from position `starts[b]`. Its position `p` lies in page
    /// `pages[b, p / page_len]` of the cache, which is divided into pages of `page_len` cells. Sequences
    /// may share the pages that none of them writes. Padding is not written, and attends to nothing.
    #[track_caller]
    pub fn paged(
        tokens: usize,
        starts: Tensor,
        counts: Tensor,
        pages: Tensor,
        page_len: usize,
    ) -> Step {
        let given = [starts, counts, pages];
        let ends = op("Step", &given, || {
            ensure!(given.iter().all(|it| it.dtype() == DType::I32), "its operands must be i32");
            ensure!(
                given.map(Tensor::rank) == [1, 1, 2]
                    && given.iter().all(|it| it.dim(0) == pages.dim(0)),
                "it takes a start, a count and a row of pages for each sequence"
            );
            ensure!(page_len > 0 && !pages.shape.is_empty(), "it needs a sequence and a page");
            Ok(counts.unnamed().cumsum(0))
        });
        let (token, firsts) = (Tensor::arange(tokens, DType::I32), ends - counts.unnamed());
        let sequence = token.unsqueeze(-1).ge(ends).convert(DType::I32).sum(-1);
        let real = sequence.lt(pages.dim(0));
        let positions = real.select((starts.unnamed() - firsts).take(0, sequence) + token, 0);
        let rows = pages.unnamed().take(0, sequence);
        Step {
            starts,
            positions: positions.named(["s"]),
            lasts: (ends - 1).maximum(0).named(["b"]),
            paging: Some(Paging { counts, pages, len: page_len, real, sequence, rows }),
            long: None,
        }
    }

    /// Marks the sequences whose text passes a [LongRoPE](super::Rope::long)'s original context, though the
    /// tokens of this step may not. `flags` has an integer for each, which is 0 for the others.
    #[track_caller]
    pub fn long(self, flags: Tensor) -> Step {
        let long = op("Step::long", &[flags], || {
            ensure!(
                flags.shape.sizes().eq(self.starts.shape.sizes()),
                "it takes a flag for each start"
            );
            let each = match self.paging {
                Some(paging) => flags.unnamed().take(0, paging.sequence),
                None => flags,
            };
            Ok(each.ne(0))
        });
        Step { long: Some(long), ..self }
    }

    /// The position of each token in its sequence, as `i32[s]`.
    pub fn positions(&self) -> Tensor {
        self.positions
    }

    /// `x` at the last token of each sequence. Its axis `s` becomes `b`, or goes away if the step is [single](Self::single).
    #[track_caller]
    pub fn last(&self, x: Tensor) -> Tensor {
        match self.paging {
            Some(_) => x.take("s", self.lasts),
            None => x.dynamic_slice("s", self.lasts, 1).squeeze("s"),
        }
    }

    /// Adds the keys and values to the cache, and has each query attend to its sequence up to itself.
    ///
    /// All three have the axes `s` and `h`, and then their features. `attention` may set a scale, a soft cap and a
    /// sliding window. The result has the queries' axes and dtype, and is computed in at least `f32`.
    #[track_caller]
    pub fn attend(
        &self,
        attention: &Attention<'_>,
        [queries, keys, values]: [Tensor; 3],
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let own = self.paging.zip(cache.table).map(|(paging, pages)| Paging {
            pages,
            rows: pages.unnamed().take(0, paging.sequence),
            ..paging
        });
        Step { paging: own.or(self.paging), ..*self }.attend_in_own_pages(
            attention,
            [queries, keys, values],
            cache,
        )
    }

    #[track_caller]
    fn attend_in_own_pages(
        &self,
        attention: &Attention<'_>,
        [queries, keys, values]: [Tensor; 3],
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let wide = if queries.dtype().bits() < 32 { DType::F32 } else { queries.dtype() };
        let is_known = wide == DType::F32
            && [DType::F32, DType::F16, DType::BF16, DType::F8E4M3FN].contains(&cache.dtype);
        let old_values = op("Step::attend", &[cache.keys], || cache.stored_values());
        let [all_keys, all_values] =
            [(cache.keys, keys), (old_values, values)].map(|(old, new)| {
                op("Step::attend", &[old, new], || {
                    self.store(old, cache.dtype, arranged(new)?.convert(wide), is_known)
                })
            });
        let cache = KvCache { keys: all_keys, values: Some(all_values), ..cache };
        let mixed = op("Step::attend", &[queries, all_keys, all_values], || {
            let Some((scale, window)) = attention.scale_and_window() else {
                refuse!("a step's attention takes only a scale, a soft cap and a sliding window")
            };
            let q = arranged(queries)?.convert(wide);
            let ([tokens, heads, width], cells) =
                ([0, 1, 2].map(|axis| q.dim(axis)), cache.keys.dim(1));
            ensure!(
                tokens == self.positions.dim(0),
                "the step has {} tokens",
                self.positions.dim(0)
            );
            let (scale, window) =
                (scale.unwrap_or((width as f64).powf(-0.5)), window.unwrap_or(usize::MAX));
            ensure!(
                window <= cache.window,
                "it looks further back than the {} tokens that its cache holds",
                cache.window
            );
            let plain = attention
                .cap
                .into_iter()
                .fold(Attention::new().axes(1, 0).scale(scale), Attention::soft_cap);
            let plain = match self.paging {
                None => plain.sliding_window(window).start(self.starts),
                Some(_) => plain.mask(self.visible(cells, window)),
            };
            let [k, v] = [cache.keys(), cache.values()].map(|it| it.unnamed().convert(wide));
            let mut mixed = plain.forward(q.swap_axes(0, 1), k, v).swap_axes(0, 1);
            if is_known {
                let (heads, page) = ([heads, k.dim(0)], self.paging.map(|paging| paging.len));
                let composite = Composite::Step {
                    layout: StepLayout { tokens, heads, width, cells, page },
                    cache: cache.dtype,
                    scale: (scale as f32).to_bits(),
                    cap: attention.cap.map(|cap| (cap as f32).to_bits()),
                    window: window.try_into().unwrap_or(u32::MAX),
                };
                mixed = mixed.stands_for(composite, &[q, all_keys, all_values])?;
            } else {
                let [k, v] = [arranged(keys)?, arranged(values)?];
                mixed = mixed.stands_for(Composite::Rowwise, &[q, k, v])?;
            }
            let mixed = mixed.convert(queries.dtype()).unpermuted(&order(queries)?)?;
            Ok(mixed.relabelled(queries.shape.clone()))
        });
        (mixed, cache)
    }

    /// Runs a recurrent layer: `next` makes a state and an output of the state so far and one token's `inputs`.
    ///
    /// The inputs and the output have the axis `s`, which `next` does not see. A text's first state is zeros.
    /// The cache must be [recurrent](KvCache::recurrent), and for a paged step have a [table](KvCache::with_table).
    #[track_caller]
    pub fn recur<const N: usize>(
        &self,
        inputs: [Tensor; N],
        cache: KvCache,
        next: impl FnOnce(Tensor, [Tensor; N]) -> (Tensor, Tensor),
    ) -> (Tensor, KvCache) {
        let (positions, mut states) = (self.positions.unnamed(), cache.keys);
        let output = op("Step::recur", &[&inputs[..], &[cache.keys]].concat(), || {
            ensure!(
                cache.values.is_none(),
                "the cache has keys and values, and no recurrent state"
            );
            let [from, to, real] = match (self.paging, cache.table) {
                (None, _) => {
                    let only = Tensor::zeros(positions.shape.clone());
                    [only, only, (positions - self.starts).le(self.lasts)]
                }
                (Some(Paging { real, sequence, .. }), Some(slots)) => {
                    let [old, new] = [0, 1].map(|at| slots.unnamed().at(1, at).take(0, sequence));
                    [
                        positions.eq(self.starts.unnamed().take(0, sequence)).select(old, new),
                        new,
                        real,
                    ]
                }
                _ => refuse!("in a paged step, the cache needs a table of slots"),
            };
            ensure!(N > 0, "it needs an input");
            let mut rows = inputs;
            for row in &mut rows {
                *row = row.move_axis(row.shape.axis("s")?, 0);
            }
            let items = ([from, to, real, positions.eq(0)], rows);
            let outputs;
            (states, outputs) =
                scan(states, &items, 0, |all, &([from, to, real, is_first], row)| {
                    let at = |slot: Tensor| all.dynamic_slice(0, slot, 1).squeeze(0);
                    let (state, output) = as_user(|| next(is_first.select(0, at(from)), row));
                    let kept =
                        real.select(state.convert(all.dtype()), at(to)).unnamed().unsqueeze(0);
                    (all.dynamic_update(kept, [(0, to)]), output)
                });
            let dims = rows[0].shape.dims()[..1].iter().chain(&outputs.shape.dims()[1..]).cloned();
            outputs.reshape(Vec::from_iter(dims)).stands_for(Composite::Recurrence, &rows)
        });
        (output, KvCache { keys: states, ..cache })
    }

    /// `old`, which holds the bits of `dtype`, with the rows of `new`.
    fn store(
        &self,
        old: Tensor,
        dtype: DType,
        new: Tensor,
        is_known: bool,
    ) -> Result<Tensor, Fault> {
        let (tokens, page) = (self.positions.dim(0), self.paging.map_or(1, |paging| paging.len));
        ensure!(new.dim(0) == tokens, "the step has {tokens} tokens");
        ensure!(
            old.rank() == 3 && [old.dim(0), old.dim(2)] == [new.dim(1), new.dim(2)],
            "the cache must have the update's heads, then its cells, then the update's features"
        );
        ensure!(old.dim(1).is_multiple_of(page), "the cache must be whole pages of {page} cells");
        // This format has no infinity, so what it cannot hold would be NaN.
        let kept =
            if dtype == DType::F8E4M3FN { new.clamp(-FP8_LARGEST, FP8_LARGEST) } else { new };
        let (rows, plain) = (cast(kept.swap_axes(0, 1).convert(dtype), old.dtype()), old.unnamed());
        let (updated, places) = match self.paging {
            None => (plain.dynamic_update(rows, [(1, self.starts)]), vec![self.starts]),
            Some(Paging { counts, pages, real, rows: table, .. }) => {
                let at = self.positions.unnamed();
                let cells =
                    table.take_along(1, (at / page).unsqueeze(-1)).squeeze(1) * page + at % page;
                (
                    plain.put(1, real.select(cells, old.dim(1)), rows),
                    vec![self.starts, counts, pages],
                )
            }
        };
        let updated = updated.relabelled(old.shape.clone());
        match is_known && !old.is_packed() {
            true => updated.stands_for(Composite::Store, &[&[new, old], &places[..]].concat()),
            false => Ok(updated),
        }
    }

    /// Each token's position, or -1 if it is a [paged](Self::paged) step's padding. Then such a step's row of pages for each token.
    pub(crate) fn places(&self) -> Vec<Tensor> {
        let positions = self.positions.unnamed();
        match self.paging {
            Some(Paging { real, rows, .. }) => vec![real.select(positions, -1), rows],
            None => vec![positions],
        }
    }

    /// The start and the count of each of a [paged](Self::paged) step's sequences.
    pub(crate) fn sequences(&self) -> [Tensor; 2] {
        [self.starts, self.paging.expect("it is paged").counts].map(Tensor::unnamed)
    }

    /// Whether each token of a paged step sees each cell.
    fn visible(&self, cells: usize, window: usize) -> Tensor {
        let Paging { counts, pages, len, real, sequence, .. } = self.paging.expect("it is paged");
        let ([sequences, row], total) = ([0, 1].map(|axis| pages.dim(axis)), cells / len);
        let firsts = Tensor::iota(shape![sequences, row; i32], 1) * len;
        // A row's unused end may name any page.
        let is_used = firsts.lt((self.starts.unnamed() + counts.unnamed()).unsqueeze(-1));
        let places = pages.unnamed() + Tensor::iota(shape![sequences, row; i32], 0) * total;
        // For each sequence and each page, the position that the page starts at.
        let firsts = (Tensor::zeros(shape![sequences * total; i32]) + row * len)
            .put(0, is_used.select(places, sequences * total).flatten(), firsts.flatten())
            .reshape([sequences, total]);
        let keys = (firsts.take(0, sequence).unsqueeze(-1) + Tensor::arange(len, DType::I32))
            .reshape([sequence.dim(0), cells]);
        let behind = self.positions.unnamed().unsqueeze(-1) - keys;
        behind.ge(0) & behind.lt(window.min(i32::MAX as usize)) & real.unsqueeze(-1)
    }
}

fn order(rows: Tensor) -> Result<[usize; 3], Fault> {
    let order = [rows.shape.axis("s")?, rows.shape.axis("h")?, 2];
    ensure!(
        rows.rank() == 3 && order[0] + order[1] == 1,
        "it takes the axes `s` and `h`, and then features"
    );
    Ok(order)
}

/// As `[tokens, heads, features]`, without names.
fn arranged(rows: Tensor) -> Result<Tensor, Fault> {
    Kind::Float.check(rows.dtype())?;
    Ok(rows.permuted(&order(rows)?)?.unnamed())
}
