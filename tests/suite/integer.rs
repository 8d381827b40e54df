//! Quantized programs with the CPU kernels, against the same programs as XLA alone compiles them.

use fastrand::Rng;
use zmlc::{
    CompileOptions,
    nn::Linear,
    ops::{Convolution, Dot},
    prelude::*,
    runtime::Arg,
};

use crate::support::*;

/// Integers of the dtype's whole range, or multiples of 1/64 from -2 to 2. They differ with `seed`.
fn noise(seed: u64, shape: Shape) -> Array {
    let (mut rng, dtype) = (Rng::with_seed(seed), shape.dtype());
    let values = (0..shape.len()).map(|_| match dtype {
        DType::U8 => f64::from(rng.u8(..)),
        DType::I8 | DType::I32 => f64::from(rng.i8(..)),
        _ => f64::from(rng.i8(..)) / 64.0,
    });
    Array::from_scalars(shape, values).unwrap()
}

/// Gives `function` inputs and weights of these shapes, and holds its results with kernels and
/// without to the tolerance. Gives each kind of kernel call with its count.
#[track_caller]
fn calls<const I: usize, const W: usize>(
    inputs: [Shape; I],
    weights: [Shape; W],
    tolerance: f32,
    function: impl FnOnce([Tensor; I], [Tensor; W]) -> Vec<Tensor>,
) -> Vec<String> {
    let name = |at: usize| format!("w{at}");
    let arrays =
        weights.iter().enumerate().map(|(at, it)| (name(at), noise(100 + at as u64, it.clone())));
    let params = cpu().upload(&Weights::from_arrays(arrays)).unwrap();
    let body = |x: Vec<Tensor>| {
        function(
            x.try_into().unwrap(),
            std::array::from_fn(|at| Tensor::weight(name(at), weights[at].clone())),
        )
    };
    let program = trace_fn(body, inputs.to_vec()).unwrap();
    let inputs = Vec::from_iter((0..).zip(inputs).map(|(seed, shape)| noise(seed, shape)));
    let [(got, calls), (expected, _)] = [true, false].map(|kernels| {
        let program = program.clone().with_options(CompileOptions::default().kernels(kernels));
        let executable = program.compile(cpu()).unwrap().bind(&params).unwrap();
        let (mut profiler, signature) = (executable.profiler().unwrap(), executable.signature());
        let named = signature.inputs().map(|input| &input.name).zip(&inputs);
        let (mut results, mut values) = (profiler.call(Arg::named(named)).unwrap(), Vec::new());
        for output in signature.outputs() {
            let array = results.take(&output.name).unwrap().to_array().unwrap();
            values.extend(array.scalars().map(|value| value.to_f64()));
        }
        let mut calls =
            Vec::from_iter(profiler.ops().iter().map(|op| format!("{} x {}", op.calls, op.name)));
        calls.sort();
        (values, calls)
    });
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.into_iter().zip(expected).enumerate() {
        assert!(
            (got - expected).abs() <= f64::from(tolerance),
            "value {at} is {got}, not {expected}"
        );
    }
    calls
}

fn quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor {
    let (low, high) = if zero.dtype() == DType::U8 { (0, 255) } else { (-128, 127) };
    ((x / scale).round() + zero.convert(DType::F32)).clamp(low, high).convert(zero.dtype())
}

fn dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor {
    (x.convert(DType::F32) - zero.convert(DType::F32)) * scale
}

/// The bytes, their scale and their zero point.
fn dynamic(x: Tensor) -> [Tensor; 3] {
    let (least, most) = (x.min(..).minimum(0), x.max(..).maximum(0));
    let scale = (most - least) / 255;
    let zero = (-least / scale).round().convert(DType::U8);
    [quantize(x, scale, zero), scale, zero]
}

