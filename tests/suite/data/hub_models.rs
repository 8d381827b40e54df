//! The real hub models against transformers' results. The first run downloads about 460 MB.

use serde_json::{Value as Json, json};
use zmlc::{
    LoadOptions, LoadedArtifact,
    models::ModelOptions,
    prelude::*,
    runtime::shapes::Quantization,
    text::{Engine, EngineOptions, GenerateOptions, Generator},
};

use super::data;
use crate::support::*;

const SMOL: &str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";

fn reference(name: &str) -> Vec<Json> {
    serde_json::from_slice(&std::fs::read(data(&format!("reference/{name}"))).unwrap()).unwrap()
}

fn assert_greedy(generator: &Generator, case: &Json) {
    let prompt = generator.encode(case["prompt"].as_str().unwrap()).unwrap();
    assert_eq!(json!(prompt), case["prompt_ids"]);
    let mut generation =
        generator.generate(&prompt, &GenerateOptions::default().max_tokens(32)).unwrap();
    let text: String = generation.by_ref().map(Result::unwrap).collect();
    assert_eq!((&json!(generation.ids()), &json!(text)), (&case["ids"], &case["text"]));
}

fn generator(sandbox: &Sandbox, source: &str, flags: &str) -> Generator {
    sandbox.zmlc(&format!("compile {source} -o m.zmlc {flags}")).succeeds();
    Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu())).unwrap()
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the hub"]
fn smollm2_gives_the_reference_logits_and_tokens() {
    let sandbox = Sandbox::new();
    let generator = generator(&sandbox, SMOL, "--dtype f32 --batches 4");
    let (logits, cases) = (
        Weights::open(data("reference/smollm2_logits.safetensors")).unwrap(),
        reference("smollm2_greedy.json"),
    );
    assert_eq!(cases.len(), 3);
    for (index, case) in cases.iter().enumerate() {
        let got =
            generator.logits(&generator.encode(case["prompt"].as_str().unwrap()).unwrap()).unwrap();
        assert_close(
            &got,
            logits.read(&format!("first_logits.{index}")).unwrap().as_slice().unwrap(),
            1e-3,
        );
        assert_greedy(&generator, case);
    }
    // In one batch, and then again from the cache.
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();
    for is_cached in [false, true] {
        let submit = |case: &Json| {
            let prompt = generator.encode(case["prompt"].as_str().unwrap()).unwrap();
            (engine.submit(&prompt, &GenerateOptions::default().max_tokens(32)).unwrap(), prompt)
        };
        for ((mut reply, prompt), case) in
            Vec::from_iter(cases.iter().map(submit)).into_iter().zip(&cases)
        {
            let text: String = reply.by_ref().map(|piece| piece.unwrap().text).collect();
            // The answers have grown past the prompts' last pages, which are therefore read again.
            let cached = if is_cached { (prompt.len() - 1) / 32 * 32 } else { 0 };
            assert_eq!((&json!(text), reply.cached_tokens()), (&case["text"], cached));
        }
    }
    let answer = sandbox
        .zmlc("generate m.zmlc --chat --json --max-tokens 60 --prompt")
        .arg("What is the capital of France?")
        .succeeds()
        .json();
    assert!(
        answer["text"].as_str().unwrap().contains("Paris") && answer["finish"] == "stop_token",
        "{answer}"
    );
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA, the hub, and ZMLC_TEST_PYTHON with the gguf package"]
fn smollm2_as_an_f16_gguf_gives_the_reference_text() {
    let (sandbox, files) =
        (Sandbox::new(), zmlc::runtime::weights::ModelFiles::open(SMOL).unwrap());
    let paths = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        .map(|name| files.file(name).unwrap().unwrap());
    let python =
        std::env::var_os("ZMLC_TEST_PYTHON").expect("`make test-data` sets ZMLC_TEST_PYTHON");
    sandbox
        .command(python, "")
        .arg(data("../tools/llama_to_gguf.py"))
        .arg(paths[0].parent().unwrap())
        .arg("smol.gguf")
        .succeeds();
    let generator = generator(&sandbox, "smol.gguf", "--context 128 --lengths 16 --batches 1");
    reference("smollm2_greedy.json")[..2].iter().for_each(|case| assert_greedy(&generator, case));
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the hub"]
fn rounding_activations_adds_under_one_percent_to_perplexity() {
    let (sandbox, text) = (Sandbox::new(), std::fs::read_to_string(repository("LICENSE")).unwrap());
    let files = zmlc::runtime::weights::ModelFiles::open(SMOL).unwrap();
    let compiled = |source: &str, flags: &str| {
        let shapes = "--context 2048 --lengths 1 --batches 1 --target portable";
        sandbox.zmlc(&format!("compile {source} -o m.zmlc {shapes} {flags}")).succeeds();
        Artifact::open(sandbox.path("m.zmlc")).unwrap()
    };
    // Rounding moves each token's surprise by about 0.09, so the mean of these is known to 0.2%.
    const MANY: usize = 2048;
    // The CPU is slow at a GPU's forms.
    const GPU_TOKENS: usize = 64;
    let surprises = |model: LoadedArtifact, tokens: usize| {
        let ids = Generator::new(&model).unwrap().encode(&text).unwrap();
        let step = model.entry("generate").unwrap();
        let (mut cache, mut surprise) = (step.zeros("cache").unwrap(), Vec::new());
        for (at, pair) in ids[..tokens].windows(2).enumerate() {
            let logits;
            [logits, cache] = step
                .call((vector(&[pair[0] as i32]), at as i32, 1, cache))
                .unwrap()
                .unpack()
                .unwrap();
            let logits: Vec<f32> = logits.to_vec().unwrap();
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            surprise.push(total.ln() - f64::from(logits[pair[1] as usize]));
        }
        surprise
    };
    // The same weights, decoded to f32 beforehand.
    std::fs::create_dir(sandbox.path("decoded")).unwrap();
    for name in ["config.json", "tokenizer.json"] {
        std::fs::copy(files.file(name).unwrap().unwrap(), sandbox.path("decoded").join(name))
            .unwrap();
    }
    let quantized =
        ModelOptions::default().quantize(Quantization::Q4_0).store(&files.weights().unwrap());
    quantized.unwrap().save(sandbox.path("decoded/model.safetensors")).unwrap();
    let (blocks, narrow) = (compiled(SMOL, "--quantize q4_0"), compiled(SMOL, ""));
    let [decoded, wide] = [compiled("decoded", ""), compiled(SMOL, "--dtype f32")];
    let [decoded, wide] =
        [(decoded, MANY), (wide, GPU_TOKENS)].map(|it| surprises(it.0.load(cpu()), it.1));
    for (form, rounded, exact) in [
        ("the CPU's q4_0", surprises(blocks.load(cpu()), MANY), &decoded),
        ("a GPU's q4_0", surprises(as_on_a_gpu(&blocks, cpu()), GPU_TOKENS), &decoded),
        ("a GPU's bf16", surprises(as_on_a_gpu(&narrow, cpu()), GPU_TOKENS), &wide),
    ] {
        let excess =
            rounded.iter().zip(exact).map(|(a, b)| a - b).sum::<f64>() / rounded.len() as f64;
        println!("{form}: {:+.3}%", 100.0 * excess.exp_m1());
        assert!(excess != 0.0 && excess.exp_m1().abs() < 0.01, "{form} is off by {excess}");
    }
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the hub"]
fn smollm2_on_three_devices_gives_the_reference_logits_and_tokens() {
    let (sandbox, platform) = (Sandbox::new(), Platform::new(&options().cpu_devices(3)).unwrap());
    sandbox
        .zmlc(&format!(
            "compile {SMOL} -o m.zmlc --dtype f32 --context 64 --lengths 16 --batches 1 --tensor-parallel 3"
        ))
        .succeeds();
    let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
    let model = artifact.load_with(&platform, LoadOptions::default().strict(true));
    let generator = Generator::new(&model).unwrap();
    let case = &reference("smollm2_greedy.json")[0];
    let logits = Weights::open(data("reference/smollm2_logits.safetensors"))
        .unwrap()
        .read("first_logits.0")
        .unwrap();
    let got =
        generator.logits(&generator.encode(case["prompt"].as_str().unwrap()).unwrap()).unwrap();
    assert_close(&got, logits.as_slice().unwrap(), 1e-3);
    assert_greedy(&generator, case);

    // The cache goes with it.
    drop(generator);
    let total: usize = artifact.weights().map(|(_, shape)| shape.byte_size()).sum();
    for device in platform.devices() {
        // Only the norms' weights are copied to all.
        let share = device.memory_stats().in_use as f64 / total as f64;
        assert!((0.333..0.334).contains(&share), "{device} holds {share} of the weights");
    }
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the hub"]
fn minilm_gives_the_reference_embeddings() {
    let (sandbox, cases) = (Sandbox::new(), reference("minilm.json"));
    sandbox.zmlc("compile hf://sentence-transformers/all-MiniLM-L6-v2 -o m.zmlc").succeeds();
    let printed = sandbox
        .zmlc("embed m.zmlc --json")
        .args(cases.iter().map(|case| case["text"].as_str().unwrap()))
        .succeeds();
    assert_close(
        &numbers(&printed.json()),
        &numbers(&cases.iter().map(|case| case["embedding"].clone()).collect()),
        1e-4,
    );
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the hub"]
fn resnet50_gives_the_reference_logits() {
    let (sandbox, reference) = (Sandbox::new(), data("reference/resnet50.safetensors"));
    sandbox.zmlc("compile hf://microsoft/resnet-50 -o m.zmlc").succeeds();
    sandbox.zmlc("run m.zmlc --output out --input").arg(&reference).succeeds();
    let [got, expected] = [sandbox.path("out"), reference]
        .map(|path| Weights::open(path).unwrap().read("logits").unwrap().to_vec().unwrap());
    assert_close(&got, &expected, 1e-3);
}
