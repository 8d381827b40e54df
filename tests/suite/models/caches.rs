//! What each layer remembers, and how much room that gets.

use serde_json::json;
use zmlc::{
    LoadedArtifact,
    models::{CacheSpec, Decoder, ModelOptions, TextAssets, add_decoder},
    nn::{Attention, KvCache, Step},
    prelude::*,
    text::{Engine, EngineOptions, Finish, GenerateOptions, Generator},
};

use super::{
    edit,
    engine::{endless, prompt},
    load,
    speculation::{run, with_draft},
    with_model,
};
use crate::support::*;

const CONTEXT: usize = 200;

/// A recurrent layer that forgets slowly, and then perhaps attention within a window.
#[derive(Module)]
struct Hybrid {
    #[axes(vocab, d)]
    tokens: Tensor,
    /// The window of its attention, and the one that it states.
    #[module(skip)]
    windows: Option<[usize; 2]>,
}

fn remember(state: Tensor, x: Tensor) -> (Tensor, Tensor) {
    let state = state * 0.97 + x;
    (state, (state * 3).sin())
}

impl Hybrid {
    fn logits(&self, x: Tensor) -> Tensor {
        x.dot(self.tokens, "d")
    }

    fn attention(&self) -> Attention<'static> {
        Attention::new().sliding_window(self.windows.map_or(1, |it| it[0]))
    }

    /// The best token after every position, with no cache and no step.
    fn whole(&self, ids: Tensor) -> Tensor {
        let x = self.tokens.take("vocab", ids);
        let (_, x) =
            zmlc::scan(Tensor::zeros(shape![d = 8; f32]), &x, "s", |state, &x| remember(state, x));
        let heads = x.expand(0, ("h", 1));
        let mixed = self.attention().causal().forward(heads, heads, heads).squeeze("h");
        self.logits(if self.windows.is_some() { x + mixed } else { x }).argmax("vocab")
    }
}

impl Decoder for Hybrid {
    fn max_context(&self) -> usize {
        CONTEXT
    }

    fn caches(&self) -> Vec<CacheSpec> {
        let window = self.windows.map(|it| CacheSpec::window(1, 8, it[1]));
        [CacheSpec::recurrent(shape![d = 8; f32])].into_iter().chain(window).collect()
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let mut x = self.tokens.take("vocab", ids);
        (x, caches[0]) = step.recur([x], caches[0].clone(), |state, [x]| remember(state, x));
        if let Some(cache) = caches.get_mut(1) {
            let mixed;
            (mixed, *cache) =
                step.attend(&self.attention(), [x.expand(1, ("h", 1)); 3], cache.clone());
            x += mixed.squeeze("h");
        }
        (self.logits(step.last(x)), caches)
    }
}

fn weights(seed: usize) -> Weights {
    let values =
        (0..8 * 288).map(|at| ((at * at) as f64).sin() + ((at * seed) as f64).sin() / 40.0);
    Weights::from_arrays([("tokens", Array::from_scalars(shape![288, 8; f32], values).unwrap())])
}

fn built(
    windows: Option<[usize; 2]>,
    seed: usize,
    options: ModelOptions,
) -> zmlc::Result<LoadedArtifact> {
    let mut text = TextAssets::open(repository("tests/fixtures/models/tokenizer")).unwrap();
    text.settings = Default::default();
    let (weights, mut builder) = (weights(seed), Artifact::builder());
    let model = Hybrid { windows, ..Hybrid::from_weights(&weights)? };
    add_decoder(&mut builder, &model, &weights, &text, &options.lengths([48]))?;
    Ok(builder.target("portable")?.build()?.load(cpu()))
}