#[test]
fn dynamic_quantization_is_done_once_and_gives_the_same_sums() {
    let weights = [shape![70, 20; i8], shape![70, 90; u8], shape![90; u8], shape![70, 3; i8]];
    let calls = calls([shape![2, 7, 70; f32]], weights, 0.0, |[x], [a, b, b_zero, c]| {
        let [x, scale, zero] = dynamic((x * 1.3).exp() - 1.7);
        let times = |matrix, own| x.matmul_integer(matrix, [Some(zero), own]);
        vec![
            times(a, None),
            times(b, Some(b_zero)),
            times(c, Some(Tensor::new(-128i8))),
            scale,
            zero,
        ]
    });
    assert_eq!(
        calls,
        ["1 x min and max", "1 x quantize, matmul i8[20, 70] and u8[90, 70] and i8[3, 70]"]
    );
}

#[test]
fn what_follows_a_product_is_fused_unless_it_is_needed_or_out_of_order() {
    let weights = [shape![32, 32; i8], shape![32; f32], shape![32; f32], shape![32; i32]];
    let inputs = [shape![32, 32; u8], shape![32, 32; f32]];
    let calls = calls(inputs, weights, 1e-5, |[x, other], [matrix, scales, bias, offsets]| {
        let sums = |zero: u8| x.matmul_integer(matrix, [Some(Tensor::new(zero)), None]);
        let scaled = |sums: Tensor| sums.convert(DType::F32) * (scales / 65536);
        let needed = scaled(sums(121));
        vec![
            (scaled(sums(122) + offsets) * 0.5 + bias).gelu() + other,
            (scaled(sums(123)) + other).relu(),
            scaled(sums(120)) * scales.unsqueeze(1),
            needed,
            needed + bias,
        ]
    });
    let expected = [
        "1 x matmul i8[32, 32] * scale + residual",
        "1 x matmul i8[32, 32] + offset * scale + bias gelu + residual",
        "2 x matmul i8[32, 32] * scale",
    ];
    assert_eq!(calls, expected);
}

#[test]
fn a_product_does_not_share_a_call_with_one_that_it_waits_for() {
    let calls =
        calls([shape![5, 16; i8]], [shape![16, 16; i8], shape![16, 16; i8]], 0.0, |[x], [a, b]| {
            let times = |matrix| {
                x.dot_general(matrix, Dot::new().contract(1, 0).accumulate(DType::I32))
                    .convert(DType::F32)
            };
            vec![times(b) + times(a).reverse(0)]
        });
    assert_eq!(
        calls,
        ["1 x matmul i8[16, 16] * scale", "1 x matmul i8[16, 16] * scale + residual"]
    );
}

#[test]
fn integer_dots_of_any_form_are_exact() {
    let inputs = [shape![3, 20, 5; u8], shape![9, 3, 20; u8], shape![4, 6, 5; i8], shape![6; i8]];
    let calls = calls(inputs, [shape![5, 7, 4; i8]], 0.0, |[a, b, x, zeros], [w]| {
        let wide = || Dot::new().accumulate(DType::I32);
        vec![
            a.dot_general(b, wide().batch(0, 1).contract(1, 2)),
            w.dot_general(x, wide().contract(2, 0).contract(0, 2)),
            x.slice(0, ..1)
                .squeeze(0)
                .matmul_integer(w.reshape([5, 28]), [Some(zeros.unsqueeze(1)), None]),
        ]
    });
    let expected = [
        "matmul i8[28, 5]",
        "matmul i8[7, 20]",
        "matmul u8[9, 20], batch of 3",
        "pack u8[3, 9, 20]",
    ];
    assert_eq!(calls, expected.map(|name| format!("1 x {name}")));
}

