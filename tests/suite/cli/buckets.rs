//! Several StableHLO files as one entry, and the flags for shapes that vary.

use serde_json::json;
use zmlc::prelude::*;

use super::sandbox;
use crate::support::*;

/// Holds `2.mlir` and `4.mlir`, which compute `x * w + b` for that many rows, with `w` in `weights`.
fn with_modules() -> Sandbox {
    let sandbox = sandbox();
    for rows in [2, 4] {
        let module = "func.func @main(%w: tensor<i32>, %x: ROWS, %b: tensor<i32>) -> ROWS {
          %ws = stablehlo.broadcast_in_dim %w, dims = [] : (tensor<i32>) -> ROWS
          %bs = stablehlo.broadcast_in_dim %b, dims = [] : (tensor<i32>) -> ROWS
          %y = stablehlo.multiply %x, %ws : ROWS
          %z = stablehlo.add %y, %bs : ROWS
          return %z : ROWS
        }";
        sandbox
            .write(&format!("{rows}.mlir"), module.replace("ROWS", &format!("tensor<{rows}xi32>")));
    }
    sandbox.write("names", r#"["w", {"input": "input.1"}, {"input": "b"}]"#);
    for (file, name, array) in [
        ("weights", "w", Array::scalar(10)),
        ("fixed.npz", "b", Array::scalar(1)),
        ("five.npy", "", ramp(shape![5; i32])),
    ] {
        Weights::from_arrays([(name, array)]).save(sandbox.path(file)).unwrap();
    }
    sandbox
}

#[test]
fn every_command_honours_a_declaration() {
    let sandbox = with_modules();
    sandbox
        .zmlc("compile 2.mlir 4.mlir -o f.zmlc --weights weights --arg-names names --fix fixed.npz --pad input.1:0")
        .succeeds();
    sandbox.zmlc("run f.zmlc -i five.npy").fails(&["`input.1:0` = 5", "= 2 or 4, or less"]);

    sandbox.zmlc("compile f.zmlc -o f.zmlc --batch input.1:0 --target portable").succeeds();
    let printed = sandbox.zmlc("run f.zmlc -i five.npy --strict").succeeds();
    assert_eq!(printed.out, "result0: i32[5] = [1, 11, 21, 31, 41]\n");

    let line =
        "  input.1:0 = 2, 4 on (input.1:0) -> (result0:0); other sizes are padded or split\n";
    assert!(sandbox.zmlc("inspect f.zmlc").succeeds().out.contains(line));
    assert_eq!(
        sandbox.zmlc("inspect f.zmlc --json").succeeds().json()["entries"][0]["dimensions"],
        json!([{
            "name": "input.1:0", "declared": "batch", "sizes": [2, 4],
            "inputs": [["input.1", 0]], "outputs": [["result0", 0]],
        }])
    );
    let measured = sandbox.zmlc("bench f.zmlc -i five.npy --runs 1 --json").succeeds().json();
    let buckets = measured["entries"][0]["buckets"].as_array().unwrap();
    assert!(buckets.iter().map(|it| &it["inputs"][0]["dims"][0]).eq(&[json!(4), json!(2)]));
}

#[test]
fn files_and_flags_that_do_not_go_together_are_refused() {
    let sandbox = with_modules();
    let text = String::from_utf8(sandbox.read("4.mlir")).unwrap();
    sandbox.write("float.mlir", text.replace("i32", "f32"));
    let cases: [(&str, &[&str]); 9] = [
        ("2.mlir double.mlir", &["2.mlir and double.mlir cannot be", "3 argument(s)", "has 1"]),
        ("2.mlir float.mlir", &["`arg0` is i32[] in the first and f32[] in the second"]),
        ("2.mlir 2.mlir", &["the same shapes"]),
        ("2.mlir .", &["only StableHLO files"]),
        ("2.mlir --batch rows", &["no dimension `rows`", "INPUT:AXIS"]),
        ("2.mlir --dim arg1:0=2", &["--dim does not apply", "a file for each size"]),
        ("2.mlir --dim rows", &["invalid --dim", "NAME=N"]),
        ("2.mlir --fix fixed.npz", &["cannot fix `b`", "`arg0`"]),
        (". --fix fixed.npz", &["--fix does not apply"]),
    ];
    for (args, causes) in cases {
        sandbox.zmlc(&format!("compile {args} -o f.zmlc")).fails(causes);
    }
}
