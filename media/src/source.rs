//! What reading an image and reading a recording have in common.

use std::{
    fs::File,
    io::Read,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
};

use zmlc_runtime::{Bytes, shapes::Escaped, weights::internal::file};

use crate::{Error, Result};

/// Why some bytes cannot be decoded.
pub(crate) type Reason = Box<dyn std::error::Error>;

pub(crate) struct Source {
    /// For messages, such as `the image`.
    pub kind: &'static str,
    /// The most bytes.
    pub limit: usize,
}

impl Source {
    pub fn open<T>(
        &self,
        path: &Path,
        decode: impl FnOnce(&[u8]) -> Result<T, Reason>,
    ) -> Result<T> {
        let read = || -> std::io::Result<Bytes> {
            let (opened, mut bytes) = (File::open(path)?, Vec::new());
            match opened.metadata()?.is_file() {
                true => Ok(file::map_open(&opened)?.0),
                false => {
                    opened.take(self.limit as u64 + 1).read_to_end(&mut bytes).map(|_| bytes.into())
                }
            }
        };
        let origin = format!("{} {}", self.kind, Escaped(&path.to_string_lossy()));
        let decoded = read().map_err(Reason::from).and_then(|bytes| self.checked(&bytes, decode));
        decoded.map_err(|reason| Error::Unreadable { origin, reason: reason.to_string() })
    }

    pub fn decode<T>(
        &self,
        bytes: &[u8],
        decode: impl FnOnce(&[u8]) -> Result<T, Reason>,
    ) -> Result<T> {
        self.checked(bytes, decode).map_err(|reason| Error::Unreadable {
            origin: self.kind.into(),
            reason: reason.to_string(),
        })
    }

    fn checked<T>(
        &self,
        bytes: &[u8],
        decode: impl FnOnce(&[u8]) -> Result<T, Reason>,
    ) -> Result<T, Reason> {
        match bytes.len() {
            0 => Err("it is empty".into()),
            len if len > self.limit => {
                Err(format!("it has more than {} bytes, the limit", self.limit).into())
            }
            _ => catch_unwind(AssertUnwindSafe(|| decode(bytes)))
                .unwrap_or_else(|_| Err("it is damaged".into())),
        }
    }
}
