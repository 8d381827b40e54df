//! CLIP and SigLIP, which embed texts and images alike.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Conv, Embedding, LayerNorm, Linear},
    prelude::*,
};

use super::{Vision, patchwise};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, look_up, unfuse},
    encoders::{self, Texts},
    files::{TOKENIZER, tokenizer::special_tokens, unused},
    options::not_for,
};

const NAMES: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];

/// That of either encoder.
pub(crate) struct Config {
    layers: usize,
    heads: usize,
    pub eps: f64,
    activation: Activation,
}

impl Config {
    pub fn read(json: &Json, is_siglip: bool) -> Result<Config> {
        Ok(Config {
            layers: json.layers("num_hidden_layers", Some(12))?,
            heads: json.size("num_attention_heads", Some(12))?,
            eps: json.or("layer_norm_eps", if is_siglip { 1e-6 } else { 1e-5 })?,
            activation: activation(
                json,
                "hidden_act",
                if is_siglip { "gelu_pytorch_tanh" } else { "quick_gelu" },
            )?,
        })
    }
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(map = |norm| norm.with_eps(config.eps))]
    layer_norm1: LayerNorm,
    #[module(config = Heads(NAMES, config.heads))]
    self_attn: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    layer_norm2: LayerNorm,
    #[module(config = Layers(&["fc1", "fc2"], config.activation))]
    mlp: Mlp,
}

fn through(layers: &[Layer], x: Tensor, attention: &Attention<'_>) -> Tensor {
    let forward = |layer: &Layer, x: Tensor| {
        let x = x + layer.self_attn.forward(layer.layer_norm1.forward(x), attention);
        (x + layer.mlp.forward(layer.layer_norm2.forward(x))).tap("")
    };
    layers.iter().fold(x, |x, layer| layer.call(forward, x))
}

/// The encoder of images.
#[derive(Debug, Module)]
#[module(config = Config)]
pub(crate) struct Seer {
    #[module(rename = "embeddings.patch_embedding")]
    patches: Conv,
    /// CLIP has this, and the norm after it.
    #[module(rename = "embeddings.class_embedding")]
    #[axes(d)]
    class: Option<Tensor>,
    #[module(rename = "embeddings.position_embedding")]
    positions: Embedding,
    #[module(rename = "pre_layrnorm", map = |norm| norm.map(|it| it.with_eps(config.eps)))]
    first_norm: Option<LayerNorm>,
    #[module(rename = "encoder.layers", len = config.layers)]
    layers: Vec<Layer>,
    #[module(map = |norm| norm.with_eps(config.eps))]
    pub post_layernorm: LayerNorm,
}

impl Seer {
    /// The features before the last norm, for `pixels` with the axes `b`, `h`, `w` and `c`. `places` may give each patch another row of the position embedding.
    pub fn forward(&self, pixels: Tensor, places: Option<Tensor>) -> Tensor {
        let x = patchwise(&self.patches, pixels).rename("c", "d").merge(["h", "w"], "s");
        let x = self.class.map_or(x, |it| {
            Tensor::concat(
                [it.convert(DType::F32).expand(0, ("s", 1)).expand(0, ("b", x.dim("b"))), x],
                "s",
            )
        });
        let x = x + places.map_or_else(
            || self.positions.weight.convert(DType::F32).rename("vocab", "s"),
            |it| look_up(&self.positions, it),
        );
        through(
            &self.layers,
            self.first_norm.iter().fold(x, |x, it| it.forward(x)),
            &Attention::new(),
        )
    }
}

/// SigLIP's pooling, in which one learned query attends to the patches.
#[derive(Debug, Module)]
#[module(config = Config)]
struct Probe {
    #[axes(_, s, d)]
    probe: Tensor,
    #[module(config = Heads(NAMES, config.heads))]
    attention: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    layernorm: LayerNorm,
    #[module(config = Layers(&["fc1", "fc2"], config.activation))]
    mlp: Mlp,
}

impl Probe {
    fn forward(&self, x: Tensor) -> Tensor {
        let probe = self.probe.squeeze(0).convert(DType::F32).expand(0, ("b", x.dim("b")));
        let x = self.attention.forward_apart([probe, x, x], &Attention::new()).squeeze("s");
        x + self.mlp.forward(self.layernorm.forward(x))
    }
}

/// The encoder of texts.
#[derive(Debug, Module)]
#[module(config = Config)]
struct Reader {
    #[module(rename = "embeddings.token_embedding")]
    tokens: Embedding,
    #[module(rename = "embeddings.position_embedding")]
    positions: Embedding,
    #[module(rename = "encoder.layers", len = config.layers)]
    layers: Vec<Layer>,
    #[module(map = |norm| norm.with_eps(config.eps))]
    final_layer_norm: LayerNorm,
}

