//! Reading what lies beside a model's weights, as transformers does.

mod folder;
pub(crate) mod generation;
mod json;
mod text;
mod tokenizer;

pub use folder::Folder;
pub(crate) use folder::TOKENIZER;
pub use json::Json;
pub use text::TextAssets;
