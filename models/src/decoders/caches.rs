//! What a decoder's layers remember, and the sizes of cache that its batched entry is compiled for.

use std::collections::BTreeMap;

use zmlc_compiler::{Error, Result, nn::KvCache, prelude::*, runtime::MeantFor};
use zmlc_text::{CacheGroup, CacheKind};

/// The positions in a page of the batched entry's cache.
pub(super) const PAGE: usize = 32;
/// No cache has more tokens, and no array more elements.
const MOST_TOKENS: usize = 1 << 24;
const MOST_ELEMENTS: usize = i32::MAX as usize;

/// What one layer of a [`Decoder`](super::Decoder) remembers of a text.
#[derive(Debug, Clone, PartialEq)]
pub struct CacheSpec {
    kind: CacheKind,
    /// A recurrent state's, or the heads and the features of one position's keys.
    shape: Shape,
    /// Two if it has values beside its keys.
    arrays: usize,
}

impl CacheSpec {
    /// The keys and values of every position, for [`Step::attend`](zmlc_compiler::nn::Step::attend).
    pub fn attention(heads: usize, features: usize) -> CacheSpec {
        CacheSpec { kind: CacheKind::Full, shape: shape![heads, features; f32], arrays: 2 }
    }

    /// Only those of the latest `tokens` positions, for attention with such a sliding window.
    pub fn window(heads: usize, features: usize, tokens: usize) -> CacheSpec {
        CacheSpec { kind: CacheKind::Window(tokens), ..CacheSpec::attention(heads, features) }
    }

    /// One state of this shape and dtype, for [`Step::recur`](zmlc_compiler::nn::Step::recur).
    pub fn recurrent(state: Shape) -> CacheSpec {
        CacheSpec { kind: CacheKind::Recurrent, shape: state, arrays: 1 }
    }

    /// One vector of every position, for [`Step::attend_latent`](zmlc_compiler::nn::Step::attend_latent).
    pub fn latent(features: usize) -> CacheSpec {
        CacheSpec { arrays: 1, ..CacheSpec::attention(1, features) }
    }
}

/// The caches of all a model's layers.
pub(super) struct Caches {
    specs: Vec<CacheSpec>,
    /// That of keys and values.
    dtype: DType,
    /// The distinct kinds, of which each has a table.
    kinds: Vec<CacheKind>,
}

impl Caches {
    /// A window that holds the whole `context` is none.
    pub fn new(mut specs: Vec<CacheSpec>, dtype: DType, context: usize) -> Result<Caches> {
        if specs.is_empty() {
            return Err(Error::Invalid("a decoder needs a cache for at least one layer".into()));
        }
        for spec in
            specs.iter_mut().filter(|it| matches!(it.kind, CacheKind::Window(it) if it >= context))
        {
            spec.kind = CacheKind::Full;
        }
        let mut kinds = Vec::from_iter(specs.iter().map(|it| it.kind));
        kinds.sort();
        kinds.dedup();
        Ok(Caches { specs, dtype, kinds })
    }

    /// The most positions that an array can have.
    pub fn most_cells(specs: &[CacheSpec]) -> usize {
        let paged = specs.iter().filter(|it| it.kind != CacheKind::Recurrent);
        paged
            .map(|it| MOST_ELEMENTS / it.shape.len().max(1) / PAGE * PAGE)
            .fold(MOST_TOKENS, usize::min)
    }

    /// For `generate.json`.
    pub fn groups(&self) -> Vec<CacheGroup> {
        let (mut groups, mut first) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for spec in self.specs.iter().filter(|_| self.kinds != [CacheKind::Full]) {
            groups.entry(spec.kind).or_default().extend(first..first + spec.arrays);
            first += spec.arrays;
        }
        groups.into_iter().map(|(kind, arrays)| CacheGroup::new(kind, arrays)).collect()
    }

    /// With so many cells or slots for each kind.
    pub fn placeholders(&self, count: impl Fn(CacheKind) -> usize) -> Vec<KvCache> {
        let of = |CacheSpec { kind, shape, arrays }: &CacheSpec| match (
            kind,
            &Vec::from_iter(shape.sizes())[..],
        ) {
            (CacheKind::Full | CacheKind::Window(_), &[heads, width]) => {
                let make = if *arrays == 1 { KvCache::latent } else { KvCache::placeholder };
                make(shape![h = heads, s = count(*kind), hd = width; self.dtype])
            }
            _ => {
                let dims = [count(*kind).into()].into_iter().chain(shape.dims().iter().cloned());
                KvCache::recurrent(Shape::new(shape.dtype(), dims))
            }
        };
        self.specs.iter().map(of).collect()
    }

    /// Those of a lone sequence.
    pub fn whole(&self, context: usize) -> Vec<KvCache> {
        self.placeholders(|kind| if kind == CacheKind::Recurrent { 1 } else { context })
    }

