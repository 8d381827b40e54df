//! SmolLM3: Llama in which every few layers have no position embedding.

use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use crate::{
    Folder, ModelOptions,
    blocks::{Checkpoint, Config, SelfAttention},
};

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    json.expect_architecture(&["ForCausalLM"])?;
    let (count, period) =
        (json.layers("num_hidden_layers", None)?, json.size("no_rope_layer_interval", Some(4))?);
    let rotates: Vec<usize> =
        json.or("no_rope_layers", (1..=count).map(|it| it % period).collect())?;
    if rotates.len() < count {
        return Err(json.unsupported("no_rope_layers", "0 or 1 for each layer"));
    }
    let slides = json.or("use_sliding_window", false)?;
    let kinds = rotates
        .iter()
        .map(|&it| if it == 0 && slides { "sliding_attention" } else { "full_attention" });
    let defaults = json!({
        "rope_theta": 2e6, "max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": true, "layer_types": Vec::from_iter(kinds),
    });
    let mut config = Config::read(&json, defaults)?;
    config.each(|at, layer| drop(layer.rope.take_if(|_| rotates[at] == 0)));
    Checkpoint::read(files, &config, options)?.add_stack(builder, config, SelfAttention::load)
}
