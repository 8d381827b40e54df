//! NumPy's `.npy` files, and `.npz` archives of them.

use std::io::{self, Write};

use bytes::Bytes;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};
use zmlc_shape::{ALIGNMENT, Array, DType, Escaped, Shape};

use crate::{
    archive::{Archive, Blob},
    error::{Fault, fault},
    stored::{Stored, Tensors},
};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy itself refuses headers beyond 10,000 bytes.
const MAX_HEADER: usize = 1 << 14;

/// Writing takes the first match, so the 4-bit types, which NumPy lacks, are widened.
const DTYPES: &[(&str, DType)] = &[
    ("b1", DType::Bool),
    ("?", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::Complex64),
    ("c16", DType::Complex128),
    ("i1", DType::I4),
    ("u1", DType::U4),
];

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
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    match DTYPES.iter().find(|(theirs, _)| *theirs == code) {
        Some(&(_, dtype)) => Ok(dtype),
        None if matches!(code, "V1" | "V2") => Err(fault!(
            "NumPy did not record its dtype, as happens with bfloat16\n  help: save it as safetensors"
        )),
        None => Err(fault!("NumPy dtype `{}` is not supported", Escaped(descr))),
    }
}

/// The name and header of each array of a file that is to be written.
pub(crate) struct Plan<'a> {
    arrays: Vec<(&'a str, Vec<u8>)>,
    zipped: bool,
}

impl<'a> Plan<'a> {
    /// For a `.npz` file if `zipped`, and else for a `.npy` file.
    pub fn new(tensors: Vec<(&'a str, &Shape)>, zipped: bool) -> Result<Plan<'a>, Fault> {
        if !zipped && tensors.len() != 1 {
            let count = tensors.len();
            return Err(fault!(
                "a .npy file holds one array, and there are {count}\n  help: name it .npz"
            ));
        }
        let planned =
            |(name, shape)| Ok((name, header(shape).map_err(|fault| fault.in_tensor(name))?));
        Ok(Plan { arrays: tensors.into_iter().map(planned).collect::<Result<_, Fault>>()?, zipped })
    }

    /// Holds one array at a time.
    pub fn write(
        &self,
        out: &mut dyn Write,
        read: impl Fn(&str) -> io::Result<Array>,
    ) -> io::Result<()> {
        let write = |out: &mut dyn Write, (name, header): &(&str, Vec<u8>)| {
            out.write_all(header)?;
            out.write_all(read(name)?.bytes())
        };
        if !self.zipped {
            return write(out, &self.arrays[0]);
        }
        let mut zip = ZipWriter::new_stream(out);
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(true);
        for array in &self.arrays {
            zip.start_file(format!("{}.npy", array.0), options)?;
            write(&mut zip, array)?;
        }
        Ok(zip.finish().map(drop)?)
    }
}

/// All that comes before an array's data, in version 1.0 of the format.
fn header(shape: &Shape) -> Result<Vec<u8>, Fault> {
    let dtype = shape.dtype();
    let Some((code, _)) = DTYPES.iter().find(|(_, ours)| *ours == dtype) else {
        return Err(fault!("NumPy has no dtype for {dtype}\n  help: name the file .safetensors"));
    };
    let sizes: String = shape.sizes().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // The magic is followed by two bytes of version and two of length.
    let start = MAGIC.len() + 4;
    let len = (start + text.len() + 1).next_multiple_of(ALIGNMENT) - start;
    let text = format!("{text:0$}\n", len - 1);
    Ok([MAGIC, &[1, 0], &u16::try_from(len)?.to_le_bytes(), text.as_bytes()].concat())
}
