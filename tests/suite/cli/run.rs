use std::{io::Write, process::Stdio};

use zmlc::prelude::*;

use super::{DOUBLED, sandbox};
use crate::support::*;

#[test]
fn results_are_printed_and_wrong_inputs_named() {
    let sandbox = sandbox();
    sandbox.zmlc("compile double.mlir -o f.zmlc").succeeds();
    let printed = sandbox.zmlc("run f.zmlc --input in").succeeds();
    assert_eq!((printed.out.as_str(), printed.err.as_str()), (DOUBLED, ""));
    assert_eq!(
        sandbox.zmlc("run f.zmlc --input in --json").succeeds().json()["result0"]["values"],
        serde_json::json!([2.0, 5.0, -6.0])
    );

    let run = |name: &str, array: Array| {
        Weights::from_arrays([(name, array)]).save(sandbox.path("bad")).unwrap();
        sandbox.zmlc("run f.zmlc --input bad")
    };
    run("x", vector(&[0f32; 3])).fails(&["no input `arg0`", "(x: f32[3])"]);
    run("arg0", vector(&[0i32; 3])).fails(&["`arg0` must be f32[3], but is i32[3]"]);
    run("arg0", vector(&[0f32; 4])).fails(&["`arg0` must be f32[3], but is f32[4]"]);
    sandbox.zmlc("run f.zmlc").fails(&["arg0: f32[3]", "--input"]);
    sandbox.zmlc("run f.zmlc --input double.mlir").fails(&["double.mlir", "not a safetensors"]);
    sandbox.zmlc("run f.zmlc --input in --entry g").fails(&["no entry `g`", "`main`"]);
    sandbox.zmlc("run f.zmlc --input in --output f.zmlc").fails(&["would replace the model"]);
    sandbox
        .zmlc("run f.zmlc --input in")
        .env("ZMLC_THREADS", "many")
        .fails(&["ZMLC_THREADS is `many`"]);
    sandbox
        .zmlc("run f.zmlc --input in")
        .env("ZMLC_PLATFORM", "gpu")
        .fails(&["ZMLC_PLATFORM is `gpu`"]);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        sandbox.zmlc("run f.zmlc --input in").stdout(Stdio::from(writer)).succeeds().err,
        ""
    );
}

#[test]
fn the_inputs_pick_a_bucket_and_are_read_once() {
    let sandbox = sandbox();
    let programs = [2, 3].map(|n| trace_fn(|x| x * 2, shape![n; f32]).unwrap());
    Artifact::builder()
        .buckets("f", &programs)
        .platform(cpu())
        .write(sandbox.path("f.zmlc"))
        .unwrap();
    let run = |values: &[f32]| {
        Weights::from_arrays([("arg0", vector(values)), ("spare", vector(values))])
            .save(sandbox.path("in"))
            .unwrap();
        sandbox.zmlc("run f.zmlc --input in")
    };
    let printed = run(&[1.0, 2.5, -3.0]).succeeds();
    assert_eq!(
        (printed.out.as_str(), printed.err.matches("no input `spare`").count()),
        (DOUBLED, 1)
    );
    run(&[0.0; 4]).fails(&["no bucket of entry `f`"]);
}

