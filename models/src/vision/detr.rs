//! DETR: a ResNet, an encoder of its last stage, and a decoder whose queries each find an object.

use std::f64::consts::{FRAC_PI_2, TAU};

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Conv, Embedding, LayerNorm, Linear},
    prelude::*,
};

use super::{
    LONGEST, check, filter, patchwise,
    resnet::{self, Trunk},
};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, with_parts_renamed},
    encoders,
    files::unused,
    options::not_for,
};

const NAMES: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];

struct Config {
    backbone: resnet::Config,
    /// The encoder's, and the decoder's.
    layers: [usize; 2],
    heads: [usize; 2],
    activation: Activation,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Detr {
    #[module(config = config.backbone)]
    backbone: Trunk,
    input_projection: Conv,
    query_position_embeddings: Embedding,
    #[module(rename = "encoder.layers", len = config.layers[0], config = (config.heads[0], config.activation))]
    encoder: Vec<Layer>,
    #[module(rename = "decoder.layers", len = config.layers[1], config = (config.heads[1], config.activation))]
    decoder: Vec<Crossing>,
    #[module(rename = "decoder.layernorm")]
    norm: LayerNorm,
    class_labels_classifier: Linear,
    #[module(rename = "bbox_predictor.layers", len = 3)]
    boxes: Vec<Linear>,
}

#[derive(Debug, Module)]
#[module(config = (usize, Activation))]
struct Layer {
    #[module(config = Heads(NAMES, config.0))]
    self_attn: MultiHead,
    self_attn_layer_norm: LayerNorm,
    #[module(flatten, config = Layers(&["fc1", "fc2"], config.1))]
    mlp: Mlp,
    final_layer_norm: LayerNorm,
}

#[derive(Debug, Module)]
#[module(config = (usize, Activation))]
struct Crossing {
    #[module(flatten)]
    own: Layer,
    #[module(config = Heads(NAMES, config.0))]
    encoder_attn: MultiHead,
    encoder_attn_layer_norm: LayerNorm,
}

impl Layer {
    /// Only the queries and the keys get the `positions`.
    fn attend(&self, x: Tensor, positions: Tensor) -> Tensor {
        let placed = x + positions;
        self.self_attn_layer_norm
            .forward(x + self.self_attn.forward_apart([placed, placed, x], &Attention::new()))
    }

