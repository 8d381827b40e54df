//! SmolVLM and Idefics3: Llama, which sees an image in tiles.

use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use super::llama;
use crate::{
    Folder, ModelOptions,
    blocks::{Checkpoint, SelfAttention},
    towers,
};

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let whole = files.config()?;
    whole.expect_architecture(&["ForConditionalGeneration"])?;
    let json = whole.language_model()?;
    json.expect("model_type", "llama")?;
    let mut config = llama::config(&json, "llama")?;
    config.tied = whole.or("tie_word_embeddings", false)?;
    let checkpoint = Checkpoint::seeing(files, (&config, options), |_| {
        towers::siglip::add_tiled(builder, (files, options))
    })?;
    checkpoint.add_stack(builder, config, SelfAttention::load)
}
