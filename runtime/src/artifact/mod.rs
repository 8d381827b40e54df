//! Reading `.zmlc` files: entries in up to three forms, weights and assets.

pub(crate) mod dimension;
mod dims;
mod entry;
pub(crate) mod forms;
mod include;
pub(crate) mod load;
mod loaded_entry;
pub(crate) mod manifest;
mod misfit;
mod ranges;
mod schedule;
pub(crate) mod snapshots;
mod uploads;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fmt,
    fs::File,
    path::Path,
    sync::Arc,
};

use dimension::ShapeTable;
pub use dimension::{Declaration, Dimension};
pub use dims::Dims;
pub use entry::{Bucket, Entry, Form, NativeCode};
pub use load::{LoadOptions, LoadedArtifact};
pub use loaded_entry::LoadedEntry;
use manifest::{ARTIFACT, Manifest, PLAIN, WeightRecord};
use snapshots::Snapshots;
use zmlc_shape::Escaped;
use zmlc_weights::internal::file::{self, Mapping};

use crate::{
    Array, Bytes, Error, Result, Shape,
    data::container::{Container, Content, SectionId},
};

/// A file of at most this many bytes is read, since to share it would save next to nothing.
const SMALL_FILE: u64 = 1 << 20;

/// An opened `.zmlc` file. Clones share it.
///
/// Opening checks the manifest only; each section is checksummed when it is first used. An
/// artifact holds machine code, and checksums catch damage, not malice: open only ones you trust.
#[derive(Clone)]
pub struct Artifact(Arc<Shared>);

struct Shared {
    container: Container,
    /// That of the container's snapshot.
    mapping: Option<Mapping>,
    manifest: Manifest,
    weight_index: HashMap<String, usize>,
    /// One for each entry.
    tables: Vec<ShapeTable>,
}

impl Artifact {
    /// The newest format version that this release reads, and the one that it writes.
    pub const FORMAT_VERSION: u32 = ARTIFACT.version;

