//! Gemma 4. Beside Gemma 3's parts, a layer may have an input of its own for each token, experts, or the keys and values of an earlier one.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Error, Result,
    nn::{Embedding, Experts, KvCache, Linear, Rope, RopeScaling, Routing, Step},
    prelude::*,
};

use super::gemma;
use crate::{
    CacheSpec, Decoder, Folder, Json, ModelOptions,
    blocks::{Checkpoint, Config, Ends, GATED, Layer, Layers, Mlp, Norm, look_up, rope},
    towers,
};

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub base: Config,
    /// How many of the last layers have no keys and values of their own.
    pub sharing: usize,
    /// That of the logits.
    pub cap: Option<f64>,
    /// The token whose per-layer inputs an image's tokens get.
    pub padding: usize,
}

#[derive(Debug, Module)]
#[module(config = Settings)]
struct Gemma {
    #[module(flatten, config = config.base)]
    ends: Ends,
    #[module(rename = "model.layers", each = config.base.layers)]
    layers: Vec<Block>,
    #[module(rename = "model", config = config.base.layers[0])]
    inputs: Inputs,
    #[module(value = config.clone())]
    settings: Settings,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
enum Inputs {
    #[module(when = !weights.at("embed_tokens_per_layer").is_empty())]
    PerLayer {
        embed_tokens_per_layer: Embedding,
        per_layer_model_projection: Linear,
        per_layer_projection_norm: Norm,
    },
    None,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    #[module(config = Layers(GATED, config.activation))]
    mlp: Mlp,
    #[module(flatten)]
    mixture: Mixture,
    post_feedforward_layernorm: Norm,
    #[module(flatten)]
    gate: Gate,
    layer_scalar: Tensor,
    #[module(value = config.clone())]
    layer: Layer,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Attention {
    #[module(split = "out")]
    q_proj: Linear,
    q_norm: Norm,
    #[module(split = "out")]
    k_proj: Option<Linear>,
    k_norm: Option<Norm>,
    /// Without it, the values come from the keys' projection.
    #[module(split = "out")]
    v_proj: Option<Linear>,
    #[module(split = "d")]
    o_proj: Linear,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
enum Mixture {
    #[module(when = config.routing.is_some())]
    Beside(Box<Routed>),
    None,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Routed {
    #[module(rename = "router.proj")]
    router: Linear,
    #[module(rename = "router.scale")]
    #[axes(d)]
    scale: Tensor,
    #[module(rename = "router.per_expert_scale")]
    expert_scales: Tensor,
    #[module(map = |it| it.with_activation(config.activation))]
    experts: Experts,
    pre_feedforward_layernorm_2: Norm,
    post_feedforward_layernorm_1: Norm,
    post_feedforward_layernorm_2: Norm,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
enum Gate {
    #[module(when = !weights.at("per_layer_input_gate").is_empty())]
    OfInput {
        per_layer_input_gate: Linear,
        per_layer_projection: Linear,
        post_per_layer_input_norm: Norm,
    },
    None,
}

impl Decoder for Gemma {
    fn max_context(&self) -> usize {
        self.settings.base.max_context
    }

    fn caches(&self) -> Vec<CacheSpec> {
        self.layers[..self.layers.len() - self.settings.sharing]
            .iter()
            .map(|it| it.layer.cache())
            .collect()
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let mut x = self.ends.embed(ids, step, true);
        let inputs = self.inputs.forward(
            x,
            step.image().map_or(ids, |it| it[1].select(self.settings.padding, ids)),
            self.layers.len(),
        );
        for (at, block) in self.layers.iter().enumerate() {
            // The latest layer of its kind that has a cache.
            let is_alike = |it: &Block| it.layer.window.is_some() == block.layer.window.is_some();
            let source =
                self.layers[..caches.len().min(at + 1)].iter().rposition(is_alike).unwrap_or(0);
            let given = (x, inputs.map(|it| it.at("layer", at as isize)), caches[source].clone());
            let (y, updated) = block
                .call(|block, (x, input, cache)| block.forward((x, input), step, cache), given);
            x = y;
            updated.into_iter().for_each(|it| caches[source] = it);
        }
        (self.ends.logits(x, step, self.settings.cap), caches)
    }
}

impl Inputs {
    fn forward(&self, x: Tensor, ids: Tensor, layers: usize) -> Option<Tensor> {
        let Inputs::PerLayer {
            embed_tokens_per_layer: table,
            per_layer_model_projection: projection,
            per_layer_projection_norm: norm,
        } = self
        else {
            return None;
        };
        let apart = |all: Tensor| all.split_axis("d", [("layer", Some(layers)), ("d", None)]);
        let (own, projected) =
            (apart(look_up(table, ids)), apart(projection.forward(x) / (x.dim("d") as f64).sqrt()));
        Some((norm.forward(projected) + own * (own.dim("d") as f64).sqrt()) * 0.5f64.sqrt())
    }
}

impl Block {
    /// Also gives the cache, if it has written to it.
    fn forward(
        &self,
        (x, input): (Tensor, Option<Tensor>),
        step: &Step,
        cache: KvCache,
    ) -> (Tensor, Option<KvCache>) {
        let (attended, cache) =
            self.self_attn.forward(self.input_layernorm.forward(x), (step, &self.layer), cache);
        let x = x + self.post_attention_layernorm.forward(attended.tap("self_attn"));
        let mut fed = self.mlp.forward(self.pre_feedforward_layernorm.forward(x)).tap("mlp");
        if let (Mixture::Beside(it), Some(routing)) = (&self.mixture, self.layer.routing) {
            let scale = it.scale.convert(DType::F32) / (x.dim("d") as f64).sqrt();
            let (choices, weights) = routing
                .choose(it.router.forward(x.rms_normalize("d", self.layer.eps) * scale), None);
            let weights = weights * it.expert_scales.convert(DType::F32).take(0, choices);
            let mixed =
                it.experts.forward(it.pre_feedforward_layernorm_2.forward(x), choices, weights);
            fed = it.post_feedforward_layernorm_1.forward(fed)
                + it.post_feedforward_layernorm_2.forward(mixed);
        }
        let mut x = x + self.post_feedforward_layernorm.forward(fed);
        if let (
            Gate::OfInput {
                per_layer_input_gate: gate,
                per_layer_projection: projection,
                post_per_layer_input_norm: norm,
            },
            Some(input),
        ) = (&self.gate, input)
        {
            x = x + norm
                .forward(projection.forward((self.layer.activation)(gate.forward(x)) * input));
        }
        ((x * self.layer_scalar.convert(DType::F32).squeeze(0)).tap(""), cache)
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor,
        (step, layer): (&Step, &Layer),
        cache: KvCache,
    ) -> (Tensor, Option<KvCache>) {
        let project = |linear: &Linear, heads| {
            linear.forward(x).split_axis("d", [("h", heads), ("hd", layer.head_dim)])
        };
        let rotate =
            |x, norm: &Norm| layer.rope.iter().fold(norm.forward(x), |x, it| it.apply_in(x, step));
        let queries = rotate(project(&self.q_proj, layer.heads), &self.q_norm);
        let (mixed, cache) = match self.k_proj.as_ref().zip(self.k_norm.as_ref()) {
            Some((k_proj, k_norm)) => {
                let keys = project(k_proj, layer.kv_heads);
                let values = self
                    .v_proj
                    .as_ref()
                    .map_or(keys, |it| project(it, layer.kv_heads))
                    .rms_normalize("hd", layer.eps);
                let (mixed, cache) =
                    step.attend(&layer.attention(), [queries, rotate(keys, k_norm), values], cache);
                (mixed, Some(cache))
            }
            None => (step.attend_again(&layer.attention(), queries, &cache), None),
        };
        (self.o_proj.forward(mixed.merge(["h", "hd"], "d")), cache)
    }
}

/// A `proportional` one turns only a share of the pairs, at the frequencies that they have among all.
fn read_rope(json: &Json, layer: &Layer, longest: usize) -> Result<Rope> {
    if json.or("rope_type", String::new())? != "proportional" {
        json.expect("partial_rotary_factor", 1)?;
        return Ok(rope::read(json, longest)?.0);
    }
    let (turned, factor) = (
        (json.or("partial_rotary_factor", 1.0)? * layer.head_dim as f64 / 2.0) as usize,
        json.or("factor", 1.0)?,
    );
    let factors =
        (0..layer.head_dim / 2).map(|pair| if pair < turned { factor } else { f64::INFINITY });
    Ok(Rope::new(json.get("rope_theta")?).scaling(RopeScaling::PerFrequency(factors.collect())))
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let whole = files.config()?;
    whole.expect_architecture(&["ForCausalLM", "ForConditionalGeneration"])?;
    let json = whole.language_model()?.with_defaults(&json!({ "rope_parameters": {
        "sliding_attention": { "rope_theta": 1e4 },
        "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
    }}));
    json.expect("use_bidirectional_attention", "vision")?;
    let (mut base, keys_are_values) =
        (gemma::common(&json, [6, 512, 1 << 17])?, json.or("attention_k_eq_v", false)?);
    base.normalize_heads();
    base.layers.last_mut().into_iter().for_each(|it| it.window = None);
    let routing = json
        .or("enable_moe_block", false)?
        .then(|| json.size("top_k_experts", None))
        .transpose()?;
    let (ropes, each) = (json.object("rope_parameters")?, json.object("per_layer_config")?);
    for (at, layer) in base.layers.iter_mut().enumerate() {
        let mut own = each.object(
            each.fields.keys().find(|it| it.parse() == Ok(at)).map_or("", String::as_str),
        )?;
        if !json.fields.contains_key("per_layer_config") && layer.window.is_none() {
            let heads = json.value("num_global_key_value_heads").filter(|_| keys_are_values);
            own = own.with_defaults(&json!({ "head_dim": json.size("global_head_dim", Some(512))?, "num_key_value_heads": heads }));
        }
        own.without(&["head_dim", "num_key_value_heads"])
            .fields
            .keys()
            .try_for_each(|key| own.forbid(key))?;
        (layer.head_dim, layer.kv_heads) = (
            own.size("head_dim", Some(layer.head_dim))?,
            own.size("num_key_value_heads", Some(layer.kv_heads))?,
        );
        let kind = if layer.window.is_some() { "sliding_attention" } else { "full_attention" };
        layer.rope = Some(read_rope(&ropes.object(kind)?, layer, base.max_context)?);
        layer.whole_images =
            layer.window.is_some() && json.value("use_bidirectional_attention").is_some();
        (layer.scale, layer.routing) =
            (Some(1.0), routing.map(|it| Routing::new(it).normalized(true)));
    }
    let sees_whole = base.layers.iter().any(|it| it.whole_images);
    let checkpoint = Checkpoint::seeing(files, (&base, options), |_| {
        towers::gemma4::add(builder, (files, options), sees_whole)
    })?;
    for (at, layer) in
        base.layers.iter().enumerate().rev().skip(json.or("num_kv_shared_layers", 0)?)
    {
        if layer.window.is_some() || !keys_are_values {
            checkpoint.weights.shape(&format!("model.layers.{at}.self_attn.v_proj.weight"))?;
        }
    }
    let (sharing, cap, padding) = (
        json.or("num_kv_shared_layers", 0)?,
        json.find("final_logit_softcapping")?,
        json.or("pad_token_id", 0)?,
    );
    add_parts(builder, checkpoint, Settings { base, sharing, cap, padding })
}

pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    mut checkpoint: Checkpoint<'_>,
    mut settings: Settings,
) -> Result<()> {
    let (own, sharing) =
        settings.base.layers.split_at(settings.base.layers.len().saturating_sub(settings.sharing));
    if sharing
        .iter()
        .any(|layer| own.iter().all(|it| it.window.is_some() != layer.window.is_some()))
    {
        return Err(Error::Invalid(format!(
            "{} shares the keys of its last {} layers, but has no earlier layer of each kind",
            checkpoint.weights.origin(),
            settings.sharing
        )));
    }
    // Some checkpoints have keys and values for those too.
    let first = own.len();
    checkpoint.weights =
        checkpoint.weights.renamed(|name| match Vec::from_iter(name.split('.'))[..] {
            [_, "layers", at, "self_attn", "k_proj" | "k_norm" | "v_proj", ..]
                if at.parse().is_ok_and(|at: usize| at >= first) =>
            {
                None
            }
            _ => Some(name.into()),
        })?;
    checkpoint.settle(&mut settings.base)?;
    for (at, part) in (0..first).flat_map(|at| [(at, "k_proj"), (at, "k_norm")]) {
        checkpoint.weights.shape(&format!("model.layers.{at}.self_attn.{part}.weight"))?;
    }
    let model = Gemma::load(&checkpoint.weights, &settings)?;
    // The values are normalized, without weights.
    let rows = model.layers.iter().flat_map(|Block { self_attn, layer, .. }| {
        let growth = layer.rope.as_ref().map_or(1.0, Rope::largest_growth);
        self_attn.k_norm.iter().chain([&self_attn.q_norm]).map(move |it| it.rows().times(growth))
    });
    checkpoint.add(builder, &model, Some(rows.collect()))
}
