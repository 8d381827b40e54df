//! Real exports, from the command line.

use std::collections::BTreeMap;

use serde::Deserialize;
use zmlc::prelude::*;

use super::data;
use crate::support::{Expect, Sandbox, cpu};

#[derive(Deserialize)]
struct Case {
    dims: BTreeMap<String, Vec<usize>>,
    /// As a share of the largest expected value.
    tolerance: f64,
}

fn check(name: &str) {
    let (sandbox, file) = (Sandbox::new(), |file: &str| data(&format!("onnx/{name}/{file}")));
    let case: Case = serde_json::from_slice(&std::fs::read(file("case.json")).unwrap()).unwrap();
    let mut compile = sandbox.zmlc("compile -o model.zmlc");
    for (name, sizes) in &case.dims {
        compile.arg(format!("--dim={name}={},{}", sizes[0], sizes[1]));
    }
    compile.arg(file("model.onnx")).succeeds();

    let entry = Artifact::open(sandbox.path("model.zmlc"))
        .unwrap()
        .load(cpu())
        .entry_point("main")
        .unwrap();
    for size in 0..2 {
        let [inputs, expected] = ["input", "expected"]
            .map(|kind| Weights::open(file(&format!("{kind}{size}.safetensors"))).unwrap());
        let arrays = inputs.iter().map(|(name, _)| (name, inputs.read(name).unwrap()));
        let got = entry
            .call(zmlc::Arg::named(arrays))
            .unwrap()
            .get("output")
            .unwrap()
            .to_array()
            .unwrap();
        let expected = expected.read("output").unwrap();
        assert_eq!(got.shape(), expected.shape());
        let largest = expected.scalars().map(|value| value.to_f64().abs()).fold(0.0, f64::max);
        for (at, (a, b)) in got.scalars().zip(expected.scalars()).enumerate() {
            assert!(
                (a.to_f64() - b.to_f64()).abs() <= case.tolerance * largest,
                "value {at} of size {size} is {a}, not {b}"
            );
        }
    }
}

macro_rules! models {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs ZMLC_TEST_DATA"]
        fn $name() {
            check(stringify!($name));
        }
    )*};
}

models!(bert_fused bert_int8 bert_opset14 convnext distilbert gpt2 llama lstm resnet_opset11 resnet_qdq t5_encoder unet vit_f16 vit_opset23 wav2vec2);
