//! Products in narrower types than the model's own.

use zmlc::{
    ProductType,
    ops::{Convolution, Dot, Precision},
};

use super::*;

#[derive(Module)]
struct Net {
    filter: Tensor,
    head: nn::Linear,
}

impl Net {
    fn forward(&self, x: Tensor, precision: Precision) -> Tensor {
        let y = x.conv(self.filter, &Convolution::new().stride(2).precision(precision)).relu();
        let dot = Dot::new().contract(3, 1).precision(precision);
        y.move_axis(1, -1).dot_general(self.head.weight.unnamed().convert(DType::F32), dot)
    }
}

fn net(precision: Precision) -> (Program, Weights, [Array; 1]) {
    let weights = Weights::from_arrays([
        ("filter", noise(1, shape![48, 32, 3, 3; f32])),
        ("head.weight", noise(2, shape![100, 48; bf16])),
    ]);
    let (net, x) = (Net::from_weights(&weights).unwrap(), noise(3, shape![2, 32, 9, 9; f32]));
    let forward = |net: &Net, x| net.forward(x, precision);
    (trace(&net, forward, x.shape().clone()).unwrap(), weights, [x])
}

/// As a share of the length of `exact`.
fn distance(got: &[f32], exact: &[f32]) -> f32 {
    let squares = got.iter().zip(exact).map(|(a, b)| [(a - b).powi(2), b * b]);
    let [error, size] = squares.fold([0.0; 2], |[a, b], [c, d]| [a + c, b + d]);
    (error / size).sqrt()
}

/// How far its result is from that without kernels, and its kernel calls.
fn error(
    (program, weights, inputs): (Program, Weights, [Array; 1]),
    asked: ProductType,
) -> (f32, Vec<String>) {
    let ([_, exact], _) = both_ways(&program, &weights, &inputs);
    let program = program.with_options(CompileOptions::default().precision(asked));
    let bound = program.compile(cpu()).unwrap().bind(&cpu().upload(&weights).unwrap());
    let (got, calls) = profiled(&bound.unwrap(), &inputs);
    (distance(&got[0], &exact), calls)
}

fn count(calls: &[String], part: &str) -> usize {
    calls.iter().filter(|it| it.contains(part)).count()
}

#[test]
fn only_what_may_round_does() {
    for (asked, name, errors) in
        [(ProductType::BF16, "in bf16", 3e-4..5e-3), (ProductType::Int8, " i8[", 2e-3..2e-2)]
    {
        let (rounded, calls) = error(net(Precision::Default), asked);
        assert!(count(&calls, name) == 2 && errors.contains(&rounded), "{rounded}, {calls:?}");
        for (own, asked) in [(Precision::Default, ProductType::Auto), (Precision::Highest, asked)] {
            let (error, calls) = error(net(own), asked);
            assert!(count(&calls, name) == 0 && error < 1e-6, "{error}, {calls:?}");
        }
    }
}

fn layer(
    dtype: DType,
    x: Array,
    forward: fn(&nn::Linear, Tensor) -> Tensor,
) -> (Program, Weights, [Array; 1]) {
    let weights = Weights::from_arrays([("weight", noise(1, Shape::new(dtype, [128, 64])))]);
    let layer = nn::Linear::from_weights(&weights).unwrap();
    (trace(&layer, forward, x.shape().clone()).unwrap(), weights, [x])
}

#[test]
fn what_only_bf16_filters_read_is_stored_in_bf16() {
    for is_shared in [false, true] {
        let x = [noise(1, shape![2, 32, 9, 9; f32])];
        let program = traced(&x, |x| {
            let layer = |x: Tensor, seed, taps| {
                x.conv(
                    Tensor::constant(&noise(seed, shape![32, 32, taps, taps; f32])),
                    &Convolution::new().stride(taps),
                )
            };
            let y = layer(x[0], 2, 1).relu();
            vec![
                layer(y, 3, 2)
                    + if is_shared { y.sum([0, 1, 2, 3]) * 1e-3 } else { layer(y, 4, 2) },
            ]
        });
        let (error, calls) = error((program, no_weights(), x), ProductType::BF16);
        assert_eq!(
            [count(&calls, "to bf16"), count(&calls, "from bf16")],
            if is_shared { [0, 0] } else { [1, 2] },
            "{calls:?}"
        );
        assert!((3e-4..5e-3).contains(&error), "{error}");
    }
}

#[test]
fn attention_rounds_unless_a_product_has_a_precision_of_its_own() {
    for (precision, rounds) in [(Precision::Default, 1), (Precision::Highest, 0)] {
        let x = [noise(1, shape![3, 4, 70, 32; f32])];
        let program = traced(&x, |x| {
            let [q, k, v] = [0, 1, 2].map(|at| x[0].at(0, at));
            let scores =
                q.dot_general(k, Dot::new().batch(0, 0).contract(2, 2).precision(precision));
            vec![(scores / 4).softmax(2).matmul(v)]
        });
        let (error, calls) = error((program, no_weights(), x), ProductType::BF16);
        assert!(
            count(&calls, "70 by 70 in bf16") == rounds && error < [1e-6, 5e-3][rounds],
            "{error}, {calls:?}"
        );
    }
}

