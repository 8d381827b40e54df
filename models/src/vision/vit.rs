//! ViT and DINOv2.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Error, Result,
    nn::{Attention, Conv, LayerNorm, Linear},
    ops::Interpolation,
    prelude::*,
};

use crate::{
    Folder, ModelOptions,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, unfuse},
    vision::{Vision, patchwise},
};

pub(super) struct Config {
    pub layers: usize,
    pub heads: usize,
    pub eps: f64,
    pub mlp: (&'static [&'static str], Activation),
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Vit {
    embeddings: Embeddings,
    #[module(len = config.layers)]
    layers: Vec<Layer>,
    #[module(map = |norm| norm.with_eps(config.eps))]
    layernorm: LayerNorm,
}

#[derive(Debug, Module)]
struct Embeddings {
    #[module(rename = "patch_embeddings.projection")]
    patches: Conv,
    #[axes(_, s, d)]
    cls_token: Tensor,
    #[axes(_, s, d)]
    position_embeddings: Tensor,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(map = |norm| norm.with_eps(config.eps))]
    norm1: LayerNorm,
    #[module(config = Heads(["q_proj", "k_proj", "v_proj", "o_proj"], config.heads))]
    attention: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    norm2: LayerNorm,
    #[module(config = Layers(config.mlp.0, config.mlp.1))]
    mlp: Mlp,
    /// DINOv2 scales each update.
    #[module(rename = "layer_scale1.lambda1")]
    #[axes(d)]
    attention_scale: Option<Tensor>,
    #[module(rename = "layer_scale2.lambda1")]
    #[axes(d)]
    mlp_scale: Option<Tensor>,
}

impl Vit {
    /// The features of the class token, and then of each patch.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let x = self.embeddings.forward(pixels);
        self.layernorm.forward(self.layers.iter().fold(x, |x, layer| layer.call(Layer::forward, x)))
    }
}

impl Embeddings {
    fn forward(&self, pixels: Tensor) -> Tensor {
        let patches =
            patchwise(&self.patches, pixels.transpose(["b", "h", "w", "c"])).rename("c", "d");
        let [first, all] =
            [self.cls_token, self.position_embeddings].map(|it| it.squeeze(0).convert(DType::F32));
        let (mut places, grid) =
            (all.slice("s", 1..), [("h", patches.dim("h")), ("w", patches.dim("w"))]);
        if places.dim("s") != grid[0].1 * grid[1].1 {
            let square = places
                .split_axis("s", [("h", places.dim("s").isqrt()), ("w", places.dim("s").isqrt())]);
            places = square
                .resize(grid, Interpolation::Bicubic { align_corners: false })
                .merge(["h", "w"], "s");
        }
        let first = (first + all.slice("s", ..1)).expand(0, ("b", pixels.dim("b")));
        Tensor::concat([first, patches.merge(["h", "w"], "s") + places], "s")
    }
}

impl Layer {
    fn forward(&self, x: Tensor) -> Tensor {
        let scaled = |update: Tensor, scale: Option<Tensor>| {
            scale.map_or(update, |it| update * it.convert(DType::F32))
        };
        let x = x + scaled(
            self.attention.forward(self.norm1.forward(x), &Attention::new()),
            self.attention_scale,
        );
        (x + scaled(self.mlp.forward(self.norm2.forward(x)), self.mlp_scale)).tap("")
    }
}

/// To one set of names for both families, in older checkpoints and newer ones. Of the heads, only `head` is kept.
fn rename(name: &str, head: &str) -> Option<String> {
    const NAMES: [(&str, &str); 10] = [
        ("encoder.layer.", "layers."),
        ("attention.query", "q_proj"),
        ("attention.key", "k_proj"),
        ("attention.value", "v_proj"),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
        ("weights_out", "down_proj"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
    ];
    let name = ["vit.", "dinov2."].iter().find_map(|it| name.strip_prefix(it)).unwrap_or(name);
    let name = NAMES.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
    let is_used = ["embeddings.", "layer", head].iter().any(|start| name.starts_with(start));
    (is_used && name != "embeddings.mask_token").then_some(name)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let is_dino = json.get::<String>("model_type")? == "dinov2";
    let trained: Vec<usize> =
        json.value("image_size").map_or(Ok(vec![224]), |_| json.list("image_size"))?;
    let absent = json!({ "size": trained.first(), "crop_size": trained.first() });
    let vision = Vision::read(files, options, if is_dino { "Bit" } else { "ViT" }, absent)?;
    if !is_dino && !trained.iter().cycle().take(2).eq(&vision.sizes[1..]) {
        let (origin, given) = (files.origin(), &vision.sizes[1..]);
        return Err(Error::Invalid(format!(
            "{origin} prepares images of {given:?}, but its `image_size` is {trained:?}"
        )));
    }
    json.expect("pooler_act", "tanh")?;
    let config = Config {
        layers: json.layers("num_hidden_layers", Some(12))?,
        heads: json.size("num_attention_heads", Some(12))?,
        eps: json.or("layer_norm_eps", if is_dino { 1e-6 } else { 1e-12 })?,
        mlp: match json.or("use_swiglu_ffn", false)? {
            true => (&["gate_proj", "up_proj", "down_proj"], Tensor::silu),
            false => (&["fc1", "fc2"], activation(&json, "hidden_act", "gelu")?),
        },
    };
    let (classifies, head) =
        (vision.classifies, if vision.classifies { "classifier" } else { "pooler.dense" });
    let weights = files.weights_renamed(|name| rename(name, head))?;
    let weights = options.store(&unfuse(
        weights,
        "weights_in",
        &[("gate_proj", None), ("up_proj", None)],
    )?)?;
    let model = Vit::from_weights_with(&weights, &config)?;
    let head = (classifies || !weights.at(head).is_empty())
        .then(|| Linear::from_weights(&weights.at(head)))
        .transpose()?;
    vision.add(builder, (&model, &weights), options, |model, pixels| {
        let x = model.forward(pixels);
        let first = x.at("s", 0);
        match &head {
            Some(pooler) if !classifies => pooler.forward(first).tanh(),
            Some(head) if is_dino => head
                .forward(Tensor::concat([first, x.slice("s", 1..).mean("s")], "d"))
                .rename("d", "class"),
            Some(head) => head.forward(first).rename("d", "class"),
            None => first,
        }
    })
}
