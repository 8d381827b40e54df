//! zmlc's CUDA kernels against the portable form on the same platform. Without a card, a simulator runs their PTX.

use zmlc::{
    Arg,
    nn::{RmsNorm, Rope, RopeLayout},
};

use super::{simulator::Simulator, *};
use crate::kernels::ACTIVATIONS;

fn with_kernels(artifact: &Artifact) -> LoadedArtifact {
    if platform_kind() == PlatformKind::Cuda {
        return artifact.load(cpu());
    }
    cpu().register_target::<Simulator>().unwrap();
    let options = zmlc::runtime::internal::imitating(PlatformKind::Cuda, "sm_80");
    artifact.load_with(cpu(), options.bind_op(Simulator))
}

/// How often an entry's first bucket calls the kernels for products, for attention, and for joining attention's parts.
fn launches(artifact: &Artifact, entry: &str) -> [usize; 3] {
    let bucket = artifact.entry(entry).unwrap().buckets().next().unwrap();
    let text = bucket.lowered_stablehlo(PlatformKind::Cuda).unwrap().unwrap();
    let text = String::from_utf8_lossy(&text);
    ["project", "attend", "join"].map(|name| text.matches(&format!(".entry zmlc_{name}")).count())
}

/// The results with the kernels, and those of the portable form.
fn both(
    program: &Program,
    weights: &Weights,
    inputs: &[Array],
    expected: [usize; 3],
) -> [Vec<Vec<f32>>; 2] {
    let [lowered, plain] = [true, false]
        .map(|it| portable(Artifact::builder().kernels(it).entry("f", program).weights(weights)));
    assert_eq!(launches(&lowered, "f"), expected);
    [with_kernels(&lowered), plain.load(cpu())].map(|model| {
        let entry = model.entry("f").unwrap();
        let names = entry.signature().inputs().map(|input| &input.name);
        let results = entry.call(Arg::named(names.zip(inputs))).unwrap();
        results.leaves().into_iter().map(|(_, it)| it.to_vec().unwrap()).collect()
    })
}

fn no_weights() -> Weights {
    Weights::from_arrays(Vec::<(&str, Array)>::new())
}

/// Values that bf16 holds, so that the kernels' rounding changes nothing.
fn narrow_noise(seed: u64, shape: Shape) -> Array {
    noise(seed, shape.with_dtype(DType::BF16)).convert(DType::F32).unwrap()
}

/// Exactly, on any device.
fn times(x: Tensor, matrix: Tensor) -> Tensor {
    (x.unnamed().unsqueeze(1) * matrix.unnamed().convert(DType::F32)).sum(-1)
}

#[test]
fn every_encoding_multiplies_exactly() {
    let sandbox = Sandbox::new();
    let short = |dtype| {
        let matrix = narrow_noise(2, shape![35, 2400; f32]).convert(dtype).unwrap();
        Weights::from_arrays([("it.weight", matrix)])
    };
    let quantized =
        |format| ModelOptions::default().quantize(format).store(&short(DType::F32)).unwrap();
    let all = [
        (blocks::gguf(&sandbox, [19, 2560]), &[1, 2, 8, 11][..]),
        (short(DType::BF16), &[1, 5]),
        (short(DType::F16), &[3]),
        (quantized(Quantization::Q4_0), &[1, 32]),
    ];
    for (weights, counts) in all {
        let layer = |(name, _): (&str, _)| {
            Linear::from_weights(&weights.at(name.trim_end_matches(".weight")))
        };
        let layers = Vec::from_iter(weights.iter().map(|it| layer(it).unwrap()));
        for &tokens in counts {
            let x = narrow_noise(1, shape![tokens, layers[0].weight.dim(1); f32]);
            let forward = |layers: &Vec<Linear>, x: Vec<Tensor>| {
                Vec::from_iter(
                    layers.iter().flat_map(|it| [it.forward(x[0]), times(x[0], it.weight)]),
                )
            };
            let program = trace(&layers, forward, vec![x.shape().clone()]).unwrap();
            let calls = layers.len().div_ceil(zmlc_kernel_abi::BRANCHES);
            let [got, _] = both(&program, &weights, &[x], [calls, 0, 0]);
            for (pair, (name, _)) in got.chunks(2).zip(weights.iter()) {
                assert_near(&pair[0], &pair[1], 1e-5, (name, tokens));
            }
        }
    }
}

