//! Calling a program on every device of its mesh.

use std::sync::Arc;

use zmlc_shape::Escaped;

use super::{Placement, Reservations};
use crate::{
    Error, Executable, Result, Shape, Signature, Value,
    call::arg::Given,
    pjrt::{ArgumentList, Context, Event, RawBuffer},
    platform::memory::Reservation,
};

/// Where each array of a sharded program lies.
pub(crate) struct Spread {
    pub parameters: Vec<Arc<Placement>>,
    pub outputs: Vec<Arc<Placement>>,
}

impl Spread {
    /// `None` for a program on one device.
    pub fn of(signature: &Signature) -> Result<Option<Spread>> {
        let Some(mesh) = signature.mesh() else { return Ok(None) };
        let place = |name: &str, shape: &Shape, split: &[Option<String>]| {
            let placement = Placement::new(mesh, shape, split).map(Arc::new);
            placement.map_err(|problem| Error::Sharding(format!("`{}` {problem}", Escaped(name))))
        };
        let parameters =
            signature.parameters().iter().map(|it| place(&it.name, &it.shape, &it.split));
        let outputs = signature.outputs().iter().map(|it| place(&it.name, &it.shape, &it.split));
        let spread = Spread {
            parameters: parameters.collect::<Result<_>>()?,
            outputs: outputs.collect::<Result<_>>()?,
        };
        Ok((mesh.device_count() > 1).then_some(spread))
    }
}

impl Executable {
    /// The rest of a call, once its arguments are checked. They must all be right by then: a device
    /// that refused one would leave the others waiting for it in a collective.
    pub(crate) fn enqueue_spread(
        &self,
        spread: &Spread,
        weights: &[ArgumentList],
        slots: &mut [Option<Given<'_>>],
        uploads: u64,
        flag: Option<&mut Option<RawBuffer>>,
    ) -> Result<(Result<Value>, Event, Vec<Reservation<'_>>)> {
        let (program, devices) = (&*self.program, self.devices());
        let bytes = program.call_bytes.saturating_add(uploads);
        let mut reserved = Reservations::new(devices, bytes, format_args!("run the program"))?;
        for (given, &position) in slots.iter_mut().flatten().zip(&program.positions) {
            if let Given::Host(array) = given {
                *given = Given::Moved(reserved.upload(array, Some(&spread.parameters[position]))?);
            }
            if let Given::Moved(buffer) = given {
                devices
                    .iter()
                    .zip(&mut reserved.each)
                    .for_each(|(device, call)| buffer.surrender(device, call));
            }
        }
        let inputs = |device: usize| {
            program.positions.iter().zip(&*slots).filter_map(move |(&position, slot)| {
                Some((position, slot.as_ref()?.buffer()?.shard_on(&devices[device])?))
            })
        };
        // A device on which a custom op failed would leave the others waiting, so it goes on, and the call fails afterwards.
        let mut own = None;
        if !program.signature.custom_ops().is_empty() {
            own = Some(Context::new(
                &program.raw.client,
                self.context.bindings().deferring_failure(),
            )?);
        }
        let (mut outputs, event) =
            program.raw.execute_on_all(own.as_ref().unwrap_or(&self.context), weights, inputs)?;
        if let Some(own) = &own {
            event.wait()?;
            own.bindings().failure().map_or(Ok(()), |it| Err(Error::Callback(it.into())))?;
        }
        if let Some(flag) = flag {
            // Every device has the same.
            *flag = outputs[0].take(program.signature.outputs().len());
        }
        let results = Value::from_layout(&program.outputs, &mut |index| {
            let shape = &program.signature.outputs()[index].shape;
            reserved.fill(shape, Some(&spread.outputs[index]), |device, _| {
                outputs[device.index]
                    .take(index)
                    .ok_or_else(|| Error::Signature("an output is missing".into()))
            })
        });
        Ok((results, event, reserved.each))
    }
}
