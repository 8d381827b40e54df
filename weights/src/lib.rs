//! Memory-mapped readers for model weights: safetensors, zip-format PyTorch files and NumPy files.
//!
//! The format is found from the content. Opening a file reads its headers only, and no reader
//! executes anything. Start at [`Weights`].

mod archive;
mod error;
#[doc(hidden)]
pub mod file;
mod format;
mod numpy;
mod safetensors;
mod stored;
mod suggest;
mod torch;
mod weights;

pub use error::Error;
pub use format::Format;
#[doc(hidden)]
pub use suggest::nearest;
pub use weights::Weights;
