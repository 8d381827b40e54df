use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use bytes::Bytes;
use serde_json::{Map, Value};

use crate::{
    Error,
    archive::Archive,
    error::{Fault, fault},
    file, gguf, numpy, safetensors,
    stored::Tensors,
    tensor::Tensor,
    torch,
};

/// The kind of file that weights came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A safetensors file.
    Safetensors,
    /// A file written by `torch.save`.
    PyTorch,
    /// A `.npy` or `.npz` file.
    NumPy,
    /// A GGUF file, as llama.cpp uses.
    Gguf,
    /// A JSON index of shards.
    Index,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Safetensors => "safetensors",
            Self::PyTorch => "pytorch",
            Self::NumPy => "numpy",
            Self::Gguf => "gguf",
            Self::Index => "index",
        })
    }
}

#[derive(Default)]
pub(crate) struct Contents {
    pub format: Option<Format>,
    pub tensors: BTreeMap<String, Tensor>,
    pub metadata: Arc<Map<String, Value>>,
}

pub(crate) fn map(path: &Path) -> Result<Bytes, Error> {
    file::map(path).map_err(|cause| Error::Io { action: "open", path: path.into(), cause })
}

/// Recognizes a file by its content and lists its tensors. A lone `.npy` array is named after `path`.
pub(crate) fn read(bytes: Bytes, path: &Path) -> Result<Contents, Fault> {
    if bytes.starts_with(gguf::MAGIC) {
        return gguf::read(bytes);
    }
    let (format, tensors) =
        read_dense(bytes, &path.file_stem().unwrap_or_default().to_string_lossy())?;
    let tensors = tensors.into_iter().map(|(name, stored)| (name, stored.into())).collect();
    Ok(Contents { format: Some(format), tensors, ..Contents::default() })
}

fn read_dense(bytes: Bytes, stem: &str) -> Result<(Format, Tensors), Fault> {
    if torch::legacy::recognizes(&bytes) {
        return Ok((Format::PyTorch, torch::legacy::read(bytes)?));
    }
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06") {
        let archive = Archive::open(bytes)?;
        return match torch::root(&archive) {
            Some(root) => Ok((Format::PyTorch, torch::read(&archive, root)?)),
            None => Ok((Format::NumPy, numpy::read_npz(&archive)?)),
        };
    }
    if bytes.starts_with(numpy::MAGIC) {
        return Ok((Format::NumPy, numpy::read_npy(bytes, stem)?));
    }
    if safetensors::recognizes(&bytes) {
        return Ok((Format::Safetensors, safetensors::read(bytes)?));
    }
    Err(explain_unknown(&bytes))
}

/// Why `bytes` are not `what`, if they are one of the things that a download leaves in a file's place.
pub fn explain_wrapping(bytes: &[u8], what: &str) -> Option<String> {
    let text = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    Some(if bytes.is_empty() {
        "the file is empty".into()
    } else if text.starts_with(b"version https://git-lfs") {
        format!("it is a Git LFS pointer, not {what}\n  help: run `git lfs pull`")
    } else if text.starts_with(b"<!doctype") || text.starts_with(b"<html") {
        format!("it is a web page, not {what}\n  help: download the raw file")
    } else if bytes.starts_with(b"\x1f\x8b") {
        "it is compressed with gzip\n  help: unpack it first".into()
    } else {
        return None;
    })
}

fn explain_unknown(bytes: &[u8]) -> Fault {
    if let Some(reason) = explain_wrapping(bytes, "the weights") {
        Fault(reason)
    } else if let [0x80, 2..=5, ..] = bytes {
        fault!(
            "it is a bare pickle, not a PyTorch checkpoint\n  help: load it and save it again with torch.save"
        )
    } else {
        fault!("it is not a safetensors, GGUF, PyTorch or NumPy file")
    }
}
