//! BART, which generates or classifies.

use zmlc_compiler::{
    ArtifactBuilder, Error, Result,
    nn::{Attention, Embedding, LayerNorm, Linear},
    prelude::*,
};

use super::seq2seq::{self, Caches, EncoderDecoder, Turn};
use crate::{
    Folder, ModelOptions, TextAssets,
    blocks::{
        Activation, Heads, Layers, Memory, Mlp, MultiHead, Rows, activation, look_up,
        through_layers, tie,
    },
    encoders::{self, Texts},
    files::generation,
    options::{context_within, not_for},
};

/// The first rows of the position embedding are unused.
const OFFSET: usize = 2;
const NAMES: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];

/// That of the encoder or of the decoder.
struct Side {
    layers: usize,
    heads: usize,
    activation: Activation,
}

struct Config {
    sides: [Side; 2],
    /// What multiplies the embeddings.
    scale: f64,
    tied: bool,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Bart {
    shared: Embedding,
    #[module(config = config.sides[0])]
    encoder: Stack<Layer>,
    #[module(config = config.sides[1])]
    decoder: Stack<Crossing>,
    #[module(rename = if config.tied { "shared" } else { "lm_head" })]
    lm_head: Linear,
    #[axes(_, vocab)]
    final_logits_bias: Option<Tensor>,
    #[module(value = config.scale)]
    scale: f64,
}

#[derive(Debug, Module)]
#[module(config = Side)]
struct Stack<L: FromWeights<Side>> {
    embed_positions: Embedding,
    layernorm_embedding: LayerNorm,
    #[module(len = config.layers)]
    layers: Vec<L>,
}

#[derive(Debug, Module)]
#[module(config = Side)]
struct Layer {
    #[module(config = Heads(NAMES, config.heads))]
    self_attn: MultiHead,
    self_attn_layer_norm: LayerNorm,
    #[module(flatten, config = Layers(&["fc1", "fc2"], config.activation))]
    mlp: Mlp,
    final_layer_norm: LayerNorm,
}

/// One of the decoder's.
#[derive(Debug, Module)]
#[module(config = Side)]
struct Crossing {
    #[module(flatten)]
    own: Layer,
    #[module(config = Heads(NAMES, config.heads))]
    encoder_attn: MultiHead,
    encoder_attn_layer_norm: LayerNorm,
}

impl Layer {
    fn feed(&self, x: Tensor) -> Tensor {
        self.final_layer_norm.forward(x + self.mlp.forward(x)).tap("")
    }
}

impl Crossing {
    /// `x` already has its attention to its own text added, and `cross` gives that to the prompt.
    fn finish(&self, x: Tensor, cross: impl FnOnce(&MultiHead, Tensor) -> Tensor) -> Tensor {
        let x = self.own.self_attn_layer_norm.forward(x);
        self.own.feed(self.encoder_attn_layer_norm.forward(x + cross(&self.encoder_attn, x)))
    }
}

impl Bart {
    fn embed<L: FromWeights<Side>>(
        &self,
        stack: &Stack<L>,
        ids: Tensor,
        positions: Option<Tensor>,
    ) -> Tensor {
        let positions =
            positions.unwrap_or_else(|| Tensor::arange(("s", ids.dim("s")), DType::I32));
        stack.layernorm_embedding.forward(
            look_up(&self.shared, ids) * self.scale
                + look_up(&stack.embed_positions, positions + OFFSET),
        )
    }

    /// The decoder's features at each text's last token, when it reads the text after the token `start`.
    fn summary(&self, Texts { ids, lengths, real, .. }: Texts, start: u32) -> Tensor {
        let layer = |layer: &Crossing, (x, encoded, visible): (Tensor, Tensor, Tensor)| {
            let x = x + layer.own.self_attn.forward(x, &Attention::new().causal());
            layer.finish(x, |cross, x| {
                cross.forward_apart([x, encoded, encoded], &Attention::new().mask(visible))
            })
        };
        let (x, encoded) =
            (self.embed(&self.decoder, ids.pad("s", 1, -1, start), None), self.encode(ids, real));
        self.decoder
            .layers
            .iter()
            .fold(x, |x, it| it.call(layer, (x, encoded, real.rename("s", "k"))))
            .take("s", lengths - 1)
    }
}

impl EncoderDecoder for Bart {
    fn attentions(&self) -> Vec<[&MultiHead; 2]> {
        self.decoder.layers.iter().map(|it| [&it.own.self_attn, &it.encoder_attn]).collect()
    }

