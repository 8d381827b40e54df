//! Importing ONNX.

pub mod cases;
mod files;
mod importing;
mod kernels;
mod numbers;
mod random;
mod refusals;
mod writer;

use zmlc::{
    Dims,
    onnx::{ImportOptions, Imported, Model},
    prelude::*,
};

use self::writer::*;
use crate::support::{Expect, Sandbox, ramp};

fn import(model: &Message, dims: &[&str]) -> zmlc::Result<Imported> {
    Model::from_bytes(model.0.clone())?.import(&ImportOptions::default().dims(Dims::parse(dims)?))
}

/// `relu(x w)`, for `x` of `[batch, length, 4]` and a `w` that counts from 0 in `[4, 3]`.
fn layer(weight: Message) -> Message {
    let nodes = ["/fc/MatMul_output_0 = MatMul input.1 onnx::w", "out = Relu /fc/MatMul_output_0"];
    model(&[value("input.1", FLOAT, "batch length 4")], &[weight], &nodes, "out")
}

fn stored_layer() -> Message {
    layer(tensor("onnx::w", &ramp(shape![4, 3; f32])))
}

/// What [`layer`] gives for an input that counts from 0.
fn layer_results(rows: usize) -> Vec<f32> {
    let result = |at: usize| (0..4).map(|k| (at / 3 * 4 + k) * (k * 3 + at % 3)).sum::<usize>();
    (0..rows * 3).map(|at| result(at) as f32).collect()
}

/// It is among the device checks.
#[test]
fn a_file_goes_through_the_command_to_a_result() {
    let sandbox = Sandbox::new();
    sandbox.write("m.onnx", stored_layer().0);
    sandbox
        .zmlc("compile m.onnx -o m.zmlc --target portable --dim batch=2 --dim length=5")
        .succeeds();
    Weights::from_arrays([("input.1", ramp(shape![2, 5, 4; f32]))])
        .save(sandbox.path("in"))
        .unwrap();
    sandbox.zmlc("run m.zmlc --input in --output out").succeeds();
    let results = Weights::open(sandbox.path("out")).unwrap().read("out").unwrap();
    assert_eq!(results.to_vec::<f32>().unwrap(), layer_results(10));
}
