use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use zmlc_shape::Quantization;
use zmlc_weights::internal::WeightId;

use crate::{
    Buffer, Error, Parameter, Result, Weights, call::sources::WeightFiles, derive::Derived,
};

/// Weights on a device, by full name. Executables that are bound to them share the buffers.
///
/// [`Platform::upload`](crate::Platform::upload) makes these. They also collect from names and buffers.
#[derive(Debug, Clone, Default)]
pub struct Params {
    buffers: BTreeMap<String, Arc<Buffer>>,
    /// The tensors that they were uploaded from, by name.
    ids: HashMap<String, WeightId>,
    /// The formats of those that are quantized.
    formats: HashMap<WeightId, Quantization>,
    /// Those that lost their name to another model's in a merge, with that name.
    namesakes: HashMap<(String, WeightId), Arc<Buffer>>,
    /// Shared with its clones, until one of them changes.
    derived: Arc<Derived>,
}

impl Params {
    /// The buffer with this name.
    pub fn get(&self, name: &str) -> Option<&Buffer> {
        self.buffers.get(name).map(Arc::as_ref)
    }

    /// Each name and buffer, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Buffer)> {
        self.buffers.iter().map(|(name, buffer)| (name.as_str(), buffer.as_ref()))
    }

    /// Adds a buffer, replacing any of the same name.
    pub fn insert(&mut self, name: impl Into<String>, buffer: Buffer) {
        let name = name.into();
        self.ids.remove(&name);
        self.namesakes.retain(|(other, _), _| *other != name);
        self.buffers.insert(name, Arc::new(buffer));
        self.derived = Arc::default();
    }

    /// Adds the buffers of `other`, replacing any of the same names.
    ///
    /// Where models were loaded from both, the replaced buffer is kept too. A program that was
    /// traced with several files, as an ensemble is, takes each weight from its own file.
    pub fn merge(&mut self, other: &Params) {
        self.namesakes.extend(other.namesakes.clone());
        self.formats.extend(&other.formats);
        for (name, buffer) in &other.buffers {
            let (old_id, id) = (self.ids.remove(name), other.ids.get(name).copied());
            let old = self.buffers.insert(name.clone(), buffer.clone());
            if let (Some(old), Some(old_id), Some(id)) = (old, old_id, id)
                && old_id != id
                && old_id.is_held()
                && id.is_held()
            {
                self.namesakes.insert((name.clone(), old_id), old);
            }
            self.ids.extend(id.map(|id| (name.clone(), id)));
        }
        self.derived = Arc::default();
    }

    /// Notes that the buffers are the tensors of their names in `weights`.
    pub(crate) fn uploaded_from(mut self, weights: &Weights) -> Params {
        let root = weights.root();
        let ids = self.buffers.keys().filter_map(|name| Some((name.clone(), root.id(name)?)));
        self.ids = ids.collect();
        self.formats = self
            .ids
            .iter()
            .filter_map(|(name, &id)| Some((id, root.quantization(name).ok()??)))
            .collect();
        self
    }

    /// `derived` must come from these same weights.
    pub(crate) fn shared(
        buffers: impl Iterator<Item = (String, Arc<Buffer>)>,
        derived: Arc<Derived>,
    ) -> Params {
        Params { buffers: buffers.collect(), derived, ..Params::default() }
    }

    pub(crate) fn derived(&self) -> &Derived {
        &self.derived
    }

    /// The buffer of the very tensor that `weight` was traced with, if that comes before its name.
    fn own(&self, weight: &Parameter, files: &WeightFiles) -> Option<&Arc<Buffer>> {
        let source = files.own(weight)?;
        match self.ids.get(&source.name) == Some(&source.id) {
            true => self.buffers.get(&source.name),
            false => self.namesakes.get(&(source.name.clone(), source.id)),
        }
    }

    /// Whether [`share`](Self::share) gives the buffer that has the weight's name.
    pub(crate) fn is_by_name(&self, weight: &Parameter, files: &WeightFiles) -> bool {
        let named = self.buffers.get(&weight.name);
        self.own(weight, files).is_none_or(|own| named.is_some_and(|it| Arc::ptr_eq(own, it)))
    }

    /// `files` are those of the weight's program.
    pub(crate) fn share(&self, weight: &Parameter, files: &WeightFiles) -> Result<Arc<Buffer>> {
        if let Some(own) = self.own(weight, files) {
            return Ok(own.clone());
        }
        let name = &weight.name;
        files
            .check_stand_in(weight, self.buffers.get(name).map(|_| self.ids.get(name).copied()))?;
        super::blocks::check_format(
            weight,
            self.ids.get(name).and_then(|id| self.formats.get(id)).copied(),
        )?;
        let missing =
            || Error::not_found("uploaded weight", name, self.buffers.keys().map(String::as_str));
        self.buffers.get(name).cloned().ok_or_else(missing)
    }
}

impl<N: Into<String>> FromIterator<(N, Buffer)> for Params {
    fn from_iter<I: IntoIterator<Item = (N, Buffer)>>(buffers: I) -> Params {
        let buffers = buffers.into_iter().map(|(name, buffer)| (name.into(), Arc::new(buffer)));
        Params::shared(buffers, Arc::default())
    }
}
