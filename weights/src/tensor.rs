//! A tensor as callers see it: dense, in blocks, or converted when it is read.

use std::sync::Arc;

use zmlc_shape::{Array, DType, Quantization, Shape};

use crate::{error::Fault, identity::WeightId, lazy::Rearranged, stored::Stored};

/// How a tensor's elements are kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Storage {
    /// One element of this dtype after another.
    Dense(DType),
    /// Quantized blocks that stand for f32 values.
    Blocks(Quantization),
}

impl Storage {
    /// The dtype that a tensor so kept shows, and its format.
    pub(crate) fn parts(self) -> (DType, Option<Quantization>) {
        match self {
            Storage::Dense(dtype) => (dtype, None),
            Storage::Blocks(quantization) => (DType::F32, Some(quantization)),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub shape: Shape,
    pub quantization: Option<Quantization>,
    pub source: Source,
    pub id: WeightId,
}

#[derive(Clone)]
pub(crate) enum Source {
    Stored(Stored),
    Converted(Arc<Tensor>),
    Rearranged(Arc<Rearranged>),
}

impl Tensor {
    /// `blocks` has the storage shape of `shape`.
    pub fn blocks(shape: Shape, quantization: Quantization, blocks: Stored) -> Tensor {
        Tensor { shape, quantization: Some(quantization), ..blocks.into() }
    }

    /// Checks now whatever the shape can tell, and leaves the values until they are read.
    pub fn stored_as(&self, storage: Storage) -> Result<Tensor, Fault> {
        let (dtype, quantization) = storage.parts();
        if (dtype, quantization) == (self.shape.dtype(), self.quantization) {
            return Ok(self.clone());
        }
        if let Some(quantization) = quantization {
            quantization.check_encodable(&self.shape)?;
        }
        let shape = self.shape.with_dtype(dtype);
        shape.validate()?;
        let source = Source::Converted(Arc::new(self.clone()));
        Ok(Tensor { shape, quantization, source, id: self.id.derived(storage) })
    }

    pub fn read(&self) -> Result<Array, Fault> {
        let stored = self.read_stored()?;
        match self.quantization {
            Some(quantization) => Ok(quantization.decode(&self.shape, stored.bytes())?),
            None => Ok(stored),
        }
    }

    pub fn read_stored(&self) -> Result<Array, Fault> {
        match (&self.source, self.quantization) {
            (Source::Stored(stored), _) => stored.read(),
            (Source::Rearranged(how), None) => how.read(self.shape.clone()),
            (Source::Rearranged(how), Some(blocks)) => how.read(blocks.storage_shape(&self.shape)?),
            (Source::Converted(from), Some(quantization)) => {
                Ok(quantization.encode(&from.read()?)?)
            }
            (Source::Converted(from), None) => Ok(from.read()?.convert(self.shape.dtype())?),
        }
    }
}

impl From<Stored> for Tensor {
    fn from(stored: Stored) -> Tensor {
        let (shape, id) = (stored.shape().clone(), WeightId::fresh());
        Tensor { shape, quantization: None, source: Source::Stored(stored), id }
    }
}
