//! gpt-oss: attention with sinks, every other layer in a window, and clamped experts.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{KvCache, Routing, Step},
    prelude::*,
};

use crate::{
    CacheSpec, Folder, ModelOptions,
    blocks::{Checkpoint, Config, Layer, Mixer, Rows, SelfAttention, with_parts_renamed},
};

#[derive(Debug, Module)]
#[module(config = Layer)]
pub(crate) struct Attention {
    #[module(flatten)]
    plain: SelfAttention,
    #[axes(h)]
    #[module(split = "h")]
    sinks: Tensor,
}

impl Mixer for Attention {
    fn caches(&self) -> Vec<CacheSpec> {
        self.plain.caches()
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        let attention = self.plain.layer.attention().sinks(self.sinks);
        let mixed;
        (mixed, caches[0]) =
            self.plain.attend([x, self.plain.queries(x)], (step, &attention), caches[0].clone());
        self.plain.output(mixed)
    }

    fn rows(&self, input: &Rows) -> Option<Vec<Rows>> {
        self.plain.rows(input)
    }
}

/// The checkpoint has the rows of the gate and of the layer beside it in turn. Its floats have a column for each output, and its blocks a row.
fn with_stacks(weights: &Weights) -> Result<Weights> {
    let mut made = Vec::new();
    for layer in weights.iter().filter_map(|it| it.0.strip_suffix("gate_up_proj")) {
        let rows = |part: &str| {
            let name = format!("{layer}{part}");
            if weights.quantization(&name)?.is_some() {
                weights.lazy(&name)
            } else {
                weights.lazy(&name)?.transposed()
            }
        };
        made.push((format!("{layer}down_proj"), rows("down_proj")?));
        for (at, part) in ["gate_proj", "up_proj"].into_iter().enumerate() {
            made.push((format!("{layer}{part}"), rows("gate_up_proj")?.every_other(1, at)?));
            made.push((
                format!("{layer}{part}_bias"),
                weights.lazy(&format!("{layer}gate_up_proj_bias"))?.every_other(1, at)?,
            ));
        }
    }
    let weights = weights.renamed(|name| {
        (!name.ends_with("gate_up_proj") && !name.ends_with("gate_up_proj_bias"))
            .then(|| name.into())
    })?;
    with_parts_renamed(&weights.with(made), &[("router", "gate")])
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    json.expect_architecture(&["ForCausalLM"])?;
    let mut config = Config::read(
        &json,
        json!({
            "head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "attention_bias": true,
            "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"], "rope_theta": 150000,
            "rope_parameters": { "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 },
        }),
    )?;
    let routing = Routing::new(json.size("num_experts_per_tok", Some(4))?).normalized(true);
    let clamp = [json.or("swiglu_alpha", 1.702)?, json.or("swiglu_limit", 7.0)?];
    config.each(|_, layer| (layer.routing, layer.clamp) = (Some(routing), Some(clamp)));
    let mut checkpoint = Checkpoint::read(files, &config, options)?;
    checkpoint.weights = with_stacks(&checkpoint.weights)?;
    checkpoint.add_stack(builder, config, Attention::load)
}
