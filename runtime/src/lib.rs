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

pub mod artifact;
mod call;
mod compile;
pub mod custom;
mod data;
mod derive;
mod error;
mod kernels;
#[allow(unsafe_code)]
mod pjrt;
mod platform;
mod profile;

pub use artifact::{Artifact, Form, LoadOptions, LoadedArtifact, LoadedEntry};
pub use call::{
    arg::Arg,
    executable::{Executable, MemoryNeeds},
    sharded::Mesh,
    signature::{Output, Parameter, Role, Signature},
    varying::Range,
};
pub use compile::{
    cache::{CacheUsage, CompileCache},
    options::{CompileOptions, MeantFor, ProductType, XlaFlag},
};
pub use data::{buffer::Buffer, params::Params, pending::Pending, value::Value};
pub use error::{Error, Result};
pub use platform::{
    Platform, PlatformOptions,
    device::{Device, Upload},
    machine::Mismatch,
    memory::{AllocatorStats, MemoryStats},
    select::{Availability, Survey},
    target::Target,
};
pub use profile::{
    device_trace::DeviceTrace,
    profiler::{OpTime, Profiler},
};
pub use zmlc_pjrt_plugins::{self as plugins, PlatformKind};
pub use zmlc_shape::{
    self as shapes, Array, Axis, Bytes, Complex, DType, Dim, Element, F8E4M3FN, F8E5M2, I4, Scalar,
    Shape, Size, U4, bf16, f16, shape,
};
pub use zmlc_weights::{self as weights, Weights};

/// What `zmlc-compiler` needs from this crate. Not public API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::custom::bound::IsBound;
    pub use zmlc_ffi::internal as ffi;

    pub use crate::{
        artifact::{
            dimension::{Place, ShapeTable, same_names},
            forms::{
                PTX_FORM, architecture, architecture_of, forms_for, forms_for_target, passes_trial,
            },
            load::{imitating, only_portable, runs_as, trusts_kernels},
            manifest::*,
            snapshots::Snapshots,
        },
        call::{
            check::{Check, Rule},
            process::Process,
            shared::{Caller, Input, SharedBuffer},
            sources::{WeightFiles, WeightSource},
            varying::{Extent, Function, Requirement, Varying},
        },
        compile::{
            compile, compile_native,
            compiled::{Compiled, Contents},
            cross::{check_for, cross_compile},
            hlo::parsed_signature,
            learn_signature,
            options::with_llvm_option,
            parse::parse,
            source::Source,
        },
        custom::taps::Tap,
        data::{
            blocks::{check_format, device_array, device_blocks},
            container::{SectionId, Writer},
            window,
        },
        pjrt::check_not_forked,
        platform::{cpu::host_features, machine::Machine},
    };
}
