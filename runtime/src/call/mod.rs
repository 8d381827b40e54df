//! Binding and calling compiled programs.

pub(crate) mod arg;
pub(crate) mod executable;
mod listing;
mod program;
pub(crate) mod sharded;
pub(crate) mod signature;
mod uploads;
