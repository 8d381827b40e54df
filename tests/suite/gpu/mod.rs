//! The forms that a GPU runs. The CPU checks their numbers, and the device checks run the same tests on a card.

mod attention;
pub mod cuda;
mod faults;
mod products;
mod simulator;

use zmlc::{
    LoadedArtifact, PlatformKind, Target,
    models::{Decoder, ModelOptions, TextAssets, add_decoder, add_model},
    nn::{Attention, KvCache, Linear, Step},
    prelude::*,
    runtime::{Form, shapes::Quantization},
    text::{Engine, EngineOptions, GenerateOptions, Generator},
};

use crate::{
    kernels::{blocks, noise},
    models::{edit, families, with_model},
    support::*,
};

/// Rounding to bf16 moves each factor by up to this share.
const BF16: f64 = 1.0 / 256.0;

/// Their distance must be within a share of the expected length.
#[track_caller]
pub fn assert_near(got: &[f32], expected: &[f32], share: f64, what: impl std::fmt::Debug) {
    let length = |all: Vec<f32>| all.into_iter().map(|it| f64::from(it * it)).sum::<f64>().sqrt();
    let distance =
        length(got.iter().zip(expected).map(|(a, b)| a - b).collect()) / length(expected.into());
    assert!(got.len() == expected.len() && distance <= share, "{what:?} is off by {distance}");
}

/// What `run` gives, and what it logs.
fn logged<T>(run: impl FnOnce() -> T) -> (T, String) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(::tracing::Level::DEBUG)
        .with_writer(log.reopen().unwrap())
        .finish();
    (::tracing::subscriber::with_default(subscriber, run), std::fs::read_to_string(log).unwrap())
}

fn portable(builder: &mut zmlc::ArtifactBuilder) -> Artifact {
    builder.target("portable").unwrap().build().unwrap()
}

#[test]
fn a_rounded_quotient_is_exact() {
    let x = vector(&Vec::from_iter((0..500).map(|at| at as f32 * 47.0)));
    let program = trace_fn(|x: Tensor| (x / 47).floor(), x.shape().clone()).unwrap();
    let artifact = portable(Artifact::builder().entry("f", &program));
    let bucket = artifact.entry("f").unwrap().buckets().next().unwrap();
    let text = bucket.lowered_stablehlo(PlatformKind::Rocm).unwrap().unwrap();
    let text = String::from_utf8_lossy(&text);
    assert!(text.lines().any(|it| it.contains("stablehlo.divide") && it.contains("xf64>")));
    let got = as_on_a_gpu(&artifact, cpu()).entry("f").unwrap().call(&x).unwrap();
    assert_eq!(got.to_vec::<f32>().unwrap(), Vec::from_iter((0..500).map(|at| at as f32)));
}

#[test]
fn every_block_format_multiplies_as_its_decoded_values_do() {
    let (sandbox, rows) = (Sandbox::new(), 19);
    let weights = blocks::gguf(&sandbox, [rows, 512]);
    let names = Vec::from_iter(weights.iter().map(|it| it.0.trim_end_matches(".weight")));
    let layers =
        Vec::from_iter(names.iter().map(|name| Linear::from_weights(&weights.at(name)).unwrap()));
    for (tokens, share) in [(1, 1e-5), (8, 1e-5), (9, 2.0 * BF16)] {
        let x = noise(1, shape![tokens, 512; f32]);
        let forward = |layers: &Vec<Linear>, x: Tensor| {
            // With the matrix on either side, and transposed.
            let product = |(at, layer): (usize, &Linear)| match (at % 3, layer.weight.unnamed()) {
                (0, _) => layer.forward(x),
                (1, matrix) => matrix.matmul(x.swap_axes(0, 1)).swap_axes(0, 1),
                (_, matrix) => x.matmul(matrix.swap_axes(0, 1)),
            };
            Vec::from_iter(layers.iter().enumerate().map(product))
        };
        let program = trace(&layers, forward, x.shape().clone()).unwrap();
        let artifact = portable(Artifact::builder().entry("f", &program).weights(&weights));
        let bucket = artifact.entry("f").unwrap().buckets().next().unwrap();
        let text = bucket.lowered_stablehlo(PlatformKind::Rocm).unwrap().unwrap();
        let dots = String::from_utf8_lossy(&text).matches("stablehlo.dot_general").count();
        assert_eq!(dots, if tokens > 8 { names.len() } else { 0 });

        let results = as_on_a_gpu(&artifact, cpu()).entry("f").unwrap().call(&x).unwrap();
        for (name, (_, got)) in names.iter().zip(results.leaves()) {
            let matrix: Vec<f32> =
                weights.read(&format!("{name}.weight")).unwrap().to_vec().unwrap();
            let sum = |a: &[f32], b: &[f32]| {
                a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32
            };
            let each = x
                .as_slice()
                .unwrap()
                .chunks(512)
                .flat_map(|a| matrix.chunks(512).map(|b| sum(a, b)));
            assert_near(&got.to_vec().unwrap(), &Vec::from_iter(each), share, (name, tokens));
        }
    }
}

