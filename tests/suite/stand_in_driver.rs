//! CUDA bodies against a stand-in for the driver library. It checks calls and arguments, and runs no kernel.

#[allow(unsafe_code)]
#[path = "../../examples/custom_call/cuda.rs"]
mod cuda;
#[path = "../../examples/custom_call/grey.rs"]
mod grey;

use std::{ptr::without_provenance_mut as address, sync::atomic::Ordering};

use zmlc::{
    custom::{CustomOp, Print, Taps},
    prelude::*,
    runtime::internal::Tap,
    runtime::internal::ffi::stand_in_call,
};

use crate::support::*;

const CHILD: &str = "ZMLC_TEST_STAND_IN";
const DEAD_STREAM: usize = 0xdead;

/// Runs `body` in a child that has the stand-in for its driver, and checks the calls that reached it.
/// `test` is the caller's name.
fn with_stand_in(test: &str, body: impl FnOnce(), expected: &[&str]) {
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let sandbox = Sandbox::new();
    let source = repository("tests/fixtures/cuda/stand_in_driver.c");
    sandbox.command("cc", "-shared -fPIC -o libcuda.so.1").arg(source).succeeds();
    std::os::unix::fs::symlink("libcuda.so.1", sandbox.path("libcuda.so")).unwrap();
    let printed = sandbox
        .command(std::env::current_exe().unwrap(), &format!("--exact stand_in_driver::{test}"))
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", sandbox.path(""))
        .succeeds();
    let calls = printed.out.lines().filter_map(|line| Some(line.split_once("stand-in: ")?.1));
    assert_eq!(calls.collect::<Vec<_>>(), expected);
}

#[test]
fn the_example_loads_once_and_launches_on_each_stream_without_waiting() {
    let body = || {
        let op = grey::Grey::default();
        let convert = |stream, bytes: usize, pixels: usize, weights| {
            let (rgb, grey) = (shape![bytes; u8], shape![pixels; u8]);
            let (rgb, grey) = ((address(0x1000), rgb), (address(0x2000), grey));
            op.gpu(stand_in_call(address(stream), rgb, Some(grey)), weights)
        };
        convert(0x51, 36, 12, [299, 587, 114]).unwrap();
        convert(0x52, 771, 257, [1, 2, 3]).unwrap();
        convert(0x51, 0, 0, [1, 2, 3]).unwrap();
        assert_error(convert(0x51, 35, 12, [1, 2, 3]), "35 bytes are not 12 pixels");
        assert_error(convert(0x51, 3, 1, [u32::MAX, 2, 3]), "more than 1000");
        assert_error(convert(DEAD_STREAM, 3, 1, [1, 2, 3]), "CUDA_ERROR_INVALID_HANDLE");
        assert_eq!(op.converted.load(Ordering::Relaxed), 269);
    };
    let expected = [
        "load PTX",
        "find grey in 11b",
        "launch f00<1x1x1, 256x1x1, 0> on 51: 1000 2000 12 299 587 114",
        "launch f00<2x1x1, 256x1x1, 0> on 52: 1000 2000 257 1 2 3",
        "unload 11b",
    ];
    with_stand_in(
        "the_example_loads_once_and_launches_on_each_stream_without_waiting",
        body,
        &expected,
    );
}

#[test]
fn print_and_taps_copy_on_the_stream_and_wait_for_it() {
    let body = || {
        let call = |stream, array: &Array| {
            let input = (array.bytes().as_ptr().cast_mut().cast(), array.shape().clone());
            stand_in_call(address(stream), input, None)
        };
        let (sender, lines) = std::sync::mpsc::channel();
        let print = Print::to(move |line| sender.send(line.to_owned()).unwrap());
        let (value, taps) = (vector(&[1.5f32, -2.0]), Taps::new());
        print.gpu(call(0x51, &value), "x".into()).unwrap();
        print.gpu(call(0x51, &vector::<f32>(&[])), "none".into()).unwrap();
        assert_eq!(lines.try_iter().collect::<Vec<_>>(), ["x = [1.5, -2]", "none = []"]);
        assert_error(print.gpu(call(DEAD_STREAM, &value), "x".into()), "INVALID_HANDLE (400)");
        taps.gpu(call(0x52, &value), Tap { name: "t".into(), order: 0, group: 0 }).unwrap();
        assert_eq!(taps.values(), [("t".into(), value)]);
    };
    let expected = [
        ["enter c51", "copy 8 bytes on 51", "wait for 51", "leave"],
        ["enter c52", "copy 8 bytes on 52", "wait for 52", "leave"],
    ];
    with_stand_in("print_and_taps_copy_on_the_stream_and_wait_for_it", body, &expected.concat());
}