#[test]
fn numpy_files_go_in_and_come_out() {
    let sandbox = sandbox();
    let vector_shape = shape![2; f32];
    let both = trace_fn(|[a, b]| [a - b, a.convert(DType::BF16)], [&vector_shape; 2]).unwrap();
    let pair = trace_fn(|[a, b]| [a - b, b], [&vector_shape; 2]).unwrap();
    let pair = pair.with_output_names(["/head/Add_output_0", "out.1"]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("main", &trace_fn(|x| -x, &vector_shape).unwrap()).entry("pair", &pair);
    builder.entry("narrow", &both).platform(cpu()).write(sandbox.path("f.zmlc")).unwrap();
    let [a, b] = [vector(&[5f32, 7.0]), vector(&[1f32, 2.0])];
    Weights::from_arrays([("any", a.clone())]).save(sandbox.path("x.npy")).unwrap();
    Weights::from_arrays([("arr_0", a), ("arr_1", b.clone())])
        .save(sandbox.path("xy.npz"))
        .unwrap();

    sandbox.zmlc("run f.zmlc -i x.npy -o y.npy").succeeds();
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}";
    let header = format!("{header:117}\n");
    let data = vector(&[-5f32, -7.0]);
    let expected = [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), data.bytes()].concat();
    assert_eq!(sandbox.read("y.npy"), expected);

    sandbox.zmlc("run f.zmlc --entry pair -i xy.npz -o out.npz").succeeds();
    let out = Weights::open(sandbox.path("out.npz")).unwrap();
    assert!(sandbox.read("out.npz").starts_with(b"PK"));
    assert_eq!(out.read("/head/Add_output_0").unwrap(), vector(&[4f32, 5.0]));
    assert_eq!(out.read("out.1").unwrap(), b);

    sandbox.zmlc("run f.zmlc --entry pair -i x.npy").fails(&["holds one array", "numpy.savez"]);
    sandbox.zmlc("run f.zmlc --entry pair -i xy.npz -o y.npy").fails(&["there are 2", ".npz"]);
    sandbox
        .zmlc("run f.zmlc --entry narrow -i xy.npz -o y.npz")
        .fails(&["`result1`", "NumPy has no dtype for bf16"]);
}

#[test]
fn a_dash_is_standard_input() {
    let sandbox = sandbox();
    let piped = |file: &str, args: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&sandbox.read(file)).unwrap();
        let mut command = sandbox.zmlc(args);
        command.stdin(reader);
        command
    };
    piped("double.mlir", "compile - -o f.zmlc --no-kernels").succeeds();
    assert_eq!(piped("in", "run f.zmlc --input -").succeeds().out, DOUBLED);
    assert_eq!(piped("f.zmlc", "run - --input in").succeeds().out, DOUBLED);
    assert!(piped("f.zmlc", "inspect -").succeeds().out.contains("main(arg0: f32[3])"));
    piped("in", "run - --input -").fails(&["only one file"]);
}

#[test]
fn damaged_artifacts_are_refused_by_every_command() {
    let sandbox = sandbox();
    sandbox.zmlc("compile double.mlir -o f.zmlc").succeeds();
    let mut bytes = sandbox.read("f.zmlc");
    sandbox.write("half.zmlc", &bytes[..bytes.len() / 2]);
    *bytes.last_mut().unwrap() ^= 1;
    sandbox.write("flipped.zmlc", bytes);
    for command in ["run --input in", "verify", "inspect", "compile -o out.zmlc"] {
        sandbox.zmlc(&format!("{command} half.zmlc")).fails(&["half.zmlc", "truncated"]);
    }
    for command in ["run --input in", "verify"] {
        sandbox
            .zmlc(&format!("{command} flipped.zmlc"))
            .fails(&["checksum", "entries/main/0/native/cpu"]);
        sandbox
            .zmlc(&format!("{command} double.mlir"))
            .fails(&["double.mlir is not a zmlc artifact"]);
    }
}

#[test]
fn a_portable_artifact_compiles_once_with_one_warning() {
    let sandbox = sandbox();
    sandbox.zmlc("compile double.mlir -o f.zmlc --target portable").succeeds();
    assert!(sandbox.zmlc("verify f.zmlc").succeeds().out.contains("main: must be compiled here"));
    sandbox.zmlc("verify f.zmlc --strict").fails(&["would not load natively"]);
    sandbox.zmlc("run f.zmlc --input in --strict").fails(&[
        "no executable for this machine",
        "it needs:",
        "this host:",
    ]);
    for warnings in [1, 0] {
        let printed = sandbox.zmlc("run f.zmlc --input in").succeeds();
        assert_eq!(
            (printed.out.as_str(), printed.err.matches("warning:").count()),
            (DOUBLED, warnings)
        );
    }
}

