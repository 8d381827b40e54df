//! Programs with the CPU kernels, against the same programs as XLA alone compiles them.

mod attention;
pub mod blocks;
mod bytes;
mod convolutions;
mod deployed;
mod differential;
mod dots;
mod experts;
mod imported;
mod lowering;
mod maps;
mod precision;
mod products;
mod rewriting;
mod spelled;
mod test_data;

use fastrand::Rng;
use zmlc::{CompileOptions, prelude::*, runtime::Arg};

use crate::support::*;

/// Values from -1 to 1, which differ with `seed`.
pub fn noise(seed: u64, shape: Shape) -> Array {
    let mut rng = Rng::with_seed(seed);
    let values = (0..shape.len()).map(|_| f64::from(rng.f32() * 2.0 - 1.0));
    Array::from_scalars(shape, values).unwrap()
}

type Function = fn(Tensor) -> Tensor;

/// Those that kernels fuse, with their names in a profile.
pub const ACTIVATIONS: [(&str, Function); 8] = [
    ("relu", Tensor::relu),
    ("clamp", Tensor::relu6),
    ("leaky_relu", |x| x.leaky_relu(0.1)),
    ("hard_swish", Tensor::hard_swish),
    ("hard_sigmoid", Tensor::hard_sigmoid),
    ("sigmoid", Tensor::sigmoid),
    ("silu", Tensor::silu),
    ("gelu", Tensor::gelu),
];

/// Calls it once. Gives the values of each result, and each kind of kernel call with its count.
fn profiled(executable: &Executable, inputs: &[Array]) -> (Vec<Vec<f32>>, Vec<String>) {
    let (mut profiler, signature) = (executable.profiler().unwrap(), executable.signature());
    let named = signature.inputs().map(|input| &input.name).zip(inputs);
    let mut results = profiler.call(Arg::named(named)).unwrap();
    let values = signature.outputs().iter().map(|output| {
        let array = results.take(&output.name).unwrap().to_array().unwrap();
        array.scalars().map(|value| value.to_f64() as f32).collect()
    });
    let mut calls: Vec<String> =
        profiler.ops().iter().map(|op| format!("{} x {}", op.calls, op.name)).collect();
    calls.sort();
    (values.collect(), calls)
}

fn traced(inputs: &[Array], function: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>) -> Program {
    let shapes: Vec<Shape> = inputs.iter().map(|input| input.shape().clone()).collect();
    trace_fn(function, shapes).unwrap()
}

/// All values of the results with kernels and without, and the kernel calls.
pub fn both_ways(
    program: &Program,
    weights: &Weights,
    inputs: &[Array],
) -> ([Vec<f32>; 2], Vec<String>) {
    let params = cpu().upload(weights).unwrap();
    let [(got, calls), (expected, none)] = [true, false].map(|kernels| {
        let program = program.clone().with_options(CompileOptions::default().kernels(kernels));
        profiled(&program.compile(cpu()).unwrap().bind(&params).unwrap(), inputs)
    });
    assert_eq!(none, [""; 0]);
    ([got.concat(), expected.concat()], calls)
}

/// Runs `function` both ways, holds the results together, and gives each kind of kernel call with its count.
#[track_caller]
fn calls_of(
    weights: &Weights,
    inputs: &[Array],
    tolerance: f32,
    function: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
) -> Vec<String> {
    let ([got, expected], calls) = both_ways(&traced(inputs, function), weights, inputs);
    assert_close(&got, &expected, tolerance);
    calls
}

/// Whether a call with its count is one of the map kernel.
fn is_map(call: &str) -> bool {
    ["copy", "map", "sum", "max", "min"].iter().any(|kind| call.contains(&format!(" x {kind} [")))
}

fn no_weights() -> Weights {
    Weights::from_arrays([("unused", Array::scalar(0f32))])
}
