//! Where the CPU kernels treat NaN and infinity differently from XLA, as `docs/kernels.md` lists it.

use zmlc::{
    CompileOptions,
    nn::{Attention, Linear},
    ops::{Convolution, Precision},
    prelude::*,
    runtime::{shapes::Quantization, weights::Storage},
};

use crate::support::*;

/// Values from 0.5 to 1.5, but for the one at `odd.0`.
fn values(shape: Shape, odd: Option<(usize, f64)>) -> Array {
    let value = |at| odd.filter(|it| it.0 == at).map_or(1.0 + 0.5 * (at as f64).sin(), |it| it.1);
    Array::from_scalars(shape.clone(), (0..shape.len()).map(value)).unwrap()
}

/// The results of XLA alone and of the kernels, for a function of an input and the weight `w`.
fn both(
    weights: Weights,
    input: Array,
    function: impl FnOnce(Tensor, Tensor) -> Tensor,
) -> [Vec<f32>; 2] {
    let w = Tensor::load(&weights.at("w"), &()).unwrap();
    let program = trace_fn(|x| function(x, w), input.shape().clone()).unwrap();
    [false, true].map(|kernels| {
        let program = program.clone().with_options(CompileOptions::default().kernels(kernels));
        let bound = program.compile(cpu()).unwrap().bind(&cpu().upload(&weights).unwrap()).unwrap();
        bound.call(&input).unwrap().to_vec().unwrap()
    })
}

fn weight(array: Array) -> Weights {
    Weights::from_arrays([("w", array)])
}

fn not_finite(results: &[f32]) -> Vec<usize> {
    (0..results.len()).filter(|&at| !results[at].is_finite()).collect()
}

#[test]
fn an_infinite_input_makes_a_quantized_products_token_nan() {
    let blocks = |_: &str, _: &Shape, _: _| Some(Storage::Blocks(Quantization::Q8_0));
    let weights = weight(values(shape![2, 32; f32], None)).stored_as(blocks).unwrap();
    let input = values(shape![2, 32; f32], Some((3, f64::INFINITY)));
    let [xla, kernels] = both(weights, input, |x, w| Linear::new(w, None).forward(x));
    assert_eq!(xla[..2], [f32::INFINITY; 2]);
    assert!(
        kernels[..2].iter().all(|it| it.is_nan()) && not_finite(&kernels) == [0, 1],
        "{kernels:?}"
    );
}

#[test]
fn winograd_spreads_nan_over_tiles_unless_the_precision_is_highest() {
    let reached = |precision| {
        let input = values(shape![1, 32, 24, 24; f32], Some((24 * 8 + 8, f64::NAN)));
        let options = Convolution::new().pad(1).precision(precision);
        let filter = weight(values(shape![32, 32, 3, 3; f32], None));
        both(filter, input, |x, w| x.conv(w, &options).at(1, 0)).map(|it| not_finite(&it))
    };
    let ([xla, tiled], [_, exact]) = (reached(Precision::Default), reached(Precision::Highest));
    assert_eq!((xla.len(), &exact), (9, &xla));
    let is_near = |at: &usize| (4..12).contains(&(at / 24)) && (4..12).contains(&(at % 24));
    assert!(
        tiled.len() > 9 && tiled.iter().all(is_near) && xla.iter().all(|at| tiled.contains(at))
    );
}

#[test]
fn a_depthwise_filter_skips_its_padding() {
    let filter = weight(values(shape![2, 1, 3; f32], Some((0, f64::NAN))));
    let options = Convolution::new().pad(1).groups(2);
    let [_, kernels] = both(filter, values(shape![1, 2, 4; f32], None), |x, w| x.conv(w, &options));
    assert_eq!(not_finite(&kernels), [1, 2, 3]);
}

#[test]
fn an_infinite_constant_is_not_folded_into_a_filter() {
    let filter = weight(Array::new(shape![1, 2, 1; f32], &[3f32, -1.0]).unwrap());
    let [xla, kernels] = both(filter, values(shape![1, 2, 2; f32], None), |x, w| {
        x.conv(w, &Convolution::new()) * f64::INFINITY
    });
    assert_eq!([xla, kernels], [[f32::INFINITY; 2]; 2]);
}

#[test]
fn causal_attention_does_not_read_the_unfilled_part_of_a_cache() {
    let cache = values(shape![s = 40, f = 8; f32], Some((8 * 39, f64::NAN)));
    let [xla, kernels] = both(weight(values(shape![1, 8; f32], None)), cache, |cache, query| {
        Attention::new().causal().start(2).forward(query.named(["s", "f"]), cache, cache)
    });
    assert_eq!([not_finite(&xla), not_finite(&kernels)], [vec![0], vec![]]);
}
