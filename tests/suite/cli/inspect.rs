use serde_json::json;
use zmlc::{
    ops::{Dot, Window},
    prelude::*,
};

use crate::support::*;

/// The lines about ops without a kernel.
fn left_to_xla(sandbox: &Sandbox, file: &str) -> Vec<String> {
    let text = sandbox.zmlc(&format!("inspect {file}")).succeeds().out;
    text.lines()
        .filter_map(|line| line.strip_prefix("    no CPU kernel: "))
        .map(Into::into)
        .collect()
}

#[test]
fn heavy_ops_without_a_kernel_are_listed() {
    let sandbox = Sandbox::new();
    let forward = |(x, n): (Tensor, Tensor)| {
        let products = Tensor::reduce_window(n, Tensor::new(1), 0, Window::new(2), |a, b| a * b);
        (x.dot_general(x, Dot::new().contract(1, 1)), n.matmul(n).matmul(n), products)
    };
    let program = trace_fn(forward, (shape![32, 64; f32], shape![4, 4; i32])).unwrap();
    for (file, kernels) in [("with.zmlc", true), ("without.zmlc", false)] {
        let mut builder = Artifact::builder();
        builder.entry("f", &program).kernels(kernels).target("portable").unwrap();
        builder.write(sandbox.path(file)).unwrap();
    }
    let all = [
        "1 x dot f32[32, 64], f32[32, 64] -> f32[32, 32]",
        "2 x dot i32[4, 4], i32[4, 4] -> i32[4, 4]",
        "1 x reduce_window i32[4, 4] -> i32[2, 4]",
    ];
    assert_eq!(left_to_xla(&sandbox, "without.zmlc"), all);
    assert_eq!(left_to_xla(&sandbox, "with.zmlc"), all[1..]);

    let json = sandbox.zmlc("inspect with.zmlc --json").succeeds().json();
    let square = json!({ "dtype": "i32", "dims": [4, 4] });
    assert_eq!(
        json["entries"][0]["buckets"][0]["without_kernel"][0],
        json!({ "op": "dot", "count": 2, "operands": [square, square], "results": [square] })
    );
}

#[test]
fn an_imported_module_is_read_in_its_own_syntax() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "m.mlir",
        r#"module @m attributes {mhlo.note = "stablehlo.dot \" : func.func"} {
          func.func private @"two of them"(%x: tensor<2x2xui8>) -> tensor<2x2xui8> {
            %0 = call @square(%x) : (tensor<2x2xui8>) -> tensor<2x2xui8>
            %1 = func.call @square(%0) : (tensor<2x2xui8>) -> tensor<2x2xui8>
            return %1 : tensor<2x2xui8>
          }
          func.func @main(%x: tensor<2x2xui8>, %i: tensor<1x8x3xf32>, %k: tensor<2x3x5xf32>) -> (tensor<2x2xui8>, tensor<1x7x5xf32>) {
            // %no = stablehlo.dot %x, %x : (tensor<9xf32>, tensor<9xf32>) -> tensor<f32>
            %0 = call @"two of them"(%x) : (tensor<2x2xui8>) -> tensor<2x2xui8>
            %1 = call @"two of them"(%0) : (tensor<2x2xui8>) -> tensor<2x2xui8>
            %2 = call @square(%1) : (tensor<2x2xui8>) -> tensor<2x2xui8>
            %3 = stablehlo.convolution(%i, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
              {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
              : (tensor<1x8x3xf32>, tensor<2x3x5xf32>)
              -> tensor<1x7x5xf32>
            return %2, %3 : tensor<2x2xui8>, tensor<1x7x5xf32>
          }
          func.func private @square(%x: tensor<2x2xui8>) -> tensor<2x2xui8> {
            %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<2x2xui8>, tensor<2x2xui8>) -> tensor<2x2xui8>
            return %0 : tensor<2x2xui8>
          }
          func.func private @unused(%x: tensor<7xf32>) -> tensor<f32> {
            %0 = stablehlo.dot %x, %x : (tensor<7xf32>, tensor<7xf32>) -> tensor<f32>
            return %0 : tensor<f32>
          }
        }"#,
    );
    sandbox.zmlc("compile m.mlir -o m.zmlc --no-kernels").succeeds();
    assert_eq!(
        left_to_xla(&sandbox, "m.zmlc"),
        [
            "1 x convolution f32[1, 8, 3], f32[2, 3, 5] -> f32[1, 7, 5]",
            "5 x dot u8[2, 2], u8[2, 2] -> u8[2, 2]"
        ]
    );

    // The rest of a damaged artifact is still described.
    let mut bytes = sandbox.read("m.zmlc");
    let at = bytes.windows(7).position(|window| window == b"@unused").unwrap();
    bytes[at] = 0xff;
    sandbox.write("damaged.zmlc", bytes);
    let printed = sandbox.zmlc("inspect damaged.zmlc").succeeds();
    assert!(printed.out.contains("main(arg0: ") && printed.err.contains("checksum"));

    sandbox.write("m.mlirbc", std::fs::read(repository("tests/fixtures/jax/mlp.mlirbc")).unwrap());
    sandbox.zmlc("compile m.mlirbc -o bytecode.zmlc").succeeds();
    assert_eq!(
        left_to_xla(&sandbox, "bytecode.zmlc"),
        ["unknown, as the program is bytecode or damaged"]
    );
    let json = sandbox.zmlc("inspect bytecode.zmlc --json").succeeds().json();
    assert_eq!(json["entries"][0]["buckets"][0].get("without_kernel"), Some(&json!(null)));
}

