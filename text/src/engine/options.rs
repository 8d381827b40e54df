use std::{
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use super::{Generator, model::Model};

/// How many generations an [`Engine`](crate::Engine) or a [`Generator`] takes, and what it may use for them.
#[derive(Debug, Clone)]
pub struct EngineOptions {
    pub(super) parallel: Option<usize>,
    pub(super) queue: usize,
    pub(super) cache_memory: Option<u64>,
    pub(super) draft: Option<Arc<Model>>,
}

// The options only hand the draft on.
impl UnwindSafe for EngineOptions {}
impl RefUnwindSafe for EngineOptions {}

impl Default for EngineOptions {
    fn default() -> Self {
        EngineOptions { parallel: None, queue: 64, cache_memory: None, draft: None }
    }
}

impl EngineOptions {
    /// The most that run at once. A decoder's cannot pass its largest batch, which is the default.
    ///
    /// With an artifact that has no batched entry, each has a whole cache of its own and they take turns. The default is then 4.
    pub fn parallel(self, count: usize) -> Self {
        Self { parallel: Some(count), ..self }
    }

    /// The most that wait beside those in an [`Engine`](crate::Engine). The default is 64.
    pub fn queue(self, count: usize) -> Self {
        Self { queue: count, ..self }
    }

    /// The most bytes for the cache. The default is half of the host's free memory, or most of an accelerator's.
    pub fn cache_memory(self, bytes: u64) -> Self {
        Self { cache_memory: Some(bytes), ..self }
    }

    /// A smaller model with the same tokens, which guesses the next ones so that each step can check several.
    pub fn draft(self, draft: &Generator) -> Self {
        Self { draft: Some(draft.model().clone()), ..self }
    }
}
