//! Each family against transformers, from the command line. `tests/transformers` has its side.

use std::path::{Path, PathBuf};

use serde_json::{Value as Json, json};

use crate::support::*;

pub fn fixture(name: &str) -> PathBuf {
    repository("tests/fixtures/families").join(name)
}

pub fn read_json(path: &Path) -> Json {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Compiles a fixture as `m.zmlc`. It is portable, so that only the buckets which a test uses are compiled.
pub fn compiled(name: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .zmlc(&format!("compile -o m.zmlc --target portable {flags}"))
        .arg(fixture(name))
        .succeeds();
    sandbox
}

/// `got` may have more keys. Gives the largest error of a number.
fn distance(got: &Json, expected: &Json, path: &str) -> f64 {
    match (got, expected) {
        (_, Json::Object(fields)) => fields
            .iter()
            .map(|(key, it)| distance(&got[key], it, &format!("{path}.{key}")))
            .fold(0.0, f64::max),
        (Json::Array(ours), Json::Array(theirs)) if ours.len() == theirs.len() => {
            let pairs = ours.iter().zip(theirs).enumerate();
            pairs.map(|(at, (a, b))| distance(a, b, &format!("{path}[{at}]"))).fold(0.0, f64::max)
        }
        (Json::Number(ours), Json::Number(theirs)) if theirs.is_f64() => {
            (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs()
        }
        _ => {
            assert_eq!(got, expected, "{path}");
            0.0
        }
    }
}

/// Compiles a case's source with `flags`, and runs its commands, in `folder`.
pub fn check(case: &Json, folder: &Path, flags: &str, tolerance: f64) {
    let (sandbox, text) = (Sandbox::new(), |json: &Json| json.as_str().unwrap().to_owned());
    let (source, artifact) = (text(&case["source"]), sandbox.path("m.zmlc"));
    sandbox
        .zmlc(&format!("compile {source} {} {flags} -o", text(&case["flags"])))
        .arg(&artifact)
        .current_dir(folder)
        .succeeds();
    for (index, run) in case["runs"].as_array().unwrap().iter().enumerate() {
        let mut command = sandbox.zmlc(&format!("{} --json", text(&run["command"])));
        command
            .arg(&artifact)
            .args(run["arguments"].as_array().unwrap().iter().map(text))
            .current_dir(folder);
        let name = format!("{source}, run {index}");
        let error = distance(&command.succeeds().json(), &run["expected"], &name);
        println!("{name}: {error:.1e}");
        assert!(error <= tolerance, "{name} is off by {error}");
    }
}

/// The fixtures whose names start with one of these.
fn family(starts: &[&str], count: usize, flags: &str) {
    cases(starts, count).iter().for_each(|it| {
        check(it, &fixture(""), &format!("--target portable {flags}"), 1e-4 + 8.0 * product_error())
    });
}

pub fn cases(starts: &[&str], count: usize) -> Vec<Json> {
    let all = read_json(&fixture("cases.json"));
    let is_wanted =
        |case: &&Json| starts.iter().any(|it| case["source"].as_str().unwrap().starts_with(it));
    let cases = Vec::from_iter(all.as_array().unwrap().iter().filter(is_wanted).cloned());
    assert_eq!(cases.len(), count);
    cases
}

const EXACT: &str = "--cache-dtype f32 --batches 1";

#[test]
fn gpt2_gemma_phi3_and_yarn_match_transformers_from_folders_and_gguf() {
    family(&["gpt2", "gemma2", "gemma3", "phi3", "yarn", "older_llama"], 12, EXACT);
}

#[test]
fn mixtures_of_experts_match_transformers_from_folders_and_gguf() {
    family(&["mixtral", "qwen3_moe"], 4, EXACT);
}

#[test]
fn hybrid_and_latent_decoders_match_transformers_from_folders_and_gguf() {
    family(&["qwen3_5", "lfm2", "deepseek"], 11, EXACT);
}

#[test]
fn gpt_oss_gemma_4_glm_and_smollm3_match_transformers_from_folders_and_gguf() {
    family(&["gpt_oss", "gemma4", "glm4", "smollm3"], 13, EXACT);
}

#[test]
fn the_portable_forms_of_states_sinks_and_shared_caches_match_too() {
    family(
        &["qwen3_5.gguf", "deepseek_v3.gguf", "gpt_oss.gguf", "gemma4.gguf", "sees_gemma3"],
        5,
        &format!("{EXACT} --no-kernels"),
    );
}

#[test]
fn models_that_see_match_transformers_from_the_image_files_on() {
    family(&["sees_"], 10, EXACT);
}

#[test]
fn adapters_match_peft() {
    family(&["lora"], 5, "--batches 1");
}

/// The kernels round their inputs, so `blocks` checks those.
#[test]
fn quantized_checkpoints_give_the_results_of_their_dequantized_weights() {
    family(&["quantized_"], 9, &format!("{EXACT} --no-kernels"));
}

#[test]
fn bart_searches_beams_and_classifies_as_transformers_does() {
    family(&["bart_entailment"], 1, "");
    cases(&["bart"], 5)[..4].iter().for_each(|it| {
        check(it, &fixture(""), &format!("--target portable {EXACT}"), 1e-4 + 8.0 * product_error())
    });
}

#[test]
fn modernbert_and_qwen3s_encoders_match_transformers() {
    family(&["modernbert", "qwen3_embedding", "qwen3_reranker", "qwen3_text"], 6, "");
}

#[test]
fn clip_siglip_detr_wav2vec2_and_timms_models_match_their_sources() {
    family(&["clip", "siglip", "detr", "wav2vec2", "timm_"], 10, "");
}

#[test]
fn the_portable_forms_of_soft_caps_and_experts_match_too() {
    family(&["gemma2.gguf", "mixtral.gguf"], 2, &format!("{EXACT} --no-kernels"));
}

#[test]
fn encoders_and_their_heads_match_transformers() {
    family(&["bert", "roberta", "xlm", "distilbert", "mpnet", "reranker", "sentences"], 13, "");
}

#[test]
fn encoder_decoders_match_transformers() {
    family(&["t5", "flan_t5", "whisper"], 3, EXACT);
}

#[test]
fn image_models_match_transformers() {
    family(&["vit", "dinov2", "resnet"], 7, "");
}

#[test]
fn a_rearranged_model_is_compiled_again_as_its_source_would_be() {
    for (name, flags) in [
        ("gpt2", EXACT),
        ("mixtral", EXACT),
        ("phi3.gguf", EXACT),
        ("t5", "--lengths 8"),
        ("whisper", ""),
        ("wav2vec2", ""),
        ("sentences", "--batches 1"),
        ("dinov2_base", ""),
        ("gpt_oss", EXACT),
        ("deepseek_v3", EXACT),
        ("lfm2", EXACT),
        ("qwen3_5_moe.gguf", EXACT),
        ("sees_qwen2_5_vl", EXACT),
        ("sees_gemma3", EXACT),
        ("bart_beams", "--lengths 8 --batches 1"),
        ("siglip", "--batches 1"),
        ("qwen3_reranker", "--lengths 8 --batches 1"),
        ("timm_resnet18", ""),
        ("timm_vit_tiny_patch16_224", ""),
        ("detr", ""),
    ] {
        let (direct, first) =
            (compiled(name, &format!("{flags} --dtype f32")), compiled(name, flags));
        first.zmlc("compile m.zmlc -o again.zmlc --dtype f32").succeeds();
        assert!(first.read("again.zmlc") == direct.read("m.zmlc"), "{name}");
    }
}

#[test]
fn entities_and_rankings_are_printed_as_lines() {
    let tokens = compiled("bert_tokens", "--batches 1");
    let printed = tokens
        .zmlc("classify m.zmlc -")
        .stdin(tokens.input("\u{feff}the cat\r\n\r\n"))
        .succeeds()
        .out;
    let words = Vec::from_iter(printed.lines().map(|line| line.rsplit("  ").next().unwrap()));
    assert_eq!(words, ["the cat", "the", "cat", ""]);
    assert!(
        tokens
            .zmlc("classify m.zmlc")
            .arg("cat ".repeat(50))
            .succeeds()
            .err
            .contains("only the first 40 tokens")
    );
    tokens.zmlc("rerank m.zmlc --query a b").fails(&["not a reranker", "4 classes for each token"]);
    tokens.zmlc("embed m.zmlc a").fails(&["--embed"]);

    let reranker = compiled("reranker", "--batches 1");
    let ranked = reranker.zmlc("rerank m.zmlc --json --query cat the mat dog").succeeds().json();
    let best = reranker
        .zmlc("rerank m.zmlc --top-k 1 --query cat -")
        .stdin(reranker.input("the\nmat\ndog"))
        .succeeds()
        .out;
    assert_eq!(
        json!(best),
        format!(
            "{:.4}  {}\n",
            ranked[0]["score"].as_f64().unwrap(),
            ranked[0]["text"].as_str().unwrap()
        )
    );
}

#[test]
#[ignore = "needs the hub, espeak-ng, and ZMLC_TEST_TORCH_PYTHON with transformers"]
fn much_used_models_match_transformers() {
    let python = std::env::var_os("ZMLC_TEST_TORCH_PYTHON")
        .expect("`make test-models` sets ZMLC_TEST_TORCH_PYTHON");
    let (sandbox, only) = (Sandbox::new(), std::env::var("ZMLC_TEST_MODEL").unwrap_or_default());
    sandbox.command(python, "").arg(repository("tests/transformers/hub.py")).arg(only).succeeds();
    let cases = read_json(&sandbox.path("cases.json"));
    assert!(cases[0].is_object());
    cases.as_array().unwrap().iter().for_each(|case| check(case, &sandbox.path(""), "", 1e-3));
}

/// On noise, with every integer 1.
#[test]
#[ignore = "needs minutes"]
fn thoroughly_every_familys_forms_for_gpus_agree_with_its_portable_one() {
    use crate::gpu::{assert_near, cuda::trusted};
    use zmlc::{prelude::*, runtime::internal::only_portable};

    let cases = read_json(&fixture("cases.json"));
    let sources = std::collections::BTreeSet::from_iter(
        cases.as_array().unwrap().iter().map(|it| it["source"].as_str().unwrap()),
    );
    for source in sources.into_iter().filter(|it| !it.starts_with("lora")) {
        // For this model's token 1, rounding to bf16 moves transformers' own logits by over 3%.
        let token = if source == "sees_gemma3" { 5 } else { 1 };
        let sandbox = compiled(source, "");
        let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
        let models = [
            artifact.load_with(cpu(), only_portable(Default::default())),
            trusted(&artifact),
            as_on_a_gpu(&artifact, cpu()),
        ];
        let buckets = artifact.entries().filter_map(|entry| {
            Some((
                entry.name(),
                entry
                    .buckets()
                    .filter(|it| it.meant_for() != zmlc::runtime::MeantFor::CpuKernels)
                    .last()?,
            ))
        });
        for (name, bucket) in buckets.filter(|it| {
            !["generate_batch", "generate_image", "see", "detect", "spell"].contains(&it.0)
                && it.1.lowered_stablehlo(zmlc::PlatformKind::Cuda).unwrap().is_some()
        }) {
            let inputs =
                Vec::from_iter((0..).zip(bucket.signature().inputs()).map(|(seed, it)| {
                    match it.shape.dtype().is_float() {
                        true => (&it.name, crate::kernels::noise(seed, it.shape.clone())),
                        false => (
                            &it.name,
                            Array::from_scalars(
                                it.shape.clone(),
                                vec![
                                    if it.name == "ids" {
                                        token
                                    } else {
                                        i32::from(it.shape.rank() > 0)
                                    };
                                    it.shape.len()
                                ],
                            )
                            .unwrap(),
                        ),
                    }
                }));
            let [expected, kernels, plain] = models.each_ref().map(|model| {
                let results =
                    model.bucket(bucket).unwrap().call(zmlc::Arg::named(inputs.clone())).unwrap();
                results.leaves()[0]
                    .1
                    .to_array()
                    .unwrap()
                    .convert(DType::F32)
                    .unwrap()
                    .to_vec::<f32>()
                    .unwrap()
            });
            [kernels, plain]
                .iter()
                .for_each(|got| assert_near(got, &expected, 0.03, (source, name)));
        }
    }
}
