use super::{Attention, KvCache, Linear, RmsNorm, Rope, Step};
use crate::{Module, Tensor, ops::Dot};

/// Multi-head latent attention, as DeepSeek has it. All heads' keys and values are linear maps of one short vector for each token.
///
/// The cache holds that vector, with the rotated part of the key that the heads share. The maps are applied to the queries and to the results instead.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct LatentAttention {
    /// Makes the latent, and then the rotated part of the key.
    pub kv_a_proj_with_mqa: Linear,
    /// Of the latent.
    pub kv_a_layernorm: RmsNorm,
    /// For each head, the latent's features by those of a key's other part.
    #[axes(h, d, hd)]
    pub k_b_proj: Tensor,
    /// For each head, the features of a value by the latent's.
    #[axes(h, hd, d)]
    pub v_b_proj: Tensor,
}

impl LatentAttention {
    /// The features that its [latent](KvCache::latent) cache has for each position, in one head.
    pub fn cache_features(&self) -> usize {
        self.kv_a_proj_with_mqa.weight.dim("out")
    }

    /// Attends for the tokens `x`. `queries` has the axes `s`, `h` and `hd`, whose last features are the ones to rotate, and the result has those axes too.
    ///
    /// `attention` must state its scale, since the default would count the latent's features.
    #[track_caller]
    pub fn forward(
        &self,
        [x, queries]: [Tensor; 2],
        (step, attention, rope): (&Step, &Attention<'_>, &Rope),
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let ([rank, still], both) =
            ([1, 2].map(|axis| self.k_b_proj.dim(axis)), self.kv_a_proj_with_mqa.forward(x));
        let latent = self.kv_a_layernorm.forward(both.slice(-1, ..rank));
        let latents = Tensor::concat([latent, rope.apply_in(both.slice(-1, rank..), step)], -1)
            .rename(-1, "hd")
            .expand(1, ("h", 1));
        let by_heads = |rows: Tensor, maps: Tensor| {
            let each = rows.unnamed().dot_general(
                maps.unnamed().convert(rows.dtype()),
                Dot::new().batch(1, 0).contract(2, 2),
            );
            each.swap_axes(0, 1).named(["s", "h", "hd"])
        };
        let queries = [
            by_heads(queries.slice("hd", ..still), self.k_b_proj),
            rope.apply_in(queries.slice("hd", still..), step),
        ];
        let (mixed, cache) =
            step.attend_latent(attention, [Tensor::concat(queries, "hd"), latents], cache);
        (by_heads(mixed.slice("hd", ..rank), self.v_b_proj), cache)
    }
}
