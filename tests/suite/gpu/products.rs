//! Products of many tokens: with packed matrices, with experts, and in fewer bits.

use zmlc::{CompileOptions, nn::Experts, runtime::ProductType};

use super::{cuda::*, *};

/// With the weights rounded to bf16.
const ROUNDED: f64 = 1.5 * BF16;

fn form(program: &Program, weights: &Weights) -> (Artifact, String) {
    let artifact = portable(Artifact::builder().entry("f", program).weights(weights));
    let bucket = artifact.entry("f").unwrap().buckets().next().unwrap();
    let text = bucket.lowered_stablehlo(PlatformKind::Rocm).unwrap().unwrap();
    let text = String::from_utf8_lossy(&text).into_owned();
    (artifact, text)
}

#[test]
fn many_tokens_multiply_every_block_format_where_it_lies() {
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let dense = Weights::from_arrays([("it.weight", noise(2, shape![130, 96; f32]))]);
    let short = ModelOptions::default().quantize(Quantization::Q4_0).store(&dense).unwrap();
    for (weights, counts) in [
        (blocks::gguf(&sandbox, [19, 1280]), [33, 140]),
        (blocks::gguf(&other, [19, 384]), [33, 40]),
        (short, [64, 300]),
    ] {
        let names = weights.iter().map(|it| it.0.trim_end_matches(".weight"));
        let layers = Vec::from_iter(names.map(|it| Linear::from_weights(&weights.at(it)).unwrap()));
        for tokens in counts {
            let x = narrow_noise(1, shape![tokens, layers[0].weight.dim(1); f32]);
            let forward = |layers: &Vec<Linear>, x| {
                Vec::from_iter(layers.iter().flat_map(|it| [it.forward(x), times(x, it.weight)]))
            };
            let program = trace(&layers, forward, x.shape().clone()).unwrap();
            let [got, _] = both(&program, &weights, &[x], &vec!["tiled"; layers.len()].join(" "));
            for (pair, (name, _)) in got.chunks(2).zip(weights.iter()) {
                assert_near(&pair[0], &pair[1], ROUNDED, (name, tokens));
            }
        }
    }
}

#[test]
fn blocks_of_codes_stay_packed() {
    for (index, (bits, block)) in
        [(4, 32), (4, 16), (8, 128), (2, 64), (4, 128), (8, 16)].into_iter().enumerate()
    {
        let (tokens, blocks, float) =
            ([1, 70][index % 2], 1152 / block, [DType::F32, DType::F16][index / 3]);
        let bytes = |shape: Shape| {
            Array::from_bytes(
                shape.clone(),
                Vec::from_iter((0..shape.len()).map(|at| (at * at / 7) as u8)),
            )
            .unwrap()
        };
        let mut inputs = vec![
            narrow_noise(0, shape![tokens, 1152; f32]).convert(float).unwrap(),
            bytes(shape![21, blocks, block * bits / 8; u8]),
            noise(1, shape![21, blocks; float]),
        ];
        inputs.extend(
            [
                None,
                Some(bytes(shape![21, (blocks * bits).div_ceil(8); u8])),
                Some(noise(2, shape![21, blocks; float])),
            ][index % 3]
                .clone(),
        );
        let forward = |given: Vec<Tensor>| {
            let matrix = given[1].dequantize_blocks(bits, given[2], given.get(3).copied());
            Linear::new(matrix, None).forward(given[0]).convert(DType::F32)
        };
        let program =
            trace_fn(forward, Vec::from_iter(inputs.iter().map(|it| it.shape().clone()))).unwrap();
        let [got, expected] = both(&program, &no_weights(), &inputs, "tiled");
        assert_near(&got[0], &expected[0], ROUNDED + product_error(), (bits, block));
    }
}

#[test]
fn experts_are_three_grouped_products() {
    let stacks = [("gate_proj", [64, 96]), ("up_proj", [64, 96]), ("down_proj", [40, 64])];
    let dense =
        Weights::from_arrays((0..).zip(stacks).map(|(seed, (name, [rows, columns]))| {
            (name, noise(seed, shape![5, rows, columns; f32]))
        }));
    let stored = |storage| dense.stored_as(move |_, _, _| Some(storage)).unwrap();
    use zmlc::runtime::weights::Storage::{Blocks, Dense};
    for (storage, tokens) in [
        (Dense(DType::BF16), 3),
        (Dense(DType::F16), 50),
        (Blocks(Quantization::Q4_0), 200),
        (Blocks(Quantization::Q8_0), 9),
    ] {
        let weights = stored(storage);
        let experts = Experts::from_weights(&weights).unwrap().with_activation(|x| x.sin());
        // One expert is never chosen, and another mostly.
        let choices = Array::from_scalars(
            shape![tokens, 2; i32],
            (0..2 * tokens).map(|at| [4, 0, 4, 3, 4, 1, 4][at % 7]),
        )
        .unwrap();
        let inputs =
            [narrow_noise(7, shape![tokens, 96; f32]), choices, noise(8, shape![tokens, 2; f32])];
        let forward = |experts: &Experts, [x, choices, weights]: [Tensor; 3]| {
            experts.forward(x / 4, choices, weights)
        };
        let program =
            trace(&experts, forward, inputs.each_ref().map(|it| it.shape().clone())).unwrap();
        // The first two are one kernel.
        let [got, expected] = both(&program, &weights, &inputs, "grouped grouped");
        assert_near(&got[0], &expected[0], 2.0 * ROUNDED + product_error(), (storage, tokens));
    }
}

