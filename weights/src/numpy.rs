//! NumPy's `.npy` files, and `.npz` archives of them.

use bytes::Bytes;
use zmlc_shape::{DType, Escaped, Shape};

use crate::{
    archive::{Archive, Blob},
    error::{Fault, fault},
    stored::{Stored, Tensors},
};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy itself refuses headers beyond 10,000 bytes.
const MAX_HEADER: usize = 1 << 14;

pub(crate) fn read_npy(bytes: Bytes, name: &str) -> Result<Tensors, Fault> {
    Ok(Tensors::from([(name.to_owned(), array(Blob::Mapped(bytes))?)]))
}

pub(crate) fn read_npz(archive: &Archive) -> Result<Tensors, Fault> {
    let mut tensors = Tensors::new();
    for (member, blob) in &archive.members {
        if let Some(name) = member.strip_suffix(".npy") {
            tensors.insert(
                name.to_owned(),
                array(blob.clone()).map_err(|fault| fault.in_tensor(name))?,
            );
        }
    }
    if tensors.is_empty() && !archive.members.is_empty() {
        return Err(fault!("it is a zip file that holds neither data.pkl nor .npy arrays"));
    }
    Ok(tensors)
}

fn array(blob: Blob) -> Result<Stored, Fault> {
    let damaged = || fault!("the .npy header is damaged");
    let head = blob.head(MAX_HEADER)?;
    let (start, len) = match head.strip_prefix(MAGIC).ok_or_else(damaged)? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return Err(damaged()),
    };
    // The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
    let header = String::from_utf8_lossy(head.get(start..start + len).ok_or_else(damaged)?)
        .replace('"', "'");
    let value = |key: &str| {
        let rest = header.split_once(key).and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
        rest.map(str::trim_start).ok_or_else(damaged)
    };

    let descr = value("'descr'")?
        .strip_prefix('\'')
        .ok_or_else(|| fault!("record arrays are not supported"))?;
    let descr = descr.split('\'').next().unwrap_or_default();
    let (sizes, _) = value("'shape'")?
        .strip_prefix('(')
        .and_then(|rest| rest.split_once(')'))
        .ok_or_else(damaged)?;
    let sizes = sizes
        .split(',')
        .map(|size| size.trim().trim_end_matches('L'))
        .filter(|size| !size.is_empty());
    let sizes: Vec<usize> =
        sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| damaged())?;
    let column_major = sizes
        .iter()
        .scan(1usize, |next, &size| Some(std::mem::replace(next, next.saturating_mul(size))));
    let strides = match value("'fortran_order'")? {
        order if order.starts_with("True") => Some(column_major.collect()),
        order if order.starts_with("False") => None,
        _ => return Err(damaged()),
    };
    let shape = Shape::new(dtype(descr)?, sizes);
    Ok(Stored::new(shape, blob, start + len, strides)?.big_endian(descr.starts_with('>')))
}

fn dtype(descr: &str) -> Result<DType, Fault> {
    Ok(match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "?" => DType::Bool,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "i8" => DType::I64,
        "u1" => DType::U8,
        "u2" => DType::U16,
        "u4" => DType::U32,
        "u8" => DType::U64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        "c8" => DType::Complex64,
        "c16" => DType::Complex128,
        "V1" | "V2" => {
            return Err(fault!(
                "NumPy did not record its dtype, as happens with bfloat16\n  help: save it as safetensors"
            ));
        }
        _ => return Err(fault!("NumPy dtype `{}` is not supported", Escaped(descr))),
    })
}
