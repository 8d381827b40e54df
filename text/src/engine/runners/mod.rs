//! Calling a model's entries for the sequences of one step.

mod images;
mod paged;
mod programs;
mod whole;

use std::time::Duration;

use zmlc_runtime::{LoadedArtifact, Value};

use self::{paged::Paged, whole::Whole};
use super::cache::{Text, capacity::Budget};
use crate::{GenerateSettings, Result};

/// The most rows of a call whose logits do not depend on that number, on the CPU.
pub(super) const MOST_CHECKED: usize = 16;

/// Names a sequence while it has a place.
pub(super) type Key = u64;

/// A sequence's next tokens. Parts with the same key follow each other, and then have one token each.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub key: Key,
    pub ids: &'a [u32],
}

/// What one call of the model did.
pub(super) struct Call {
    pub logits: Value,
    /// For each of their first rows, the index of its part, and how many of that one's tokens were read.
    pub rows: Vec<(usize, usize)>,
}

#[derive(Clone)]
pub(super) struct Limits {
    /// The most sequences that run at once.
    pub parallel: usize,
    /// The unread tokens that keep one step busy.
    pub chunk: usize,
    /// The most tokens that one sequence can have in the cache.
    pub longest: usize,
    /// The numbers of rows in which drafts can be checked, ascending.
    pub widths: Vec<usize>,
    /// Whether a token's logits are the same to the bit in all of those.
    pub is_exact: bool,
}

/// What a runner is opened with.
#[derive(Clone, Copy)]
pub(super) struct Setup<'a> {
    pub model: &'a LoadedArtifact,
    /// The entry for one sequence.
    pub entry: &'static str,
    pub settings: &'a GenerateSettings,
    pub budget: Budget,
    pub parallel: Option<usize>,
    /// Whether each prompt is read as if it were alone in an empty cache, so that its result depends on nothing else.
    pub is_repeatable: bool,
}

/// A model's programs and its cache. Tokens are first written, and then either committed or taken back.
pub(super) trait Runner: Send {
    fn limits(&self) -> &Limits;

    /// Loads one more of the programs that a lone caller is likely to need. False once there is none.
    fn preload(&mut self) -> bool;

    /// Runs every program once, and gives the logits of each.
    fn warm_up(&mut self) -> Result<Vec<Value>>;

    /// Whether the program for one of its [widths](Limits::widths) is ready.
    fn is_loaded(&self, width: usize) -> bool;

    /// The time that it has spent on loading programs.
    fn loading(&self) -> Duration;

    /// Gives a text a place, and says how many of its tokens the cache has already, which is never all. It is `None` if
    /// `others` running sequences would have no room to grow, which it cannot be without others.
    fn admit(&mut self, key: Key, text: Text<'_>, others: usize) -> Option<usize>;

    /// Makes room for a step that goes toward `len` tokens in so many parts. False if there is none.
    fn grow(&mut self, key: Key, len: usize, parts: usize) -> bool;

    /// Writes at least one token of each part.
    fn run(&mut self, parts: &[Part<'_>]) -> Result<Vec<Call>>;

    /// Queues a call whose tokens are on the device and perhaps not chosen yet, one for each key. Gives their logits,
    /// or `None` if it has no program for just those.
    fn run_ahead(&mut self, keys: &[Key], ids: &Value) -> Result<Option<Value>>;

    /// Reads a token at `position` for each beam of a sequence, which sees the cells that come with it. Gives their logits.
    fn run_beams(
        &mut self,
        _key: Key,
        _position: usize,
        _rows: &[(u32, Vec<usize>)],
    ) -> Result<Value> {
        Err(crate::Error::Engine("only an encoder-decoder searches with beams".into()))
    }

    /// Makes the next written tokens final.
    fn commit(&mut self, key: Key, ids: &[u32]);

    /// Takes back the written tokens that are not final.
    fn rewind(&mut self, key: Key);

    /// Frees a place. What it holds stays in the cache until the room is needed.
    fn release(&mut self, key: Key);

    /// Forgets every sequence, and all that the cache holds.
    fn reset(&mut self);
}

/// It loads no program yet.
pub(super) fn open(setup: Setup<'_>) -> Result<Box<dyn Runner>> {
    Ok(match setup.model.artifact().entry(paged::ENTRY) {
        Ok(_) => Box::new(Paged::new(setup)?),
        Err(_) => Box::new(Whole::new(setup)?),
    })
}
