//! Real exports, from the command line.

use std::collections::BTreeMap;

use serde::Deserialize;
use zmlc::prelude::*;

use super::data;
use crate::support::{Expect, Sandbox, as_on_a_gpu, cpu, product_error};

#[derive(Deserialize)]
struct Case {
    dims: BTreeMap<String, Vec<usize>>,
    /// As a share of the largest expected value.
    tolerance: f64,
}

/// The exports have inputs for two sizes, and the other models for one.
fn check(folder: &str, flags: &str) {
    check_with(folder, flags, listed, NATIVE);
}

fn listed(sizes: &[usize]) -> String {
    format!("{},{}", sizes[0], sizes[1])
}

fn ranged(sizes: &[usize]) -> String {
    format!("{}..{}", sizes[0].min(sizes[1]), sizes[0].max(sizes[1]) + 3)
}

/// How to load an artifact, and by what share its products may round.
type Loader = (fn(&Artifact) -> zmlc::LoadedArtifact, fn() -> f64);

const NATIVE: Loader = (|it| it.load(cpu()), product_error);

/// `dim` gives what `--dim` gets for a dimension that has these sizes.
fn check_with(folder: &str, flags: &str, dim: fn(&[usize]) -> String, (load, rounding): Loader) {
    let (sandbox, file) = (Sandbox::new(), |file: &str| data(&format!("{folder}/{file}")));
    let case: Case = serde_json::from_slice(&std::fs::read(file("case.json")).unwrap()).unwrap();
    let mut compile = sandbox.zmlc(&format!("compile -o model.zmlc {flags}"));
    for (name, sizes) in &case.dims {
        compile.arg(format!("--dim={name}={}", dim(sizes)));
    }
    compile.arg(file("model.onnx")).succeeds();

    let entry =
        load(&Artifact::open(sandbox.path("model.zmlc")).unwrap()).entry_point("main").unwrap();
    for size in 0..if folder.starts_with("onnx/") { 2 } else { 1 } {
        let [inputs, expected] = ["input", "expected"]
            .map(|kind| Weights::open(file(&format!("{kind}{size}.safetensors"))).unwrap());
        let arrays = inputs.iter().map(|(name, _)| (name, inputs.read(name).unwrap()));
        let results = entry.call(zmlc::Arg::named(arrays)).unwrap();
        for (name, _) in expected.iter() {
            let (got, expected) =
                (results.get(name).unwrap().to_array().unwrap(), expected.read(name).unwrap());
            assert_eq!(got.shape(), expected.shape());
            let largest = expected.scalars().map(|value| value.to_f64().abs()).fold(0.0, f64::max);
            for (at, (a, b)) in got.scalars().zip(expected.scalars()).enumerate() {
                assert!(
                    (a.to_f64() - b.to_f64()).abs()
                        <= (case.tolerance + 4.0 * rounding()) * largest,
                    "{folder}: value {at} of `{name}` at size {size} is {a}, not {b}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn models_that_are_easily_got_wrong_are_right() {
    let names =
        "div_by_constant f16_gemm_alpha f16_spelled_norm merged_constants resize_align_corners";
    for name in names.split(' ') {
        check(&format!("reports/wrong/{name}"), "");
        check(&format!("reports/wrong/{name}"), "--no-kernels");
    }
}

#[test]
#[ignore = "needs the onnxruntime package"]
fn a_few_random_graphs_agree_with_onnx_runtime() {
    crate::onnx::cases::check_random_graphs("ZMLC_TEST_PYTHON", 0..32);
}

#[test]
#[ignore = "needs the onnxruntime package"]
fn a_few_random_graphs_agree_within_ranges() {
    crate::onnx::cases::check_ranged("ZMLC_TEST_PYTHON", &["random", "0", "32"]);
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn models_whose_sizes_follow_the_data_and_classical_ones_are_right() {
    for name in
        "boolean_mask ml_linear ml_trees moving_window noise padded_nms unfit_branch".split(' ')
    {
        check(&format!("reports/refused/{name}"), "");
        check(&format!("reports/refused/{name}"), "--no-kernels");
    }
}

macro_rules! models {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs ZMLC_TEST_DATA"]
        fn $name() {
            check(concat!("onnx/", stringify!($name)), "");
            check_with(concat!("onnx/", stringify!($name)), "", ranged, NATIVE);
        }
    )*

    #[test]
    #[ignore = "needs ZMLC_TEST_DATA, and minutes"]
    fn thoroughly_their_forms_for_gpus_are_right_too() {
        let loaders: [Loader; 2] = [(crate::gpu::cuda::trusted, || 2e-3), (|it| as_on_a_gpu(it, cpu()), product_error)];
        for folder in [$(concat!("onnx/", stringify!($name))),*] {
            for (loader, dim) in loaders.into_iter().flat_map(|it| [(it, listed as fn(&[usize]) -> String), (it, ranged)]) {
                check_with(folder, "--target portable", dim, loader);
            }
        }
    }};
}

models!(bert_fused bert_int8 bert_opset14 convnext distilbert gpt2 llama lstm resnet_opset11 resnet_qdq t5_encoder unet vit_f16 vit_opset23 wav2vec2);
