//! Products of 8-bit integers, and with matrices of a few bits. All are since version 3.

use serde::{Deserialize, Serialize};

use crate::{Activation, Float};

/// An integer of 8 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Byte {
    U8,
    I8,
}

/// Matrices of bytes that lie at any strides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IntegerMatrices {
    /// The type of their elements.
    pub byte: Byte,
    /// How many there are, the outputs of each, and the terms in each sum.
    pub sizes: [usize; 3],
    /// Along each of the sizes.
    pub strides: [usize; 3],
}

impl IntegerMatrices {
    /// The 4-byte words in the packed form of matrices with these sizes. Their meaning is each
    /// runtime's own, so they are never stored.
    pub fn packed_len([batch, outputs, depth]: [usize; 3]) -> usize {
        let spans = depth.div_ceil(64);
        let per_output = spans.saturating_mul(17).saturating_add(1 + spans.div_ceil(16));
        [batch, outputs.div_ceil(64), 64, per_output].into_iter().fold(1, usize::saturating_mul)
    }
}

/// Makes a byte of an f32: `clamp(round(x / scale) + zero, low, high)`, with ties to even and NaN as 0.
/// It takes the scale and the zero point, each one f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct QuantizeCall {
    pub low: i16,
    pub high: i16,
}

/// Exact i32 products of one dense input with packed matrices, each side less its zero point.
///
/// It takes the input, the operands of `quantize`, the input's zero point, and those of each branch.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IntegerCall {
    /// The matrices of each branch, the tokens that meet each, and the terms in each sum.
    pub sizes: [usize; 3],
    /// The type of the input and of its zero point.
    pub byte: Byte,
    /// If the input is f32, how it gets that type.
    pub quantize: Option<QuantizeCall>,
    /// Each has an output.
    pub branches: Vec<IntegerBranchCall>,
}

/// Takes the packed matrices, their zero points, the offsets, and the operands of `rescale`.
/// Here and there, a vector has one value for each output or one for all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IntegerBranchCall {
    /// Of each matrix.
    pub outputs: usize,
    /// The type that the matrices were packed from, and that of their zero points.
    pub byte: Byte,
    /// Whether a vector of i32 is added to the sums.
    pub offsets: bool,
    /// Without it, the result is the sums.
    pub rescale: Option<RescaleCall>,
}

/// `quantize(activation(sum * scale + bias) + residual)`. It takes their operands in that order, as f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RescaleCall {
    pub bias: bool,
    pub activation: Option<Activation>,
    pub residual: bool,
    pub quantize: Option<QuantizeCall>,
}

/// The blocks of a [`BlockCall`] hold a multiple of this many codes.
pub const BLOCK_STEP: usize = 16;

/// Dense f32 tokens times a matrix with a row for each output, whose values are `(code - zero) * scale`.
///
/// It takes the tokens, the codes, a scale for each block, and any zero points. A row is whole
/// blocks, and a byte's lowest code comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockCall {
    /// The outputs, and the terms in each sum.
    pub sizes: [usize; 2],
    /// Of a code: 2, 4 or 8.
    pub bits: u8,
    /// The codes in a block.
    pub block: usize,
    /// The type of the scales.
    pub scales: Float,
    /// How the zero points are given.
    pub zeros: ZeroPoints,
}

/// The zero point of each block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ZeroPoints {
    /// Half the count of codes, so there is no operand.
    Middle,
    /// Codes, of which each row starts a new byte.
    Codes,
    /// Floats of the scales' type.
    Floats,
}
