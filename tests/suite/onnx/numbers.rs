//! Results that a rewrite, or rounding in the wrong place, would change.

use zmlc::{
    CompileOptions,
    ops::{Convolution, Interpolation},
};

use super::*;
use crate::support::{as_on_a_gpu, assert_close, cpu, vector};

/// The first result of a program, which must be the same with kernels and without.
fn result(program: &Program, weights: &Weights, inputs: &[Array]) -> Vec<f32> {
    let [with, without] = [true, false].map(|kernels| {
        let program = program.clone().with_options(CompileOptions::default().kernels(kernels));
        let bound = program.compile(cpu()).unwrap().bind(&cpu().upload(weights).unwrap()).unwrap();
        let results = bound.call(inputs.to_vec()).unwrap();
        let first = results.leaves()[0].1.to_array().unwrap();
        Vec::from_iter(first.scalars().map(|value| value.to_f64() as f32))
    });
    for (a, b) in with.iter().zip(&without) {
        assert!(a == b || (a - b).abs() <= 1e-6 * a.abs() || a.is_nan() && b.is_nan(), "{a}, {b}");
    }
    with
}

fn traced(x: Array, function: impl FnOnce(Tensor) -> Tensor) -> Vec<f32> {
    let program = trace_fn(function, x.shape().clone()).unwrap();
    result(&program, &Weights::from_arrays([("unused", Array::scalar(0f32))]), &[x])
}

fn imported(model: &Message, inputs: &[Array]) -> Vec<f32> {
    let imported = import(model, &[]).unwrap();
    result(&imported.programs()[0], imported.weights(), inputs)
}

/// Each formula must give, to the last bit, what Rust's own f32 gives.
macro_rules! as_written {
    ($inputs:expr; $(|$x:ident| $formula:expr),* $(,)?) => {
        let inputs: Vec<f32> = $inputs;
        let all = |x: Tensor| Tensor::concat([$({ let $x = x; $formula }),*], 0);
        let got = traced(vector(&inputs), all);
        let mut got = got.into_iter();
        $(for &$x in &inputs {
            let (got, expected): (f32, f32) = (got.next().unwrap(), $formula);
            let is_same = got == expected || got.is_nan() && expected.is_nan();
            assert!(is_same, "{} of {} is {got}, not {expected}", stringify!($formula), $x);
        })*
    };
}

#[test]
fn arithmetic_rounds_and_overflows_as_written() {
    let multiples = (1..100).map(|it| it as f32 * 47.0);
    as_written!(
        multiples.chain([0.3, -1.7, 1e-30, 1e20, 3e38, f32::INFINITY]).collect();
        |x| x / 47.0,
        |x| x / 0.0,
        |x| x * 1e22 * 1e22,
        |x| x * 1e-3 / 4.0 * 3e10,
        |x| (x + 12582912.0) - 12582912.0,
        |x| (1e8 - x) + -1e8,
        |x| x * 1e9 / (x + 1e20) / (x + 2e20),
        |x| (x * 1e20) * (x * 1e20),
        |x| x * 0.5 + x.abs() * 0.5,
        |x| x * x - x * x.abs(),
        |x| x * 0.1 + 0.7,
        |x| x / (x * x).sqrt(),
    );
}

#[test]
fn functions_do_not_cancel() {
    assert_eq!(
        traced(vector(&[100f32, -200.0]), |x| x.exp().log()),
        [f32::INFINITY, f32::NEG_INFINITY]
    );
    assert!(traced(vector(&[100f32]), |x| x.exp() / (x + 1).exp())[0].is_nan());
    let masked = traced(vector(&[f32::INFINITY]), |x| x * x.lt(0).convert(DType::F32));
    assert!(masked[0].is_nan());
}

#[test]
fn a_gelu_far_below_zero_is_zero() {
    assert_eq!(traced(vector(&[-1e6f32, 5.0]), Tensor::erf), [-1.0, 1.0]);
    assert_eq!(traced(vector(&[-1e6f32, 1e6]), Tensor::gelu), [0.0, 1e6]);
    let rows = Array::from_scalars(shape![1, 16; f32], [-1e5; 16]).unwrap();
    let after_product = |x: Tensor| x.matmul(Tensor::ones(shape![16, 2; f32])).gelu();
    assert_eq!(traced(rows, after_product), [0.0; 2]);
}

