//! Models that look at images.

mod decode;
mod detect;
mod prepare;
mod resize;
mod tiles;
mod zero_shot;

use std::{fmt, sync::Arc};

use zmlc_runtime::{Array, LoadedArtifact, shape};
use zmlc_text::internal::{Classes, Task};

use self::prepare::Preparation;
pub use self::{
    decode::Image,
    detect::{Detection, Detector},
    zero_shot::ZeroShotClassifier,
};
use crate::{Label, Result};

/// An entry that gives a row for each image.
struct Network {
    task: Task,
    preparation: Preparation,
    /// The channels, the height and the width.
    sizes: [usize; 3],
}

impl Network {
    fn new(model: &LoadedArtifact, name: &'static str, expected: &'static str) -> Result<Network> {
        let task = Task::open(model, name, expected, [4, 2])?;
        let sizes = task.id_sizes().next().map_or([0; 3], |sizes| [sizes[1], sizes[2], sizes[3]]);
        Ok(Network { preparation: task.settings()?, task, sizes })
    }

    fn batches(&self) -> impl Iterator<Item = (usize, usize)> {
        self.task.id_sizes().map(|sizes| sizes[0]).zip(0..)
    }

    /// With room for `batch` images.
    fn pixels(&self, images: &[&Image], batch: usize) -> Result<Array> {
        let ([channels, height, width], mut values) = (self.sizes, Vec::new());
        images
            .iter()
            .try_for_each(|image| self.preparation.apply(image, self.sizes, &mut values))?;
        values.resize(batch * channels * height * width, 0.0);
        Ok(Array::new(shape![batch, channels, height, width; f32], &values)?)
    }

    fn run<'a>(&self, images: impl IntoIterator<Item = &'a Image>) -> Result<Vec<Vec<f32>>> {
        let (images, mut rows) = (Vec::from_iter(images), Vec::new());
        while let rest @ [_, ..] = &images[rows.len()..] {
            let full = self.batches().filter(|it| it.0 <= rest.len()).max();
            let (batch, bucket) = full.or(self.batches().min()).unwrap_or_default();
            let now = &rest[..batch.min(rest.len())];
            let result =
                self.task.executable(bucket)?.call(self.pixels(now, batch)?)?.to_vec::<f32>()?;
            rows.extend(result.chunks(self.task.width()).take(now.len()).map(<[f32]>::to_vec));
        }
        Ok(rows)
    }
}

/// An image classifier, with the preprocessing of the folder that it came from. Clones share it.
#[derive(Clone)]
pub struct ImageClassifier(Arc<(Network, Classes)>);

impl ImageClassifier {
    /// Reads the settings. Programs load when first used.
    pub fn new(model: &LoadedArtifact) -> Result<ImageClassifier> {
        let network = Network::new(model, "classify", "an image classifier")?;
        let classes = network.task.settings()?;
        Ok(ImageClassifier(Arc::new((network, classes))))
    }

    /// The most images that one call takes.
    pub fn largest_batch(&self) -> usize {
        self.0.0.batches().max().unwrap_or_default().0
    }

    /// What the model sees of an image, as `f32[1, channels, height, width]`.
    pub fn pixel_values(&self, image: &Image) -> Result<Array> {
        self.0.0.pixels(&[image], 1)
    }

    /// For each image, every label, the best first.
    pub fn classify<'a>(
        &self,
        images: impl IntoIterator<Item = &'a Image>,
    ) -> Result<Vec<Vec<Label>>> {
        self.0.0.run(images)?.iter().map(|logits| Ok(self.0.1.ranked(logits)?)).collect()
    }
}

/// A model that gives a vector for an image, with the preprocessing of the folder that it came from. Clones share it.
#[derive(Clone)]
pub struct ImageEmbedder(Arc<Network>);

impl ImageEmbedder {
    /// Reads the settings. Programs load when first used.
    pub fn new(model: &LoadedArtifact) -> Result<ImageEmbedder> {
        let name =
            if model.artifact().entry("embed_images").is_ok() { "embed_images" } else { "embed" };
        Ok(ImageEmbedder(Network::new(model, name, "an embedding model for images")?.into()))
    }

    /// The length of each embedding.
    pub fn dimension(&self) -> usize {
        self.0.task.width()
    }

    /// The most images that one call takes.
    pub fn largest_batch(&self) -> usize {
        self.0.batches().max().unwrap_or_default().0
    }

    /// What the model sees of an image, as `f32[1, channels, height, width]`.
    pub fn pixel_values(&self, image: &Image) -> Result<Array> {
        self.0.pixels(&[image], 1)
    }

    /// One embedding for each image, in order.
    pub fn embed<'a>(&self, images: impl IntoIterator<Item = &'a Image>) -> Result<Vec<Vec<f32>>> {
        self.0.run(images)
    }
}

impl fmt::Debug for ImageClassifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageClassifier").field("input", &self.0.0.sizes).finish_non_exhaustive()
    }
}

impl fmt::Debug for ImageEmbedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageEmbedder").field("input", &self.0.sizes).finish_non_exhaustive()
    }
}
