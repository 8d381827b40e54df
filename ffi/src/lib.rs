//! Custom ops: Rust code that a compiled program calls. Start at [`CustomOp`].

mod attributes;
mod bindings;
mod buffers;
#[allow(unsafe_code)]
mod cuda;
#[allow(unsafe_code)]
mod frame;
#[allow(unsafe_code)]
mod handler;
mod op;
mod primitive;
mod stopwatch;

pub use buffers::{AnyIn, AnyOut, In, InOut, Inputs, Out, Outputs};
pub use op::{CustomOp, DeviceSlice, Gpu, GpuCall, OpError};

/// What the runtime and the compiler need from this crate. Not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        attributes::{Attribute, encode},
        bindings::{Bindings, KernelHost, KernelOutput},
        buffers::{Slot, Slots},
        cuda::{download, probe_cuda_driver},
        handler::{
            ATTRIBUTES, BINDINGS_TYPE, FAILURE, Handler, KERNEL_TARGET, NAME, TARGET, VERSION,
            kernel_handler, named_handler, shared_handler,
        },
        op::stand_in_call,
        primitive::dtype_from_xla,
        stopwatch::{Lap, Stopwatch},
    };
}
