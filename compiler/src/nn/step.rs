use zmlc_kernel_abi::{FP8_LARGEST, StepLayout};
use zmlc_runtime::{DType, shape};

use super::{Attention, KvCache, cache::cast};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    ir::{Composite, Scoring},
    ops::{example, kinds::Kind},
    trace::site::op,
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
    pub(super) starts: Tensor,
    positions: Tensor,
    /// The last token of each sequence.
    pub(super) lasts: Tensor,
    pub(super) paging: Option<Paging>,
    /// What a rotation takes for each token's position, and for its coordinates if it has several.
    pub(super) rotary: Tensor,
    pub(super) coordinates: Option<Tensor>,
    image: Option<[Tensor; 2]>,
    /// For each token, whether its text is [long](Self::long).
    pub(super) long: Option<Tensor>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Paging {
    pub counts: Tensor,
    pages: Tensor,
    len: usize,
    /// For each token, whether it is more than padding, its sequence, and that one's row of pages.
    pub real: Tensor,
    pub sequence: Tensor,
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
        Step {
            starts,
            positions,
            lasts: len - 1,
            paging: None,
            long: None,
            rotary: positions,
            coordinates: None,
            image: None,
        }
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
        let positions =
            real.select((starts.unnamed() - firsts).take(0, sequence) + token, 0).named(["s"]);
        let rows = pages.unnamed().take(0, sequence);
        Step {
            starts,
            positions,
            rotary: positions,
            coordinates: None,
            image: None,
            lasts: (ends - 1).maximum(0).named(["b"]),
            paging: Some(Paging { counts, pages, len: page_len, real, sequence, rows }),
            long: None,
        }
    }

    /// Marks the sequences whose text passes a [LongRoPE](super::Rope::long)'s original context, though the
    /// tokens of this step may not. `flags` has an integer for each, which is 0 for the others.
    #[track_caller]
    pub fn long(self, flags: Tensor) -> Step {
        Step { long: Some(self.for_each_token("Step::long", flags).ne(0)), ..self }
    }

    /// Has each sequence's tokens rotated as if they stood so much later. An image may take fewer positions than it has tokens.
    #[track_caller]
    pub fn shifted(self, shifts: Tensor) -> Step {
        Step { rotary: self.positions + self.for_each_token("Step::shifted", shifts), ..self }
    }

    /// Gives it an image. `features` has a row along `s` for each token, which counts where `is_image` is true. `coordinates` has
    /// integers for each token, which a [rotation](super::Rope::coordinates) may take in the place of its position.
    pub fn with_image(self, features: Tensor, is_image: Tensor, coordinates: Tensor) -> Step {
        Step { image: Some([features, is_image]), coordinates: Some(coordinates), ..self }
    }

    /// The features of its image and which tokens have them, if it [has one](Self::with_image).
    pub fn image(&self) -> Option<[Tensor; 2]> {
        self.image
    }

    #[track_caller]
    fn for_each_token(&self, name: &'static str, values: Tensor) -> Tensor {
        op(name, &[values], || {
            ensure!(
                values.shape.sizes().eq(self.starts.shape.sizes()),
                "it takes an integer for each start"
            );
            Ok(self.paging.map_or(values, |paging| values.unnamed().take(0, paging.sequence)))
        })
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
    /// All three have the axes `s` and `h`, and then their features. `attention` may set a scale, a soft cap, sinks and a
    /// sliding window. The result has the queries' axes and dtype, and is computed in at least `f32`.
    #[track_caller]
    pub fn attend(
        &self,
        attention: &Attention<'_>,
        [queries, keys, values]: [Tensor; 3],
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let own = self.in_pages_of(&cache);
        let old_values = op("Step::attend", &[cache.keys], || cache.stored_values());
        let [all_keys, all_values] = [(cache.keys, keys), (old_values, values)]
            .map(|(old, new)| own.stored(old, cache.dtype, new, queries));
        let cache = KvCache { keys: all_keys, values: Some(all_values), ..cache };
        (own.mixed(attention, queries, &cache, &[keys, values]), cache)
    }

    /// [`attend`](Self::attend) for keys that are the values too, which a [latent](KvCache::latent) cache holds once.
    #[track_caller]
    pub fn attend_latent(
        &self,
        attention: &Attention<'_>,
        [queries, latents]: [Tensor; 2],
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let own = self.in_pages_of(&cache);
        let old = op("Step::attend_latent", &[cache.keys], || {
            ensure!(cache.values.is_none(), "the cache has values beside its keys");
            Ok(cache.keys)
        });
        let cache = KvCache { keys: own.stored(old, cache.dtype, latents, queries), ..cache };
        (own.mixed(attention, queries, &cache, &[latents]), cache)
    }

    /// [`attend`](Self::attend) with the cache of an earlier layer, which has this step's keys and values already.
    #[track_caller]
    pub fn attend_again(
        &self,
        attention: &Attention<'_>,
        queries: Tensor,
        cache: &KvCache,
    ) -> Tensor {
        self.in_pages_of(cache).mixed(attention, queries, cache, &[])
    }

    fn in_pages_of(&self, cache: &KvCache) -> Step {
        let own = self.paging.zip(cache.table).map(|(paging, pages)| Paging {
            pages,
            rows: pages.unnamed().take(0, paging.sequence),
            ..paging
        });
        Step { paging: own.or(self.paging), ..*self }
    }

    /// One array of a cache of `dtype`, with the `new` rows.
    #[track_caller]
    fn stored(&self, old: Tensor, dtype: DType, new: Tensor, queries: Tensor) -> Tensor {
        let (wide, is_known) = computed_in(queries, dtype);
        op("Step::attend", &[old, new], || {
            self.store(old, dtype, arranged(new)?.convert(wide), is_known)
        })
    }

    /// Attention to a cache, in which this layer has just stored the `new` rows.
    #[track_caller]
    fn mixed(
        &self,
        attention: &Attention<'_>,
        queries: Tensor,
        cache: &KvCache,
        new: &[Tensor],
    ) -> Tensor {
        let ((wide, is_known), arrays) =
            (computed_in(queries, cache.dtype), [cache.keys, cache.values.unwrap_or(cache.keys)]);
        op("Step::attend", &[queries, arrays[0], arrays[1]], || {
            let Some((scale, window)) = attention.scale_and_window() else {
                refuse!(
                    "a step's attention takes only a scale, a soft cap, sinks and a sliding window"
                )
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
            let (sinks, is_mutual) = (
                attention.sinks.map(|it| it.convert(wide)),
                attention.joins_images && self.image.is_some(),
            );
            let plain = attention
                .cap
                .into_iter()
                .fold(Attention::new().axes(1, 0).scale(scale), Attention::soft_cap);
            let plain = sinks.into_iter().fold(plain, Attention::sinks);
            let (plain, places) = match self.paging {
                None if is_mutual => refuse!("only a paged step can attend to a whole image"),
                None => (plain.sliding_window(window).start(self.starts), vec![self.starts]),
                Some(it) => (
                    plain.mask(self.visible(cells, window, is_mutual)),
                    vec![self.starts, it.counts, it.pages],
                ),
            };
            let [k, v] = arrays.map(|it| cast(it, cache.dtype).unnamed().convert(wide));
            let mixed = plain.forward(q.swap_axes(0, 1), k, v).swap_axes(0, 1);
            let mixed = if is_known {
                let (heads, page) = ([heads, k.dim(0)], self.paging.map(|paging| paging.len));
                let scoring = Scoring {
                    scale: (scale as f32).to_bits(),
                    cap: attention.cap.map(|cap| (cap as f32).to_bits()),
                    window: window.try_into().unwrap_or(u32::MAX),
                    stores: new.len() as u8,
                    has_sinks: sinks.is_some(),
                    is_mutual,
                };
                let composite = Composite::Step {
                    layout: StepLayout { tokens, heads, width, cells, page },
                    cache: cache.dtype,
                    scoring,
                };
                mixed.stands_for(
                    composite,
                    &[&[q], &arrays[..], &places, sinks.as_slice()].concat(),
                )?
            } else {
                let rows = new.iter().map(|&it| arranged(it)).collect::<Result<Vec<_>, _>>()?;
                mixed.stands_for(Composite::Rowwise, &[&[q], &rows[..]].concat())?
            };
            let mixed = mixed.convert(queries.dtype()).unpermuted(&order(queries)?)?;
            Ok(mixed.relabelled(queries.shape.clone()))
        })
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
    fn visible(&self, cells: usize, window: usize, is_mutual: bool) -> Tensor {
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
        let ends = || (self.starts.unnamed() + counts.unnamed()).take(0, sequence).unsqueeze(-1);
        (if is_mutual { keys.lt(ends()) } else { behind.ge(0) })
            & behind.lt(window.min(i32::MAX as usize))
            & real.unsqueeze(-1)
    }
}

/// The dtype of attention to a cache of `dtype`, and whether kernels know that pair.
fn computed_in(queries: Tensor, dtype: DType) -> (DType, bool) {
    let wide = if queries.dtype().bits() < 32 { DType::F32 } else { queries.dtype() };
    (
        wide,
        wide == DType::F32
            && [DType::F32, DType::F16, DType::BF16, DType::F8E4M3FN].contains(&dtype),
    )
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
