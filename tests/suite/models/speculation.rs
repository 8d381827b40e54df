//! Guessing changes the number of steps, and nothing else.

use std::thread;

use serde_json::json;
use zmlc::{
    LoadedArtifact,
    models::{ModelOptions, add_model},
    prelude::*,
    runtime::shapes::Quantization,
    text::{Engine, EngineOptions, GenerateOptions, Generation, Generator},
};

use super::{
    engine::{endless, prompt},
    families::fixture,
    load, with_model,
};
use crate::support::*;

fn shapes() -> ModelOptions {
    ModelOptions::default().lengths([24]).batches([1, 4, 16])
}

fn model(name: &str, options: ModelOptions) -> LoadedArtifact {
    load(&with_model(name), options).unwrap()
}

pub(super) fn run(generator: &Generator, prompt: &[u32], options: &GenerateOptions) -> Generation {
    let mut generation = generator.generate(prompt, options).unwrap();
    generation.by_ref().for_each(|piece| drop(piece.unwrap()));
    generation
}

/// A generator whose draft is the model itself, and so is right about every greedy token.
pub(super) fn with_draft(model: &LoadedArtifact, draft: &LoadedArtifact) -> Generator {
    let options = EngineOptions::default().draft(&Generator::new(draft).unwrap());
    Generator::with_options(model, &options).unwrap()
}

#[test]
fn a_tokens_scores_are_the_same_to_the_bit_however_many_are_checked_with_it() {
    let llama = with_model("llama3");
    let mut all = Vec::from_iter(
        [
            shapes().dtype(DType::F32),
            shapes().dtype(DType::BF16),
            shapes().quantize(Quantization::Q4_0),
        ]
        .map(|options| (llama.path("model"), options)),
    );
    all.extend(
        [
            "gemma2",
            "gemma3.gguf",
            "gpt2",
            "mixtral",
            "qwen3_moe.gguf",
            "lfm2",
            "deepseek_v3",
            "gpt_oss",
            "gemma4",
            "qwen3_5",
        ]
        .map(|it| (fixture(it), shapes())),
    );
    for (source, options) in all {
        let mut builder = Artifact::builder();
        add_model(&mut builder, &source, &options).unwrap();
        let model = builder.target("portable").unwrap().build().unwrap().load(cpu());
        let generator = with_draft(&model, &model);
        let options = endless(&generator).max_tokens(39).log_probs(5);
        let [plain, guessed] =
            [false, true].map(|it| run(&generator, &prompt(1, 20), &options.clone().speculate(it)));
        assert_eq!(plain.log_probs(), guessed.log_probs(), "{source:?}");
        assert!(plain.drafted_tokens() == 0 && guessed.accepted_tokens() > 12, "{source:?}");
    }
}

#[test]
fn a_text_that_repeats_itself_takes_fewer_steps_alone_and_in_a_batch() {
    let generator = Generator::new(&model("llama3", shapes())).unwrap();
    // With three tokens to choose from, it soon goes round.
    let options = (3..304)
        .fold(GenerateOptions::default().max_tokens(60), |it, id| it.logit_bias(id - 3, -1e3));
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
    let prompts = [7, 30, 1].map(|len| prompt(len as u64, len));
    let replies =
        prompts.each_ref().map(|it| engine.submit(it, &options.clone().speculate(true)).unwrap());
    for (prompt, mut reply) in prompts.iter().zip(replies) {
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        assert_eq!(reply.ids(), run(&generator, prompt, &options.clone().speculate(false)).ids());
    }
    let stats = engine.stats();
    assert!(
        stats.steps < 45 && stats.accepted_tokens > 60 && stats.generated_tokens == 180,
        "{stats:?}"
    );

    generator.warm_up().unwrap();
    assert!(run(&generator, &prompts[0], &options).accepted_tokens() > 0, "it is on by default");
}

#[test]
fn sampled_text_keeps_its_distribution() {
    const RUNS: usize = 1200;
    // Other weights, so that many guesses are wrong.
    let (target, draft) = (model("llama3", shapes()), model("qwen3", shapes()));
    let (tokens, ids) = ([40, 41, 42], [5, 40, 41, 42, 40, 41, 40]);
    let only = (0..304).filter(|id| !tokens.contains(id));
    let options = only.fold(GenerateOptions::default().temperature(2.0).max_tokens(3), |it, id| {
        it.logit_bias(id, f64::NEG_INFINITY)
    });
    let generator = with_draft(&target, &draft);
    let chances = |text: &[u32]| {
        let logits = generator.logits(&[&ids, text].concat()).unwrap();
        let weights = tokens.map(|id| f64::from(logits[id as usize] / 2.0).exp());
        weights.map(|it| it / weights.iter().sum::<f64>())
    };
    let (mut counts, mut accepted, mut drafted) = (std::collections::HashMap::new(), 0, 0);
    for seed in 0..RUNS as u64 {
        let options = options.clone().seed(seed);
        let guessed = run(&generator, &ids, &options.clone().speculate(true));
        (accepted, drafted) =
            (accepted + guessed.accepted_tokens(), drafted + guessed.drafted_tokens());
        *counts.entry(guessed.ids().to_vec()).or_insert(0.0) += 1.0;
        assert!(
            seed >= 50 || guessed.ids() == run(&generator, &ids, &options.speculate(false)).ids()
        );
    }
    assert!((RUNS / 20..drafted * 4 / 5).contains(&accepted), "{accepted} of {drafted}");
    let deviation = |number: usize| {
        let places = [number % 3, number / 3 % 3, number / 9];
        let text = places.map(|at| tokens[at]);
        let expected =
            (0..3).map(|at| chances(&text[..at])[places[at]]).product::<f64>() * RUNS as f64;
        (counts.get(&text[..]).unwrap_or(&0.0) - expected).powi(2) / expected
    };
    // Pearson's statistic with 26 degrees of freedom passes this once in a thousand.
    let statistic: f64 = (0..27).map(deviation).sum();
    assert!(statistic < 54.05, "{statistic}");
}

