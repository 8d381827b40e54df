use zmlc_compiler::{
    nn::{Attention, KvCache, Linear, RmsNorm, Rope, Step},
    prelude::*,
};

use super::{Layer, Mixer, Rows};
use crate::CacheSpec;

/// An RMS norm with a [`Layer`]'s epsilon and offset.
#[derive(Debug, Module)]
#[module(config = Layer)]
pub struct Norm {
    #[module(flatten, map = |norm| norm.with_eps(config.eps))]
    plain: RmsNorm,
    #[module(value = config.norm_offset)]
    offset: f64,
}

impl Norm {
    /// Its results.
    pub fn rows(&self) -> Rows {
        Rows::of_rms_norm(&self.plain, self.offset)
    }

    /// Normalizes the last axis.
    pub fn forward(&self, x: Tensor) -> Tensor {
        let mut norm = self.plain.clone();
        if self.offset != 0.0 {
            norm.weight = norm.weight.convert(DType::F32) + self.offset;
        }
        norm.forward(x)
    }
}

/// A decoder's attention, with transformers' names: grouped heads, perhaps a norm for each, and a rotation.
#[derive(Debug, Module)]
#[module(config = Layer)]
pub struct SelfAttention {
    #[module(split = "out")]
    q_proj: Linear,
    #[module(split = "out")]
    k_proj: Linear,
    #[module(split = "out")]
    v_proj: Linear,
    #[module(split = "d")]
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    /// Its settings.
    #[module(value = config.clone())]
    pub layer: Layer,
}

impl SelfAttention {
    /// The projection of `x`, with the axes `s`, `h` and `hd`.
    pub fn queries(&self, x: Tensor) -> Tensor {
        self.q_proj.forward(x).split_axis("d", [("h", Some(self.layer.heads)), ("hd", None)])
    }

    /// Normalizes and rotates the `queries`, and has them attend to the keys and values of `x` and of the cache.
    pub fn attend(
        &self,
        [x, queries]: [Tensor; 2],
        (step, attention): (&Step, &Attention<'_>),
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let Layer { kv_heads, head_dim, ref rope, .. } = self.layer;
        let project = |linear: &Linear| {
            linear.forward(x).split_axis("d", [("h", kv_heads), ("hd", head_dim)])
        };
        let rotate = |x, norm: &Option<Norm>| {
            rope.iter()
                .fold(norm.as_ref().map_or(x, |it| it.forward(x)), |x, it| it.apply_in(x, step))
        };
        step.attend(
            attention,
            [
                rotate(queries, &self.q_norm),
                rotate(project(&self.k_proj), &self.k_norm),
                project(&self.v_proj),
            ],
            cache,
        )
    }

    /// Projects what that gives.
    pub fn output(&self, mixed: Tensor) -> Tensor {
        self.o_proj.forward(mixed.merge(["h", "hd"], "d"))
    }
}

impl Mixer for SelfAttention {
    fn caches(&self) -> Vec<CacheSpec> {
        vec![self.layer.cache()]
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        let mixed;
        (mixed, caches[0]) =
            self.attend([x, self.queries(x)], (step, &self.layer.attention()), caches[0].clone());
        self.output(mixed)
    }

    fn rows(&self, input: &Rows) -> Option<Vec<Rows>> {
        let growth = self.layer.rope.as_ref().map_or(1.0, Rope::largest_growth);
        let rotated = |linear, norm: &Option<Norm>| {
            norm.as_ref().map_or_else(|| input.through(linear), Norm::rows).times(growth)
        };
        Some(vec![
            rotated(&self.q_proj, &self.q_norm),
            rotated(&self.k_proj, &self.k_norm),
            input.through(&self.v_proj),
        ])
    }
}
