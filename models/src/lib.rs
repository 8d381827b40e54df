//! The built-in models, written on zmlc's public API alone.
//!
//! [`add_model`] puts one into an artifact, with its tokenizer and settings. [`add_decoder`] does the same
//! for a language model of your own, and a [`Registry`] finds such a model by its folder's `model_type`.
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
#![allow(clippy::large_enum_variant, reason = "a model has one of each for a layer")]

pub mod blocks;
mod decoders;
mod encoders;
mod files;
mod options;
mod registry;
mod speech;
mod towers;
mod vision;

use std::path::Path;

pub use decoders::{CacheSpec, Decoder, add_decoder};
pub use files::{Folder, Json, TextAssets};
pub use options::ModelOptions;
pub use registry::Registry;
use zmlc_compiler::{ArtifactBuilder, Result};

/// Adds the model in a folder, a GGUF file or `hf://org/name[@revision][/file.gguf]`: its entry, weights and assets.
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
    Registry::default().add_model(builder, source, options)
}