#[test]
fn inspect_describes_weights_and_escapes_their_names() {
    let sandbox = sandbox();
    Weights::from_arrays([("a\x1b[2J", vector(&[0u8; 5]))]).save(sandbox.path("w")).unwrap();
    assert_eq!(
        sandbox.zmlc("inspect w").succeeds().out,
        "safetensors: 1 tensors, 5 elements, 5 B\n  a\\u{1b}[2J  u8[5]\n"
    );
    assert_eq!(
        sandbox.zmlc("inspect w --json").succeeds().json()["tensors"][0]["dims"],
        serde_json::json!([5])
    );
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the CPU levels are those of x86-64")]
fn cpu_levels_hold_on_an_older_processor() {
    let sandbox = sandbox();
    let on_nehalem = |args: &str| {
        sandbox
            .command("qemu-x86_64", &format!("-cpu Nehalem {} {args}", env!("CARGO_BIN_EXE_zmlc")))
    };
    sandbox.zmlc("compile double.mlir -o v2.zmlc --target cpu:x86-64-v2").succeeds();
    let printed = on_nehalem("run v2.zmlc --input in --strict").succeeds();
    assert_eq!(printed.out, DOUBLED);
    assert!(!printed.err.contains("SIGILL"), "{}", printed.err);
    assert_eq!(
        sandbox.zmlc("verify v2.zmlc --target cpu:x86-64-v2 --json").succeeds().json()["native"],
        true
    );

    sandbox.zmlc("compile double.mlir -o v3.zmlc --target cpu:x86-64-v3").succeeds();
    on_nehalem("run v3.zmlc --input in --strict").fails(&["with avx", "without avx"]);
    assert_eq!(on_nehalem("run v3.zmlc --input in").succeeds().out, DOUBLED);
    assert_eq!(
        sandbox.zmlc("verify v3.zmlc --target cpu:x86-64-v2 --json").succeeds().json()["native"],
        false
    );

    // XLA emits LZCNT here whatever the level, and an older processor runs it as BSR: a wrong number, not a fault.
    let program = trace_fn(|x| x.leading_zeros(), shape![; u64]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("f", &program).target("cpu:x86-64-v2").unwrap().platform(cpu());
    builder.write(sandbox.path("clz.zmlc")).unwrap();
    Weights::from_arrays([("arg0", Array::scalar(1u64))]).save(sandbox.path("one")).unwrap();
    assert_eq!(
        on_nehalem("run clz.zmlc --input one --strict").succeeds().out,
        "result0: u64[] = 63\n"
    );
    // What LLVM was told holds for that program alone.
    assert_eq!(program.compile(cpu()).unwrap().call(1u64).unwrap().item::<u64>().unwrap(), 63);
    // With nowhere to write LLVM's instructions, zmlc cannot keep LZCNT out, and records the need.
    let mut again = sandbox.zmlc("compile clz.zmlc -o clz.zmlc --target cpu:x86-64-v2");
    assert!(again.env("TMPDIR", "absent").succeeds().err.contains("XLA used lzcnt"));
    on_nehalem("run clz.zmlc --input one --strict").fails(&["without lzcnt"]);
    assert_eq!(on_nehalem("run clz.zmlc --input one").succeeds().out, "result0: u64[] = 63\n");

    // A whole model, in which XLA would use BMI1, gives the same text there.
    sandbox
        .command("cp", "-rT")
        .arg(repository("tests/fixtures/models/llama3"))
        .arg("model")
        .succeeds();
    sandbox
        .command("cp", "-rT")
        .arg(repository("tests/fixtures/models/tokenizer"))
        .arg("model")
        .succeeds();
    let printed = sandbox
        .zmlc("compile model -o llama.zmlc --lengths 8 --batches 1 --target cpu:x86-64-v2")
        .succeeds();
    assert_eq!(printed.err.lines().count(), 3, "{}", printed.err);
    let generate = "generate llama.zmlc --strict --max-tokens 5 --prompt hello";
    assert_eq!(on_nehalem(generate).succeeds().out, sandbox.zmlc(generate).succeeds().out);
}