#[test]
fn a_recurrent_state_is_batched_shared_and_rolled_back() {
    for windows in [None, Some([20, 20])] {
        let model = Hybrid { windows, ..Hybrid::from_weights(&weights(0)).unwrap() };
        let whole = trace(&model, Hybrid::whole, shape![s = CONTEXT; i32]).unwrap();
        let whole =
            whole.compile(cpu()).unwrap().bind(&cpu().upload(&weights(0)).unwrap()).unwrap();
        let check = |prompt: &[u32], new: &[u32]| {
            let mut ids = Vec::from_iter(prompt.iter().chain(new).map(|&id| id as i32));
            ids.resize(CONTEXT, 0);
            let best: Vec<i32> = whole.call(vector(&ids)).unwrap().to_vec().unwrap();
            assert_eq!(
                (&ids[prompt.len()..][..40], new.len()),
                (&best[prompt.len() - 1..][..40], 40)
            );
        };
        let (batches, options) =
            (ModelOptions::default().batches([1, 3, 8]), GenerateOptions::default().max_tokens(40));
        let [target, draft] = [0, 1].map(|seed| built(windows, seed, batches.clone()).unwrap());
        let guessed =
            run(&with_draft(&target, &draft), &prompt(1, 50), &options.clone().speculate(true));
        check(&prompt(1, 50), guessed.ids());
        assert!(
            (1..guessed.drafted_tokens()).contains(&guessed.accepted_tokens()),
            "some guesses are right and some wrong"
        );

        let cramped = built(windows, 0, batches.cache_tokens(160)).unwrap();
        let unbatched = built(windows, 0, ModelOptions::default().batches([1])).unwrap();
        let on_a_gpu = as_on_a_gpu(target.artifact(), cpu());
        for (model, reused) in [(target, 96), (cramped, 96), (on_a_gpu, 96), (unbatched, 109)] {
            let engine =
                Engine::new(&Generator::new(&model).unwrap(), &EngineOptions::default()).unwrap();
            let submit = |prompt: &[u32]| engine.submit(prompt, &options).unwrap();
            let finish = |prompt: &[u32], mut reply: zmlc::text::Reply| {
                reply.by_ref().for_each(|piece| drop(piece.unwrap()));
                check(prompt, reply.ids());
                (reply.cached_tokens(), [prompt, reply.ids(), &[7, 8]].concat())
            };
            let prompts = [3, 70, 33, 64, 1].map(|len| prompt(2, len));
            for (prompt, reply) in prompts.iter().zip(prompts.each_ref().map(|it| submit(it))) {
                finish(prompt, reply);
            }
            let (_, history) = finish(&prompt(3, 70), submit(&prompt(3, 70)));
            assert_eq!(finish(&history, submit(&history)).0, reused, "{windows:?}");
        }
    }
    assert_error(
        built(Some([21, 20]), 0, ModelOptions::default()),
        "further back than the 20 tokens",
    );
}

/// A tiny model whose own context is long.
fn long_model(name: &str) -> Sandbox {
    let sandbox = with_model(name);
    edit(&sandbox, "config.json", json!({"max_position_embeddings": 131_072}));
    sandbox
}

fn shapes() -> ModelOptions {
    ModelOptions::default().dtype(DType::F32).lengths([64]).batches([2])
}

#[test]
fn a_window_holds_a_text_that_is_far_longer_than_its_memory() {
    let sandbox = long_model("mistral");
    let (paged, whole) =
        (load(&sandbox, shapes()).unwrap(), load(&sandbox, shapes().batches([1])).unwrap());
    let (ids, tight) = (prompt(1, 3000), EngineOptions::default().cache_memory(64 << 10));
    let generator = Generator::with_options(&paged, &tight).unwrap();
    let expected = Generator::new(&whole).unwrap().logits(&ids).unwrap();
    assert_close(&generator.logits(&ids).unwrap(), &expected, 1e-4);
    assert_eq!(generator.capacity(), 131_072);
    assert!(Generator::with_options(&whole, &tight).unwrap().capacity() < 3000);
}

#[test]
fn the_context_is_the_models_own_and_the_cache_is_sized_at_load() {
    let model = load(&long_model("llama3"), shapes()).unwrap();
    let roomy = Generator::new(&model).unwrap();
    assert_eq!((roomy.context(), roomy.capacity()), (131_072, 131_072));

    // 2 layers with 2 heads of 8 floats, for keys and for values.
    let options = EngineOptions::default().cache_memory(100 * 256);
    let (tight, endless) = (Generator::with_options(&model, &options).unwrap(), endless(&roomy));
    let full = run(&tight, &prompt(1, 50), &endless);
    assert_eq!((tight.capacity(), full.finish()), (96, Some(Finish::ContextFull)));
    assert_eq!(full.ids(), run(&roomy, &prompt(1, 50), &endless.clone().max_tokens(46)).ids());
    let refusal = "the prompt has 97 tokens, but the memory for the cache holds 96";
    assert_error(tight.generate(&prompt(1, 97), &endless), refusal);
    assert_error(Engine::new(&roomy, &options).unwrap().submit(&prompt(1, 97), &endless), refusal);
    assert_error(Generator::with_options(&model, &options.cache_memory(9)), "holds 0");

    // The CPU's large cache would count in full against a limit, and so would a GPU's against its memory.
    let limited = Platform::new(&crate::support::options().memory_limit(32 << 20)).unwrap();
    for model in [model.artifact().load(&limited), as_on_a_gpu(model.artifact(), cpu())] {
        let generator = Generator::new(&model).unwrap();
        assert_eq!(generator.capacity(), 16_384);
        assert_close(&generator.logits(&[5, 6]).unwrap(), &roomy.logits(&[5, 6]).unwrap(), 1e-4);
    }
}

#[test]
fn the_command_takes_a_long_prompt_with_no_flag() {
    let sandbox = long_model("llama3");
    sandbox.zmlc("compile model -o m.zmlc --lengths 512 --batches 2").succeeds();
    sandbox.zmlc("verify m.zmlc --strict").succeeds();
    let generate = |flags: &str| {
        let mut command = sandbox
            .zmlc(&format!("generate m.zmlc --strict --max-tokens 1 --json {flags} --prompt"));
        command.arg("7 ".repeat(4100));
        command
    };
    assert!(generate("").succeeds().json()["prompt_ids"].as_array().unwrap().len() > 8000);
    generate("--cache-memory 64KiB").fails(&["tokens, but the memory for the cache holds"]);
}
