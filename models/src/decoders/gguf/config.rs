//! From a GGUF file's keys to a family's config.

use serde_json::Value;
use zmlc_compiler::{
    Error, Result,
    nn::{GatedDelta, Rope, RopeLayout, RopeScaling, Routing},
    prelude::Tensor,
};

use super::Header;
use crate::{
    Json,
    blocks::{self, Config, Layer},
    decoders::{gemma4, gpt2},
};

const ARCHITECTURES: [&str; 16] = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "phi3",
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt2",
    "gpt-oss",
    "deepseek2",
    "glm4moe",
    "lfm2",
    "smollm3",
];

/// Each has what its `add_parts` takes.
pub(super) enum Family {
    Llama(Config),
    GptOss(Config),
    Lfm2(Config),
    DeepSeek(Config, usize),
    Qwen3_5(Config, GatedDelta),
    Gemma(Config, Option<f64>),
    Gemma4(gemma4::Settings),
    Gpt2(gpt2::Config),
}

/// The keys of one architecture.
struct Keys<'a> {
    json: &'a Json,
    family: &'a str,
}

impl Keys<'_> {
    fn of(&self, name: &str) -> String {
        format!("{}.{name}", self.family)
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        self.json.size(&self.of(name), default)
    }

    /// For each layer, whether it is other than the last of a period. The key `name` has the period, or the answers.
    fn pattern(&self, name: &str, period: usize, layers: usize) -> Result<Vec<bool>> {
        let mut all = match self.json.value(&self.of(name)) {
            Some(Value::Array(_)) => self.json.get(&self.of(name))?,
            _ => {
                let period = self.size(name, Some(period))?;
                Vec::from_iter((1..=layers).map(|number| number % period != 0))
            }
        };
        all.resize(layers, false);
        Ok(all)
    }

    fn routing(&self, has_correction: bool) -> Result<Option<Routing>> {
        let (json, is_deepseeks) = (self.json, ["deepseek2", "glm4moe"].contains(&self.family));
        let Some(chosen) = json.find(&self.of("expert_used_count"))?.filter(|&it| it > 0) else {
            return Ok(None);
        };
        let groups = ["expert_group_count", "expert_group_used_count"]
            .map(|it| json.or(&self.of(it), 1usize));
        let [count, kept] = groups.map(|it| it.map(|it| it.max(1)));
        let routing = match (
            json.or(&self.of("expert_gating_func"), 1 + u32::from(has_correction))?,
            count?,
            kept?,
        ) {
            (2, count, kept) if is_deepseeks => Routing::new(chosen).sigmoid().groups(count, kept),
            (1, count, kept) if kept >= count => Routing::new(chosen),
            _ => {
                return Err(json.unsupported(
                    &self.of("expert_gating_func"),
                    "softmax without groups, and DeepSeek's sigmoid",
                ));
            }
        };
        let scale = Some(json.or(&self.of("expert_weights_scale"), 1.0)?).filter(|&it| it != 0.0);
        Ok(Some(
            routing
                .normalized(json.or(&self.of("expert_weights_norm"), !is_deepseeks)?)
                .scale(scale.unwrap_or(1.0)),
        ))
    }
}

/// Without those that only guess further tokens.
pub(super) fn layers(json: &Json, family: &str) -> Result<usize> {
    let all = json.layers(&format!("{family}.block_count"), None)?;
    Ok(all.saturating_sub(json.or(&format!("{family}.nextn_predict_layers"), 0)?).max(1))
}

