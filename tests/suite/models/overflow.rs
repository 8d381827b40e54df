//! Keys and values that 16 bits cannot hold, and those that are not finite.

use zmlc::{
    models::ModelOptions,
    prelude::*,
    text::{Engine, EngineOptions, GenerateOptions, Generator, Reply},
};

use super::{expected, load, load_with, with_model};
use crate::support::*;

/// Replaces each value of the weights whose names have `part`, given its index.
fn change(sandbox: &Sandbox, part: &str, new: impl Fn(usize, f64) -> f64) {
    let path = sandbox.path("model/model.safetensors");
    let weights = Weights::open(&path).unwrap();
    assert!(weights.iter().any(|it| it.0.contains(part)), "{part}");
    let arrays = weights.iter().map(|(name, shape)| {
        let old = weights.read(name).unwrap();
        let values = old
            .scalars()
            .enumerate()
            .map(|(at, it)| if name.contains(part) { new(at, it.to_f64()) } else { it.to_f64() });
        (name, Array::from_scalars(shape.clone(), values).unwrap())
    });
    Weights::from_arrays(arrays).save(&path).unwrap();
}

#[test]
fn a_bf16_model_is_right_whatever_the_size_of_its_keys_and_values() {
    let expected = expected();
    for (name, grown, shrunk) in [
        ("llama3", "v_proj", "o_proj"),
        ("llama3", "o_proj", "v_proj"),
        ("qwen2", "k_proj", "q_proj"),
        ("qwen3", "k_norm", "q_norm"),
    ] {
        let (sandbox, expected) = (with_model(name), &expected["decoders"][name]);
        // Powers of two that cancel leave the answer as it is.
        change(&sandbox, grown, |_, it| it * 2f64.powi(20));
        change(&sandbox, shrunk, |_, it| it / 2f64.powi(20));
        let generator =
            Generator::new(&load(&sandbox, ModelOptions::default().batches([1])).unwrap()).unwrap();
        let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
        assert_close(&generator.logits(&prompt).unwrap(), &numbers(&expected["logits"]), 1e-4);
    }
}

#[test]
fn every_family_keeps_an_f16_cache_until_its_weights_could_overflow_it() {
    for (name, entry, part) in [
        ("gemma2", "generate", "layers.1.input_layernorm"),
        ("gpt2", "generate", "h.1.ln_1.bias"),
        ("t5", "generate", "encoder.final_layer_norm"),
        ("whisper", "transcribe", "encoder_attn.v_proj.bias"),
    ] {
        let sandbox = with_model(&format!("../families/{name}"));
        let dtype = || {
            let model = load(&sandbox, ModelOptions::default().batches([1])).unwrap();
            let bucket = model.artifact().entry(entry).unwrap().buckets().next().unwrap();
            bucket.signature().inputs().last().unwrap().shape.dtype()
        };
        let before = dtype();
        change(&sandbox, part, |_, it| it * 1e6);
        assert_eq!([before, dtype()], [DType::F16, DType::F32], "{name}");
    }
}

#[test]
fn a_text_that_is_not_finite_fails_alone() {
    const BAD: u32 = 200;
    let (sandbox, two) = (with_model("mistral"), Platform::new(&options().cpu_devices(2)).unwrap());
    change(&sandbox, "embed_tokens", |at, it| if at / 32 == BAD as usize { f64::NAN } else { it });
    let build = |kernels: bool, devices: usize| {
        let options = ModelOptions::default()
            .dtype(DType::F32)
            .lengths([48])
            .batches([3])
            .tensor_parallel(devices);
        load_with(Artifact::builder().kernels(kernels).clone(), &sandbox, options).unwrap()
    };
    let usual = build(true, 1);
    let models = [
        as_on_a_gpu(usual.artifact(), cpu()),
        build(false, 1),
        build(true, 2).artifact().load(&two),
        usual,
    ];
    let good = [Vec::from_iter(10..45), vec![7, 8, 9]];
    let (bad, options) =
        ([&good[0][..], &[BAD, 5]].concat(), GenerateOptions::default().max_tokens(6));
    for model in models {
        let generator = Generator::new(&model).unwrap();
        let expected = good.each_ref().map(|prompt| {
            let mut alone = generator.generate(prompt, &options).unwrap();
            alone.by_ref().for_each(|piece| drop(piece.unwrap()));
            alone.ids().to_vec()
        });
        for parallel in [3, 1] {
            let engine =
                Engine::new(&generator, &EngineOptions::default().parallel(parallel)).unwrap();
            let submit = |prompt: &[u32]| engine.submit(prompt, &options).unwrap();
            let ids = |reply: Reply| Vec::from_iter(reply.filter_map(|piece| piece.unwrap().id));
            // After it, and beside it.
            assert_error(submit(&bad).next().unwrap(), "scores are not finite");
            assert_eq!(good.each_ref().map(|it| ids(submit(it))), expected);
            let [first, mut failing, second] = [&good[1], &bad, &good[0]].map(|it| submit(it));
            assert_eq!([ids(second), ids(first)], expected);
            assert_error(failing.next().unwrap(), "scores are not finite");
            let stats = engine.stats();
            assert_eq!((stats.running, stats.waiting), (0, 0));
        }
    }
}