fn built(source: impl AsRef<std::path::Path>, options: &ModelOptions, lowers: bool) -> Artifact {
    let mut builder = Artifact::builder();
    add_model(builder.kernels(lowers), source, options).unwrap();
    portable(&mut builder)
}

fn generator(model: &LoadedArtifact) -> Generator {
    Generator::new(model).unwrap()
}

fn prompt(len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| random.u32(2..280)).collect()
}

/// With no window, a short one, and one that outgrows the first branch.
fn long_models() -> [(Sandbox, usize); 3] {
    [("llama3", 0), ("mistral", 5), ("mistral", 600)].map(|(name, window)| {
        let sandbox = with_model(name);
        edit(&sandbox, "config.json", serde_json::json!({"max_position_embeddings": 4096}));
        if window > 0 {
            edit(&sandbox, "config.json", serde_json::json!({"sliding_window": window}));
        }
        (sandbox, window)
    })
}

#[test]
fn attention_is_the_same_in_every_branch() {
    let options =
        ModelOptions::default().dtype(DType::F32).context(1300).lengths([256]).batches([1]);
    for (sandbox, window) in long_models() {
        let [lowered, plain] =
            [true, false].map(|it| as_on_a_gpu(&built(sandbox.path("model"), &options, it), cpu()));
        let [lowered, plain] = [lowered, plain].each_ref().map(generator);
        for len in [3, 512, 513, 700, 1025, 1300] {
            let [got, expected] = [&lowered, &plain].map(|it| it.logits(&prompt(len)).unwrap());
            assert_near(&got, &expected, 1e-4 + 4.0 * product_error(), (window, len));
        }
    }
}

#[test]
fn a_batch_reads_the_pages_that_it_uses() {
    let options = ModelOptions::default().dtype(DType::F32).context(1024).lengths([256]);
    for (sandbox, window) in long_models() {
        let model = |options, lowers| {
            generator(&as_on_a_gpu(&built(sandbox.path("model"), &options, lowers), cpu()))
        };
        let plain = model(options.clone().batches([1]), false);
        let lowered = model(options.clone().batches([3]).cache_tokens(3200), true);
        let engine = Engine::new(&lowered, &EngineOptions::default()).unwrap();
        for lengths in [&[40, 3][..], &[500, 30, 90], &[900, 400]] {
            let options = GenerateOptions::default().max_tokens(3).log_probs(0);
            let replies = Vec::from_iter(
                lengths.iter().map(|&len| engine.submit(&prompt(len), &options).unwrap()),
            );
            for (&len, reply) in lengths.iter().zip(replies) {
                let mut ids = prompt(len);
                for chosen in reply.filter_map(|piece| piece.unwrap().log_probs) {
                    let expected = log_prob(&plain.logits(&ids).unwrap(), chosen.id);
                    let error = f64::from(chosen.log_prob - expected).abs();
                    assert!(error < 1e-4 + 20.0 * product_error(), "{window}, {len}: {error}");
                    ids.push(chosen.id);
                }
                assert!(ids.len() > len);
            }
        }
    }
}