fn mlp(dtype: DType) -> (Program, Weights, Array) {
    let shapes = [("0.weight", shape![512, 64; dtype]), ("1.weight", shape![528, 512; dtype])];
    let weights = Weights::from_arrays(
        (0..).zip(shapes).map(|(seed, (name, shape))| (name, noise(seed, shape))),
    );
    let forward = |[up, down]: &[Linear; 2], x| down.forward(up.forward(x).relu());
    let layers = [0, 1].map(|at| Linear::from_weights(&weights.at(at)).unwrap());
    (trace(&layers, forward, shape![40, 64; f32]).unwrap(), weights, noise(5, shape![40, 64; f32]))
}

#[test]
fn values_between_layers_are_narrow_and_the_last_scores_are_not() {
    let (program, weights, x) = mlp(DType::BF16);
    let (artifact, text) = form(&program, &weights);
    let dots = Vec::from_iter(text.lines().filter(|it| it.contains("dot_general")));
    assert!(
        dots[0].contains("-> tensor<40x512xbf16>") && dots[1].contains("-> tensor<40x528xf32>"),
        "{dots:?}"
    );
    let plain = portable(Artifact::builder().kernels(false).entry("f", &program).weights(&weights));
    let [got, expected] = [as_on_a_gpu(&artifact, cpu()), plain.load(cpu())]
        .map(|it| results(&it, std::slice::from_ref(&x)));
    assert_near(&got[0], &expected[0], 2.0 * BF16, "an MLP");
}

#[test]
fn a_precision_rounds_the_weights_once_as_they_are_bound() {
    let (program, weights, x) = mlp(DType::F32);
    let plain = portable(Artifact::builder().kernels(false).entry("f", &program).weights(&weights));
    let expected = results(&plain.load(cpu()), std::slice::from_ref(&x));
    for (precision, taken, share) in [
        (ProductType::BF16, "512x64xbf16", 2.0 * BF16),
        (ProductType::F16, "512x64xf16", BF16 / 4.0),
        (ProductType::Fp8, "512x64xui8", 0.05),
    ] {
        let (artifact, text) = form(
            &program.clone().with_options(CompileOptions::default().precision(precision)),
            &weights,
        );
        let main = text.lines().find(|it| it.contains("function_type")).unwrap();
        assert!(main.contains(taken) && !main.contains("512x64xf32"), "{main}");
        let got = results(&as_on_a_gpu(&artifact, cpu()), std::slice::from_ref(&x));
        assert_near(&got[0], &expected[0], share + product_error(), precision);
    }
}

/// Times an identity, the weights come back as they were rounded.
#[test]
fn weights_are_rounded_to_the_nearest_fp8() {
    let values = (0..512 * 32).map(|at| {
        if at % 32 == 0 { 448.0 } else { (at % 61 - 30) as f64 * 2f64.powi(at / 32 % 17 - 13) }
    });
    let matrix = Array::from_scalars(shape![512, 32; f32], values).unwrap();
    let weights = Weights::from_arrays([("weight", matrix.clone())]);
    let forward = |layer: &Linear, x: Tensor| {
        let y = layer.forward(x);
        (y, y.matmul(y.swap_axes(0, 1)))
    };
    let program =
        trace(&Linear::from_weights(&weights).unwrap(), forward, shape![32, 32; f32]).unwrap();
    let (artifact, _) = form(
        &program.with_options(CompileOptions::default().precision(ProductType::Fp8)),
        &weights,
    );
    let eye = Array::from_scalars(
        shape![32, 32; f32],
        (0..32 * 32).map(|at| if at % 33 == 0 { 448 } else { 0 }),
    )
    .unwrap();
    let got = results(&as_on_a_gpu(&artifact, cpu()), &[eye]).remove(0);
    let expected: Vec<f32> =
        matrix.convert(DType::F8E4M3FN).unwrap().convert(DType::F32).unwrap().to_vec().unwrap();
    assert_eq!(
        got,
        Vec::from_iter((0..32 * 512).map(|at| 448.0 * expected[at % 512 * 32 + at / 512]))
    );
}

#[test]
fn a_large_products_gelu_is_exact() {
    for dtype in [DType::F16, DType::BF16] {
        let inputs = [
            noise(0, shape![1, 4099, 24; dtype]),
            noise(1, shape![72, 24; dtype]),
            noise(2, shape![72; dtype]),
        ];
        let forward = |given: [Tensor; 3]| {
            // Quarters, whose sums need no rounding.
            let [x, matrix, bias] = given.map(|it| (it * 2).round() / 4);
            Linear::new(matrix, Some(bias)).forward(x).gelu().convert(DType::F32)
        };
        let program = trace_fn(forward, inputs.each_ref().map(|it| it.shape().clone())).unwrap();
        let [got, expected] = both(&program, &no_weights(), &inputs, "gelu");
        assert_near(&got[0], &expected[0], BF16 / 16.0, dtype);
    }
}