#[test]
fn in_int8_each_token_has_its_own_range() {
    let values = noise(2, shape![40, 64; f32]).to_vec::<f32>().unwrap();
    let values = values
        .iter()
        .enumerate()
        .map(|(at, &x)| f64::from(x) * [1e-12, 0.0, 1e12, 1.0][at / 64 % 4]);
    let x = Array::from_scalars(shape![40, 64; f32], values).unwrap();
    let by_size = |layer: &nn::Linear, x: Tensor| {
        layer.forward(x).unnamed() / (x.abs().max(1).unsqueeze(1) + 1e-30)
    };
    let (error, calls) = error(layer(DType::F32, x, by_size), ProductType::Int8);
    assert!(count(&calls, "matmul i8[128, 64]") == 1 && error < 1e-2, "{error}, {calls:?}");
}

#[test]
fn in_f16_a_few_tokens_read_half_the_bytes() {
    let (error, calls) = error(
        layer(DType::F32, noise(2, shape![2, 64; f32]), nn::Linear::forward),
        ProductType::F16,
    );
    assert!(
        calls == ["1 x matmul f16[128, 64]"] && (1e-5..5e-4).contains(&error),
        "{error}, {calls:?}"
    );
}

#[test]
fn a_decoder_in_bf16_reads_only_its_prompts_in_that() {
    let decode = |layer: &nn::Linear, x: Tensor| {
        let y = layer.forward(x).unnamed();
        nn::KvCache::zeros(shape![64, 128; f32]).update(0, Tensor::new(3), y, y).keys()
    };
    for (dtype, tokens, asked, rounds) in [
        (DType::BF16, 32, ProductType::Auto, true),
        (DType::BF16, 16, ProductType::Auto, false),
        (DType::BF16, 32, ProductType::F32, false),
        (DType::F16, 32, ProductType::Auto, false),
    ] {
        let (error, calls) = error(layer(dtype, noise(2, shape![tokens, 64; f32]), decode), asked);
        assert_eq!(count(&calls, "in bf16"), usize::from(rounds), "{calls:?}");
        assert!(error < if rounds { 5e-3 } else { 1e-6 }, "{error}");
    }
}

#[test]
fn calibration_gives_every_bucket_the_ranges_of_all_examples() {
    let (program, weights, [x]) = net(Precision::Default);
    let ([_, exact], _) = both_ways(&program, &weights, std::slice::from_ref(&x));
    let net = Net::from_weights(&weights).unwrap();
    let other =
        trace(&net, |net, x| net.forward(x, Precision::Default), shape![3, 32, 5, 5; f32]).unwrap();
    let build = |examples: Array| {
        let mut builder = Artifact::builder();
        builder.buckets("main", [&program, &other]).weights(&weights).precision(ProductType::Int8);
        builder.calibrate(&Weights::from_arrays([("any", examples)])).platform(cpu()).build()
    };
    // Seven examples for calls of three, of which only the last has this size.
    let examples = |size: f64| {
        let values = noise(5, shape![7, 32, 5, 5; f32]).to_vec::<f32>().unwrap();
        let values = values
            .iter()
            .enumerate()
            .map(|(at, &x)| f64::from(x) * if at / 800 == 6 { size } else { 0.1 });
        Array::from_scalars(shape![7, 32, 5, 5; f32], values).unwrap()
    };
    for (size, errors) in [(1.0, 2e-3..5e-2), (0.1, 0.5..1.0)] {
        let main = build(examples(size))
            .unwrap()
            .load(cpu())
            .entry_for("main", &[x.shape().clone()])
            .unwrap();
        let (got, calls) = profiled(&main, std::slice::from_ref(&x));
        let error = distance(&got[0], &exact);
        assert!(errors.contains(&error) && count(&calls, " x max [") == 0, "{error}, {calls:?}");
    }
    assert_error(build(examples(f64::NAN)), "is not finite");
    assert_error(
        build(noise(1, shape![7, 32, 5, 6; f32])),
        "holds no examples of a program's inputs",
    );
}

#[test]
fn check_takes_the_tolerance_of_an_artifacts_precision() {
    let (sandbox, weights) =
        (Sandbox::new(), Weights::from_arrays([("weight", noise(1, shape![64, 64; f32]))]));
    let layer = nn::Linear::from_weights(&weights).unwrap();
    let program = trace(&layer, nn::Linear::forward, shape![8, 64; f32]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("main", &program).weights(&weights).precision(ProductType::BF16);
    builder.platform(cpu()).write(sandbox.path("m.zmlc")).unwrap();
    assert!(
        sandbox.zmlc("check m.zmlc").succeeds().out.contains("in bf16, with a tolerance of 0.1")
    );
    sandbox.zmlc("check m.zmlc --tolerance 0.0001").fails(&["differs from its plain form"]);
    sandbox.zmlc("compile m.zmlc -o n.zmlc --precision f32").fails(&["--precision does not apply"]);
}
