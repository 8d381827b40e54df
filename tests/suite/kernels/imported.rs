//! Modules that JAX exported, lifted and as they came.

use zmlc::{
    LoadOptions,
    custom::{CustomOp, In, OpError, Out},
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
    assert!(printed.contains("gets no kernels: convert `"), "{printed}");
    assert!(printed.contains("no dtype"), "{printed}");
    Weights::from_arrays([("arg0", vector(&[1.01f32, -3.0]))]).save(sandbox.path("in")).unwrap();
    let results = sandbox.zmlc("run odd.zmlc --input in --json").succeeds().json();
    assert_eq!(numbers(&results["result0"]["values"]), [1.0, -3.0]);
    let printed = sandbox.zmlc("compile odd.mlir -o odd.zmlc --no-kernels").succeeds().err;
    assert!(!printed.contains("kernels"), "{printed}");
}

#[test]
fn ops_of_other_exporters_are_lifted() {
    let module = r#"!m = tensor<4x16xf32>
        !v = tensor<16xf32>
        !s = tensor<f32>
        func.func @main(%w: tensor<16x16xf32>, %v: !v, %x: !m {jax.buffer_donor = true}) -> (!m, !m, !m, tensor<1x2x4xf32>, tensor<3xf32>) {
            %placed = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{replicated}"} : (!m) -> !m
            %y = stablehlo.dot_general %placed, %w, contracting_dims = [1] x [0] : (!m, tensor<16x16xf32>) -> !m
            %variance = stablehlo.abs %v : !v
            %normed = "stablehlo.batch_norm_inference"(%y, %v, %variance, %v, %variance) {epsilon = 0.5 : f32, feature_index = 1 : i64} : (!m, !v, !v, !v, !v) -> !m
            %row = stablehlo.constant dense<2> : tensor<1xi32>
            %both:2 = "stablehlo.scatter"(%x, %y, %row, %v, %variance) ({
            ^bb0(%a: !s, %b: !s, %c: !s, %d: !s):
                %sum = stablehlo.add %b, %c : !s
                stablehlo.return %d, %sum : !s, !s
            }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0]>} : (!m, !m, tensor<1xi32>, !v, !v) -> (!m, !m)
            %signal = stablehlo.reshape %y : (!m) -> tensor<1x4x16xf32>
            %taps = stablehlo.slice %w [0:12, 0:16] : (tensor<16x16xf32>) -> tensor<12x16xf32>
            %filter = stablehlo.reshape %taps : (tensor<12x16xf32>) -> tensor<3x16x4xf32>
            %turned = stablehlo.convolution(%signal, %filter) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [true]}
                {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x4x16xf32>, tensor<3x16x4xf32>) -> tensor<1x2x4xf32>
            %low = stablehlo.constant dense<5.0> : !s
            %high = stablehlo.constant dense<6.0> : !s
            %sizes = stablehlo.constant dense<3> : tensor<1xi64>
            %random = stablehlo.rng %low, %high, %sizes, distribution = UNIFORM : (!s, !s, tensor<1xi64>) -> tensor<3xf32>
            %five = stablehlo.floor %random : tensor<3xf32>
            return %normed, %both#0, %both#1, %turned, %five : !m, !m, !m, tensor<1x2x4xf32>, tensor<3xf32>
        }"#;
    let program = Program::from_stablehlo(module, cpu()).unwrap();
    assert_eq!(program.signature().parameters()[2].role, Role::Donated);
    assert_eq!(calls_with_weights(&program, &[0, 1]).len(), 2);
}

#[test]
fn a_custom_call_keeps_its_attributes_beside_a_kernel() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Gain {
        gain: f32,
    }
    struct Amplify;

    impl CustomOp for Amplify {
        const NAME: &'static str = "test.amplify";
        type Inputs<'a> = In<'a, f32>;
        type Outputs<'a> = Out<'a, f32>;
        type Attributes = Gain;

        fn cpu(&self, x: In<'_, f32>, mut y: Out<'_, f32>, it: Gain) -> Result<(), OpError> {
            y[0] = x[0] * it.gain;
            Ok(())
        }
    }

    let module = "func.func @main(%x: tensor<16xf32>) -> tensor<f32> {
        %y = stablehlo.dot %x, %x : (tensor<16xf32>, tensor<16xf32>) -> tensor<f32>
        %z = stablehlo.custom_call @test.amplify(%y) {api_version = 4 : i32, backend_config = {gain = 2.0 : f32}} : (tensor<f32>) -> tensor<f32>
        return %z : tensor<f32>
    }";
    cpu().register_target::<Amplify>().unwrap();
    let compiled = Program::from_stablehlo(module, cpu()).unwrap().compile(cpu()).unwrap();
    let (values, calls) = profiled(&compiled.bind_op(Amplify).unwrap(), &[ramp(shape![16; f32])]);
    assert_eq!(values, [[2480.0]]);
    assert!(calls.iter().any(|call| call.contains("dot")), "{calls:?}");
}

#[test]
fn enough_weights_to_be_joined_may_stand_before_an_input() {
    let (vector, matrix) = ("tensor<1x16xf32>", "tensor<16x16xf32>");
    let parameters: String = (0..300).map(|at| format!("%w{at}: {matrix}, ")).collect();
    let layer = |at: usize| {
        format!(
            "%y{at} = stablehlo.dot %x0, %w{at} : ({vector}, {matrix}) -> {vector}
             %x{} = stablehlo.add %x{at}, %y{at} : {vector}\n",
            at + 1
        )
    };
    let layers: String = (0..300).map(layer).collect();
    let module = format!(
        "func.func @main({parameters}%x0: {vector}) -> {vector} {{ {layers} return %x300 : {vector} }}"
    );
    let program = Program::from_stablehlo(module, cpu()).unwrap();
    assert!(!calls_with_weights(&program, &Vec::from_iter(0..300)).is_empty());
}
