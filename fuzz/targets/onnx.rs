//! An input is an ONNX model, which is read and traced.

#![no_main]

// MLIR's libraries hold a `main` too. Naming the importer first links them after libFuzzer.
extern crate zmlc_onnx;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = zmlc_onnx::Model::from_bytes(input.to_vec()).and_then(|it| it.import(&Default::default()));
});