/// Every scale is a power of two, so the float products round nothing either.
#[test]
fn products_of_dequantized_operands_stay_in_bytes_between_layers() {
    let weights = [shape![24, 40; i8], shape![24; i8], shape![24; f32], shape![24, 8; u8]];
    let calls =
        calls([shape![6, 2, 20; f32]], weights, 0.0, |[x], [first, zeros, bias, second]| {
            let round = |x: Tensor, scale: f32, zero: Tensor| {
                dequantize(quantize(x, Tensor::new(scale), zero), Tensor::new(scale), zero)
            };
            let scales = zeros.lt(0).select(bias.full_like(1.0 / 256.0), 1.0 / 512.0);
            let first = dequantize(first, scales.unsqueeze(1), zeros.unsqueeze(1));
            let x = round(x, 0.031_25, Tensor::new(-5i8)).reshape([6, 40]);
            let x = round(
                Linear::new(first, Some(bias)).forward(x).relu(),
                0.015_625,
                Tensor::new(3u8),
            );
            vec![x.matmul(dequantize(second, Tensor::new(0.5f32), Tensor::new(128u8)))]
        });
    assert_eq!(
        calls,
        [
            "1 x matmul u8[8, 24] * scale",
            "1 x quantize, matmul i8[24, 40] * scale + bias relu quantize"
        ]
    );
}

#[test]
fn scales_along_the_sum_are_left_to_floats() {
    let calls = calls(
        [shape![16, 16; i8]],
        [shape![16, 16; i8], shape![16; f32]],
        1e-2,
        |[x], [matrix, scales]| {
            let zero = Tensor::new(0i8);
            vec![dequantize(x, Tensor::new(0.5f32), zero).matmul(dequantize(
                matrix,
                scales.unsqueeze(1),
                zero,
            ))]
        },
    );
    assert_eq!(calls, ["1 x matmul f32[16, 16]"]);
}

#[test]
fn a_dequantized_filter_is_derived_even_in_a_loop() {
    let weights = [shape![48, 48, 3; i8], shape![48, 1, 1; f32], shape![48, 1, 1; i8]];
    let calls = calls([shape![2, 1, 48, 9; f32]], weights, 1e-4, |[x], [filter, scales, zeros]| {
        let step = |(): (), &x: &Tensor| {
            ((), x.conv(dequantize(filter, scales / 256, zeros), &Convolution::new()))
        };
        vec![scan((), &x, 0, step).1]
    });
    assert_eq!(calls, ["2 x conv [48, 48, 1, 3], 1x9 to 1x7"]);
}

#[test]
fn blocks_of_codes_are_multiplied_where_they_lie() {
    let weights = [shape![9, 3, 16; u8], shape![9, 3; f16], shape![9, 2; u8]];
    let calls = calls(
        [shape![90; f32], shape![48, 10; f32]],
        weights,
        0.0,
        |[token, columns], [codes, scales, zeros]| {
            let nibbles = codes.dequantize_blocks(4, scales, Some(zeros)).slice(1, ..90);
            let bytes = codes.dequantize_blocks(8, scales, None).swap_axes(0, 1);
            vec![
                Linear::new(nibbles, None).forward(token),
                columns.dot_general(bytes, Dot::new().contract(0, 0)),
            ]
        },
    );
    assert_eq!(
        calls,
        ["1 x matmul u4[9, 90] in blocks of 32", "1 x matmul u8[9, 48] in blocks of 16"]
    );
}

#[test]
fn operands_of_the_wrong_kind_are_refused() {
    let traced = |function: fn(Tensor) -> Tensor| trace_fn(function, shape![2, 2; u8]);
    assert_error(
        traced(|x| x.matmul_integer(x.convert(DType::I32), [None; 2])),
        "it takes u8 and i8, not i32",
    );
    assert_error(
        traced(|x| x.matmul_integer(x, [Some(Tensor::new(0i8)), None])),
        "the dtypes u8 and i8 differ",
    );
    assert_error(traced(|x| x.matmul_integer(x, [Some(x), None])), "matmul_integer");
    assert_error(traced(|x| x.unsqueeze(2).dequantize_blocks(3, x, None)), "2, 4 or 8 bits, not 3");
    assert_error(
        traced(|x| x.unsqueeze(2).dequantize_blocks(4, x, None)),
        "the scales must be floats, 2 by 2",
    );
}