#[test]
fn a_product_takes_its_norm_bias_activation_gate_and_residual() {
    let more = [("gelu_tanh", Tensor::gelu_tanh as _), ("quick_gelu", Tensor::quick_gelu as _)];
    for (index, (name, activation)) in ACTIVATIONS.into_iter().chain(more).enumerate() {
        let (tokens, float) = (1 + index % 3, [DType::F32, DType::F16, DType::BF16][index / 2 % 3]);
        let shapes = [
            shape![tokens, 96; f32],
            shape![96; float],
            shape![40, 96; bf16],
            shape![3, 40, 96; bf16],
            shape![40; float],
            shape![tokens, 40; f32],
        ];
        let mut inputs = Vec::from_iter((0..).zip(shapes).map(|(seed, it)| noise(seed, it)));
        inputs[0] = narrow_noise(9, inputs[0].shape().clone());
        // Powers of two, which round nothing.
        let scales = (0..96).map(|at| [0.5, -1.0, 0.25][at % 3]);
        inputs[1] = Array::from_scalars(inputs[1].shape().clone(), scales).unwrap();
        inputs.push(Array::from_scalars(shape![; i32], [index as i32 - 2]).unwrap());
        let forward = |given: Vec<Tensor>| {
            let [x, scales, main, stack, bias, residual, layer] = given[..] else { unreachable!() };
            let factor = stack.dynamic_slice(0, layer, 1).squeeze(0);
            let normed = || RmsNorm::new(scales).forward(x);
            let (x, linear) = (normed(), |matrix| Linear::new(matrix, Some(bias)));
            let fused = activation(linear(main).forward(x)) * linear(factor).forward(x) + residual;
            let plain =
                |matrix| times(Tensor::barrier(normed()), matrix) + bias.convert(DType::F32);
            [fused, activation(plain(main)) * plain(factor) + residual]
        };
        let program = trace_fn(forward, Vec::from_iter(inputs.iter().map(|it| it.shape().clone())));
        let [got, _] = both(&program.unwrap(), &no_weights(), &inputs, [1, 0, 0]);
        assert_near(&got[0], &got[1], 1e-5, name);
    }
}