#[test]
fn what_a_schema_fixes_takes_no_step() {
    let generator = Generator::new(&model("llama3", shapes())).unwrap();
    let key = "the cat sat on the mat and the dog";
    let schema = json!({"properties": {key: {"enum": ["a hat", "of cats"]}}, "required": [key], "type": "object", "additionalProperties": false});
    let options = GenerateOptions::default()
        .speculate(false)
        .constraint(&generator.json_schema(&schema).unwrap());
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
    let mut reply = engine.submit(&[5], &options).unwrap();
    let text: String = reply.by_ref().map(|piece| piece.unwrap().text).collect();
    assert!(text.parse::<serde_json::Value>().unwrap()[key].is_string(), "{text}");
    let stats = engine.stats();
    assert!(2 * stats.steps < stats.generated_tokens, "{stats:?}");
    // Scores take a step for each token.
    let scored = run(&generator, &[5], &options.log_probs(0));
    assert_eq!((scored.ids(), scored.log_probs().len()), (reply.ids(), reply.ids().len()));
}

#[test]
fn a_device_checks_drafts_with_the_hosts_random_numbers() {
    let target = model("llama3", shapes().dtype(DType::F32));
    let generator = with_draft(&as_on_a_gpu(target.artifact(), cpu()), &target);
    let options = GenerateOptions::default().max_tokens(30).temperature(0.2).top_k(4).seed(2);
    let host = run(&generator, &prompt(1, 9), &options.clone().speculate(false).log_probs(0));
    let device = run(&generator, &prompt(1, 9), &options.speculate(true));
    assert_eq!(device.ids(), host.ids());
    assert!((1..device.drafted_tokens()).contains(&device.accepted_tokens()));
}

#[test]
fn a_draft_that_cannot_serve_is_refused() {
    let llama = model("llama3", shapes());
    let try_with = |model: &LoadedArtifact, draft: &LoadedArtifact| {
        Generator::with_options(
            model,
            &EngineOptions::default().draft(&Generator::new(draft).unwrap()),
        )
    };
    let sandbox = with_model("llama3");
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&sandbox.read("model/tokenizer.json")).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    sandbox.write("model/tokenizer.json", tokenizer.to_string());
    assert_error(try_with(&llama, &load(&sandbox, shapes()).unwrap()), "its tokens differ");
    assert_error(
        try_with(&llama, &model("../families/t5", ModelOptions::default())),
        "both must be decoders",
    );
    assert_error(try_with(&model("llama3", shapes().batches([1])), &llama), "--batches");
}

#[test]
fn threads_that_share_a_generator_get_what_each_would_alone() {
    let model = model("llama3", shapes().quantize(Quantization::Q8_0).lengths([32]));
    let generator = Generator::new(&model).unwrap();
    let options = endless(&generator).max_tokens(20).temperature(1.0).seed(1).log_probs(0);
    let prompts = Vec::from_iter((0..8).map(|at| prompt(at % 3, 5 + 9 * at as usize)));
    let alone = prompts.iter().map(|it| run(&Generator::new(&model).unwrap(), it, &options));
    let (generator, options) = (&generator, &options);
    thread::scope(|scope| {
        let threads = Vec::from_iter(
            prompts.iter().map(|it| scope.spawn(move || run(generator, it, options))),
        );
        for (thread, alone) in threads.into_iter().zip(alone) {
            assert_eq!(thread.join().unwrap().log_probs(), alone.log_probs());
        }
    });
    let [first, again] =
        [&Generator::new(&model).unwrap(), generator].map(|it| run(it, &prompts[7], options));
    assert_eq!(
        (first.log_probs(), first.cached_tokens(), again.cached_tokens()),
        (again.log_probs(), 0, 64)
    );

    // One caller's steps advance the other's generation too.
    let mut both = [0, 1].map(|at| generator.generate(&prompts[at], options).unwrap());
    both[1].advance();
    both[0].by_ref().for_each(drop);
    both[1].advance();
    assert!(both[1].decode_tokens_per_s() > 0.0 && both[1].ids().len() <= 2);
}

#[test]
fn the_command_takes_a_draft() {
    let sandbox = with_model("llama3");
    sandbox.zmlc("compile model -o m.zmlc --target portable --lengths 8 --batches 1,4").succeeds();
    let generate = |flags: &str| {
        sandbox.zmlc(&format!("generate m.zmlc --prompt the --max-tokens 40 --json {flags}"))
    };
    let [plain, guessed] =
        ["--no-speculation", "--draft m.zmlc"].map(|it| generate(it).succeeds().json());
    assert_eq!((&plain["ids"], &plain["drafted_tokens"]), (&guessed["ids"], &json!(0)));
    assert!(guessed["drafted_tokens"].as_u64() > Some(0), "{guessed}");
    generate("--draft none.zmlc").fails(&["none.zmlc"]);
}
