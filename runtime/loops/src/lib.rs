//! The loops behind the steps of a [`Plan`](zmlc_kernel_abi::Plan). Not public API.
//!
//! They are a crate of their own so that debug builds can optimize them, which is also why no
//! exported function is generic. The caller has checked every size and stride, aligns each array
//! for its elements, and gives an output that is zeroed and not empty.

#![forbid(unsafe_code)]

mod arithmetic;
mod axes;
mod copy;
mod fp8;

pub use arithmetic::{binary, sum, unary};
pub use copy::{concat, is_dense, view};
pub use fp8::{fp8, fp8_scales};
