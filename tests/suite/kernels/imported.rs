//! Modules that JAX exported, lifted and as they came.

use zmlc::{
    LoadOptions,
    prelude::*,
    runtime::{Form, Role},
};

use super::{both_ways, noise, profiled};
use crate::support::*;

fn fixture(name: &str) -> Program {
    let path = repository(&format!("tests/fixtures/lifted/{name}.mlir"));
    Program::from_stablehlo(std::fs::read(path).unwrap(), cpu()).unwrap()
}

/// The program with the arguments at these positions as weights, those weights, and its inputs.
fn with_weights(program: &Program, positions: &[usize]) -> (Program, Weights, Vec<Array>) {
    let (mut weights, mut inputs) = (vec![("unused".to_owned(), Array::scalar(0f32))], Vec::new());
    for (at, parameter) in program.signature().parameters().iter().enumerate() {
        let array = noise(at as u64, parameter.shape.clone());
        match positions.contains(&at) {
            true => weights.push((parameter.name.clone(), array)),
            false => inputs.push(array),
        }
    }
    let names = weights[1..].iter().map(|(name, _)| (name, name));
    (program.clone().with_weights(names).unwrap(), Weights::from_arrays(weights), inputs)
}

/// Holds the results with kernels to those without, and gives the kernel calls.
#[track_caller]
fn calls_with_weights(program: &Program, positions: &[usize]) -> Vec<String> {
    let (program, weights, inputs) = with_weights(program, positions);
    let ([got, expected], calls) = both_ways(&program, &weights, &inputs);
    let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
    assert_close(&got, &expected, 1e-5 * largest);
    calls
}

#[test]
fn a_depthwise_net_gets_kernels() {
    assert_eq!(
        calls_with_weights(&fixture("depthwise"), &[0, 1, 2, 3, 4, 5]),
        [
            "1 x conv [16, 16, 1, 1], 8x8 to 8x8 + residual",
            "1 x conv [16, 3, 3, 3], 16x16 to 8x8 + bias clamp",
            "1 x depthwise conv [16, 1, 3, 3], 8x8 to 8x8 hard_swish",
            "1 x matmul f32[10, 16]",
            "1 x max pool 2x2, 16 channels, 8x8 to 4x4"
        ]
    );
}

#[test]
fn a_filter_in_a_loop_is_packed_beforehand_if_it_is_a_weight() {
    let program = fixture("conv_in_loop");
    let conv = "3 x conv [16, 16, 1, 3], 1x20 to 1x20 + bias relu";
    assert_eq!(calls_with_weights(&program, &[0, 1]), [conv]);
    // The first program's lowered form must not serve this clone.
    assert_eq!(calls_with_weights(&program, &[1]), ["1 x pack f32[16, 16, 1, 3]", conv]);
}

#[test]
fn a_transformer_block_gets_kernels() {
    assert_eq!(
        calls_with_weights(&fixture("transformer"), &Vec::from_iter(0..10)),
        [
            "1 x attention, 4 heads, 6 by 6",
            "1 x layer_norm, matmul f32[16, 32] and f32[32, 32] + bias and f32[16, 32]",
            "1 x layer_norm, matmul f32[48, 32] + bias gelu, matmul f32[32, 48] + residual",
            "1 x matmul f32[32, 32] + residual",
            "2 x rope"
        ]
    );
}

#[test]
fn branches_scans_sorts_random_bits_gradients_and_donation_are_lifted() {
    let program = fixture("assorted");
    assert_eq!(program.signature().parameters()[2].role, Role::Donated);
    let (program, weights, inputs) = with_weights(&program, &[0, 1]);
    let lowered = program.compile(cpu()).unwrap();
    assert_eq!(lowered.memory_needs().unwrap().aliased, inputs[0].bytes().len() as u64);
    let ([got, expected], calls) = both_ways(&program, &weights, &inputs);
    assert_close(&got, &expected, 2e-4);
    assert!(calls.iter().any(|call| call.starts_with("8 x matmul")), "{calls:?}");
}

#[test]
fn an_artifact_holds_the_file_as_it_came_beside_its_lowered_form() {
    let text = std::fs::read_to_string(repository("tests/fixtures/lifted/depthwise.mlir")).unwrap();
    // A scale and its filter become one derived weight, which leaves a gap before the input.
    let (program, weights, inputs) = with_weights(&fixture("depthwise"), &[0, 1, 2, 3, 4, 5]);
    assert_eq!(program.stablehlo().unwrap(), text);
    let [got, expected] =
        [(true, Form::Lowered), (false, Form::Portable)].map(|(kernels, form)| {
            let mut builder = Artifact::builder();
            builder.entry("f", &program).weights(&weights).kernels(kernels).platform(cpu());
            let artifact = builder.target("portable").unwrap().build().unwrap();
            let entry = artifact.load_with(cpu(), LoadOptions::default()).entry("f").unwrap();
            let (values, calls) = profiled(&entry, &inputs);
            assert_eq!((entry.form(), calls.is_empty()), (Some(form), !kernels));
            values.concat()
        });
    assert_close(&got, &expected, 1e-4);
}

#[test]
fn a_large_constant_is_treated_as_a_weight() {
    let hex: String =
        noise(1, shape![64, 128; f32]).bytes().iter().map(|byte| format!("{byte:02X}")).collect();
    let module = format!(
        "func.func @main(%x: tensor<1x64xf32>) -> tensor<1x128xf32> {{
            %w = stablehlo.constant dense<\"0x{hex}\"> : tensor<64x128xf32>
            %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x64xf32>, tensor<64x128xf32>) -> tensor<1x128xf32>
            return %y : tensor<1x128xf32>
        }}"
    );
    let program = Program::from_stablehlo(module, cpu()).unwrap();
    assert_eq!(calls_with_weights(&program, &[]), ["1 x matmul f32[128, 64]"]);
    // It is transposed once, and not into a temporary on each call.
    assert!(program.compile(cpu()).unwrap().memory_needs().unwrap().temporaries < 1024);
}

#[test]
fn what_cannot_be_lifted_compiles_as_it_came_with_a_notice() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "odd.mlir",
        "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
            %y = stablehlo.convert %x : (tensor<2xf32>) -> tensor<2xf8E4M3FNUZ>
            %z = stablehlo.convert %y : (tensor<2xf8E4M3FNUZ>) -> tensor<2xf32>
            return %z : tensor<2xf32>
        }",
    );
    let printed = sandbox.zmlc("compile odd.mlir -o odd.zmlc").succeeds().err;
    assert!(printed.contains("gets no CPU kernels: convert `"), "{printed}");
    assert!(printed.contains("no dtype"), "{printed}");
    Weights::from_arrays([("arg0", vector(&[1.01f32, -3.0]))]).save(sandbox.path("in")).unwrap();
    let results = sandbox.zmlc("run odd.zmlc --input in --json").succeeds().json();
    assert_eq!(numbers(&results["result0"]["values"]), [1.0, -3.0]);
    let printed = sandbox.zmlc("compile odd.mlir -o odd.zmlc --no-kernels").succeeds().err;
    assert!(!printed.contains("kernels"), "{printed}");
}
