//! Standard layers. Their fields are named as PyTorch's are, so they load from its checkpoints.
//!
//! A layer converts its weights to the dtype of its input, so weights may be stored narrower than
//! the computation. Settings that no checkpoint holds, such as `eps`, have PyTorch's defaults; change
//! them as the layer loads, with `#[module(map = |norm| norm.with_eps(config.eps))]`. The
//! activations are methods of [`Tensor`](crate::Tensor).

mod attention;
mod cache;
mod causal_conv;
mod conv;
mod delta;
mod experts;
mod latent;
mod linear;
mod norm;
mod recurrence;
mod rope;
mod routing;
mod step;

pub use attention::Attention;
pub use cache::KvCache;
pub use causal_conv::CausalConv;
pub use conv::Conv;
pub use delta::GatedDelta;
pub use experts::Experts;
pub use latent::LatentAttention;
pub use linear::{Embedding, Linear};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use rope::{Rope, RopeLayout, RopeScaling};
pub use routing::Routing;
pub use step::Step;
