//! The feed-forward part of a layer, which may be a mixture of experts.

use std::collections::BTreeSet;

use zmlc_compiler::{
    Result,
    nn::{Experts, Linear},
    prelude::*,
};

use super::Config;
use crate::blocks::{Layers, Mlp, unfuse};

pub(crate) const LAYERS: &[&str] = &["gate_proj", "up_proj", "down_proj"];

/// It has one of the two.
#[derive(Debug, Module)]
#[module(custom_load)]
pub(super) struct FeedForward {
    dense: Option<Mlp>,
    sparse: Option<Mixture>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Mixture {
    gate: Linear,
    #[module(map = |experts| experts.with_activation(config.activation))]
    experts: Experts,
    #[module(value = config.routing)]
    routing: (usize, bool),
}

impl FromWeights<Config> for FeedForward {
    fn load(weights: &Weights, config: &Config) -> Result<FeedForward> {
        Ok(match config.routing.0 > 0 && !weights.at("experts").is_empty() {
            true => FeedForward { dense: None, sparse: Some(Mixture::load(weights, config)?) },
            false => FeedForward {
                dense: Some(Mlp::load(weights, &Layers(LAYERS, config.activation))?),
                sparse: None,
            },
        })
    }
}

impl FeedForward {
    pub fn forward(&self, x: Tensor) -> Tensor {
        let x = self.dense.iter().fold(x, |x, mlp| mlp.forward(x));
        self.sparse.iter().fold(x, |x, mixture| mixture.forward(x))
    }
}

impl Mixture {
    fn forward(&self, x: Tensor) -> Tensor {
        let ((chosen, normalized), scores) = (self.routing, self.gate.forward(x));
        let (weights, choices) =
            if normalized { scores } else { scores.softmax("d") }.top_k("d", chosen);
        self.experts.forward(x, choices, if normalized { weights.softmax("d") } else { weights })
    }
}

/// With each layer's experts in three stacks, as `mlp.experts.gate_proj` and so on, however the checkpoint has them.
pub(crate) fn stacked(weights: Weights) -> Result<Weights> {
    let modern = |name: &str| {
        let parts = name.split('.').map(|part| match part {
            "block_sparse_moe" => "mlp",
            "w1" => "gate_proj",
            "w2" => "down_proj",
            "w3" => "up_proj",
            other => other,
        });
        Some(Vec::from_iter(parts).join("."))
    };
    let weights = unfuse(
        weights.renamed(modern)?,
        "gate_up_proj",
        &[("gate_proj", None), ("up_proj", None)],
    )?;
    fn layer_of(name: &str) -> Option<&str> {
        let (layer, rest) = name.split_once(".experts.")?;
        rest.starts_with(|first: char| first.is_ascii_digit()).then_some(layer)
    }
    let (mut stacks, mut taken) = (Vec::new(), BTreeSet::new());
    for layer in BTreeSet::from_iter(weights.iter().filter_map(|(name, _)| layer_of(name))) {
        let count = weights.shape(&format!("{layer}.gate.weight"))?.dim(0)?;
        for part in LAYERS {
            let name = |expert: usize| format!("{layer}.experts.{expert}.{part}.weight");
            let of = |expert: usize| weights.lazy(&name(expert));
            let others = (1..count).map(of).collect::<Result<Vec<_>, _>>()?;
            stacks.push((format!("{layer}.experts.{part}"), of(0)?.stack(&others)?));
            taken.extend((0..count).map(name));
        }
    }
    Ok(weights.renamed(|name| (!taken.contains(name)).then(|| name.into()))?.with(stacks))
}
