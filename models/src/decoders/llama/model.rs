use zmlc_compiler::{
    nn::{Attention, Embedding, KvCache, Linear, RmsNorm, Rope, Step},
    prelude::*,
};

use super::{Config, experts::FeedForward};
use crate::{CacheSpec, Decoder, blocks::look_up, cache::Rows};

/// A decoder of the Llama family, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
pub(crate) struct Llama {
    #[module(rename = "model.embed_tokens", split = "vocab")]
    embedding: Embedding,
    #[module(rename = "model.layers", len = config.windows.len())]
    layers: Vec<Layer>,
    #[module(rename = "model.norm")]
    norm: Norm,
    #[module(rename = if config.tied { "model.embed_tokens" } else { "lm_head" }, split = "out")]
    lm_head: Linear,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    input_layernorm: Norm,
    self_attn: SelfAttention,
    post_attention_layernorm: Norm,
    mlp: FeedForward,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(crate) struct SelfAttention {
    #[module(split = "out")]
    q_proj: Linear,
    #[module(split = "out")]
    k_proj: Linear,
    #[module(split = "out")]
    v_proj: Linear,
    #[module(split = "d")]
    o_proj: Linear,
    /// Qwen3 and Gemma 3 normalize each head.
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(crate) struct Norm {
    #[module(flatten, map = |norm| norm.with_eps(config.eps))]
    plain: RmsNorm,
    #[module(value = config.norm_offset)]
    offset: f64,
}

impl Llama {
    /// All that its attention takes.
    pub fn rows(&self) -> Vec<Rows> {
        let of = |it: &Layer| it.self_attn.rows(&it.input_layernorm, &self.config.rope);
        self.layers.iter().flat_map(of).collect()
    }
}

impl Decoder for Llama {
    fn max_context(&self) -> usize {
        self.config.max_context
    }

    fn caches(&self) -> Vec<CacheSpec> {
        self.config.caches()
    }

    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let mut x = look_up(&self.embedding, ids);
        let mut updated = Vec::new();
        for ((layer, cache), &window) in self.layers.iter().zip(caches).zip(&self.config.windows) {
            let how = (
                step,
                &Attention::new().sliding_window(window.unwrap_or(usize::MAX)),
                &self.config.rope,
            );
            let (y, cache) =
                layer.call(|layer, (x, cache)| layer.forward(x, how, cache), (x, cache));
            x = y;
            updated.push(cache);
        }
        (self.lm_head.forward(self.norm.forward(step.last(x))).rename("d", "vocab"), updated)
    }
}

impl Layer {
    fn forward(
        &self,
        x: Tensor,
        how: (&Step, &Attention<'_>, &Rope),
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let (attended, cache) = self.self_attn.forward(self.input_layernorm.forward(x), how, cache);
        let x = x + attended.tap("self_attn");
        let x = x + self.mlp.forward(self.post_attention_layernorm.forward(x)).tap("mlp");
        (x.tap(""), cache)
    }
}

impl SelfAttention {
    pub fn forward(
        &self,
        x: Tensor,
        (step, attention, rope): (&Step, &Attention<'_>, &Rope),
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let Config { heads, kv_heads, head_dim, .. } = self.config;
        let project = |linear: &Linear, heads| {
            linear.forward(x).split_axis("d", [("h", heads), ("hd", head_dim)])
        };
        let rotate = |x, norm: &Option<Norm>| {
            rope.apply_in(norm.as_ref().map_or(x, |norm| norm.forward(x)), step)
        };

        let queries = rotate(project(&self.q_proj, heads), &self.q_norm);
        let keys = rotate(project(&self.k_proj, kv_heads), &self.k_norm);
        let (mixed, cache) =
            step.attend(attention, [queries, keys, project(&self.v_proj, kv_heads)], cache);
        (self.o_proj.forward(mixed.merge(["h", "hd"], "d")), cache)
    }

    /// Its queries, keys and values, given the norm before it.
    pub fn rows(&self, input: &Norm, rope: &Rope) -> [Rows; 3] {
        let rotated = |linear, norm: &Option<Norm>| {
            norm.as_ref()
                .map_or_else(|| input.rows().through(linear), Norm::rows)
                .times(rope.largest_growth())
        };
        [
            rotated(&self.q_proj, &self.q_norm),
            rotated(&self.k_proj, &self.k_norm),
            input.rows().through(&self.v_proj),
        ]
    }
}

impl Norm {
    fn rows(&self) -> Rows {
        Rows::of_rms_norm(&self.plain, self.offset)
    }

    pub fn forward(&self, x: Tensor) -> Tensor {
        let mut norm = self.plain.clone();
        if self.offset != 0.0 {
            norm.weight = norm.weight.convert(DType::F32) + self.offset;
        }
        norm.forward(x)
    }
}
