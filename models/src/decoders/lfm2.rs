//! LFM2: most layers have a gated short convolution in the place of attention.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{CausalConv, KvCache, Linear, Step},
    prelude::*,
};

use crate::{
    CacheSpec, Folder, ModelOptions,
    blocks::{Checkpoint, Config, Layer, Mixer, Rows, SelfAttention, with_parts_renamed},
};

#[derive(Debug, Module)]
#[module(config = Layer)]
pub(crate) enum Operator {
    #[module(when = config.attends)]
    Attention(Box<SelfAttention>),
    Convolution {
        in_proj: Linear,
        conv: CausalConv,
        o_proj: Linear,
    },
}

impl Mixer for Operator {
    fn caches(&self) -> Vec<CacheSpec> {
        match self {
            Operator::Attention(attention) => attention.caches(),
            Operator::Convolution { conv, .. } => vec![CacheSpec::recurrent(conv.state())],
        }
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        match self {
            Operator::Attention(attention) => attention.forward(x, step, caches),
            Operator::Convolution { in_proj, conv, o_proj } => {
                let [before, after, x] = in_proj.forward(x).chunk("d");
                let y;
                (y, caches[0]) = conv.forward(before * x, step, caches[0].clone());
                o_proj.forward(after * y)
            }
        }
    }

    fn rows(&self, input: &Rows) -> Option<Vec<Rows>> {
        if let Operator::Attention(attention) = self {
            attention.rows(input)
        } else {
            Some(Vec::new())
        }
    }
}

const NAMES: [(&str, &str); 10] = [
    ("embedding_norm", "norm"),
    ("operator_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("feed_forward", "mlp"),
    ("q_layernorm", "q_norm"),
    ("k_layernorm", "k_norm"),
    ("conv.conv", "self_attn.conv"),
    ("conv.in_proj", "self_attn.in_proj"),
    ("conv.out_proj", "self_attn.out_proj"),
    ("out_proj", "o_proj"),
];

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json =
        files.config()?.without(&["rms_norm_eps", "hidden_act", "attention_bias", "mlp_bias"]);
    json.expect_architecture(&["ForCausalLM"])?;
    let attending: Option<Vec<usize>> = json.find("full_attn_idxs")?;
    let kind = |at| {
        if attending.as_ref().is_none_or(|it| it.contains(&at)) { "full_attention" } else { "conv" }
    };
    // One more, so that the pattern has a convolution.
    let kinds =
        Vec::from_iter((0..json.layers("num_hidden_layers", None)?).map(kind).chain(["conv"]));
    let mut config = Config::read(
        &json,
        json!({
            "rope_theta": 1e6, "max_position_embeddings": 128000, "num_key_value_heads": 8, "rms_norm_eps": json.or("norm_eps", 1e-5)?, "layer_types": kinds,
        }),
    )?;
    config.tied = json.or("tie_embedding", json.or("tie_word_embeddings", true)?)?;
    if json.or("conv_bias", false)? {
        config.optional.extend(["in_proj.bias", "out_proj.bias", "o_proj.bias"]);
    }
    config.normalize_heads();
    let mut checkpoint = Checkpoint::read(files, &config, options)?;
    checkpoint.weights = with_parts_renamed(&checkpoint.weights, &NAMES)?;
    checkpoint.add_stack(builder, config, Operator::load)
}
