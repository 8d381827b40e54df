//! Arrays on devices, trees of them, and the bytes that carry them there.

pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod container;
pub(crate) mod layout;
pub(crate) mod overlap;
pub(crate) mod params;
pub(crate) mod pending;
pub(crate) mod value;
pub mod window;
