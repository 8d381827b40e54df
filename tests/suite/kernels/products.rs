use fastrand::Rng;
use zmlc::{
    nn::{Embedding, LayerNorm, Linear, RmsNorm},
    ops::{Dot, Precision},
    prelude::*,
    runtime::{shapes::Quantization, weights::Storage},
};

use super::{calls_of, noise};
use crate::support::*;

const STORAGES: [(Storage, &str); 5] = [
    (Storage::Dense(DType::F32), "f32"),
    (Storage::Dense(DType::F16), "f16"),
    (Storage::Dense(DType::BF16), "bf16"),
    (Storage::Blocks(Quantization::Q4_0), "q4_0"),
    (Storage::Blocks(Quantization::Q8_0), "q8_0"),
];

/// Random weights of these sizes. Vectors stay floats.
fn weights(storage: Storage, sizes: &[(&str, &[usize])]) -> Weights {
    let array = |(seed, &(name, sizes)): (u64, &(&'_ str, &[usize]))| {
        let values = noise(seed, Shape::new(DType::F32, sizes.iter().copied()));
        let scale = if sizes.len() > 1 { 0.25 } else { 1.0 };
        let scaled = values.scalars().map(|value| value.to_f64() * scale);
        (name.to_owned(), Array::from_scalars(values.shape().clone(), scaled).unwrap())
    };
    let stored = |shape: &Shape| shape.rank() > 1 || matches!(storage, Storage::Dense(_));
    let weights = Weights::from_arrays((100..).zip(sizes).map(array));
    weights.stored_as(|_, shape, _| stored(shape).then_some(storage)).unwrap()
}

fn tensor(weights: &Weights, name: &str) -> Tensor {
    Tensor::load(&weights.at(name), &()).unwrap()
}

/// Values that rounding to 8 bits leaves alone, along any axis: all have the same magnitude.
fn signs(shape: Shape) -> Array {
    let values = noise(7, shape.clone());
    Array::from_scalars(shape, values.scalars().map(|value| value.to_f64().signum())).unwrap()
}

#[test]
fn every_storage_gets_a_kernel_however_the_product_is_written() {
    for (storage, name) in STORAGES {
        let weights = weights(storage, &[("w", &[19, 64]), ("b", &[19])]);
        let (w, b) = (tensor(&weights, "w").named(["out", "d"]), tensor(&weights, "b"));
        let inputs = [
            shape![d = 64; f32],
            shape![b = 2, s = 9, d = 64; f32],
            shape![d = 64, s = 5; f32],
            shape![0, 64; f32],
        ];
        let calls = calls_of(&weights, &inputs.map(signs), 1e-5, |x| {
            let (layer, wide) = (Linear::new(w, Some(b)), w.convert(DType::F32));
            let products = [wide.dot(x[0], "d"), wide.dot(x[1], "d"), (-x[2]).dot(wide, "d")];
            let layers =
                [layer.forward(x[1]).relu(), layer.forward_along(x[2], "d"), layer.forward(x[3])];
            [products, layers].concat()
        });
        let matmul = format!("matmul {name}[19, 64]");
        assert_eq!(calls, [format!("1 x {matmul} + bias relu"), format!("4 x {matmul}")]);
    }
}

#[test]
fn narrow_activations_are_multiplied_in_f32() {
    for dtype in [DType::F16, DType::BF16] {
        for (storage, name) in [(Storage::Dense(dtype), dtype.name()), STORAGES[4]] {
            let weights = weights(storage, &[("w", &[5, 32])]);
            let layer = Linear::new(tensor(&weights, "w"), None);
            // Two steps of bf16, at these magnitudes.
            let calls = calls_of(&weights, &[signs(shape![3, 32; dtype])], 0.02, |x| {
                vec![layer.forward(x[0])]
            });
            assert_eq!(calls, [format!("1 x matmul {name}[5, 32]")]);
        }
    }
}

#[test]
fn a_precise_product_never_rounds_its_input() {
    let weights = weights(STORAGES[3].0, &[("w", &[5, 32])]);
    let dot = Dot::new().contract(0, 1).precision(Precision::Highest);
    let product = |x: Vec<Tensor>| vec![x[0].dot_general(tensor(&weights, "w"), dot)];
    assert_eq!(calls_of(&weights, &[noise(0, shape![32; f32])], 0.0, product), [""; 0]);
}

#[test]
fn a_gated_block_with_its_norm_and_residual_is_one_call() {
    let sizes: [(_, &[_]); 5] = [
        ("norm", &[24]),
        ("shift", &[24]),
        ("gate", &[40, 24]),
        ("up", &[40, 24]),
        ("down", &[24, 40]),
    ];
    let weights = weights(STORAGES[2].0, &sizes);
    let linear = |name, x| Linear::new(tensor(&weights, name), None).forward(x);
    let (scale, shift) = (tensor(&weights, "norm"), tensor(&weights, "shift"));
    for tokens in [1, 300] {
        let calls = calls_of(&weights, &[noise(0, shape![tokens, 24; f32])], 2e-5, |x| {
            let normed = RmsNorm::new(scale).forward(x[0]);
            let y =
                x[0] + linear("down", linear("up", normed) * linear("gate", normed).gelu_tanh());
            vec![LayerNorm::new(scale, Some(shift)).forward(y)]
        });
        let block = "1 x rms_norm, matmul bf16[40, 24] gelu_tanh * bf16[40, 24], matmul bf16[24, 40] + residual";
        assert_eq!(calls, ["1 x layer_norm", block]);
    }
}

#[test]
fn a_chain_follows_reshapes_between_its_products() {
    let weights = weights(STORAGES[0].0, &[("a", &[16, 16]), ("b", &[48, 32])]);
    let linear = |name, x| Linear::new(tensor(&weights, name), None).forward(x);
    let calls = calls_of(&weights, &[noise(0, shape![6, 16; f32])], 1e-5, |x| {
        let merged = linear("b", linear("a", x[0]).reshape([3, 32]));
        vec![linear("a", linear("a", merged.reshape([9, 16])))]
    });
    assert_eq!(calls, ["1 x matmul f32[16, 16], and a chain of 3 more"]);
}

#[test]
fn stacked_layers_are_read_where_they_lie() {
    for (storage, name) in STORAGES {
        let weights = weights(storage, &[("w", &[3, 19, 32])]);
        let stack = tensor(&weights, "w");
        let calls = calls_of(&weights, &[signs(shape![2, 32; f32]), Array::scalar(9)], 1e-5, |x| {
            let apply = |w: Tensor| Linear::new(w, None).forward(x[0]);
            let looped = scan((), &stack, 0, |(), &w| ((), apply(w))).1;
            vec![
                looped,
                apply(stack.at(0, 1)).relu(),
                apply(stack.dynamic_slice(0, x[1], 1).squeeze(0)),
            ]
        });
        let matrix = format!("{name}[19, 32]");
        assert_eq!(
            calls,
            [format!("1 x matmul {matrix} relu and {matrix}"), format!("3 x matmul {matrix}")]
        );
    }
}

#[test]
fn embeddings_read_the_same_rows() {
    for (storage, name) in STORAGES {
        let weights = weights(storage, &[("w", &[37, 64])]);
        let table = Embedding::new(tensor(&weights, "w"));
        let ids = [
            Array::new(shape![2, 4; i32], &[0, 15, 16, 36, 35, -1, -37, -20]).unwrap(),
            vector(&[33i64, 36, 1, -2]),
            Array::scalar(20u8),
        ];
        let calls = calls_of(&weights, &ids, 0.0, |ids| {
            ids.into_iter().map(|ids| table.forward(ids)).collect()
        });
        assert_eq!(calls, [format!("1 x embedding {name}[37, 64] and 2 more")]);
    }
}

#[test]
fn quantized_weights_of_any_rank_decode_to_their_values() {
    for (storage, _) in &STORAGES[3..] {
        for sizes in [&[64][..], &[17, 32], &[2, 3, 5, 64], &[0, 32]] {
            let plain = Weights::from_arrays([(
                "w",
                noise(0, Shape::new(DType::F32, sizes.iter().copied())),
            )]);
            let weights = plain.stored_as(|_, _, _| Some(*storage)).unwrap();
            let program = trace_fn(|()| tensor(&weights, "w"), ()).unwrap().compile(cpu()).unwrap();
            let got = program.bind(&cpu().upload(&weights).unwrap()).unwrap().call(()).unwrap();
            assert_eq!(
                got.to_vec::<f32>().unwrap(),
                weights.read("w").unwrap().to_vec::<f32>().unwrap()
            );
        }
    }
}

/// Fusion must survive any sharing of values between products, norms and results.
#[test]
fn random_graphs_fuse_without_changing_their_results() {
    let weights = weights(STORAGES[0].0, &[("a", &[16, 16]), ("b", &[16, 16]), ("v", &[16])]);
    let [a, b, v] = ["a", "b", "v"].map(|name| tensor(&weights, name));
    let mut seen = String::new();
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let shape = [shape![16; f32], shape![6, 16; f32]][rng.usize(..2)].clone();
        let graph = |mut values: Vec<Tensor>| {
            for _ in 0..24 {
                let mut recent = || values[values.len() - 1 - rng.usize(..values.len().min(3))];
                let (x, y) = (recent(), recent());
                let mut linear =
                    |x| Linear::new([a, b][rng.usize(..2)], rng.bool().then_some(v)).forward(x);
                let products = [linear(x), linear(x)];
                values.push(match rng.usize(..12) {
                    0..4 => products[0],
                    4 => products[0].silu() * products[1],
                    5 => products[0] + products[1],
                    6 => x + y,
                    7 => x * y.tanh(),
                    8 => [Tensor::relu, Tensor::gelu, Tensor::quick_gelu][rng.usize(..3)](x),
                    9 => RmsNorm::new(v).with_eps(0.1).forward(x),
                    10 => LayerNorm::new(v, Some(v)).with_eps(0.1).forward(x),
                    _ => (x.split_axis(-1, [("p", 4), ("q", 4)]) + v.slice(0, ..4))
                        .reshape(x.shape().dims()),
                });
            }
            let last = values.pop();
            values.into_iter().filter(|_| rng.usize(..6) == 0).chain(last).collect()
        };
        println!("seed {seed}");
        seen += &calls_of(&weights, &[noise(seed, shape)], 1e-4, graph).join("\n");
    }
    for fusion in [
        "norm, matmul",
        " and f32",
        " * f32",
        "+ residual",
        "+ bias",
        "gelu",
        "], matmul",
        "a chain of",
    ] {
        assert!(seen.contains(fusion), "no graph had {fusion:?}");
    }
}
