//! Reading the arrays that a model stores, and keeping the large ones as its weights.

use std::collections::{BTreeMap, HashMap};

use bytemuck::cast_slice;
use zmlc_compiler::Tensor;
use zmlc_runtime::{
    Array, Bytes, DType, Scalar, Shape,
    shapes::{AlignedBytes, Escaped},
};

use crate::{
    dtype::dtype,
    fault::{Fault, Result, ensure, fault, refuse},
    proto,
    source::{Content, Folder},
    value::Value,
};

/// Arrays up to this many elements are compiled in, where passes can see them.
const SMALL: usize = 8;
/// The same for those that shapes are usually computed from.
const SMALL_INDICES: usize = 4096;
/// The most bytes in a sparse array, once it is dense.
const MAX_SPARSE: usize = 1 << 30;

/// One import's arrays. Every bucket gets the same ones.
pub(crate) struct Arrays<'m> {
    content: &'m Content,
    folder: &'m Folder,
    files: HashMap<String, Content>,
    values: HashMap<Origin, Value>,
    pub weights: BTreeMap<String, Array>,
}

/// What tells one array from another.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// The address of the message that holds it.
    Stored(usize),
    /// How it is computed, and from what.
    Computed(String),
}

impl<T> From<&T> for Origin {
    fn from(message: &T) -> Origin {
        Origin::Stored(std::ptr::from_ref(message).addr())
    }
}

