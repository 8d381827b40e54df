//! How operands are stored and laid out.

use serde::{Deserialize, Serialize};
use zmlc_shape::Quantization;

use crate::Method;

/// A float type that kernels read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Float {
    F32,
    F16,
    BF16,
}

impl Float {
    /// The bytes in one.
    pub const fn size(self) -> usize {
        if matches!(self, Float::F32) { 4 } else { 2 }
    }
}

/// How a matrix with one row for each output is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Encoding {
    /// Row-major floats.
    Dense(Float),
    /// Q4_0 blocks, with 16 rows interleaved.
    Q4,
    /// Q8_0 blocks, likewise.
    Q8,
    /// Since version 2. What [`Call::Pack`](crate::Call::Pack) makes of these floats.
    Packed(Float),
    /// Since version 4, as are all below. Q5_0 blocks, with 16 rows interleaved.
    Q5,
    /// Q4_K blocks, likewise.
    Q4K,
    /// Q5_K blocks, likewise.
    Q5K,
    /// Q6_K blocks, likewise.
    Q6K,
    /// Since version 6. What [`Call::Pack`](crate::Call::Pack) makes for [`Method::BF16`].
    PackedBF16,
    /// Since version 6. Row-major bf16, whose input may be rounded to bf16 too.
    Paired,
    /// Since version 6, as are all below. Interleaved blocks of the format of this name.
    Q4_1,
    Q5_1,
    Q2K,
    Q3K,
    IQ4NL,
    IQ4XS,
    MXFP4,
    Int4G32,
    Int4G64,
    Int4G128,
    Int8G32,
    Int8G128,
    Fp8G32,
    Fp8G128,
}

impl Encoding {
    /// That of interleaved blocks, if kernels read this format.
    pub fn of(blocks: Quantization) -> Option<Encoding> {
        use Encoding::*;
        [
            Q4, Q8, Q5, Q4K, Q5K, Q6K, Q4_1, Q5_1, Q2K, Q3K, IQ4NL, IQ4XS, MXFP4, Int4G32, Int4G64,
            Int4G128, Int8G32, Int8G128, Fp8G32, Fp8G128,
        ]
        .into_iter()
        .find(|it| it.blocks() == Some(blocks))
    }

    /// Its format, if it is blocks.
    #[inline(always)]
    pub const fn blocks(self) -> Option<Quantization> {
        Some(match self {
            Encoding::Q4 => Quantization::Q4_0,
            Encoding::Q8 => Quantization::Q8_0,
            Encoding::Q5 => Quantization::Q5_0,
            Encoding::Q4K => Quantization::Q4K,
            Encoding::Q5K => Quantization::Q5K,
            Encoding::Q6K => Quantization::Q6K,
            Encoding::Q4_1 => Quantization::Q4_1,
            Encoding::Q5_1 => Quantization::Q5_1,
            Encoding::Q2K => Quantization::Q2K,
            Encoding::Q3K => Quantization::Q3K,
            Encoding::IQ4NL => Quantization::IQ4NL,
            Encoding::IQ4XS => Quantization::IQ4XS,
            Encoding::MXFP4 => Quantization::MXFP4,
            Encoding::Int4G32 => Quantization::Int4G32,
            Encoding::Int4G64 => Quantization::Int4G64,
            Encoding::Int4G128 => Quantization::Int4G128,
            Encoding::Int8G32 => Quantization::Int8G32,
            Encoding::Int8G128 => Quantization::Int8G128,
            Encoding::Fp8G32 => Quantization::Fp8G32,
            Encoding::Fp8G128 => Quantization::Fp8G128,
            _ => return None,
        })
    }

    /// Whether it is blocks, whose products round their input.
    pub const fn is_quantized(self) -> bool {
        self.blocks().is_some()
    }

