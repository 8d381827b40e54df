//! Reading what lies beside a model's weights, as transformers does.

mod adapter;
pub(crate) mod byte_level;
mod folder;
pub(crate) mod generation;
mod json;
pub(crate) mod quantized;
mod text;
pub(crate) mod tokenizer;
pub(crate) mod unused;

pub use folder::Folder;
pub(crate) use folder::TOKENIZER;
pub use json::Json;
pub use text::TextAssets;

pub(crate) const ONNX_ROUTE: &str = "help: export it to ONNX, as `optimum-cli export onnx --model MODEL exported` does, and run `zmlc compile exported/model.onnx`";
