use std::process::Stdio;

use serde_json::json;
use zmlc::{
    models::ModelOptions,
    prelude::*,
    runtime::shapes::Quantization,
    text::{Finish, GenerateOptions, Generator, Message},
};

use super::{edit, expected, load, load_with, with_model};
use crate::support::*;

/// Without the batched entry, and with a cache that rounds nothing.
fn exact(options: ModelOptions) -> ModelOptions {
    options.cache_dtype(DType::F32).batches([1])
}

fn generator(sandbox: &Sandbox, options: ModelOptions) -> Generator {
    Generator::new(&load(sandbox, exact(options)).unwrap()).unwrap()
}

fn run(
    generator: &Generator,
    prompt: &[u32],
    options: &GenerateOptions,
) -> (Vec<u32>, Vec<String>, Finish) {
    let mut generation = generator.generate(prompt, options).unwrap();
    let pieces = generation.by_ref().collect::<Result<_, _>>().unwrap();
    (generation.ids().to_vec(), pieces, generation.finish().unwrap())
}

#[test]
fn every_variant_matches_transformers() {
    let expected = expected();
    let variants = expected["decoders"].as_object().unwrap();
    assert_eq!(variants.len(), 7);
    for (name, expected_here) in variants {
        println!("{name}");
        // The prompt takes several chunks.
        let generator = generator(&with_model(name), ModelOptions::default().lengths([8]));
        let prompt = generator.encode(expected["prompt"].as_str().unwrap()).unwrap();
        assert_eq!(json!(prompt), expected_here["prompt_ids"]);
        assert_close(&generator.logits(&prompt).unwrap(), &numbers(&expected_here["logits"]), 1e-4);
        let (ids, pieces, _) = run(&generator, &prompt, &GenerateOptions::default().max_tokens(12));
        assert_eq!(json!(ids), expected_here["ids"]);
        assert!(
            expected_here["text"].as_str().is_none_or(|text| text == pieces.concat()),
            "{pieces:?}"
        );
    }
}

#[test]
fn the_older_spelling_of_rope_gives_the_same_model() {
    let (sandbox, expected) = (with_model("llama2"), &expected()["decoders"]["llama2"]);
    edit(
        &sandbox,
        "config.json",
        json!({"rope_parameters": null, "rope_theta": 1000, "rope_scaling": {"type": "linear", "factor": 2}}),
    );
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
    assert_close(
        &generator(&sandbox, ModelOptions::default()).logits(&prompt).unwrap(),
        &numbers(&expected["logits"]),
        1e-4,
    );
}

#[test]
fn padding_a_chunk_changes_nothing() {
    let (sandbox, prompt) = (with_model("mistral"), (50..61).collect::<Vec<u32>>());
    let [padded, stepped] =
        [16, 1].map(|chunk| generator(&sandbox, ModelOptions::default().lengths([chunk])));
    assert_close(&padded.logits(&prompt).unwrap(), &stepped.logits(&prompt).unwrap(), 1e-4);
    let options = GenerateOptions::default().max_tokens(8);
    assert_eq!(run(&padded, &prompt, &options), run(&stepped, &prompt, &options));
}

#[test]
fn stored_forms_compute_what_their_decoded_weights_do() {
    for (options, encoding) in [
        (ModelOptions::default().quantize(Quantization::Q4_0), Some(Quantization::Q4_0)),
        (ModelOptions::default().quantize(Quantization::Q8_0), Some(Quantization::Q8_0)),
        (ModelOptions::default().dtype(DType::F16), None),
    ] {
        let (sandbox, options) = (with_model("llama3"), exact(options));
        let model = load(&sandbox, options.clone()).unwrap();
        assert_eq!(model.artifact().quantization("model.embed_tokens.weight"), encoding);
        assert!(
            encoding.is_some()
                || model.artifact().weights().all(|(_, shape)| shape.dtype() == DType::F16)
        );

        let unrounded =
            load_with(Artifact::builder().kernels(false).clone(), &sandbox, options.clone());

        let path = sandbox.path("model/model.safetensors");
        options.store(&Weights::open(&path).unwrap()).unwrap().save(&path).unwrap();
        let decoded = generator(&sandbox, ModelOptions::default().dtype(DType::F32));
        let logits = |model| Generator::new(model).unwrap().logits(&[0, 5, 300]).unwrap();
        let (expected, unrounded) = (decoded.logits(&[0, 5, 300]).unwrap(), unrounded.unwrap());
        assert_close(&logits(&unrounded), &expected, 1e-4);
        // The kernels round the input of each quantized product to 8 bits.
        let largest = expected.iter().fold(0f32, |most, logit| most.max(logit.abs()));
        assert_close(&logits(&model), &expected, encoding.map_or(1e-4, |_| largest / 32.0));
    }
}

