use std::mem::discriminant;

use zmlc_kernel_abi::Filter;
use zmlc_shape::Quantization;

use crate::{Encoding, Floats, Misfit, fits, volume};

/// The rows whose blocks are interleaved.
pub(crate) const GROUP: usize = Quantization::INTERLEAVED_ROWS;
/// The values in a block.
pub(crate) const BLOCK: usize = 32;

/// The bytes in the interleaved blocks of one group of rows.
pub(crate) const fn group_size(q8: bool) -> usize {
    GROUP * if q8 { Quantization::Q8_0 } else { Quantization::Q4_0 }.block_size()
}

/// Weights with one row for each output.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) values: Values<'a>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Values<'a> {
    Dense(Floats<'a>),
    Packed(&'a [f32]),
    Interleaved { bytes: &'a [u8], q8: bool },
}

impl<'a> Matrix<'a> {
    /// The bytes in a matrix of this many rows and columns.
    #[inline]
    pub fn size(encoding: Encoding, [rows, columns]: [usize; 2]) -> usize {
        match encoding {
            Encoding::Dense(float) => volume([rows, columns, float.size()]),
            Encoding::Packed(_) => volume([Filter::matrix([rows, columns]).packed_len(), 4]),
            _ => volume([
                rows.div_ceil(GROUP),
                columns / BLOCK,
                group_size(encoding == Encoding::Q8),
            ]),
        }
    }

    /// Views `bytes` as a matrix with at least one row and one column.
    #[inline]
    pub fn new(encoding: Encoding, sizes: [usize; 2], bytes: &'a [u8]) -> Result<Self, Misfit> {
        let [rows, columns] = sizes;
        fits(!bytes.is_empty() && bytes.len() == Self::size(encoding, sizes), "matrix")?;
        let values = match encoding {
            Encoding::Dense(float) => Values::Dense(Floats::new(float, bytes)?),
            Encoding::Packed(_) => {
                Values::Packed(bytemuck::try_cast_slice(bytes).map_err(|_| Misfit("alignment"))?)
            }
            _ => {
                let aligned = bytes.as_ptr().cast::<half::f16>().is_aligned();
                fits(aligned && columns.is_multiple_of(BLOCK), "matrix")?;
                Values::Interleaved { bytes, q8: encoding == Encoding::Q8 }
            }
        };
        Ok(Matrix { rows, columns, values })
    }

    /// Whether one preparation of the input serves both.
    pub(crate) fn is_like(&self, other: &Matrix<'a>) -> bool {
        (self.columns, discriminant(&self.values)) == (other.columns, discriminant(&other.values))
    }

    pub(crate) fn is_dense(&self) -> bool {
        matches!(self.values, Values::Dense(_))
    }
}
