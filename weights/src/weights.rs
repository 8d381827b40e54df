use std::{
    collections::BTreeMap, fmt, io, ops::Bound, os::unix::fs::MetadataExt, path::Path, sync::Arc,
};

use serde_json::{Map, Value};
use zmlc_shape::{Array, Escaped, Quantization, Shape};

use crate::{
    Error, Format, LazyArray, ModelFiles, Storage,
    error::{Fault, fault},
    file, folder,
    format::{self, Contents},
    identity::WeightId,
    index::{self, Locate},
    model, numpy, safetensors,
    stored::Stored,
    suggest::nearest,
    tensor::Tensor,
};

/// Named tensors, from a file or from memory, seen through a prefix. Clones share everything.
///
/// Methods take and give names relative to the prefix; errors show full names.
///
/// ```
/// use zmlc_shape::Array;
/// use zmlc_weights::Weights;
///
/// let weights = Weights::from_arrays([("model.norm.scale", Array::scalar(2.0f32))]);
/// let norm = weights.at("model.norm");
/// assert_eq!(norm.read("scale")?.item::<f32>()?, 2.0);
/// assert_eq!(norm.full_name("scale"), "model.norm.scale");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Weights {
    shared: Arc<Shared>,
    prefix: String,
}

struct Shared {
    origin: String,
    format: Option<Format>,
    tensors: BTreeMap<String, Tensor>,
    metadata: Arc<Map<String, Value>>,
}

impl Weights {
    /// Maps a file and reads its headers. Nothing may rewrite the file in place while it is in use.
    ///
    /// `path` may also be an index of shards, a folder or address that [`ModelFiles`] opens, or
    /// one file of a repository, as `hf://org/name/file`.
    pub fn open(path: impl AsRef<Path>) -> Result<Weights, Error> {
        let path = path.as_ref();
        if let Some((files, name)) = ModelFiles::with_file(path)? {
            return files.weights_in(&name);
        } else if model::is_address(path) || path.is_dir() {
            return ModelFiles::open(path)?.weights();
        }
        let beside = |shard: &str| folder::file(path.parent().unwrap_or(path), shard);
        Self::open_file(path, path.display().to_string(), &beside)
    }

    pub(crate) fn open_file(
        path: &Path,
        origin: String,
        shards: Locate<'_>,
    ) -> Result<Weights, Error> {
        let bytes = format::map(path)?;
        let contents = match index::recognizes(&bytes) {
            true => index::read(bytes, &origin, shards)?,
            false => format::read(bytes, path).map_err(|fault| fault.of(&origin))?,
        };
        let file = std::fs::metadata(path).map_or_else(
            |_| WeightId::fresh(),
            |it| WeightId::of_file((it.dev(), it.ino(), it.len(), it.modified().ok())),
        );
        Ok(Self::identified(origin, contents, file))
    }

    /// Wraps arrays that are already in memory. Of two with one name, the later is kept.
    pub fn from_arrays(arrays: impl IntoIterator<Item = (impl Into<String>, Array)>) -> Weights {
        let tensors = arrays
            .into_iter()
            .map(|(name, array)| (name.into(), Stored::from(array).into()))
            .collect();
        let contents = Contents { tensors, ..Contents::default() };
        Self::identified("the given arrays".into(), contents, WeightId::fresh())
    }

    fn identified(origin: String, mut contents: Contents, file: WeightId) -> Weights {
        contents.tensors.iter_mut().for_each(|(name, tensor)| tensor.id = file.derived(name));
        Self::new(origin, contents)
    }

    fn new(origin: String, Contents { format, tensors, metadata }: Contents) -> Weights {
        Weights {
            shared: Arc::new(Shared { origin, format, tensors, metadata }),
            prefix: String::new(),
        }
    }

    fn with_tensors(&self, tensors: BTreeMap<String, Tensor>) -> Weights {
        let (format, metadata) = (self.format(), self.shared.metadata.clone());
        Self::new(self.origin().into(), Contents { format, tensors, metadata })
    }

