//! The `zmlc` program.

mod buckets;
mod check;
mod compile;
mod help;
pub mod hub;
mod inspect;
mod overwriting;
mod plugin;
mod run;

use crate::support::*;

const DOUBLE: &str = "func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.add %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}";

/// Holds `double.mlir`, and `in`, an input for it.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("double.mlir", DOUBLE);
    zmlc::Weights::from_arrays([("arg0", vector(&[1f32, 2.5, -3.0]))])
        .save(sandbox.path("in"))
        .unwrap();
    sandbox
}

const DOUBLED: &str = "result0: f32[3] = [2, 5, -6]\n";

#[test]
fn wrong_usage_exits_with_2() {
    let sandbox = sandbox();
    for args in ["", "frobnicate", "compile double.mlir", "run", "plugin install gpu"] {
        sandbox.zmlc(args).exits(2);
    }
    assert!(
        sandbox
            .zmlc("--version")
            .succeeds()
            .out
            .starts_with(concat!("zmlc ", env!("CARGO_PKG_VERSION")))
    );
}

#[test]
fn the_deployed_crates_need_no_llvm_and_no_http_client() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let tree = cargo
        .args(["tree", "--offline", "-p", "zmlc-runtime", "-p", "zmlc-text", "--prefix", "none"])
        .current_dir(repository(""))
        .succeeds()
        .out;
    let crates: Vec<&str> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(crates.contains(&"zmlc-pjrt-sys"), "{tree}");
    for banned in [
        "melior",
        "mlir-sys",
        "bindgen",
        "clang-sys",
        "ureq",
        "reqwest",
        "hyper",
        "http",
        "curl",
        "hf-hub",
    ] {
        assert!(!crates.contains(&banned), "a deployed crate depends on {banned}");
    }
}
