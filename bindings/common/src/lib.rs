//! What the C and Python bindings share: options and errors by name, and where warnings go.

mod kind;
mod options;
mod warnings;

pub use kind::{Kind, finish_name};
pub use options::{load, with_number};
pub use warnings::forward_warnings;
