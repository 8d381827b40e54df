use std::sync::Arc;

use serde::Deserialize;
use zmlc_runtime::{Array, LoadedArtifact, shape};

use crate::{
    Error, Result,
    buckets::{Task, next_bucket},
    tokenizer::Tokenizer,
};

/// A sentence-embedding model. Clones share it.
#[derive(Clone)]
pub struct Embedder(Arc<Shared>);

struct Shared {
    task: Task,
    tokenizer: Tokenizer,
    settings: Settings,
    max_length: usize,
}

/// The asset `embed.json`.
#[derive(Deserialize)]
struct Settings {
    vocabulary: usize,
    #[serde(default)]
    lowercase: bool,
}

impl Embedder {
    /// Reads the tokenizer and the settings. Programs load when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Embedder> {
        let (task, settings) = Task::open(model, "embed", "an embedding model", 2)?;
        let max_length = task.id_sizes().map(|sizes| sizes[1]).max().unwrap_or_default();
        Ok(Embedder(Arc::new(Shared {
            tokenizer: Tokenizer::load(model.artifact(), Some(max_length))?,
            task,
            settings,
            max_length,
        })))
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.0.task.id_sizes().try_for_each(|sizes| self.run(sizes[0], sizes[1], &[&[0]]).map(drop))
    }

    /// The length of each embedding.
    pub fn dimension(&self) -> usize {
        self.0.task.width()
    }

    /// The number of tokens, special ones included, at which a text is cut off.
    pub fn max_length(&self) -> usize {
        self.0.max_length
    }

    /// The tokens that the model sees of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Shared { tokenizer, settings, .. } = &*self.0;
        let ids = if settings.lowercase {
            tokenizer.encode(&text.to_lowercase(), true)
        } else {
            tokenizer.encode(text, true)
        }?;
        match ids.iter().find(|&&id| id as usize >= settings.vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary: settings.vocabulary }),
            None => Ok(ids),
        }
    }

    /// One embedding for each text, in order. Any number of texts is split into the model's batches, by length.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let texts: Vec<Vec<u32>> =
            texts.into_iter().map(|text| self.encode(text.as_ref())).collect::<Result<_>>()?;
        let buckets: Vec<Vec<usize>> = self.0.task.id_sizes().collect();
        let length_for = |text: usize| {
            buckets.iter().map(|sizes| sizes[1]).filter(|&length| length >= texts[text].len()).min()
        };
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&text| texts[text].len());

        let mut embeddings = vec![Vec::new(); texts.len()];
        for mut group in order.chunk_by(|&a, &b| length_for(a) == length_for(b)) {
            let length = length_for(group[0]).unwrap_or(self.0.max_length);
            let batches = buckets.iter().filter(|sizes| sizes[1] == length).map(|sizes| sizes[0]);
            while let Some(batch) =
                next_bucket(batches.clone(), group.len(), 2).filter(|_| !group.is_empty())
            {
                let now;
                (now, group) = group.split_at(batch.min(group.len()));
                let rows = self.run(
                    batch,
                    length,
                    &now.iter().map(|&text| &texts[text][..]).collect::<Vec<_>>(),
                )?;
                for (&text, row) in now.iter().zip(rows.as_slice::<f32>()?.chunks(self.dimension()))
                {
                    embeddings[text] = row.to_vec();
                }
            }
        }
        Ok(embeddings)
    }

    fn run(&self, batch: usize, length: usize, texts: &[&[u32]]) -> Result<Array> {
        let (mut ids, mut lengths) = (vec![0u32; batch * length], vec![1usize; batch]);
        for ((row, count), text) in ids.chunks_mut(length).zip(&mut lengths).zip(texts) {
            row[..text.len()].copy_from_slice(text);
            *count = text.len();
        }
        let inputs = (
            Array::from_scalars(shape![batch, length; i32], ids)?,
            Array::from_scalars(shape![batch; i32], lengths)?,
        );
        Ok(self.0.task.executable(&[batch, length])?.call(inputs)?.to_array()?)
    }
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Embedder").field("dimension", &self.dimension()).finish_non_exhaustive()
    }
}
