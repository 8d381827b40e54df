//! T5 and Flan-T5.

use zmlc_compiler::{
    ArtifactBuilder, Error, Result,
    nn::{Attention, Embedding, Linear, RmsNorm},
    prelude::*,
};

use super::seq2seq::{self, Caches, EncoderDecoder, Turn};
use crate::{
    Folder, Json, ModelOptions, TextAssets,
    blocks::Rows,
    blocks::{
        Activation, Heads, Layers, Memory, Mlp, MultiHead, RelativeBias, look_up, named_activation,
        through_layers, tie,
    },
    encoders::{Texts, sentence::Sentence},
    files::generation,
    options::context_within,
};

/// No weight limits a text's length, but the bias grows with its square.
const MAX_CONTEXT: usize = 8192;

#[derive(Debug, Clone)]
struct Config {
    layers: usize,
    heads: usize,
    eps: f64,
    mlp: (&'static [&'static str], Activation),
    max_distance: usize,
    is_decoder: bool,
}

/// The encoder or the decoder.
#[derive(Debug, Module)]
#[module(config = Config)]
struct Stack {
    #[module(len = config.layers)]
    block: Vec<Block>,
    #[module(rename = "block.0.layer.0.SelfAttention.relative_attention_bias", config = config.max_distance)]
    bias: RelativeBias,
    #[module(map = |norm| norm.with_eps(config.eps))]
    final_layer_norm: RmsNorm,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Block {
    #[module(rename = "layer.0.layer_norm", map = |norm| norm.with_eps(config.eps))]
    attention_norm: RmsNorm,
    #[module(rename = "layer.0.SelfAttention", config = Heads(["q", "k", "v", "o"], config.heads))]
    attention: MultiHead,
    #[module(rename = "layer.1.layer_norm", map = |norm| norm.with_eps(config.eps))]
    cross_norm: RmsNorm,
    #[module(rename = "layer.1.EncDecAttention", config = Heads(["q", "k", "v", "o"], config.heads))]
    cross: Option<MultiHead>,
    #[module(rename = format!("layer.{}.layer_norm", 1 + u8::from(config.is_decoder)), map = |norm| norm.with_eps(config.eps))]
    mlp_norm: RmsNorm,
    #[module(rename = format!("layer.{}.DenseReluDense", 1 + u8::from(config.is_decoder)), config = Layers(config.mlp.0, config.mlp.1))]
    mlp: Mlp,
}

impl Stack {
    /// `real` is false at padding.
    fn encode(&self, x: Tensor, real: Tensor) -> Tensor {
        let len = x.dim("s");
        let bias = self.bias.forward(Tensor::arange(("q", len), DType::I32), len, true);
        let visible = real.rename("s", "k").expand(-2, ("h", bias.dim("h"))).expand(-2, ("q", len));
        let layer = |block: &Block, (x, mask): (Tensor, Tensor)| {
            let attention = Attention::new().scale(1.0).mask(mask);
            block.feed(x + block.attention.forward(block.attention_norm.forward(x), &attention))
        };
        let mask = visible.select(bias, f32::NEG_INFINITY);
        self.final_layer_norm
            .forward(self.block.iter().fold(x, |x, block| block.call(layer, (x, mask))))
    }

