//! Binding and calling compiled programs.

pub(crate) mod arg;
pub(crate) mod check;
pub(crate) mod executable;
mod listing;
#[allow(unsafe_code)]
mod loan;
pub(crate) mod process;
mod program;
pub(crate) mod sharded;
pub(crate) mod shared;
pub(crate) mod signature;
pub(crate) mod sources;
#[allow(unsafe_code)]
mod spares;
mod uploads;
pub(crate) mod varying;
