//! Gemma 4's tower, which scales an image to a budget of tokens.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Embedding, Linear, Rope},
    prelude::*,
};
use zmlc_text::{ImageSettings, Sizing};

use super::{Processor, is_described, patches};
use crate::{
    Folder, ModelOptions,
    blocks::{Layer, Norm, activation, look_up},
    files::tokenizer::special_tokens,
};

#[derive(Debug, Module)]
#[module(config = Vec<Layer>)]
struct Tower {
    #[module(rename = "vision_tower.patch_embedder.input_proj")]
    input: Linear,
    /// One table for the columns, and one for the rows.
    #[module(rename = "vision_tower.patch_embedder.position_embedding_table")]
    tables: Tensor,
    #[module(rename = "vision_tower.encoder.layers", each = config)]
    layers: Vec<Block>,
    #[module(rename = "vision_tower.std_bias")]
    #[axes(d)]
    bias: Option<Tensor>,
    #[module(rename = "vision_tower.std_scale")]
    #[axes(d)]
    scale: Option<Tensor>,
    #[module(rename = "embed_vision.embedding_projection")]
    output: Linear,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Block {
    input_layernorm: Norm,
    self_attn: Heads,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    mlp: Mlp,
    post_feedforward_layernorm: Norm,
    #[module(value = config.clone())]
    layer: Layer,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Heads {
    q_proj: Clipped,
    k_proj: Clipped,
    v_proj: Clipped,
    o_proj: Clipped,
    q_norm: Norm,
    k_norm: Norm,
}

#[derive(Debug, Module)]
struct Mlp {
    gate_proj: Clipped,
    up_proj: Clipped,
    down_proj: Clipped,
}

/// A linear layer whose input and output may have limits.
#[derive(Debug, Module)]
struct Clipped {
    linear: Linear,
    input_min: Option<Tensor>,
    input_max: Option<Tensor>,
    output_min: Option<Tensor>,
    output_max: Option<Tensor>,
}

impl Clipped {
    fn forward(&self, x: Tensor) -> Tensor {
        let within = |x: Tensor, low: Option<Tensor>, high| {
            low.zip(high).map_or(x, |(low, high): (_, Tensor)| {
                x.clamp(low.convert(DType::F32), high.convert(DType::F32))
            })
        };
        within(
            self.linear.forward(within(x, self.input_min, self.input_max)),
            self.output_min,
            self.output_max,
        )
    }
}

impl Tower {
    /// A token is the mean of `across` by `across` patches.
    fn forward(&self, pixels: Tensor, places: Tensor, across: usize) -> Tensor {
        let [rows, places] = patches([pixels, places], across, ["y", "x", "c"]);
        let places = places.reverse("axis");
        let [columns, lines] =
            [0, 1].map(|at| look_up(&Embedding::new(self.tables.at(0, at)), places.at("axis", at)));
        let x =
            self.layers.iter().fold(self.input.forward(rows * 2 - 1) + columns + lines, |x, it| {
                it.forward(x, places)
            });
        let x = x.split_axis("s", [("s", None), ("patch", Some(across * across))]).mean("patch")
            * (x.dim("d") as f64).sqrt();
        let x = self
            .bias
            .zip(self.scale)
            .map_or(x, |(bias, scale)| (x - bias.convert(DType::F32)) * scale.convert(DType::F32));
        self.output.forward(x.rms_normalize("d", self.layers[0].layer.eps))
    }
}

impl Block {
    fn forward(&self, x: Tensor, places: Tensor) -> Tensor {
        let (Block { self_attn: it, mlp, layer, .. }, normed) =
            (self, self.input_layernorm.forward(x));
        let project = |linear: &Clipped| {
            linear.forward(normed).split_axis("d", [("h", None), ("hd", Some(layer.head_dim))])
        };
        // Each coordinate turns a half of the head.
        let turn = |x: Tensor, rope: &Rope| {
            rope.apply(x.split_axis("hd", [("axis", Some(2)), ("hd", None)]), places)
                .merge(["axis", "hd"], "hd")
        };
        let [queries, keys] = [(&it.q_proj, &it.q_norm), (&it.k_proj, &it.k_norm)]
            .map(|(linear, norm)| layer.rope.iter().fold(norm.forward(project(linear)), turn));
        let mixed = Attention::new().scale(1.0).forward(
            queries,
            keys,
            project(&it.v_proj).rms_normalize("hd", layer.eps),
        );
        let x = x + self
            .post_attention_layernorm
            .forward(it.o_proj.forward(mixed.merge(["h", "hd"], "d")));
        let normed = self.pre_feedforward_layernorm.forward(x);
        x + self.post_feedforward_layernorm.forward(mlp.down_proj.forward(
            (layer.activation)(mlp.gate_proj.forward(normed)) * mlp.up_proj.forward(normed),
        ))
    }
}

/// `is_whole` says whether some of the decoder's layers let an image's tokens see all of it.
pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
    is_whole: bool,
) -> Result<Option<ImageSettings>> {
    if !is_described(files)? {
        return Ok(None);
    }
    let whole = files.config()?;
    let (json, processor) = (
        whole.object("vision_config")?,
        Processor::read(files, json!({ "do_normalize": false, "image_mean": 0, "image_std": 1 }))?,
    );
    let (patch, across) =
        (json.layers("patch_size", Some(16))?, json.layers("pooling_kernel_size", Some(3))?);
    processor
        .json
        .expect("patch_size", patch)
        .and(processor.json.expect("pooling_kernel_size", across))?;
    let layer = Layer {
        rope: Some(Rope::new(json.object("rope_parameters")?.or("rope_theta", 100.0)?)),
        activation: activation(&json, "hidden_activation", "gelu_pytorch_tanh")?,
        ..Layer::new([1, 1, json.size("head_dim", Some(64))?], json.or("rms_norm_eps", 1e-6)?)
    };
    let (layers, tokens) = (
        vec![layer; json.layers("num_hidden_layers", Some(16))?],
        processor.json.layers("max_soft_tokens", Some(280))?,
    );
    let (mut settings, names) = (
        processor.settings(
            whole.or("image_token_id", 258880)?,
            patch * across,
            Sizing::Budget(tokens),
        )?,
        special_tokens(files)?,
    );
    settings.around = [("boi_token", "<|image>"), ("eoi_token", "<image|>")]
        .map(|(key, usual)| names.get(key).map_or(usual, String::as_str).into());
    settings.whole = is_whole.then_some(tokens);
    let weights = super::weights(files, options, &["vision_tower", "embed_vision"])?;
    processor.add(
        builder,
        (&Tower::load(&weights, &layers)?, &weights),
        (settings, tokens),
        |tower, pixels, places| tower.forward(pixels, places, across),
    )
}
