//! A decoder's attention, over only as much of the cache as is in use.
//!
//! There is a branch for each of a few lengths. Unlike a loop, that stays inside XLA's CUDA graphs.

use zmlc_runtime::DType;

use super::{Reader, Replacement};
use crate::{
    Tensor,
    ir::{Composite, Node},
    nn::{Attention, Step},
    switch,
};

/// The cells of the shortest branch. Fewer would save less than the branch costs.
const SHORTEST: usize = 512;

#[derive(Clone, Copy)]
struct Cached {
    dtype: DType,
    scale: f64,
    cap: Option<f64>,
    window: usize,
}

pub(super) fn find(reader: &Reader<'_>, node: &Node) -> Option<Replacement> {
    let (&Composite::Step { layout, cache, scale, cap, window }, given) = node.composite()? else {
        return None;
    };
    let (Composite::Store, [_, _, places @ ..]) = reader.maker(given[1])?.composite()? else {
        return None;
    };
    let float = |bits| f64::from(f32::from_bits(bits));
    let window = window.min(i32::MAX as u32) as usize;
    let cached = Cached { dtype: cache, scale: float(scale), cap: cap.map(float), window };
    let body = move |given: &[Tensor]| {
        let (queries, cache) = (given[0], [given[1], given[2]]);
        let Some(page) = layout.page else { return cached.single(queries, cache, given[3]) };
        let step = Step::paged(layout.tokens, given[3], given[4], given[5], page);
        cached.paged(queries, cache, step.visible(layout.cells, window), page)
    };
    Some(Replacement { inputs: [given, places].concat(), body: Box::new(body) })
}

impl Cached {
    /// The cells that the tokens see end with their own.
    fn single(self, queries: Tensor, cache: [Tensor; 2], start: Tensor) -> Tensor {
        let (tokens, cells) = (queries.dim(0), cache[0].dim(1));
        let (end, most) = (start + tokens, cells.min(self.window.saturating_add(tokens - 1)));
        let lengths = doubling(SHORTEST).take_while(|&len| len < most).chain([most]);
        shortest(end, lengths.collect(), |len| {
            let first = (end - len).clamp(0, cells - len);
            let positions = Tensor::arange(tokens, DType::I32).unsqueeze(-1) + (start - first);
            let behind = positions - Tensor::arange(len, DType::I32);
            let visible = behind.ge(0) & behind.lt(self.window);
            self.attend(queries, cache.map(|all| all.dynamic_slice(1, first, len)), visible)
        })
    }

    /// Gathers the pages that any token sees. That copies them, so it pays only for a small part of the cache.
    fn paged(self, queries: Tensor, cache: [Tensor; 2], visible: Tensor, page: usize) -> Tensor {
        let pages = cache[0].dim(1) / page;
        let by_page = |it: Tensor| {
            it.reshape([it.dim(0), pages, page].into_iter().chain(it.shape().sizes().skip(2)))
        };
        let is_used = by_page(visible).any([0, 2]);
        let order = (!is_used).convert(DType::I32).argsort(0);
        let counts = doubling(SHORTEST.div_ceil(page)).take_while(|&count| 3 * count < pages);
        shortest(is_used.convert(DType::I32).sum(0), counts.chain([pages]).collect(), |count| {
            let used = |all: Tensor| {
                let sizes =
                    [all.dim(0), count * page].into_iter().chain(all.shape().sizes().skip(2));
                by_page(all).take(1, order.slice(0, ..count)).reshape(sizes)
            };
            match count == pages {
                true => self.attend(queries, cache, visible),
                false => self.attend(queries, cache.map(used), used(visible)),
            }
        })
    }

    /// The products take the cache's dtype; their sums and the softmax are in f32.
    fn attend(self, queries: Tensor, cache: [Tensor; 2], visible: Tensor) -> Tensor {
        let [keys, values] =
            cache.map(|it| if it.dtype() == self.dtype { it } else { it.bitcast(self.dtype) });
        let plain = Attention::new().axes(1, 0).scale(self.scale).mask(visible);
        let attention = self.cap.into_iter().fold(plain, Attention::soft_cap);
        let mixed = attention.forward(queries.convert(self.dtype).swap_axes(0, 1), keys, values);
        mixed.swap_axes(0, 1).convert(DType::F32)
    }
}

fn doubling(first: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), |size| size.checked_mul(2))
}

/// `branch` of the first of `sizes` that reaches `needed`, or else of the last.
fn shortest(needed: Tensor, sizes: Vec<usize>, branch: impl Fn(usize) -> Tensor) -> Tensor {
    let passed = sizes[..sizes.len() - 1].iter().map(|&size| needed.gt(size).convert(DType::I32));
    match passed.reduce(|sum, one| sum + one) {
        Some(index) => switch(index, sizes.len(), |at| branch(sizes[at])),
        None => branch(sizes[0]),
    }
}
