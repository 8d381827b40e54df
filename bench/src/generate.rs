//! A language model's artifact, driven through its `generate` entry.

use anyhow::{Context, Result};
use serde_json::json;
use zmlc::{Array, Artifact, LoadedArtifact, Platform, Shape, Value, shape};

use crate::language::LanguageModel;

pub struct Generate {
    model: LoadedArtifact,
    /// The inputs of each bucket: the ids, the start, the length and the cache's parts.
    buckets: Vec<Vec<Shape>>,
    cache: Option<Value>,
    len: usize,
    logits: Option<Array>,
}

impl Generate {
    pub fn open(path: &str) -> Result<Generate> {
        let artifact = Artifact::open(path)?;
        let buckets = artifact
            .entry("generate")?
            .buckets()
            .map(|bucket| bucket.signature().inputs().map(|input| input.shape.clone()).collect())
            .collect();
        let model = artifact.load(&Platform::cpu()?);
        Ok(Generate { model, buckets, cache: None, len: 0, logits: None })
    }
}

impl LanguageModel for Generate {
    fn truncate(&mut self, len: usize) {
        self.len = len;
    }

    fn feed(&mut self, mut ids: &[i32]) -> Result<&[f32]> {
        loop {
            let fitting = self.buckets.iter().filter(|inputs| inputs[0].len() <= ids.len());
            let inputs = fitting.max_by_key(|inputs| inputs[0].len()).context("no bucket fits")?;
            let (step, size) = (self.model.entry_for("generate", inputs)?, inputs[0].len());
            let chunk = Array::new(shape![size; i32], &ids[..size])?;
            let cache = self.cache.take().map_or_else(|| step.zeros("cache"), Ok)?;
            let [logits, cache] =
                step.call((chunk, self.len as i32, size as i32, cache))?.unpack()?;
            (self.cache, self.len, ids) = (Some(cache), self.len + size, &ids[size..]);
            if ids.is_empty() {
                return Ok(self.logits.insert(logits.to_array()?).as_slice()?);
            }
        }
    }

    /// The entry gives only its last logits, so this takes a call for each token.
    fn feed_each(&mut self, ids: &[i32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        for (at, &id) in ids.iter().enumerate() {
            visit(at, self.feed(&[id])?);
        }
        Ok(())
    }

    fn sizes(&self) -> serde_json::Value {
        let of = |it: &Shape| it.byte_size() / it.dims()[1].size();
        json!({ "bytes_per_token": self.buckets[0][3..].iter().map(of).sum::<usize>() })
    }
}
