//! Which tensor a name stands for, since two files may have the same names.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

/// Tells tensors apart within one process, without reading them. It lasts through renaming, and is
/// the same when a file is opened again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightId {
    /// Shared by all the tensors of one file, or of one set of arrays.
    pub file: u64,
    /// Its own.
    pub tensor: u64,
}

static HELD: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

impl WeightId {
    /// That of a tensor that no other is known to equal.
    pub(crate) fn fresh() -> WeightId {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        WeightId::of_file(COUNT.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn of_file(identity: impl Hash) -> WeightId {
        let mut hasher = DefaultHasher::new();
        identity.hash(&mut hasher);
        WeightId { file: hasher.finish(), tensor: hasher.finish() }
    }

    /// That of a part of it, or of something that is made from it.
    pub(crate) fn derived(self, how: impl Hash) -> WeightId {
        WeightId { tensor: WeightId::of_file((self.tensor, how)).tensor, ..self }
    }

    /// Notes that a model was loaded from this tensor.
    pub fn hold(self) {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).insert(self.tensor);
    }

    /// Whether a model was loaded from it, so that a program may ask for this very tensor.
    pub fn is_held(self) -> bool {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).contains(&self.tensor)
    }
}