#[test]
fn only_the_heaviest_of_many_kinds_are_printed() {
    let sandbox = Sandbox::new();
    let program = trace_fn(
        |vectors: Vec<Tensor>| Vec::from_iter(vectors.into_iter().map(|x| x.matmul(x))),
        Vec::from_iter((2..13).map(|len| shape![len; i32])),
    );
    let mut builder = Artifact::builder();
    builder.entry("f", &program.unwrap()).target("portable").unwrap();
    builder.write(sandbox.path("m.zmlc")).unwrap();
    let lines = left_to_xla(&sandbox, "m.zmlc");
    assert_eq!(lines[0], "1 x dot i32[12], i32[12] -> i32[]");
    assert_eq!(lines[8..], ["3 more kind(s), which --json lists"]);
}

#[test]
fn the_first_release_s_artifact_shows_what_its_kernels_left() {
    let sandbox = Sandbox::new();
    sandbox.write("v1.zmlc", std::fs::read(repository("tests/fixtures/frozen/v1.zmlc")).unwrap());
    let json = sandbox.zmlc("inspect v1.zmlc --json").succeeds().json();
    let left = |name: &str| {
        let entry = json["entries"].as_array().unwrap().iter().find(|entry| entry["name"] == name);
        let ops = entry.unwrap()["buckets"][0]["without_kernel"].as_array().unwrap();
        ops.iter().map(|op| op["count"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(["generate", "rows", "rows_sharded"].map(left), [0, 0, 2]);
}

#[test]
fn sixty_cache_arrays_take_one_short_line() {
    let sandbox = Sandbox::new();
    let cache = vec![shape![h = 3, k = 16; f32]; 60];
    let step = |(x, cache): (Tensor, Vec<Tensor>)| (x + 1, cache);
    let program = trace_fn(step, (shape![; i32], donated(cache))).unwrap();
    let program = program.with_input_names(["x", "cache"]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("step", &program.with_output_names(["y", "cache"]).unwrap());
    builder.target("portable").unwrap().write(sandbox.path("m.zmlc")).unwrap();
    let text = sandbox.zmlc("inspect m.zmlc").succeeds().out;
    let line = "  step(x: i32[], cache.*: 60 x donated f32[h=3, k=16]) -> (y: i32[], cache.*: 60 x f32[h=3, k=16])";
    assert!(text.lines().any(|it| it == line), "{text}");
}
