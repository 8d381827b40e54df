//! What a compiled program asks of a kernel. The compiler writes these types, and the runtime reads them.
//!
//! Artifacts hold their bytes, in postcard's format, so this crate only grows:
//!
//! - A type that has been released keeps its fields, their order and their meaning.
//! - Something new is a variant at the end of an enum, and `version` gives it a new [`VERSION`].
//! - `golden.rs` pins the bytes of each version.
//!
//! The Rust names are not public API.

#![forbid(unsafe_code)]

mod bytes;
mod call;
#[cfg(test)]
mod golden;
mod integer;
mod layout;
mod map;
mod names;
mod plan;
mod recurrent;
mod sized;
mod stateful;
mod window;

pub use bytes::*;
pub use call::*;
pub use integer::*;
pub use layout::*;
pub use map::*;
pub use plan::*;
pub use recurrent::*;
pub use sized::*;
pub use stateful::*;
pub use window::*;

/// The newest version. A runtime serves this one and every earlier one; 0 stands for no kernels.
pub const VERSION: u32 = 6;