    pub(crate) fn version(self) -> u32 {
        match self {
            Encoding::Dense(_) | Encoding::Q4 | Encoding::Q8 => 1,
            Encoding::Packed(_) => 2,
            Encoding::Q5 | Encoding::Q4K | Encoding::Q5K | Encoding::Q6K => 4,
            _ => 6,
        }
    }

    /// The method that it is packed for, if it is.
    pub const fn packing(self) -> Option<Method> {
        match self {
            Encoding::Packed(_) => Some(Method::Direct),
            Encoding::PackedBF16 => Some(Method::BF16),
            _ => None,
        }
    }
}

/// A function that a kernel can apply to its results. Numbers are the bits of an f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x` times the normal distribution function at `x`.
    Gelu,
    /// GELU approximated through `tanh`.
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
    /// Since version 2, as are all below. `x` limited to the range between two numbers.
    Clamp(u32, u32),
    /// `x`, times this slope where it is negative.
    LeakyRelu(u32),
    /// `clamp(x + 3, 0, 6) / 6`.
    HardSigmoid,
    /// `x` times its hard sigmoid.
    HardSwish,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

impl Activation {
    pub(crate) fn version(self) -> u32 {
        use Activation::*;
        if matches!(self, Relu | Silu | Gelu | GeluTanh | QuickGelu) { 1 } else { 2 }
    }
}

/// How rows of features meet the rows of a table of angles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RopeLayout {
    /// The features in a row.
    pub width: usize,
    /// The angles in a row of the table. Each turns two features, and later ones are copied.
    pub pairs: usize,
    /// Whether a pair is two neighbours, and not features `pairs` apart.
    pub interleaved: bool,
    /// How many rows in a run share a row of the table. The table repeats when it runs out.
    pub run: usize,
}

/// A cache of `[lanes, capacity, row]` bytes, and where the rows for it lie in their own array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WriteLayout {
    /// The sizes of the two axes before the positions, such as batch and heads.
    pub lanes: [usize; 2],
    /// The positions in the cache.
    pub capacity: usize,
    /// The positions to write.
    pub len: usize,
    /// The bytes at each position.
    pub row: usize,
    /// The bytes between new rows, along the two axes of `lanes` and along the positions.
    pub strides: [usize; 3],
}

/// The elements between neighbours along the batch, the heads and the positions. Features are adjacent.
pub type Strides = [usize; 3];

/// The sizes and strides of attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionLayout {
    /// The batch size, the heads and the positions of the queries.
    pub queries: [usize; 3],
    /// The heads and the positions of the keys. Each head serves a run of the queries' heads.
    pub keys: [usize; 2],
    /// The features of a query or a key, and those of a value.
    pub widths: [usize; 2],
    /// Those of the queries, the keys and the values.
    pub strides: [Strides; 3],
    /// Whether the output is `[batch, position, head, feature]`, and not `[batch, head, position, feature]`.
    pub heads_inside: bool,
}

/// The sizes of a decoder's step. Queries, new keys, new values and the result are dense
/// `[tokens, heads, width]`, and each of the two caches is `[key heads, cells, width]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepLayout {
    /// The tokens of all sequences, one after another, and any padding.
    pub tokens: usize,
    /// Those of the queries, and those of the keys and values.
    pub heads: [usize; 2],
    /// The features of a head.
    pub width: usize,
    /// The positions that the cache holds.
    pub cells: usize,
    /// The cells in a page. With `None`, there is one sequence, and a position is its own cell.
    pub page: Option<usize>,
}

/// Products of matrices that lie at any strides, into a dense f32 `[batch..., rows, columns]`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DotLayout {
    /// For each batch axis, its size, and its strides on the left and on the right.
    pub batch: Vec<[usize; 3]>,
    /// The rows of the result, its columns, and the products in each sum.
    pub sizes: [usize; 3],
    /// The types of the left operand and of the right.
    pub floats: [Float; 2],
    /// The left's strides along the rows and the sum, and the right's along the columns and the sum.
    pub strides: [[usize; 2]; 2],
}
