//! An artifact as it is stored, for the compiler to copy.

use super::{Artifact, manifest::Manifest};
use crate::{Bytes, Result, data::container::SectionId};

/// Its manifest.
pub fn manifest_of(artifact: &Artifact) -> &Manifest {
    artifact.manifest()
}

/// One of its sections, checksummed.
pub fn section_of(artifact: &Artifact, id: SectionId) -> Result<Bytes> {
    artifact.section(id)
}
