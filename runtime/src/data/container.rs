//! The byte layout that artifacts, serialized executables and cache entries share: a fixed
//! prefix, a JSON manifest, then aligned and checksummed sections. docs/artifacts.md specifies it.

use std::{
    collections::HashMap,
    io::{self, Write},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};
use zmlc_shape::{ALIGNMENT, AlignedBytes, Escaped};

use crate::{Bytes, Error, Result};

const PREFIX: usize = 64;
/// The prefix ends with a checksum of the bytes before this offset.
const PREFIX_BODY: usize = 56;
const MAX_MANIFEST: u64 = 64 << 20;

/// One use of the layout.
pub struct Kind {
    pub(crate) magic: [u8; 8],
    pub(crate) name: &'static str,
    pub(crate) version: u32,
}

/// A position in a file's table of sections.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SectionId(usize);

#[derive(Serialize, Deserialize)]
struct Section {
    name: String,
    /// From the start of the first section.
    offset: usize,
    size: usize,
    checksum: String,
}

#[derive(Deserialize)]
struct Table {
    sections: Vec<Section>,
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

/// Collects sections, then writes a file around them.
#[derive(Default)]
pub struct Writer {
    sections: Vec<Section>,
    contents: Vec<Bytes>,
    by_checksum: HashMap<String, SectionId>,
}

impl Writer {
    /// Adds a section. Content that is already there is not stored again.
    pub fn add(&mut self, name: String, content: Bytes) -> SectionId {
        let checksum = checksum(&content);
        if let Some(&id) =
            self.by_checksum.get(&checksum).filter(|id| self.contents[id.0] == content)
        {
            return id;
        }
        let id = SectionId(self.sections.len());
        self.by_checksum.insert(checksum.clone(), id);
        self.sections.push(Section {
            name,
            offset: self.end().next_multiple_of(ALIGNMENT),
            size: content.len(),
            checksum,
        });
        self.contents.push(content);
        id
    }

    fn end(&self) -> usize {
        self.sections.last().map_or(0, |last| last.offset + last.size)
    }

    /// Replaces `path` only on success. Gives the file's size.
    pub fn save(&self, kind: &Kind, manifest: &impl Serialize, path: &Path) -> Result<u64> {
        let head = self.head(kind, manifest)?;
        zmlc_weights::internal::file::replace(path, |out| self.write(&head, out))
            .map_err(|cause| Error::Io { action: "write", path: path.into(), cause })?;
        Ok((head.len() + self.end()) as u64)
    }

    /// The whole file, in aligned memory.
    pub fn to_bytes(&self, kind: &Kind, manifest: &impl Serialize) -> Result<Bytes> {
        let head = self.head(kind, manifest)?;
        let mut bytes = AlignedBytes::zeroed(head.len() + self.end())?;
        self.write(&head, &mut &mut bytes[..]).expect("the buffer has the file's size");
        Ok(bytes.into())
    }

    /// Everything before the first section.
    fn head(&self, kind: &Kind, manifest: &impl Serialize) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Whole<'a, M> {
            #[serde(flatten)]
            manifest: &'a M,
            sections: &'a [Section],
        }
        let json = serde_json::to_vec(&Whole { manifest, sections: &self.sections });
        let json = json
            .map_err(|error| Error::Unsupported(format!("cannot encode the manifest: {error}")))?;
        if json.len() as u64 > MAX_MANIFEST {
            return Err(Error::Unsupported(format!(
                "the manifest would exceed its limit of {MAX_MANIFEST} bytes"
            )));
        }
        if let Some(excess) = zmlc_weights::internal::json_excess(&json) {
            return Err(Error::Unsupported(format!("the manifest would have {excess}")));
        }
        let start = (PREFIX + json.len()).next_multiple_of(ALIGNMENT);
        let mut head = Vec::with_capacity(start);
        head.extend(kind.magic);
        head.extend(kind.version.to_le_bytes());
        head.extend([0; 4]);
        head.extend(((start + self.end()) as u64).to_le_bytes());
        head.extend((json.len() as u64).to_le_bytes());
        head.extend(xxh3_128(&json).to_le_bytes());
        head.extend([0; 8]);
        head.extend(xxh3_64(&head).to_le_bytes());
        head.extend(json);
        head.resize(start, 0);
        Ok(head)
    }

    fn write(&self, head: &[u8], out: &mut dyn Write) -> io::Result<()> {
        out.write_all(head)?;
        let mut at = 0;
        for (section, content) in self.sections.iter().zip(&self.contents) {
            out.write_all(&[0; ALIGNMENT][..section.offset - at])?;
            out.write_all(content)?;
            at = section.offset + section.size;
        }
        Ok(())
    }
}

/// A parsed file whose sections are checked when they are first used.
pub(crate) struct Container {
    pub origin: String,
    pub version: u32,
    bytes: Bytes,
    manifest_end: usize,
    sections: Vec<(Section, AtomicBool)>,
}

