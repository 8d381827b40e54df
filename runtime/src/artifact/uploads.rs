//! The weights that the entries of a loaded artifact share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use zmlc_shape::Escaped;

use super::Artifact;
use crate::{Buffer, Device, Executable, Params, Result, Role, derive::Derived};

/// Executables own the buffers, so an entry that fails to load leaves nothing on the device.
#[derive(Debug, Default)]
pub(super) struct Uploads {
    /// Each weight of a loaded entry, in each of the ways that entries split it. One that is only
    /// a source of derived weights is not on the device.
    stored: Mutex<HashMap<String, Vec<Weak<Buffer>>>>,
    derived: Arc<Derived>,
}

impl Uploads {
    pub fn bind(&self, artifact: &Artifact, executable: &Executable) -> Result<Executable> {
        let mut stored = self.stored.lock().unwrap_or_else(PoisonError::into_inner);
        let (parameters, taken) = (executable.signature().parameters(), executable.program.taken());
        let weights = parameters.iter().enumerate().filter(|(_, it)| it.role == Role::Weight);
        let mut buffers = vec![None; parameters.len()];
        for (position, weight) in weights.clone() {
            executable
                .check_shape(position, &artifact.stored_weight(&weight.name)?.stored_shape()?)?;
            if taken[position] {
                let mut live =
                    stored.get(&weight.name).into_iter().flatten().filter_map(Weak::upgrade);
                buffers[position] = Some(match live.find(|it| executable.can_take(position, it)) {
                    Some(known) => known,
                    None => {
                        Arc::new(executable.enqueue_for(position, &artifact.weight(&weight.name)?)?)
                    }
                });
            }
        }
        let read = |position: usize| artifact.weight_to_consume(&parameters[position].name);
        let bound = executable.bind_checked(&buffers, &self.derived, &read)?;
        for (position, weight) in weights {
            let copies = stored.entry(weight.name.clone()).or_default();
            let buffer = buffers[position].as_ref().map(Arc::downgrade);
            copies.extend(buffer.filter(|new| !copies.iter().any(|old| old.ptr_eq(new))));
        }
        Ok(bound)
    }

    /// Those that no entry holds are uploaded to `device`, for as long as the result lives.
    pub fn params(&self, artifact: &Artifact, device: &Device) -> Params {
        let mut stored = self.stored.lock().unwrap_or_else(PoisonError::into_inner);
        let buffers = stored.iter_mut().filter_map(|(name, copies)| {
            if let Some(live) = copies.iter().find_map(Weak::upgrade) {
                return Some((name.clone(), live));
            }
            let fresh = artifact.weight(name).and_then(|array| device.enqueue(&array));
            let warn = |error| tracing::warn!("leaving out weight `{}`: {error}", Escaped(name));
            let fresh = Arc::new(fresh.map_err(warn).ok()?);
            *copies = vec![Arc::downgrade(&fresh)];
            Some((name.clone(), fresh))
        });
        Params::shared(buffers, self.derived.clone())
    }
}