impl Family {
    pub fn new(header: &Header, origin: &str) -> Result<Family> {
        let json = &Json { origin: origin.to_owned(), fields: header.metadata.clone() };
        let family: &str = &json.get::<String>("general.architecture")?;
        json.expect("general.type", "model")?;
        if !ARCHITECTURES.contains(&family) {
            let refusal = json.unsupported("general.architecture", &ARCHITECTURES.join(", "));
            return Err(Error::Invalid(format!("{refusal}\n  {}", crate::files::ONNX_ROUTE)));
        } else if json.or("split.count", 1)? > 1 {
            return Err(json.unsupported(
                "split.count",
                "single files; join the parts with llama-gguf-split --merge",
            ));
        }
        let keys = Keys { json, family };
        json.expect(&keys.of("attention.causal"), true)?;
        json.forbid("prism.hadamard.version")?;
        json.forbid(&keys.of("pooling_type"))?;
        if !["deepseek2", "glm4moe", "qwen35moe"].contains(&family) {
            json.expect(&keys.of("expert_shared_count"), 0)?;
        }
        let (layers, heads) = (layers(json, family)?, keys.size("attention.head_count", None)?);
        if family == "gpt2" {
            let (eps, tied) = (json.get(&keys.of("attention.layer_norm_epsilon"))?, header.tied);
            return Ok(Family::Gpt2(gpt2::Config {
                layers,
                heads,
                eps,
                activation: Tensor::gelu_tanh,
                scaled: [true, false],
                tied,
            }));
        }

        let width = keys.size("embedding_length", None)?;
        let head_dim = keys.size("attention.key_length", Some(width / heads))?;
        let (rotated, (rope, max_context)) =
            (keys.size("rope.dimension_count", Some(head_dim))?, rope(json, family, header)?);
        // The converter reorders Llama's rows so that each rotary pair is adjacent, as DeepSeek's are, and leaves the others'.
        let layout = if ["llama", "smollm3", "deepseek2"].contains(&family) {
            RopeLayout::Interleaved
        } else {
            RopeLayout::Halves
        };
        let window = json.find(&keys.of("attention.sliding_window"))?.filter(|&window| window > 0);
        // It has also added the 1 of Gemma's and Qwen3.5's norms.
        let base = Layer {
            window,
            rope: Some(rope.layout(layout).partial(rotated)),
            routing: keys.routing(header.has_correction)?,
            ..Layer::new(
                [heads, heads, head_dim],
                json.get(&keys.of("attention.layer_norm_rms_epsilon"))?,
            )
        };
        let mut config = Config {
            layers: vec![base; layers],
            tied: header.tied,
            max_context,
            optional: Vec::new(),
            rereads: family == "phi3",
        };
        let kv_heads: Vec<u16> = json.list(&keys.of("attention.head_count_kv"))?;
        for (layer, &count) in config.layers.iter_mut().zip(kv_heads.iter().cycle()) {
            (layer.kv_heads, layer.attends) = (count.into(), count > 0);
        }

        Ok(match family {
            "smollm3" => {
                config.each(|at, layer| drop(layer.rope.take_if(|_| at % 4 == 3)));
                Family::Llama(config)
            }
            "lfm2" => Family::Lfm2(config),
            "gpt-oss" => {
                let slides = keys.pattern("attention.sliding_window_pattern", 2, layers)?;
                config.each(|at, layer| {
                    (layer.window, layer.clamp) =
                        (window.filter(|_| slides[at]), Some([1.702, 7.0]))
                });
                Family::GptOss(config)
            }
            "deepseek2" => {
                let (features, factor) = (
                    keys.size("attention.key_length_mla", Some(head_dim))?,
                    json.or(&keys.of("rope.scaling.factor"), 1f64)?,
                );
                let weight = json
                    .find::<f64>(&keys.of("rope.scaling.yarn_log_multiplier"))?
                    .filter(|&it| it != 0.0);
                let growth = 1.0 + weight.unwrap_or(0.0) * factor.max(1.0).ln();
                config.each(|_, layer| {
                    layer.scale = Some(growth * growth / (features as f64).sqrt());
                    layer.change_rope(|it| if weight.is_some() { it.gain(1.0) } else { it });
                });
                Family::DeepSeek(config, features.saturating_sub(rotated))
            }
            "qwen35" | "qwen35moe" => {
                let name = if json.value(&keys.of("attention.recurrent_layers")).is_some() {
                    "attention.recurrent_layers"
                } else {
                    "full_attention_interval"
                };
                let (recurs, size) = (keys.pattern(name, 4, layers)?, |name: &str| {
                    keys.size(&format!("ssm.{name}"), None)
                });
                config.each(|at, layer| layer.attends = !recurs[at]);
                let heads = [size("group_count")?, size("time_step_rank")?];
                Family::Qwen3_5(
                    config,
                    GatedDelta::new(heads, [size("state_size")?, size("inner_size")? / heads[1]])
                        .tiled(true),
                )
            }
            "gemma2" | "gemma3" | "gemma4" => gemma(&keys, config, width)?,
            _ => Family::Llama(config),
        })
    }
}

