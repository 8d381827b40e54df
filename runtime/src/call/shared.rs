//! Calls for a host that cannot move values, as C and Python cannot: which arrays are borrowed, copied or donated.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::{
    Arg, Array, Buffer, Device, Error, LoadedArtifact, LoadedEntry, Parameter, Result, Role, Shape,
    Signature,
    shapes::{AlignedBytes, Escaped},
};

use super::{
    loan::Loans,
    process::Process,
    spares::{Spare, Spares},
};

/// A buffer that any thread may use, until a call that it is donated to takes it.
pub struct SharedBuffer {
    /// Its dtype and axes, which outlive a donation.
    pub shape: Shape,
    buffer: Mutex<Option<Arc<Buffer>>>,
    process: Process,
}

impl From<Buffer> for SharedBuffer {
    fn from(buffer: Buffer) -> SharedBuffer {
        SharedBuffer {
            shape: buffer.shape().clone(),
            buffer: Mutex::new(Some(buffer.into())),
            process: Process::current(),
        }
    }
}

impl SharedBuffer {
    /// Of a copy of `bytes`.
    pub fn upload(device: &Device, shape: Shape, bytes: &[u8]) -> Result<SharedBuffer> {
        Ok(device.upload(&copy(shape, bytes)?)?.into())
    }

    /// Whether a call has taken it.
    pub fn is_donated(&self) -> bool {
        // A thread that holds the lock for good is one that a forked child lacks.
        match self.process.check() {
            Ok(()) => self.slot().is_none(),
            Err(_) => self.buffer.try_lock().is_ok_and(|slot| slot.is_none()),
        }
    }

    /// It cannot be donated while the result lives.
    pub fn lend(&self) -> Result<Arc<Buffer>> {
        self.process.check()?;
        self.slot()
            .clone()
            .ok_or_else(|| self.refusal("was donated to a call; use that call's result"))
    }

