//! The built-in models, written on zmlc's public API alone.
//!
//! [`add_model`] puts one into an artifact, with its tokenizer and settings. The model structs can
//! also be traced directly. [`add_decoder`] does the same for a language model of your own.
//!
//! ```no_run
//! use zmlc_compiler::prelude::*;
//! use zmlc_models::{ModelOptions, add_model};
//!
//! let mut builder = Artifact::builder();
//! add_model(&mut builder, "hf://HuggingFaceTB/SmolLM2-135M-Instruct", &ModelOptions::default().context(512))?;
//! builder.write("smol.zmlc")?;
//! # Ok::<(), zmlc_compiler::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod bert;
mod decoder;
mod folder;
mod json;
pub mod llama;
mod options;
mod recipe;
pub mod resnet;

use std::path::Path;

pub use decoder::{Decoder, TextAssets, add_decoder};
pub use options::ModelOptions;
use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Weights,
    runtime::{
        Artifact,
        weights::{Format, internal::file},
    },
};

use crate::{
    folder::Folder,
    json::Json,
    recipe::{Recipe, Settings},
};

/// Adds the model in a folder, a GGUF file or `hf://org/name[@revision]`: its entry, weights and assets.
///
/// An architecture, or an option of one, that is not implemented is refused by name, before any
/// weights are downloaded.
///
/// The source may also be an artifact that this function filled, unless it is quantized. The model is
/// then compiled again, with `options` over the ones that it had.
pub fn add_model(
    builder: &mut ArtifactBuilder,
    source: impl AsRef<Path>,
    options: &ModelOptions,
) -> Result<()> {
    let source = source.as_ref();
    if source.is_file() {
        if file::map(source).is_ok_and(|content| Artifact::recognizes(&content)) {
            let origin = source.display().to_string();
            return recipe::add_again(builder, (&Artifact::open(source)?, origin), options);
        }
        let weights = Weights::open(source)?;
        return match weights.format() {
            Some(Format::Gguf) => llama::add_gguf(builder, &weights, options),
            _ => Err(Error::Invalid(format!(
                "{} holds only weights\n  help: give the model's folder, which has its config.json",
                source.display()
            ))),
        };
    }
    add_folder(builder, Folder::open(source)?, options)
}

fn add_folder(builder: &mut ArtifactBuilder, files: Folder, options: &ModelOptions) -> Result<()> {
    let config = Json::required(&files, "config.json")?;
    for option in ["quantization_config", "auto_map"] {
        config.forbid(option)?;
    }
    let model_type = config.get::<String>("model_type")?;
    if ["bert", "resnet"].contains(&model_type.as_str()) {
        let model = format!("a {model_type} model");
        options::not_for(&options.tensor_parallel, "tensor parallelism", &model)?;
        options::not_for(&options.cache_dtype, "a cache's dtype", &model)?;
        options::not_for(&options.cache_tokens, "a cache's size", &model)?;
    }
    match model_type.as_str() {
        "llama" | "mistral" | "qwen2" | "qwen3" => llama::add(builder, &files, &config, options),
        "bert" => bert::add(builder, &files, &config, options),
        "resnet" => resnet::add(builder, &files, &config, options),
        _ => Err(config.unsupported("model_type", "llama, mistral, qwen2, qwen3, bert and resnet")),
    }?;
    Recipe { settings: Settings::Folder(files.read.take()), shapes: options.shapes() }
        .add_to(builder);
    Ok(())
}