    /// Opens a file, which may then be overwritten or removed.
    ///
    /// It maps a read-only snapshot in zmlc's cache, which the first process makes and all share. If there is no room
    /// for one, each section is read when it is needed, and one that has changed by then is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Artifact> {
        let path = path.as_ref();
        let mut shared = Shared::open(path)?;
        if let Content::File(source, _) = &shared.container.content
            && let Some(snapshot) = Snapshots::new()?.of(source, path, shared.container.checksum)
            && let Ok((bytes, mapping)) = file::map_open(&snapshot.file)
            && bytes.len() == shared.container.len()
        {
            (shared.container.snapshot, shared.mapping) = (Some((bytes, snapshot.path)), mapping);
        }
        Self::checked(shared)
    }

    /// Like [`open`](Self::open) without a snapshot, for a file that is to be looked at and not run.
    #[doc(hidden)]
    pub fn browse(path: impl AsRef<Path>) -> Result<Artifact> {
        Self::checked(Shared::open(path.as_ref())?)
    }

    /// Copies a file into memory and checks all of it.
    ///
    /// It writes nothing to disk, but takes longer than [`open`](Self::open), and processes cannot share the copy.
    pub fn read(path: impl AsRef<Path>) -> Result<Artifact> {
        let path = path.as_ref();
        let content = file::read(path).map(Content::Memory).map_err(cannot_open(path))?;
        let artifact = Self::checked(Shared::parse(content, path.display().to_string())?)?;
        artifact.verify().map(|()| artifact)
    }

    /// Reads an artifact from memory. If that is aligned to 64 bytes, the CPU uses the weights in place.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Artifact> {
        Self::checked(Shared::parse(Content::Memory(bytes.into()), "the artifact".into())?)
    }

    /// Whether a file that begins with `head` is an artifact, whole or not.
    pub fn recognizes(head: &[u8]) -> bool {
        head.starts_with(&ARTIFACT.magic[..5])
    }

    fn checked(shared: Shared) -> Result<Artifact> {
        let artifact = Artifact(Arc::new(shared));
        artifact.check_names()?;
        artifact.check_references()?;
        Ok(artifact)
    }

    /// Of two things with one name, a lookup would silently pick either.
    fn check_names(&self) -> Result<()> {
        let mut names = (self.entries().map(|entry| ("entries", entry.name())))
            .chain(self.weights().map(|(name, _)| ("weights", name)))
            .chain(self.assets().map(|(name, _)| ("assets", name)));
        let mut seen = HashSet::new();
        names.find(|&name| !seen.insert(name)).map_or(Ok(()), |(what, name)| {
            Err(self.0.container.damaged(format!("two {what} are named `{}`", Escaped(name))))
        })
    }

    fn check_references(&self) -> Result<()> {
        let Shared { container, manifest, .. } = &*self.0;
        for weight in &manifest.weights {
            let damaged = |problem| {
                container.damaged(format!("weight `{}` {problem}", Escaped(&weight.name)))
            };
            let stored = weight.stored_shape();
            let stored =
                stored.map_err(|why| damaged(format!("does not fit its encoding: {why}")))?;
            if container.section_size(weight.section)? != stored.byte_size() {
                return Err(damaged("does not have its shape's size".into()));
            }
        }
        let mut sections: Vec<SectionId> =
            manifest.assets.iter().map(|asset| asset.section).collect();
        for entry in &manifest.entries {
            if entry.buckets.is_empty() {
                return Err(
                    container.damaged(format!("entry `{}` has no program", Escaped(&entry.name)))
                );
            }
        }
        for bucket in manifest.entries.iter().flat_map(|it| &it.buckets).chain(&manifest.trials) {
            sections.push(bucket.portable);
            sections.extend(bucket.plans.values());
            sections.extend(bucket.lowered.iter().map(|form| form.section));
            sections.extend(bucket.native.iter().map(|form| form.section));
        }
        sections.into_iter().try_for_each(|id| container.section_size(id).map(drop))
    }

    /// Checks every byte of the file.
    pub fn verify(&self) -> Result<()> {
        self.0.container.verify()
    }

    /// The file's format version.
    pub fn format_version(&self) -> u32 {
        self.0.container.version
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.0.container.len() as u64
    }

    /// The name and version of what wrote it.
    pub fn producer(&self) -> &str {
        &self.0.manifest.producer
    }

    /// The targets that it was built for, as `--target` spells them.
    pub fn targets(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.manifest.targets.iter().map(String::as_str)
    }

    /// The most devices that any of its programs runs on.
    pub fn device_count(&self) -> usize {
        let buckets = self.entries().flat_map(Entry::buckets);
        buckets.map(|bucket| bucket.signature().device_count()).max().unwrap_or(1)
    }

    /// Its entry points.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        (0..self.0.manifest.entries.len()).map(|index| Entry { artifact: self, index })
    }

    /// The entry point with this name.
    pub fn entry(&self, name: &str) -> Result<Entry<'_>> {
        let found = self.entries().find(|entry| entry.name() == name);
        found.ok_or_else(|| {
            Error::not_found("entry", name, self.entries().map(|entry| entry.name()))
        })
    }

    /// The name and logical shape of each stored weight.
    pub fn weights(&self) -> impl ExactSizeIterator<Item = (&str, &Shape)> {
        self.0.manifest.weights.iter().map(|weight| (weight.name.as_str(), &weight.shape))
    }

    /// The block format of a stored weight, if it is quantized.
    pub fn quantization(&self, name: &str) -> Option<zmlc_shape::Quantization> {
        self.weight_record(name)?.blocks()
    }

    /// A stored weight's data, which shares the artifact's memory. A quantized one is its
    /// [interleaved](zmlc_shape::Quantization::interleave) blocks, as `u8`.
    pub fn weight(&self, name: &str) -> Result<Array> {
        let weight = self.stored_weight(name)?;
        Ok(Array::from_bytes(weight.stored_shape()?, self.section(weight.section)?)?)
    }

    /// A stored weight's bytes for one use, after which a mapped file's pages are given back.
    fn weight_to_consume(&self, name: &str) -> Result<Bytes> {
        let bytes = self.weight(name)?.bytes().clone();
        Ok(self.0.mapping.iter().fold(bytes, |bytes, mapping| mapping.released_after_use(bytes)))
    }

    fn stored_weight(&self, name: &str) -> Result<&WeightRecord> {
        let missing =
            || Error::not_found("stored weight", name, self.weights().map(|(name, _)| name));
        self.weight_record(name).ok_or_else(missing)
    }

    fn weight_record(&self, name: &str) -> Option<&WeightRecord> {
        Some(&self.0.manifest.weights[*self.0.weight_index.get(name)?])
    }

    /// The name and size of each asset.
    pub fn assets(&self) -> impl ExactSizeIterator<Item = (&str, usize)> {
        let size = |id| self.0.container.section_size(id).unwrap_or_default();
        self.0.manifest.assets.iter().map(move |asset| (asset.name.as_str(), size(asset.section)))
    }

    /// An asset's content.
    pub fn asset(&self, name: &str) -> Result<Bytes> {
        match self.0.manifest.assets.iter().find(|asset| asset.name == name) {
            Some(asset) => self.section(asset.section),
            None => Err(Error::not_found("asset", name, self.assets().map(|(name, _)| name))),
        }
    }

    #[doc(hidden)]
    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    #[doc(hidden)]
    pub fn section(&self, id: SectionId) -> Result<Bytes> {
        self.0.container.section(id)
    }
}

