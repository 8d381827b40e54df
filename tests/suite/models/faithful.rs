//! What a folder says beside its weights counts as it does in transformers, or is refused.

use serde_json::{Value as Json, json};
use zmlc::{
    models::{Folder, ModelOptions, TextAssets},
    prelude::*,
    text::{ChatOptions, GenerateOptions, GenerateSettings, Generator, Message},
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
    assert!(compile("--ignore-setting num_beams").succeeds().err.contains("`typical_p`"));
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
    for (name, family) in [
        ("mistral", "mistral"),
        ("mistral", "llama"),
        ("qwen2", "qwen2"),
        ("../families/phi3", "phi3"),
    ] {
        let sandbox = with_model(name);
        edit(
            &sandbox,
            "config.json",
            json!({ "model_type": family, "sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"] }),
        );
        assert_eq!(
            zmlc::models::llama::Config::open(sandbox.path("model")).unwrap().windows,
            [None, Some(3)]
        );
    }
}

#[test]
fn pythons_numbers_are_read_and_never_taken_for_absent() {
    let (sandbox, open) =
        (with_model("llama3"), |it: &Sandbox| zmlc::models::llama::Config::open(it.path("model")));
    let config = String::from_utf8(sandbox.read("model/config.json")).unwrap();
    let with = |more: &str| {
        sandbox.write(
            "model/config.json",
            config.replacen("\"rms_norm_eps\"", &format!("{more}, \"other\""), 1),
        )
    };
    with(r#""limits": [NaN, -Infinity], "rms_norm_eps": 0.5"#);
    assert_eq!(open(&sandbox).unwrap().eps, 0.5);
    with(r#""rms_norm_eps": NaN"#);
    assert_error(open(&sandbox), "`rms_norm_eps`");
    with(&format!("'\"': {}", "[".repeat(1 << 20)));
    assert_error(open(&sandbox), "single quotes");

    let utf16 =
        format!("\u{feff}{config}").encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>();
    sandbox.write("model/config.json", utf16);
    assert_eq!(open(&sandbox).unwrap().eps, 0.01);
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
