//! An input is an ONNX model, which is read and traced.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    _ = zmlc_onnx::Model::from_bytes(input.to_vec()).and_then(|it| it.import(&Default::default()));
});
