//! Choosing tokens on an accelerator, through the entry `sample`.

use zmlc_runtime::{Array, LoadedArtifact, PlatformKind, Value, internal::runs_as, shape};

use crate::{Error, Result};

const ENTRY: &str = "sample";
/// The largest top-k that the entry takes.
pub const MOST_CANDIDATES: usize = 64;

/// One row of the entry's settings: the temperature, top-k, top-p, min-p, and a random number from 0 to 1.
pub(crate) type Draw = [f32; 5];
pub(crate) const GREEDY: Draw = [1.0, 1.0, 1.0, 0.0, 0.0];

pub(crate) struct Chooser(LoadedArtifact);

impl Chooser {
    /// The CPU has no use for one, since its scores need no download.
    pub fn of(model: &LoadedArtifact) -> Option<Chooser> {
        let suits = runs_as(model) != PlatformKind::Cpu && model.artifact().entry(ENTRY).is_ok();
        suits.then(|| Chooser(model.clone()))
    }

    /// Starts on a token for each row of `logits`. Rows that are not among `draws` are greedy.
    pub fn launch(
        &self,
        logits: &Value,
        draws: impl IntoIterator<Item = (usize, Draw)>,
    ) -> Result<Value> {
        let scores = logits.buffer()?.shape();
        let mut rows = vec![GREEDY; scores.len() / scores.dim(-1)?];
        draws.into_iter().for_each(|(row, draw)| rows[row] = draw);
        let settings = Array::new(shape![rows.len(), GREEDY.len(); f32], rows.as_flattened())?;
        let entry = self.0.entry_for(ENTRY, &[scores.clone(), settings.shape().clone()])?;
        Ok(entry.launch((logits, settings))?.detach()?)
    }
}

/// One of the entry's results.
pub(crate) fn token(id: i32) -> Result<u32> {
    id.try_into().map_err(|_| Error::NotFinite)
}
