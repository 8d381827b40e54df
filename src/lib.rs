#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

extern crate self as zmlc;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "cli")]
pub use cli::{
    export::{Export, export_main},
    plugin::ensure_plugin,
};
pub use zmlc_compiler::*;
#[cfg(feature = "media")]
pub use zmlc_media as media;
pub use zmlc_models as models;
pub use zmlc_onnx as onnx;
pub use zmlc_runtime::{
    Arg, Array, Artifact, Buffer, CompileOptions, DType, Device, Executable, LoadOptions,
    LoadedArtifact, LoadedEntry, MemoryStats, Mesh, Params, Platform, PlatformKind,
    PlatformOptions, ProductType, Profiler, Shape, Target, Value, include_artifact, shape,
};
#[cfg(feature = "server")]
pub use zmlc_server as server;
pub use zmlc_text as text;

/// Compiles and runs the snippets of the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/models.md")]
    struct Models;
    #[doc = include_str!("../docs/runtime.md")]
    struct Runtime;
    #[doc = include_str!("../docs/sizes.md")]
    struct Sizes;
    #[doc = include_str!("../docs/custom-calls.md")]
    struct CustomCalls;
    #[doc = include_str!("../docs/sharding.md")]
    struct Sharding;
    #[doc = include_str!("../docs/debugging.md")]
    struct Debugging;
    #[doc = include_str!("../docs/pretrained.md")]
    struct Pretrained;
    #[doc = include_str!("../docs/onnx.md")]
    struct Onnx;
    #[doc = include_str!("../docs/text.md")]
    struct Text;
    #[cfg(feature = "media")]
    #[doc = include_str!("../docs/media.md")]
    struct Media;
}
