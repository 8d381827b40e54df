use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use zmlc_runtime::{Array, LoadedArtifact, shape};
use zmlc_text::internal::{Classes, Task};

use super::{Image, prepare::Preparation};
use crate::{Error, Label, Result};

/// A model that finds objects in images. Clones share it.
#[derive(Clone)]
pub struct Detector(Arc<(LoadedArtifact, Settings)>);

/// The asset `detect.json`.
#[derive(Deserialize)]
struct Settings {
    #[serde(flatten)]
    preparation: Preparation,
    #[serde(flatten)]
    classes: Classes,
    /// Whether the preparation's sizes are the shorter side's and a limit for the longer, and not a height and a width.
    keeps_aspect: bool,
}

/// An object in an image.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Detection {
    /// The name of its class.
    pub label: String,
    /// The number of that.
    pub index: usize,
    /// Its probability.
    pub score: f32,
    /// Its left, top, right and bottom edges in the image's pixels. They may lie a little outside it.
    #[serde(rename = "box")]
    pub edges: [f32; 4],
}

/// As transformers' processor has it.
fn scaled(sides: [usize; 2], shortest: usize, longest: usize) -> [usize; 2] {
    let (short, long) = (sides[0].min(sides[1]) as f64, sides[0].max(sides[1]) as f64);
    let wanted = if long / short * shortest as f64 > longest as f64 {
        longest as f64 * short / long
    } else {
        shortest as f64
    };
    let new = if wanted.round_ties_even() == short {
        [short, long]
    } else {
        [wanted.round_ties_even(), wanted * long / short]
    };
    let [short, long] = new.map(|it| (it as usize).clamp(1, longest));
    if sides[1] < sides[0] { [long, short] } else { [short, long] }
}

impl Detector {
    /// Reads the settings. Programs load when first used.
    pub fn new(model: &LoadedArtifact) -> Result<Detector> {
        Ok(Detector(Arc::new((
            model.clone(),
            Task::open(model, "detect", "a detector of objects", [4, 3])?.settings()?,
        ))))
    }

    /// The objects whose score is above `threshold`, the best first.
    pub fn detect(&self, image: &Image, threshold: f32) -> Result<Vec<Detection>> {
        let (model, Settings { preparation, classes, keeps_aspect }) = &*self.0;
        let (&[first, second], true) = (preparation.sizes(), (0.0..=1.0).contains(&threshold))
        else {
            return Err(Error::Invalid(format!(
                "the threshold is {threshold}, but must be from 0 to 1"
            )));
        };
        let (sides, stated, mut values) = (
            [image.height(), image.width()].map(|it| it as usize),
            [first, second].map(usize::from),
            Vec::new(),
        );
        let [height, width] =
            if *keeps_aspect { scaled(sides, stated[0], stated[1]) } else { stated };
        preparation.resizing([height, width]).apply(image, [3, height, width], &mut values)?;
        let [logits, boxes] = model
            .entry_point("detect")?
            .call(Array::new(shape![1, 3, height, width; f32], &values)?)?
            .unpack()?;
        let (logits, boxes, mut found) =
            (logits.to_vec::<f32>()?, boxes.to_vec::<f32>()?, Vec::new());
        for (logits, &[x, y, across, down]) in
            logits.chunks(4 * logits.len() / boxes.len()).zip(boxes.as_chunks().0)
        {
            // The last class is for no object.
            let best = classes
                .ranked(logits)?
                .into_iter()
                .find(|it| it.index + 1 < logits.len())
                .filter(|it| it.score > threshold);
            let (width, height) = (sides[1] as f32, sides[0] as f32);
            let edges = [
                (x - across / 2.0) * width,
                (y - down / 2.0) * height,
                (x + across / 2.0) * width,
                (y + down / 2.0) * height,
            ];
            found.extend(best.map(|Label { label, index, score, .. }| Detection {
                label,
                index,
                score,
                edges,
            }));
        }
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(found)
    }
}

impl fmt::Debug for Detector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Detector").finish_non_exhaustive()
    }
}
