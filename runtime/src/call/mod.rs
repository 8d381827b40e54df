//! Binding and calling compiled programs.

pub(crate) mod arg;
pub(crate) mod check;
pub(crate) mod executable;
mod listing;
mod program;
pub(crate) mod sharded;
pub(crate) mod signature;
pub(crate) mod sources;
mod uploads;
pub(crate) mod varying;
