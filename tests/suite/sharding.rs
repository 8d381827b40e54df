//! Programs over several CPU devices, against the same ones on one.

mod ops;

use std::sync::LazyLock;

use zmlc::{
    LoadOptions, Mesh, Sharding,
    prelude::*,
    runtime::{Error, Form, shapes::Quantization, weights::Storage},
};

use crate::{runtime::block_on, support::*};

fn four() -> &'static Platform {
    static FOUR: LazyLock<Platform> =
        LazyLock::new(|| Platform::new(&options().cpu_devices(4)).unwrap());
    &FOUR
}

fn grid() -> Sharding {
    Sharding::new(Mesh::new([("x", 2), ("y", 2)]).unwrap())
}

fn line() -> Sharding {
    Sharding::new(Mesh::new([("all", 4)]).unwrap())
}

#[derive(Module)]
struct Mlp {
    #[module(split = "out")]
    up: nn::Linear,
    #[module(split = "d")]
    down: nn::Linear,
}

fn waves(shape: Shape) -> Array {
    let values = (0..shape.len()).map(|at| (at as f64 * 0.37).sin() / 8.0);
    Array::from_scalars(shape, values).unwrap()
}

/// The program on one device and on four, its weights and an input.
fn mlp(storage: Storage) -> (Program, Program, Weights, Array) {
    let shapes = [
        ("up.weight", shape![128, 32; f32]),
        ("up.bias", shape![128; f32]),
        ("down.weight", shape![32, 128; f32]),
    ];
    let weights = Weights::from_arrays(shapes.map(|(name, shape)| (name, waves(shape))));
    let weights = weights.stored_as(|_, shape, _| (shape.rank() == 2).then_some(storage)).unwrap();
    let forward = |mlp: &Mlp, x| mlp.down.forward(mlp.up.forward(x).gelu());
    let whole =
        trace(&Mlp::from_weights(&weights).unwrap(), forward, shape![b = 3, d = 32; f32]).unwrap();
    let sharded = whole.sharded(&line().split_declared("all"));
    (whole, sharded.unwrap(), weights, waves(shape![3, 32; f32]))
}

#[test]
fn a_sharded_mlp_matches_one_device_in_every_form_and_holds_a_quarter_on_each() {
    for storage in [Storage::Dense(DType::F32), Storage::Blocks(Quantization::Q4_0)] {
        let (whole, sharded, weights, x) = mlp(storage);
        let run = |executable: &Executable| executable.call(&x).unwrap().to_vec::<f32>().unwrap();
        let one = cpu().upload(&weights).unwrap();
        let expected = run(&whole.compile(cpu()).unwrap().bind(&one).unwrap());
        let quarter =
            one.iter().map(|(_, buffer)| buffer.shape().byte_size() as u64).sum::<u64>() / 4;

        let compiled = sharded.compile(four()).unwrap();
        let params = compiled.upload_weights(&weights).unwrap();
        let reloaded = four().deserialize(compiled.serialize().unwrap()).unwrap();
        for executable in [compiled, reloaded] {
            assert_close(&run(&executable.bind(&params).unwrap()), &expected, 1e-6);
        }

        for (target, form) in [("cpu", Form::Native), ("portable", Form::Lowered)] {
            let sandbox = Sandbox::new();
            let mut builder = Artifact::builder();
            builder.entry("sharded", &sharded).entry("whole", &whole).weights(&weights);
            builder.target(target).unwrap().write(sandbox.path("m.zmlc")).unwrap();
            let (artifact, platform) = (
                Artifact::open(sandbox.path("m.zmlc")).unwrap(),
                Platform::new(&options().cpu_devices(4)).unwrap(),
            );
            let loaded =
                artifact.load_with(&platform, LoadOptions::default().strict(target == "cpu"));
            let executable = loaded.entry("sharded").unwrap();
            assert_eq!(
                (executable.form(), artifact.device_count(), artifact.weights().len()),
                (Some(form), 4, 3)
            );
            assert_close(&run(&executable), &expected, 1e-6);
            let in_use = platform
                .devices()
                .iter()
                .map(|device| device.memory_stats().in_use)
                .collect::<Vec<_>>();
            assert_eq!(in_use, [quarter; 4]);
            assert_close(&run(&loaded.entry("whole").unwrap()), &expected, 1e-6);

            let bucket = artifact.entry("sharded").unwrap().buckets().next().unwrap();
            for code in bucket.native_code() {
                assert_eq!(
                    (code.collectives().collect::<Vec<_>>(), code.custom_calls().len()),
                    (vec![("all-reduce", 1)], 1)
                );
            }
            assert_error(
                artifact.load(cpu()).entry("sharded"),
                "sharded over 4 devices, but the cpu platform has 1",
            );
        }
    }
}

