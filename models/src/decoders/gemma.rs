//! Gemma 2 and 3: Llama with a norm after each block too, and with local layers between the global ones.

use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Embedding, KvCache, Linear, Rope, Step},
    prelude::*,
};

use crate::{
    CacheSpec, Decoder, Folder, Json, ModelOptions, TextAssets,
    blocks::{Layers, Mlp, activation, look_up, tie},
    decoders::{
        add_built_in,
        llama::{
            self,
            config::windows,
            experts::LAYERS,
            model::{Norm, SelfAttention},
            rope,
        },
    },
    options::context_within,
};

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub base: llama::Config,
    /// That of the layers which have a window.
    pub local_rope: Rope,
    /// The scores are divided by its square root.
    pub query_scalar: f64,
    /// The soft caps of the attention scores and of the logits.
    pub caps: [Option<f64>; 2],
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Gemma {
    #[module(rename = "model.embed_tokens", split = "vocab")]
    embedding: Embedding,
    #[module(rename = "model.layers", len = config.base.windows.len(), config = config.base)]
    layers: Vec<Layer>,
    #[module(rename = "model.norm", config = config.base)]
    norm: Norm,
    #[module(rename = if config.base.tied { "model.embed_tokens" } else { "lm_head" }, split = "out")]
    lm_head: Linear,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
#[module(config = llama::Config)]
struct Layer {
    input_layernorm: Norm,
    self_attn: SelfAttention,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    #[module(config = Layers(LAYERS, config.activation))]
    mlp: Mlp,
    post_feedforward_layernorm: Norm,
}

impl Decoder for Gemma {
    fn max_context(&self) -> usize {
        self.config.base.max_context
    }

    fn caches(&self) -> Vec<CacheSpec> {
        self.config.base.caches()
    }

    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>) {
        let Config { base, query_scalar, caps: [score_cap, logit_cap], .. } = &self.config;
        let attention = score_cap
            .iter()
            .fold(Attention::new().scale(query_scalar.powf(-0.5)), |it, &cap| it.soft_cap(cap));
        let x = look_up(&self.embedding, ids);
        let (mut x, mut updated) = (x * (x.dim("d") as f64).sqrt(), Vec::new());
        for ((layer, cache), window) in self.layers.iter().zip(caches).zip(&base.windows) {
            let attention = attention.clone().sliding_window(window.unwrap_or(usize::MAX));
            let rope = self.config.rope(*window);
            let (y, cache) = layer.call(
                |layer, (x, cache)| layer.forward(x, (step, &attention, rope), cache),
                (x, cache),
            );
            x = y;
            updated.push(cache);
        }
        let logits = self.lm_head.forward(self.norm.forward(step.last(x))).rename("d", "vocab");
        (logit_cap.map_or(logits, |cap| (logits / cap).tanh() * cap), updated)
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
        let x = x + self.post_attention_layernorm.forward(attended.tap("self_attn"));
        let fed = self.mlp.forward(self.pre_feedforward_layernorm.forward(x)).tap("mlp");
        ((x + self.post_feedforward_layernorm.forward(fed)).tap(""), cache)
    }
}

impl Config {
    /// That of a layer with this window.
    fn rope(&self, window: Option<usize>) -> &Rope {
        if window.is_some() { &self.local_rope } else { &self.base.rope }
    }

    fn new(whole: &Json) -> Result<Config> {
        whole.expect_architecture(&["ForCausalLM", "ForConditionalGeneration"])?;
        let family: String = whole.get("model_type")?;
        let (json, is_second) = (
            &if family == "gemma3" { whole.object("text_config")? } else { whole.clone() },
            family == "gemma2",
        );
        json.expect("use_bidirectional_attention", false)?;
        let period = json.size("sliding_window_pattern", Some(if is_second { 2 } else { 6 }))?;
        let longest =
            json.size("max_position_embeddings", Some(if is_second { 8192 } else { 1 << 17 }))?;
        let [global, local] = if is_second {
            [(); 2].map(|()| rope::parameters(json, 1e4))
        } else {
            two_ropes(json)?.map(Ok)
        };
        let ((rope, longest), local_rope) =
            (rope::read(&global?, longest)?, rope::read(&local?, longest)?.0);
        let max_context = [&rope, &local_rope]
            .into_iter()
            .filter_map(Rope::original_context)
            .fold(longest, usize::min);
        // Here an absent key means transformers' default, and `null` means no cap.
        let cap = |key, default: f64| {
            if json.fields.contains_key(key) {
                json.find(key)
            } else {
                Ok(is_second.then_some(default))
            }
        };
        let base = llama::Config {
            heads: json.size("num_attention_heads", Some(8))?,
            kv_heads: json.size("num_key_value_heads", Some(4))?,
            head_dim: json.size("head_dim", Some(256))?,
            windows: windows(json, Some(4096), |layer| (layer + 1) % period != 0)?,
            eps: json.or("rms_norm_eps", 1e-6)?,
            rope,
            tied: whole.or("tie_word_embeddings", true)?,
            max_context,
            activation: activation(json, "hidden_activation", "gelu_pytorch_tanh")?,
            norm_offset: 1.0,
            rereads: false,
            routing: (0, false),
        };
        Ok(Config {
            base,
            local_rope,
            query_scalar: json.or("query_pre_attn_scalar", 256.0)?,
            // transformers' Gemma 3 never applies the first.
            caps: [
                cap("attn_logit_softcapping", 50.0)?.filter(|_| is_second),
                cap("final_logit_softcapping", 30.0)?,
            ],
        })
    }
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

/// Of a model that also sees images, only the language model is kept.
fn rename(name: &str) -> Option<String> {
    let name = name
        .strip_prefix("language_model.")
        .unwrap_or(name)
        .replace("model.language_model.", "model.");
    (!name.contains("vision_tower.") && !name.contains("multi_modal_projector.")).then_some(name)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let (config, text) = (Config::new(&json)?, TextAssets::read(files, options)?);
    context_within(options.shapes.context, config.base.max_context, config.base.max_context)?;
    let family: String = json.get("model_type")?;
    let json = if family == "gemma3" { json.object("text_config")? } else { json };
    let weights = llama::as_configured(&files.weights()?.renamed(rename)?, &family, &json)?;
    add_parts(builder, config, weights, &text, options)
}

pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    mut config: Config,
    mut weights: Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    (weights, config.base.tied) = tie(weights, llama::ENDS, config.base.tied)?;
    let weights = options.store(&weights)?;
    let model = Gemma::from_weights_with(&weights, &config)?;
    let layers = model.layers.iter().zip(&config.base.windows);
    let rows = layers
        .flat_map(|(it, &window)| it.self_attn.rows(&it.input_layernorm, config.rope(window)));
    add_built_in(builder, (&model, &Vec::from_iter(rows)), &weights, text, options)
}
