use std::{borrow::Cow, cmp::Reverse, sync::Arc};

use serde::Deserialize;
use zmlc_runtime::{Array, LoadedArtifact, shape};

use crate::{Error, Result, Tokenizer, buckets::Task};

/// What a call costs beside its tokens, in tokens.
const OVERHEAD: usize = 12;

/// A sentence-embedding model. Clones share it.
#[derive(Clone)]
pub struct Embedder(Arc<Shared>);

struct Shared {
    task: Task,
    tokenizer: Tokenizer,
    settings: Settings,
    max_length: usize,
}

/// A bucket's index, with its batch size and its length.
type Bucket = (usize, [usize; 2]);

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
        let task = Task::open(model, "embed", "an embedding model", [2, 2])?;
        let settings = task.settings()?;
        let max_length = task.id_sizes().map(|sizes| sizes[1]).max().unwrap_or_default();
        Ok(Embedder(Arc::new(Shared {
            tokenizer: Tokenizer::from_artifact(model.artifact())?.truncating(max_length)?,
            task,
            settings,
            max_length,
        })))
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.buckets().try_for_each(|bucket| self.run(bucket, &[&[0]]).map(drop))
    }

    /// The length of each embedding.
    pub fn dimension(&self) -> usize {
        self.0.task.width()
    }

    /// The number of tokens, special ones included, at which a text is cut off.
    pub fn max_length(&self) -> usize {
        self.0.max_length
    }

    /// The tokens that the model sees of `text`. A long text is not read to its end.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Shared { tokenizer, settings, max_length, .. } = &*self.0;
        let text = if settings.lowercase { Cow::Owned(text.to_lowercase()) } else { text.into() };
        let ids = tokenizer.encode(tokenizer.enough(&text, None, *max_length)?)?;
        self.check_ids(&ids).map(|()| ids)
    }

    /// Whether [`embed_ids`](Self::embed_ids) takes these tokens as a text.
    pub fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let (vocabulary, context) = (self.0.settings.vocabulary, self.0.max_length);
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary }),
            None if ids.len() > context => Err(Error::PromptTooLong { tokens: ids.len(), context }),
            None => Ok(()),
        }
    }

    /// One embedding for each text, in order. Any number of texts is split into the model's batches, by length.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let texts = texts.into_iter().map(|text| self.encode(text.as_ref()));
        self.embed_ids(&texts.collect::<Result<Vec<_>>>()?)
    }

    /// [`embed`](Self::embed) for texts that have been [encoded](Self::encode).
    pub fn embed_ids(&self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        let mut texts: Vec<(&[u32], usize)> = texts.iter().map(AsRef::as_ref).zip(0..).collect();
        texts.iter().try_for_each(|text| self.check_ids(text.0))?;
        texts.sort_by_key(|text| Reverse(text.0.len()));
        let (texts, places): (Vec<_>, Vec<_>) = texts.into_iter().unzip();

        let (mut embeddings, mut done) = (vec![Vec::new(); texts.len()], 0);
        while let rest @ [longest, ..] = &texts[done..] {
            // Of the buckets that hold the longest text, the one whose work is least wasted.
            let yield_of = |&(_, [batch, length]): &Bucket| {
                let tokens: usize = rest.iter().take(batch).map(|text| text.len()).sum();
                tokens as f64 / (batch * length + OVERHEAD) as f64
            };
            let fitting = self.buckets().filter(|(_, [_, length])| *length >= longest.len());
            let bucket = fitting.max_by(|a, b| yield_of(a).total_cmp(&yield_of(b)));
            let bucket @ (_, [batch, _]) = bucket.expect("the lengths were checked");
            let now = &rest[..batch.min(rest.len())];
            let rows = self.run(bucket, now)?;
            for row in rows.as_slice::<f32>()?.chunks(self.dimension()).take(now.len()) {
                embeddings[places[done]] = row.to_vec();
                done += 1;
            }
        }
        Ok(embeddings)
    }

    fn buckets(&self) -> impl Iterator<Item = Bucket> {
        self.0.task.id_sizes().map(|sizes| [sizes[0], sizes[1]]).enumerate()
    }

    fn run(&self, (index, [batch, length]): Bucket, texts: &[&[u32]]) -> Result<Array> {
        let (mut ids, mut lengths) = (vec![0u32; batch * length], vec![1usize; batch]);
        for ((row, count), text) in ids.chunks_mut(length).zip(&mut lengths).zip(texts) {
            row[..text.len()].copy_from_slice(text);
            *count = text.len();
        }
        let inputs = (
            Array::from_scalars(shape![batch, length; i32], ids)?,
            Array::from_scalars(shape![batch; i32], lengths)?,
        );
        Ok(self.0.task.executable(index)?.call(inputs)?.to_array()?)
    }
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Embedder").field("dimension", &self.dimension()).finish_non_exhaustive()
    }
}
