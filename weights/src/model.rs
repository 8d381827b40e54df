//! A model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use zmlc_shape::Escaped;

use crate::{Error, Weights, error::fault, folder};

const SCHEME: &str = "hf://";
/// In order of preference.
const STANDARD_NAMES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const EXTENSIONS: [&str; 4] = [".safetensors", ".gguf", ".pt", ".pth"];

/// The files of one model: its weights, and whatever lies beside them, such as `config.json`.
#[derive(Debug, Clone)]
pub struct ModelFiles {
    origin: String,
    place: Place,
}

#[derive(Debug, Clone)]
enum Place {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(std::sync::Arc<crate::hub::Repo>),
}

pub(crate) fn is_address(source: &Path) -> bool {
    source.as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

impl ModelFiles {
    /// Opens a folder, or with the `hub` feature an address like `hf://org/name[@revision]`.
    ///
    /// Downloads share the cache of Hugging Face's own libraries, and follow `HF_HOME`,
    /// `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HUB_DISABLE_IMPLICIT_TOKEN` and `HF_HUB_OFFLINE`.
    pub fn open(source: impl AsRef<Path>) -> Result<ModelFiles, Error> {
        let path = source.as_ref();
        let origin = path.display().to_string();
        if is_address(path) {
            return Self::on_hub(origin);
        }
        match path.metadata() {
            Ok(found) if found.is_dir() => Ok(Self { origin, place: Place::Folder(path.into()) }),
            Ok(_) => Err(fault!("it is a file, not a model's folder").of(&origin)),
            Err(cause) => Err(Error::Io { action: "open", path: path.into(), cause }),
        }
    }

    /// Opens the repository of an address like `hf://org/name[@revision]/path/to/file`, and gives
    /// that file's name in it. Anything but such an address gives `None`.
    ///
    /// The revision is one part of the path, or three if it starts with `refs/`.
    pub fn with_file(source: impl AsRef<Path>) -> Result<Option<(ModelFiles, String)>, Error> {
        let Some(address) = source.as_ref().to_str().and_then(|it| it.strip_prefix(SCHEME)) else {
            return Ok(None);
        };
        let is_reference = address.split('/').nth(1).is_some_and(|name| name.ends_with("@refs"));
        let Some((slash, _)) = address.match_indices('/').nth(if is_reference { 3 } else { 1 })
        else {
            return Ok(None);
        };
        if address[slash..].trim_start_matches('/').is_empty() {
            return Ok(None);
        }
        Ok(Some((
            Self::on_hub(format!("{SCHEME}{}", &address[..slash]))?,
            address[slash + 1..].into(),
        )))
    }

    #[cfg(feature = "hub")]
    fn on_hub(origin: String) -> Result<ModelFiles, Error> {
        use crate::hub::{Repo, Settings};
        let repo = Settings::from_env()
            .and_then(|settings| Repo::open(&origin[SCHEME.len()..], settings))
            .map_err(|fault| fault.of(&origin))?;
        Ok(Self { origin, place: Place::Hub(repo.into()) })
    }

    #[cfg(not(feature = "hub"))]
    fn on_hub(origin: String) -> Result<ModelFiles, Error> {
        Err(fault!("this build cannot download\n  help: enable the `hub` feature").of(&origin))
    }

    /// The folder or address, for messages.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// The commit that a hub's files come from.
    pub fn commit(&self) -> Option<&str> {
        match &self.place {
            Place::Folder(_) => None,
            #[cfg(feature = "hub")]
            Place::Hub(repo) => Some(&repo.commit),
        }
    }

    /// The path of a file, downloaded if need be; `None` if the model has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let name = folder::inside(name).map_err(|fault| fault.of(&self.origin))?;
        match &self.place {
            Place::Folder(path) => folder::file(path, &name),
            #[cfg(feature = "hub")]
            Place::Hub(repo) => repo.file(&name).map_err(|fault| fault.of(&self.origin)),
        }
    }

    /// Whether it has a file that few models have. A cache that cannot tell says no, where [`file`](Self::file) would fail.
    #[doc(hidden)]
    pub fn has(&self, name: &str) -> Result<bool, Error> {
        #[cfg(feature = "hub")]
        if let Place::Hub(repo) = &self.place {
            let has = folder::inside(name).and_then(|name| repo.has(&name));
            return has.map_err(|fault| fault.of(&self.origin));
        }
        Ok(self.file(name)?.is_some())
    }

    /// Opens `model.safetensors`, `pytorch_model.bin` or the index of either; failing those, the
    /// only `.safetensors`, `.gguf`, `.pt` or `.pth` file.
    pub fn weights(&self) -> Result<Weights, Error> {
        self.open_weights(&self.weights_file()?)
    }

    /// Opens the weights in the file of this name.
    pub(crate) fn weights_in(&self, name: &str) -> Result<Weights, Error> {
        self.open_weights(&self.required(name)?)
    }

    fn required(&self, name: &str) -> Result<PathBuf, Error> {
        self.file(name)?.ok_or_else(|| fault!("`{}` is missing", Escaped(name)).of(&self.origin))
    }

    fn open_weights(&self, path: &Path) -> Result<Weights, Error> {
        let origin = match &self.place {
            Place::Folder(_) => path.display().to_string(),
            #[cfg(feature = "hub")]
            Place::Hub(_) => self.origin.clone(),
        };
        Weights::open_file(path, origin, &|shard| self.file(shard))
    }

    fn weights_file(&self) -> Result<PathBuf, Error> {
        #[cfg(feature = "hub")]
        if let Place::Hub(repo) = &self.place
            && let Some(why) = repo.offline()
        {
            // Whether the hub has a file that we would prefer cannot be known, so any will do.
            let cached = STANDARD_NAMES.iter().find_map(|name| repo.cached(name));
            let path = cached.or_else(|| repo.cached(&self.only_candidate().ok()?));
            let missing = || fault!("its weights are not in the cache, and {why}").of(&self.origin);
            return path.ok_or_else(missing);
        }
        for name in STANDARD_NAMES {
            if let Some(path) = self.file(name)? {
                return Ok(path);
            }
        }
        self.required(&self.only_candidate()?)
    }

    /// The names of its files: all of a repository's, if the hub lists them, or those at a folder's top.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        let mut names = match &self.place {
            Place::Folder(path) => folder::names(path)?,
            #[cfg(feature = "hub")]
            Place::Hub(repo) => repo.names(),
        };
        // macOS leaves a hidden `._` twin beside each file that it copies.
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        Ok(names)
    }

    fn only_candidate(&self) -> Result<String, Error> {
        let mut names = self.names()?;
        names.retain(|name| !name.contains('/') && EXTENSIONS.iter().any(|e| name.ends_with(e)));
        let fault = match &names[..] {
            [name] => return Ok(name.clone()),
            [] => fault!(
                "it holds no weights: looked for {}, *{}",
                STANDARD_NAMES.join(", "),
                EXTENSIONS.join(", *")
            ),
            _ => fault!(
                "it holds several weight files: {}\n  help: give the path of the one to use",
                Escaped(&names.join(", "))
            ),
        };
        Err(fault.of(&self.origin))
    }
}
