//! Qwen3.5: most layers are gated delta networks, and the others gate their attention.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{CausalConv, GatedDelta, KvCache, Linear, RmsNorm, Routing, Step},
    prelude::*,
};

use crate::{
    CacheSpec, Folder, ModelOptions,
    blocks::{Checkpoint, Config, Layer, Mixer, Rows, SelfAttention, with_parts_renamed},
    towers,
};

#[derive(Debug, Module)]
#[module(config = (Layer, GatedDelta))]
enum Operator {
    #[module(when = config.0.attends)]
    Attention(#[module(config = config.0)] Box<SelfAttention>),
    Delta(Box<DeltaNet>),
}

#[derive(Debug, Module)]
#[module(config = (Layer, GatedDelta))]
struct DeltaNet {
    in_proj_qkv: Linear,
    /// The gate, the strengths and the decays.
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    #[module(map = CausalConv::with_silu)]
    conv1d: CausalConv,
    #[module(rename = "A_log")]
    #[axes(d)]
    log_rate: Tensor,
    #[axes(d)]
    dt_bias: Tensor,
    #[module(map = |norm| norm.with_eps(config.0.eps))]
    norm: RmsNorm,
    out_proj: Linear,
    #[module(value = config.1)]
    rule: GatedDelta,
}

impl Mixer for Operator {
    fn caches(&self) -> Vec<CacheSpec> {
        match self {
            Operator::Attention(attention) => attention.caches(),
            Operator::Delta(net) => {
                [net.conv1d.state(), net.rule.state()].map(CacheSpec::recurrent).into()
            }
        }
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        match self {
            Operator::Attention(attention) => {
                let [queries, gate] = attention.queries(x).chunk("hd");
                let mixed;
                (mixed, caches[0]) = attention.attend(
                    [x, queries],
                    (step, &attention.layer.attention()),
                    caches[0].clone(),
                );
                attention.output(mixed * gate.sigmoid())
            }
            Operator::Delta(net) => net.forward(x, step, caches),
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

impl DeltaNet {
    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        let (rows, y);
        (rows, caches[0]) =
            self.conv1d.forward(self.in_proj_qkv.forward(x), step, caches[0].clone());
        let [log_rate, bias] = [self.log_rate, self.dt_bias].map(|it| it.convert(DType::F32));
        let decays = (self.in_proj_a.forward(x) + bias).softplus() * -log_rate.exp();
        (y, caches[1]) = self.rule.forward(
            [rows, decays, self.in_proj_b.forward(x).sigmoid()],
            step,
            caches[1].clone(),
        );
        self.out_proj.forward(
            self.norm.forward(y).merge(["h", "hd"], "d") * self.in_proj_z.forward(x).silu(),
        )
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let whole = files.config()?;
    whole.expect_architecture(&["ForCausalLM", "ForConditionalGeneration"])?;
    let (json, is_sparse) = (
        whole.language_model()?.without(&["mlp_bias"]),
        whole.get::<String>("model_type")?.contains("moe"),
    );
    json.expect("hidden_act", "silu")?;
    json.expect("attn_output_gate", true)?;
    let period = json.layers("full_attention_interval", Some(4))?;
    // One more follows, so that the pattern has a recurrent layer.
    let kinds = (1..=json.layers("num_hidden_layers", None)?)
        .map(|it| if it % period == 0 { "full_attention" } else { "linear_attention" });
    let mut config = Config::read(
        &json,
        json!({
            "head_dim": 256, "num_key_value_heads": if is_sparse { 2 } else { 4 }, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "layer_types": Vec::from_iter(kinds.chain(["linear_attention"])),
        }),
    )?;
    config.normalize_heads();
    let routing = Routing::new(json.size("num_experts_per_tok", Some(8))?).normalized(true);
    config
        .each(|_, layer| (layer.norm_offset, layer.routing) = (1.0, is_sparse.then_some(routing)));
    let size = |name: &str, usual| json.size(&format!("linear_{name}"), Some(usual));
    let rule = GatedDelta::new(
        [size("num_key_heads", 16)?, size("num_value_heads", 32)?],
        [size("key_head_dim", 128)?, size("value_head_dim", 128)?],
    );
    if towers::is_described(files)? {
        towers::qwen::rotate_by_grid(&json, &mut config, [11, 11, 10], true)?;
    }
    let checkpoint = Checkpoint::seeing(files, (&config, options), |context| {
        towers::qwen::add(builder, (files, options), context)
    })?;
    add_parts(builder, checkpoint, config, rule)
}

pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    mut checkpoint: Checkpoint<'_>,
    config: Config,
    rule: GatedDelta,
) -> Result<()> {
    checkpoint.weights = with_parts_renamed(
        &checkpoint.weights,
        &[("linear_attn", "self_attn"), ("shared_expert", "shared_experts")],
    )?;
    checkpoint.add_stack(builder, config, |weights, layer| {
        Operator::load(weights, &(layer.clone(), rule))
    })
}
