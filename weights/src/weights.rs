use std::{fmt, io, ops::Bound, path::Path, sync::Arc};

use zmlc_shape::{Array, Escaped, Shape};

use crate::{
    Error, Format,
    error::Fault,
    file, format, nearest,
    safetensors::Plan,
    stored::{Stored, Tensors},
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
    tensors: Tensors,
}

impl Weights {
    /// Maps a file and reads its headers. Nothing may rewrite the file in place while it is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Weights, Error> {
        let path = path.as_ref();
        let bytes = file::map(path).map_err(|cause| Error::Io {
            action: "open",
            path: path.into(),
            cause,
        })?;
        let origin = path.display().to_string();
        match format::read(bytes, &path.file_stem().unwrap_or_default().to_string_lossy()) {
            Ok((format, tensors)) => Ok(Self::new(origin, Some(format), tensors)),
            Err(Fault(reason)) => Err(Error::Invalid { origin, reason }),
        }
    }

    /// Wraps arrays that are already in memory. Of two with one name, the later is kept.
    pub fn from_arrays(arrays: impl IntoIterator<Item = (impl Into<String>, Array)>) -> Weights {
        let tensors = arrays.into_iter().map(|(name, array)| (name.into(), array.into())).collect();
        Self::new("the given arrays".into(), None, tensors)
    }

    fn new(origin: String, format: Option<Format>, tensors: Tensors) -> Weights {
        Weights { shared: Arc::new(Shared { origin, format, tensors }), prefix: String::new() }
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

    /// Each name and shape under the prefix, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Shape)> {
        let tensors =
            self.shared.tensors.range::<str, _>((Bound::Included(&*self.prefix), Bound::Unbounded));
        tensors
            .map_while(|(name, stored)| Some((name.strip_prefix(&self.prefix)?, stored.shape())))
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

    /// A tensor's shape, without reading its data.
    pub fn shape(&self, name: &str) -> Result<&Shape, Error> {
        self.stored(name).map(Stored::shape)
    }

    /// A tensor's data, dense and row-major. It shares the file's mapping where it can.
    pub fn read(&self, name: &str) -> Result<Array, Error> {
        self.stored(name)?.read().map_err(|fault| Error::Invalid {
            origin: self.shared.origin.clone(),
            reason: fault.in_tensor(&self.full_name(name)).0,
        })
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

    /// Writes the tensors under the prefix as a safetensors file, replacing `path` only on success.
    ///
    /// That format has no 4-bit integers, which are widened to 8 bits, and no complex128, which is an error.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let plan = Plan::new(self.iter().collect());
        let plan = plan.map_err(|Fault(reason)| Error::Unwritable { path: path.into(), reason })?;
        file::replace(path, |out| plan.write(out, |name| self.read(name).map_err(io::Error::other)))
            .map_err(|cause| Error::Io { action: "write", path: path.into(), cause })
    }

    fn stored(&self, name: &str) -> Result<&Stored, Error> {
        let name = self.full_name(name);
        self.shared.tensors.get(&name).ok_or_else(|| Error::Missing {
            nearest: self.nearest(&name),
            origin: self.shared.origin.clone(),
            name,
        })
    }

    fn nearest(&self, full_name: &str) -> Vec<String> {
        let tensors = &self.shared.tensors;
        let describe = |name: &str| format!("`{}` ({})", Escaped(name), tensors[name].shape());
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