    /// The tensors under the prefix as a new root, each under the name that `f` gives it.
    ///
    /// `None` drops a tensor. Giving two tensors one name is an error.
    pub fn renamed(&self, mut f: impl FnMut(&str) -> Option<String>) -> Result<Weights, Error> {
        let (mut tensors, mut old_names) = (BTreeMap::new(), BTreeMap::new());
        for (old, _) in self.iter() {
            let Some(new) = f(old) else { continue };
            if let Some(other) = old_names.insert(new.clone(), old) {
                let (other, new) = (self.full_name(other), Escaped(&new));
                let fault = fault!("it and `{}` would both be renamed `{new}`", Escaped(&other));
                return Err(self.blame(old, fault));
            }
            tensors.insert(new, self.tensor(old)?.clone());
        }
        Ok(self.with_tensors(tensors))
    }

    /// A tensor to rearrange, or to put into other weights, without reading it.
    pub fn lazy(&self, name: &str) -> Result<LazyArray, Error> {
        let tensor = self.tensor(name)?.clone();
        Ok(LazyArray { tensor, name: self.full_name(name), origin: self.origin().into() })
    }

    /// The same tensors and prefix, with `more` under the prefix in the place of any that have their names.
    pub fn with(&self, more: impl IntoIterator<Item = (impl AsRef<str>, LazyArray)>) -> Weights {
        let mut tensors = self.shared.tensors.clone();
        tensors
            .extend(more.into_iter().map(|(name, it)| (self.full_name(name.as_ref()), it.tensor)));
        Weights { prefix: self.prefix.clone(), ..self.with_tensors(tensors) }
    }

    /// The same tensors and prefix, with those under the prefix kept in the storage that `f` picks.
    ///
    /// `None` leaves a tensor as it is. Conversion happens on each read, and so do errors that
    /// depend on the values.
    pub fn stored_as(
        &self,
        mut f: impl FnMut(&str, &Shape, Option<Quantization>) -> Option<Storage>,
    ) -> Result<Weights, Error> {
        let mut tensors = self.shared.tensors.clone();
        for (name, shape) in self.iter() {
            let tensor = self.tensor(name)?;
            if let Some(storage) = f(name, shape, tensor.quantization) {
                let tensor = tensor.stored_as(storage).map_err(|fault| self.blame(name, fault))?;
                tensors.insert(self.full_name(name), tensor);
            }
        }
        Ok(Weights { prefix: self.prefix.clone(), ..self.with_tensors(tensors) })
    }

    /// The tensors under a dotted `path`, which is added to the prefix.
    pub fn at(&self, path: impl fmt::Display) -> Weights {
        Weights {
            shared: self.shared.clone(),
            prefix: self.full_name(path.to_string().trim_matches('.')),
        }
    }

    /// The same tensors with no prefix.
    pub fn root(&self) -> Weights {
        Weights { shared: self.shared.clone(), prefix: String::new() }
    }

    /// The current prefix, without a trailing dot.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// `name` with the prefix put back. An empty name is the prefix itself.
    pub fn full_name(&self, name: &str) -> String {
        let dot = if self.prefix.is_empty() || name.is_empty() { "" } else { "." };
        format!("{}{dot}{name}", self.prefix)
    }

    /// The file's path, for messages.
    pub fn origin(&self) -> &str {
        &self.shared.origin
    }

    /// The file's format; `None` for arrays in memory.
    pub fn format(&self) -> Option<Format> {
        self.shared.format
    }

    /// A GGUF file's keys and values; empty for other formats.
    pub fn metadata(&self) -> &Map<String, Value> {
        &self.shared.metadata
    }

