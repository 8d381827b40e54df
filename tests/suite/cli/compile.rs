use zmlc::prelude::*;

use super::{DOUBLE, DOUBLED, sandbox};
use crate::support::*;

fn with_jax_files() -> Sandbox {
    let sandbox = sandbox();
    std::os::unix::fs::symlink(repository("tests/fixtures/jax"), sandbox.path("jax")).unwrap();
    sandbox
}

#[track_caller]
fn assert_gives_jax_result(sandbox: &Sandbox, input: &str) {
    sandbox.zmlc(&format!("run mlp.zmlc --strict --input {input} --output out")).succeeds();
    let [got, expected] =
        ["out", "jax/expected.safetensors"].map(|name| Weights::open(sandbox.path(name)).unwrap());
    assert!(got.iter().eq(expected.iter()));
    assert_eq!(got.read("result1").unwrap(), expected.read("result1").unwrap());
    for (got, expected) in
        got.read("result0").unwrap().scalars().zip(expected.read("result0").unwrap().scalars())
    {
        assert!((got.to_f64() - expected.to_f64()).abs() < 1e-6, "{got} is not {expected}");
    }
}

#[test]
fn jax_exports_give_jaxs_result() {
    let sandbox = with_jax_files();
    for source in ["jax/mlp.mlir", "jax/mlp.mlirbc"] {
        sandbox.zmlc(&format!("compile {source} -o mlp.zmlc")).succeeds();
        assert_gives_jax_result(&sandbox, "jax/args.safetensors");

        let args = format!(
            "compile {source} -o mlp.zmlc --weights jax/weights.safetensors --arg-names jax/names.json"
        );
        assert!(
            sandbox
                .zmlc(&args)
                .succeeds()
                .err
                .contains("warning: 1 unused weight(s) left out: `extra`")
        );
        assert_gives_jax_result(&sandbox, "jax/x.npz");
        let stored = sandbox.zmlc("inspect mlp.zmlc --stablehlo").output().unwrap().stdout;
        assert_eq!(stored, sandbox.read(source), "the user's file is stored as given");
    }
}

