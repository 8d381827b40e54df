//! What a folder says beside its weights counts as it does in transformers, or is refused.

use serde_json::{Value as Json, json};
use zmlc::{
    models::{Folder, ModelOptions, TextAssets},
    prelude::*,
    text::{ChatOptions, GenerateOptions, GenerateSettings, Generator, Message, Sampler},
};

use super::{
    edit,
    families::{fixture, read_json},
    load, with_model,
};
use crate::support::*;

fn generator(sandbox: &Sandbox) -> Generator {
    Generator::new(&load(sandbox, ModelOptions::default().dtype(DType::F32).batches([1])).unwrap())
        .unwrap()
}

fn ids(generator: &Generator, prompt: &[u32], options: GenerateOptions) -> Json {
    let mut generation = generator.generate(prompt, &options).unwrap();
    generation.by_ref().for_each(|piece| drop(piece.unwrap()));
    json!(generation.ids())
}

#[test]
fn templates_render_as_in_python() {
    let all = read_json(&repository("tests/fixtures/models/templates.json"));
    let messages: Vec<Message> = serde_json::from_value(all["messages"].clone()).unwrap();
    let variables = all["variables"].as_object().unwrap().iter();
    let options = variables
        .fold(ChatOptions::default(), |options, (name, it)| options.variable(name, it.clone()));
    let mut settings = GenerateSettings::default();
    (settings.bos_token, settings.eos_token) = ("<s>".into(), "</s>".into());
    settings.special_tokens.insert("pad_token".into(), "<pad>".into());
    for (template, expected) in all["cases"].as_object().unwrap() {
        settings.chat_template = Some(template.clone());
        assert_eq!(
            settings.chat_text(&messages, &options).ok().as_deref(),
            expected.as_str(),
            "{template}"
        );
    }
    settings.chat_template = Some("{{ strftime_now('%d %b %Y') }}".into());
    let today =
        || Sandbox::new().command("date", "").arg("+%d %b %Y").env("LC_ALL", "C").succeeds().out;
    let (before, rendered) = (today(), settings.chat_text(&messages, &options).unwrap() + "\n");
    assert!([before, today()].contains(&rendered), "{rendered}");
}

#[test]
fn every_special_token_and_the_tools_template_reach_a_chat() {
    let sandbox = with_model("llama3");
    std::fs::remove_file(sandbox.path("model/chat_template.jinja")).unwrap();
    let named = [
        ("default", "{{ [bos_token, eos_token, pad_token, image_token] }}"),
        ("tool_use", "{{ tools }}"),
    ];
    let templates = named.map(|(name, template)| json!({ "name": name, "template": template }));
    edit(
        &sandbox,
        "tokenizer_config.json",
        json!({ "chat_template": templates, "extra_special_tokens": { "image_token": "<i>" } }),
    );
    sandbox.write(
        "model/special_tokens_map.json",
        r#"{"bos_token": {"content": "<b>"}, "pad_token": "</s>"}"#,
    );
    let settings = TextAssets::open(sandbox.path("model")).unwrap().settings;
    let text = |options| settings.chat_text(&[Message::user("")], &options).unwrap();
    assert_eq!(text(ChatOptions::default()), "['<b>', '</s>', '</s>', '<i>']");
    assert_eq!(text(ChatOptions::default().tools([json!({ "a": null })])), "[{'a': None}]");
}

