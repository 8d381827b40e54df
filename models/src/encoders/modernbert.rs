//! ModernBERT: rotary positions, gated MLPs, and most layers in a window on both sides.

use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Embedding, LayerNorm, Linear, Rope},
    prelude::*,
};

use super::{
    Head, Texts, add_classifier,
    sentence::{Sentence, mean},
};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, look_up, rope, unfuse},
};

#[derive(Debug, Clone)]
struct Settings {
    heads: usize,
    eps: f64,
    activation: Activation,
    rope: Rope,
    /// How far it sees to each side, if that is limited.
    reach: Option<usize>,
}

#[derive(Debug, Module)]
#[module(config = Vec<Settings>)]
struct ModernBert {
    #[module(rename = "embeddings.tok_embeddings")]
    embedding: Embedding,
    #[module(rename = "embeddings.norm", map = |norm| norm.with_eps(config[0].eps))]
    norm: LayerNorm,
    #[module(each = config)]
    layers: Vec<Layer>,
    #[module(map = |norm| norm.with_eps(config[0].eps))]
    final_norm: LayerNorm,
}

#[derive(Debug, Module)]
#[module(config = Settings)]
struct Layer {
    /// The first has none.
    #[module(map = |norm| norm.map(|it| it.with_eps(config.eps)))]
    attn_norm: Option<LayerNorm>,
    #[module(config = Heads(["query", "key", "value", "Wo"], config.heads))]
    attn: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    mlp_norm: LayerNorm,
    #[module(config = Layers(&["gate", "up", "Wo"], config.activation))]
    mlp: Mlp,
    #[module(value = config.clone())]
    settings: Settings,
}

impl ModernBert {
    fn forward(&self, Texts { ids, real, .. }: Texts) -> Tensor {
        let x = self.norm.forward(look_up(&self.embedding, ids));
        self.final_norm
            .forward(self.layers.iter().fold(x, |x, layer| layer.call(Layer::forward, (x, real))))
    }
}

impl Layer {
    fn forward(&self, (x, real): (Tensor, Tensor)) -> Tensor {
        let (Settings { rope, reach, .. }, positions) =
            (&self.settings, Tensor::arange(("s", x.dim("s")), DType::I32));
        let mix = |[queries, keys, values]: [Tensor; 3]| {
            let (queries, keys) = (rope.apply(queries, positions), rope.apply(keys, positions));
            let mixed = match reach.filter(|&it| it + 1 < x.dim("s")) {
                Some(reach) => nearby([queries, keys, values], real, reach),
                None => Attention::new().mask(real.rename("s", "k")).forward(queries, keys, values),
            };
            (mixed, ())
        };
        let x = x + self.attn.between(self.attn_norm.iter().fold(x, |x, it| it.forward(x)), mix).0;
        (x + self.mlp.forward(self.mlp_norm.forward(x))).tap("")
    }
}

/// Attention to the keys within `reach`. A long text goes in blocks, each with only the keys that it may see.
fn nearby([queries, keys, values]: [Tensor; 3], real: Tensor, reach: usize) -> Tensor {
    let len = queries.dim("s");
    let (block, margin) =
        if len > 6 * reach.max(16) { (2 * reach.max(16), reach) } else { (len, 0) };
    let (blocks, at) = (len.div_ceil(block), |name, len| Tensor::arange((name, len), DType::I32));
    let seen = (at("block", blocks) * block).expand(1, ("k", block + 2 * margin))
        + at("k", block + 2 * margin)
        - margin;
    let around = |all: Tensor| {
        if blocks == 1 {
            all.expand(1, ("block", 1)).rename("s", "k")
        } else {
            all.take("s", seen.clamp(0, len - 1))
        }
    };
    let is_near = (at("q", block).expand(1, ("k", block + 2 * margin)) + margin
        - at("k", block + 2 * margin))
    .abs()
    .le(reach);
    let is_real = around(real) & seen.ge(0) & seen.lt(len);
    // The kernels take one mask.
    let attention = Attention::new().mask(is_real.expand(-2, ("q", block)) & is_near);
    let queries = queries
        .pad("s", 0, (blocks * block - len) as isize, 0)
        .split_axis("s", [("block", blocks), ("s", block)]);
    attention
        .forward(queries, around(keys).rename("k", "s"), around(values).rename("k", "s"))
        .merge(["block", "s"], "s")
        .slice("s", ..len)
}

