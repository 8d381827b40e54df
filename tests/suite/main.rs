//! Every test that needs the real plugin, in one binary, because each binary links MLIR.

mod accelerators;
mod artifacts;
mod bench;
mod cli;
mod custom_calls;
mod data;
mod deployment;
mod derived;
mod dimensions;
mod examples;
mod frozen;
mod hardship;
mod kernels;
mod memory;
mod models;
mod modules;
mod non_finite;
mod onnx;
mod ops;
mod runtime;
mod sharding;
mod snapshots;
mod stand_in_driver;
mod support;
mod taps;
mod tracing;
