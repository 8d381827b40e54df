//! Traces models written as Rust structs to StableHLO, and builds artifacts from them.
//!
//! Most programs use this crate through `zmlc`. Start at [`Module`], [`Tensor`] and [`trace()`].

#![forbid(unsafe_code)]

extern crate self as zmlc_compiler;

mod artifact;
mod claims;
mod cpu;
mod emit;
mod error;
mod gpu;
mod intern;
mod ir;
mod module;
pub mod nn;
pub mod ops;
mod passes;
mod program;
mod sharding;
mod sizes;
mod spec;
mod stablehlo;
mod tensor;
mod trace;
mod tree;

pub use artifact::{ArtifactBuilder, BuildArtifact, BuildReport};
pub use error::{Error, Result, TraceError};
pub use module::{FromWeights, Module};
pub use ops::{Apply, cond, einsum, scan, switch, while_loop};
pub use program::Program;
pub use program::tracing::{eval, trace, trace_fn, trace_with_taps};
pub use sharding::Sharding;
pub use spec::{Donated, Spec, donated};
pub use tensor::Tensor;
pub use trace::labelled;
pub use tree::{Tree, Walk};
pub use zmlc_derive::{Module, Tree};
pub use zmlc_runtime::{self as runtime, Weights, artifact::Dims, custom};
#[doc(hidden)]
pub use {claims::Retrace, zmlc_kernel_abi::Cell};

/// What nearly every model needs: `use zmlc::prelude::*`.
pub mod prelude {
    pub use zmlc_runtime::{
        Array, Artifact, Buffer, DType, Executable, Platform, Shape, Size, Value, Weights, shape,
    };

    pub use crate::{
        Apply, BuildArtifact, FromWeights, Module, Program, Tensor, Tree, cond, donated, einsum,
        eval, nn, scan, switch, trace, trace_fn, trace_with_taps, while_loop,
    };
}

/// What the derives expand to. Not public API.
#[doc(hidden)]
pub mod __derive {
    pub use crate::module::{apply, load_each, load_vec, own_or_tied, with_axes};
}
