//! A model's files, which are remembered as they are read so that its artifact can stand in for them.

use std::{cell::RefCell, collections::BTreeMap, fmt, path::Path};

use zmlc_compiler::{
    Error, Result, Weights,
    runtime::{
        Artifact, Bytes,
        weights::{ModelFiles, internal::file},
    },
};

use super::{Json, tokenizer};

/// It is an asset of its own.
pub(crate) const TOKENIZER: &str = "tokenizer.json";

/// Files that make the weights beside them mean something else: each one's name, what it is, and the way out.
const ALTERING: [[&str; 3]; 2] = [
    [
        "adapter_config.json",
        "a PEFT adapter",
        "merge it into the weights with peft's `merge_and_unload`, and save those in a folder of their own",
    ],
    [
        "hf_quant_config.json",
        "ModelOpt's quantization",
        "compile the model that it was made from, with --quantize if it is to be small",
    ],
];

/// The files of one model, in a folder or on the hub.
///
/// When an artifact is compiled again, it stands in for them: it has the small files that were read
/// the first time, and the weights as they were stored then.
pub struct Folder {
    place: Place,
    /// The text of each small file that has been read.
    pub(crate) read: RefCell<BTreeMap<String, String>>,
}

enum Place {
    Files(ModelFiles),
    Artifact { artifact: Artifact, origin: String },
}

impl Folder {
    /// Opens a folder, or `hf://org/name[@revision]`.
    pub fn open(source: impl AsRef<Path>) -> Result<Folder> {
        Ok(Folder::of_files(ModelFiles::open(source)?))
    }

    pub(crate) fn of_files(files: ModelFiles) -> Folder {
        Folder { place: Place::Files(files), read: RefCell::default() }
    }

    pub(crate) fn of_artifact(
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

    /// Its `config.json`.
    pub fn config(&self) -> Result<Json> {
        self.required("config.json")
    }

    /// Refuses a file that would make transformers load another model than the config and the weights describe.
    pub(crate) fn refuse_altering_files(&self) -> Result<()> {
        let Place::Files(files) = &self.place else { return Ok(()) };
        for [name, what, help] in ALTERING {
            if files.has(name)? {
                return Err(Error::Invalid(format!(
                    "{} has {what} ({name}), which zmlc does not implement\n  help: {help}",
                    self.origin()
                )));
            }
        }
        let config = self.config()?;
        config.expect("transformers_weights", "model.safetensors")?;
        config.forbid("configuration_files")
    }

    /// The object in a JSON file, which is empty if there is no such file.
    pub fn json(&self, name: &str) -> Result<Json> {
        Json::parse(&self.text(name)?.unwrap_or("{}".into()), self.path(name))
    }

    pub(crate) fn required(&self, name: &str) -> Result<Json> {
        Json::parse(&self.text(name)?.ok_or_else(|| self.lacks(name))?, self.path(name))
    }

    /// The settings of its image processor or feature extractor, which newer folders have under that `key` of another file.
    pub(crate) fn preprocessor(&self, key: &str) -> Result<Json> {
        let nested = self.json("processor_config.json")?.object(key)?;
        if nested.fields.is_empty() { self.json("preprocessor_config.json") } else { Ok(nested) }
    }

    /// A small text file, if there is one of this name.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if let Some(known) = self.read.borrow().get(name) {
            return Ok(Some(known.clone()));
        }
        let text = self.large_text(name)?;
        self.read.borrow_mut().extend(text.clone().map(|text| (name.to_owned(), text)));
        Ok(text)
    }

    /// One that is not remembered.
    pub(super) fn large_text(&self, name: &str) -> Result<Option<String>> {
        let Place::Files(files) = &self.place else { return Ok(None) };
        let Some(path) = files.file(name)? else { return Ok(None) };
        let text = std::fs::read(&path).and_then(|bytes| Ok(file::text(&bytes)?.into_owned()));
        text.map(Some)
            .map_err(|error| Error::Invalid(format!("cannot read {}: {error}", path.display())))
    }

    /// The content for the asset `tokenizer.json`: that file with what `tokenizer_config.json` changes, or one
    /// that is made from `vocab.txt`, or from `vocab.json` and `merges.txt`.
    pub fn tokenizer(&self) -> Result<Bytes> {
        match &self.place {
            Place::Files(_) => Ok(tokenizer::read(self)?.to_string().into()),
            Place::Artifact { artifact, .. } => Ok(artifact.asset(TOKENIZER)?),
        }
    }

    /// Its weights. They are downloaded now, so refuse what cannot be compiled first.
    pub fn weights(&self) -> Result<Weights> {
        match &self.place {
            Place::Files(files) => Ok(files.weights()?),
            Place::Artifact { artifact, .. } => {
                let arrays = artifact.weights().map(|(name, _)| Ok((name, artifact.weight(name)?)));
                Ok(Weights::from_arrays(arrays.collect::<Result<Vec<_>>>()?))
            }
        }
    }

    /// `weights`, with those of a subfolder under `prefix`. An artifact's have them already.
    pub(crate) fn with_weights_of(
        &self,
        weights: Weights,
        subfolder: &str,
        prefix: &str,
    ) -> Result<Weights> {
        let Place::Files(files) = &self.place else { return Ok(weights) };
        let names =
            ["model.safetensors", "pytorch_model.bin"].map(|name| format!("{subfolder}/{name}"));
        let path = names.iter().find_map(|name| files.file(name).transpose());
        let more = Weights::open(path.ok_or_else(|| self.lacks(&names[0]))??)?;
        let each = more.iter().map(|(name, _)| Ok((format!("{prefix}.{name}"), more.lazy(name)?)));
        Ok(weights.with(each.collect::<Result<Vec<_>>>()?))
    }

    pub(crate) fn path(&self, name: &str) -> String {
        format!("{name} of {}", self.origin())
    }

    pub(super) fn lacks(&self, name: &str) -> Error {
        Error::Invalid(format!("{} has no {name}", self.origin()))
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Folder").field(&self.origin()).finish()
    }
}