#[test]
fn every_split_puts_each_element_where_xla_expects_it() {
    let shape = shape![a = 4, b = 6, c = 2; i16];
    let splits = [
        (grid().split("a", "x").split("c", "y"), [2, 6, 1]),
        (grid().split("b", "x").split("a", "y"), [2, 3, 2]),
        (grid().split("b", "y"), [4, 3, 2]),
        (grid().split("c", "x"), [4, 6, 1]),
        (line().split("a", "all"), [1, 6, 2]),
        (grid(), [4, 6, 2]),
    ];
    for (sharding, part) in splits {
        // The flat result is not split, so XLA alone decides its order; the last owes nothing to the input.
        let function = |x: Tensor| {
            (x + 1, x.flatten(), Tensor::arange(48, DType::I16).reshape(x.shape().dims()))
        };
        let program = trace_fn(function, shape.clone()).unwrap().sharded(&sharding).unwrap();
        let executable = program.compile(four()).unwrap();
        let x = executable.upload_input("arg0", &ramp(shape.clone())).unwrap();
        assert!(x.shard_shape().sizes().eq(part) && x.devices().len() == 4);
        let [next, flat, fresh] = executable.call(&x).unwrap().unpack().unwrap();
        let counting: Vec<i16> = (0..48).collect();
        assert_eq!([flat.to_vec::<i16>().unwrap(), fresh.to_vec().unwrap()], [&counting[..]; 2]);
        assert_eq!(x.copy_to(&cpu().default_device()).unwrap().to_vec::<i16>().unwrap(), counting);
        let [again, _, _] = executable.call(next).unwrap().unpack().unwrap();
        assert!(again.to_vec::<i16>().unwrap().into_iter().eq(2..50));
    }
}

#[test]
fn donated_state_stays_split_under_concurrent_callers() {
    let step = |(x, total): (Tensor, Tensor)| total + x.sum("n");
    let program = trace_fn(step, (shape![n = 8; i32], donated(shape![m = 4; i32]))).unwrap();
    let sharding = line().split("n", "all").split_in("arg1", "m", "all");
    let platform = Platform::new(&options().cpu_devices(4).threads(1)).unwrap();
    let executable = program.sharded(&sharding).unwrap().compile(&platform).unwrap();
    std::thread::scope(|scope| {
        for caller in 0..8 {
            let executable = &executable;
            scope.spawn(move || {
                let (mut total, x) = (executable.zeros("arg1").unwrap(), vector(&[caller; 8]));
                for round in 0..50 {
                    let pending = executable.launch((&x, total)).unwrap();
                    total = if round % 2 == 0 { pending.wait() } else { pending.detach() }.unwrap();
                }
                let total = total.into_buffer().unwrap();
                assert_eq!(total.shard_shape().len(), 1);
                assert_eq!(
                    block_on(total.start_download().unwrap()).unwrap().to_vec::<i32>().unwrap(),
                    [400 * caller; 4]
                );
            });
        }
    });
}

#[test]
fn collectives_on_different_platforms_keep_to_their_own_call() {
    let program = trace_fn(|x| x.sum("n"), shape![n = 8; i32]).unwrap();
    let program = program.sharded(&line().split("n", "all")).unwrap();
    let executables = [1, 2, 3, 4].map(|value| {
        (value, program.compile(&Platform::new(&options().cpu_devices(4)).unwrap()).unwrap())
    });
    std::thread::scope(|scope| {
        for (value, executable) in executables {
            scope.spawn(move || {
                let x = executable.upload_input("arg0", &vector(&[value; 8])).unwrap();
                for _ in 0..500 {
                    assert_eq!(executable.call(&x).unwrap().item::<i32>().unwrap(), 8 * value);
                }
            });
        }
    });
}

