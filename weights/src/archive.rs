//! Zip files whose stored members are used in place.

use std::{
    collections::BTreeMap,
    io::{Cursor, Read},
    panic::RefUnwindSafe,
    sync::Arc,
};

use bytes::Bytes;
use zip::{
    CompressionMethod, ZipArchive,
    read::{ArchiveOffset, Config},
};
use zmlc_shape::{AlignedBytes, Escaped};

use crate::{
    error::{Fault, fault},
    file,
};

type Zip = ZipArchive<Cursor<Bytes>>;

/// Deflate cannot shrink data further than this.
const MAX_RATIO: u64 = 1032;
const MAX_MEMBERS: u64 = 1 << 18;

pub(crate) struct Archive {
    pub members: BTreeMap<String, Blob>,
}

impl Archive {
    pub fn open(bytes: Bytes) -> Result<Archive, Fault> {
        let damaged = |error: zip::result::ZipError| {
            let Fault(why) = error.into();
            fault!("its zip structure is damaged, perhaps by an unfinished download ({why})")
        };
        // The zip reader sets memory aside for as many members as the file claims.
        if let Some(count) = zip64_members(&bytes).filter(|&count| count > MAX_MEMBERS) {
            return Err(fault!("it claims {count} zip members, and may have {MAX_MEMBERS}"));
        }
        // Otherwise it would search for records where no locator points.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let mut zip = Zip::with_config(config, Cursor::new(bytes.clone())).map_err(damaged)?;
        let shared = zip.clone();
        let (mut members, mut unclaimed) = (BTreeMap::new(), bytes.len() as u64);
        for index in 0..zip.len() {
            let member = zip.by_index_raw(index).map_err(damaged)?;
            let name = member.name().map_err(damaged)?.into_owned();
            let start = member.data_start().unwrap_or(u64::MAX);
            let (size, packed) = (member.size(), member.compressed_size());
            let stored = member.compression() == CompressionMethod::Stored && !member.encrypted();
            let limit = if stored { packed } else { packed.saturating_mul(MAX_RATIO) };
            if start.saturating_add(packed) > bytes.len() as u64 || size > limit {
                return Err(fault!(
                    "its member `{}` claims more bytes than the file holds",
                    Escaped(&name)
                ));
            }
            // Members that overlap could multiply the file's size without limit.
            unclaimed = unclaimed
                .checked_sub(packed)
                .ok_or_else(|| fault!("its members together claim more bytes than it holds"))?;
            let (start, len) = (start as usize, size as usize);
            let blob = match stored {
                true => Blob::Mapped(bytes.slice(start..start + len)),
                false => {
                    let (zip, packed) =
                        (shared.clone(), bytes.slice(start..start + packed as usize));
                    let head = Arc::new(move |wanted| {
                        file::check_unchanged(&packed)?;
                        unpack(zip.clone(), index, wanted, len)
                    });
                    Blob::Packed { head, len }
                }
            };
            members.insert(name, blob);
        }
        Ok(Archive { members })
    }
}

/// The largest count of members in a closing record of the kind that a file needs to have more
/// than 65,535. There may be several, and the zip reader tries each.
fn zip64_members(bytes: &[u8]) -> Option<u64> {
    // A locator and the classic record, which a comment of up to 64 KiB may follow.
    let tail = &bytes[bytes.len().saturating_sub(20 + 22 + 4 + (1 << 16))..];
    let long = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let count = |locator: &[u8]| {
        let record = bytes.get(usize::try_from(long(locator, 8)?).ok()?..)?;
        long(record, 32).filter(|_| record.starts_with(b"PK\x06\x06"))
    };
    tail.windows(20 + 4)
        .filter(|it| it.starts_with(b"PK\x06\x07") && it.ends_with(b"PK\x05\x06"))
        .filter_map(count)
        .max()
}

/// Bytes that are either at hand or still compressed.
#[derive(Clone)]
pub(crate) enum Blob {
    Mapped(Bytes),
    /// `head` gives so many of the first bytes. As a closure, it is not linked into a program that opens no zip file.
    Packed {
        head: Arc<dyn Fn(usize) -> Result<Bytes, Fault> + Send + Sync + RefUnwindSafe>,
        len: usize,
    },
}

impl Blob {
    pub fn len(&self) -> usize {
        match self {
            Self::Mapped(bytes) => bytes.len(),
            Self::Packed { len, .. } => *len,
        }
    }

    pub fn bytes(&self) -> Result<Bytes, Fault> {
        self.head(self.len())
    }

    /// The first `limit` bytes, or all of them if there are fewer.
    pub fn head(&self, limit: usize) -> Result<Bytes, Fault> {
        let wanted = limit.min(self.len());
        match self {
            Self::Mapped(bytes) => {
                Ok(file::check_unchanged(bytes).map(|()| bytes.slice(..wanted))?)
            }
            Self::Packed { head, .. } => head(wanted),
        }
    }
}

/// The first `wanted` of a member's `len` bytes.
fn unpack(mut zip: Zip, index: usize, wanted: usize, len: usize) -> Result<Bytes, Fault> {
    let (mut member, mut out) = (zip.by_index(index)?, AlignedBytes::zeroed(wanted)?);
    member.read_exact(&mut out)?;
    // Reading past the end is what makes the zip reader check its CRC.
    if wanted == len && member.read(&mut [0])? != 0 {
        return Err(fault!("a zip member is longer than it claims"));
    }
    Ok(out.into())
}
