//! With LongRoPE, each text gets transformers' answer for its own length.

use serde_json::{Value as Json, json};
use zmlc::{
    models::{ModelOptions, add_model},
    prelude::*,
    text::{Engine, EngineOptions, GenerateOptions, Generator, Reply},
};

use super::{
    edit,
    families::{fixture, read_json},
    load, with_model,
};
use crate::support::*;

fn options() -> ModelOptions {
    ModelOptions::default()
        .dtype(DType::F32)
        .context(96)
        .lengths([24])
        .batches([3])
        .cache_tokens(384)
}

/// Each prompt, and what transformers makes of it. All start alike.
fn runs(model: &str) -> Vec<(Vec<u32>, Json)> {
    let all = read_json(&fixture("long_rope.json"));
    let prompt: Vec<u32> = serde_json::from_value(all["prompt"].clone()).unwrap();
    let runs = all["models"][model]["runs"].as_array().unwrap().iter();
    runs.map(|run| (prompt[..run["length"].as_u64().unwrap() as usize].to_vec(), run.clone()))
        .collect()
}

#[test]
fn alone_in_a_batch_and_after_a_shared_prefix() {
    // Phi-3 reads a text again when it becomes long, and Llama does not.
    for name in ["phi3", "yarn"] {
        let (sandbox, runs) = (with_model(&format!("../families/{name}")), runs(name));
        edit(
            &sandbox,
            "config.json",
            read_json(&fixture("long_rope.json"))["models"][name]["changes"].take(),
        );
        sandbox.write("model/generation_config.json", r#"{"eos_token_id": 287}"#);
        let generator = Generator::new(&load(&sandbox, options()).unwrap()).unwrap();
        let options = GenerateOptions::default().max_tokens(8).log_probs(0);
        for (prompt, run) in &runs {
            let mut alone = generator.generate(prompt, &options).unwrap();
            alone.by_ref().for_each(|piece| drop(piece.unwrap()));
            let (chances, expected) = (
                Vec::from_iter(alone.log_probs().iter().map(|it| it.log_prob)),
                numbers(&run["log_probs"]),
            );
            assert_close(&chances, &expected, 1e-4);
            let logits = generator.logits(prompt).unwrap();
            let total: f32 = logits.iter().map(|it| it.exp()).sum();
            assert_close(&[logits[alone.ids()[0] as usize] - total.ln()], &expected[..1], 1e-4);
        }
        let check = |reply: Reply, run: &Json| {
            let chances = reply.map(|piece| piece.unwrap().log_probs.unwrap().log_prob);
            assert_close(&Vec::from_iter(chances), &numbers(&run["log_probs"]), 1e-4);
        };
        for parallel in [3, 1] {
            let engine =
                Engine::new(&generator, &EngineOptions::default().parallel(parallel)).unwrap();
            let submit = |prompt| engine.submit(prompt, &options).unwrap();
            let replies = Vec::from_iter(runs.iter().map(|(prompt, _)| submit(prompt)));
            replies.into_iter().zip(&runs).for_each(|(reply, (_, run))| check(reply, run));
            runs.iter().for_each(|(prompt, run)| check(submit(prompt), run));
            assert!(engine.stats().cached_tokens > 0);
        }
    }
}

#[test]
fn from_gguf_and_where_the_device_works_ahead() {
    let mut builder = Artifact::builder();
    add_model(&mut builder, fixture("phi3.gguf"), &options().batches([2])).unwrap();
    let artifact = builder.target("portable").unwrap().build().unwrap();
    let generator = Generator::new(&as_on_a_gpu(&artifact, cpu())).unwrap();
    for (prompt, run) in runs("phi3") {
        let mut generation =
            generator.generate(&prompt, &GenerateOptions::default().max_tokens(8)).unwrap();
        generation.by_ref().for_each(|piece| drop(piece.unwrap()));
        assert_eq!(json!(generation.ids()), run["ids"]);
    }
}
