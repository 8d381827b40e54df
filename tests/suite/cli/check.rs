//! `zmlc check`.

use zmlc::{nn::Linear, prelude::*};

use super::sandbox;
use crate::support::*;

#[test]
fn results_are_held_to_the_expected_ones() {
    let sandbox = sandbox();
    sandbox.zmlc("compile double.mlir -o m.zmlc").succeeds();
    let check = |name: &str, values: &[f32], flags: &str| {
        Weights::from_arrays([(name, vector(values))]).save(sandbox.path("out")).unwrap();
        sandbox.zmlc(&format!("check m.zmlc --input in --expect out {flags}"))
    };
    let printed = check("result0", &[2.0, 5.0, -6.001], "").succeeds().out;
    assert!(printed.contains("result0: the largest difference is 1.00e-3, ok"), "{printed}");
    let printed = check("result0", &[2.0, 5.5, -6.0], "--json").fails(&["differs from out"]).json();
    assert_eq!(printed["outputs"][0]["largest_difference"], 0.5);
    check("arr_0", &[2.0, 5.5, -6.0], "--tolerance 0.1").succeeds();
    for wrong in [f32::NAN, f32::INFINITY] {
        check("result0", &[2.0, 5.0, wrong], "--tolerance 100").fails(&["in `result0`"]);
    }
    check("result0", &[2.0, 5.0], "").fails(&["it is f32[3], but should be f32[2]"]);
    check("other", &[2.0, 5.0, -6.0], "").fails(&["`other`, which is no output"]);
    sandbox.zmlc("check m.zmlc --expect out").fails(&["add --input"]);
}

#[test]
fn kernels_are_held_to_the_plain_form() {
    let sandbox = Sandbox::new();
    let values = (0..64 * 64).map(|at| f64::from(at).sin());
    let weight = Array::from_scalars(shape![64, 64; f32], values).unwrap();
    let weights = Weights::from_arrays([("weight", weight)]);
    let layer = Linear::from_weights(&weights).unwrap();
    let programs =
        [2, 8, 4].map(|rows| trace(&layer, Linear::forward, shape![rows, 64; f32]).unwrap());
    let mut builder = Artifact::builder();
    builder.buckets("f", &programs).weights(&weights).write(sandbox.path("m.zmlc")).unwrap();
    let printed = sandbox.zmlc("check m.zmlc").succeeds();
    let titles = Vec::from_iter(printed.out.lines().filter_map(|it| it.split_once(" in f32")));
    assert_eq!(Vec::from_iter(titles.iter().map(|it| it.0)), ["f(f32[2, 64])", "f(f32[8, 64])"]);
    assert_eq!(printed.err, "");
    // A kernel adds in another order than XLA.
    sandbox.zmlc("check m.zmlc --tolerance 0").fails(&["differs from its plain form"]);
}
