//! Who holds which part of a model's caches, and how much there may be.

pub(super) mod capacity;
mod pool;
pub(super) mod tree;

use std::sync::Arc;

use zmlc_runtime::Value;

use crate::images::Placed;

/// What a decoder attends to beside its own tokens.
#[derive(Clone, Default)]
pub(super) enum Source {
    #[default]
    None,
    /// A prompt, which the entry `encode` reads.
    Tokens(Arc<[u32]>),
    /// What an encoder has made already.
    Encoded(Arc<Value>),
}

impl PartialEq for Source {
    fn eq(&self, other: &Source) -> bool {
        match (self, other) {
            (Source::None, Source::None) => true,
            (Source::Tokens(a), Source::Tokens(b)) => a == b,
            (Source::Encoded(a), Source::Encoded(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

/// Only sequences of the same scope reuse each other's tokens.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Scope {
    pub salts: Arc<[String]>,
    /// LongRoPE gives the tokens of a long text other keys.
    pub long: bool,
    pub source: Source,
    /// The first token and the digest of each tile of its images, in order.
    pub tiles: Arc<[(usize, [u8; 32])]>,
}

impl Scope {
    /// Whether the same tokens before `end` mean the same in both.
    pub fn agrees_before(&self, other: &Scope, end: usize) -> bool {
        let [ours, theirs] =
            [self, other].map(|it| &it.tiles[..it.tiles.partition_point(|tile| tile.0 < end)]);
        (&self.salts, self.long, &self.source, ours)
            == (&other.salts, other.long, &other.source, theirs)
    }
}

/// A sequence that asks for a place.
#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    /// The prompt, then the new tokens so far.
    pub ids: &'a [u32],
    pub prompt_len: usize,
    pub scope: &'a Scope,
    pub images: Option<&'a Arc<[Placed]>>,
}

/// Which of a sequence's tokens a later one may reuse.
#[derive(Clone, Copy)]
pub(super) enum Reuse {
    All,
    /// Only a prompt's whole chunks of this size. Those get the same values in every prompt that starts with them.
    Chunks(usize),
}

impl Reuse {
    /// How many tokens of a sequence are kept for others.
    pub fn kept(self, prompt_len: usize) -> usize {
        match self {
            Reuse::All => usize::MAX,
            Reuse::Chunks(size) => (prompt_len - 1) / size * size,
        }
    }

    /// How many of so many matching tokens are reused.
    pub fn of(self, known: usize) -> usize {
        match self {
            Reuse::All => known,
            Reuse::Chunks(size) => known / size * size,
        }
    }
}

/// How many tokens two sequences start with alike.
pub(super) fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
