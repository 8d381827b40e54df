//! Importing ONNX.

mod cases;