    /// Each name and shape under the prefix, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Shape)> {
        let tensors =
            self.shared.tensors.range::<str, _>((Bound::Included(&*self.prefix), Bound::Unbounded));
        tensors
            .map_while(|(name, tensor)| Some((name.strip_prefix(&self.prefix)?, &tensor.shape)))
            .filter_map(|(rest, shape)| match self.prefix.is_empty() || rest.is_empty() {
                true => Some((rest, shape)),
                false => Some((rest.strip_prefix('.')?, shape)),
            })
    }

    /// The number of tensors under the prefix.
    pub fn len(&self) -> usize {
        self.iter().count()
    }

    /// Whether no tensor lies under the prefix.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Whether a tensor has exactly this name.
    pub fn contains(&self, name: &str) -> bool {
        self.shared.tensors.contains_key(&self.full_name(name))
    }

    /// Which tensor has this name, if any does.
    #[doc(hidden)]
    pub fn id(&self, name: &str) -> Option<WeightId> {
        self.shared.tensors.get(&self.full_name(name)).map(|tensor| tensor.id)
    }

    /// A tensor's shape, without reading its data. A quantized tensor's dtype is f32.
    pub fn shape(&self, name: &str) -> Result<&Shape, Error> {
        Ok(&self.tensor(name)?.shape)
    }

    /// A tensor's data, dense and row-major. It shares the file's mapping where it can.
    pub fn read(&self, name: &str) -> Result<Array, Error> {
        self.tensor(name)?.read().map_err(|fault| self.blame(name, fault))
    }

    /// The block format in which a tensor is kept, if it is quantized.
    pub fn quantization(&self, name: &str) -> Result<Option<Quantization>, Error> {
        Ok(self.tensor(name)?.quantization)
    }

    /// Like [`read`](Self::read), but a quantized tensor stays in blocks, as bytes of its
    /// [storage shape](Quantization::storage_shape).
    pub fn read_stored(&self, name: &str) -> Result<Array, Error> {
        self.tensor(name)?.read_stored().map_err(|fault| self.blame(name, fault))
    }

    /// The error for a tensor whose shape is not the `expected` one, with the nearest other names.
    pub fn misshapen(&self, name: &str, expected: impl fmt::Display) -> Error {
        match self.shape(name) {
            Err(missing) => missing,
            Ok(found) => {
                let (name, origin) = (self.full_name(name), self.shared.origin.clone());
                let nearest = self.nearest(&name);
                Error::Misshapen {
                    name,
                    origin,
                    expected: expected.to_string(),
                    found: found.clone(),
                    nearest,
                }
            }
        }
    }

    /// Writes the tensors under the prefix, replacing `path` only on success. The file is NumPy's if
    /// its name ends in `.npz`, or in `.npy` for a lone tensor, and else safetensors.
    ///
    /// 4-bit integers are widened to 8 bits. It is an error to write complex128 as safetensors, and
    /// bf16 or an 8-bit float as NumPy.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let named =
            |extension| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension));
        let unwritable = |Fault(reason)| Error::Unwritable { path: path.into(), reason };
        let read = |name: &str| self.read(name).map_err(io::Error::other);
        let written = if named("npz") || named("npy") {
            let plan = numpy::Plan::new(self.iter().collect(), named("npz")).map_err(unwritable)?;
            file::replace(path, |out| plan.write(out, read))
        } else {
            let plan = safetensors::Plan::new(self.iter().collect()).map_err(unwritable)?;
            file::replace(path, |out| plan.write(out, read))
        };
        written.map_err(|cause| Error::Io { action: "write", path: path.into(), cause })
    }

    fn blame(&self, name: &str, fault: Fault) -> Error {
        fault.in_tensor(&self.full_name(name)).of(self.origin())
    }

    fn tensor(&self, name: &str) -> Result<&Tensor, Error> {
        let name = self.full_name(name);
        self.shared.tensors.get(&name).ok_or_else(|| Error::Missing {
            nearest: self.nearest(&name),
            origin: self.shared.origin.clone(),
            name,
        })
    }

    fn nearest(&self, full_name: &str) -> Vec<String> {
        let tensors = &self.shared.tensors;
        let describe = |name: &str| format!("`{}` ({})", Escaped(name), tensors[name].shape);
        nearest(full_name, tensors.keys().map(String::as_str)).into_iter().map(describe).collect()
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights")
            .field("origin", &self.origin())
            .field("prefix", &self.prefix)
            .finish()
    }
}
