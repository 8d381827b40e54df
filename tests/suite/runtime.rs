//! Buffers, calls and the compile cache.

mod checks;

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use zmlc::{
    Arg, CompileOptions, LoadedArtifact, Params,
    prelude::*,
    runtime::{Bytes, Pending, shapes::AlignedBytes},
};

use crate::support::*;

fn add() -> Executable {
    trace_fn(|(a, b)| a + b, (shape![n = 2; f32], shape![n = 2; f32]))
        .unwrap()
        .compile(cpu())
        .unwrap()
}

/// Large enough that XLA runs it on its own threads. Each element of the result is 512 times the input's square.
fn slow(platform: &Platform) -> (Executable, Array) {
    let program = trace_fn(|x| x.matmul(x), shape![512, 512; f32]).unwrap();
    (
        program.compile(platform).unwrap(),
        Array::new(shape![512, 512; f32], &vec![1f32; 512 * 512]).unwrap(),
    )
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(std::thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(
        Platform,
        zmlc::Device,
        Buffer,
        Executable,
        Value,
        Params,
        Pending<Value>,
        Pending<Array>,
    )>();
    shareable::<(Artifact, LoadedArtifact, Weights, Array, Program, Tensor, zmlc::Error)>();
};

#[test]
fn every_dtype_survives_the_device_and_a_program() {
    for &dtype in DType::ALL {
        let low = if dtype.is_unsigned_integer() || dtype == DType::Bool { 0 } else { -7 };
        for shape in
            [shape![; dtype], shape![0, 3; dtype], shape![3, 5; dtype], shape![99, 101; dtype]]
        {
            let array = Array::from_scalars(
                shape.clone(),
                [1, low, 0].into_iter().cycle().take(shape.len()),
            )
            .unwrap();
            assert_eq!(cpu().upload(&array).unwrap().to_array().unwrap(), array);
        }
        let matrix = |values: [i32; 6], shape| Array::from_scalars(shape, values).unwrap();
        let transpose =
            trace_fn(|x| x.transpose([1, 0]), shape![2, 3; dtype]).unwrap().compile(cpu()).unwrap();
        let result = transpose.call(matrix([1, low, 0, 0, 1, 1], shape![2, 3; dtype])).unwrap();
        assert_eq!(result.to_array().unwrap(), matrix([1, 0, low, 1, 0, 1], shape![3, 2; dtype]));
    }
}

#[test]
fn aligned_uploads_share_memory_until_the_buffer_goes() {
    struct Tracked(AlignedBytes, #[expect(dead_code)] Arc<()>);
    impl AsRef<[u8]> for Tracked {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let alive = Arc::new(());
    let bytes =
        Bytes::from_owner(Tracked(AlignedBytes::copy_of(&[7; 1 << 16]).unwrap(), alive.clone()));
    let address = bytes.as_ptr().addr();
    let buffer = cpu().upload(&Array::from_bytes(shape![1 << 16; u8], bytes).unwrap()).unwrap();
    assert_eq!((buffer.address().unwrap(), Arc::strong_count(&alive)), (address, 2));
    drop(buffer);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn arguments_are_checked_before_xla_sees_them() {
    let (add, good) = (add(), vector(&[1f32, 2.0]));
    assert_error(
        add.call(&good),
        "2 argument(s) are needed, but 1 was given\n  the program takes: (arg0: f32[n=2], arg1: f32[n=2])",
    );
    assert_error(add.call((&good, &good, &good)), "but 3 were given");
    assert_error(add.call(()), "but 0 were given");
    // These have the right byte size, so XLA would accept them.
    assert_error(
        add.call((&good, vector(&[1i32, 2]))),
        "input `arg1` must be f32[n=2], but is i32[2]",
    );
    assert_error(
        add.call((good.reshape([1, 2]).unwrap(), &good)),
        "input `arg0` must be f32[n=2], but is f32[1, 2]",
    );
    assert_error(add.call(Arg::named([("arg0", &good)])), "input `arg1` was not given");
    assert_error(add.call(Arg::named([("arg0", &good), ("x", &good)])), "there is no input `x`");
    assert_error(
        add.call(Arg::named([("arg0", &good), ("arg0", &good)])),
        "`arg0` was given twice",
    );
    let foreign = Platform::new(&options()).unwrap().upload(&good).unwrap();
    assert_error(add.call((&good, &foreign)), "input `arg1` is on cpu:0 of another `Platform`");
    assert_eq!(
        add.call((&good, foreign.copy_to(&cpu().default_device()).unwrap()))
            .unwrap()
            .to_vec::<f32>()
            .unwrap(),
        [2.0, 4.0]
    );
    assert_error(
        add.call((&good, &good)).unwrap().to_vec::<i32>(),
        "the elements of f32[n=2] are not i32",
    );
}

#[test]
fn a_program_runs_on_any_device_of_its_platform() {
    let platform = Platform::new(&options().cpu_devices(3)).unwrap();
    let devices = platform.devices();
    let double = trace_fn(|x| x * 2, shape![2; i32]).unwrap().compile(&platform).unwrap();
    let input = platform.upload(&vector(&[1, 2])).unwrap().copy_to(&devices[2]).unwrap();
    assert_error(double.call(&input), "is on cpu:2, but the program runs on cpu:0");
    let result = double.on(&devices[2]).unwrap().call(&input).unwrap().into_buffer().unwrap();
    assert_eq!(
        (result.devices().collect(), result.to_vec::<i32>().unwrap()),
        (vec![devices[2].clone()], vec![2, 4])
    );
    assert_error(double.on(&cpu().default_device()), "another `Platform`");
    assert_error(Platform::new(&options().cpu_devices(0)), "from 1 to 1024");
}

#[test]
fn a_donated_buffer_is_updated_in_place() {
    let shape = shape![1 << 16; i32];
    let step = trace_fn(|x| x + 1, donated(shape.clone())).unwrap().compile(cpu()).unwrap();
    let host = Array::zeros(shape).unwrap();
    let shared = cpu().upload(&host).unwrap();
    assert_error(step.call(&shared), "`arg0` is donated, so it must be moved");

    let once = step.call(shared).unwrap().into_buffer().unwrap();
    assert!(
        host.as_slice::<i32>().unwrap().iter().all(|&value| value == 0),
        "donation wrote to host memory"
    );
    let address = once.address().unwrap();
    let twice = step.call(once).unwrap().into_buffer().unwrap();
    assert_eq!(
        (twice.address().unwrap(), twice.to_vec::<i32>().unwrap()),
        (address, vec![2; 1 << 16])
    );
}

#[test]
fn work_can_be_queued_awaited_and_abandoned() {
    let (square, ones) = slow(cpu());
    let input = block_on(cpu().default_device().start_upload(&ones).unwrap()).unwrap();
    let unfinished = square.launch(&input).unwrap().detach().unwrap();
    let result = block_on(square.launch(unfinished).unwrap()).unwrap();
    let host = block_on(result.buffer().unwrap().start_download().unwrap()).unwrap();
    assert_eq!(host.as_slice::<f32>().unwrap(), vec![512f32.powi(3); 512 * 512]);

    let abandoned = square.launch(&input).unwrap().detach().unwrap();
    drop(abandoned.buffer().unwrap().start_download().unwrap());
    assert_eq!(abandoned.to_vec::<f32>().unwrap()[0], 512.0);
}

#[test]
fn handles_may_be_dropped_with_a_call_in_flight() {
    for keep_result in [true, false] {
        let platform = Platform::new(&options()).unwrap();
        let (square, ones) = slow(&platform);
        let pending = square.launch(platform.upload(&ones).unwrap()).unwrap();
        drop((platform, square, ones));
        if keep_result {
            assert_eq!(pending.wait().unwrap().to_vec::<f32>().unwrap()[0], 512.0);
        }
    }
}

#[test]
fn one_executable_serves_many_threads() {
    let add = &add();
    std::thread::scope(|scope| {
        for thread in 0..8u8 {
            scope.spawn(move || {
                for round in 0..200u8 {
                    let x = vector(&[f32::from(thread), f32::from(round)]);
                    let sum = add.call((&x, &x)).unwrap().to_vec::<f32>().unwrap();
                    assert_eq!(sum, [2.0 * f32::from(thread), 2.0 * f32::from(round)]);
                }
            });
        }
    });
}

#[test]
fn results_are_named_trees() {
    let program = trace_fn(|x| (x + 1, [x + 2, x + 3]), shape![; i32])
        .unwrap()
        .with_output_names(["one", "rest"])
        .unwrap();
    let mut results = program.compile(cpu()).unwrap().call(10).unwrap();
    let names: Vec<String> = results.leaves().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["one", "rest.0", "rest.1"]);
    assert_error(
        results.item::<i32>(),
        "expected one buffer, but the value holds the fields `one`, `rest`",
    );
    assert_error(results.get("rset"), "there is no field `rset`");
    assert_eq!(results.get("rest.1").unwrap().item::<i32>().unwrap(), 13);
    let [two, _] = results.take("rest").unwrap().unpack().unwrap();
    assert_eq!((two.item::<i32>().unwrap(), results.item::<i32>().unwrap()), (12, 11));
    assert_error(results.unpack::<2>(), "expected 2 fields");
}

#[test]
fn a_serialized_executable_loads_and_is_checked() {
    let once = add().serialize().unwrap();
    // XLA drops the machine code when it serializes what it deserialized.
    let twice = cpu().deserialize(once.clone()).unwrap().serialize().unwrap();
    let (add, x) = (cpu().deserialize(twice).unwrap(), vector(&[1f32, 2.0]));
    assert_eq!(add.call((&x, &x)).unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0]);
    let mut damaged = once;
    *damaged.last_mut().unwrap() ^= 1;
    assert_error(cpu().deserialize(damaged), "the checksum of its section `executable` is wrong");
}

#[test]
fn the_cache_is_keyed_by_program_and_options_and_survives_damage() {
    let dir = tempfile::tempdir().unwrap();
    let platform = Platform::new(&options().cache(true).cache_dir(dir.path())).unwrap();
    let run = |program: &Program| {
        let executable = program.compile(&platform).unwrap();
        (executable.was_compiled(), executable.call(1).unwrap().item::<i32>().unwrap())
    };
    let plus_one = trace_fn(|x| x + 1, shape![; i32]).unwrap();
    assert_eq!([run(&plus_one), run(&plus_one)], [(true, 2), (false, 2)]);
    assert_eq!(
        run(&trace_fn(|x| x + 1, shape![; i32]).unwrap()),
        (false, 2),
        "source lines must not count"
    );
    assert_eq!(run(&trace_fn(|x| x + 2, shape![; i32]).unwrap()), (true, 3));
    let with_flag =
        |name| plus_one.clone().with_options(CompileOptions::default().xla_flag(name, true));
    assert_eq!(run(&with_flag("xla_cpu_enable_fast_math")), (true, 2));
    assert_error(with_flag("xla_no_such_flag").compile(&platform), "xla_no_such_flag");

    for entry in std::fs::read_dir(dir.path()).unwrap() {
        let path = entry.unwrap().path();
        let mut bytes = std::fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(path, bytes).unwrap();
    }
    assert_eq!([run(&plus_one), run(&plus_one)], [(true, 2), (false, 2)]);

    // An artifact built from a cache hit must still hold its machine code.
    for _ in 0..2 {
        let artifact =
            Artifact::builder().entry("f", &plus_one).platform(&platform).build().unwrap();
        assert_eq!(
            artifact.load(cpu()).entry("f").unwrap().call(1).unwrap().item::<i32>().unwrap(),
            2
        );
    }
}
