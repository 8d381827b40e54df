use std::io::{self, Write};

use ::safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use bytes::Bytes;
use zmlc_shape::{ALIGNMENT, Array, DType, Escaped, Shape};

use crate::{
    archive::Blob,
    error::{Fault, fault},
    json,
    stored::{Stored, Tensors},
};

/// The format's own limit.
const MAX_HEADER: usize = 100_000_000;

/// Writing takes the first match, so the 4-bit types, which the format lacks, are widened.
const DTYPES: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F8_E4M3, DType::F8E4M3FN),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
    (Dtype::I8, DType::I4),
    (Dtype::U8, DType::U4),
];

/// The format has no magic number: it opens with a header's length, then that JSON header.
pub(crate) fn recognizes(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(&[0; 4]) && bytes[8..].trim_ascii_start().starts_with(b"{")
}

pub(crate) fn read(bytes: Bytes) -> Result<Tensors, Fault> {
    // Not `SafeTensors::read_metadata`, whose sum of the sizes can overflow.
    let truncated = || {
        fault!("its {} bytes are not what its header describes; it may be truncated", bytes.len())
    };
    let (len, rest) = bytes.split_first_chunk().ok_or_else(truncated)?;
    let len = u64::from_le_bytes(*len).try_into()?;
    let (header, data) = rest.split_at_checked(len).ok_or_else(truncated)?;
    let too_long = (len > MAX_HEADER).then(|| format!("more than {MAX_HEADER} bytes"));
    if let Some(excess) = too_long.or_else(|| json::excess(header)) {
        return Err(fault!("its safetensors header has {excess}"));
    }
    let metadata: Metadata = serde_json::from_slice(header).map_err(|error| {
        fault!("its safetensors header is damaged ({})", Escaped(&error.to_string()))
    })?;
    if metadata.data_len() != data.len() {
        return Err(truncated());
    }
    let data = bytes.slice_ref(data);
    let stored = |info: &TensorInfo| {
        let found = DTYPES.iter().find(|(theirs, _)| *theirs == info.dtype);
        let (_, dtype) = found.ok_or_else(|| fault!("dtype {} is not supported", info.dtype))?;
        let shape = Shape::new(*dtype, info.shape.iter().copied());
        Stored::new(shape, Blob::Mapped(data.clone()), info.data_offsets.0, None)
    };
    let mut tensors = Tensors::new();
    for name in metadata.offset_keys() {
        if let Some(info) = metadata.info(&name) {
            tensors.insert(name.clone(), stored(info).map_err(|fault| fault.in_tensor(&name))?);
        }
    }
    Ok(tensors)
}

/// A file's header, and the order in which it expects the tensors.
pub(crate) struct Plan<'a> {
    header: Vec<u8>,
    order: Vec<&'a str>,
}

impl<'a> Plan<'a> {
    pub fn new(mut tensors: Vec<(&'a str, &Shape)>) -> Result<Plan<'a>, Fault> {
        // Wide elements go first, which keeps every tensor aligned for its dtype.
        tensors.sort_by_key(|(_, shape)| std::cmp::Reverse(shape.dtype().size()));
        let (mut infos, mut end) = (Vec::new(), 0usize);
        for &(name, shape) in &tensors {
            let Some(&(dtype, _)) = DTYPES.iter().find(|(_, ours)| *ours == shape.dtype()) else {
                return Err(fault!("safetensors cannot hold {}", shape.dtype()).in_tensor(name));
            };
            if name == "__metadata__" {
                return Err(fault!("safetensors reserves that name").in_tensor(name));
            }
            let data_offsets = (end, end.saturating_add(shape.byte_size()));
            end = data_offsets.1;
            infos.push((
                name.to_owned(),
                TensorInfo { dtype, shape: shape.sizes().collect(), data_offsets },
            ));
        }
        let mut header = serde_json::to_vec(&Metadata::new(None, infos)?)?;
        if let Some(excess) = json::excess(&header) {
            return Err(fault!("its header would have {excess}"));
        }
        header.resize((8 + header.len()).next_multiple_of(ALIGNMENT) - 8, b' ');
        Ok(Plan { header, order: tensors.into_iter().map(|(name, _)| name).collect() })
    }

    /// Holds one tensor at a time.
    pub fn write(
        &self,
        out: &mut dyn Write,
        read: impl Fn(&str) -> io::Result<Array>,
    ) -> io::Result<()> {
        out.write_all(&(self.header.len() as u64).to_le_bytes())?;
        out.write_all(&self.header)?;
        self.order.iter().try_for_each(|name| out.write_all(read(name)?.bytes()))
    }
}