    fn rows(&self) -> Vec<Rows> {
        let encoded = self
            .encoder
            .layers
            .iter()
            .map(|it| Rows::of_layer_norm(&it.final_layer_norm))
            .next_back();
        let inputs = [&self.decoder.layernorm_embedding]
            .into_iter()
            .chain(self.decoder.layers.iter().map(|it| &it.own.final_layer_norm))
            .map(Rows::of_layer_norm);
        let each = self.decoder.layers.iter().zip(inputs).zip(encoded.iter().cycle()).flat_map(
            |((it, input), encoded)| {
                [
                    it.own.self_attn.rows(&input, &input),
                    it.encoder_attn
                        .rows(&Rows::of_layer_norm(&it.own.self_attn_layer_norm), encoded),
                ]
            },
        );
        each.flatten().collect()
    }

    fn encode(&self, ids: Tensor, real: Tensor) -> Tensor {
        let layer = |layer: &Layer, (x, visible): (Tensor, Tensor)| {
            layer.feed(
                layer
                    .self_attn_layer_norm
                    .forward(x + layer.self_attn.forward(x, &Attention::new().mask(visible))),
            )
        };
        self.encoder.layers.iter().fold(self.embed(&self.encoder, ids, None), |x, it| {
            it.call(layer, (x, real.rename("s", "k")))
        })
    }

    fn decode(&self, turn: &Turn, memories: Vec<Memory>, caches: Caches) -> (Tensor, Caches) {
        let x = self.embed(&self.decoder, turn.ids, Some(turn.positions));
        let (x, caches) = through_layers(
            &self.decoder.layers,
            (x, memories, caches),
            |layer, (x, memories, caches)| {
                let own = |row: usize| {
                    (
                        turn.ancestry.into_iter().fold(Attention::new(), Attention::mask),
                        turn.cells[row],
                    )
                };
                let (attended, caches) = layer.own.self_attn.cached(x, own, caches);
                // Standing at the prompt's last token, it reads no padding.
                let how = |row: usize| Attention::new().causal().start(turn.lens[row] - 1);
                (layer.finish(x + attended, |cross, x| cross.cross(x, how, &memories)), caches)
            },
        );
        let bias = self.final_logits_bias.map(|it| it.squeeze(0).rename("vocab", "out"));
        (Linear::new(self.lm_head.weight, bias).forward(x).rename("d", "vocab"), caches)
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let generates =
        json.expect_architecture(&["ForConditionalGeneration", "ForSequenceClassification"])? == 0;
    options.check_for("a bart model", generates)?;
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a bart model")?;
    let side = |name: &str| -> Result<Side> {
        let (layers, heads) = (
            json.layers(&format!("{name}_layers"), Some(12))?,
            json.size(&format!("{name}_attention_heads"), Some(16))?,
        );
        Ok(Side { layers, heads, activation: activation(&json, "activation_function", "gelu")? })
    };
    let scale =
        if json.or("scale_embedding", false)? { json.or("d_model", 1024f64)?.sqrt() } else { 1.0 };
    let mut config = Config {
        sides: [side("encoder")?, side("decoder")?],
        scale,
        tied: !generates || json.or("tie_word_embeddings", true)?,
    };
    let (longest, start) =
        (json.size("max_position_embeddings", Some(1024))?, json.or("decoder_start_token_id", 2)?);
    let generation = generates.then(|| generation::read_with_beams(files, options)).transpose()?;
    let text = generation.iter().map(|json| -> Result<_> {
        let mut text = TextAssets::generating(files, json)?;
        (text.settings.decoder_start, text.settings.beams) =
            (Some(json.or("decoder_start_token_id", start)?), generation::beams(json)?);
        Ok((text, context_within(options.shapes.context, longest, longest)?))
    });
    let text = text.last().transpose()?;

    let is_used = |name: &str| {
        !name.ends_with(".version")
            && if generates {
                !name.starts_with("classification_head")
            } else {
                !name.starts_with("lm_head")
            }
    };
    let mut weights = files.weights_renamed(|name| {
        Some(name.strip_prefix("model.").unwrap_or(name)).filter(|it| is_used(it)).map(String::from)
    })?;
    for copy in ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"] {
        let is_copy;
        (weights, is_copy) = tie(weights, ["shared.weight", copy], true)?;
        if !is_copy {
            return Err(Error::Invalid(format!(
                "`{copy}` of {} differs from `shared.weight`, which zmlc does not implement",
                files.origin()
            )));
        }
    }
    (weights, config.tied) = tie(weights, ["shared.weight", "lm_head.weight"], config.tied)?;
    let weights = options.store(&weights)?;
    let model = Bart::load(&weights, &config)?;
    if let Some(text) = text {
        return seq2seq::add(builder, (&model, &weights), text, options);
    }
    let head = Mlp::load(
        &weights.at("classification_head"),
        &Layers(&["dense", "out_proj"], Tensor::tanh),
    )?;
    let sizes = [model.shared.weight.dim("vocab"), longest];
    encoders::add_classifier(
        builder,
        (files, options),
        (&model, &weights, sizes),
        false,
        |model, texts| head.forward(model.summary(texts, start)),
    )
}
