//! Convolutions and pooling of images that are stored as bytes. All are since version 6.

use serde::{Deserialize, Serialize};

use crate::{Activation, Byte, ConvCall, ConvLayout, PoolLayout, QuantizeCall};

/// A window over dense bytes, each of which stands for `(byte - zero) * scale`, and what follows it.
///
/// It takes the input, its zero point, its f32 scale, and the operands of `window`, of each step and of `quantize`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BytesCall {
    /// The type of the input and of its zero point.
    pub byte: Byte,
    /// What is made of each window.
    pub window: ByteWindow,
    /// What is then done to each value, in order.
    pub steps: Vec<ByteStep>,
    /// Without it, the result is f32. Here and in the steps, a division by a scale may be a product with its reciprocal.
    pub quantize: Option<QuantizeCall>,
    /// Whether each byte is then replaced by its entry in a last operand of 256.
    pub table: bool,
}

/// See [`BytesCall`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ByteWindow {
    /// Exact sums with a filter of this type, with no spread. The input may have a scale for each image.
    ///
    /// It takes what [`Call::PackIntegers`](crate::Call::PackIntegers) made of a row of taps and inputs for each output, with a matrix for each group, then
    /// the filter's zero points, its scales and a bias. Each of those has one value for each output, or one for all.
    Integers(ConvLayout, Byte),
    /// A float convolution that [runs in strips](ConvLayout::runs_in_strips) and has no residual.
    Floats(ConvCall),
    /// Pooling with no spread.
    Pool(PoolLayout),
}

/// See [`BytesCall`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ByteStep {
    /// Takes nothing.
    Activate(Activation),
    /// Quantizes to this type, and back. It takes the operands of the call, then a zero point and a scale.
    Round(QuantizeCall, Byte),
    /// Takes f32 values, which lie as the result does.
    Add,
    /// Likewise for bytes, with their zero point and their scale.
    AddBytes(Byte),
}
