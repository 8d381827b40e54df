use std::fmt;

use crate::{AlignedBytes, Bytes, DType, Dim, Element, Error, Scalar, Shape};

/// An immutable, dense, row-major array in host memory. Clones share the data.
///
/// `==` compares shapes and bytes, so a NaN equals itself.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Array {
    shape: Shape,
    /// Aligned for the element type. Bools are 0 or 1; 4-bit integers are widened to their byte.
    data: Bytes,
}

impl Array {
    /// Copies `values` into a new array.
    pub fn new<T: Element>(shape: Shape, values: &[T]) -> Result<Array, Error> {
        expect_dtype::<T>(&shape)?;
        if values.len() != shape.len() {
            return Err(Error::ElementCount { shape, got: values.len() });
        }
        Self::from_bytes(shape, AlignedBytes::copy_of(bytemuck::cast_slice(values))?)
    }

    /// An array with no axes, holding `value`.
    pub fn scalar<T: Element>(value: T) -> Array {
        Self::new(Shape::scalar(T::DTYPE), &[value]).expect("one element fits a scalar")
    }

    /// An array of zeros.
    pub fn zeros(shape: Shape) -> Result<Array, Error> {
        shape.validate()?;
        Ok(Array { data: AlignedBytes::zeroed(shape.byte_size())?.into(), shape })
    }

    /// Converts each value to the shape's dtype. Floats round; an integer must fit exactly.
    pub fn from_scalars(
        shape: Shape,
        values: impl IntoIterator<Item = impl Into<Scalar>>,
    ) -> Result<Array, Error> {
        shape.validate()?;
        let mut data = AlignedBytes::zeroed(shape.byte_size())?;
        let mut values = values.into_iter();
        let mut got = 0;
        for (out, value) in data.chunks_exact_mut(shape.dtype().size()).zip(&mut values) {
            value.into().encode(shape.dtype(), out)?;
            got += 1;
        }
        // Counting the whole surplus would never end on an endless iterator.
        got += values.take(1 << 20).count();
        if got != shape.len() {
            return Err(Error::ElementCount { shape, got });
        }
        Ok(Array { shape, data: data.into() })
    }

    /// Wraps little-endian row-major bytes, with one byte for each bool or 4-bit integer.
    ///
    /// The bytes are shared, unless they are misaligned for the dtype or need normalizing: any
    /// non-zero byte is true, and only the low half of a 4-bit integer's byte counts.
    pub fn from_bytes(shape: Shape, data: impl Into<Bytes>) -> Result<Array, Error> {
        let mut data = data.into();
        shape.validate()?;
        if data.len() != shape.byte_size() {
            return Err(Error::ByteCount { shape, got: data.len() });
        }
        let normalize: Option<fn(u8) -> u8> = match shape.dtype() {
            DType::Bool => Some(|byte| byte.min(1)),
            DType::I4 => Some(|byte| (byte.cast_signed() << 4 >> 4).cast_unsigned()),
            DType::U4 => Some(|byte| byte & 0x0f),
            _ => None,
        };
        if let Some(normalize) = normalize.filter(|f| data.iter().any(|&byte| f(byte) != byte)) {
            let mut copy = AlignedBytes::copy_of(&data)?;
            copy.iter_mut().for_each(|byte| *byte = normalize(*byte));
            data = copy.into();
        } else if !data.as_ptr().addr().is_multiple_of(shape.dtype().real().size()) {
            data = AlignedBytes::copy_of(&data)?.into();
        }
        Ok(Array { shape, data })
    }

    /// The dtype and axes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.shape.dtype()
    }

    /// The raw bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.data
    }

    /// The elements. `T` must be the array's own type: nothing is converted.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], Error> {
        expect_dtype::<T>(&self.shape)?;
        // An empty `Bytes` may point anywhere.
        Ok(if self.data.is_empty() { &[] } else { bytemuck::checked::cast_slice(&self.data) })
    }

    /// A copy of the elements.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, Error> {
        self.as_slice().map(<[T]>::to_vec)
    }

    /// The only element.
    pub fn item<T: Element>(&self) -> Result<T, Error> {
        match self.as_slice()? {
            [value] => Ok(*value),
            _ => Err(Error::NotScalar { shape: self.shape.clone() }),
        }
    }

    /// The elements in row-major order, whatever their dtype.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + Clone {
        self.data.chunks_exact(self.dtype().size()).map(|bytes| Scalar::decode(self.dtype(), bytes))
    }

    /// The same data under other axes.
    pub fn reshape(&self, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Result<Array, Error> {
        let shape = Shape::new(self.dtype(), dims);
        shape.validate()?;
        if shape.len() != self.shape.len() {
            return Err(Error::ElementCount { shape, got: self.shape.len() });
        }
        Ok(Array { shape, data: self.data.clone() })
    }
}

fn expect_dtype<T: Element>(shape: &Shape) -> Result<(), Error> {
    if shape.dtype() != T::DTYPE {
        return Err(Error::ElementType { shape: shape.clone(), requested: T::DTYPE });
    }
    Ok(())
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {self}", self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{I4, shape};

    #[test]
    fn misaligned_bytes_are_readable() {
        let mut bytes = AlignedBytes::zeroed(9).unwrap();
        bytes[1..].copy_from_slice(bytemuck::cast_slice(&[1.5f32, -2.0]));
        let array = Array::from_bytes(shape![2; f32], Bytes::from(bytes).slice(1..)).unwrap();
        assert_eq!(array.as_slice::<f32>().unwrap(), [1.5, -2.0]);
    }

    #[test]
    fn bools_and_nibbles_are_normalized() {
        let bools = Array::from_bytes(shape![3; bool], vec![0, 1, 255]).unwrap();
        assert_eq!(bools.as_slice::<bool>().unwrap(), [false, true, true]);
        let nibbles = Array::from_bytes(shape![2; i4], vec![0x0f, 0x07]).unwrap();
        assert_eq!(
            nibbles,
            Array::new(shape![2; i4], &[-1, 7].map(|v| I4::new(v).unwrap())).unwrap()
        );
    }

    #[test]
    fn every_dtype_round_trips_through_scalars() {
        for &dtype in DType::ALL {
            let array = Array::from_scalars(shape![2; dtype], [1, 0]).unwrap();
            assert_eq!(
                array.scalars().map(Scalar::to_f64).collect::<Vec<_>>(),
                [1.0, 0.0],
                "{dtype}"
            );
        }
    }

    #[test]
    fn mistakes_name_their_cause() {
        let message = |result: Result<Array, Error>| result.unwrap_err().to_string();
        assert_eq!(
            message(Array::new(shape![2; f32], &[1i32, 2])),
            "the elements of f32[2] are not i32"
        );
        assert_eq!(
            message(Array::new(shape![2; u8], &[1u8])),
            "u8[2] holds 2 elements, but 1 were given"
        );
        assert_eq!(message(Array::from_scalars(shape![; u8], [256])), "256 is not a value of u8");
        assert_eq!(message(Array::from_scalars(shape![; i32], [0.5])), "0.5 is not a value of i32");
        assert!(message(Array::zeros(shape![1 << 60; u8])).contains("cannot allocate"));
        assert!(Array::zeros(shape![0, 3; f64]).unwrap().as_slice::<f64>().unwrap().is_empty());
    }
}
