//! The byte layout that artifacts, serialized executables and cache entries share: a fixed
//! prefix, a JSON manifest, then aligned and checksummed sections. docs/artifacts.md specifies it.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};
use zmlc_shape::{ALIGNMENT, AlignedBytes, Escaped};
use zmlc_weights::internal::file;

use crate::{Bytes, Error, Result, artifact::snapshots};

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
        file::replace(path, |out| self.write(&head, out)).map_err(|cause| Error::Io {
            action: "write",
            path: path.into(),
            cause,
        })?;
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
            file::check_unchanged(content)?;
            at = section.offset + section.size;
        }
        Ok(())
    }
}

/// Where a container's bytes are.
pub(crate) enum Content {
    Memory(Bytes),
    /// With its size. It is read and not mapped, so a change to it is an error and no crash.
    File(File, usize),
}

impl Content {
    fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, len) => *len,
        }
    }

    /// `range` is within its length.
    fn read(&self, range: Range<usize>, origin: &str) -> Result<Bytes> {
        let file = match self {
            Self::Memory(bytes) => return Ok(bytes.slice(range)),
            Self::File(file, _) => file,
        };
        let mut bytes = AlignedBytes::zeroed(range.len())?;
        match file.read_exact_at(&mut bytes, range.start as u64) {
            Ok(()) => Ok(bytes.into()),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(Error::Damaged {
                origin: origin.into(),
                problem: "it was truncated after it was opened".into(),
            }),
            Err(cause) => Err(Error::Io { action: "read", path: origin.into(), cause }),
        }
    }
}

/// A parsed file whose sections are checked when they are first used.
pub(crate) struct Container {
    pub origin: String,
    pub version: u32,
    /// The checksum of the manifest, which has those of all the sections.
    pub checksum: u128,
    pub content: Content,
    /// A mapped copy of the content, from which sections are taken, and its path.
    pub snapshot: Option<(Bytes, PathBuf)>,
    manifest_end: usize,
    /// Each with whether it was found whole in memory that cannot change.
    sections: Vec<(Section, AtomicBool)>,
}

impl Container {
    pub fn parse<M: DeserializeOwned>(
        kind: &Kind,
        bytes: Bytes,
        origin: String,
    ) -> Result<(Container, M)> {
        Self::open(kind, Content::Memory(bytes), origin)
    }

    pub fn open<M: DeserializeOwned>(
        kind: &Kind,
        content: Content,
        origin: String,
    ) -> Result<(Container, M)> {
        let (version, checksum, json) = read_prefix(kind, &content, &origin)?;
        let unreadable = |error: serde_json::Error| Error::Damaged {
            origin: origin.clone(),
            problem: format!("its manifest is unreadable ({})", Escaped(&error.to_string())),
        };
        let Table { sections } = serde_json::from_slice(&json).map_err(unreadable)?;
        let manifest = serde_json::from_slice(&json).map_err(unreadable)?;
        let manifest_end = PREFIX + json.len();
        let sections =
            sections.into_iter().map(|section| (section, AtomicBool::new(false))).collect();
        let container = Container {
            origin,
            version,
            checksum,
            content,
            snapshot: None,
            manifest_end,
            sections,
        };

        let mut end = manifest_end;
        for (section, _) in &container.sections {
            let range = container.range(section);
            if range.start < end
                || range.end > container.len()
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
        self.content.len()
    }

    pub fn damaged(&self, problem: String) -> Error {
        Error::Damaged { origin: self.origin.clone(), problem }
    }

    fn range(&self, section: &Section) -> Range<usize> {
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
        let lasting = match &self.content {
            Content::Memory(bytes) => Some(bytes),
            Content::File(..) => self.snapshot.as_ref().map(|(bytes, _)| bytes),
        };
        if let Some(content) = lasting.map(|bytes| bytes.slice(self.range(section)))
            && (checked.load(Ordering::Relaxed) || checksum(&content) == section.checksum)
        {
            checked.store(true, Ordering::Relaxed);
            return Ok(content);
        }
        if let Some((_, path)) = &self.snapshot {
            snapshots::discard(path);
        }
        self.read_checked(section)
    }

    fn read_checked(&self, section: &Section) -> Result<Bytes> {
        let content = self.content.read(self.range(section), &self.origin)?;
        if checksum(&content) != section.checksum {
            let name = Escaped(&section.name);
            return Err(self.damaged(format!("the checksum of its section `{name}` is wrong")));
        }
        Ok(content)
    }

    /// Checks every section, and the padding between them. A snapshot does not stand in for the file.
    pub fn verify(&self) -> Result<()> {
        let padding = |from: usize, to: usize| {
            let gap = self.content.read(from..to, &self.origin)?;
            gap.iter().position(|&byte| byte != 0).map_or(Ok(()), |at| {
                Err(self.damaged(format!("the padding at byte {} is not zero", from + at)))
            })
        };
        let mut end = self.manifest_end;
        for (index, (section, _)) in self.sections.iter().enumerate() {
            match self.content {
                Content::Memory(_) => self.section(SectionId(index))?,
                Content::File(..) => self.read_checked(section)?,
            };
            let range = self.range(section);
            padding(end, range.start)?;
            end = range.end;
        }
        padding(end, self.len())
    }
}

/// Gives the format version, the manifest's checksum, and the checked manifest.
fn read_prefix(kind: &Kind, content: &Content, origin: &str) -> Result<(u32, u128, Bytes)> {
    let damaged = |problem: String| Error::Damaged { origin: origin.to_owned(), problem };
    let (len, bytes) = (content.len() as u64, content.read(0..content.len().min(PREFIX), origin)?);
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
    let json = content.read(PREFIX..PREFIX + manifest_len as usize, origin)?;
    if xxh3_128(&json) != field(32, 16) {
        return Err(damaged("the checksum of its manifest is wrong".into()));
    }
    if let Some(excess) = zmlc_weights::internal::json_excess(&json) {
        return Err(damaged(format!("its manifest has {excess}")));
    }
    Ok((version, field(32, 16), json))
}
