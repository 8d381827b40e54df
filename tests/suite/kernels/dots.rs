//! Float products, however their operands lie.

use zmlc::{
    nn::Linear,
    ops::{Dot, Precision},
    prelude::*,
};

use super::{
    lowering::{Lowering, spoiled},
    noise,
};

/// Sums of under a hundred terms, in another order.
const REORDERED: f32 = 16.0 * f32::EPSILON;

type Product = fn(Tensor, Tensor) -> Tensor;

const FORMS: [(&[usize], &[usize], Product); 14] = [
    (&[9, 33], &[33, 19], Tensor::matmul),
    (&[33], &[33, 19], Tensor::matmul),
    (&[19, 33], &[33], Tensor::matmul),
    (&[700], &[700], Tensor::matmul),
    (&[70, 3], &[3, 5], Tensor::matmul),
    (&[2, 3, 5, 33], &[33, 19], Tensor::matmul),
    (&[19, 33], &[3, 33, 5], Tensor::matmul),
    (&[2, 3, 9, 17], &[2, 3, 17, 7], Tensor::matmul),
    (&[2, 3, 9, 17], &[3, 17, 7], Tensor::matmul),
    (&[33, 9], &[33, 19], |a, b| a.dot(b, 0)),
    (&[33, 9], &[19, 33], |a, b| a.dot_general(b, Dot::new().contract(0, 1))),
    (&[9, 5, 7], &[7, 19, 5], |a, b| a.dot_general(b, Dot::new().contract(1, 2).contract(2, 0))),
    (&[9, 3, 17], &[17, 7, 3], |a, b| a.dot_general(b, Dot::new().contract(2, 0).batch(1, 2))),
    (&[9, 33], &[33, 19], |a, b| {
        a.dot_general(b, Dot::new().contract(1, 0).precision(Precision::Highest))
    }),
];

fn of_sizes(dtype: DType, sizes: &[usize]) -> Shape {
    Shape::new(dtype, sizes.iter().copied())
}

#[test]
fn any_product_of_weights_and_activations_gets_a_kernel() {
    for (left, right, product) in FORMS {
        let shapes = [left, right].map(|sizes| of_sizes(DType::F32, sizes));
        for weight in [None, Some(0), Some(1)] {
            println!("{left:?} by {right:?}, of which {weight:?} is a weight");
            let inputs = [noise(1, shapes[0].clone()), noise(2, shapes[1].clone())];
            let lowering = Lowering::of(&inputs, |supply, x| {
                let mut operands = [x[0], x[1]];
                weight.inspect(|&side| operands[side] = supply.scaled(shapes[side].clone(), 1.0));
                product(operands[0], operands[1])
            });
            lowering.assert_nothing_heavy_is_left();
            lowering.assert_agrees(REORDERED);
        }
    }
}

#[test]
fn narrow_floats_are_summed_in_f32() {
    for dtype in [DType::F16, DType::BF16] {
        let inputs = [noise(1, shape![3, 9, 33; dtype]), noise(2, shape![3, 33, 19; dtype])];
        let dot = Dot::new().batch(0, 0).contract(2, 1).accumulate(DType::F32);
        let lowering = Lowering::of(&inputs, |_, x| x[0].dot_general(x[1], dot));
        lowering.assert_is_one_call(&format!("dot {dtype}["));
        lowering.assert_agrees(REORDERED);
    }
}

#[test]
fn a_weight_of_inputs_by_outputs_is_not_transposed_on_each_call() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for rows in [1, 4, 5, 40] {
            let lowering = Lowering::of(&[noise(0, shape![rows, 48; f32])], |supply, x| {
                x[0].matmul(supply.scaled(shape![48, 35; dtype], 1.0).convert(DType::F32))
            });
            lowering.assert_is_one_call("");
            assert_eq!([lowering.count("transpose"), lowering.count("convert")], [0; 2]);
            lowering.assert_agrees(REORDERED);
        }
    }
}

#[test]
fn such_a_product_fuses_what_a_layer_does() {
    let lowering = Lowering::of(&[noise(0, shape![9, 48; f32])], |supply, x| {
        (x[0].matmul(supply.weight(&[48, 48])) + supply.weight(&[48])).relu() + x[0]
    });
    lowering.assert_is_one_call("matmul f32[48, 48] + bias relu + residual");
    lowering.assert_agrees(REORDERED);
}

#[test]
fn many_small_weights_travel_as_one_argument() {
    for rows in [1, 8] {
        let lowering = Lowering::of(&[noise(0, shape![rows, 16; f32])], |supply, x| {
            let layer = |_| Linear::new(supply.weight(&[17, 16]), Some(supply.weight(&[17])));
            Tensor::concat((0..150).map(layer).map(|layer| layer.forward(x[0])), 1)
        });
        assert!(lowering.text.contains("%arg1") && !lowering.text.contains("%arg2"));
        lowering.assert_agrees(REORDERED);
    }
}

#[test]
fn tiny_products_and_other_types_stay_with_xla() {
    let cases = [(DType::F32, [3, 5, 4]), (DType::F64, [9, 33, 19])];
    for (dtype, [rows, depth, columns]) in cases {
        let inputs =
            [noise(1, shape![rows, depth; dtype]), noise(2, shape![depth, columns; dtype])];
        let lowering = Lowering::of(&inputs, |_, x| x[0].matmul(x[1]));
        assert_eq!((lowering.count("dot_general"), lowering.calls), (1, Vec::new()));
    }
}

#[test]
fn nan_and_infinity_reach_the_sums_that_they_are_in_and_no_others() {
    for rows in [4, 21] {
        let inputs = [spoiled(shape![rows, 35; f32]), noise(1, shape![35, 19; f32])];
        let lowerings = [
            Lowering::of(&inputs, |_, x| x[0].matmul(x[1])),
            Lowering::of(&inputs, |_, x| x[1].dot_general(x[0], Dot::new().contract(0, 1))),
            Lowering::of(&inputs, |supply, x| x[0].matmul(supply.weight(&[35, 19]))),
            Lowering::of(&inputs, |supply, x| {
                Linear::new(supply.weight(&[19, 35]), None).forward(x[0]).relu()
            }),
        ];
        for lowering in lowerings {
            lowering.assert_is_one_call("");
            lowering.assert_agrees(REORDERED);
            assert_eq!(lowering.pairs().filter(|(got, _)| got.is_nan()).count(), 19);
        }
    }
}

#[test]
fn hundreds_of_calls_are_cut_into_functions() {
    let lowering = Lowering::of(&[noise(0, shape![2, 16; f32])], |supply, x| {
        let layer = |sum: Tensor, _| (x[0] + sum).matmul(supply.weight(&[16, 16])).tanh();
        (0..300).fold(x[0], layer)
    });
    assert_eq!(lowering.calls, ["300 x matmul f32[16, 16]"]);
    assert_eq!(lowering.text.matches("inlineable").count(), 2);
    lowering.assert_agrees(1e-5);
}
