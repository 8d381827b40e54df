//! The built-in models, on tiny random-weight ones. `tests/fixtures/models/generate.py` has transformers' side.

mod caches;
mod decoders;
mod encoders;
mod engine;
mod faithful;
pub mod families;
mod hybrids;
mod lengths;
mod media;
mod overflow;
mod own_decoder;
mod own_family;
mod released;
mod sight;
mod speculation;
mod text;
mod tuned;

use std::path::Path;

use serde_json::Value as Json;
use zmlc::{
    ArtifactBuilder, LoadedArtifact,
    models::{ModelOptions, add_model},
    prelude::*,
};

use crate::support::*;

/// A chat template with tools, in Qwen's format.
pub const TOOLS_TEMPLATE: &str = "\
{% if tools %}{{ bos_token }}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}\
{% for m in messages %}{{ bos_token + m.role + ': ' + m.content.strip() }}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
{{ eos_token }}{% endfor %}{{ bos_token }}assistant:";

fn expected() -> Json {
    serde_json::from_slice(
        &std::fs::read(repository("tests/fixtures/models/expected.json")).unwrap(),
    )
    .unwrap()
}

/// A sandbox with a copy of a fixture as `model`. The decoders share one tokenizer.
pub fn with_model(name: &str) -> Sandbox {
    let (sandbox, fixtures) = (Sandbox::new(), repository("tests/fixtures/models"));
    let copy = |from: &Path| {
        std::process::Command::new("cp").arg("-rT").arg(from).arg(sandbox.path("model")).succeeds()
    };
    copy(&fixtures.join(name));
    if ["generation_config.json", "tokenizer.json"].map(|it| fixtures.join(name).join(it).exists())
        == [true, false]
    {
        copy(&fixtures.join("tokenizer"));
    }
    sandbox
}

/// Sets keys of one of the model's JSON files.
pub fn edit(sandbox: &Sandbox, file: &str, changes: Json) {
    let mut json: Json = serde_json::from_slice(&sandbox.read(&format!("model/{file}"))).unwrap();
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    sandbox.write(&format!("model/{file}"), json.to_string());
}

fn load(sandbox: &Sandbox, options: ModelOptions) -> zmlc::Result<LoadedArtifact> {
    load_with(Artifact::builder(), sandbox, options)
}

