//! Gemma 2 and 3: Llama with a norm after each block too, and with local layers between the global ones.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{KvCache, Rope, Step},
    prelude::*,
};

use crate::{
    CacheSpec, Decoder, Folder, Json, ModelOptions,
    blocks::{
        Checkpoint, Config, Ends, FeedForward, Layer, Mixer, Norm, SelfAttention, activation, rope,
    },
    towers,
};

/// Its config has the soft cap of the logits too.
#[derive(Debug, Module)]
#[module(config = (Config, Option<f64>))]
struct Gemma {
    #[module(flatten, config = config.0)]
    ends: Ends,
    #[module(rename = "model.layers", each = config.0.layers)]
    layers: Vec<Block>,
    #[module(value = (config.0.max_context, config.1))]
    limits: (usize, Option<f64>),
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Block {
    input_layernorm: Norm,
    self_attn: SelfAttention,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    mlp: FeedForward,
    post_feedforward_layernorm: Norm,
}

impl Decoder for Gemma {
    fn max_context(&self) -> usize {
        self.limits.0
    }

    fn caches(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(|it| it.self_attn.layer.cache()).collect()
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let mut x = self.ends.embed(ids, step, true);
        for (layer, cache) in self.layers.iter().zip(&mut caches) {
            (x, *cache) =
                layer.call(|layer, (x, cache)| layer.forward(x, step, cache), (x, cache.clone()));
        }
        (self.ends.logits(x, step, self.limits.1), caches)
    }
}

impl Block {
    fn forward(&self, x: Tensor, step: &Step, mut cache: KvCache) -> (Tensor, KvCache) {
        let attended = self.self_attn.forward(
            self.input_layernorm.forward(x),
            step,
            std::slice::from_mut(&mut cache),
        );
        let x = x + self.post_attention_layernorm.forward(attended.tap("self_attn"));
        let fed = self.mlp.forward(self.pre_feedforward_layernorm.forward(x)).tap("mlp");
        ((x + self.post_feedforward_layernorm.forward(fed)).tap(""), cache)
    }
}

/// What all Gemmas read alike. Every `period` layers one is global. They have no position embeddings yet.
pub(crate) fn common(json: &Json, [period, window, longest]: [usize; 3]) -> Result<Config> {
    let kinds =
        (1..=period).map(|it| if it == period { "full_attention" } else { "sliding_attention" });
    let mut config = Config::read(
        &json.without(&["rope_parameters", "rope_scaling", "hidden_act", "mlp_bias"]),
        json!({
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true,
            "sliding_window": window, "max_position_embeddings": longest, "layer_types": Vec::from_iter(kinds),
        }),
    )?;
    let function = activation(json, "hidden_activation", "gelu_pytorch_tanh")?;
    config.each(|_, layer| layer.activation = function);
    Ok(config)
}

/// The parameters for Gemma 3's global layers and for its local ones.
fn two_ropes(json: &Json) -> Result<[Json; 2]> {
    let nested = json.object("rope_parameters")?;
    let mut ropes = [nested.object("full_attention")?, nested.object("sliding_attention")?];
    ropes[0].fields.extend(json.object("rope_scaling")?.fields);
    for (rope, (key, base)) in
        ropes.iter_mut().zip([("rope_theta", 1e6), ("rope_local_base_freq", 1e4)])
    {
        rope.fields.entry("rope_theta").or_insert(json.or(key, base)?.into());
    }
    Ok(ropes)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let whole = files.config()?;
    whole.expect_architecture(&["ForCausalLM", "ForConditionalGeneration"])?;
    let (json, is_second) =
        (&whole.language_model()?, whole.get::<String>("model_type")? == "gemma2");
    json.expect("use_bidirectional_attention", false)?;
    let period = json.layers("sliding_window_pattern", Some(if is_second { 2 } else { 6 }))?;
    let mut config = common(json, [period, 4096, if is_second { 8192 } else { 1 << 17 }])?;
    let [global, local] = if is_second {
        [(); 2].map(|()| rope::parameters(json, 1e4))
    } else {
        two_ropes(json)?.map(Ok)
    };
    let ((global, longest), local) =
        (rope::read(&global?, config.max_context)?, rope::read(&local?, config.max_context)?.0);
    config.max_context =
        [&global, &local].into_iter().filter_map(Rope::original_context).fold(longest, usize::min);
    config.tied = whole.or("tie_word_embeddings", true)?;
    // Here an absent key means transformers' default, and `null` means no cap. Its Gemma 3 never applies the first.
    let caps = json.with_defaults(&if is_second {
        json!({ "attn_logit_softcapping": 50, "final_logit_softcapping": 30 })
    } else {
        json!({})
    });
    let (cap, scalar) = (
        caps.find("attn_logit_softcapping")?.filter(|_| is_second),
        json.or("query_pre_attn_scalar", 256f64)?,
    );
    config.each(|_, layer| {
        layer.rope = Some(if layer.window.is_some() { &local } else { &global }.clone());
        (layer.norm_offset, layer.scale, layer.cap, layer.whole_images) =
            (1.0, Some(scalar.powf(-0.5)), cap, true);
    });
    if !is_second {
        config.normalize_heads();
    }
    let checkpoint = Checkpoint::seeing(files, (&config, options), |_| {
        towers::siglip::add_pooled(builder, (files, options))
    })?;
    add_parts(builder, checkpoint, config, caps.find("final_logit_softcapping")?)
}

pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    mut checkpoint: Checkpoint<'_>,
    mut config: Config,
    cap: Option<f64>,
) -> Result<()> {
    checkpoint.settle(&mut config)?;
    let model = Gemma::load(&checkpoint.weights, &(config, cap))?;
    let rows = model.layers.iter().map(|it| it.self_attn.rows(&it.input_layernorm.rows()));
    checkpoint.add(builder, &model, rows.collect::<Option<Vec<_>>>().map(|it| it.concat()))
}
