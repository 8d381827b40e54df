//! Every test that needs the real plugin, in one binary, because each binary links MLIR.

mod artifacts;
mod cli;
mod data;
mod examples;
mod modules;
mod runtime;
mod support;
mod tracing;
