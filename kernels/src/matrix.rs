use std::mem::discriminant;

use zmlc_kernel_abi::Filter;
use zmlc_shape::Quantization;

use crate::{Encoding, Float, Floats, Misfit, fits, volume};

/// The rows whose blocks are interleaved.
pub(crate) const GROUP: usize = Quantization::INTERLEAVED_ROWS;
/// The inputs that are rounded together. A block holds one or more such runs.
pub(crate) const RUN: usize = 32;

/// The format of a quantized encoding.
#[inline(always)]
pub(crate) fn blocks(encoding: Encoding) -> Quantization {
    encoding.blocks().expect("floats have no blocks")
}

/// The bytes in one group of rows of a quantized matrix.
#[inline(always)]
pub(crate) fn group_size(encoding: Encoding, columns: usize) -> usize {
    let blocks = blocks(encoding);
    volume([columns >> blocks.block_len().ilog2(), GROUP * blocks.planar_size()])
}

/// Weights with one row for each output.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) values: Values<'a>,
    /// If its input may be rounded to bf16, its values in pairs.
    pub(crate) pairs: Option<&'a [f32]>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Values<'a> {
    Dense(Floats<'a>),
    Packed(&'a [f32]),
    PackedBF16(&'a [f32]),
    Interleaved { bytes: &'a [u8], encoding: Encoding },
}

impl<'a> Matrix<'a> {
    /// The bytes in a matrix of this many rows and columns.
    #[inline]
    pub fn size(encoding: Encoding, [rows, columns]: [usize; 2]) -> usize {
        match (encoding, encoding.packing()) {
            (Encoding::Dense(float), _) => volume([rows, columns, float.size()]),
            (Encoding::Paired, _) => volume([rows, columns, 2]),
            (_, Some(method)) => volume([Filter::matrix([rows, columns], method).packed_len(), 4]),
            _ => volume([rows.div_ceil(GROUP), group_size(encoding, columns)]),
        }
    }

    /// Views `bytes` as a matrix with at least one row and one column.
    #[inline]
    pub fn new(encoding: Encoding, sizes: [usize; 2], bytes: &'a [u8]) -> Result<Self, Misfit> {
        let [rows, columns] = sizes;
        fits(!bytes.is_empty() && bytes.len() == Self::size(encoding, sizes), "matrix")?;
        let packed = || bytemuck::try_cast_slice(bytes).map_err(|_| Misfit("alignment"));
        let values = match encoding {
            Encoding::Dense(float) => Values::Dense(Floats::new(float, bytes)?),
            Encoding::Paired => Values::Dense(Floats::new(Float::BF16, bytes)?),
            Encoding::Packed(_) => Values::Packed(packed()?),
            Encoding::PackedBF16 => {
                fits(columns.is_multiple_of(2), "matrix")?;
                Values::PackedBF16(packed()?)
            }
            _ => {
                let aligned = bytes.as_ptr().cast::<half::f16>().is_aligned();
                fits(aligned && columns & (blocks(encoding).block_len() - 1) == 0, "matrix")?;
                Values::Interleaved { bytes, encoding }
            }
        };
        let is_paired = encoding == Encoding::Paired && columns.is_multiple_of(2);
        Ok(Matrix { rows, columns, values, pairs: is_paired.then(packed).and_then(Result::ok) })
    }

    /// Whether one preparation of the input serves both.
    pub(crate) fn is_like(&self, other: &Matrix<'a>) -> bool {
        (self.columns, discriminant(&self.values)) == (other.columns, discriminant(&other.values))
    }

    /// `None` unless it is quantized.
    pub(crate) fn interleaved(&self) -> Option<Encoding> {
        if let Values::Interleaved { encoding, .. } = self.values { Some(encoding) } else { None }
    }
}
