//! Layers of a decoder that carry a state from each token to the next.

use serde::{Deserialize, Serialize};

/// Takes the layer's f32 operands, then each sequence's first position, its count of tokens, and its two slots: the one with
/// its state so far, and the one to write. The states become the second output.
///
/// The tokens of the sequences follow each other, and those that are left over give zeros. At position 0, a state is zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StatefulCall {
    pub tokens: usize,
    pub layer: Stateful,
}

/// What such a layer computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Stateful {
    /// A causal convolution of each feature on its own, perhaps with SiLU. It takes `[tokens, width]`, and `[taps + 1, width]`,
    /// which ends with the bias. A state is the last `taps - 1` inputs.
    Conv { width: usize, taps: usize, silu: bool },
    /// The gated delta rule, with so many heads and features for keys and for values.
    ///
    /// It takes each token's queries, keys and values side by side, and brings the first two to unit length. Then `[tokens, value heads]`
    /// twice: the logarithms of the decays, and the strengths. A state is `[value heads, key features, value features]`.
    /// A key head serves a run of value heads or, if they are `tiled`, every so many.
    Delta { heads: [usize; 2], widths: [usize; 2], tiled: bool },
}

/// Added to the squared length of a delta rule's query or key.
pub const DELTA_EPS: f32 = 1e-6;