    /// One token of each of several sequences.
    fn decode(
        &self,
        x: Tensor,
        Turn { cells: starts, lens, .. }: &Turn,
        memories: Vec<Memory>,
        caches: Caches,
    ) -> (Tensor, Caches) {
        let bias = |start: &Tensor| {
            self.bias.forward(start.expand(0, ("q", 1)), memories[0][0][0].dim("s"), false)
        };
        let (biases, plain) =
            (Vec::from_iter(starts.iter().map(bias)), || Attention::new().scale(1.0));
        let (x, caches) =
            through_layers(&self.block, (x, memories, caches), |block, (x, memories, caches)| {
                let own = |row: usize| (plain().mask(biases[row]), starts[row]);
                let (attended, caches) =
                    block.attention.cached(block.attention_norm.forward(x), own, caches);
                // Standing at the prompt's last token, it reads no padding.
                let how = |row: usize| plain().causal().start(lens[row] - 1);
                let cross =
                    |x, it: &MultiHead| x + it.cross(block.cross_norm.forward(x), how, &memories);
                (block.feed(block.cross.iter().fold(x + attended, cross)), caches)
            });
        (self.final_layer_norm.forward(x), caches)
    }
}

impl Block {
    fn feed(&self, x: Tensor) -> Tensor {
        (x + self.mlp.forward(self.mlp_norm.forward(x))).tap("")
    }
}

fn config(json: &Json) -> Result<Config> {
    let mlp: (&[&str], _) = match json.or("feed_forward_proj", "relu".to_owned())?.as_str() {
        "gated-gelu" => (&["wi_0", "wi_1", "wo"], named_activation("gelu_new")),
        name if name.starts_with("gated-") => {
            (&["wi_0", "wi_1", "wo"], named_activation(&name[6..]))
        }
        name => (&["wi", "wo"], named_activation(name)),
    };
    let unknown =
        || json.unsupported("feed_forward_proj", "relu, gelu and silu, each plain or gated");
    Ok(Config {
        layers: json.layers("num_layers", Some(6))?,
        heads: json.size("num_heads", Some(8))?,
        eps: json.or("layer_norm_epsilon", 1e-6)?,
        mlp: (mlp.0, mlp.1.ok_or_else(unknown)?),
        max_distance: json.size("relative_attention_max_distance", Some(128))?,
        is_decoder: false,
    })
}

/// Without the copies of the embedding that some checkpoints hold, and with only the encoder unless it `decodes`.
fn weights(files: &Folder, decodes: bool) -> Result<Weights> {
    let mut weights = files.weights()?;
    for copy in ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"] {
        let (fewer, is_copy) = tie(weights, ["shared.weight", copy], true)?;
        if !is_copy {
            return Err(Error::Invalid(format!(
                "`{copy}` of {} differs from `shared.weight`, which zmlc does not implement",
                files.origin()
            )));
        }
        weights = fewer;
    }
    let is_used = |name: &str| decodes || !name.starts_with("decoder.") && name != "lm_head.weight";
    Ok(weights.renamed(|name| {
        (is_used(name) && !name.contains("EncDecAttention.relative")).then(|| name.into())
    })?)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (json, sentence) = (files.config()?, Sentence::read(files)?);
    let classes = ["ForConditionalGeneration", "WithLMHeadModel", "EncoderModel"];
    let decodes =
        !(options.shapes.embeds || sentence.pools() || json.expect_architecture(&classes)? == 2);
    options.check_for("a t5 model", decodes)?;
    let (config, trained) = (config(&json)?, json.size("n_positions", Some(512))?.min(MAX_CONTEXT));
    if decodes {
        return add_generator(builder, files, (&config, trained), options);
    }
    let weights = options.store(&sentence.with_weights(files, weights(files, false)?)?)?;
    let (shared, encoder) = (
        Embedding::from_weights(&weights.at("shared"))?,
        Stack::from_weights_with(&weights.at("encoder"), &config)?,
    );
    let sizes =
        [shared.weight.dim("vocab"), options.shapes.context.unwrap_or(trained).min(MAX_CONTEXT)];
    let encode =
        |encoder: &Stack, texts: Texts| encoder.encode(look_up(&shared, texts.ids), texts.real);
    sentence.add(builder, (files, options), (&encoder, &weights, sizes), encode)
}

fn add_generator(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    (config, trained): (&Config, usize),
    options: &ModelOptions,
) -> Result<()> {
    let (json, mut text) = (files.config()?, TextAssets::read(files, options)?);
    let context = context_within(options.shapes.context, trained, MAX_CONTEXT)?;
    let start = json.or("decoder_start_token_id", json.or("pad_token_id", 0)?)?;
    text.settings.decoder_start =
        Some(generation::read(files, options)?.or("decoder_start_token_id", start)?);
    let (weights, tied) = tie(weights(files, true)?, ["shared.weight", "lm_head.weight"], true)?;
    let weights = options.store(&weights)?;
    let (shared, encoder) = (
        Embedding::from_weights(&weights.at("shared"))?,
        Stack::from_weights_with(&weights.at("encoder"), config)?,
    );
    let layers = json.layers("num_decoder_layers", Some(config.layers))?;
    let decoder = Stack::from_weights_with(
        &weights.at("decoder"),
        &Config { layers, is_decoder: true, ..config.clone() },
    )?;
    let lm_head = Linear::from_weights(&weights.at(if tied { "shared" } else { "lm_head" }))?;
    // The first T5 ties its head, and scales what goes into it.
    let is_scaled = json.or("scale_decoder_outputs", json.or("tie_word_embeddings", true)?)?;
    if decoder.block.iter().any(|block| block.cross.is_none()) {
        return Err(Error::Invalid(format!(
            "a decoder layer of {} has no EncDecAttention",
            files.origin()
        )));
    }
    seq2seq::add(
        builder,
        (&T5 { shared, encoder, decoder, lm_head, is_scaled }, &weights),
        (text, context),
        options,
    )
}

#[derive(Debug, Module)]
#[module(custom_load)]
struct T5 {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    lm_head: Linear,
    #[module(skip)]
    is_scaled: bool,
}

impl EncoderDecoder for T5 {
    fn attentions(&self) -> Vec<[&MultiHead; 2]> {
        self.decoder
            .block
            .iter()
            .filter_map(|it| Some([&it.attention, it.cross.as_ref()?]))
            .collect()
    }

    fn rows(&self) -> Vec<Rows> {
        let normed = |norm: &RmsNorm| Rows::of_rms_norm(norm, 0.0);
        let rows =
            self.decoder.block.iter().zip(self.attentions()).flat_map(|(block, [own, cross])| {
                let input = normed(&block.attention_norm);
                [
                    own.rows(&input, &input),
                    cross.rows(&normed(&block.cross_norm), &normed(&self.encoder.final_layer_norm)),
                ]
            });
        rows.flatten().collect()
    }

    fn encode(&self, ids: Tensor, real: Tensor) -> Tensor {
        self.encoder.encode(look_up(&self.shared, ids), real)
    }

    fn decode(&self, turn: &Turn, memories: Vec<Memory>, caches: Caches) -> (Tensor, Caches) {
        let (x, caches) =
            self.decoder.decode(look_up(&self.shared, turn.ids), turn, memories, caches);
        let x = if self.is_scaled { x * (x.dim("d") as f64).powf(-0.5) } else { x };
        (self.lm_head.forward(x).rename("d", "vocab"), caches)
    }
}
