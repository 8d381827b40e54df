//! The tests that also need the TPU plugin, which not every package index offers.

use super::*;

const THREE: Targets = Targets(&[CPU, H100, ("tpu:v5e:2x2", "TPU v5 lite")]);

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the vendors' plugins"]
fn mnist_for_three_platforms_still_runs_here() {
    assert!(
        verdict(&mnist_still_runs_here(THREE), "tpu:v5e:2x4")
            .contains("it needs:  the topology 2x2x1\n  this host: the topology 2x4x1")
    );
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the vendors' plugins"]
fn an_onnx_model_compiles_for_three_platforms() {
    an_onnx_model_compiles(THREE);
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn batches_and_blocks_compile_for_three_platforms() {
    batches_and_blocks_compile(THREE);
}

#[test]
#[ignore = "needs the hub and the vendors' plugins"]
fn smollm2_for_three_platforms_still_generates_here() {
    smollm2_still_generates_here(THREE);
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_sharded_model_holds_collectives_and_a_quarter_of_its_weights() {
    let sandbox = sharded_holds_collectives_and_a_quarter_of_its_weights(THREE);
    offline(&sandbox, "compile p.zmlc -o m.zmlc --target tpu:v5e:1x1")
        .fails(&["sharded over 4 devices, but tpu:v5e:1x1 has 1"]);
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn every_cuda_and_tpu_target_compiles() {
    every_target_compiles(&[PlatformKind::Cuda, PlatformKind::Tpu]);
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn what_does_not_fit_the_device_is_refused() {
    let sandbox = Sandbox::new();
    // 32 GiB of weights.
    let large = mlp(1 << 22);
    compile(&sandbox, &large, "tpu:v5e")
        .fails(&["does not fit in the memory of tpu:v5e:2x2", "each device: 17179869184 bytes"]);
    compile(&sandbox, &four_ways(&large), "tpu:v5e").succeeds();
    compile(&sandbox, &wasteful(), "tpu:v5e").fails(&["memory"]);
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_custom_op_without_a_body_is_refused() {
    compile(&Sandbox::new(), &printing(), "tpu:v5e")
        .fails(&["custom op `zmlc.print` has no body for tpu"]);
}
