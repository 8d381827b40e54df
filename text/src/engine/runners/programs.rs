//! The buckets of one entry, which are loaded when they are first called.

use std::time::{Duration, Instant};

use zmlc_runtime::{
    Executable, LoadedArtifact, PlatformKind, Role, Shape, Signature, internal::runs_as,
};

use crate::Result;

pub(super) struct Programs {
    model: LoadedArtifact,
    entry: String,
    buckets: Vec<(Vec<Shape>, Option<Executable>)>,
    pub loading: Duration,
}

impl Programs {
    pub fn new<'a>(
        model: &LoadedArtifact,
        entry: &str,
        buckets: impl IntoIterator<Item = &'a Signature>,
    ) -> Programs {
        let unloaded = |it: &Signature| (it.inputs().map(|it| it.shape.clone()).collect(), None);
        let buckets = buckets.into_iter().map(unloaded).collect();
        Programs { model: model.clone(), entry: entry.into(), buckets, loading: Duration::ZERO }
    }

    /// The length of each one's ids.
    pub fn tokens(&self) -> impl Iterator<Item = usize> + Clone {
        self.buckets.iter().map(|it| it.0[0].len())
    }

    pub fn is_loaded(&self, bucket: usize) -> bool {
        self.buckets[bucket].1.is_some()
    }

    pub fn get(&mut self, bucket: usize) -> Result<&Executable> {
        let (inputs, slot) = &mut self.buckets[bucket];
        if let Some(loaded) = slot {
            return Ok(loaded);
        }
        let start = Instant::now();
        let loaded = slot.insert(self.model.entry_for(&self.entry, inputs)?);
        self.loading += start.elapsed();
        Ok(loaded)
    }

    /// Loads all that are missing. An accelerator's driver assembles each one's kernels, so they get a thread each.
    pub fn load_all(&mut self) -> Result<()> {
        let load = |inputs: &[Shape]| self.model.entry_for(&self.entry, inputs).map(drop);
        if runs_as(&self.model) != PlatformKind::Cpu {
            std::thread::scope(|scope| {
                self.buckets.iter().for_each(|it| drop(scope.spawn(|| load(&it.0))))
            });
        }
        (0..self.buckets.len()).try_for_each(|bucket| self.get(bucket).map(drop))
    }

    /// Loads the smallest that is missing and whose length is `wanted`. One that fails does so again, and is reported, when it is needed.
    pub fn preload(&mut self, wanted: impl Fn(usize) -> bool) -> bool {
        let missing =
            self.tokens().zip(0..).filter(|it| wanted(it.0) && !self.is_loaded(it.1)).min();
        missing.is_some_and(|(_, bucket)| self.get(bucket).is_ok())
    }
}

/// The arrays of its input `cache`.
pub(super) fn cache_arrays(signature: &Signature) -> impl Iterator<Item = &Shape> {
    signature.inputs().filter(|it| it.role == Role::Donated).map(|it| &it.shape)
}

pub(super) fn cache_bytes(signature: &Signature) -> u64 {
    cache_arrays(signature).map(|it| it.byte_size() as u64).sum()
}