#[test]
fn a_shared_function_gets_each_fence_once() {
    let forward = |x: Tensor| {
        let layer = zmlc::nn::Linear::new(Tensor::new([[1f32]]), None);
        (0..9).fold(x, |x, _| layer.call(|_, x: Tensor| x * x + x, x))
    };
    let text = trace_fn(forward, shape![2; f32]).unwrap().stablehlo().unwrap();
    assert_eq!(text.matches("stablehlo.subtract").count(), 1, "{text}");
}

#[test]
fn a_constant_divides_exactly_inside_a_loop() {
    let multiples = Vec::from_iter((0..12).map(|it| it as f32 * 47.0));
    let rows = traced(vector(&multiples), |x| {
        let width = Tensor::new(47f32);
        zmlc::scan((), &x, 0, |(), &place| ((), (place / width).floor())).1
    });
    assert_eq!(rows, Vec::from_iter((0..12).map(|it| it as f32)));
}

#[test]
fn a_convolution_takes_over_only_harmless_constants() {
    let summed = |x: Tensor| x.conv(Tensor::ones(shape![1, 1, 1, 2; f32]), &Convolution::new());
    let image = |values: &[f32]| Array::new(shape![1, 1, 1, values.len(); f32], values).unwrap();
    let pairs = Vec::from_iter((0..24).flat_map(|it| [it as f32 * 47.0, 0.0]));
    let rows = Vec::from_iter((1..48).map(|it| (it / 2) as f32));
    assert_eq!(traced(image(&pairs), |x| (summed(x) / 47).floor()), rows);
    assert_close(&traced(image(&[1e-30, 2e-30]), |x| summed(x) * 1e22 * 1e22), &[3e14], 1e8);
    assert_eq!(traced(image(&[1.0, 0.7]), |x| summed(x) + 12582912 - 12582912), [2.0]);
    assert_eq!(traced(image(&[2.0, -1.0]), |x| summed(x) / 0), [f32::INFINITY]);
}

#[test]
fn a_clip_without_a_bound_gives_finite_numbers() {
    let clipped = |clip: Message| {
        let graph = graph(&[value("x", FLOAT, "2")], &[], &[clip], "y");
        imported(&model_of(graph, 21), &[vector(&[f32::NEG_INFINITY, f32::INFINITY])])
    };
    assert_eq!(clipped(node("y = Clip x")), [f32::MIN, f32::MAX]);
    let exported = node("y = Clip x").with("_source", message().bytes(4, "pytorch"));
    assert_eq!(clipped(exported), [f32::NEG_INFINITY, f32::INFINITY]);
}

const FLOAT16: i64 = 10;

fn halves(shape: Shape, values: &[f64]) -> Array {
    Array::from_scalars(shape, values.iter().copied()).unwrap()
}

#[test]
fn f16_is_carried_in_f32_until_a_cast_or_an_output() {
    let cast = |text: &str, to| node(text).with("to", message().int(3, to));
    let run = |last: &[Message]| {
        let nodes = [&["p = Mul x x", "q = Transpose p"].map(node), last].concat();
        let graph = graph(&[value("x", FLOAT16, "2")], &[], &nodes, "y");
        imported(&model_of(graph, 21), &[halves(shape![2; f16], &[300.0, 3.0])])
    };
    assert_eq!(run(&[node("y = Div q x")]), [300.0, 3.0]);
    assert_eq!(run(&[cast("r = Cast q", FLOAT16), node("y = Sqrt r")]), [300.0, 3.0]);
    assert_eq!(run(&[cast("y = Cast q", FLOAT)]), [90000.0, 9.0]);
    assert_eq!(run(&[node("y = Identity q")]), [f32::INFINITY, 9.0]);
    assert_eq!(run(&[node("y = IsInf q")]), [1.0, 0.0]);
    let there_and_back =
        [cast("r = Cast q", FLOAT), cast("s = Cast r", FLOAT16), cast("y = Cast s", FLOAT)];
    assert_eq!(run(&there_and_back), [f32::INFINITY, 9.0]);
}