impl Shared {
    fn open(path: &Path) -> Result<Shared> {
        let content = File::open(path).and_then(|file| match file.metadata()? {
            it if it.is_file() && it.len() > SMALL_FILE => {
                Ok(Content::File(file, it.len() as usize))
            }
            _ => file::read_open(&file).map(Content::Memory),
        });
        Self::parse(content.map_err(cannot_open(path))?, path.display().to_string())
    }

    fn parse(content: Content, origin: String) -> Result<Shared> {
        let (container, mut manifest) = Container::open::<Manifest>(&ARTIFACT, content, origin)?;
        let encodings = manifest
            .weights
            .iter()
            .filter(|weight| weight.encoding != PLAIN && weight.blocks().is_none());
        if let Some(unknown) = manifest
            .requires
            .iter()
            .filter(|it| ![manifest::CHECKS, manifest::VARYING].contains(&it.as_str()))
            .chain(encodings.map(|weight| &weight.encoding))
            .next()
        {
            let (origin, unknown) = (&container.origin, Escaped(unknown));
            return Err(Error::Unsupported(format!(
                "{origin} uses `{unknown}`, which this zmlc does not know\n  help: upgrade zmlc"
            )));
        }
        let weight_index = manifest
            .weights
            .iter()
            .enumerate()
            .map(|(i, weight)| (weight.name.clone(), i))
            .collect();
        let mut tables = Vec::new();
        for entry in &manifest.entries {
            let dimensions = manifest.dimensions.get_mut(&entry.name).map_or(&mut [][..], |it| it);
            let damaged = |problem| format!("entry `{}`: {problem}", Escaped(&entry.name));
            let table =
                ShapeTable::new(entry, dimensions).map_err(|it| container.damaged(damaged(it)))?;
            for (dimension, located) in dimensions.iter_mut().zip(&table.dimensions) {
                dimension.sizes = Vec::from_iter(BTreeSet::from_iter(located.sizes.clone()));
            }
            tables.push(table);
        }
        Ok(Shared { container, mapping: None, manifest, weight_index, tables })
    }
}

fn cannot_open(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    |cause| Error::Io { action: "open", path: path.into(), cause }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Artifact").field(&self.0.container.origin).finish()
    }
}
