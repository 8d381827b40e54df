//! zmlc's CUDA kernels against the portable form on the same platform. Without a card, a simulator runs their PTX.

use zmlc::{Arg, nn::RmsNorm};

use super::{simulator::Simulator, *};
use crate::kernels::ACTIVATIONS;

pub fn simulated(artifact: &Artifact, platform: &Platform, simulator: Simulator) -> LoadedArtifact {
    platform.register_target::<Simulator>().unwrap();
    let options = zmlc::runtime::internal::imitating(PlatformKind::Cuda, "sm_80");
    artifact.load_with(platform, options.bind_op(simulator))
}

/// The PTX of each kernel in a bucket.
pub fn kernels_of(bucket: zmlc::runtime::artifact::Bucket<'_>) -> Vec<String> {
    let text = bucket.lowered_stablehlo(PlatformKind::Cuda).unwrap().unwrap_or_default();
    let text = String::from_utf8_lossy(&text).replace("\\0A", "\n").replace("\\22", "\"");
    let each = text.split("kernel_data = \"").skip(1);
    each.map(|it| it.split_once("\", kernel_type").unwrap().0.to_owned()).collect()
}

/// The kinds of the kernels in an entry's first bucket, in the order of the alphabet.
pub fn launches(artifact: &Artifact, entry: &str) -> String {
    let kernels = kernels_of(artifact.entry(entry).unwrap().buckets().next().unwrap());
    let mut kinds = Vec::from_iter(
        kernels.iter().flat_map(|it| it.split_once(".entry zmlc_")?.1.split(['_', '(']).next()),
    );
    kinds.sort();
    kinds.join(" ")
}

/// Fails unless the kernels passed their trial, since the plain form would else take their place in silence.
pub fn trusted(artifact: &Artifact) -> LoadedArtifact {
    trusted_on(artifact, cpu())
}

pub fn trusted_on(artifact: &Artifact, platform: &Platform) -> LoadedArtifact {
    let model = match platform.kind() {
        PlatformKind::Cuda => artifact.load(platform),
        _ => simulated(artifact, platform, Simulator::default()),
    };
    assert!(zmlc::runtime::internal::trusts_kernels(&model), "the kernels failed their trial");
    model
}

/// The results with the kernels, and those of the portable form.
pub fn both(
    program: &Program,
    weights: &Weights,
    inputs: &[Array],
    expected: &str,
) -> [Vec<Vec<f32>>; 2] {
    let [lowered, plain] = [true, false]
        .map(|it| portable(Artifact::builder().kernels(it).entry("f", program).weights(weights)));
    assert_eq!(launches(&lowered, "f"), expected);
    [trusted(&lowered), plain.load(cpu())].map(|model| results(&model, inputs))
}

pub fn results(model: &LoadedArtifact, inputs: &[Array]) -> Vec<Vec<f32>> {
    let entry = model.entry("f").unwrap();
    let names = entry.signature().inputs().map(|input| &input.name);
    let results = entry.call(Arg::named(names.zip(inputs))).unwrap();
    results.leaves().into_iter().map(|(_, it)| it.to_vec().unwrap()).collect()
}

pub fn no_weights() -> Weights {
    Weights::from_arrays(Vec::<(&str, Array)>::new())
}

/// Values that bf16 holds, so that the kernels' rounding changes nothing.
pub fn narrow_noise(seed: u64, shape: Shape) -> Array {
    noise(seed, shape.with_dtype(DType::BF16)).convert(DType::F32).unwrap()
}

/// Exactly, on any device.
pub fn times(x: Tensor, matrix: Tensor) -> Tensor {
    (x.unnamed().unsqueeze(1) * matrix.unnamed().convert(DType::F32)).sum(-1)
}

#[test]
fn every_encoding_multiplies_exactly() {
    let (sandbox, other) = (Sandbox::new(), Sandbox::new());
    let short = |dtype| {
        let matrix = narrow_noise(2, shape![35, 2400; f32]).convert(dtype).unwrap();
        Weights::from_arrays([("it.weight", matrix)])
    };
    let quantized =
        |format| ModelOptions::default().quantize(format).store(&short(DType::F32)).unwrap();
    let all = [
        (blocks::gguf(&sandbox, [19, 2560]), &[1, 2, 8, 11][..]),
        // A warp's last turn ends early, after blocks of several runs.
        (blocks::gguf(&other, [19, 384]), &[1, 3]),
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
            let [got, _] = both(&program, &weights, &[x], &vec!["project"; calls].join(" "));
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
        let [got, _] = both(&program.unwrap(), &no_weights(), &inputs, "project");
        assert_near(&got[0], &got[1], 1e-5, name);
    }
}

#[test]
fn decoders_take_their_steps_with_the_kernels() {
    let shapes = || ModelOptions::default().lengths([4]).batches([2]);
    let (llama, wide) = (with_model("llama3"), crate::models::wide("llama"));
    for (source, options) in [
        (llama.path("model"), shapes().dtype(DType::BF16)),
        (llama.path("model"), shapes().quantize(Quantization::Q4_0)),
        (families::fixture("gemma2"), shapes().cache_dtype(DType::BF16)),
        (wide.path("model"), shapes().dtype(DType::BF16).cache_dtype(DType::F8E4M3FN)),
        (families::fixture("mixtral"), shapes().quantize(Quantization::Q8_0)),
    ] {
        let lowered = built(&source, &options, true);
        let [products, attention] =
            ["project", "flash"].map(|it| launches(&lowered, "generate").matches(it).count());
        // Layers share their code, so Llama has four products in a layer and one for its head.
        assert!(attention > 0 && (products == 5 || !source.ends_with("model")), "{products}");
        let (lowered, plain) = (
            generator(&trusted(&lowered)),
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
