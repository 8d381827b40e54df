//! Finding a task's entry in an artifact, and choosing among its buckets.

use serde::de::DeserializeOwned;
use zmlc_runtime::{Executable, LoadedArtifact, Shape, Signature};

use crate::{Error, Result};

/// An entry whose first input is token ids, or pixels.
pub struct Task {
    pub(crate) model: LoadedArtifact,
    pub(crate) name: &'static str,
    expected: &'static str,
    /// Those of its buckets.
    pub signatures: Vec<Signature>,
}

impl Task {
    /// `expected` says what kind of model has this entry, and `ranks` are those of its ids and its first output.
    pub fn open(
        model: &LoadedArtifact,
        name: &'static str,
        expected: &'static str,
        ranks: [usize; 2],
    ) -> Result<Task> {
        let wrong = |reason: String| Error::WrongModel { expected, reason };
        let entry = model.artifact().entry(name).map_err(|error| wrong(error.to_string()))?;
        let signatures: Vec<Signature> =
            entry.buckets().map(|bucket| bucket.signature().clone()).collect();
        let fits = |signature: &Signature| {
            let ids = signature
                .inputs()
                .next()
                .is_some_and(|ids| ids.shape.rank() == ranks[0] && !ids.shape.is_empty());
            ids && signature
                .outputs()
                .first()
                .is_some_and(|output| output.shape.rank() == ranks[1] && !output.shape.is_empty())
        };
        if !signatures.iter().all(fits) {
            return Err(wrong(format!("its entry `{name}` has another signature")));
        }
        Ok(Task { model: model.clone(), name, expected, signatures })
    }

    /// The asset of the entry's name that describes it.
    pub fn settings<S: DeserializeOwned>(&self) -> Result<S> {
        let (name, expected) = (format!("{}.json", self.name), self.expected);
        serde_json::from_slice(&self.model.artifact().asset(&name)?).map_err(|error| {
            Error::WrongModel { expected, reason: format!("its {name} is unreadable ({error})") }
        })
    }

    /// Each bucket's sizes of ids.
    pub fn id_sizes(&self) -> impl Iterator<Item = Vec<usize>> {
        self.signatures
            .iter()
            .filter_map(|signature| signature.inputs().next())
            .map(|ids| ids.shape.sizes().collect())
    }

    /// The size of the last axis of the first output.
    pub fn width(&self) -> usize {
        self.signatures[0].outputs()[0].shape.dim(-1).unwrap_or_default()
    }

    /// Runs `slow` on a thread of its own, and loads buckets, the smallest first, until it is done.
    pub fn loading_meanwhile<R: Send>(&self, slow: impl Fn() -> R + Sync) -> R {
        meanwhile(&self.model, slow, self.loader())
    }

    /// Each call loads the next larger bucket. One that fails here does so again, and is reported, when it is needed.
    pub fn loader(&self) -> impl FnMut() -> bool {
        let mut buckets: Vec<(Vec<usize>, usize)> = self.id_sizes().zip(0..).collect();
        buckets.sort_by(|a, b| b.cmp(a));
        move || buckets.pop().is_some_and(|bucket| self.executable(bucket.1).is_ok())
    }

    /// Loads the bucket with this index, if it is not loaded yet.
    pub fn executable(&self, bucket: usize) -> Result<Executable> {
        let inputs: Vec<Shape> =
            self.signatures[bucket].inputs().map(|it| it.shape.clone()).collect();
        Ok(self.model.entry_for(self.name, &inputs)?)
    }
}

/// Runs `slow` on a thread of its own, and `load` again and again until that is done or gives false.
pub(crate) fn meanwhile<R: Send>(
    model: &LoadedArtifact,
    slow: impl Fn() -> R + Sync,
    mut load: impl FnMut() -> bool,
) -> R {
    std::thread::scope(|scope| {
        let spare = model.platform().threads() > 1;
        let Some(Ok(thread)) =
            spare.then(|| std::thread::Builder::new().spawn_scoped(scope, &slow))
        else {
            return slow();
        };
        while !thread.is_finished() && load() {}
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The bucket in which to do the next part of `remaining` items. A call has a fixed cost of several
/// items, so one that is padded to `waste` times its content still beats many small ones.
pub(crate) fn next_bucket(
    sizes: impl Iterator<Item = usize> + Clone,
    remaining: usize,
    waste: usize,
) -> Option<usize> {
    let covering = sizes.clone().filter(|&size| size >= remaining).min();
    let full = sizes.filter(|&size| size <= remaining).max();
    covering.filter(|&size| size <= remaining.saturating_mul(waste)).or(full).or(covering)
}

#[test]
fn work_is_padded_only_when_little_is_wasted() {
    let next = |remaining| next_bucket([1, 8, 64].into_iter(), remaining, 2);
    assert_eq!([1, 3, 4, 9, 40, 100].map(next), [1, 1, 8, 8, 64, 64].map(Some));
    assert_eq!(next_bucket([8].into_iter(), 1, 2), Some(8));
}