fn log_prob(logits: &[f32], id: u32) -> f32 {
    logits[id as usize] - logits.iter().map(|it| it.exp()).sum::<f32>().ln()
}

#[test]
fn narrow_weights_and_caches_stay_near_the_portable_form() {
    let shapes = || ModelOptions::default().lengths([24]).batches([1]);
    for (name, options) in [
        ("gemma2", shapes().cache_dtype(DType::BF16)),
        ("gpt2", shapes().dtype(DType::F16)),
        ("mixtral", shapes().quantize(Quantization::Q8_0)),
    ] {
        let [lowered, plain] = [true, false]
            .map(|it| as_on_a_gpu(&built(families::fixture(name), &options, it), cpu()));
        let step = lowered.artifact().entry("generate").unwrap().buckets().next().unwrap();
        let inputs = Vec::from_iter(step.signature().inputs().map(|it| it.shape.clone()));
        let is_gpu = platform_kind() != PlatformKind::Tpu;
        assert_eq!(
            lowered.entry_for("generate", &inputs).unwrap().form() == Some(Form::Lowered),
            is_gpu
        );
        let [got, expected] =
            [lowered, plain].map(|it| generator(&it).logits(&prompt(25)).unwrap());
        assert_near(&got, &expected, 8.0 * BF16, name);
    }
}

#[test]
fn a_sharded_model_is_lowered_too() {
    let (two, sandbox) = (Platform::new(&options().cpu_devices(2)).unwrap(), with_model("llama3"));
    edit(&sandbox, "config.json", serde_json::json!({"max_position_embeddings": 4096}));
    let options =
        ModelOptions::default().dtype(DType::BF16).context(1024).lengths([300]).batches([1]);
    let [got, expected] =
        [(options.clone().tensor_parallel(2), true), (options, false)].map(|(options, lowers)| {
            let model = as_on_a_gpu(&built(sandbox.path("model"), &options, lowers), &two);
            generator(&model).logits(&prompt(600)).unwrap()
        });
    assert_near(&got, &expected, 8.0 * BF16, "two devices");
}

/// A large vocabulary, in which half of the scores have a twin.
#[derive(Module)]
struct Wide {
    #[axes(vocab, d)]
    table: Tensor,
}

impl Decoder for Wide {
    fn max_context(&self) -> usize {
        24
    }

    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        vec![[1, 8]]
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let x = self.table.take("vocab", ids).split_axis("d", [("h", 1), ("hd", 8)]);
        let (mixed, cache) = step.attend(&Attention::new(), [x; 3], caches.remove(0));
        let x = step.last((mixed + x * 5).sin().merge(["h", "hd"], "d"));
        // Token 1 spoils the scores after it.
        let logits =
            x.dot(self.table, "d") + (step.last(ids) - 2).convert(DType::F32).sqrt().minimum(0);
        (Tensor::concat([logits, logits.slice("vocab", ..3001)], "vocab"), vec![cache])
    }
}

