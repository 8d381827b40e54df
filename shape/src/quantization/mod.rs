//! Block formats: runs of small integers that share their scales.

mod decode;
mod encode;
mod formats;
mod interleave;
mod planar;

use std::{fmt, str::FromStr};

pub use self::planar::{Codes, Field, Plane, Planes, Steps};
use crate::{AlignedBytes, Array, DType, Error, Shape};

/// A way to store floats in blocks along the last axis. Those that GGUF files have are laid out as there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 32 4-bit values and a scale.
    Q4_0,
    /// 32 4-bit values, a scale and a minimum.
    Q4_1,
    /// 32 5-bit values and a scale.
    Q5_0,
    /// 32 5-bit values, a scale and a minimum.
    Q5_1,
    /// 32 8-bit values and a scale.
    Q8_0,
    /// 256 4-bit values, with a 6-bit scale and minimum for every 32.
    Q4K,
    /// 256 5-bit values, with a 6-bit scale and minimum for every 32.
    Q5K,
    /// 256 6-bit values, with an 8-bit scale for every 16.
    Q6K,
    /// 256 2-bit values, with a 4-bit scale and minimum for every 16.
    Q2K,
    /// 256 3-bit values, with a 6-bit scale for every 16.
    Q3K,
    /// 32 4-bit values of uneven levels, and a scale.
    IQ4NL,
    /// 256 of those, with a 6-bit scale for every 32.
    IQ4XS,
    /// 32 4-bit floats and a power of two.
    MXFP4,
    /// 32 4-bit values, a scale and a zero point, as AWQ and GPTQ make them.
    Int4G32,
    /// 64 of those.
    Int4G64,
    /// 128 of those.
    Int4G128,
    /// 32 8-bit values, a scale and a zero point.
    Int8G32,
    /// 128 of those.
    Int8G128,
    /// 32 8-bit floats and a scale.
    Fp8G32,
    /// 128 of those.
    Fp8G128,
}

impl Quantization {
    /// Every format.
    pub const ALL: &[Quantization] = &[
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Q2K,
        Self::Q3K,
        Self::IQ4NL,
        Self::IQ4XS,
        Self::MXFP4,
        Self::Int4G32,
        Self::Int4G64,
        Self::Int4G128,
        Self::Int8G32,
        Self::Int8G128,
        Self::Fp8G32,
        Self::Fp8G128,
    ];

