//! Changing an array's dtype.

use bytemuck::cast_slice_mut;
use half::slice::HalfFloatSliceExt;

use crate::{AlignedBytes, Array, DType, Error, Scalar, bf16, f16};

/// Elements converted at a time, few enough to stay in the first-level cache.
const CHUNK: usize = 2048;

impl Array {
    /// The same values as another dtype. Floats round; an integer must fit exactly.
    ///
    /// A finite value that would overflow is an error. The array's own dtype shares the data.
    pub fn convert(&self, dtype: DType) -> Result<Array, Error> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let shape = self.shape().with_dtype(dtype);
        shape.validate()?;
        let mut out = AlignedBytes::zeroed(shape.byte_size())?;
        let fast = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        if fast(self.dtype()) && fast(dtype) {
            let mut chunks = out.chunks_mut(CHUNK * dtype.size());
            self.each_f32_chunk(|values| narrow(values, dtype, chunks.next().unwrap_or_default()))?;
        } else {
            let finite = |value: Scalar| value.to_complex().is_finite();
            for (value, out) in self.scalars().zip(out.chunks_exact_mut(dtype.size())) {
                value.encode(dtype, out)?;
                if finite(value) && !finite(Scalar::decode(dtype, out)) {
                    return Err(overflow(value, dtype));
                }
            }
        }
        Array::from_bytes(shape, out)
    }

    /// Visits the elements as f32, [`CHUNK`] at a time, so halves are never widened all at once.
    pub(crate) fn each_f32_chunk(
        &self,
        mut visit: impl FnMut(&[f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.dtype() {
            DType::F16 => widen(self.as_slice::<f16>()?, visit),
            DType::BF16 => widen(self.as_slice::<bf16>()?, visit),
            _ => self.convert(DType::F32)?.as_slice()?.chunks(CHUNK).try_for_each(&mut visit),
        }
    }
}

fn widen<T>(halves: &[T], mut visit: impl FnMut(&[f32]) -> Result<(), Error>) -> Result<(), Error>
where
    [T]: HalfFloatSliceExt,
{
    let mut wide = [0.0; CHUNK];
    halves.chunks(CHUNK).try_for_each(|chunk| {
        let wide = &mut wide[..chunk.len()];
        chunk.convert_to_f32_slice(wide);
        visit(wide)
    })
}

fn narrow(values: &[f32], dtype: DType, out: &mut [u8]) -> Result<(), Error> {
    // Each limit is the midpoint between the largest finite value and the next power of two.
    let limit = match dtype {
        DType::F16 => {
            cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values);
            65520.0
        }
        DType::BF16 => {
            cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(values);
            f32::from_bits(0x7f7f_8000)
        }
        _ => {
            cast_slice_mut(out).copy_from_slice(values);
            return Ok(());
        }
    };
    match values.iter().find(|value| value.abs() >= limit && value.is_finite()) {
        Some(&value) => Err(overflow(value.into(), dtype)),
        None => Ok(()),
    }
}

fn overflow(value: Scalar, dtype: DType) -> Error {
    Error::Unrepresentable { value: value.to_string(), dtype }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape;

    #[test]
    fn fast_and_general_paths_agree() {
        let array = |dtype: DType| {
            let values = (0..5000).map(|i| f64::from(i % 200) / 4.0);
            Array::from_scalars(shape![n = 5000; dtype], values).unwrap()
        };
        let dtypes = [DType::F16, DType::BF16, DType::F32, DType::F64];
        for from in dtypes {
            for to in dtypes {
                assert_eq!(array(from).convert(to).unwrap(), array(to), "{from} to {to}");
            }
        }
    }

    #[test]
    fn only_finite_values_overflow() {
        assert!(Array::scalar(65519.0f32).convert(DType::F16).is_ok());
        assert!(Array::scalar(f32::NEG_INFINITY).convert(DType::F16).is_ok());
        let error = Array::scalar(-65520.0f32).convert(DType::F16).unwrap_err();
        assert_eq!(error.to_string(), "-65520 is not a value of f16");
        assert!(Array::scalar(f32::MAX).convert(DType::BF16).is_err());
        assert!(Array::scalar(1e300f64).convert(DType::F32).is_err());
    }
}