#[test]
fn a_wrong_argument_is_refused_before_any_device_starts() {
    let (_, sharded, weights, x) = mlp(Storage::Dense(DType::F32));
    let executable = sharded.compile(four()).unwrap();
    assert_error(
        executable.bind(&four().upload(&weights).unwrap()),
        "is on cpu:0, but the program runs on 4 devices, in parts of",
    );
    let executable = executable.bind(&executable.upload_weights(&weights).unwrap()).unwrap();
    assert_error(executable.call(four().upload(&x).unwrap()), "`upload_input`");
    assert_error(executable.call(waves(shape![4, 32; f32])), "must be f32[b=3, d=32]");
    assert_error(executable.upload_input("arg0", &vector(&[1f32])), "must be f32[b=3, d=32]");
    assert_error(executable.on(&four().devices()[1]), "cannot be moved");

    let split = |over| {
        trace_fn(|x| x + 1, shape![n = 4; i32]).unwrap().sharded(&grid().split("n", over)).unwrap()
    };
    let [by_x, by_y] = ["x", "y"].map(|over| split(over).compile(four()).unwrap());
    let buffer = by_x.upload_input("arg0", &vector(&[1, 2, 3, 4])).unwrap();
    assert_error(
        by_y.call(&buffer),
        "as [0, 0, 2, 2], but the program runs on 4 devices, in parts of i32[n=2] as [0, 1, 0, 1]",
    );
    let alone = trace_fn(|x| x + 1, shape![4; i32]).unwrap().compile(four()).unwrap();
    assert_error(alone.call(&buffer), "but the program runs on cpu:0");
    assert_eq!(executable.call(&x).unwrap().to_vec::<f32>().unwrap().len(), 96);

    // One full device refuses the call for all of them.
    let platform = Platform::new(&options().cpu_devices(4).memory_limit(100)).unwrap();
    let (tight, ballast) = (
        split("x").compile(&platform).unwrap(),
        platform.devices()[2].upload(&vector(&[0u8; 99])).unwrap(),
    );
    assert!(
        matches!(tight.call(vector(&[1, 2, 3, 4])), Err(Error::MemoryLimit { device, .. }) if device == "cpu:2")
    );
    drop(ballast);
    assert!(platform.devices().iter().all(|device| device.memory_stats().in_use == 0));
    assert_eq!(tight.call(vector(&[1, 2, 3, 4])).unwrap().to_vec::<i32>().unwrap(), [2, 3, 4, 5]);
}

#[test]
fn mistakes_in_a_sharding_are_named() {
    let program = trace_fn(|x| x + 1, shape![a = 4, b = 6; i32]).unwrap();
    for (sharding, cause) in [
        (line().split("b", "all"), "6 does not divide into the 4 parts of `all`"),
        (line().split("c", "all"), "no input, weight or output has an axis `c`"),
        (
            line().split_in("w.*", "a", "all"),
            "no input, weight or output matching `w.*` has an axis `a`",
        ),
        (line().split("a", "model"), "split over `model`, which the mesh [all=4] lacks"),
        (grid().split("a", "x").split("b", "x"), "with two axes split over `x`"),
    ] {
        assert_error(program.sharded(&sharding), cause);
    }
    assert_error(Mesh::new([("x", 2), ("x", 2)]), "different names");
    assert_error(Mesh::new([("x", 0)]), "1 to 1024 devices");
    assert_error(Mesh::new([("x", usize::MAX), ("y", 2)]), "1 to 1024 devices");
    assert_error(program.sharded(&line()).unwrap().compile(cpu()), "cpu_devices");
    assert_error(
        program.sharded(&line().split_at("arg0", 2, "all")),
        "matching `arg0` has an axis 2",
    );
    assert_error(program.sharded(&line().split_declared("all")), "no weight declares a split");

    let alone =
        program.sharded(&Sharding::new(Mesh::new([("only", 1)]).unwrap()).split("a", "only"));
    let result = alone.unwrap().compile(cpu()).unwrap().call(ramp(shape![4, 6; i32])).unwrap();
    assert!(result.to_vec::<i32>().unwrap().into_iter().eq(1..25));
}

#[test]
fn the_example_splits_its_weights_and_agrees_with_one_device() {
    let printed = Sandbox::new().example("sharding", "").succeeds().out;
    assert!(
        printed.contains("up: f32[256, 64], of which each device holds f32[128, 64]"),
        "{printed}"
    );
    assert!(printed.contains("each device holds f32[b=4, d=64]"), "{printed}");
}