impl Container {
    pub fn parse<M: DeserializeOwned>(
        kind: &Kind,
        bytes: Bytes,
        origin: String,
    ) -> Result<(Container, M)> {
        let (version, json) = read_prefix(kind, &bytes, &origin)?;
        let unreadable = |error: serde_json::Error| Error::Damaged {
            origin: origin.clone(),
            problem: format!("its manifest is unreadable ({})", Escaped(&error.to_string())),
        };
        let Table { sections } = serde_json::from_slice(json).map_err(unreadable)?;
        let manifest = serde_json::from_slice(json).map_err(unreadable)?;
        let manifest_end = PREFIX + json.len();
        let sections =
            sections.into_iter().map(|section| (section, AtomicBool::new(false))).collect();
        let container = Container { origin, version, bytes, manifest_end, sections };

        let mut end = manifest_end;
        for (section, _) in &container.sections {
            let range = container.range(section);
            if range.start < end
                || range.end > container.bytes.len()
                || !range.start.is_multiple_of(ALIGNMENT)
            {
                return Err(container
                    .damaged(format!("its section `{}` is out of place", Escaped(&section.name))));
            }
            end = range.end;
        }
        Ok((container, manifest))
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn damaged(&self, problem: String) -> Error {
        Error::Damaged { origin: self.origin.clone(), problem }
    }

    fn range(&self, section: &Section) -> std::ops::Range<usize> {
        let start = self.manifest_end.next_multiple_of(ALIGNMENT).saturating_add(section.offset);
        start..start.saturating_add(section.size)
    }

    fn entry(&self, SectionId(index): SectionId) -> Result<&(Section, AtomicBool)> {
        self.sections.get(index).ok_or_else(|| {
            self.damaged(format!("its manifest refers to a missing section {index}"))
        })
    }

    pub fn section_size(&self, id: SectionId) -> Result<usize> {
        Ok(self.entry(id)?.0.size)
    }

    pub fn section(&self, id: SectionId) -> Result<Bytes> {
        let (section, checked) = self.entry(id)?;
        let content = self.bytes.slice(self.range(section));
        if !checked.load(Ordering::Relaxed) {
            if checksum(&content) != section.checksum {
                return Err(self.damaged(format!(
                    "the checksum of its section `{}` is wrong",
                    Escaped(&section.name)
                )));
            }
            checked.store(true, Ordering::Relaxed);
        }
        Ok(content)
    }

    /// Checks every section, and the padding between them.
    pub fn verify(&self) -> Result<()> {
        let padding = |from: usize, to: usize| match self.bytes[from..to]
            .iter()
            .position(|&byte| byte != 0)
        {
            Some(at) => Err(self.damaged(format!("the padding at byte {} is not zero", from + at))),
            None => Ok(()),
        };
        let mut end = self.manifest_end;
        for (index, (section, _)) in self.sections.iter().enumerate() {
            self.section(SectionId(index))?;
            let range = self.range(section);
            padding(end, range.start)?;
            end = range.end;
        }
        padding(end, self.bytes.len())
    }
}

/// Gives the format version and the checked manifest.
fn read_prefix<'a>(kind: &Kind, bytes: &'a [u8], origin: &str) -> Result<(u32, &'a [u8])> {
    let damaged = |problem: String| Error::Damaged { origin: origin.to_owned(), problem };
    let len = bytes.len() as u64;
    if !kind.magic.starts_with(&bytes[..bytes.len().min(kind.magic.len())]) {
        return Err(Error::WrongFormat { origin: origin.to_owned(), kind: kind.name });
    }
    let Some(prefix) = bytes.first_chunk::<PREFIX>() else {
        return Err(damaged(format!("it is truncated to {len} bytes")));
    };
    let field = |at: usize, width: usize| {
        prefix[at..at + width].iter().rfold(0, |n, &byte| n << 8 | u128::from(byte))
    };
    // The version comes before the checksum: a newer format may lay out the rest differently.
    let version = field(8, 4) as u32;
    if version > kind.version {
        return Err(Error::NewerFormat {
            origin: origin.to_owned(),
            found: version,
            supported: kind.version,
        });
    }
    if field(PREFIX_BODY, 8) != u128::from(xxh3_64(&prefix[..PREFIX_BODY])) || version == 0 {
        return Err(damaged("the checksum of its prefix is wrong".into()));
    }
    let (file_len, manifest_len) = (field(16, 8) as u64, field(24, 8) as u64);
    if len < file_len {
        return Err(damaged(format!("it is truncated to {len} of its {file_len} bytes")));
    } else if len > file_len {
        return Err(damaged(format!("it has {} bytes after its end", len - file_len)));
    }
    let room = MAX_MANIFEST.min(len - PREFIX as u64);
    if manifest_len > room {
        return Err(damaged(format!("its manifest claims {manifest_len} bytes of at most {room}")));
    }
    let json = &bytes[PREFIX..][..manifest_len as usize];
    if xxh3_128(json) != field(32, 16) {
        return Err(damaged("the checksum of its manifest is wrong".into()));
    }
    if let Some(excess) = zmlc_weights::internal::json_excess(json) {
        return Err(damaged(format!("its manifest has {excess}")));
    }
    Ok((version, json))
}
