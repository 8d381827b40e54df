//! What each kind of op becomes on one device of several.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use zmlc::{
    PlatformKind,
    custom::{CustomOp, In, OpError, Out, Taps},
    models::{ModelOptions, add_model},
    ops::{Apply, Convolution, Triangle, Window, cond, scan, while_loop},
    text::{GenerateOptions, Generator},
};

use super::*;
use crate::models::wide;

fn ids(x: Tensor) -> Tensor {
    (x * 90).convert(DType::I32)
}

type Function = fn(Tensor) -> Tensor;

/// Each takes `[b, c, t]`, and comes with the axes along which it needs no other device.
const OPS: [(Function, &str); 26] = [
    (|x| x.rfft("t").abs(), "bc"),
    (|x| x.rfft("b").abs(), "ct"),
    (|x| x.rfft("t").irfft("t", 8), "bc"),
    (|x| x.fft(["c", "t"]).ifft("b").abs(), ""),
    (|x| x.rfft(["b", "t"]).irfft(["b", "t"], 8), "c"),
    (|x| x.sort("t").top_k("t", 3).0, "bc"),
    (
        |x| {
            (x.unnamed().slice(2, ..4) + Tensor::eye(shape![4, 4; f32]))
                .cholesky([1, 2])
                .triangular_solve(x.unnamed(), &Triangle::lower())
                .named(["b", "c", "t"])
        },
        "b",
    ),
    (|x| x.softmax("c") + x.sum("b") - x.max("t"), ""),
    (|x| x.cumsum("t").reverse("c"), "b"),
    (|x| x.pad("t", 1, -1, 0.5).slice("c", 1..), "b"),
    (|x| Tensor::concat([x, -x], "c").argmax("c").convert(DType::F32), "bt"),
    (|x| x.unnamed().reshape([2, 8, 8]).swap_axes(0, 2).reshape([16, 8]), ""),
    (|x| x.bitcast(DType::U8).convert(DType::F32), "bct"),
    (|x| x.unnamed().matmul(x.unnamed().swap_axes(1, 2)).named(["b", "_", "_"]), "b"),
    (|x| x.unnamed().conv(x.unnamed().slice(2, ..3), &Convolution::new().pad(1)), ""),
    (|x| x.max_pool("t", [Window::new(3).stride(2)]), "bc"),
    (|x| x.take("t", Tensor::new([7, -1, 0, 99, 3])), "bc"),
    (|x| x.take_along("c", ids(x)), "bt"),
    (|x| x.unnamed().flatten().take(0, ids(x).unnamed()), ""),
    (|x| x.put("t", Tensor::new([5, 9, 0]), x.slice("t", ..3)), "bc"),
    (|x| x.dynamic_update(x.dynamic_slice("c", Tensor::new(3), 2), [("c", Tensor::new(1))]), "bt"),
    (|x| scan(x.at("t", 0), &x, "t", |sum, &row| (sum + row, sum * row)).1, ""),
    (|x| while_loop(x, |x| x.abs().sum(["b", "c", "t"]).lt(100), |x| x * 2 + x.reverse("b")), ""),
    (|x| cond(x.at("b", 1).at("c", 2).at("t", 3).gt(0), || x.reverse("t"), || x + 1), ""),
    (|x| nn::Attention::new().axes("c", "b").causal().forward(x, x, x), "b"),
    (|x| nn::RmsNorm::new(Tensor::ones(shape![8; f32])).forward(x).gelu(), "bc"),
];

#[test]
fn every_op_gives_its_result_whichever_axes_are_split() {
    let x = waves(shape![4, 4, 8; f32]);
    for (index, (op, apart)) in OPS.into_iter().enumerate() {
        let whole = trace_fn(op, shape![b = 4, c = 4, t = 8; f32]).unwrap();
        let expected = whole.compile(cpu()).unwrap().call(&x).unwrap().to_vec().unwrap();
        let has = |axis: &str| whole.signature().outputs()[0].shape.position(axis).is_some();
        let pairs = [["b", "t"], ["t", "c"]]
            .map(|[a, b]| (grid().split_in("arg0", a, "y").split_in("arg0", b, "x"), "both"));
        let alone = ["b", "c", "t"].map(|axis| {
            (
                line().split_in(
                    if has(axis) && apart.contains(axis) { "*" } else { "arg0" },
                    axis,
                    "all",
                ),
                axis,
            )
        });
        for (sharding, axis) in alone.into_iter().chain(pairs) {
            let sharded = whole.sharded(&sharding).unwrap();
            let got = sharded.compile(four()).and_then(|it| Ok(it.call(&x)?));
            let got = got.unwrap_or_else(|error| panic!("{index} on {axis}: {error}"));
            assert_close(&got.to_vec().unwrap(), &expected, 1e-4);
            assert!(
                !apart.contains(axis) || !sharded.stablehlo().unwrap().contains("stablehlo.all_"),
                "{index} on {axis}"
            );
        }
    }
}

#[test]
fn an_imported_module_is_split_by_the_positions_of_its_axes() {
    let shapes = [shape![6, 8; f32], shape![8, 16; f32], shape![16, 4; f32]];
    let traced =
        trace_fn(|[x, up, down]: [Tensor; 3]| x.matmul(up).relu().matmul(down), shapes.clone())
            .unwrap();
    let whole = Program::from_stablehlo(traced.stablehlo().unwrap(), cpu()).unwrap();
    let sharded =
        whole.sharded(&line().split_at("arg1", 1, "all").split_at("arg2", 0, "all")).unwrap();
    let text = sharded.stablehlo().unwrap();
    assert_eq!(
        (text.matches("stablehlo.all_reduce").count(), text.contains("all_gather")),
        (1, false)
    );
    let [got, expected] = [sharded, whole].map(|it| {
        it.compile(four()).unwrap().call(shapes.clone().map(waves)).unwrap().to_vec().unwrap()
    });
    assert_close(&got, &expected, 1e-6);
}