#[test]
fn the_cache_has_16_bits_unless_the_weights_are_f32() {
    let (sandbox, expected) = (with_model("qwen2"), &expected()["decoders"]["qwen2"]);
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
    let plain = || ModelOptions::default().lengths([8]).batches([1]);
    for (options, stored, tolerance) in [
        (plain(), DType::F16, 4e-3),
        (plain().cache_dtype(DType::BF16), DType::U16, 4e-2),
        (plain().dtype(DType::F32), DType::F32, 1e-4),
    ] {
        for kernels in [true, false] {
            let model =
                load_with(Artifact::builder().kernels(kernels).clone(), &sandbox, options.clone())
                    .unwrap();
            let bucket = model.artifact().entry("generate").unwrap().buckets().next().unwrap();
            assert!(bucket.signature().inputs().skip(3).all(|it| it.shape.dtype() == stored));
            assert_close(
                &Generator::new(&model).unwrap().logits(&prompt).unwrap(),
                &numbers(&expected["logits"]),
                tolerance,
            );
        }
    }
}

#[test]
fn an_artifact_is_quantized_as_its_source_would_be() {
    for (name, flags) in [
        ("llama2", "--lengths 4 --batches 2 --context 40"),
        ("llama3.gguf", "--batches 1"),
        ("bert", "--batches 2"),
    ] {
        let sandbox = with_model(name);
        let compile = |args: &str| sandbox.zmlc(&format!("compile {args}"));
        compile(&format!("model -o direct.zmlc --target portable --quantize q8_0 {flags}"))
            .succeeds();
        compile(&format!("model -o m.zmlc --target portable {flags}")).succeeds();
        compile("m.zmlc -o q.zmlc --quantize q8_0").succeeds();
        assert!(sandbox.read("q.zmlc") == sandbox.read("direct.zmlc"), "{name}");
        if name == "llama2" {
            compile("q.zmlc -o n.zmlc --quantize q4_0").fails(&["quantized already"]);
            compile("m.zmlc -o m.zmlc --quantize q4_0").fails(&["is also an input"]);
            std::fs::copy(
                repository("tests/fixtures/frozen/kernels-v3.zmlc"),
                sandbox.path("own.zmlc"),
            )
            .unwrap();
            compile("own.zmlc -o n.zmlc --quantize q4_0")
                .fails(&["cannot be traced again", "the model's own files"]);
        }
    }
}

#[test]
fn tensor_parallel_variants_match_transformers() {
    let (expected, two) = (expected(), Platform::new(&options().cpu_devices(2)).unwrap());
    for name in ["llama2", "llama3", "qwen2"] {
        let (sandbox, wanted) = (with_model(name), &expected["decoders"][name]);
        sandbox.zmlc("compile model -o m.zmlc --lengths 8 --tensor-parallel 2 --cache-dtype f32 --batches 1").succeeds();
        let generator =
            Generator::new(&Artifact::open(sandbox.path("m.zmlc")).unwrap().load(&two)).unwrap();
        let prompt = expected["prompt"].as_str().unwrap();
        assert_close(
            &generator.logits(&generator.encode(prompt).unwrap()).unwrap(),
            &numbers(&wanted["logits"]),
            1e-4,
        );
        let printed = sandbox
            .zmlc("generate m.zmlc --strict --json --max-tokens 12 --prompt")
            .arg(prompt)
            .succeeds();
        assert_eq!(printed.json()["ids"], wanted["ids"]);
    }
    let split =
        |name, devices| load(&with_model(name), ModelOptions::default().tensor_parallel(devices));
    assert_error(
        split("llama3", 3),
        "2 key heads cannot be split over 3 devices\n  help: choose from 1, 2",
    );
    assert_error(split("llama3", 0), "1 to 1024 devices");
    assert_error(split("bert", 2), "tensor parallelism does not apply to a bert model");
}