fn settings(json: &Json, longest: usize) -> Result<Vec<Settings>> {
    let (period, kinds) = (
        json.size("global_attn_every_n_layers", Some(3))?,
        json.find::<Vec<String>>("layer_types")?,
    );
    let layer = |at: usize| {
        let usual = if at.is_multiple_of(period) { "full_attention" } else { "sliding_attention" };
        let (kind, base, reach) = match kinds
            .as_ref()
            .map_or(Some(usual), |it| it.get(at).map(String::as_str))
        {
            Some(kind @ "full_attention") => (kind, json.or("global_rope_theta", 160_000.0)?, None),
            Some(kind @ "sliding_attention") => (
                kind,
                json.or("local_rope_theta", 10_000.0)?,
                Some(json.size("local_attention", Some(128))? / 2),
            ),
            _ => {
                return Err(json.unsupported(
                    "layer_types",
                    "full_attention or sliding_attention, for each layer",
                ));
            }
        };
        let mut rotation = json
            .object("rope_parameters")?
            .object(kind)?
            .with_defaults(&serde_json::json!({ "rope_theta": base }));
        rotation.fields.extend(json.object("rope_scaling")?.fields);
        let (heads, eps) =
            (json.size("num_attention_heads", Some(12))?, json.or("norm_eps", 1e-5)?);
        Ok(Settings {
            heads,
            eps,
            activation: activation(json, "hidden_activation", "gelu")?,
            rope: rope::read(&rotation, longest)?.0,
            reach,
        })
    };
    (0..json.layers("num_hidden_layers", Some(22))?).map(layer).collect()
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (json, sentence) = (files.config()?, Sentence::read(files)?);
    options.check_for("a modernbert model", false)?;
    let (head, longest) =
        (Head::of(&json, options, &sentence)?, json.size("max_position_embeddings", Some(8192))?);
    let (settings, function) =
        (settings(&json, longest)?, activation(&json, "classifier_activation", "gelu")?);
    let pooling = json.or("classifier_pooling", "cls".to_owned())?;
    if !["cls", "mean"].contains(&pooling.as_str()) {
        return Err(json.unsupported("classifier_pooling", "cls and mean"));
    }
    let weights =
        files.weights_renamed(|name| Some(name.strip_prefix("model.").unwrap_or(name).into()))?;
    let weights = unfuse(weights, "Wqkv", &[("query", None), ("key", None), ("value", None)])?;
    let weights = options.store(
        &sentence.with_weights(files, unfuse(weights, "Wi", &[("gate", None), ("up", None)])?)?,
    )?;
    let model = ModernBert::load(&weights, &settings)?;
    let parts = (&model, &weights, [model.embedding.weight.dim("vocab"), longest]);
    if head == Head::None {
        return sentence.add(builder, (files, options), parts, ModernBert::forward);
    }
    let [dense, classifier] = [
        Linear::from_weights(&weights.at("head.dense"))?,
        Linear::from_weights(&weights.at("classifier"))?,
    ];
    let norm = LayerNorm::from_weights(&weights.at("head.norm"))?.with_eps(settings[0].eps);
    add_classifier(builder, (files, options), parts, false, |model, texts| {
        let x = model.forward(texts);
        let x = match head {
            Head::Text if pooling == "mean" => mean(x, texts.real),
            Head::Text => x.at("s", 0),
            _ => x,
        };
        classifier.forward(norm.forward(function(dense.forward(x))))
    })
}
