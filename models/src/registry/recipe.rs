//! The asset from which a built-in model's artifact can be compiled again, in another storage or with other shapes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zmlc_compiler::{ArtifactBuilder, Error, Result, runtime::Artifact};

use crate::{
    Folder, ModelOptions, Registry, TextAssets, decoders::gguf, files::TOKENIZER, options::Shapes,
};

const ASSET: &str = "source.json";

/// The entry that each kind of model is known by, and the others that it may have.
const TASKS: [(&str, &[&str]); 6] = [
    (
        "generate",
        &[
            "generate_batch",
            "generate_rows",
            "generate_beams",
            "generate_image",
            "see",
            "sample",
            "penalize",
            "restrict",
            "encode",
        ],
    ),
    ("transcribe", &["transcribe_rows", "spectrogram", "encode", "align"]),
    ("spell", &[]),
    ("detect", &[]),
    ("embed", &["embed_images"]),
    ("classify", &[]),
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub settings: Settings,
    pub shapes: Shapes,
}

/// What the weights do not say.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Settings {
    /// The text of each small file.
    Folder(BTreeMap<String, String>),
    Gguf(gguf::Header),
}

impl Recipe {
    pub fn add_to(&self, builder: &mut ArtifactBuilder) {
        builder.asset(ASSET, serde_json::json!(self).to_string());
    }
}

/// Adds the model of `artifact`. `options` override the ones that it was compiled with.
pub(crate) fn add_again(
    registry: &Registry,
    builder: &mut ArtifactBuilder,
    (artifact, origin): (&Artifact, String),
    options: &ModelOptions,
) -> Result<()> {
    let refuse = |reason: &str| {
        Error::Invalid(format!(
            "{origin} cannot be compiled again with other options: {reason}\n  help: compile the model's own files"
        ))
    };
    if artifact.assets().all(|(name, _)| name != ASSET) {
        return Err(refuse(
            "its programs cannot be traced again, since it does not say which built-in model it is",
        ));
    } else if artifact.weights().any(|(name, _)| artifact.quantization(name).is_some()) {
        return Err(refuse("its weights are quantized already, and would lose precision twice"));
    }
    let unreadable = |error| refuse(&format!("its settings are unreadable ({error})"));
    let Recipe { settings, shapes } =
        serde_json::from_slice(&artifact.asset(ASSET)?).map_err(unreadable)?;
    let (own, helpers) =
        TASKS.into_iter().find(|task| artifact.entry(task.0).is_ok()).unwrap_or_default();
    if artifact.entries().any(|entry| entry.name() != own && !helpers.contains(&entry.name())) {
        return Err(refuse("it has entries besides the model's own"));
    }
    for (name, _) in artifact.assets() {
        let is_of_entry = name.strip_suffix(".json").is_some_and(|it| artifact.entry(it).is_ok());
        if ![ASSET, TOKENIZER].contains(&name) && !is_of_entry {
            builder.asset(name, artifact.asset(name)?);
        }
    }
    let options = &options.or(shapes);
    match settings {
        Settings::Folder(read) => {
            registry.add_folder(builder, Folder::of_artifact(artifact, origin, read), options)
        }
        Settings::Gguf(header) => {
            let mut text = TextAssets::new(artifact.asset(TOKENIZER)?);
            text.settings =
                serde_json::from_slice(&artifact.asset("generate.json")?).map_err(unreadable)?;
            let weights =
                Folder::of_artifact(artifact, origin.clone(), BTreeMap::new()).weights()?;
            header.add(builder, (weights, &origin), &text, options)?;
            Recipe { settings: Settings::Gguf(header), shapes: options.shapes.clone() }
                .add_to(builder);
            Ok(())
        }
    }
}
