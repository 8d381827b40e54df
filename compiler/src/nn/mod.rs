//! Standard layers. Their fields are named as PyTorch's are, so they load from its checkpoints.
//!
//! A layer converts its weights to the dtype of its input, so weights may be stored narrower than
//! the computation. Settings that no checkpoint holds, such as `eps`, have PyTorch's defaults; change
//! them as the layer loads, with `#[module(map = |norm| norm.with_eps(config.eps))]`. The
//! activations are methods of [`Tensor`](crate::Tensor).

mod attention;
mod cache;
mod conv;
mod experts;
mod linear;
mod norm;
mod rope;
mod step;

pub use attention::Attention;
pub use cache::KvCache;
pub use conv::Conv;
pub use experts::Experts;
pub use linear::{Embedding, Linear};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use rope::{Rope, RopeLayout, RopeScaling};
pub use step::Step;
