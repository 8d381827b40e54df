use std::{collections::BTreeMap, sync::Arc};

use crate::{Buffer, Error, Result, derive::Derived};

/// Weights on a device, by full name. Executables that are bound to them share the buffers.
///
/// [`Platform::upload`](crate::Platform::upload) makes these. They also collect from names and buffers.
#[derive(Debug, Clone, Default)]
pub struct Params {
    buffers: BTreeMap<String, Arc<Buffer>>,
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
        self.buffers.insert(name.into(), Arc::new(buffer));
        self.derived = Arc::default();
    }

    /// Adds the buffers of `other`, replacing any of the same names.
    pub fn merge(&mut self, other: &Params) {
        self.buffers.extend(other.buffers.clone());
        self.derived = Arc::default();
    }

    /// `derived` must come from these same weights.
    pub(crate) fn shared(
        buffers: impl Iterator<Item = (String, Arc<Buffer>)>,
        derived: Arc<Derived>,
    ) -> Params {
        Params { buffers: buffers.collect(), derived }
    }

    pub(crate) fn derived(&self) -> &Derived {
        &self.derived
    }

    pub(crate) fn share(&self, name: &str) -> Result<Arc<Buffer>> {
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