    /// All of them, or none.
    fn take_all(all: &[&SharedBuffer]) -> Result<Vec<Buffer>> {
        let mut taken = Vec::new();
        for shared in all {
            let only = shared.slot().take_if(|buffer| Arc::strong_count(buffer) == 1);
            let Some(buffer) = only.and_then(Arc::into_inner) else {
                all.iter()
                    .zip(taken)
                    .for_each(|(owner, buffer)| *owner.slot() = Some(Arc::new(buffer)));
                return Err(shared.refusal("is in use, and so cannot be donated"));
            };
            taken.push(buffer);
        }
        Ok(taken)
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<Buffer>>> {
        self.buffer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::Unsupported(format!("the buffer of {} {problem}", self.shape))
    }
}

fn copy(shape: Shape, bytes: &[u8]) -> Result<Array> {
    Ok(Array::from_bytes(shape, AlignedBytes::copy_of(bytes)?)?)
}

/// One array of a call.
pub enum Input<'a> {
    /// Row-major elements, which are read only during the call.
    Host(Shape, &'a [u8]),
    /// It stays as it is. A donated input gets a copy.
    Device(&'a SharedBuffer),
    /// A buffer that the caller gives up. It is taken if its input is donated, and else lent.
    Donation(&'a SharedBuffer),
}

impl Input<'_> {
    fn shape(&self) -> &Shape {
        match self {
            Input::Host(shape, _) => shape,
            Input::Device(buffer) | Input::Donation(buffer) => &buffer.shape,
        }
    }
}

/// An entry, ready for calls.
pub struct Caller {
    /// The entry.
    pub entry: LoadedEntry,
    /// One for each way in which its buckets name their inputs and outputs.
    pub signatures: Vec<Signature>,
    spares: Option<Spares>,
    /// `None` if it runs on several.
    device: Option<Device>,
    process: Process,
}

/// How an input reaches its call.
enum Passed {
    Lent(Arc<Buffer>),
    Spare(Spare),
    Copied(Array),
    Donated,
    FromHost,
}

impl Caller {
    /// It loads nothing yet.
    pub fn new(model: &LoadedArtifact, name: &str) -> Result<Caller> {
        fn names(it: &Signature) -> impl Iterator<Item = (&str, Option<Role>)> {
            let inputs = it.inputs().map(|input| (&*input.name, Some(input.role)));
            inputs.chain(it.outputs().iter().map(|output| (&*output.name, None)))
        }
        let (entry, mut signatures) = (model.entry_point(name)?, Vec::new());
        for signature in entry.entry().buckets().map(|bucket| bucket.signature()) {
            if !signatures.iter().any(|known| names(known).eq(names(signature))) {
                signatures.push(signature.clone());
            }
        }
        let device = (model.artifact().device_count() == 1).then(|| model.device());
        let spares = device.clone().and_then(Spares::on);
        Ok(Caller { entry, signatures, spares, device, process: Process::current() })
    }

    /// An input without a name is the signature's at its own position. Gives the place in
    /// [`signatures`](Self::signatures) of the one that ran, and a buffer for each of its outputs.
    pub fn call(&self, inputs: Vec<(Option<&str>, Input<'_>)>) -> Result<(usize, Vec<Buffer>)> {
        self.process.check()?;
        let fits = |it: &&Signature| {
            let mut names = inputs.iter().filter_map(|(name, _)| *name);
            it.inputs().count() == inputs.len()
                && names.all(|name| it.inputs().any(|it| it.name == name))
        };
        let signature = match &self.signatures[..] {
            [only] => only,
            all => all.iter().find(fits).unwrap_or(&all[0]),
        };
        let (mut in_order, count) = (signature.inputs(), inputs.len());
        let mut given = Vec::with_capacity(count);
        for (name, input) in inputs {
            let next = in_order.next();
            let parameter = match name {
                Some(name) if next.is_none_or(|it| it.name != name) => {
                    signature.inputs().find(|it| it.name == name)
                }
                _ => next,
            };
            let Some(parameter) = parameter else { return Err(unknown(signature, name, count)) };
            let passed = match (&input, parameter.role == Role::Donated, &self.spares) {
                (Input::Donation(buffer), true, _) => buffer.lend().map(|_| Passed::Donated)?,
                (Input::Device(buffer), true, _) => Passed::Copied(buffer.lend()?.to_array()?),
                (Input::Device(buffer) | Input::Donation(buffer), false, _) => {
                    Passed::Lent(buffer.lend()?)
                }
                (Input::Host(shape, bytes), false, Some(spares)) => {
                    spares.filled(shape, bytes)?.map_or(Passed::FromHost, Passed::Spare)
                }
                (Input::Host(..), ..) => Passed::FromHost,
            };
            given.push((parameter, input, passed));
        }

        let donated = Vec::from_iter(given.iter().filter_map(|it| match it {
            (_, Input::Donation(buffer), Passed::Donated) => Some(*buffer),
            _ => None,
        }));
        if !donated.is_empty() {
            self.check(
                signature,
                given.iter().map(|(parameter, input, _)| (&*parameter.name, input)),
            )?;
        }
        let mut taken = SharedBuffer::take_all(&donated)?.into_iter();

        let mut results = Loans::scope(|lend| {
            let mut args = Vec::with_capacity(count);
            for (parameter, input, passed) in &given {
                args.push(match (input, passed) {
                    (_, Passed::Lent(buffer)) => Arg::from(&**buffer),
                    (_, Passed::Spare(spare)) => Arg::from(&spare.buffer),
                    (_, Passed::Copied(array)) => Arg::from(array),
                    (Input::Device(_) | Input::Donation(_), _) => taken.next().into(),
                    // A result may go on in a donated input's memory.
                    (Input::Host(shape, bytes), _) if parameter.role == Role::Donated => {
                        copy(shape.clone(), bytes)?.into()
                    }
                    (Input::Host(shape, bytes), _) => lend(shape.clone(), bytes)?.into(),
                });
            }
            // A list of all the arrays in order needs no names, whose copies would show in a small call.
            if self.signatures.len() == 1
                && given.iter().map(|it| &it.0.name).eq(signature.inputs().map(|it| &it.name))
            {
                return self.entry.call(args);
            }
            let names = given.iter().map(|(parameter, ..)| &parameter.name);
            self.entry.call(Arg::named(names.zip(args)))
        })?;
        for (.., passed) in given {
            if let (Passed::Spare(spare), Some(spares)) = (passed, &self.spares) {
                spares.give_back(spare);
            }
        }
        let made = |it: &Signature| {
            results.leaves().len() == it.outputs().len()
                && it.outputs().iter().all(|it| results.get(&it.name).is_ok())
        };
        let at = if self.signatures.len() == 1 {
            0
        } else {
            self.signatures.iter().position(made).unwrap_or(0)
        };
        let outputs =
            self.signatures[at].outputs().iter().map(|it| results.take(&it.name)?.into_buffer());
        Ok((at, outputs.collect::<Result<_>>()?))
    }

    /// Refuses now what the call would, since that consumes what is donated first.
    fn check<'a>(
        &self,
        signature: &Signature,
        given: impl Iterator<Item = (&'a str, &'a Input<'a>)>,
    ) -> Result<()> {
        let refusal = |name: &str, problem: &str| {
            signature.refusal(format!("input `{}` {problem}", Escaped(name)))
        };
        let mut shapes = HashMap::new();
        for (name, input) in given {
            if shapes.insert(name, input.shape()).is_some() {
                return Err(refusal(name, "was given twice"));
            }
            if let (Input::Device(buffer) | Input::Donation(buffer), Some(ours)) =
                (input, &self.device)
                && buffer.lend()?.devices().any(|device| device != *ours)
            {
                return Err(refusal(name, "lies on another device or platform than the model"));
            }
        }
        let shapes = signature.inputs().map(|Parameter { name, .. }| {
            shapes.get(&**name).copied().cloned().ok_or_else(|| refusal(name, "was not given"))
        });
        self.entry.prepare(signature, &shapes.collect::<Result<Vec<_>>>()?)
    }
}

fn unknown(signature: &Signature, name: Option<&str>, given: usize) -> Error {
    let problem = match name {
        Some(name) => format!("there is no input `{}`", Escaped(name)),
        None => {
            format!("{} argument(s) are needed, but {given} were given", signature.inputs().count())
        }
    };
    signature.refusal(problem)
}
