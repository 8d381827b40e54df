//! Products in bf16.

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

fn net(precision: Precision) -> (Program, Weights, [Array; 1]) {
    let weights = Weights::from_arrays([
        ("filter", noise(1, shape![48, 32, 3, 3; f32])),
        ("head.weight", noise(2, shape![20, 48; bf16])),
    ]);
    let (net, x) = (Net::from_weights(&weights).unwrap(), noise(3, shape![2, 32, 9, 9; f32]));
    let forward = |net: &Net, x: Tensor| {
        let y = x.conv(net.filter, &Convolution::new().stride(2).precision(precision)).relu();
        let dot = Dot::new().contract(3, 1).precision(precision);
        y.move_axis(1, -1).dot_general(net.head.weight.unnamed().convert(DType::F32), dot)
    };
    (trace(&net, forward, x.shape().clone()).unwrap(), weights, [x])
}

#[test]
fn only_what_may_round_does() {
    let error = |own: Precision, asked: ProductType| {
        let (program, weights, inputs) = net(own);
        let ([_, exact], _) = both_ways(&program, &weights, &inputs);
        let program = program.with_options(CompileOptions::default().precision(asked));
        let bound = program.compile(cpu()).unwrap().bind(&cpu().upload(&weights).unwrap());
        let (got, calls) = profiled(&bound.unwrap(), &inputs);
        let squares = got[0].iter().zip(&exact).map(|(a, b)| [(a - b).powi(2), b * b]);
        let [error, size] = squares.fold([0.0; 2], |[a, b], [c, d]| [a + c, b + d]);
        ((error / size).sqrt(), calls.iter().filter(|it| it.contains("in bf16")).count())
    };
    let (rounded, count) = error(Precision::Default, ProductType::BF16);
    assert!(count == 2 && (3e-4..5e-3).contains(&rounded), "{rounded}, {count}");
    for (error, count) in
        [error(Precision::Default, ProductType::F32), error(Precision::Highest, ProductType::BF16)]
    {
        assert!(count == 0 && error < 1e-6, "{error}, {count}");
    }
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
