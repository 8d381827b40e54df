//! A model's files, which are remembered as they are read so that its artifact can stand in for them.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use zmlc_compiler::{
    Error, Result, Weights,
    runtime::{
        Artifact, Bytes,
        weights::{ModelFiles, internal::file},
    },
};

use super::{
    Json,
    adapter::{self, Adapter},
    quantized::Scheme,
    tokenizer,
};

/// It is an asset of its own.
pub(crate) const TOKENIZER: &str = "tokenizer.json";

/// An adapter that has the first has all its tokenizer's files, whose names start so.
const OF_TOKENIZER: [&str; 7] = [
    "tokenizer_config.json",
    "tokenizer",
    "vocab",
    "merges",
    "special_tokens",
    "added_tokens",
    "chat_template",
];

/// The files of one model, in a folder or on the hub.
///
/// A LoRA adapter stands for its base, with its own files in the place of the base's.
///
/// When an artifact is compiled again, it stands in for them: it has the small files that were read
/// the first time, and the weights as they were stored then.
pub struct Folder {
    place: Place,
    adapter: Option<Adapter>,
    /// Whether the weights will be stored in another way than the files have them.
    pub(crate) is_converted: bool,
    /// Before any adapter is merged.
    opened: OnceCell<Weights>,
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
        Folder::of_files(ModelFiles::open(source)?)
    }

    pub(crate) fn of_files(files: ModelFiles) -> Result<Folder> {
        let own = Folder::at(Place::Files(files.clone()));
        if !files.has(adapter::CONFIG)? {
            return Ok(own);
        }
        let adapter = Adapter::new(files.clone(), own.required(adapter::CONFIG)?)?;
        let is_base = |name: &String| {
            ["model", "pytorch_model"].iter().any(|it| name.starts_with(it))
                && [".safetensors", ".bin"].iter().any(|it| name.contains(it))
        };
        let base = if files.names()?.iter().any(is_base) { files } else { adapter.base()? };
        if let Some(head) = adapter.head()? {
            let folder = Folder { adapter: Some(adapter), ..Folder::at(Place::Files(base)) };
            let mut config = folder.config()?;
            config.fields.insert("architectures".into(), [head].into());
            folder
                .read
                .borrow_mut()
                .insert("config.json".into(), serde_json::json!(config.fields).to_string());
            return Ok(folder);
        }
        Ok(Folder { adapter: Some(adapter), ..Folder::at(Place::Files(base)) })
    }

    fn at(place: Place) -> Folder {
        Folder {
            place,
            adapter: None,
            is_converted: false,
            opened: OnceCell::new(),
            read: RefCell::default(),
        }
    }

    pub(crate) fn of_artifact(
        artifact: &Artifact,
        origin: String,
        read: BTreeMap<String, String>,
    ) -> Folder {
        Folder {
            read: read.into(),
            ..Folder::at(Place::Artifact { artifact: artifact.clone(), origin })
        }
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
        if files.has("hf_quant_config.json")? {
            let help =
                "compile the model that it was made from, with --quantize if it is to be small";
            return Err(Error::Invalid(format!(
                "{} has ModelOpt's quantization (hf_quant_config.json), which zmlc does not implement\n  help: {help}",
                self.origin()
            )));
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

    /// Text that `make` derives from the weights, and that is remembered as a file of this name.
    pub(crate) fn derived(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<String>,
    ) -> Result<Json> {
        if !self.read.borrow().contains_key(name) {
            let text = make()?;
            self.read.borrow_mut().insert(name.into(), text);
        }
        self.json(name)
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let Place::Files(files) = &self.place else { return Ok(None) };
        if let Some(Adapter { files: own, .. }) = &self.adapter {
            let is_its_own =
                OF_TOKENIZER.iter().any(|it| name.starts_with(it)) && own.has(OF_TOKENIZER[0])?;
            if is_its_own || own.has(name)? {
                return Ok(own.file(name)?);
            }
        }
        Ok(files.file(name)?)
    }

    /// One that is not remembered.
    pub(super) fn large_text(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.file(name)? else { return Ok(None) };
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

    /// Its weights, with any adapter merged and any quantized matrix in blocks. They are downloaded now, so refuse what cannot be compiled first.
    pub fn weights(&self) -> Result<Weights> {
        self.weights_renamed(|name| Some(name.into()))
    }

    /// Likewise with other names, or `None` for those to drop. An adapter then fits its base though they were saved under different names.
    pub fn weights_renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Result<Weights> {
        let opened = match (self.opened.get(), &self.place) {
            (Some(opened), _) => opened.clone(),
            // A family of the user's may read a scheme that the built-in ones refuse.
            (_, Place::Files(files)) => match Scheme::read(&self.json("config.json")?) {
                Ok(Some(scheme)) => scheme.pack(&files.weights()?)?,
                _ => files.weights()?,
            },
            (_, Place::Artifact { artifact, .. }) => {
                let arrays = artifact.weights().map(|(name, _)| Ok((name, artifact.weight(name)?)));
                Weights::from_arrays(arrays.collect::<Result<Vec<_>>>()?)
            }
        };
        let weights = self.opened.get_or_init(|| opened).renamed(&rename)?;
        self.adapter
            .iter()
            .try_fold(weights, |weights, it| it.merge(weights, &rename, self.is_converted))
    }

    /// `weights`, with those of a subfolder under `prefix`. An artifact's have them already.
    pub(crate) fn with_weights_of(
        &self,
        weights: Weights,
        subfolder: &str,
        prefix: &str,
    ) -> Result<Weights> {
        let Place::Files(_) = &self.place else { return Ok(weights) };
        let names =
            ["model.safetensors", "pytorch_model.bin"].map(|name| format!("{subfolder}/{name}"));
        let path = names.iter().find_map(|name| self.file(name).transpose());
        let more = Weights::open(path.ok_or_else(|| self.lacks(&names[0]))??)?;
        let each = more.iter().map(|(name, _)| Ok((format!("{prefix}.{name}"), more.lazy(name)?)));
        Ok(weights.with(each.collect::<Result<Vec<_>>>()?))
    }

    pub(crate) fn path(&self, name: &str) -> String {
        format!("{name} of {}", self.origin())
    }

    pub(crate) fn lacks(&self, name: &str) -> Error {
        Error::Invalid(format!("{} has no {name}", self.origin()))
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Folder").field(&self.origin()).finish()
    }
}
