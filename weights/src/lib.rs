//! Memory-mapped readers for model weights: safetensors, GGUF, PyTorch and NumPy files.
//!
//! The format is found from the content. Opening a file reads its headers only, and no reader
//! executes anything. Start at [`Weights`], or at [`ModelFiles`] for a folder or a hub repository.

mod archive;
mod error;
mod file;
mod folder;
mod format;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod identity;
mod index;
mod json;
mod lazy;
mod model;
mod numpy;
mod safetensors;
mod stored;
mod suggest;
mod tensor;
mod torch;
mod weights;

pub use error::Error;
pub use format::Format;
pub use lazy::LazyArray;
pub use model::ModelFiles;
pub use tensor::Storage;
pub use weights::Weights;

/// What zmlc's other crates need from this one. Not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        format::explain_wrapping,
        identity::WeightId,
        json::{excess as json_excess, python_excess as python_json_excess},
        suggest::nearest,
    };

    /// Reading and replacing whole files.
    pub mod file {
        pub use crate::file::*;
    }
}
