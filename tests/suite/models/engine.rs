//! Many generations at once give what each gives alone.

use zmlc::{
    include_artifact,
    models::ModelOptions,
    prelude::*,
    text::{Engine, EngineOptions, Finish, GenerateOptions, Generator, Reply},
};

use super::{edit, load_with, with_model};
use crate::support::*;

fn generator(name: &str, kernels: bool, options: ModelOptions) -> Generator {
    let sandbox = with_model(name);
    edit(&sandbox, "config.json", serde_json::json!({"max_position_embeddings": 1 << 16}));
    let options = options.dtype(DType::F32).lengths([12]);
    Generator::new(
        &load_with(Artifact::builder().kernels(kernels).clone(), &sandbox, options).unwrap(),
    )
    .unwrap()
}

/// Greedy, past any stop token.
pub(super) fn endless(generator: &Generator) -> GenerateOptions {
    let stops = generator.settings().stop_ids.iter();
    stops.fold(GenerateOptions::default(), |options, &id| options.logit_bias(id, f64::NEG_INFINITY))
}

pub(super) fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(2..280)).collect()
}

/// Checks a reply against a generation of its own, and gives how much of its prompt was cached.
#[track_caller]
fn check(
    generator: &Generator,
    (prompt, options): (&[u32], &GenerateOptions),
    reply: &mut Reply,
) -> usize {
    let mut alone = generator.generate(prompt, options).unwrap();
    let expected: String = alone.by_ref().map(Result::unwrap).collect();
    let pieces: Vec<_> = reply.by_ref().map(Result::unwrap).collect();
    let text: String = pieces.iter().map(|piece| &*piece.text).collect();
    assert_eq!((reply.ids(), text, reply.finish()), (alone.ids(), expected, alone.finish()));
    for (piece, expected) in pieces.iter().zip(alone.log_probs()) {
        assert_close(&[piece.log_probs.as_ref().unwrap().log_prob], &[expected.log_prob], 1e-4);
    }
    reply.cached_tokens()
}

#[test]
fn a_batch_gives_each_its_own_text_even_when_the_cache_is_too_small() {
    // Mistral has a sliding window, which leaves room enough, and Qwen3 normalizes its heads.
    for (name, kernels) in
        [("mistral", true), ("qwen3", true), ("mistral", false), ("qwen3", false)]
    {
        let generator = generator(
            name,
            kernels,
            ModelOptions::default().context(96).batches([1, 3]).cache_tokens(160),
        );
        let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
        let requests: Vec<_> =
            [(3, 90), (30, 60), (1, 70), (70, 40), (96, 5), (33, 0), (5, 9), (64, 1)]
                .map(|(len, new)| {
                    (prompt(len as u64, len), endless(&generator).max_tokens(new).log_probs(0))
                })
                .into();
        let replies: Vec<Reply> =
            requests.iter().map(|it| engine.submit(&it.0, &it.1).unwrap()).collect();
        for ((prompt, options), mut reply) in requests.iter().zip(replies) {
            check(&generator, (prompt, options), &mut reply);
        }
        let stats = engine.stats();
        assert!(
            (stats.preemptions > 0 || name == "mistral") && stats.steps < stats.generated_tokens,
            "{name}: {stats:?}"
        );
        assert_eq!(
            (engine.parallel(), stats.running, stats.waiting, stats.generated_tokens),
            (3, 0, 0, 256)
        );
    }
}

#[test]
fn a_known_prefix_is_not_read_again() {
    // With 1, each conversation has a whole cache.
    let [paged, whole] = [2, 1]
        .map(|it| generator("llama3", true, ModelOptions::default().context(200).batches([it])));
    for (generator, branched) in [(paged, 64), (whole, 70)] {
        let (options, engine) = (
            &endless(&generator).max_tokens(10).log_probs(0),
            Engine::new(&generator, &EngineOptions::default()).unwrap(),
        );
        let turn = |prompt: &[u32]| {
            let mut reply = engine.submit(prompt, options).unwrap();
            (check(&generator, (prompt, options), &mut reply), [prompt, reply.ids()].concat())
        };
        let (none, history) = turn(&prompt(1, 75));
        let (most, history) = turn(&[history, prompt(2, 20)].concat());
        let (some, _) = turn(&[&history[..70], &prompt(3, 9)].concat());
        assert_eq!([none, most, some], [0, 84, branched]);
        assert_eq!(engine.stats().cached_tokens, 84 + branched as u64);
    }
}

#[test]
fn a_full_queue_refuses_and_whoever_leaves_or_fails_harms_no_other() {
    let generator =
        generator("llama3", true, ModelOptions::default().context(1 << 16).batches([2]));
    let engine = Engine::new(&generator, &EngineOptions::default().queue(1)).unwrap();
    let (long, short) =
        (endless(&generator), endless(&generator).max_tokens(20).temperature(2.0).seed(3));
    let [mut first, second] = [1, 2].map(|seed| engine.submit(&prompt(seed, 4), &long).unwrap());
    let mut waiting = engine.submit(&[5, 6], &short).unwrap();
    assert_error(engine.submit(&[5], &short), "3 generations are running or waiting");
    drop(second);
    check(&generator, (&[5, 6], &short), &mut waiting);

    let hopeless =
        (0..304).fold(short.clone(), |options, id| options.logit_bias(id, f64::NEG_INFINITY));
    let mut failing = engine.submit(&[5], &hopeless).unwrap();
    assert_error(failing.next().unwrap(), "no token to choose");
    assert!(failing.next().is_none() && failing.finish() == Some(Finish::Failed));
    assert_error(engine.submit(&[304], &short), "outside the model's vocabulary");
    assert_error(Engine::new(&generator, &EngineOptions::default().parallel(0)), "1 or more");

    let mut alone = generator.generate(&prompt(1, 4), &long.max_tokens(60)).unwrap();
    alone.by_ref().for_each(drop);
    assert_eq!(first.by_ref().take(60).count(), 60);
    assert_eq!((first.ids(), first.finish()), (alone.ids(), None));
}