    /// The name in lower case, such as `q4_k`.
    pub const fn name(self) -> &'static str {
        self.format().name
    }

    /// The elements in a block.
    pub const fn block_len(self) -> usize {
        self.format().len
    }

    /// The bytes in a block.
    pub const fn block_size(self) -> usize {
        match &self.format().stored {
            Some(stored) => stored.size,
            None => self.planar_size(),
        }
    }

    /// Its number among the types of a GGUF file.
    #[doc(hidden)]
    pub const fn number(self) -> Option<u32> {
        self.format().number
    }

    /// The shape of the bytes that hold `logical`: `u8[leading sizes..., blocks, block_size]`.
    pub fn storage_shape(self, logical: &Shape) -> Result<Shape, Error> {
        logical.validate()?;
        let mut sizes = logical.sizes();
        let last = sizes.next_back().filter(|last| last.is_multiple_of(self.block_len()));
        let last =
            last.ok_or_else(|| Error::PartialBlock { shape: logical.clone(), quantization: self })?;
        let shape =
            Shape::new(DType::U8, sizes.chain([last / self.block_len(), self.block_size()]));
        shape.validate()?;
        Ok(shape)
    }

    /// Expands `blocks` into an f32 array with the axes of `logical`.
    pub fn decode(self, logical: &Shape, blocks: &[u8]) -> Result<Array, Error> {
        let shape = logical.with_dtype(DType::F32);
        let storage = self.storage_shape(&shape)?;
        if blocks.len() != storage.byte_size() {
            return Err(Error::ByteCount { shape: storage, got: blocks.len() });
        }
        let mut out = AlignedBytes::zeroed(shape.byte_size())?;
        let values = bytemuck::cast_slice_mut(&mut out).chunks_exact_mut(self.block_len());
        let format = self.format();
        for (block, values) in blocks.chunks_exact(self.block_size()).zip(values) {
            decode::block(format, block, values);
        }
        Array::from_bytes(shape, out)
    }

    /// Packs floats into an array of the [storage shape](Self::storage_shape), as GGML would.
    ///
    /// Only `Q4_0` and `Q8_0` can be produced. A value that is not finite, or so large that its
    /// block's f16 scale overflows, is an error.
    pub fn encode(self, array: &Array) -> Result<Array, Error> {
        let encode = self.encoder(array.shape())?;
        let shape = self.storage_shape(array.shape())?;
        let mut out = AlignedBytes::zeroed(shape.byte_size())?;
        let mut blocks = out.chunks_exact_mut(self.block_size());
        array.each_f32_chunk(|chunk| {
            for (values, block) in chunk.as_chunks().0.iter().zip(&mut blocks) {
                encode(values, block).map_err(|value| Error::Unquantizable {
                    value: value.to_string(),
                    quantization: self,
                })?;
            }
            Ok(())
        })?;
        Array::from_bytes(shape, out)
    }

    /// Fills a block of a format that GGUF lacks, from a byte for each of its codes. With a zero point, the scale is rounded to 16 bits of precision.
    #[doc(hidden)]
    pub fn pack(self, codes: &[u8], scale: f32, zero: u8, block: &mut [u8]) {
        let (planes, (header, runs)) = (self.planes(), block.split_at_mut(4));
        let word = match planes.steps {
            Steps::Zeroed => scale.to_bits().wrapping_add(128) & !255 | u32::from(zero),
            _ => scale.to_bits(),
        };
        header.copy_from_slice(&word.to_le_bytes());
        codes
            .as_chunks()
            .0
            .iter()
            .zip(runs.chunks_exact_mut(4 * planes.bits))
            .for_each(|(codes, run)| planes.write(codes, run));
    }

    /// Whether [`encode`](Self::encode) accepts arrays of this shape, without needing their values.
    pub fn check_encodable(self, shape: &Shape) -> Result<(), Error> {
        self.encoder(shape)?;
        self.storage_shape(shape).map(drop)
    }

    fn encoder(self, shape: &Shape) -> Result<encode::Encoder, Error> {
        match self {
            _ if !shape.dtype().is_float() => Err(Error::NotFloat { shape: shape.clone() }),
            Self::Q4_0 => Ok(encode::q4_0),
            Self::Q8_0 => Ok(encode::q8_0),
            _ => Err(Error::DecodeOnly(self)),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::UnknownQuantization(name.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape;

    #[test]
    fn round_trips_stay_within_a_step() {
        let values: Vec<f32> = (0..4160).map(|i| (i as f32).sin()).collect();
        let array = Array::new(shape![row = 65, col = 64; f32], &values).unwrap();
        for (format, step) in [(Quantization::Q4_0, 0.126), (Quantization::Q8_0, 0.005)] {
            let blocks = format.encode(&array).unwrap();
            assert_eq!(blocks.shape(), &shape![65, 2, format.block_size(); u8]);
            let back = format.decode(array.shape(), blocks.bytes()).unwrap();
            let back = back.as_slice::<f32>().unwrap();
            assert!(back.iter().zip(&values).all(|(a, b)| (a - b).abs() <= step), "{format}");
        }
    }

    #[test]
    fn every_format_parses_and_decodes_nothing() {
        for format in Quantization::ALL {
            assert_eq!(format.name().to_uppercase().parse(), Ok(*format));
            assert!(format.decode(&shape![0, 256; f32], &[]).is_ok());
            assert!(format.decode(&shape![256; f32], &[0]).is_err());
        }
    }

    #[test]
    fn mistakes_name_their_cause() {
        let message = |format: Quantization, len: usize, value: f32| {
            let array = Array::new(shape![len; f32], &vec![value; len]).unwrap();
            format.encode(&array).unwrap_err().to_string()
        };
        assert!(message(Quantization::Q4_0, 33, 0.0).contains("multiple of 32"));
        assert!(message(Quantization::Q6K, 256, 0.0).contains("not produced"));
        assert_eq!(message(Quantization::Q8_0, 32, f32::NAN), "NaN cannot be stored as q8_0");
        assert_eq!(message(Quantization::Q4_0, 32, 1e6), "1000000 cannot be stored as q4_0");
    }
}