fn load_with(
    mut builder: ArtifactBuilder,
    sandbox: &Sandbox,
    options: ModelOptions,
) -> zmlc::Result<LoadedArtifact> {
    add_model(&mut builder, sandbox.path("model"), &options)?;
    // Portable, so that only the buckets which a test uses are compiled.
    Ok(builder.target("portable")?.build()?.load(cpu()))
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    use serde_json::json;
    let cases = [
        ("llama3", "config.json", json!({"model_type": "mamba"}), "`model_type`: \"mamba\""),
        (
            "llama3",
            "config.json",
            json!({"model_type": "mamba"}),
            "zmlc compile exported/model.onnx",
        ),
        ("bert", "config.json", json!({"model_type": "mpnet"}), "relative_attention_bias"),
        (
            "../families/bert_text",
            "config.json",
            json!({"architectures": ["BertForQuestionAnswering"]}),
            "QuestionAnswering",
        ),
        (
            "../families/whisper",
            "generation_config.json",
            json!({"no_speech_threshold": 0.6}),
            "`no_speech_threshold`",
        ),
        (
            "../families/vit",
            "preprocessor_config.json",
            json!({"size": 16}),
            "`image_size` is [12]",
        ),
        (
            "../families/vit",
            "preprocessor_config.json",
            json!({"image_processor_type": "Other"}),
            "\"Other\"",
        ),
        (
            "llama3",
            "config.json",
            json!({"architectures": ["LlamaForSequenceClassification"]}),
            "LlamaForSequenceClassification",
        ),
        ("llama3", "config.json", json!({"hidden_act": "relu2"}), "`hidden_act`: \"relu2\""),
        (
            "llama3",
            "config.json",
            json!({"rope_scaling": {"type": "spiral", "factor": 4}}),
            "\"spiral\"",
        ),
        (
            "llama3",
            "config.json",
            json!({"rope_parameters": {"rope_type": "linear"}}),
            "lacks `factor`",
        ),
        ("llama3", "config.json", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("llama3", "config.json", json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        ("llama3", "config.json", json!({"num_attention_heads": 0}), "`num_attention_heads`: 0"),
        (
            "llama3",
            "config.json",
            json!({"num_attention_heads": "four"}),
            "`num_attention_heads` in config.json",
        ),
        ("llama3", "config.json", json!({"num_hidden_layers": 3}), "no weight `model.layers.2."),
        (
            "llama3",
            "config.json",
            json!({"tie_word_embeddings": false}),
            "no weight `lm_head.weight`",
        ),
        ("llama3", "config.json", json!({"num_key_value_heads": 4}), "does not divide into"),
        ("bert", "config.json", json!({"position_embedding_type": "relative_key"}), "relative_key"),
        ("bert", "config.json", json!({"is_decoder": true}), "`is_decoder`"),
        ("bert", "pool/config.json", json!({"pooling_mode": "median"}), "median"),
        ("resnet_basic", "config.json", json!({"hidden_act": "silu"}), "`hidden_act`"),
    ];
    for (model, file, changes, cause) in cases {
        let sandbox = with_model(model);
        edit(&sandbox, file, changes);
        assert_error(load(&sandbox, ModelOptions::default()), cause);
    }
    let bert = with_model("bert");
    bert.write(
        "model/modules.json",
        r#"[{"type": "sentence_transformers.models.LSTM", "path": "2_LSTM"}]"#,
    );
    assert_error(load(&bert, ModelOptions::default()), "models.LSTM");

    let llama = with_model("llama3");
    assert_error(load(&llama, ModelOptions::default().context(97)), "from 2 to 96 tokens");
    assert_error(load(&llama, ModelOptions::default().lengths([0])), "each must be from 1 to 96");
    assert_error(
        load(&llama, ModelOptions::default().batches([257])),
        "each must be from 1 to 256",
    );
    let options = ModelOptions::default().cache_dtype(DType::F16);
    assert_error(load(&with_model("bert"), options), "does not apply");
    std::fs::remove_file(llama.path("model/tokenizer.json")).unwrap();
    assert_error(load(&llama, ModelOptions::default()), "has no tokenizer.json");
}

/// A Llama or a Mixtral with random weights, wide enough for two devices to have whole blocks of every matrix.
pub fn wide(name: &str) -> Sandbox {
    let sandbox = with_model("llama3");
    let mut config = families::read_json(&sandbox.path("model/config.json"));
    let changes = serde_json::json!({
        "model_type": name, "architectures": null, "hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_hidden_layers": 2, "vocab_size": 320, "tie_word_embeddings": true, "num_local_experts": 3, "num_experts_per_tok": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    sandbox.write("model/config.json", config.to_string());
    let mut shapes = vec![("embed_tokens".to_owned(), vec![320, 128]), ("norm".into(), vec![128])];
    for layer in 0..2 {
        let mut add = |name: &str, sizes: &[usize]| {
            shapes.push((format!("layers.{layer}.{name}"), sizes.into()))
        };
        ["input_layernorm", "post_attention_layernorm"].iter().for_each(|it| add(it, &[128]));
        [("q", 128), ("k", 64), ("v", 64), ("o", 128)]
            .iter()
            .for_each(|(it, rows)| add(&format!("self_attn.{it}_proj"), &[*rows, 128]));
        let prefixes = if name == "llama" {
            vec!["mlp".into()]
        } else {
            (0..3).map(|it| format!("mlp.experts.{it}")).collect::<Vec<String>>()
        };
        for (prefix, (own, sizes)) in prefixes.iter().flat_map(|it| {
            [("gate", [192, 128]), ("up", [192, 128]), ("down", [128, 192])].map(|own| (it, own))
        }) {
            add(&format!("{prefix}.{own}_proj"), &sizes);
        }
        (name != "llama").then(|| add("mlp.gate", &[3, 128]));
    }
    let arrays = (0..).zip(shapes).map(|(seed, (name, sizes))| {
        let values = crate::kernels::noise(seed, Shape::new(DType::F32, sizes.clone()))
            .to_vec::<f32>()
            .unwrap();
        let scaled =
            values.into_iter().map(|it| if sizes.len() == 1 { 1.0 + it / 4.0 } else { it / 4.0 });
        (
            format!("model.{name}.weight"),
            Array::from_scalars(Shape::new(DType::F32, sizes.clone()), scaled).unwrap(),
        )
    });
    Weights::from_arrays(arrays).save(sandbox.path("model/model.safetensors")).unwrap();
    sandbox
}