#[test]
fn a_gpu_multiplies_with_an_f16_matrix_beyond_its_range() {
    let matrix = Array::from_scalars(shape![16, 2; f16], [1.0 / 1024.0 + 1e-6; 32]).unwrap();
    let each = matrix.scalars().next().unwrap().to_f64();
    let nodes = ["p = Mul x x", "y = MatMul p w"];
    let stored = header("w", FLOAT16, [16, 2]).bytes(9, matrix.bytes());
    let imported = import(&model(&[value("x", FLOAT16, "1 16")], &[stored], &nodes, "y"), &[]);
    let mut builder = Artifact::builder();
    imported.unwrap().add_to(&mut builder, "main");
    let artifact = builder.target("portable").unwrap().build().unwrap();
    let main = as_on_a_gpu(&artifact, cpu()).entry("main").unwrap();
    let y = main.call(halves(shape![1, 16; f16], &[512.0; 16])).unwrap();
    let y = y.get("y").unwrap().to_array().unwrap();
    assert!(y.scalars().all(|it| it.to_f64() == 16.0 * 512.0 * 512.0 * each), "{y:?}");
}

fn resized(from: usize, target: Array, attributes: &[(&str, &str)]) -> Vec<f32> {
    let call = if target.dtype() == DType::F32 { "y = Resize x  t" } else { "y = Resize x   t" };
    let resize = attributes
        .iter()
        .fold(node(call), |node, (name, text)| node.with(name, message().bytes(4, text)));
    let input = value("x", FLOAT, &from.to_string());
    let graph = graph(&[input], &[tensor("t", &target)], &[resize], "y");
    imported(&model_of(graph, 19), &[ramp(shape![from; f32])])
}

/// The values are ONNX Runtime's.
#[test]
fn resizing_keeps_corners_and_breaks_ties() {
    let corners = [("mode", "linear"), ("coordinate_transformation_mode", "align_corners")];
    assert_eq!(resized(11, vector(&[0.5f32]), &corners), [0.0, 2.5, 5.0, 7.5, 10.0]);
    assert_eq!(resized(5, vector(&[1.1f32]), &corners[..1]), [0.0, 1.0, 2.0, 3.0, 4.0]);
    let floor = [("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")];
    assert_eq!(resized(14, vector(&[4i64]), &floor), [0.0, 3.0, 6.0, 10.0]);
    let upwards = [("nearest_mode", "round_prefer_ceil")];
    assert_eq!(resized(20, vector(&[6i64]), &upwards), [1.0, 5.0, 8.0, 11.0, 15.0, 18.0]);
}

/// The values are PyTorch's.
#[test]
fn pytorch_breaks_ties_in_its_own_way() {
    let as_exported = [
        ("coordinate_transformation_mode", "asymmetric"),
        ("nearest_mode", "floor"),
        ("_source", "pytorch"),
    ];
    for (from, to, at, expected) in [(14, 4, 2, 7.0), (14, 46, 23, 6.0)] {
        let nearest = |x: Tensor| x.resize([(0, to)], Interpolation::Nearest);
        assert_eq!(traced(ramp(shape![from; f32]), nearest)[at], expected);
        assert_eq!(resized(from, vector(&[to as i64]), &as_exported)[at], expected);
    }
}

/// The values are ONNX Runtime's. With equal scores, each result is the mean of the values that its query sees.
#[test]
fn unidirectional_attention_starts_at_the_first_new_key() {
    let attend = |queries: usize, keys: usize| {
        let attention = node("y = com.microsoft.MultiHeadAttention q k v")
            .with("num_heads", message().int(3, 1))
            .with("unidirectional", message().int(3, 1));
        let inputs = [("q", queries), ("k", keys), ("v", keys)];
        let values = inputs.map(|(name, count)| value(name, FLOAT, &format!("1 {count} 1")));
        let mut arrays = inputs.map(|(_, count)| ramp(shape![1, count, 1; f32]));
        arrays[0] = Array::zeros(shape![1, queries, 1; f32]).unwrap();
        imported(&model_of(graph(&values, &[], &[attention], "y"), 21), &arrays)
    };
    assert_close(&attend(3, 5), &[0.0, 0.5, 2.0], 1e-6);
    assert_close(&attend(5, 3), &[0.0, 0.5, 1.0, 1.0, 1.0], 1e-6);
    assert_close(&attend(1, 5), &[2.0], 1e-6);
}
