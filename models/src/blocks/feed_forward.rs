//! The part of a layer that takes each token alone.

use zmlc_compiler::{
    Result,
    nn::{Experts, Linear, Routing},
    prelude::*,
};

use super::{Activation, Layer};

/// The usual names of a gated MLP's layers.
pub const GATED: &[&str] = &["gate_proj", "up_proj", "down_proj"];

/// The names of an MLP's layers in the order gate, up and down, where only a gated one has three; and its activation.
#[derive(Debug, Clone, Copy)]
pub struct Layers(pub &'static [&'static str], pub Activation);

/// A feed-forward block, plain or gated.
#[derive(Debug, Module)]
#[module(custom_load)]
pub struct Mlp {
    layers: Vec<Linear>,
    #[module(skip)]
    activation: Activation,
}

impl FromWeights<Layers> for Mlp {
    fn load(weights: &Weights, &Layers(names, activation): &Layers) -> Result<Mlp> {
        // Each device has some of the hidden features.
        let layers = names.iter().enumerate().map(|(at, name)| {
            Ok(Linear::from_weights(&weights.at(name))?.split_along(if at + 1 < names.len() {
                "out"
            } else {
                "d"
            }))
        });
        Ok(Mlp { layers: layers.collect::<Result<_>>()?, activation })
    }
}

impl Mlp {
    /// Transforms the last axis.
    pub fn forward(&self, x: Tensor) -> Tensor {
        let (first, last) = (&self.layers[0], self.layers.len() - 1);
        let hidden = (self.activation)(first.forward(x));
        self.layers[last]
            .forward(self.layers[1..last].iter().fold(hidden, |it, up| it * up.forward(x)))
    }
}

/// A decoder's: a mixture of experts if its [`Layer`] has a routing and its weights have experts, and else a gated MLP.
#[derive(Debug, Module)]
#[module(config = Layer)]
pub struct FeedForward(#[module(flatten)] Kind);

#[derive(Debug, Module)]
#[module(config = Layer)]
enum Kind {
    #[module(when = config.routing.is_some() && !weights.at("experts").is_empty())]
    Sparse(Box<Mixture>),
    Dense(#[module(config = Layers(GATED, config.activation))] Mlp),
}

#[derive(Debug, Module)]
#[module(config = Layer)]
struct Mixture {
    gate: Linear,
    #[module(rename = "gate.e_score_correction_bias")]
    correction: Option<Tensor>,
    #[module(map = |it: Experts| config.clamp.iter().fold(it.with_activation(config.activation), |it, &[slope, limit]| it.clamped(slope, limit)))]
    experts: Experts,
    /// Every token takes these too, perhaps through a gate.
    #[module(config = Layers(GATED, config.activation))]
    shared_experts: Option<Mlp>,
    shared_expert_gate: Option<Linear>,
    #[module(value = config.routing.unwrap_or(Routing::new(1)))]
    routing: Routing,
}

impl FeedForward {
    /// For `x` with a row for each token.
    pub fn forward(&self, x: Tensor) -> Tensor {
        match &self.0 {
            Kind::Dense(mlp) => mlp.forward(x),
            Kind::Sparse(mixture) => mixture.forward(x),
        }
    }
}

impl Mixture {
    fn forward(&self, x: Tensor) -> Tensor {
        let (choices, weights) = self.routing.choose(self.gate.forward(x), self.correction);
        let gated = |y: Tensor, gate: &Linear| y * gate.forward(x).squeeze("d").sigmoid();
        let shared = self
            .shared_experts
            .iter()
            .map(|it| self.shared_expert_gate.iter().fold(it.forward(x), gated));
        shared.fold(self.experts.forward(x, choices, weights), |sum, it| sum + it)
    }
}
