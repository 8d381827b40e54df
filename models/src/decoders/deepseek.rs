//! DeepSeek-V3 and R1: latent attention, and experts that are chosen by groups.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{KvCache, LatentAttention, Linear, RmsNorm, Rope, RopeLayout, Routing, Step},
    prelude::*,
    runtime::weights::Storage,
};

use crate::{
    CacheSpec, Folder, Json, ModelOptions,
    blocks::{Checkpoint, Config, Layer, Mixer, rope},
    files::quantized::in_order,
};

/// Its layer's `head_dim` counts only the features that are rotated.
#[derive(Debug, Module)]
#[module(config = Layer)]
struct Attention {
    #[module(flatten)]
    queries: Queries,
    #[module(flatten)]
    latent: LatentAttention,
    o_proj: Linear,
    #[module(value = config.clone())]
    layer: Layer,
}

#[derive(Debug, Module)]
enum Queries {
    #[module(when = !weights.at("q_a_proj").is_empty())]
    LowRank {
        q_a_proj: Linear,
        q_a_layernorm: RmsNorm,
        q_b_proj: Linear,
    },
    Full {
        q_proj: Linear,
    },
}

impl Mixer for Attention {
    fn caches(&self) -> Vec<CacheSpec> {
        vec![CacheSpec::latent(self.latent.cache_features())]
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        let queries = match &self.queries {
            Queries::LowRank { q_a_proj, q_a_layernorm, q_b_proj } => {
                q_b_proj.forward(q_a_layernorm.forward(q_a_proj.forward(x)))
            }
            Queries::Full { q_proj } => q_proj.forward(x),
        };
        let (queries, still) = (
            queries.split_axis("d", [("h", Some(self.layer.heads)), ("hd", None)]),
            Rope::new(1.0).partial(0),
        );
        let how = (step, &self.layer.attention(), self.layer.rope.as_ref().unwrap_or(&still));
        let mixed;
        (mixed, caches[0]) = self.latent.forward([x, queries], how, caches[0].clone());
        self.o_proj.forward(mixed.merge(["h", "hd"], "d"))
    }
}

/// Gives the layers after the dense ones their routing.
pub(crate) fn route(json: &Json, config: &mut Config) -> Result<()> {
    json.expect("scoring_func", "sigmoid")?;
    json.expect("topk_method", "noaux_tc")?;
    json.expect("moe_layer_freq", 1)?;
    let [experts, groups, kept] =
        ["n_routed_experts", "n_group", "topk_group"].map(|key| json.size(key, None));
    let (experts, groups, kept) = (experts?, groups?, kept?);
    if kept < groups && (!experts.is_multiple_of(groups) || experts < 2 * groups) {
        return Err(json.unsupported("n_group", "equal groups of at least two experts"));
    }
    let routing =
        Routing::new(json.size("num_experts_per_tok", Some(8))?).sigmoid().groups(groups, kept);
    let routing = routing
        .normalized(json.or("norm_topk_prob", true)?)
        .scale(json.get("routed_scaling_factor")?);
    let first: usize = json.get("first_k_dense_replace")?;
    config.each(|at, layer| layer.routing = (at >= first).then_some(routing));
    Ok(())
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let mut json = files.config()?.without(&["head_dim", "mlp_bias"]).with_defaults(&json!({
        "n_routed_experts": 256, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
    }));
    json.expect_architecture(&["ForCausalLM"])?;
    let (still, rotated) =
        (json.size("qk_nope_head_dim", Some(128))?, json.size("qk_rope_head_dim", Some(64))?);
    json = json.with_defaults(&json!({ "head_dim": rotated }));
    let mut config = Config::read(&json, json!({ "max_position_embeddings": 4096 }))?;
    if json.or("attention_bias", false)? {
        config.optional = vec!["q_a_proj.bias", "kv_a_proj_with_mqa.bias", "o_proj.bias"];
    }
    route(&json, &mut config)?;
    let (rotation, is_interleaved) =
        (rope::parameters(&json, 1e4)?, json.or("rope_interleave", true)?);
    let is_scaled =
        rotation.or("rope_type", rotation.or("type", "default".to_owned())?)? != "default";
    let growth = 1.0
        + 0.1
            * rotation.or("mscale_all_dim", 0.0)?
            * if is_scaled { rotation.or("factor", 1f64)?.max(1.0).ln() } else { 0.0 };
    config.each(|_, layer| {
        layer.scale = Some(growth * growth / ((still + rotated) as f64).sqrt());
        layer
            .change_rope(|it| if is_interleaved { it.layout(RopeLayout::Interleaved) } else { it });
    });
    add_parts(builder, Checkpoint::read(files, &config, options)?, config, still)
}

/// `still` counts the features of a key that are not rotated.
pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    mut checkpoint: Checkpoint<'_>,
    config: Config,
    still: usize,
) -> Result<()> {
    let (weights, heads, mut made) = (&checkpoint.weights, config.layers[0].heads, Vec::new());
    // Each head has its own matrices, which are small beside the layer's others, and are kept as floats.
    let floats = |name: &str| -> Result<_> {
        let all = in_order(weights, name)?;
        Ok(if weights.quantization(name)?.is_some() {
            all.stored_as(Storage::Dense(DType::F16))?
        } else {
            all
        })
    };
    for (name, shape) in weights.iter() {
        if let Some(layer) = name.strip_suffix("kv_b_proj.weight") {
            let each = shape.dim(0)? / heads;
            let both = floats(name)?.reshaped(&[heads, each, shape.dim(1)?])?;
            made.push((format!("{layer}k_b_proj"), both.slice(1, 0..still)?.transposed()?));
            made.push((format!("{layer}v_b_proj"), both.slice(1, still..each)?));
        } else if name.ends_with(".k_b_proj") || name.ends_with(".v_b_proj") {
            made.push((name.into(), floats(name)?));
        }
    }
    checkpoint.weights =
        weights.renamed(|name| (!name.contains(".kv_b_proj.")).then(|| name.into()))?.with(made);
    checkpoint.add_stack(builder, config, Attention::load)
}
