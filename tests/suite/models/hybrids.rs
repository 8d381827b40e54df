//! Recurrent, latent and shared caches in the engine, and the options of their families that are refused.

use serde_json::{Value as Json, json};
use zmlc::{
    LoadedArtifact,
    models::{ModelOptions, add_model},
    prelude::*,
    text::{Engine, EngineOptions, GenerateOptions, Generator},
};

use super::{
    engine::{endless, prompt},
    families::{fixture, read_json},
    speculation::run,
};
use crate::support::*;

pub(super) fn loaded(name: &str, options: ModelOptions) -> LoadedArtifact {
    let mut builder = Artifact::builder();
    add_model(&mut builder, fixture(name), &options).unwrap();
    builder.target("portable").unwrap().build().unwrap().load(cpu())
}

/// A copy of a fixture's folder as `model`, with these keys changed in one of its files.
pub(super) fn changed(name: &str, file: &str, keys: Json) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.command("cp", "-r").arg(fixture(name)).arg("model").succeeds();
    let mut json = read_json(&sandbox.path("model").join(file));
    json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    sandbox.write(&format!("model/{file}"), json.to_string());
    sandbox
}

#[test]
fn a_batch_gives_each_sequence_its_own_tokens_and_reuses_their_start() {
    for name in ["qwen3_5_moe", "lfm2", "deepseek_v3", "gpt_oss", "gemma4"] {
        let generator = Generator::new(&loaded(
            name,
            ModelOptions::default().lengths([24]).batches([1, 4]).context(96).dtype(DType::F32),
        ))
        .unwrap();
        let (engine, options) = (
            Engine::new(&generator, &EngineOptions::default()).unwrap(),
            endless(&generator).max_tokens(10).log_probs(0),
        );
        let prompts =
            [0, 3, 30, 11].map(|more| [prompt(1, 40), prompt(more, more as usize)].concat());
        engine.submit(&prompts[0], &options).unwrap().for_each(drop);
        let replies = prompts.each_ref().map(|it| engine.submit(it, &options).unwrap());
        for (mut reply, prompt) in replies.into_iter().zip(&prompts) {
            let got =
                Vec::from_iter(reply.by_ref().map(|it| it.unwrap().log_probs.unwrap().log_prob));
            let alone = run(&generator, prompt, &options);
            assert_eq!((reply.ids(), reply.cached_tokens() >= 32), (alone.ids(), true), "{name}");
            assert_close(
                &got,
                &Vec::from_iter(alone.log_probs().iter().map(|it| it.log_prob)),
                1e-4 + 8.0 * product_error() as f32,
            );
        }
    }
}

#[test]
fn searches_with_beams_run_beside_each_other_and_beside_sampling() {
    let generator = Generator::new(&loaded(
        "bart_beams",
        ModelOptions::default().lengths([16]).batches([1, 2]),
    ))
    .unwrap();
    let (engine, plain) = (
        Engine::new(&generator, &EngineOptions::default()).unwrap(),
        GenerateOptions::default().max_tokens(12),
    );
    let all = [
        (1, plain.clone()),
        (2, plain.clone().temperature(1.0).seed(3)),
        (3, plain.clone()),
        (1, plain.max_tokens(7)),
    ];
    let replies =
        all.each_ref().map(|(seed, options)| engine.submit(&prompt(*seed, 9), options).unwrap());
    for (mut reply, (seed, options)) in replies.into_iter().zip(&all) {
        reply.by_ref().for_each(|it| drop(it.unwrap()));
        assert_eq!(reply.ids(), run(&generator, &prompt(*seed, 9), options).ids());
    }
}

#[test]
fn a_latent_cache_holds_one_short_vector_for_each_position() {
    let model =
        loaded("deepseek_v3", ModelOptions::default().lengths([8]).batches([1]).context(64));
    let bucket = model.artifact().entry("generate").unwrap().buckets().next().unwrap();
    let arrays = bucket
        .signature()
        .inputs()
        .filter(|it| it.name.starts_with("cache"))
        .map(|it| Vec::from_iter(it.shape.sizes()));
    assert_eq!(Vec::from_iter(arrays), [[1, 64, 16]; 2]);
}

#[test]
fn options_that_are_not_implemented_are_refused_by_name() {
    for (name, file, keys) in [
        ("deepseek_v3", "config.json", json!({ "scoring_func": "softmax" })),
        ("deepseek_v3", "config.json", json!({ "n_group": 4 })),
        ("gemma4", "config.json", json!({ "use_bidirectional_attention": "all" })),
        ("gemma4", "config.json", json!({ "per_layer_config": { "1": { "sliding_window": 3 } } })),
        ("gpt_oss", "config.json", json!({ "layer_types": ["conv", "full_attention"] })),
        ("qwen3_5", "config.json", json!({ "hidden_act": "relu" })),
        ("smollm3", "config.json", json!({ "no_rope_layers": [1] })),
        ("bart_beams", "generation_config.json", json!({ "num_beam_groups": 2 })),
        ("wav2vec2", "config.json", json!({ "add_adapter": true })),
        ("detr", "config.json", json!({ "position_embedding_type": "learned" })),
        ("timm_resnet18", "config.json", json!({ "architecture": "resnetv2_50" })),
        ("timm_resnet18", "config.json", json!({ "model_args": { "output_stride": 8 } })),
        ("timm_resnet18", "config.json", json!({ "model_args": { "global_pool": "max" } })),
    ] {
        let key = keys.as_object().unwrap().keys().next().unwrap().clone();
        changed(name, file, keys)
            .zmlc("compile model -o m.zmlc")
            .fails(&[&key, "does not implement"]);
    }
}

#[test]
fn the_arguments_that_timm_saves_by_default_are_taken() {
    for name in ["timm_resnet18", "timm_convnext_tiny"] {
        let arguments = json!({ "in_chans": 3, "num_classes": 5, "global_pool": "avg" });
        changed(name, "config.json", json!({ "global_pool": "avg", "model_args": arguments }))
            .zmlc("compile model -o m.zmlc --target portable --batches 1")
            .succeeds();
    }
}
