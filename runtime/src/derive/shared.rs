//! Putting derived weights on a device, once for all the programs that want the same one.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use xxhash_rust::xxh3::Xxh3Default;
use zmlc_ffi::internal::KernelHost;
use zmlc_kernel_abi::{Argument, Derivation, Plan, Step};

use super::{evaluate::evaluate, results, shape};
use crate::{
    Buffer, Bytes, Device, Result, Signature,
    kernels::Kernels,
    platform::memory::{Reservation, device_bytes},
};

/// What has been derived from one set of named weights, by the hash of its expression, on any
/// device. Executables own the buffers, so each goes with the last one that takes it.
#[derive(Debug, Default)]
pub(crate) struct Derived(Mutex<HashMap<u128, Vec<Weak<Buffer>>>>);

impl Derived {
    /// The arguments of a checked plan, with `None` for each input. `parameters` has the weights that
    /// it takes as they are, and `read` gives the bytes of the weight at a position.
    pub fn arguments(
        &self,
        (plan, signature): (&Plan, &Signature),
        device: &Device,
        parameters: &[Option<Arc<Buffer>>],
        read: &dyn Fn(usize) -> Result<Bytes>,
    ) -> Result<Vec<Option<Arc<Buffer>>>> {
        let keys = keys(plan, signature);
        // Held throughout, so that two threads do not derive the same thing.
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut buffers, mut wanted, mut seen) = (HashMap::new(), Vec::new(), HashSet::new());
        for step in results(plan).filter(|&step| seen.insert(keys[step])) {
            let mut live = known.get(&keys[step]).into_iter().flatten().filter_map(Weak::upgrade);
            match live.find(|buffer| buffer.shard_on(device).is_some()) {
                Some(buffer) => _ = buffers.insert(keys[step], buffer),
                None => wanted.push(step),
            }
        }

        let bytes = wanted.iter().map(|&step| device_bytes(&shape(&plan.steps[step])));
        let request = format_args!("derive the weights");
        let mut reserved = Reservation::new(device, bytes.fold(0, u64::saturating_add), request)?;
        let kernels =
            device.client.kernels.as_ref().map(|cpu| Kernels::new(cpu, Default::default()));
        let kernels = kernels.as_ref().map(|host| host as &dyn KernelHost);
        evaluate(plan, &wanted, kernels, read, |step, array| {
            let buffer = Arc::new(device.enqueue_reserved(&array, &mut reserved)?);
            buffer.wait()?;
            let copies = known.entry(keys[step]).or_default();
            copies.retain(|copy| copy.strong_count() > 0);
            copies.push(Arc::downgrade(&buffer));
            buffers.insert(keys[step], buffer);
            Ok(())
        })?;

        let pick = |argument: &Argument| match *argument {
            Argument::Parameter(position) => parameters[position].clone(),
            Argument::Derived(step) => Some(buffers[&keys[step]].clone()),
        };
        Ok(plan.arguments.iter().map(pick).collect())
    }
}

/// For each step, a hash of all that it is made from. Weights count by name, since another program
/// has them at other positions.
fn keys(plan: &Plan, signature: &Signature) -> Vec<u128> {
    let mut keys = Vec::<u128>::with_capacity(plan.steps.len());
    for Step { derivation, operands, float, sizes } in &plan.steps {
        let mut hasher = Xxh3Default::new();
        let (name, other) = match *derivation {
            Derivation::Weight(position) => (Some(&signature.parameters()[position].name), None),
            _ => (None, Some(derivation)),
        };
        (name, other, float, sizes).hash(&mut hasher);
        operands.iter().for_each(|&operand| keys[operand].hash(&mut hasher));
        keys.push(hasher.digest128());
    }
    keys
}
