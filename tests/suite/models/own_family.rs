//! A family that is written outside the crate, from its public blocks.

use serde_json::json;
use zmlc::{
    models::{
        CacheSpec, ModelOptions, Registry,
        blocks::{Checkpoint, Config, Layer, Mixer, SelfAttention},
    },
    nn::{KvCache, Linear, Step},
    prelude::*,
    text::Generator,
};

use super::{engine::prompt, families::fixture, hybrids::loaded};
use crate::support::*;

/// Attention without positions, which is spelled out here.
#[derive(Debug, Module)]
#[module(config = Layer)]
struct Unrotated {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    #[module(value = config.clone())]
    layer: Layer,
}

#[derive(Debug, Module)]
#[module(config = Layer)]
enum Either {
    #[module(when = config.rope.is_some())]
    Rotated(SelfAttention),
    Unrotated(Unrotated),
}

impl Mixer for Either {
    fn caches(&self) -> Vec<CacheSpec> {
        match self {
            Either::Rotated(it) => it.caches(),
            Either::Unrotated(it) => vec![it.layer.cache()],
        }
    }

    fn forward(&self, x: Tensor, step: &Step, caches: &mut [KvCache]) -> Tensor {
        let own = match self {
            Either::Rotated(it) => return it.forward(x, step, caches),
            Either::Unrotated(it) => it,
        };
        let heads = [&own.q_proj, &own.k_proj, &own.v_proj].map(|it| {
            it.forward(x).split_axis("d", [("h", None), ("hd", Some(own.layer.head_dim))])
        });
        let mixed;
        (mixed, caches[0]) = step.attend(&own.layer.attention(), heads, caches[0].clone());
        own.o_proj.forward(mixed.merge(["h", "hd"], "d"))
    }
}

#[test]
fn layers_of_two_kinds_give_the_logits_of_the_built_in_family() {
    let options = ModelOptions::default().lengths([8]).batches([1, 2]).dtype(DType::F32);
    let logits = |unrotated: usize| {
        let (mut registry, mut builder) = (Registry::default(), Artifact::builder());
        registry.register("smollm3", move |builder, folder, options| {
            let mut config = Config::read(&folder.config()?, json!({}))?;
            config.each(|at, layer| drop(layer.rope.take_if(|_| at == unrotated)));
            Checkpoint::read(folder, &config, options)?.add_stack(builder, config, Either::load)
        });
        registry.add_model(&mut builder, fixture("smollm3"), &options).unwrap();
        let model = builder.target("portable").unwrap().build().unwrap().load(cpu());
        Generator::new(&model).unwrap().logits(&prompt(1, 21)).unwrap()
    };
    let built_in = Generator::new(&loaded("smollm3", options.clone())).unwrap();
    let expected = built_in.logits(&prompt(1, 21)).unwrap();
    assert_close(&logits(3), &expected, 1e-4);
    assert!(logits(0).iter().zip(&expected).any(|(a, b)| (a - b).abs() > 1e-2));
}