#[test]
fn an_artifact_of_the_first_release_is_served_without_batching() {
    let frozen = include_artifact!("../../fixtures/frozen/v1.zmlc").unwrap();
    let generator = Generator::new(&frozen.load(cpu())).unwrap();
    let (engine, options) =
        (Engine::new(&generator, &EngineOptions::default()).unwrap(), endless(&generator));
    let prompts = [3, 9, 17, 8, 1, 20].map(|len| prompt(len as u64, len));
    for (prompt, mut reply) in
        prompts.iter().zip(prompts.each_ref().map(|it| engine.submit(it, &options).unwrap()))
    {
        check(&generator, (prompt, &options), &mut reply);
        assert_eq!(reply.finish(), Some(Finish::ContextFull));
    }
}

#[test]
fn a_batch_runs_on_several_devices() {
    let (sandbox, two) = (with_model("qwen2"), Platform::new(&options().cpu_devices(2)).unwrap());
    sandbox
        .zmlc("compile model -o m.zmlc --dtype f32 --lengths 1 --batches 2 --tensor-parallel 2")
        .succeeds();
    let generator =
        Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(&two)).unwrap();
    let (engine, options) = (
        Engine::new(&generator, &EngineOptions::default()).unwrap(),
        endless(&generator).max_tokens(40),
    );
    let prompts = [3, 9].map(|len| prompt(len as u64, len));
    for (prompt, mut reply) in
        prompts.iter().zip(prompts.each_ref().map(|it| engine.submit(it, &options).unwrap()))
    {
        check(&generator, (prompt, &options), &mut reply);
    }
}

#[test]
fn a_reply_that_is_no_longer_read_waits_and_later_goes_on() {
    let decoder = generator("llama3", true, ModelOptions::default().context(1 << 16).batches([2]));
    for parallel in [2, 1] {
        let engine = Engine::new(&decoder, &EngineOptions::default().parallel(parallel)).unwrap();
        let (long, short) = (endless(&decoder), endless(&decoder).max_tokens(5));
        let submit = |seed| engine.submit(&prompt(seed as u64, 4), &long).unwrap();
        let mut unread = Vec::from_iter((0..parallel).map(submit));
        unread.iter_mut().for_each(|reply| drop(reply.next()));
        check(&decoder, (&[5, 6], &short), &mut engine.submit(&[5, 6], &short).unwrap());
        let stats = engine.stats();
        assert_eq!((stats.running + stats.waiting, stats.preemptions), (parallel, 0));

        unread.truncate(1);
        let count = stats.generated_tokens as usize + 20;
        assert_eq!(unread[0].by_ref().take(count - 1).count(), count - 1);
        let mut alone = decoder.generate(&prompt(0, 4), &long.max_tokens(count)).unwrap();
        alone.by_ref().for_each(drop);
        assert_eq!(unread[0].ids(), alone.ids());
    }
}

#[test]
fn an_encoder_decoder_goes_on_after_a_pause() {
    let sandbox = super::families::compiled("flan_t5", "--context 4096 --lengths 8");
    let generator =
        Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap();
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
    let (ids, options) = (generator.encode("the cat").unwrap(), endless(&generator).log_probs(0));
    let mut reply = engine.submit(&ids, &options).unwrap();
    reply.next();
    while engine.stats().running > 0 {
        std::thread::yield_now();
    }
    let stats = engine.stats();
    assert_eq!(stats.waiting, 1);
    let count = stats.generated_tokens as usize + 5;
    let mut alone = generator.generate(&ids, &options.max_tokens(count)).unwrap();
    alone.by_ref().for_each(drop);
    let rest = reply.take(count - 1).map(|piece| piece.unwrap().log_probs.unwrap().log_prob);
    let rest = Vec::from_iter(rest);
    assert_close(&rest, &Vec::from_iter(alone.log_probs()[1..].iter().map(|it| it.log_prob)), 1e-4);
}

#[test]
fn an_encoder_decoder_is_batched_too() {
    let sandbox = super::families::compiled("flan_t5", "--context 64 --lengths 8");
    let generator =
        Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap();
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
    let requests =
        [(3, 60), (30, 50), (1, 9), (64, 40), (3, 33), (9, 1), (5, 20)].map(|(len, new)| {
            (
                Vec::from_iter(prompt(len as u64, len).iter().map(|id| id / 2)),
                endless(&generator).max_tokens(new).log_probs(0),
            )
        });
    let replies = requests.each_ref().map(|it| engine.submit(&it.0, &it.1).unwrap());
    for ((prompt, options), mut reply) in requests.iter().zip(replies) {
        check(&generator, (prompt, options), &mut reply);
    }
    let stats = engine.stats();
    assert!(2 * stats.steps < stats.generated_tokens, "{stats:?}");
}