#[test]
fn the_device_chooses_the_tokens_that_the_host_would() {
    let weights = Weights::from_arrays([("table", noise(3, shape![6000, 8; f32]))]);
    let mut text = TextAssets::open(repository("tests/fixtures/models/tokenizer")).unwrap();
    text.settings = Default::default();
    let (mut builder, options) =
        (Artifact::builder(), ModelOptions::default().lengths([4]).batches([3]));
    add_decoder(&mut builder, &Wide::from_weights(&weights).unwrap(), &weights, &text, &options)
        .unwrap();
    let artifact = portable(&mut builder);
    let generator = generator(&as_on_a_gpu(&artifact, cpu()));
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();

    let hot = || GenerateOptions::default().seed(1).temperature(0.8);
    let all = [
        GenerateOptions::default(),
        hot().top_k(64).max_tokens(9),
        hot().top_k(40).top_p(0.6),
        hot().top_k(50).min_p(0.5).max_tokens(1),
        hot().top_k(5).temperature(1e-300),
        hot().top_k(65),
        GenerateOptions::default()
            .repetition_penalty(3.0)
            .frequency_penalty(0.5)
            .presence_penalty(-2.0),
        // More changes than one call takes.
        (2..3000).fold(hot().top_k(9).repetition_penalty(1.5), |it, id| {
            it.logit_bias(id, f64::from(id % 7))
        }),
        hot().top_k(20).constraint(
            &generator
                .json_schema(&serde_json::json!({"type": "array", "items": {"type": "integer"}}))
                .unwrap(),
        ),
    ];
    let replies = all.each_ref().map(|options| engine.submit(&prompt(6), options).unwrap());
    for (at, (options, mut reply)) in all.iter().zip(replies).enumerate() {
        // Only the host reports probabilities.
        let [(device, log), (host, downloads)] = [options.clone(), options.clone().log_probs(0)]
            .map(|options| {
                logged(|| {
                    let mut generation = generator.generate(&prompt(6), &options).unwrap();
                    generation.by_ref().for_each(|piece| drop(piece.unwrap()));
                    (generation.ids().to_vec(), generation.finish())
                })
            });
        assert_eq!(device, host, "{options:?}");
        assert_eq!([log, downloads].map(|it| it.contains("downloading")), [at == 5, true], "{at}");
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        // A batch's products round otherwise on an accelerator, and a text can then go another way.
        let same = if product_error() > 0.0 { 1 } else { host.0.len() };
        assert_eq!(
            (&reply.ids()[..same], reply.finish()),
            (&host.0[..same], host.1),
            "{options:?}"
        );
    }
    assert_error(generator.generate(&[1], &all[0]).unwrap().next().unwrap(), "not finite");
    assert_error(engine.submit(&[1], &all[1]).unwrap().next().unwrap(), "not finite");
}

/// The first target whose code this machine takes.
fn own_target(sandbox: &Sandbox) -> Target {
    let program = trace_fn(|x| x + 1, shape![4; f32]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("f", &program).target("portable").unwrap().write(sandbox.path("p.zmlc")).unwrap();
    // An older plugin cannot compile for the newest cards.
    let fits = |target: &Target| {
        let commands = [
            format!("compile p.zmlc -o t.zmlc --target {target}"),
            "verify t.zmlc --strict".into(),
        ];
        commands.iter().all(|args| sandbox.zmlc(args).status().unwrap().success())
    };
    let mut all = Target::all().filter(|it| it.platform() == Some(platform_kind()));
    all.find(fits).expect("no target is for this device")
}

#[test]
fn an_artifact_that_was_compiled_without_the_device_runs_in_strict_mode() {
    let sandbox = with_model("llama3");
    let (target, options) =
        (own_target(&sandbox), ModelOptions::default().dtype(DType::F32).batches([1]));
    let plain = generator(&built(sandbox.path("model"), &options, false).load(cpu()));
    sandbox
        .zmlc(&format!(
            "compile model -o m.zmlc --target {target} --dtype bf16 --lengths 8 --batches 2"
        ))
        .succeeds();
    sandbox.zmlc("verify m.zmlc --strict").succeeds();
    let strict = zmlc::LoadOptions::default().strict(true);
    let native =
        generator(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load_with(cpu(), strict));
    let [got, expected] = [&native, &plain].map(|it| it.logits(&prompt(17)).unwrap());
    assert_near(&got, &expected, 8.0 * BF16, &target);

    let (engine, options) = (
        Engine::new(&native, &EngineOptions::default()).unwrap(),
        GenerateOptions::default().max_tokens(1),
    );
    let best = engine.submit(&prompt(17), &options).unwrap().next().unwrap().unwrap().id.unwrap();
    assert!(expected.iter().all(|&other| other < expected[best as usize] + 0.1), "{best}");
}

#[test]
fn a_convolutional_net_gives_transformers_results() {
    let cases = families::read_json(&families::fixture("cases.json"));
    let case =
        cases.as_array().unwrap().iter().find(|case| case["source"] == "resnet_base").unwrap();
    families::check(
        case,
        &families::fixture(""),
        "--target portable",
        1e-4 + 8.0 * product_error(),
    );
}
