//! Loads zmlc artifacts and runs them through PJRT. It needs neither LLVM nor a network.
//!
//! ```no_run
//! use zmlc_runtime::{Array, Artifact, Platform, shape};
//!
//! let platform = Platform::auto()?;
//! let model = Artifact::open("mnist.zmlc")?.load(&platform);
//! let image = Array::zeros(shape![28, 28; u8])?;
//! let digit: u8 = model.entry("classify")?.call(&image)?.item()?;
//! # Ok::<(), zmlc_runtime::Error>(())
//! ```
//!
//! Every handle is `Send + Sync`, keeps alive what it needs, and may be dropped in any order.

mod arg;
pub mod artifact;
mod blocks;
mod buffer;
mod cache;
mod compile;
mod container;
mod cpu;
pub mod custom;
mod device;
mod device_trace;
mod error;
mod executable;
mod gpu;
mod hlo;
mod kernels;
mod layout;
mod machine;
mod memory;
mod options;
mod overlap;
mod params;
mod pending;
#[allow(unsafe_code)]
mod pjrt;
mod platform;
mod profile;
mod select;
mod serialized;
mod sharded;
mod signature;
mod target;
mod value;

pub use arg::Arg;
pub use artifact::{Artifact, Form, LoadOptions, LoadedArtifact};
pub use blocks::runs_as_blocks;
pub use buffer::Buffer;
pub use cache::{CacheUsage, CompileCache};
pub use device::{Device, Upload};
pub use device_trace::DeviceTrace;
pub use error::{Error, Result};
pub use executable::{Executable, MemoryNeeds};
pub use machine::Mismatch;
pub use memory::{AllocatorStats, MemoryStats};
pub use options::{CompileOptions, XlaFlag};
pub use params::Params;
pub use pending::Pending;
pub use platform::{Platform, PlatformOptions};
pub use profile::{OpTime, Profiler};
pub use select::{Availability, Survey};
pub use sharded::Mesh;
pub use signature::{Output, Parameter, Role, Signature};
pub use target::Target;
pub use value::Value;
pub use zmlc_pjrt_plugins::{self as plugins, PlatformKind};
pub use zmlc_shape::{
    self as shapes, Array, Axis, Bytes, Complex, DType, Dim, Element, F8E4M3FN, F8E5M2, I4, Scalar,
    Shape, U4, bf16, f16, shape,
};
pub use zmlc_weights::{self as weights, Weights};

/// What `zmlc-compiler` needs from this crate. Not public API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use zmlc_ffi::internal as ffi;

    pub use crate::{
        artifact::manifest::*,
        blocks::{device_array, device_blocks},
        compile::{Compiled, Source, compile, compile_native, learn_signature},
        container::{SectionId, Writer},
        cpu::host_features,
        machine::Machine,
        target::cross::{check_for, cross_compile},
    };
}
