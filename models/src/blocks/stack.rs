//! The decoder that most families are.

use zmlc_compiler::{
    Result,
    nn::{Embedding, KvCache, Linear, Step},
    prelude::*,
};

use super::{Config, FeedForward, Layer, Norm, Rows, look_up};
use crate::{CacheSpec, Decoder};

/// The part of a decoder's layer in which its tokens meet.
pub trait Mixer: Module {
    /// What it remembers.
    fn caches(&self) -> Vec<CacheSpec>;

    /// Mixes `x`, which has the axes `s` and `d`, and updates its caches.
    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor;

    /// All its queries, keys and values, given its `input`. Unless every layer tells, the cache is `f32` by default.
    fn rows(&self, _input: &Rows) -> Option<Vec<Rows>> {
        None
    }
}

/// What a decoder has before its layers and after them.
#[derive(Debug, Module)]
#[module(config = Config)]
pub struct Ends {
    #[module(rename = "model.embed_tokens", split = "vocab")]
    embedding: Embedding,
    #[module(rename = "model.norm", config = config.layers[0])]
    norm: Norm,
    #[module(rename = if config.tied { "model.embed_tokens" } else { "lm_head" }, split = "out")]
    lm_head: Linear,
}

impl Ends {
    /// The rows of `ids`, perhaps times the root of their length. An image's tokens get the first of its features instead.
    pub fn embed(&self, ids: Tensor, step: &Step, is_scaled: bool) -> Tensor {
        let x = look_up(&self.embedding, ids);
        let x = if is_scaled { x * (x.dim("d") as f64).sqrt() } else { x };
        step.image()
            .map_or(x, |[features, is_image]| is_image.select(features.slice("d", ..x.dim("d")), x))
    }

    /// The last layer's result `x`, normalized.
    pub fn features(&self, x: Tensor) -> Tensor {
        self.norm.forward(x)
    }

    /// The logits after each sequence's last token, under any soft `cap`.
    pub fn logits(&self, x: Tensor, step: &Step, cap: Option<f64>) -> Tensor {
        let logits = self.lm_head.forward(self.features(step.last(x))).rename("d", "vocab");
        cap.map_or(logits, |cap| (logits / cap).tanh() * cap)
    }

    /// The output layer's rows, one for each token.
    pub fn head(&self) -> Embedding {
        Embedding::new(self.lm_head.weight)
    }
}

/// A decoder in which each layer adds a [`Mixer`] of its normalized input, and then likewise a [`FeedForward`]. It has Llama's names.
#[derive(Debug, Module)]
#[module(custom_load)]
pub struct Stack<M> {
    /// Its embedding and its output layer.
    #[module(flatten)]
    pub ends: Ends,
    #[module(rename = "model.layers")]
    layers: Vec<Block<M>>,
    #[module(skip)]
    max_context: usize,
}

#[derive(Debug, Module)]
#[module(custom_load)]
struct Block<M> {
    input_layernorm: Norm,
    #[module(rename = "self_attn")]
    mixer: M,
    post_attention_layernorm: Norm,
    mlp: FeedForward,
}

impl<M: Mixer> Stack<M> {
    /// `mixer` loads one from a layer's weights at `self_attn`.
    pub fn load(
        weights: &Weights,
        config: &Config,
        mixer: impl Fn(&Weights, &Layer) -> Result<M>,
    ) -> Result<Stack<M>> {
        let block = |(at, layer): (usize, &Layer)| {
            let own = |name: &str| weights.at("model.layers").at(at).at(name);
            Ok(Block {
                input_layernorm: Norm::load(&own("input_layernorm"), layer)?,
                mixer: mixer(&own("self_attn"), layer)?,
                post_attention_layernorm: Norm::load(&own("post_attention_layernorm"), layer)?,
                mlp: FeedForward::load(&own("mlp"), layer)?,
            })
        };
        let ends = Ends::load(weights, config)?;
        Ok(Stack {
            ends,
            layers: config.layers.iter().enumerate().map(block).collect::<Result<_>>()?,
            max_context: config.max_context,
        })
    }

    /// All that its attention takes, if that is known.
    pub fn rows(&self) -> Option<Vec<Rows>> {
        let each = self.layers.iter().map(|it| it.mixer.rows(&it.input_layernorm.rows()));
        Some(each.collect::<Option<Vec<_>>>()?.concat())
    }

    /// The last layer's result, and the caches. Any further features of an image are added after the first layers in turn.
    pub fn hidden(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let (mut x, mut caches, mut updated) =
            (self.ends.embed(ids, step, false), caches.into_iter(), Vec::new());
        for (layer, end) in self.layers.iter().zip((2..).map({
            let width = x.dim("d");
            move |it| it * width
        })) {
            let own = Vec::from_iter(caches.by_ref().take(layer.mixer.caches().len()));
            let (y, own) = layer.call(|layer, (x, own)| layer.forward(x, step, own), (x, own));
            let more = step.image().filter(|it| it[0].dim("d") >= end);
            x = more.map_or(y, |[features, is_image]| {
                is_image.select(y + features.slice("d", end - y.dim("d")..end), y)
            });
            updated.extend(own);
        }
        (x, updated)
    }
}

impl<M: Mixer> Block<M> {
    fn forward(&self, x: Tensor, step: &Step, mut caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let x = x + self
            .mixer
            .forward(self.input_layernorm.forward(x), step, &mut caches)
            .tap("self_attn");
        let x = x + self.mlp.forward(self.post_attention_layernorm.forward(x)).tap("mlp");
        (x.tap(""), caches)
    }
}

impl<M: Mixer> Decoder for Stack<M> {
    fn max_context(&self) -> usize {
        self.max_context
    }

    fn caches(&self) -> Vec<CacheSpec> {
        self.layers.iter().flat_map(|it| it.mixer.caches()).collect()
    }

    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let (x, caches) = self.hidden(ids, step, caches);
        (self.ends.logits(x, step, None), caches)
    }
}