#[test]
fn the_generation_config_is_applied_or_refused() {
    let (sandbox, expected) =
        (with_model("../families/phi3"), read_json(&fixture("generation.json")));
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
    let with = |settings: Json| {
        sandbox.write("model/generation_config.json", settings.to_string());
        generator(&sandbox)
    };
    let greedy = || GenerateOptions::default().max_tokens(24);
    for run in expected["runs"].as_array().unwrap() {
        assert_eq!(
            ids(&with(run["settings"].clone()), &prompt, greedy()),
            run["ids"],
            "{}",
            run["settings"]
        );
    }

    let plain = with(json!({}));
    let own = with(
        json!({ "temperature": 3.0, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.3, "max_new_tokens": 24 }),
    );
    let spelled = || greedy().seed(1).temperature(3.0).top_k(4).top_p(0.9).repetition_penalty(1.3);
    assert_eq!(
        ids(&own, &prompt, GenerateOptions::default().seed(1).sample()),
        ids(&plain, &prompt, spelled())
    );
    assert_eq!(
        ids(&own, &prompt, greedy().seed(1).temperature(9.0).top_k(0)),
        ids(&plain, &prompt, spelled().temperature(9.0).top_k(0))
    );
    assert_eq!(
        ids(&own, &prompt, greedy().repetition_penalty(1.0)),
        ids(&plain, &prompt, greedy())
    );

    sandbox.write("model/generation_config.json", r#"{"num_beams": 4, "typical_p": 0.5}"#);
    let compile = |flags: &str| {
        sandbox.zmlc(&format!("compile model -o m.zmlc --target portable --batches 1 {flags}"))
    };
    compile("").fails(&["`num_beams`: 4", "--ignore-setting num_beams"]);
    compile("--ignore-setting beams").fails(&["no setting \"beams\""]);
    compile("--ignore-setting num_beams").succeeds();
}

#[test]
fn a_models_cutoffs_leave_the_tokens_that_transformers_does() {
    let (sandbox, expected) = (with_model("../families/phi3"), read_json(&fixture("cutoffs.json")));
    let logits = numbers(&expected["logits"]);
    for run in expected["runs"].as_array().unwrap() {
        sandbox.write("model/generation_config.json", run["settings"].to_string());
        let own = TextAssets::open(sandbox.path("model")).unwrap().settings.defaults;
        let options =
            GenerateOptions::default().seed(1).temperature(own.temperature.unwrap_or(1.0));
        let options = options
            .top_k(own.top_k.unwrap_or(0))
            .top_p(own.top_p.unwrap_or(1.0))
            .min_p(own.min_p.unwrap_or(0.0));
        let (mut sampler, mut shares) =
            (Sampler::new(&options, &[]).unwrap().with_cutoffs(&own), vec![0.0; logits.len()]);
        (0..10_000).for_each(|_| shares[sampler.sample(&logits).unwrap() as usize] += 1e-4);
        let wanted = numbers(&run["shares"]);
        assert_close(&shares, &wanted, 0.015);
        assert!(
            shares.iter().zip(wanted).all(|(got, want)| (*got == 0.0) == (want == 0.0)),
            "{run}"
        );
    }

    sandbox.write("model/generation_config.json", r#"{"typical_p": 1e-6}"#);
    let typical: Vec<u32> = serde_json::from_value(expected["typical"].clone()).unwrap();
    let options = GenerateOptions::default().sample().max_tokens(8);
    assert_eq!(ids(&generator(&sandbox), &typical[..2], options), json!(typical[2..]));
    sandbox.write("model/generation_config.json", r#"{"top_h": 0}"#);
    assert_error(TextAssets::open(sandbox.path("model")), "`top_h`: 0");
}

/// Adds a small tensor to the model's weights.
fn add_tensor(sandbox: &Sandbox, name: &str, len: usize) {
    let (path, more) = (
        sandbox.path("model/model.safetensors"),
        Weights::from_arrays([(name, ramp(shape![len; f32]))]),
    );
    Weights::open(&path).unwrap().with([(name, more.lazy(name).unwrap())]).save(&path).unwrap();
}

#[test]
fn a_file_or_a_tensor_that_would_change_the_answer_is_refused() {
    let few = || ModelOptions::default().batches([1]);
    for (model, file, cause) in [
        ("llama3", "adapter_config.json", "adapter_model.safetensors"),
        ("bert", "adapter_config.json", "adapter_model.safetensors"),
        ("qwen3", "hf_quant_config.json", "hf_quant_config.json"),
    ] {
        let sandbox = with_model(model);
        sandbox.write(&format!("model/{file}"), "{}");
        assert_error(load(&sandbox, few()), cause);
    }
    for (model, name, shown) in [
        ("llama3", "model.layers.1.mlp.up_proj.weight_scale", ""),
        ("llama3", "model.layers.0.self_attn.sinks", ""),
        ("mistral", "lm_head.lora_A.weight", ""),
        ("../families/phi3", "model.layers.0.self_attn.qkv_proj.input_scale", ""),
        (
            "../families/mixtral",
            "model.layers.0.block_sparse_moe.experts.2.w1.weight_scale",
            "experts.2.gate_proj.weight_scale",
        ),
        ("../families/gemma3", "model.layers.0.self_attn.k_proj.k_scale", ""),
        ("../families/gpt2", "transformer.h.0.ln_1.gain", "h.0.ln_1.gain"),
        ("bert", "encoder.layer.0.output.dense.weight_scale", ""),
        ("../families/bert_text", "classifier.weight_scale", ""),
        ("../families/t5", "encoder.block.1.layer.0.SelfAttention.q.SCB", ""),
        ("../families/whisper", "model.encoder.conv1.weight_scale", ""),
        ("../families/vit", "vit.embeddings.register_tokens", "embeddings.register_tokens"),
        ("../families/resnet", "classifier.1.weight_scale", ""),
    ] {
        let sandbox = with_model(model);
        add_tensor(&sandbox, name, 1);
        assert_error(load(&sandbox, few()), if shown.is_empty() { name } else { shown });
    }
}

#[test]
fn what_transformers_passes_over_changes_nothing() {
    let (sandbox, expected) = (with_model("mistral"), &super::expected()["decoders"]["mistral"]);
    for name in [
        "v_head.summary.weight",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.o_proj.bias",
    ] {
        add_tensor(&sandbox, name, 32);
    }
    edit(
        &sandbox,
        "config.json",
        json!({ "head_dim": 8.0, "num_hidden_layers": 2.0, "sliding_window": 5.0 }),
    );
    edit(&sandbox, "generation_config.json", json!({ "eos_token_id": [1.0], "top_k": 4.0 }));
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
    assert_close(
        &generator(&sandbox).logits(&prompt).unwrap(),
        &numbers(&expected["logits"]),
        1e-4,
    );
    edit(&sandbox, "config.json", json!({ "head_dim": 8.5 }));
    assert_error(load(&sandbox, ModelOptions::default()), "`head_dim`");
}

#[test]
fn qwen2s_tokenizer_class_brings_its_own_steps() {
    let sandbox = with_model("qwen2");
    for class in ["Qwen2Tokenizer", "LlamaTokenizerFast"] {
        sandbox
            .write("model/tokenizer_config.json", json!({ "tokenizer_class": class }).to_string());
        assert_eq!(
            generator(&sandbox).encode("12345 the\u{301}").unwrap(),
            [0, 18, 19, 20, 21, 22, 287]
        );
    }
}

#[test]
fn a_head_is_tied_only_if_it_is_a_copy() {
    let (sandbox, expected) = (with_model("mistral"), &super::expected()["decoders"]["mistral"]);
    edit(&sandbox, "config.json", json!({ "tie_word_embeddings": true }));
    let prompt: Vec<u32> = serde_json::from_value(expected["prompt_ids"].clone()).unwrap();
    assert_close(
        &generator(&sandbox).logits(&prompt).unwrap(),
        &numbers(&expected["logits"]),
        1e-4,
    );

    let (path, [embedding, head]) =
        (sandbox.path("model/model.safetensors"), ["model.embed_tokens.weight", "lm_head.weight"]);
    let weights = Weights::open(&path).unwrap();
    let copied = weights.with([(head, weights.lazy(embedding).unwrap())]);
    for weights in
        [copied.renamed(|name| (name != embedding).then(|| name.into())).unwrap(), copied]
    {
        weights.save(&path).unwrap();
        let model = load(&sandbox, ModelOptions::default().batches([1])).unwrap();
        assert_eq!(
            [embedding, head].map(|name| model.artifact().weight(name).is_ok()),
            [true, false]
        );
    }
}

#[test]
fn layer_types_count_in_every_family() {
    for (name, family) in [("mistral", "llama"), ("qwen2", "qwen2"), ("../families/phi3", "phi3")] {
        let (sandbox, prompt) = (with_model(name), [5, 6, 7, 8, 9, 10, 11, 12]);
        edit(
            &sandbox,
            "config.json",
            json!({ "model_type": family, "sliding_window": 3, "layer_types": ["sliding_attention", "sliding_attention"] }),
        );
        // Through two such layers, the last token sees five.
        let generator = generator(&sandbox);
        let changed = |at: usize| {
            let mut prompt = prompt;
            prompt[at] = 99;
            generator.logits(&prompt).unwrap()
        };
        let plain = generator.logits(&prompt).unwrap();
        assert!(changed(2) == plain && changed(3) != plain, "{family}");
    }
}

#[test]
fn pythons_numbers_are_read_and_never_taken_for_absent() {
    let (sandbox, open) = (with_model("llama3"), |it: &Sandbox| {
        Folder::open(it.path("model"))?.config()?.get::<f64>("rms_norm_eps")
    });
    let config = String::from_utf8(sandbox.read("model/config.json")).unwrap();
    let with = |more: &str| {
        sandbox.write(
            "model/config.json",
            config.replacen("\"rms_norm_eps\"", &format!("{more}, \"other\""), 1),
        )
    };
    with(r#""limits": [NaN, -Infinity], "rms_norm_eps": 0.5"#);
    assert_eq!(open(&sandbox).unwrap(), 0.5);
    with(r#""rms_norm_eps": NaN"#);
    assert_error(open(&sandbox), "`rms_norm_eps`");
    with(&format!("'\"': {}", "[".repeat(1 << 20)));
    assert_error(open(&sandbox), "single quotes");

    let utf16 =
        format!("\u{feff}{config}").encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>();
    sandbox.write("model/config.json", utf16);
    assert_eq!(open(&sandbox).unwrap(), 0.01);
    sandbox.write("model/config.json", b"{\"name\": \"caf\xe9\"}");
    assert_error(open(&sandbox), "not UTF-8");
}

#[test]
fn older_tokenizer_files_are_read_as_editors_save_them() {
    for (name, file, cause) in
        [("bert_text", "vocab.txt", "lacks \"[SEP]\""), ("roberta_text", "merges.txt", "no merges")]
    {
        let (sandbox, read) = (Sandbox::new(), |path| Folder::open(path)?.tokenizer());
        sandbox.command("cp", "-r").arg(fixture(name)).arg("model").succeeds();
        let clean = std::fs::read_to_string(fixture(name).join(file)).unwrap();
        sandbox
            .write(&format!("model/{file}"), format!("\u{feff}{}", clean.replace('\n', " \r\n")));
        assert!(read(sandbox.path("model")).unwrap()[..] == read(fixture(name)).unwrap()[..]);
        sandbox.write(&format!("model/{file}"), "");
        assert_error(read(sandbox.path("model")).map(drop), cause);
    }
}

#[test]
fn spaces_are_tidied_if_the_config_asks_and_the_tokenizer_is_not_bpe() {
    for (name, asks, tidies) in [("t5", true, true), ("t5", false, false), ("gpt2", true, false)] {
        let sandbox = Sandbox::new();
        sandbox.command("cp", "-r").arg(fixture(name)).arg("model").succeeds();
        let config = json!({ "clean_up_tokenization_spaces": asks });
        sandbox.write("model/tokenizer_config.json", config.to_string());
        assert_eq!(TextAssets::open(sandbox.path("model")).unwrap().settings.tidies_spaces, tidies);
    }
}