    /// The kinds whose tables come after the input `pages`.
    fn further_kinds(&self) -> &[CacheKind] {
        &self.kinds[usize::from(self.kinds[0] != CacheKind::Recurrent)..]
    }

    /// The shapes of those tables, for `b` sequences and so many pages in a row.
    pub fn tables(&self, b: usize, row: usize) -> Vec<Shape> {
        let of = |&kind: &CacheKind| match kind {
            CacheKind::Recurrent => shape![b = b, slot = 2; i32],
            _ => shape![b = b, page = row; i32],
        };
        self.further_kinds().iter().map(of).collect()
    }

    /// Tells each layer's cache its window, and any table of its own.
    pub fn described(&self, caches: Vec<KvCache>, tables: &[Tensor]) -> Vec<KvCache> {
        let describe = |(cache, spec): (KvCache, &CacheSpec)| {
            let table = self.further_kinds().iter().zip(tables).filter(|it| *it.0 == spec.kind);
            let cache = table.fold(cache, |cache, it| cache.with_table(*it.1));
            if let CacheKind::Window(tokens) = spec.kind {
                cache.with_window(tokens)
            } else {
                cache
            }
        };
        caches.into_iter().zip(&self.specs).map(describe).collect()
    }

    /// The most tokens of one sequence in a cache for so many.
    pub fn longest(&self, tokens: usize) -> usize {
        if self.kinds[0] == CacheKind::Full { tokens } else { usize::MAX }
    }

    /// The sizes of cache to compile for, in tokens, where no card is known.
    ///
    /// The CPU's kernels touch only what is in use, so theirs is far larger than any memory. Other forms take time and room for all of it.
    pub fn sizes(
        &self,
        [context, batch, chunk]: [usize; 3],
        has_kernels: bool,
    ) -> Vec<(usize, MeantFor)> {
        let paged = self.specs.iter().filter(|it| it.kind != CacheKind::Recurrent);
        let bytes: usize = paged.map(|it| it.arrays * it.shape.len() * self.dtype.size()).sum();
        let within = |tokens: usize| {
            let wanted = (4 * batch).saturating_mul(context.next_multiple_of(PAGE));
            tokens.next_multiple_of(PAGE).min(wanted).min(Self::most_cells(&self.specs))
        };
        let units = |tokens| {
            self.kinds.iter().map(|it| it.units(tokens, [PAGE, batch, chunk])).sum::<usize>()
        };
        let small = within(((1 << 30) / bytes.max(1)).min(16_384).max(context.min(8192)));
        let sparse = within((256 << 30) / bytes.max(1));
        match has_kernels && units(sparse) > units(small) {
            true => vec![(small, MeantFor::Others), (sparse, MeantFor::CpuKernels)],
            false => vec![(small, MeantFor::All)],
        }
    }

    /// Those for a card that has so many bytes `free`: nearly all of them, and a quarter for one that is shared.
    pub fn card_sizes(&self, [context, batch, chunk]: [usize; 3], free: u64) -> Vec<usize> {
        let bytes = |tokens: usize| {
            let arrays =
                self.placeholders(|kind| Caches::count(kind, tokens, [batch, chunk])).tensors();
            arrays.iter().map(|it| it.shape().byte_size() as u64).sum::<u64>()
        };
        let most = (4 * batch * context.div_ceil(PAGE)).min(Self::most_cells(&self.specs) / PAGE);
        let within = |room: u64| {
            let fits = |pages: usize| pages <= most && bytes(pages * PAGE) <= room;
            PAGE * (0..20)
                .rev()
                .fold(0, |pages, bit| if fits(pages | 1 << bit) { pages | 1 << bit } else { pages })
        };
        let mut sizes = vec![within(free), within(free / 4)];
        sizes.retain(|&tokens| tokens >= chunk.min(most * PAGE));
        sizes.dedup_by_key(|tokens| bytes(*tokens));
        sizes
    }

    /// The cells or the slots of one kind in a cache for so many tokens, given the most sequences and the most tokens of a call.
    pub fn count(kind: CacheKind, tokens: usize, [batch, chunk]: [usize; 2]) -> usize {
        kind.units(tokens, [PAGE, batch, chunk])
            * if kind == CacheKind::Recurrent { 1 } else { PAGE }
    }

    /// The one size that was asked for.
    pub fn given_size(&self, tokens: usize, has_batches: bool) -> Result<usize> {
        let most = Self::most_cells(&self.specs);
        if !has_batches {
            Err(Error::Invalid("a shared cache's size does not apply without batches".into()))
        } else if !(1..=most).contains(&tokens) {
            Err(Error::Invalid(format!(
                "the shared cache is to hold {tokens} tokens, but must hold from 1 to {most}"
            )))
        } else {
            Ok(tokens.next_multiple_of(PAGE))
        }
    }
}
