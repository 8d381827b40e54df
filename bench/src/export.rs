//! Artifacts of the models that are written here, on the public API.

use anyhow::{Result, bail};
use zmlc::prelude::*;

use crate::{mobilenet::MobileNet, whisper::Encoder};

pub fn write(model: &str, weights: &str, artifact: &str) -> Result<()> {
    let weights = Weights::open(weights)?;
    let program = match model {
        "mobilenet" => {
            let pixels = shape![b = 1, c = 3, h = 224, w = 224; f32];
            trace(&MobileNet::from_weights(&weights)?, MobileNet::forward, pixels)?
                .with_input_names(["pixel_values"])?
        }
        "whisper" => {
            let features = shape![b = 1, d = 80, s = 3000; f32];
            trace(&Encoder::from_weights(&weights)?, Encoder::forward, features)?
                .with_input_names(["input_features"])?
        }
        _ => bail!("there is no model {model}; choose mobilenet or whisper"),
    };
    Artifact::builder().entry("main", &program).weights(&weights).write(artifact)?;
    Ok(())
}