/// Reverses its input, counts its calls, and fails on a negative first element.
#[derive(Default)]
struct Reverse(AtomicUsize);

impl CustomOp for Reverse {
    const NAME: &'static str = "reverse";
    type Inputs<'a> = In<'a, i32>;
    type Outputs<'a> = Out<'a, i32>;
    type Attributes = ();

    fn cpu(&self, input: In<'_, i32>, mut output: Out<'_, i32>, (): ()) -> Result<(), OpError> {
        self.0.fetch_add(1, Ordering::Relaxed);
        output.iter_mut().zip(input.iter().rev()).for_each(|(to, from)| *to = *from);
        if input[0] < 0 { Err("it is negative".into()) } else { Ok(()) }
    }
}

#[test]
fn a_custom_op_or_a_tap_sees_whole_arrays_once_and_a_failure_strands_no_device() {
    let reversed = |x: Tensor| Reverse::apply(x, x.shape().clone(), &());
    let forward = |(): &(), x: Tensor| (reversed(x * 2).tap("turned") + x).cumsum("n");
    let program = zmlc::trace_with_taps(&(), forward, shape![n = 8; i32]).unwrap();
    let (op, taps) = (Arc::new(Reverse::default()), Arc::new(Taps::default()));
    let executable = program.sharded(&line().split("n", "all")).unwrap().compile(four()).unwrap();
    let executable = executable.bind_op(op.clone()).unwrap().bind_op(taps.clone()).unwrap();
    assert_error(executable.call(vector(&[-1; 8])), "custom op `reverse` failed: it is negative");
    let got = executable.call(ramp(shape![8; i32])).unwrap();
    assert_eq!(got.to_vec::<i32>().unwrap(), [14, 27, 39, 50, 60, 69, 77, 84]);
    assert_eq!(op.0.load(Ordering::Relaxed), 2);
    let tapped =
        Vec::from_iter(taps.values().into_iter().map(|(_, it)| it.to_vec::<i32>().unwrap()));
    assert_eq!(tapped, [[14, 12, 10, 8, 6, 4, 2, 0]]);

    let counted =
        trace_fn(|x| scan(x, &x, "n", |x, _| (reversed(x), ())).0, shape![n = 8; i32]).unwrap();
    counted.sharded(&line().split("n", "all")).unwrap();
    let open =
        trace_fn(|x| while_loop(x, |x| x.at("n", 0).lt(1), reversed), shape![n = 8; i32]).unwrap();
    assert_error(open.sharded(&line().split("n", "all")), "a loop whose turns are not counted");
}

#[test]
fn a_q4_decoder_over_two_devices_stays_packed_and_keeps_its_kernels_and_its_tokens() {
    let two = Platform::new(&options().cpu_devices(2)).unwrap();
    for name in ["llama", "mixtral"] {
        let (sandbox, options) = (
            wide(name),
            ModelOptions::default()
                .quantize(Quantization::Q4_0)
                .lengths([40])
                .batches([1, 2])
                .cache_tokens(256),
        );
        let [one, both] = [1, 2].map(|devices| {
            let mut builder = Artifact::builder();
            add_model(
                &mut builder,
                sandbox.path("model"),
                &options.clone().tensor_parallel(devices),
            )
            .unwrap();
            builder.target("portable").unwrap().build().unwrap()
        });
        let matrices =
            both.entry("generate").unwrap().buckets().next().unwrap().signature().weights();
        for weight in matrices.filter(|it| it.shape.rank() > 2) {
            assert!(
                weight.shape.dtype() == DType::U8 && !weight.split.is_empty(),
                "{}",
                weight.name
            );
        }
        let [wholes, parts] = [&one, &both].map(|it| it.entry("generate_batch").unwrap().buckets());
        for (whole, part) in wholes.zip(parts) {
            let text = |bucket: zmlc::runtime::artifact::Bucket<'_>, kind| {
                String::from_utf8_lossy(&bucket.lowered_stablehlo(kind).unwrap().unwrap())
                    .into_owned()
            };
            for kind in [PlatformKind::Cpu, PlatformKind::Cuda] {
                // The only gather is that of the scores, and XLA multiplies no more than it does on one device.
                let count = |bucket, op| text(bucket, kind).matches(op).count();
                assert_eq!(
                    (count(part, "all_gather\""), count(part, "dot_general")),
                    (1, count(whole, "dot_general")),
                    "{name} on {kind}"
                );
            }
        }
        let prompt = Vec::from_iter((0..50).map(|it| it * 7 % 250 + 3));
        let generators = [one.load(&two), both.load(&two)].map(|it| Generator::new(&it).unwrap());
        let continued = |generator: &Generator, count: usize| {
            let mut generation =
                generator.generate(&prompt, &GenerateOptions::default().max_tokens(count)).unwrap();
            generation.by_ref().for_each(|piece| drop(piece.unwrap()));
            generation.ids().to_vec()
        };
        let [expected, got] = generators.each_ref().map(|it| continued(it, 16));
        assert_eq!((&got, got.len()), (&expected, 16), "{name}");

        // With CUDA's kernels, in the simulator.
        let simulated = Generator::new(&crate::gpu::cuda::trusted_on(&both, &two)).unwrap();
        crate::gpu::assert_near(
            &simulated.logits(&prompt).unwrap(),
            &generators[0].logits(&prompt).unwrap(),
            0.1,
            name,
        );
        assert_eq!(continued(&simulated, 3), expected[..3], "{name}");
    }
}
