//! GPT-2.

use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Embedding, KvCache, LayerNorm, Linear, Step},
    prelude::*,
};

use crate::{
    Decoder, Folder, Json, ModelOptions, TextAssets,
    blocks::Rows,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, look_up, tie, unfuse},
    decoders::add_checked,
    options::context_within,
};

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub layers: usize,
    pub heads: usize,
    pub eps: f64,
    pub activation: Activation,
    /// Whether scores are divided by the root of a head's features, and by the layer's number.
    pub scaled: [bool; 2],
    pub tied: bool,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    #[module(len = config.layers)]
    h: Vec<Layer>,
    #[module(map = |norm| norm.with_eps(config.eps))]
    ln_f: LayerNorm,
    #[module(rename = if config.tied { "wte" } else { "lm_head" })]
    lm_head: Linear,
    #[module(value = config.scaled)]
    scaled: [bool; 2],
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(map = |norm| norm.with_eps(config.eps))]
    ln_1: LayerNorm,
    #[module(config = Heads(["query", "key", "value", "output"], config.heads))]
    attn: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    ln_2: LayerNorm,
    #[module(config = Layers(&["up", "down"], config.activation))]
    mlp: Mlp,
}

impl Decoder for Gpt2 {
    fn max_context(&self) -> usize {
        self.wpe.weight.dim("vocab")
    }

    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        self.h.iter().map(|layer| layer.attn.sizes()).collect()
    }

    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let (mut x, mut updated) =
            (look_up(&self.wte, ids) + look_up(&self.wpe, step.positions()), Vec::new());
        for ((layer, cache), number) in self.h.iter().zip(caches).zip(1..) {
            let divisors = [(layer.attn.sizes()[1] as f64).sqrt(), f64::from(number)];
            let divisor: f64 =
                divisors.iter().zip(self.scaled).filter(|it| it.1).map(|it| it.0).product();
            let attention = Attention::new().scale(divisor.recip());
            let (y, cache) = layer
                .call(|layer, (x, cache)| layer.forward(x, step, &attention, cache), (x, cache));
            x = y;
            updated.push(cache);
        }
        (self.lm_head.forward(self.ln_f.forward(step.last(x))).rename("d", "vocab"), updated)
    }
}

impl Layer {
    fn forward(
        &self,
        x: Tensor,
        step: &Step,
        attention: &Attention<'_>,
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let (attended, cache) =
            self.attn.between(self.ln_1.forward(x), |rows| step.attend(attention, rows, cache));
        let x = x + attended.tap("attn");
        ((x + self.mlp.forward(self.ln_2.forward(x)).tap("mlp")).tap(""), cache)
    }
}

fn config(json: &Json) -> Result<Config> {
    json.expect_architecture(&["LMHeadModel"])?;
    json.expect("add_cross_attention", false)?;
    Ok(Config {
        layers: json.layers("n_layer", Some(12))?,
        heads: json.size("n_head", Some(12))?,
        eps: json.or("layer_norm_epsilon", 1e-5)?,
        activation: activation(json, "activation_function", "gelu_new")?,
        scaled: [
            json.or("scale_attn_weights", true)?,
            json.or("scale_attn_by_inverse_layer_idx", false)?,
        ],
        tied: json.or("tie_word_embeddings", true)?,
    })
}

/// The checkpoint's matrices have a column for each output. They get rows, and new names so that they are turned only once.
fn with_rows(weights: &Weights) -> Result<Weights> {
    const NAMES: [(&str, &str); 4] = [
        ("attn.c_attn", "attn.qkv"),
        ("attn.c_proj", "attn.output"),
        ("mlp.c_fc", "mlp.up"),
        ("mlp.c_proj", "mlp.down"),
    ];
    let matrices = weights.iter().filter(|(name, shape)| name.contains(".c_") && shape.rank() == 2);
    let turned = matrices.map(|(name, _)| Ok((name, weights.lazy(name)?.transposed()?)));
    Ok(weights.with(turned.collect::<Result<Vec<_>>>()?).renamed(|name| {
        let is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
        let name = name.strip_prefix("transformer.").unwrap_or(name).to_owned();
        (!is_mask).then(|| NAMES.iter().fold(name, |name, (old, new)| name.replace(old, new)))
    })?)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let (config, text) = (config(&json)?, TextAssets::read(files, options)?);
    // Before any weights are downloaded.
    let longest = json.size("n_positions", Some(1024))?;
    context_within(options.shapes.context, longest, longest)?;
    add_parts(builder, config, with_rows(&files.weights()?)?, &text, options)
}

pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    config: Config,
    weights: Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    let weights = unfuse(weights, "qkv", &[("query", None), ("key", None), ("value", None)])?;
    let (weights, tied) = tie(weights, ["wte.weight", "lm_head.weight"], config.tied)?;
    let weights = options.store(&weights)?;
    let model = Gpt2::from_weights_with(&weights, &Config { tied, ..config })?;
    let rows = model.h.iter().flat_map(|layer| {
        let input = Rows::of_layer_norm(&layer.ln_1);
        layer.attn.rows(&input, &input)
    });
    add_checked(builder, (&model, &Vec::from_iter(rows)), &weights, text, options)
}