#[test]
fn argument_names_cannot_hide_a_mistake() {
    let sandbox = with_jax_files();
    let compile = |names: &str| {
        sandbox.write("names", names);
        sandbox.zmlc(
            "compile jax/mlp.mlir -o mlp.zmlc --weights jax/weights.safetensors --arg-names names",
        )
    };
    compile(r#"["fc1.b", "fc1.w", "fc2.w"]"#).fails(&[
        "3 names",
        "4 arguments",
        "module_kept_var_idx",
    ]);
    compile(r#"["fc1.b", "fc1.w", "fc3w", "x"]"#).fails(&["no weight `fc3w`", "`fc2.w`"]);
    compile(r#"["fc1.w", "fc1.b", "fc2.w", "x"]"#).fails(&[
        "weight `fc1.w`",
        "expected: f32[5]",
        "found:    f32[4, 5]",
    ]);
    compile(r#"{"a": 1}"#).fails(&["JSON array"]);
    compile("[1]").fails(&["item 0"]);
    sandbox
        .zmlc("compile jax/mlp.mlir -o mlp.zmlc --weights jax/weights.safetensors")
        .fails(&["--arg-names"]);

    compile("\u{feff}[\"fc1.b\", \"fc1.w\",\r\n \"fc2.w\", {\"input\": \"x\"}]\r\n").succeeds();
    assert_gives_jax_result(&sandbox, "jax/x.npz");
    compile(r#"["fc1.b", "fc1.w", "fc2.w", null]"#).succeeds();
    assert_gives_jax_result(&sandbox, "jax/args.safetensors");
}

#[test]
fn bad_sources_are_explained_and_leave_the_output_alone() {
    let sandbox = with_jax_files();
    sandbox.write("empty", "");
    sandbox.write("syntax", DOUBLE.replace("%x, %x", "%x, %nope"));
    sandbox.write("no_main", DOUBLE.replace("@main", "@other").repeat(2));
    sandbox.write("types", DOUBLE.replace("-> tensor<3xf32>", "-> tensor<4xf32>"));
    sandbox.write("dynamic", DOUBLE.replace("3xf32", "?xf32"));
    sandbox.write("truncated", &sandbox.read("jax/mlp.mlirbc")[..200]);
    sandbox.write("tuple", "func.func @main(%x: tuple<tensor<f32>>) -> tuple<tensor<f32>> { return %x : tuple<tensor<f32>> }");
    sandbox.write(
        "pointer.onnx",
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    );
    sandbox.write("exported.pt2", "PK\x03\x04");
    sandbox.write("script", "PK\x03\x04 m/data.pkl m/constants.pkl");
    std::fs::copy(repository("weights/tests/fixtures/legacy.pt"), sandbox.path("legacy")).unwrap();
    let cases: [(&str, &[&str]); 21] = [
        ("pointer.onnx", &["Git LFS pointer", "git lfs pull"]),
        ("exported.pt2", &["torch.onnx.export(torch.export.load(\"exported.pt2\")"]),
        ("script", &["TorchScript", "torch.jit.load(\"script\")", "torch.onnx.export"]),
        ("legacy", &["load_state_dict(torch.load(\"legacy\"))", "torch.onnx.export"]),
        ("absent", &["absent", "No such file"]),
        ("empty", &["empty"]),
        ("syntax", &["syntax", "2:26", "undeclared SSA value"]),
        ("no_main", &["no_main"]),
        ("types", &["tensor<4xf32>"]),
        ("dynamic", &["concrete shapes"]),
        ("truncated", &["truncated"]),
        ("tuple", &["tuple"]),
        ("in", &["holds weights"]),
        ("jax", &["jax has no config.json"]),
        ("jax/symbolic.mlir", &["symbolic shapes", "export it again"]),
        ("jax/symbolic.mlirbc", &["symbolic shapes", "export it again"]),
        ("jax/multi.mlir", &["multi-platform", "platforms=[\"cpu\"]"]),
        ("jax/multi.mlirbc", &["multi-platform", "platforms=[\"cpu\"]"]),
        ("jax/container.bin", &["JAX's own container", "mlir_module()"]),
        ("jax/lapack.mlirbc", &["lapack_spotrf_ffi", "jaxlib"]),
        ("double.mlir --target gpu", &["unknown target `gpu`", "cpu:native"]),
    ];
    sandbox.write("out.zmlc", "precious");
    for (source, causes) in cases {
        sandbox.zmlc(&format!("compile {source} -o out.zmlc")).fails(causes);
        assert_eq!(sandbox.read("out.zmlc"), b"precious");
    }
    sandbox.zmlc("compile double.mlir -o nowhere/out.zmlc").fails(&["folder does not exist"]);
    sandbox.zmlc("compile double.mlir -o double.mlir").fails(&["also an input"]);
}

#[test]
fn an_abort_inside_xla_is_an_error() {
    // The pinned plugin throws an exception at this valid program, and exits at an unknown flag.
    let sandbox = sandbox();
    let module = "func.func @main(%x: tensor<2x3x4xi4>) -> (tensor<4x2x3xi4>, tensor<8x3xi4>) {
        %y = stablehlo.transpose %x, dims = [2, 0, 1] : (tensor<2x3x4xi4>) -> tensor<4x2x3xi4>
        %z = stablehlo.reshape %y : (tensor<4x2x3xi4>) -> tensor<8x3xi4>
        return %y, %z : tensor<4x2x3xi4>, tensor<8x3xi4>
    }";
    sandbox.write("packed.mlir", module);
    sandbox.zmlc("compile packed.mlir -o out.zmlc").fails(&["XLA gave up", "packed.mlir"]);
    sandbox
        .zmlc("compile double.mlir -o out.zmlc")
        .env("XLA_FLAGS", "--xla_nonsense=1")
        .fails(&["xla_nonsense"]);
    assert!(!sandbox.path("out.zmlc").exists());
}

#[test]
fn text_may_come_from_windows() {
    let (sandbox, text) = (sandbox(), format!("\u{feff}{}", DOUBLE.replace('\n', "\r\n")));
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        sandbox.write("windows.mlir", bytes);
        sandbox.zmlc("compile windows.mlir -o out.zmlc").succeeds();
        assert_eq!(sandbox.zmlc("run out.zmlc --input in").succeeds().out, DOUBLED);
    }
}

