use std::fmt;

use serde::Deserialize;
use zmlc_runtime::LoadedArtifact;
use zmlc_text::{Candidates, Embedder};

use super::{Image, ImageEmbedder};
use crate::{Error, Label, Result};

/// Labels images by how near they are to texts, with a model that embeds both. Clones share it.
#[derive(Clone)]
pub struct ZeroShotClassifier {
    images: ImageEmbedder,
    candidates: Candidates,
    /// One for each of those, of length 1.
    texts: Vec<Vec<f32>>,
    comparison: Comparison,
}

#[derive(Deserialize)]
struct Settings {
    comparison: Option<Comparison>,
}

/// What makes a logit of a cosine. With a bias, each label is scored on its own.
#[derive(Clone, Copy, Deserialize)]
struct Comparison {
    scale: f32,
    bias: Option<f32>,
}

fn unit(vector: Vec<f32>) -> Vec<f32> {
    let length = vector.iter().map(|it| it * it).sum::<f32>().sqrt();
    vector.into_iter().map(|it| it / length).collect()
}

impl ZeroShotClassifier {
    /// Embeds the `candidates`.
    pub fn new(model: &LoadedArtifact, candidates: &Candidates) -> Result<ZeroShotClassifier> {
        let images = ImageEmbedder::new(model)?;
        let comparison = images.0.task.settings::<Settings>()?.comparison.ok_or_else(|| {
            Error::Invalid("the model embeds images, but no texts to compare them with".into())
        })?;
        if candidates.are_independent() && comparison.bias.is_none() {
            return Err(Error::Invalid(
                "the model only compares labels with each other, and cannot score one on its own"
                    .into(),
            ));
        }
        let texts = Embedder::new(model)?
            .embed(candidates.sentences("This is a photo of {}.")?)?
            .into_iter()
            .map(unit)
            .collect();
        Ok(ZeroShotClassifier { images, candidates: candidates.clone(), texts, comparison })
    }

    /// The most images that one call takes.
    pub fn largest_batch(&self) -> usize {
        self.images.largest_batch()
    }

    /// For each image, every label, the best first.
    pub fn classify<'a>(
        &self,
        images: impl IntoIterator<Item = &'a Image>,
    ) -> Result<Vec<Vec<Label>>> {
        let Comparison { scale, bias } = self.comparison;
        let ranked = |image: Vec<f32>| {
            let logit = |text: &Vec<f32>| {
                scale * text.iter().zip(&image).map(|(a, b)| a * b).sum::<f32>()
                    + bias.unwrap_or(0.0)
            };
            Ok(self
                .candidates
                .ranked(&Vec::from_iter(self.texts.iter().map(logit)), bias.is_some())?)
        };
        self.images.embed(images)?.into_iter().map(unit).map(ranked).collect()
    }
}

impl fmt::Debug for ZeroShotClassifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ZeroShotClassifier")
            .field("candidates", &self.candidates)
            .finish_non_exhaustive()
    }
}