fn gemma(keys: &Keys<'_>, mut config: Config, width: usize) -> Result<Family> {
    let (json, layers, [is_second, is_fourth]) =
        (keys.json, config.layers.len(), ["gemma2", "gemma4"].map(|it| it == keys.family));
    let slides =
        keys.pattern("attention.sliding_window_pattern", if is_second { 2 } else { 6 }, layers)?;
    let cap = |name, default: f64| {
        Ok::<_, Error>(
            json.find(&keys.of(name))?.or(is_second.then_some(default)).filter(|&it| it > 0.0),
        )
    };
    let (score_cap, cap) =
        (cap("attn_logit_softcapping", 50.0)?, cap("final_logit_softcapping", 30.0)?);
    let local = Rope::new(json.or(&keys.of("rope.freq_base_swa"), 1e4)?);
    let local_width = keys.size("attention.key_length_swa", Some(config.layers[0].head_dim))?;
    // A file does not state the scale. The models of 27B, which are known by their depth, have their own.
    let is_largest = layers == if is_second { 46 } else { 62 };
    config.each(|at, layer| {
        layer.window = layer.window.or(is_second.then_some(4096)).filter(|_| slides[at]);
        if layer.window.is_some() && !is_second {
            (layer.rope, layer.head_dim) = (Some(local.clone()), local_width);
        }
        let scalar = if is_fourth {
            1
        } else if is_largest {
            width / layer.heads
        } else {
            layer.head_dim
        };
        (layer.activation, layer.scale, layer.cap) =
            (Tensor::gelu_tanh, Some((scalar as f64).powf(-0.5)), score_cap);
    });
    Ok(match is_fourth {
        true => Family::Gemma4(gemma4::Settings {
            base: config,
            sharing: json.or(&keys.of("attention.shared_kv_layers"), 0)?,
            cap,
            padding: 0,
        }),
        false => Family::Gemma(config, cap),
    })
}

/// Also gives the longest context.
fn rope(json: &Json, family: &str, header: &Header) -> Result<(Rope, usize)> {
    let key = |name: &str| format!("{family}.rope.{name}");
    json.expect(&key("scaling.yarn_ext_factor"), 1)?;
    if family != "deepseek2" {
        json.forbid(&key("scaling.yarn_log_multiplier"))?;
    }
    let factor: f64 = json.or(&key("scaling.factor"), json.or(&key("scale_linear"), 1.0)?)?;
    let (kind, factor) = match json.or(&key("scaling.type"), "linear".to_owned())?.as_str() {
        _ if header.rope_factors.contains_key("short") => ("longrope", None),
        "none" => ("linear", Some(1.0)),
        "linear" => ("linear", Some(if factor == 0.0 { 1.0 } else { factor })),
        "yarn" => ("yarn", Some(factor)),
        _ => return Err(json.unsupported(&key("scaling.type"), "none, linear, yarn and longrope")),
    };
    if kind != "longrope" {
        json.expect(&key("scaling.attn_factor"), 1)?;
    }
    let given = |name: &str| json.value(&key(name));
    let parameters = serde_json::json!({
        "rope_type": kind,
        "rope_theta": json.or(&key("freq_base"), 1e4)?,
        "factor": factor,
        "original_max_position_embeddings": json.find::<usize>(&key("scaling.original_context_length"))?.filter(|&it| it > 0),
        "attention_factor": given(if kind == "yarn" { "scaling.yarn_attn_factor" } else { "scaling.attn_factor" }),
        "beta_fast": given("scaling.yarn_beta_fast"),
        "beta_slow": given("scaling.yarn_beta_slow"),
        "truncate": json.or(&key("scaling.yarn_truncate"), family != "gpt-oss")?,
        "short_factor": header.rope_factors.get("short"),
        "long_factor": header.rope_factors.get("long"),
    });
    let parameters = Json {
        origin: json.origin.clone(),
        fields: parameters.as_object().cloned().unwrap_or_default(),
    };
    let (rope, longest) =
        blocks::rope::read(&parameters, json.size(&format!("{family}.context_length"), None)?)?;
    // Llama 3's scaling comes as one factor for each frequency.
    Ok(match header.rope_factors.get("") {
        Some(each) => (
            rope.scaling(RopeScaling::PerFrequency(
                each.iter().map(|it| it * factor.unwrap_or(1.0)).collect(),
            )),
            longest,
        ),
        None => (rope, longest),
    })
}
