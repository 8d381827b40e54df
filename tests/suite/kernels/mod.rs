//! Programs with the CPU kernels, against the same programs as XLA alone compiles them.

mod attention;
mod deployed;
mod products;
mod rewriting;

use fastrand::Rng;
use zmlc::{CompileOptions, prelude::*, runtime::Arg};

use crate::support::*;

/// Values from -1 to 1, which differ with `seed`.
fn noise(seed: u64, shape: Shape) -> Array {
    let mut rng = Rng::with_seed(seed);
    let values = (0..shape.len()).map(|_| f64::from(rng.f32() * 2.0 - 1.0));
    Array::from_scalars(shape, values).unwrap()
}

/// Runs `function` both ways, holds the results together, and gives each kind of kernel call with its count.
#[track_caller]
fn calls_of(
    weights: &Weights,
    inputs: &[Array],
    tolerance: f32,
    function: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
) -> Vec<String> {
    let shapes: Vec<Shape> = inputs.iter().map(|input| input.shape().clone()).collect();
    let (program, params) = (trace_fn(function, shapes).unwrap(), cpu().upload(weights).unwrap());
    let run = |kernels| {
        let program = program.clone().with_options(CompileOptions::default().kernels(kernels));
        let mut profiler =
            program.compile(cpu()).unwrap().bind(&params).unwrap().profiler().unwrap();
        let named = program.signature().inputs().map(|input| &input.name).zip(inputs);
        let mut results = profiler.call(Arg::named(named)).unwrap();
        let mut values = Vec::new();
        for output in program.signature().outputs() {
            let array = results.take(&output.name).unwrap().to_array().unwrap();
            values.extend(array.scalars().map(|value| value.to_f64() as f32));
        }
        let mut calls: Vec<String> =
            profiler.ops().iter().map(|op| format!("{} x {}", op.calls, op.name)).collect();
        calls.sort();
        (values, calls)
    };
    let ((got, calls), (expected, none)) = (run(true), run(false));
    assert_eq!(none, [""; 0]);
    assert_close(&got, &expected, tolerance);
    calls
}

fn no_weights() -> Weights {
    Weights::from_arrays([("unused", Array::scalar(0f32))])
}