    fn feed(&self, x: Tensor) -> Tensor {
        self.final_layer_norm.forward(x + self.mlp.forward(x))
    }
}

/// Sines and cosines of each place's row, and then of its column, as a share of a turn.
fn positions(x: Tensor) -> Tensor {
    let half = x.dim("c") / 2;
    let feature = Tensor::arange(("c", half), DType::I32);
    let rates = ((feature / 2 * 2).convert(DType::F32) * (-(1e4f64.ln()) / half as f64)).exp();
    let waves = ["h", "w"].map(|axis| {
        let turns = (Tensor::arange((axis, x.size(axis)), DType::F32) + 1)
            / (Tensor::from_size(x.size(axis), DType::F32) + 1e-6)
            * TAU;
        (turns.expand(1, ("c", half)) * rates + (feature % 2).convert(DType::F32) * FRAC_PI_2).sin()
    });
    Tensor::concat(
        [waves[0].expand(1, ("w", x.size("w"))), waves[1].expand(0, ("h", x.size("h")))],
        "c",
    )
}

impl Detr {
    /// For each query, the logits, of which the last is for no object, and the centre and the size of its box as shares of the image.
    fn forward(&self, pixels: Tensor) -> (Tensor, Tensor) {
        let grid = patchwise(&self.input_projection, self.backbone.forward(pixels));
        let [x, places] =
            [grid, positions(grid)].map(|it| it.merge(["h", "w"], "s").rename("c", "d"));
        let encoded = self.encoder.iter().fold(x, |x, it| it.feed(it.attend(x, places)));
        let (queries, keys) = (
            self.query_position_embeddings.weight.convert(DType::F32).rename("vocab", "s"),
            encoded + places,
        );
        let x = self.decoder.iter().fold(queries.full_like(0).expand(0, ("b", 1)), |x, it| {
            let x = it.own.attend(x, queries);
            it.own.feed(it.encoder_attn_layer_norm.forward(
                x + it.encoder_attn.forward_apart([x + queries, keys, encoded], &Attention::new()),
            ))
        });
        let x = self.norm.forward(x);
        let hidden = self.boxes[..2].iter().fold(x, |x, it| it.forward(x).relu());
        (
            self.class_labels_classifier.forward(x).rename("d", "class"),
            self.boxes[2].forward(hidden).sigmoid(),
        )
    }
}

fn backbone(json: &Json) -> Result<resnet::Config> {
    let inner = json.object("backbone_config")?;
    if inner.or("model_type", String::new())? == "resnet" {
        return resnet::Config::read(&inner);
    }
    let owner = if inner.fields.is_empty() { json } else { &inner };
    let name = owner.or("backbone", "resnet50".to_owned())?;
    if name
        .split('.')
        .next()
        .and_then(|it| it.strip_prefix("resnet"))
        .is_none_or(|it| it.parse::<u16>().is_err())
    {
        return Err(owner.unsupported("backbone", "the plain ResNets"));
    }
    let mut config = resnet::Config::default();
    config.dilates = json.or("dilation", false)? || inner.or("output_stride", 32)? == 16;
    Ok(config)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (json, processor) = (
        files.config()?,
        files.preprocessor("image_processor")?.with_defaults(&json!({ "resample": 2 })),
    );
    check(options, "detr")?;
    not_for(&options.shapes.batches, "a batch size", "a detector")?;
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a detector")?;
    json.expect_architecture(&["ForObjectDetection"])?;
    json.expect("position_embedding_type", "sine")?;
    json.expect("num_channels", 3)?;
    let config = Config {
        backbone: backbone(&json)?,
        layers: [json.layers("encoder_layers", Some(6))?, json.layers("decoder_layers", Some(6))?],
        heads: [
            json.size("encoder_attention_heads", Some(8))?,
            json.size("decoder_attention_heads", Some(8))?,
        ],
        activation: activation(&json, "activation_function", "relu")?,
    };
    ["do_resize", "do_normalize", "do_rescale"]
        .iter()
        .try_for_each(|key| processor.expect(key, true))?;
    processor.forbid("pad_size")?;
    let size = match processor.value("size").filter(|it| it.is_object()) {
        Some(_) => processor.object("size")?,
        None => Json::default().with_defaults(&json!({ "shortest_edge": processor.or("size", 800)?, "longest_edge": processor.or("max_size", 1333)? })),
    };
    let keys = if size.value("height").is_some() {
        ["height", "width"]
    } else {
        ["shortest_edge", "longest_edge"]
    };
    let sides = [size.size(keys[0], None)?, size.size(keys[1], None)?];
    if sides.iter().any(|&it| it > LONGEST) {
        return Err(processor.unsupported("size", &format!("sides from 1 to {LONGEST}")));
    }

    let weights = files.weights_renamed(|name| {
        let name = name.strip_prefix("model.").unwrap_or(name);
        let inner = ["backbone.conv_encoder.model.", "backbone.model."]
            .iter()
            .find_map(|it| name.strip_prefix(it));
        let inner = inner.map(|it| {
            format!(
                "backbone.{}",
                resnet::from_timm(it.strip_prefix("_backbone.").unwrap_or(it), [false; 2])
            )
        });
        (!name.ends_with("num_batches_tracked")).then(|| inner.unwrap_or(name.into()))
    })?;
    let weights =
        options.store(&with_parts_renamed(&weights, &[("o_proj", "out_proj"), ("mlp", "")])?)?;
    let pixels = match keys[0] {
        "height" => shape![b = 1, c = 3, h = sides[0], w = sides[1]; f32],
        _ => shape![b = 1, c = 3, h = 1..=sides[1], w = 1..=sides[1]; f32],
    };
    let program = trace(&Detr::load(&weights, &config)?, Detr::forward, pixels)?
        .with_input_names(["pixel_values"])?
        .with_output_names(["logits", "boxes"])?;
    unused::refuse(&weights, [&program])?;
    let settings = json!({
        "labels": encoders::labels(&json, 2)?["labels"],
        "mean": processor.or("image_mean", [0.485, 0.456, 0.406])?,
        "std": processor.or("image_std", [0.229, 0.224, 0.225])?,
        "image": { "resize": sides, "crops": false, "filter": filter(&processor)?, "scale": processor.or("rescale_factor", 1.0 / 255.0)? },
        "keeps_aspect": keys[0] != "height",
    });
    builder.entry("detect", &program).weights(&weights).asset("detect.json", settings.to_string());
    Ok(())
}
