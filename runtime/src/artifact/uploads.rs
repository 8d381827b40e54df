//! The weights that the entries of a loaded artifact share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use zmlc_shape::Escaped;

use super::Artifact;
use crate::{
    Array, Buffer, Bytes, Device, Executable, Parameter, Params, Result, Role, Shape, Signature,
    Weights,
    data::{
        blocks::{array_to_upload, check_format, device_blocks},
        overlap::{WINDOW, overlapped},
    },
    derive::Derived,
};

/// Where weights are read from, each as a device holds it.
#[derive(Clone, Copy)]
pub(super) enum Store<'a> {
    Artifact(&'a Artifact),
    Given(&'a Weights),
}

impl Store<'_> {
    fn shape(self, weight @ Parameter { name, shape, .. }: &Parameter) -> Result<Shape> {
        match self {
            Self::Artifact(artifact) => artifact.stored_weight(name)?.stored_shape(),
            Self::Given(weights) => Ok(match device_blocks(weights, name, Some(shape))? {
                Some(blocks) => {
                    check_format(weight, Some(blocks))?;
                    blocks.interleaved_shape(weights.shape(name)?)?
                }
                None => weights.shape(name)?.clone(),
            }),
        }
    }

    fn array(self, name: &str, taken: Option<&Shape>, device: &Device) -> Result<Array> {
        match self {
            Self::Artifact(artifact) => artifact.weight(name),
            Self::Given(weights) => array_to_upload(weights, name, taken, device),
        }
    }

    fn bytes_to_consume(
        self,
        Parameter { name, shape, .. }: &Parameter,
        device: &Device,
    ) -> Result<Bytes> {
        match self {
            Self::Artifact(artifact) => artifact.weight_to_consume(name),
            Self::Given(_) => Ok(self.array(name, Some(shape), device)?.bytes().clone()),
        }
    }

    /// Starts an upload, and gives its size.
    fn upload(self, executable: &Executable, position: usize) -> Result<(Buffer, u64)> {
        let Parameter { name, shape, .. } = &executable.signature().parameters()[position];
        let array = self.array(name, Some(shape), &executable.devices()[0])?;
        Ok((executable.enqueue_for(position, &array)?, array.bytes().len() as u64))
    }
}

/// Executables own the buffers, so an entry that fails to load leaves nothing on the device.
#[derive(Debug, Default)]
pub(super) struct Uploads {
    /// Each weight of a loaded entry, in each of the ways that entries split it. One that is only
    /// a source of derived weights is not on the device.
    stored: Mutex<HashMap<String, Vec<Weak<Buffer>>>>,
    derived: Arc<Derived>,
}

impl Uploads {
    /// Puts those of a program's weights on its one device that are not there yet. They stay for as long as the result lives.
    pub fn prefetch(
        &self,
        store: Store<'_>,
        signature: &Signature,
        device: &Device,
    ) -> Result<Vec<Arc<Buffer>>> {
        let mut stored = self.stored.lock().unwrap_or_else(PoisonError::into_inner);
        let is_missing = |it: &&Parameter| {
            stored.get(&it.name).into_iter().flatten().all(|it| it.strong_count() == 0)
        };
        let missing = Vec::from_iter(signature.weights().filter(is_missing));
        let start = |weight: &&Parameter| {
            let array = store.array(&weight.name, Some(&weight.shape), device)?;
            Ok((device.enqueue(&array)?, array.bytes().len() as u64))
        };
        let buffers = Vec::from_iter(
            overlapped(&missing, WINDOW, start, Buffer::wait)?.into_iter().map(Arc::new),
        );
        missing.iter().zip(&buffers).for_each(|(weight, it)| {
            stored.entry(weight.name.clone()).or_default().push(Arc::downgrade(it))
        });
        Ok(buffers)
    }

    pub fn bind(&self, store: Store<'_>, executable: &Executable) -> Result<Executable> {
        let mut stored = self.stored.lock().unwrap_or_else(PoisonError::into_inner);
        let (parameters, taken) = (executable.signature().parameters(), executable.program.taken());
        let weights = parameters.iter().enumerate().filter(|(_, it)| it.role == Role::Weight);
        let (mut buffers, mut missing) = (vec![None; parameters.len()], Vec::new());
        for (position, weight) in weights.clone() {
            executable.check_shape(position, &store.shape(weight)?)?;
            if taken[position] {
                let mut live =
                    stored.get(&weight.name).into_iter().flatten().filter_map(Weak::upgrade);
                buffers[position] = live.find(|it| executable.can_take(position, it));
                missing.extend(buffers[position].is_none().then_some(position));
            }
        }
        // A transfer holds a converted copy, or a GPU's staging memory, and those must not pile up.
        let start = |&position: &usize| store.upload(executable, position);
        let uploaded = overlapped(&missing, WINDOW, start, Buffer::wait)?;
        for (position, buffer) in missing.into_iter().zip(uploaded) {
            buffers[position] = Some(Arc::new(buffer));
        }
        let read = |position: usize| {
            store.bytes_to_consume(&parameters[position], &executable.devices()[0])
        };
        let bound = executable.bind_checked(&buffers, &self.derived, &read)?;
        for (position, weight) in weights {
            let copies = stored.entry(weight.name.clone()).or_default();
            let buffer = buffers[position].as_ref().map(Arc::downgrade);
            copies.extend(buffer.filter(|new| !copies.iter().any(|old| old.ptr_eq(new))));
        }
        Ok(bound)
    }

    /// Those that no entry holds are uploaded to `device`, for as long as the result lives.
    pub fn params(&self, store: Store<'_>, device: &Device) -> Params {
        let mut stored = self.stored.lock().unwrap_or_else(PoisonError::into_inner);
        let buffers = stored.iter_mut().filter_map(|(name, copies)| {
            if let Some(live) = copies.iter().find_map(Weak::upgrade) {
                return Some((name.clone(), live));
            }
            let fresh = store.array(name, None, device).and_then(|array| device.enqueue(&array));
            let warn = |error| tracing::warn!("leaving out weight `{}`: {error}", Escaped(name));
            let fresh = Arc::new(fresh.map_err(warn).ok()?);
            *copies = vec![Arc::downgrade(&fresh)];
            Some((name.clone(), fresh))
        });
        Params::shared(buffers, self.derived.clone())
    }
}
