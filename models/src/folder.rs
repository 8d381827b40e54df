//! A model's files, which are remembered as they are read so that its artifact can stand in for them.

use std::{cell::RefCell, collections::BTreeMap, path::Path};

use zmlc_compiler::{
    Error, Result, Weights,
    runtime::{
        Artifact, Bytes,
        weights::{ModelFiles, internal::file},
    },
};

/// It is an asset of its own.
pub(crate) const TOKENIZER: &str = "tokenizer.json";

pub(crate) struct Folder {
    place: Place,
    /// The text of each small file that has been read.
    pub read: RefCell<BTreeMap<String, String>>,
}

enum Place {
    Files(ModelFiles),
    /// All its files have been read before.
    Artifact {
        artifact: Artifact,
        origin: String,
    },
}

impl Folder {
    pub fn open(source: impl AsRef<Path>) -> Result<Folder> {
        Ok(Folder { place: Place::Files(ModelFiles::open(source)?), read: RefCell::default() })
    }

    pub fn of_artifact(
        artifact: &Artifact,
        origin: String,
        read: BTreeMap<String, String>,
    ) -> Folder {
        Folder { place: Place::Artifact { artifact: artifact.clone(), origin }, read: read.into() }
    }

    /// The folder or address, for messages.
    pub fn origin(&self) -> &str {
        match &self.place {
            Place::Files(files) => files.origin(),
            Place::Artifact { origin, .. } => origin,
        }
    }

    /// A text file as UTF-8, if there is one of this name.
    pub fn text(&self, name: &str) -> Result<Option<Bytes>> {
        let path = match &self.place {
            Place::Artifact { artifact, .. } if name == TOKENIZER => {
                return Ok(Some(artifact.asset(name)?));
            }
            Place::Artifact { .. } => {
                return Ok(self.read.borrow().get(name).cloned().map(Bytes::from));
            }
            Place::Files(files) => files.file(name)?,
        };
        let Some(path) = path else { return Ok(None) };
        let bytes = std::fs::read(&path)
            .map_err(|error| Error::Invalid(format!("cannot read {}: {error}", path.display())))?;
        let text = file::utf8(bytes.into());
        if name != TOKENIZER {
            self.read.borrow_mut().insert(name.to_owned(), String::from_utf8_lossy(&text).into());
        }
        Ok(Some(text))
    }

    /// Those of an artifact have been renamed once already, and are not quantized.
    pub fn weights(&self) -> Result<Weights> {
        match &self.place {
            Place::Files(files) => Ok(files.weights()?),
            Place::Artifact { artifact, .. } => {
                let arrays = artifact.weights().map(|(name, _)| Ok((name, artifact.weight(name)?)));
                Ok(Weights::from_arrays(arrays.collect::<Result<Vec<_>>>()?))
            }
        }
    }
}