impl<'m> Arrays<'m> {
    pub fn new(content: &'m Content, folder: &'m Folder) -> Arrays<'m> {
        let (files, values, weights) = Default::default();
        Arrays { content, folder, files, values, weights }
    }

    /// The value for `origin`, which `read` is asked for only once.
    pub fn value(
        &mut self,
        origin: impl Into<Origin>,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<Array>,
    ) -> Result<Value> {
        let origin = origin.into();
        if let Some(known) = self.values.get(&origin) {
            return Ok(known.clone());
        }
        let array = read(self).map_err(|fault| fault!("`{}`: {}", Escaped(name), fault.message))?;
        let is_indices = matches!(array.dtype(), DType::I64 | DType::Bool);
        let value = self.keep(name, array, is_indices);
        Ok(self.values.entry(origin).or_insert(value).clone())
    }

    /// A constant, or a weight under `name`. Subgraphs may repeat a name, which then gets a number.
    pub fn keep(&mut self, name: &str, array: Array, may_be_shape: bool) -> Value {
        if array.shape().len() <= if may_be_shape { SMALL_INDICES } else { SMALL } {
            return Value::Known(array);
        }
        let (mut unique, mut number) = (name.to_owned(), self.weights.len());
        while self.weights.contains_key(&unique) {
            (unique, number) = (format!("{name}#{number}"), number + 1);
        }
        let weight = Tensor::weight(&unique, array.shape().unnamed());
        self.weights.insert(unique, array);
        Value::Traced(weight)
    }

    pub fn dense(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        let shape = shape(&tensor.dims, dtype(tensor.data_type)?)?;
        let is_packed = shape.dtype().bits() == 4;
        let stored = if is_packed { shape.len().div_ceil(2) } else { shape.byte_size() };
        let content = match &tensor.raw {
            _ if tensor.is_external => self.external(&tensor.external, stored)?,
            Some(raw) => Content { bytes: raw.clone(), mapping: self.content.mapping.clone() },
            None => Content { bytes: listed(tensor, shape.dtype()), mapping: None },
        };
        let (found, Content { bytes, mapping }) = (content.bytes.len(), content);
        ensure!(found == stored, "{shape} takes {stored} bytes, but {found} are stored");
        if is_packed {
            let nibbles = bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).take(shape.len());
            return Ok(Array::from_bytes(shape, nibbles.collect::<Vec<u8>>())?);
        }
        // Data that lies misaligned in the file is copied, and its pages are then let go.
        let bytes = mapping.map_or(bytes.clone(), |mapping| mapping.released_after_use(bytes));
        Ok(Array::from_bytes(shape, bytes)?)
    }

    fn external(&mut self, entries: &[proto::Pair], stored: usize) -> Result<Content> {
        let entry = |key| entries.iter().find(|pair| pair.key == key).map(|pair| &*pair.value);
        let number = |key, default| {
            entry(key).map_or(Ok(default), |text| {
                text.parse().map_err(|_| fault!("the {key} of its data is `{}`", Escaped(text)))
            })
        };
        let location =
            entry("location").ok_or_else(|| fault!("its external data has no location"))?;
        let (offset, length): (usize, usize) = (number("offset", 0)?, number("length", stored)?);
        if !self.files.contains_key(location) {
            self.files.insert(location.into(), self.folder.data(location)?);
        }
        let (Content { bytes, mapping }, end) =
            (&self.files[location], offset.saturating_add(length));
        ensure!(
            end <= bytes.len(),
            "its data file `{}` is truncated: it has {} bytes, and this array ends at {end}",
            Escaped(location),
            bytes.len()
        );
        Ok(Content { bytes: bytes.slice(offset..end), mapping: mapping.clone() })
    }

    pub fn sparse(&mut self, sparse: &proto::SparseTensor) -> Result<Array> {
        let (values, indices) = (self.dense(&sparse.values)?, self.dense(&sparse.indices)?);
        let (shape, width) = (shape(&sparse.dims, values.dtype())?, values.dtype().size());
        ensure!(
            shape.byte_size() <= MAX_SPARSE,
            "a sparse array may expand to 1 GiB, and {shape} is more"
        );
        // Each index is an offset, or a coordinate for every axis.
        let sizes =
            if indices.shape().rank() == 1 { vec![shape.len()] } else { shape.sizes().collect() };
        ensure!(
            !sizes.is_empty() && indices.shape().len() == values.shape().len() * sizes.len(),
            "its indices do not match its values"
        );
        let mut dense = AlignedBytes::zeroed(shape.byte_size())?;
        let indices: Vec<Scalar> = indices.scalars().collect();
        for (index, value) in indices.chunks(sizes.len()).zip(values.bytes().chunks(width)) {
            let mut offset = 0;
            for (&position, &size) in index.iter().zip(&sizes) {
                match position {
                    Scalar::Int(at) if (0..size as i128).contains(&at) => {
                        offset = offset * size + at as usize
                    }
                    _ => refuse!("the index {position} is outside {shape}"),
                }
            }
            dense[offset * width..][..width].copy_from_slice(value);
        }
        Ok(Array::from_bytes(shape, dense)?)
    }
}

pub(crate) fn shape(dims: &[i64], dtype: DType) -> Result<Shape> {
    ensure!(
        dims.len() <= Shape::MAX_RANK,
        "an array may have {} axes, not {}",
        Shape::MAX_RANK,
        dims.len()
    );
    let sizes =
        dims.iter().map(|&size| usize::try_from(size).map_err(|_| fault!("a size is {size}")));
    let shape = Shape::new(dtype, sizes.collect::<Result<Vec<_>>>()?);
    shape.validate().map(|()| shape).map_err(Fault::from)
}

/// The bytes of an array whose values are in one of the typed lists.
fn listed(tensor: &proto::Tensor, dtype: DType) -> Bytes {
    let low = |bytes: &[u8], width: usize| -> Vec<u8> {
        bytes.chunks(width).flat_map(|value| &value[..dtype.size()]).copied().collect()
    };
    match dtype.real() {
        DType::F32 => Bytes::copy_from_slice(cast_slice(&tensor.floats)),
        DType::F64 => Bytes::copy_from_slice(cast_slice(&tensor.doubles)),
        DType::I64 => Bytes::copy_from_slice(cast_slice(&tensor.signed)),
        DType::U32 | DType::U64 => low(cast_slice(&tensor.unsigned), 8).into(),
        _ => low(cast_slice(&tensor.narrow), 4).into(),
    }
}
