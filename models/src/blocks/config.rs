//! What the weights of a decoder do not say.

use serde_json::Value;
use zmlc_compiler::{
    Result,
    nn::{Attention, Rope, Routing},
};

use super::{Activation, activation, rope};
use crate::{CacheSpec, Json};

/// A decoder's settings.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// At least one.
    pub layers: Vec<Layer>,
    /// Whether the output layer is the embedding.
    pub tied: bool,
    /// The longest context that the model was trained for.
    pub max_context: usize,
    /// The last parts of the names of the biases and the norms that a layer may lack, and this model has, such as `q_proj.bias`. A checkpoint's others are left out, as in transformers.
    pub optional: Vec<&'static str>,
    /// Whether a text is read again when it outgrows a LongRoPE's original context, as transformers does for Phi-3 alone.
    pub rereads: bool,
}

/// Those of one layer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Layer {
    /// False if it is recurrent.
    pub attends: bool,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The features of one head.
    pub head_dim: usize,
    /// How far back it sees, if that is limited.
    pub window: Option<usize>,
    /// The position embedding, if it has one.
    pub rope: Option<Rope>,
    /// What multiplies the scores, unless it is the usual.
    pub scale: Option<f64>,
    /// Their soft cap.
    pub cap: Option<f64>,
    /// Whether a token of an image sees all of it.
    pub whole_images: bool,
    /// The norms' epsilon.
    pub eps: f64,
    /// What the norms add to their weights.
    pub norm_offset: f64,
    /// That of its MLP or its experts.
    pub activation: Activation,
    /// How a token chooses experts, if it may have any.
    pub routing: Option<Routing>,
    /// The slope and the limit of [clamped](zmlc_compiler::nn::Experts::clamped) experts.
    pub clamp: Option<[f64; 2]>,
}

impl Layer {
    /// One that attends to the whole text, without a position embedding, and has an MLP with SiLU.
    pub fn new([heads, kv_heads, head_dim]: [usize; 3], eps: f64) -> Layer {
        Layer {
            attends: true,
            heads,
            kv_heads,
            head_dim,
            window: None,
            rope: None,
            scale: None,
            cap: None,
            whole_images: false,
            eps,
            norm_offset: 0.0,
            activation: zmlc_compiler::Tensor::silu,
            routing: None,
            clamp: None,
        }
    }

    /// With its window, scale and cap.
    pub fn attention(&self) -> Attention<'static> {
        let plain = Attention::new().sliding_window(self.window.unwrap_or(usize::MAX));
        let capped = self
            .cap
            .into_iter()
            .fold(self.scale.into_iter().fold(plain, Attention::scale), Attention::soft_cap);
        if self.whole_images { capped.whole_images() } else { capped }
    }

    /// For its keys and values.
    pub fn cache(&self) -> CacheSpec {
        match self.window {
            Some(tokens) => CacheSpec::window(self.kv_heads, self.head_dim, tokens),
            None => CacheSpec::attention(self.kv_heads, self.head_dim),
        }
    }

    /// Changes its position embedding, if it has one.
    pub fn change_rope(&mut self, change: impl FnOnce(Rope) -> Rope) {
        self.rope = self.rope.take().map(change);
    }
}

impl Config {
    /// Reads the keys that most of transformers' decoders share. `defaults` has what the family assumes where `json` is silent.
    ///
    /// There, `layer_types` is a pattern that repeats, and any other kind than `full_attention` and `sliding_attention` is recurrent.
    /// Such a kind, or a `partial_rotary_factor`, is refused unless `defaults` has it.
    pub fn read(json: &Json, defaults: Value) -> Result<Config> {
        const PARTIAL: &str = "partial_rotary_factor";
        let (has_kinds, is_partial) =
            (json.value("layer_types").is_some(), defaults.get(PARTIAL).is_some());
        let usual: Vec<String> = Json::default()
            .with_defaults(&defaults)
            .or("layer_types", vec!["full_attention".into()])?;
        let json = &json.with_defaults(&defaults);
        json.expect("rope_interleaved", false)?;
        let heads = json.size("num_attention_heads", None)?;
        let head_dim =
            json.size("head_dim", json.find::<usize>("hidden_size")?.map(|it| it / heads))?;
        let rotation = rope::parameters(json, 1e4)?;
        let (mut rope, max_context) =
            rope::read(&rotation, json.size("max_position_embeddings", None)?)?;
        if is_partial {
            rope = rope.partial(
                (head_dim as f64 * rotation.or(PARTIAL, json.or(PARTIAL, 1.0)?)?) as usize,
            );
        } else {
            json.expect(PARTIAL, 1).and(rotation.expect(PARTIAL, 1))?;
        }
        let sizes = [heads, json.size("num_key_value_heads", Some(heads))?, head_dim];
        let base = Layer {
            rope: Some(rope),
            activation: activation(json, "hidden_act", "silu")?,
            ..Layer::new(sizes, json.or("rms_norm_eps", 1e-6)?)
        };

        let (count, kinds) =
            (json.layers("num_hidden_layers", None)?, json.list::<String>("layer_types")?);
        let window = json
            .value("sliding_window")
            .filter(|it| **it != 0)
            .map(|_| json.size("sliding_window", None))
            .transpose()?;
        let layer = |at: usize| match if has_kinds {
            kinds.get(at)
        } else {
            usual.get(at % usual.len().max(1))
        }
        .map(String::as_str)
        {
            Some("full_attention") => Ok(base.clone()),
            Some("sliding_attention") if has_kinds => {
                Ok(Layer { window: Some(json.size("sliding_window", None)?), ..base.clone() })
            }
            Some("sliding_attention") => Ok(Layer { window, ..base.clone() }),
            Some(kind) if usual.iter().any(|it| it == kind) => {
                Ok(Layer { attends: false, ..base.clone() })
            }
            _ => {
                let others = usual
                    .iter()
                    .map(String::as_str)
                    .find(|it| !matches!(*it, "full_attention" | "sliding_attention"));
                Err(json.unsupported(
                    "layer_types",
                    &format!(
                        "full_attention or {}, for each layer",
                        others.unwrap_or("sliding_attention")
                    ),
                ))
            }
        };
        let mut optional = Vec::new();
        if json.or("attention_bias", false)? {
            optional.extend(["q_proj.bias", "k_proj.bias", "v_proj.bias", "o_proj.bias"]);
        }
        if json.or("mlp_bias", false)? {
            optional.extend(["gate_proj.bias", "up_proj.bias", "down_proj.bias"]);
        }
        let layers = (0..count).map(layer).collect::<Result<_>>()?;
        Ok(Config {
            layers,
            tied: json.or("tie_word_embeddings", false)?,
            max_context,
            optional,
            rereads: false,
        })
    }

    /// Changes every layer, given its index.
    pub fn each(&mut self, mut change: impl FnMut(usize, &mut Layer)) {
        self.layers.iter_mut().enumerate().for_each(|(at, layer)| change(at, layer));
    }

    /// Has the attention normalize each head of its queries and keys.
    pub fn normalize_heads(&mut self) {
        self.optional.extend(["q_norm.weight", "k_norm.weight"]);
    }
}
