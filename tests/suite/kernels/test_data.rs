//! The kernels that the ONNX exports in `ZMLC_TEST_DATA` get. Their results are checked in `data::onnx`.

use std::{collections::BTreeMap, path::Path};

use zmlc::{
    CompileOptions, Dims,
    onnx::{ImportOptions, Model},
    prelude::*,
};

use super::profiled;
use crate::support::*;

/// Each kind of kernel call with its count, without sizes.
fn kernels(name: &str) -> String {
    let root = std::env::var_os("ZMLC_TEST_DATA")
        .expect("ZMLC_TEST_DATA must name the test data's folder");
    let folder = repository("").join(root).join(Path::new("onnx").join(name));
    let case: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("case.json")).unwrap()).unwrap();
    let dims = case["dims"].as_object().unwrap().iter();
    let dims = Dims::parse(dims.map(|(name, sizes)| format!("{name}={}", sizes[0]))).unwrap();
    let model = Model::open(folder.join("model.onnx")).unwrap();
    let imported = model.import(&ImportOptions::default().dims(dims)).unwrap();
    let quick = CompileOptions::default()
        .xla_flag("xla_backend_optimization_level", 0)
        .xla_flag("xla_cpu_use_fusion_emitters", false);
    let program = imported.programs()[0].clone().with_options(quick);
    let given = Weights::open(folder.join("input0.safetensors")).unwrap();
    let inputs: Vec<Array> =
        program.signature().inputs().map(|it| given.read(&it.name).unwrap()).collect();
    let bound = program.compile(cpu()).unwrap().bind(&cpu().upload(imported.weights()).unwrap());

    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for call in profiled(&bound.unwrap(), &inputs).1 {
        let (count, call) = call.split_once(" x ").unwrap();
        let bare: String = call.split(['[', ']']).step_by(2).collect();
        let is_size = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_digit())
                || ["to", "by", "heads,", "channels,", ","].contains(&word)
        };
        let words: Vec<&str> = bare.split_whitespace().filter(|word| !is_size(word)).collect();
        let kind = words.join(" ").trim_end_matches(',').to_owned();
        *counts.entry(kind).or_default() += count.parse::<usize>().unwrap();
    }
    counts.iter().map(|(kind, count)| format!("  {count} x {kind}\n")).collect()
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn onnx_exports_get_the_kernels_of_written_models() {
    let names = "bert_fused bert_int8 bert_opset14 convnext distilbert gpt2 llama lstm resnet_opset11 \
                 resnet_qdq t5_encoder unet vit_f16 vit_opset23 wav2vec2";
    let listing: String =
        names.split(' ').map(|name| format!("{name}\n{}", kernels(name))).collect();
    insta::assert_snapshot!(listing);
}