impl Reader {
    /// The features of the token `at` of each text.
    fn forward(&self, ids: Tensor, attention: &Attention<'_>, at: Tensor) -> Tensor {
        let x = look_up(&self.tokens, ids)
            + look_up(&self.positions, Tensor::arange(("s", ids.dim("s")), DType::I32));
        self.final_layer_norm.forward(through(&self.layers, x, attention).take("s", at))
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let is_siglip = json.get::<String>("model_type")? == "siglip";
    json.expect_architecture(&["Model"])?;
    not_for(&options.shapes.context, "a context", "a model of texts and images")?;
    let mut vision =
        Vision::read(files, options, if is_siglip { "Siglip" } else { "CLIP" }, json!({}))?;
    // An older config has what it changes under other keys.
    let [text, image] = ["text_config", "vision_config"].map(|key| {
        json.object(&format!("{key}_dict"))
            .and_then(|it| if it.fields.is_empty() { json.object(key) } else { Ok(it) })
    });
    let (text, image) = (
        text?.with_defaults(&json!({ "num_attention_heads": if is_siglip { 12 } else { 8 } })),
        image?,
    );
    image.expect("vision_use_head", true)?;
    let (configs, tokenizer) =
        ([Config::read(&text, is_siglip)?, Config::read(&image, is_siglip)?], files.tokenizer()?);

    let weights = files.weights_renamed(|name| {
        (!name.ends_with("position_ids")).then(|| name.replace("in_proj_", "in_proj."))
    })?;
    let comparison = files.derived("comparison.json", || {
        let number = |name: &str| Ok::<_, zmlc_compiler::Error>(weights.read(name)?.scalars().map(|it| it.to_f64()).sum::<f64>());
        Ok(json!({ "scale": number("logit_scale")?.exp(), "bias": is_siglip.then(|| number("logit_bias")).transpose()? }).to_string())
    })?;
    let weights = options.store(&unfuse(
        weights,
        "in_proj",
        &[("q_proj", None), ("k_proj", None), ("v_proj", None)],
    )?)?;
    let of = |prefix: &'static str| {
        weights.renamed(|name| name.starts_with(prefix).then(|| name.into()))
    };

    let reader = Reader::load(&weights.at("text_model"), &configs[0])?;
    let projection = Linear::from_weights(&weights.at(if is_siglip {
        "text_model.head"
    } else {
        "text_projection"
    }))?;
    let (vocabulary, positions, end) = (
        reader.tokens.weight.dim("vocab"),
        reader.positions.weight.dim("vocab"),
        text.or("eos_token_id", 49407)?,
    );
    let padding = zmlc_text::Tokenizer::from_json(&tokenizer)
        .ok()
        .zip(special_tokens(files)?.get("pad_token"))
        .and_then(|(it, name)| it.id_of(name));
    let inputs: Option<Vec<String>> =
        files.json("tokenizer_config.json")?.find("model_input_names")?;
    let embed = |reader: &Reader, Texts { ids, lengths, real, .. }| {
        projection.forward(if is_siglip {
            // It was trained on padded texts, and pools the last place.
            let masks =
                inputs.as_ref().is_none_or(|it| it.iter().any(|name| name == "attention_mask"));
            let attention =
                if masks { Attention::new().mask(real.rename("s", "k")) } else { Attention::new() };
            reader.forward(
                real.select(ids, padding.unwrap_or(1)),
                &attention,
                lengths.full_like(ids.dim("s") - 1),
            )
        } else {
            // An older config misstates the end token, which is the largest.
            let is_end = if end == 2 { ids } else { ids.eq(end).convert(DType::I32) };
            reader.forward(ids, &Attention::new().causal(), real.select(is_end, 0).argmax("s"))
        })
    };
    let lengths =
        if is_siglip { vec![positions.min(64)] } else { vec![positions.min(16), positions] };
    let longest = lengths[lengths.len() - 1];
    let programs = encoders::programs(
        &reader,
        (&options.clone().lengths(lengths), longest),
        ("embeddings", false),
        embed,
    )?;
    unused::refuse(&of("text")?, &programs)?;
    builder
        .buckets("embed", &programs)
        .weights(&of("text")?)
        .asset(TOKENIZER, tokenizer)
        .asset("embed.json", json!({ "vocabulary": vocabulary }).to_string());

    (vision.embedder, vision.classifies, vision.settings["comparison"]) =
        ("embed_images", false, comparison.fields.into());
    let seer = Seer::load(&weights.at("vision_model"), &configs[1])?;
    let features =
        |seer: &Seer, pixels: Tensor| seer.forward(pixels.transpose(["b", "h", "w", "c"]), None);
    if is_siglip {
        let probe = Probe::load(&weights.at("vision_model.head"), &configs[1])?;
        return vision.add(builder, (&seer, &of("vis")?), options, |seer, pixels| {
            probe.forward(seer.post_layernorm.forward(features(seer, pixels)))
        });
    }
    let projection = Linear::from_weights(&weights.at("visual_projection"))?;
    vision.add(builder, (&seer, &of("vis")?), options, |seer, pixels| {
        projection.forward(seer.post_layernorm.forward(features(seer, pixels).at("s", 0)))
    })
}
