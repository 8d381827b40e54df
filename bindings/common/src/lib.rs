//! What the C and Python bindings share: calls for callers who cannot move values, and where warnings go.

mod call;
mod kind;
#[allow(unsafe_code)]
mod loan;
mod options;
mod process;
#[allow(unsafe_code)]
mod spares;
mod warnings;

pub use call::{Caller, Input, SharedBuffer};
pub use kind::{Kind, finish_name};
pub use options::{load, with_number};
pub use process::Process;
pub use warnings::forward_warnings;