/// One step of attention on a cache that is full of noise. `places` are a start, or starts, counts and pages.
fn attends(
    [tokens, heads, key_heads, width, cells]: [usize; 5],
    dtype: DType,
    (attention, rope): (Attention<'_>, Option<Rope>),
    places: &[Array],
    joins: usize,
) {
    let forward = |([q, k, v], cache, places): ([Tensor; 3], KvCache, Vec<Tensor>)| {
        let step = match places[..] {
            [starts, counts, pages] => Step::paged(tokens, starts, counts, pages, 16),
            _ => Step::single(tokens, places[0], Tensor::new(tokens as i32)),
        };
        let turned = |x| rope.as_ref().map_or(x, |rope| rope.apply(x, step.positions()));
        let (mixed, cache) = step.attend(&attention, [turned(q * 3), turned(k), v], cache);
        [mixed, cache.keys(), cache.values()].map(|it| it.convert(DType::F32))
    };
    let rows = |seed, heads| noise(seed, shape![s = tokens, h = heads, hd = width; f32]);
    let cache = |seed| {
        let floats = noise(seed, shape![h = key_heads, s = cells, hd = width; dtype]);
        let stored = if dtype == DType::BF16 { DType::U16 } else { dtype };
        Array::from_bytes(floats.shape().with_dtype(stored), floats.bytes().to_vec()).unwrap()
    };
    let inputs =
        [&[rows(0, heads), rows(1, key_heads), rows(2, key_heads), cache(3), cache(4)], places]
            .concat();
    let shapes = Vec::from_iter(inputs.iter().map(|it| it.shape().clone()));
    let cache = KvCache::placeholder(shapes[3].with_dtype(dtype));
    let program =
        trace_fn(forward, ([0, 1, 2].map(|at| shapes[at].clone()), cache, shapes[5..].to_vec()));
    let [got, expected] = both(&program.unwrap(), &no_weights(), &inputs, [0, 1, joins]);
    // A new key that lies between two narrow floats may become either.
    let rounding = if dtype == DType::F32 { 1e-5 } else { 1e-4 };
    // Padding alone gives zeros, from which there is no relative distance.
    for (got, expected) in got.iter().zip(&expected).filter(|it| it.0 != it.1) {
        assert_near(got, expected, rounding + product_error(), (width, dtype, places));
    }
}

#[test]
fn attention_sees_what_the_portable_form_does() {
    let start = |at: i32| [Array::from_scalars(shape![; i32], [at]).unwrap()];
    let (plain, rope) = (Attention::new, || Rope::new(100.0));
    for at in [0, 130, 599] {
        attends([1, 4, 2, 128, 600], DType::F16, (plain(), Some(rope())), &start(at), 1);
    }
    let interleaved = rope().layout(RopeLayout::Interleaved).partial(32);
    attends(
        [1, 2, 2, 80, 40],
        DType::BF16,
        (plain().soft_cap(2.0), Some(interleaved)),
        &start(39),
        0,
    );
    attends([1, 1, 1, 8, 3000], DType::F32, (plain().scale(0.7), None), &start(2500), 0);
    let windowed = || (plain().sliding_window(150), Some(rope().partial(16)));
    attends([3, 2, 1, 256, 400], DType::F32, windowed(), &start(300), 1);
    attends([1, 2, 1, 24, 400], DType::F16, windowed(), &start(151), 0);

    let pages = (0..3 * 20).map(|at| at * 7 % 60);
    let paged = [
        vector(&[300, 0, 17]),
        vector(&[1, 3, 0]),
        Array::from_scalars(shape![3, 20; i32], pages).unwrap(),
    ];
    attends([5, 2, 1, 128, 960], DType::F16, (plain(), Some(rope())), &paged, 1);
    attends([5, 4, 2, 64, 960], DType::BF16, windowed(), &paged, 0);
    // A lone token stores its own keys, unless it is padding.
    for counts in [[1, 0, 0], [0, 0, 1], [0; 3]] {
        let paged = [paged[0].clone(), vector(&counts), paged[2].clone()];
        attends([1, 4, 2, 64, 960], DType::F16, windowed(), &paged, 0);
    }
}

#[test]
fn decoders_take_their_steps_with_the_kernels() {
    let shapes = || ModelOptions::default().lengths([4]).batches([2]);
    let llama = with_model("llama3");
    for (source, options) in [
        (llama.path("model"), shapes().dtype(DType::BF16)),
        (llama.path("model"), shapes().quantize(Quantization::Q4_0)),
        (families::fixture("gemma2"), shapes().cache_dtype(DType::BF16)),
        (families::fixture("mixtral"), shapes().quantize(Quantization::Q8_0)),
    ] {
        let lowered = built(&source, &options, true);
        let [products, attention, _] = launches(&lowered, "generate");
        // Layers share their code, so Llama has four products in a layer and one for its head.
        assert!(attention > 0 && (products == 5 || !source.ends_with("model")), "{products}");
        let (lowered, plain) = (
            generator(&with_kernels(&lowered)),
            generator(&built(&source, &options, false).load(cpu())),
        );
        let (engine, options) =
            (Engine::new(&lowered, &EngineOptions::default()).unwrap(), GenerateOptions::default());
        let options = options.max_tokens(3).log_probs(0);
        let batch = [5, 2].map(|len| (len, engine.submit(&prompt(len), &options).unwrap()));
        let [got, expected] = [&lowered, &plain].map(|it| it.logits(&prompt(5)).unwrap());
        assert_near(&got, &expected, 8.0 * BF16, &source);
        for (len, reply) in batch {
            let mut ids = prompt(len);
            for chosen in reply.filter_map(|piece| piece.unwrap().log_probs) {
                let logits = plain.logits(&ids).unwrap();
                let spread =
                    (logits.iter().map(|it| it * it).sum::<f32>() / logits.len() as f32).sqrt();
                let error = (chosen.log_prob - log_prob(&logits, chosen.id)).abs() / spread;
                assert!(f64::from(error) < 16.0 * BF16, "{source:?} is off by {error}");
                ids.push(chosen.id);
            }
            assert!(ids.len() > len);
        }
    }
}
