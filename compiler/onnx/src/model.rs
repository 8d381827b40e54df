//! A model that has been read, and the options with which it is imported.

use std::{fmt, path::Path, sync::Arc};

use zmlc_compiler::{Error, Result};
use zmlc_runtime::{Bytes, Weights, artifact::Dims};

use crate::{
    Imported,
    fault::Fault,
    import::import,
    proto,
    source::{self, Content, Folder},
};

/// An ONNX model. Its arrays stay in the mapped files until an import needs them.
pub struct Model {
    origin: String,
    /// An import keeps it, to trace other sizes.
    parsed: Arc<Parsed>,
}

pub(crate) struct Parsed {
    pub(crate) proto: proto::Model,
    pub(crate) content: Content,
    pub(crate) folder: Folder,
}

/// What [`Model::import`] needs to know beyond the file.
#[derive(Debug, Clone, Default)]
pub struct ImportOptions {
    pub(crate) dims: Dims,
    pub(crate) fixed: Option<Weights>,
    pub(crate) outputs: Vec<String>,
    pub(crate) taps: bool,
}

impl ImportOptions {
    /// The sizes of the inputs' open dimensions. One without a name is `INPUT:AXIS`.
    pub fn dims(self, dims: Dims) -> Self {
        Self { dims, ..self }
    }

    /// Replaces the inputs that have the names of these arrays with constants, which shapes may then depend on.
    pub fn fix(self, arrays: &Weights) -> Self {
        Self { fixed: Some(arrays.clone()), ..self }
    }

    /// Makes a value of the main graph one more output.
    pub fn output(mut self, name: impl Into<String>) -> Self {
        self.outputs.push(name.into());
        self
    }

    /// True [taps](zmlc_compiler::Tensor::tap) every value that is computed when the program runs,
    /// under its name in the model. The programs then need a [`Taps`](zmlc_runtime::custom::Taps) bound to them.
    pub fn taps(self, taps: bool) -> Self {
        Self { taps, ..self }
    }
}

fn blame(origin: &str) -> impl Fn(Fault) -> Error {
    move |fault| Error::Invalid(format!("cannot import {origin}: {}", fault.message))
}

impl Model {
    /// Maps a file, or with the `hub` feature an address like `hf://org/name[@revision]/path/model.onnx`.
    /// External data must lie in the same folder, or below it.
    pub fn open(source: impl AsRef<Path>) -> Result<Model> {
        let origin = source.as_ref().display().to_string();
        let (content, folder) = source::open(source.as_ref()).map_err(blame(&origin))?;
        Model::read(origin, content, folder)
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Model> {
        Model::read(
            "the ONNX model".into(),
            Content { bytes: bytes.into(), mapping: None },
            Folder::Nowhere,
        )
    }

    fn read(origin: String, content: Content, folder: Folder) -> Result<Model> {
        let proto = source::decode(&content.bytes).map_err(blame(&origin))?;
        Ok(Model { origin, parsed: Arc::new(Parsed { proto, content, folder }) })
    }

    /// Whether a file that starts with these bytes is likely to be an ONNX model.
    pub fn recognizes(start: &[u8]) -> bool {
        source::recognizes(start)
    }

    /// Traces a program for each combination of sizes, with the model's own input and output names.
    ///
    /// One error lists every operator that is not supported and every dimension that has no size.
    pub fn import(&self, options: &ImportOptions) -> Result<Imported> {
        import(&self.parsed, options).map_err(blame(&self.origin))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("origin", &self.origin).finish_non_exhaustive()
    }
}
