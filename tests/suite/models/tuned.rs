//! Adapters and quantized checkpoints, beside what `families` compares with transformers.

use serde_json::json;
use zmlc::{models::ModelOptions, text::Generator};

use super::{
    engine::prompt,
    families::{cases, check, fixture},
    hybrids::{changed, loaded},
};
use crate::support::*;

#[test]
fn a_quantized_checkpoint_stays_packed_and_runs_on_the_kernels() {
    for (name, format) in [
        ("quantized_awq", "int4_g128"),
        ("quantized_gptq_experts", "int4_g32"),
        ("quantized_int8", "int8_g128"),
        ("quantized_fp8", "fp8_g32"),
        ("quantized_mxfp4", "mxfp4"),
    ] {
        let model = loaded(name, ModelOptions::default().lengths([24]).batches([1]).context(96));
        let artifact = model.artifact();
        let down = artifact
            .weights()
            .map(|it| it.0)
            .find(|it| it.trim_end_matches(".weight").ends_with("down_proj"))
            .unwrap();
        assert_eq!(artifact.quantization(down).map(|it| it.name()), Some(format));
        let stored: usize =
            artifact.weights().map(|it| artifact.weight(it.0).unwrap().bytes().len()).sum();
        assert!(
            stored as f64
                <= 1.15 * fixture(name).join("model.safetensors").metadata().unwrap().len() as f64,
            "{name}"
        );

        let plain =
            artifact.load_with(cpu(), zmlc::runtime::internal::only_portable(Default::default()));
        let [got, expected] =
            [&model, &plain].map(|it| Generator::new(it).unwrap().logits(&prompt(1, 25)).unwrap());
        crate::gpu::assert_near(&got, &expected, 0.05, name);
    }
}

#[test]
fn an_adapter_may_lie_beside_its_base_and_needs_one_that_fits() {
    let sandbox = changed(
        "lora",
        "adapter_config.json",
        json!({ "base_model_name_or_path": fixture("smollm3_windows").join("none") }),
    );
    sandbox
        .zmlc("compile model -o m.zmlc")
        .env("HF_HUB_OFFLINE", "1")
        .fails(&["the base of the adapter", "none"]);
    sandbox.command("cp", "-rT").arg(fixture("yarn")).arg("model").succeeds();
    let mut case = cases(&["lora"], 5).remove(0);
    case["source"] = "model".into();
    check(&case, &sandbox.path(""), "--target portable --batches 1", 1e-4 + 8.0 * product_error());

    for (base, cause) in [("gpt2", "does not have"), ("quantized_gptq_8", "trained on this base")] {
        changed("lora", "adapter_config.json", json!({ "base_model_name_or_path": fixture(base) }))
            .zmlc("compile model -o m.zmlc")
            .fails(&[cause]);
    }
}

#[test]
fn other_kinds_of_each_are_refused_by_name() {
    for keys in [
        json!({ "peft_type": "IA3" }),
        json!({ "init_lora_weights": "pissa" }),
        json!({ "layer_replication": [[0, 1]] }),
    ] {
        let key = keys.as_object().unwrap().keys().next().unwrap().clone();
        changed("lora", "adapter_config.json", keys).zmlc("compile model -o m.zmlc").fails(&[&key]);
    }
    for (name, config, cause) in [
        ("quantized_awq", json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        ("quantized_awq", json!({ "quant_method": "awq", "version": "gemv" }), "gemv"),
        ("quantized_gptq", json!({ "quant_method": "gptq", "bits": 3 }), "bits"),
        (
            "quantized_gptq",
            json!({ "quant_method": "gptq", "group_size": 32, "desc_act": false }),
            "desc_act",
        ),
        (
            "quantized_packed",
            json!({ "quant_method": "compressed-tensors", "transform_config": { "config_groups": 1 } }),
            "transform_config",
        ),
    ] {
        changed(name, "config.json", json!({ "quantization_config": config }))
            .zmlc("compile model -o m.zmlc --target portable --batches 1")
            .fails(&[cause]);
    }
}