#[test]
fn generation_ends_at_a_stop_token_and_at_the_contexts_end() {
    let sandbox = with_model("qwen3");
    let (roomy, tight) = (
        generator(&sandbox, ModelOptions::default()),
        generator(&sandbox, ModelOptions::default().context(24).lengths([16])),
    );
    let prompt: Vec<u32> = (40..62).collect();
    let (free, _, finish) = run(&roomy, &prompt, &GenerateOptions::default().max_tokens(6));
    assert_eq!((free.len(), finish), (6, Finish::MaxTokens));
    // The prompt's second chunk has no room for padding.
    let (ids, _, finish) = run(&tight, &prompt, &GenerateOptions::default());
    assert_eq!((&ids[..], finish), (&free[..2], Finish::ContextFull));
    assert_eq!(run(&tight, &[7; 24], &GenerateOptions::default()).2, Finish::ContextFull);
    assert_error(
        tight.generate(&[7; 25], &GenerateOptions::default()),
        "the prompt has 25 tokens, but the context holds 24",
    );
    assert_error(tight.generate(&[], &GenerateOptions::default()), "the prompt is empty");
    assert_error(
        tight.generate(&[304], &GenerateOptions::default()),
        "outside the model's vocabulary",
    );

    edit(&sandbox, "generation_config.json", json!({"eos_token_id": [1, free[3]]}));
    let (ids, _, finish) =
        run(&generator(&sandbox, ModelOptions::default()), &prompt, &GenerateOptions::default());
    assert_eq!(
        (&ids[..], finish),
        (free.split(|&id| id == free[3]).next().unwrap(), Finish::StopToken)
    );
}

#[test]
fn seeded_generations_run_at_once_and_never_split_a_character() {
    let generator = generator(&with_model("mistral"), ModelOptions::default());
    generator.warm_up().unwrap();
    // Hot sampling gives nearly random bytes, of which some form characters across tokens.
    let sample = |seed: u64| {
        run(&generator.clone(), &[0, 70], &GenerateOptions::default().temperature(50.0).seed(seed))
    };
    let together: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || sample(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_ne!(together[0], together[1]);
    for (seed, result) in together.iter().enumerate() {
        assert_eq!(*result, sample(seed as u64));
        assert_eq!(result.1.concat(), generator.decode(&result.0).unwrap());
    }
    let spans_tokens = |c: char| !c.is_ascii() && !"\u{fffd}éù".contains(c);
    assert!(together.iter().any(|(_, pieces, _)| pieces.concat().chars().any(spans_tokens)));
}

#[test]
fn the_chat_template_gives_transformers_tokens() {
    let (sandbox, turns) =
        (with_model("llama3"), [Message::system("the cat"), Message::user(" a hat ")]);
    assert_eq!(
        json!(generator(&sandbox, ModelOptions::default()).encode_chat(&turns).unwrap()),
        expected()["chat_ids"]
    );

    let template = String::from_utf8(sandbox.read("model/chat_template.jinja")).unwrap();
    std::fs::remove_file(sandbox.path("model/chat_template.jinja")).unwrap();
    assert_error(
        generator(&sandbox, ModelOptions::default()).encode_chat(&turns),
        "no chat template",
    );
    let older = json!({"chat_template": [{"name": "default", "template": template}], "bos_token": {"content": "<s>"}});
    edit(&sandbox, "tokenizer_config.json", older);
    assert_eq!(
        json!(generator(&sandbox, ModelOptions::default()).encode_chat(&turns).unwrap()),
        expected()["chat_ids"]
    );
}

#[test]
fn the_command_line_generates_from_one_file() {
    let (sandbox, expected) = (with_model("llama3.gguf"), expected());
    sandbox.zmlc("compile model -o m.zmlc --context 64").succeeds();
    std::fs::remove_file(sandbox.path("model")).unwrap();
    let generate = |flags: &str, prompt: &str| {
        let mut command = sandbox.zmlc(&format!("generate m.zmlc --strict {flags} --prompt"));
        command.arg(prompt);
        command
    };
    let (prompt, expected) =
        (expected["prompt"].as_str().unwrap(), &expected["decoders"]["llama3"]);
    let json = generate("--max-tokens 12 --temperature 0 --json", prompt).succeeds().json();
    assert!(["prompt_ids", "ids", "text"].iter().all(|key| json[key] == expected[key]), "{json}");
    assert!(
        ["prefill_tokens_per_s", "decode_tokens_per_s"]
            .iter()
            .all(|key| json[key].as_f64().unwrap() > 0.0),
        "{json}"
    );
    assert_eq!(
        generate("--max-tokens 12", prompt).succeeds().out,
        format!("{}\n", expected["text"].as_str().unwrap())
    );
    assert!(generate("", prompt).succeeds().err.contains("end of the context"));

    generate("", "").fails(&["the prompt is empty"]);
    generate("", &"z".repeat(64)).fails(&["65 tokens", "holds 64"]);
    generate("--chat", "hi").fails(&["no chat template"]);
    generate("--temperature -1", "hi").fails(&["temperature"]);
    generate("--top-p 2", "hi").fails(&["top-p"]);
    sandbox.zmlc("embed m.zmlc hi").fails(&["not an embedding model"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(generate("", prompt).stdout(Stdio::from(writer)).succeeds().err, "");
}