#[test]
fn targets_can_be_added_to_an_artifact_in_place() {
    let sandbox = with_jax_files();
    sandbox.zmlc("compile jax/mlp.mlir -o mlp.zmlc --target portable --weights jax/weights.safetensors --arg-names jax/names.json").succeeds();
    sandbox.zmlc("compile mlp.zmlc -o mlp.zmlc --target cpu:native").succeeds();
    sandbox.zmlc("compile mlp.zmlc -o mlp.zmlc --target cpu --target cpu:native").succeeds();
    let json = sandbox.zmlc("inspect mlp.zmlc --json").succeeds().json();
    assert_eq!(
        json["targets"],
        serde_json::json!([{"name": "portable"}, {"name": "cpu:native"}, {"name": "cpu"}])
    );
    assert_eq!(json["entries"][0]["name"], "main");
    assert_eq!(json["entries"][0]["buckets"][0]["native"].as_array().unwrap().len(), 2);
    assert_gives_jax_result(&sandbox, "jax/x.npz");
}

#[test]
fn a_cargo_package_is_built_and_run() {
    let sandbox = sandbox();
    let weight = Array::new(shape![2, 3; f32], &[1f32, 0.0, 0.0, 0.0, 1.0, 0.0]).unwrap();
    Weights::from_arrays([("weight", weight), ("bias", vector(&[0f32, 0.0]))])
        .save(sandbox.path("weights"))
        .unwrap();
    let compile = |args: &str| {
        let mut command = sandbox.zmlc(&format!("compile -o out.zmlc {args}"));
        command.arg(repository("examples/export"));
        command
    };
    compile("").fails(&["add --weights"]);
    compile("--weights weights --dtype f16").fails(&["dot: the dtypes f16 and f32 differ"]);
    compile("--weights weights --target cpu:native").succeeds();
    assert_eq!(
        sandbox.zmlc("run out.zmlc --input in --strict").succeeds().out,
        "class: i32[] = 1\n"
    );

    compile("--weights weights --dim row=2").fails(&["no dimension `row`", "there are: `rows`"]);
    compile("--weights weights --dim rows=1,2 --batch rows --target portable").succeeds();
    let rows = Array::new(shape![3, 3; f32], &[1f32, 0.0, 0.0, 0.0, 1.0, 0.0, 1.0, 2.0, 0.0]);
    Weights::from_arrays([("features", rows.unwrap())]).save(sandbox.path("rows")).unwrap();
    let classes = "class: i32[rows=3] = [0, 1, 1]\n";
    assert_eq!(sandbox.zmlc("run out.zmlc --input rows").succeeds().out, classes);
    compile("--weights weights --dim rows=3 --fix rows").succeeds();
    assert_eq!(sandbox.zmlc("run out.zmlc").succeeds().out, classes);

    std::fs::create_dir_all(sandbox.path("plain/src")).unwrap();
    sandbox
        .write("plain/Cargo.toml", "[workspace]\n[package]\nname = \"plain\"\nedition = \"2024\"");
    sandbox.write("plain/src/main.rs", "fn main() {}");
    sandbox.zmlc("compile plain -o out.zmlc").fails(&["export_main"]);
}

#[test]
fn targets_are_listed_and_an_unknown_one_is_refused_with_its_platforms() {
    let sandbox = sandbox();
    let listed = sandbox.zmlc("targets --json").succeeds().json();
    let find =
        |name: &str| listed.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    for name in [
        "cuda:a100",
        "cuda:h100",
        "rocm:gfx90a",
        "rocm:gfx942",
        "tpu:v4:2x2x1",
        "tpu:v5p:2x2x1",
        "tpu:v6e:2x2",
    ] {
        assert_eq!(find(name)["plugin_installed"], false);
    }
    assert_eq!(find("tpu:v5e:2x2")["device_memory"], 16u64 << 30);
    assert_eq!(find("cpu")["plugin_installed"], true);
    assert!(
        sandbox
            .zmlc("targets")
            .succeeds()
            .out
            .contains("cuda:h100        NVIDIA H100 80GB HBM3 (sm_90)")
    );

    for (target, offered, absent) in [
        ("cuda:h900", "cuda:h100", "tpu:"),
        ("cuda", "cuda:a100", "tpu:"),
        ("tpu:v5e:3x3", "tpu:v5e:2x4", "cuda:"),
        ("gpu", "rocm:gfx942", "gpu,"),
    ] {
        let printed = sandbox
            .zmlc(&format!("compile double.mlir -o m.zmlc --target {target}"))
            .fails(&["unknown target", offered]);
        assert!(!printed.err.contains(absent), "{}", printed.err);
    }
}
