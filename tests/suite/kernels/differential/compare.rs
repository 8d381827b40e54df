//! Running one graph both ways, and holding its results together.

use zmlc::{CompileOptions, LoadOptions, ProductType, prelude::*, runtime::Form};

use super::{super::profiled, draw::Graph};
use crate::support::*;

/// What one layer may add to the error, as a share of the largest value: sums in another order, and
/// another approximation of an activation.
const PER_LAYER: f32 = 8.0 * f32::EPSILON;

/// Winograd's transforms scale values by up to 100 before they cancel.
const PER_WINOGRAD: f32 = 100.0 * f32::EPSILON;

/// A quarter of the seeds go through a file with native code, and a quarter through one without.
fn with_kernels(platform: &Platform, graph: &Graph, seed: u64) -> Executable {
    let program =
        &graph.program.clone().with_options(CompileOptions::default().precision(ProductType::F32));
    let (target, form) = match seed % 4 {
        0 => ("cpu", Form::Native),
        1 => ("portable", Form::Lowered),
        _ => return bound(platform, program, &graph.weights),
    };
    let (sandbox, mut builder) = (Sandbox::new(), Artifact::builder());
    builder.entry("f", program).weights(&graph.weights).platform(platform);
    builder.target(target).unwrap().write(sandbox.path("f.zmlc")).unwrap();
    let artifact = Artifact::open(sandbox.path("f.zmlc")).unwrap();
    let options = LoadOptions::default().strict(form == Form::Native);
    artifact.load_with(platform, options).entry("f").unwrap()
}

fn bound(platform: &Platform, program: &Program, weights: &Weights) -> Executable {
    program.compile(platform).unwrap().bind(&platform.upload(weights).unwrap()).unwrap()
}

/// The flags make XLA compile five times as fast.
fn without_kernels() -> CompileOptions {
    CompileOptions::default()
        .kernels(false)
        .xla_flag("xla_backend_optimization_level", 0)
        .xla_flag("xla_cpu_use_fusion_emitters", false)
}

/// Gives the names of the kernel calls.
pub fn both_ways(platform: &Platform, graph: &Graph, seed: u64) -> Vec<String> {
    let plain = graph.program.clone().with_options(without_kernels());
    let (expected, none) = profiled(&bound(platform, &plain, &graph.weights), &graph.inputs);
    assert_eq!(none, [""; 0]);
    let executable = with_kernels(platform, graph, seed);
    let (got, calls) = profiled(&executable, &graph.inputs);

    let winograd = calls.iter().filter(|name| name.contains("winograd")).count();
    let share = PER_LAYER * graph.layers as f32 + PER_WINOGRAD * winograd as f32;
    for ((got, expected), name) in got.iter().zip(&expected).zip(&graph.results) {
        assert_eq!(got.len(), expected.len());
        // Inputs and weights are scaled so that sums are near 1, even where a result is smaller.
        let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
        let tolerance = share * largest;
        assert!(tolerance.is_finite(), "{name} is infinite without kernels");
        let agrees = |&at: &usize| (got[at] - expected[at]).abs() <= tolerance;
        let wrong: Vec<usize> = (0..got.len()).filter(|at| !agrees(at)).collect();
        if let Some(&at) = wrong.first() {
            panic!(
                "{} of the {} values of {name} are off by over {tolerance:e}: value {at} is {} instead of {}\n{calls:#?}",
                wrong.len(),
                got.len(),
                got[at],
                expected[at]
            );
        }
    }
    assert!(profiled(&executable, &graph.inputs).0 == got, "a second call gives other results");
    calls
}
