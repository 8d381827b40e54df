use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use zmlc_ffi::internal::Bindings;
use zmlc_shape::Escaped;

use crate::{
    Arg, Array, Buffer, Device, Error, Form, Parameter, Params, Pending, Result, Role, Signature,
    Value,
    arg::Given,
    custom::{self, CustomOp},
    layout::Layout,
    pjrt::{Context, Event, RawExecutable},
};

/// A compiled program, ready to call from any number of threads. Clones share it.
#[derive(Clone)]
pub struct Executable {
    pub(crate) program: Arc<Program>,
    /// The devices that it runs on, each with a shard of every argument.
    devices: SmallVec<[Device; 1]>,
    /// One for each weight of the signature, once bound.
    weights: Arc<[Arc<Buffer>]>,
    context: Arc<Context>,
    pub(crate) form: Option<Form>,
    pub(crate) compiled: bool,
}

pub(crate) struct Program {
    pub raw: RawExecutable,
    pub signature: Signature,
    inputs: Layout,
    outputs: Layout,
}

/// The device memory that one call needs, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// Inputs and weights.
    pub arguments: u64,
    /// Results.
    pub results: u64,
    /// The part of the results that reuses donated inputs.
    pub aliased: u64,
    /// Scratch space.
    pub temporaries: u64,
}

impl Executable {
    pub(crate) fn new(raw: RawExecutable, signature: Signature) -> Result<Executable> {
        if raw.outputs != signature.outputs().len() {
            let listed = signature.outputs().len();
            return Err(Error::Signature(format!(
                "it lists {listed} outputs, but the program has {}",
                raw.outputs
            )));
        }
        let (inputs, outputs) = signature.layouts()?;
        let devices = SmallVec::from_buf([Device { client: raw.client.clone(), index: 0 }]);
        let context = Arc::new(Context::new(&raw.client, custom::built_in())?);
        let program = Arc::new(Program { raw, signature, inputs, outputs });
        Ok(Executable {
            program,
            devices,
            weights: Arc::default(),
            context,
            form: None,
            compiled: false,
        })
    }

    /// What it takes and returns.
    pub fn signature(&self) -> &Signature {
        &self.program.signature
    }

    /// The devices that it runs on.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The form in which an artifact supplied it; `None` if it did not come from one.
    pub fn form(&self) -> Option<Form> {
        self.form
    }

    /// Whether XLA had to compile it, as opposed to loading native code from an artifact or the cache.
    pub fn was_compiled(&self) -> bool {
        self.compiled
    }

    /// XLA's account of the memory that a call needs.
    pub fn memory_needs(&self) -> Result<MemoryNeeds> {
        self.program.raw.memory_needs()
    }

    /// The same program on another device of its platform, with its weights unbound.
    pub fn on(&self, device: &Device) -> Result<Executable> {
        if !Arc::ptr_eq(&device.client, &self.program.raw.client) {
            return Err(Error::Unsupported(format!(
                "{device} belongs to another `Platform` than the executable"
            )));
        }
        Ok(Executable {
            devices: SmallVec::from_buf([device.clone()]),
            weights: Arc::default(),
            ..self.clone()
        })
    }

    /// The same program with its weights taken from `params`, by name. The buffers are shared.
    pub fn bind(&self, params: &Params) -> Result<Executable> {
        let share = |weight: &Parameter| {
            let buffer = params.share(&weight.name)?;
            self.check(weight, &Given::Lent(&buffer))?;
            Ok(buffer)
        };
        Ok(Executable {
            weights: self.signature().weights().map(share).collect::<Result<_>>()?,
            ..self.clone()
        })
    }

    /// The same program with `op` as the state of that custom op. Bind an `Arc` to keep a handle to it.
    pub fn bind_op(&self, op: impl CustomOp) -> Result<Executable> {
        let mut bindings = Bindings::default();
        bindings.insert(op);
        self.bind_ops(&bindings)
    }

    pub(crate) fn bind_ops(&self, more: &Bindings) -> Result<Executable> {
        let mut bindings = self.context.bindings().clone();
        bindings.merge(more);
        Ok(Executable {
            context: Arc::new(Context::new(&self.program.raw.client, bindings)?),
            ..self.clone()
        })
    }

    /// Zeros on the device for the input, or group of inputs, at a dotted path: a fresh cache, say.
    pub fn zeros(&self, input: &str) -> Result<Value> {
        let inputs = &self.program.inputs;
        let missing =
            || Error::not_found("input", input, inputs.children().iter().map(|(name, _)| &**name));
        Value::from_layout(inputs.get(input).ok_or_else(missing)?, &mut |index| {
            self.devices[0]
                .upload(&Array::zeros(self.signature().parameters()[index].shape.clone())?)
        })
    }

    /// Runs the program and waits for it. The results stay on the device. See [`Arg`] for `args`.
    ///
    /// Count, dtypes, shapes and devices are checked first. What is moved in is consumed even on failure.
    pub fn call<'a>(&self, args: impl Into<Arg<'a>>) -> Result<Value> {
        let (results, event) = self.enqueue(args.into())?;
        event.wait()?;
        results
    }

    /// Like [`call`](Self::call), but returns once the work is queued. XLA runs very small programs at once.
    pub fn launch<'a>(&self, args: impl Into<Arg<'a>>) -> Result<Pending<Value>> {
        let (results, event) = self.enqueue(args.into())?;
        Ok(Pending::new(event, Arc::new(self.clone()), move || results))
    }

    /// Once there is an event, the caller must not return before it is ready or watched.
    #[inline]
    fn enqueue(&self, args: Arg<'_>) -> Result<(Result<Value>, Event)> {
        let (Program { raw, signature, outputs, .. }, device) = (&*self.program, &self.devices[0]);
        let mut slots = SmallVec::<[_; 8]>::new();
        signature.parameters().iter().for_each(|_| slots.push(None));
        self.gather(args, &mut slots)?;
        for slot in &mut slots {
            if let Some(Given::Host(array)) = slot {
                *slot = Some(Given::Moved(device.enqueue(array)?));
            }
        }

        let shards = slots.iter().flatten().filter_map(|given| given.buffer()?.shard_on(device));
        raw.execute(device.index, &self.context, shards, |results| {
            Value::from_layout(outputs, &mut |index| match results.take(index) {
                Some(shard) => Ok(Buffer::new(signature.outputs()[index].shape.clone(), shard)),
                None => Err(Error::Signature("an output is missing".into())),
            })
        })
    }

    /// Fills one slot for each parameter, or explains why not.
    fn gather<'a>(&'a self, args: Arg<'a>, slots: &mut [Option<Given<'a>>]) -> Result<()> {
        let wrong =
            |problem| Error::Arguments { problem, expected: self.signature().describe_inputs() };
        args.place(&self.program.inputs, "", slots).map_err(wrong)?;
        for op in self.signature().custom_ops() {
            self.context.bindings().check(&op.name, op.version).map_err(|problem| {
                Error::UnboundOp {
                    name: op.name.clone(),
                    problem: format!(
                        "{problem}\n  help: give it to `bind_op`, in a program that has its code"
                    ),
                }
            })?;
        }
        let mut weights = self.weights.iter();
        for (slot, parameter) in slots.iter_mut().zip(self.signature().parameters()) {
            match (parameter.role, &slot) {
                (Role::Weight, _) => {
                    let weight = weights
                        .next()
                        .ok_or_else(|| Error::Unbound { name: parameter.name.clone() })?;
                    *slot = Some(Given::Lent(weight));
                }
                (_, Some(given)) => self.check(parameter, given)?,
                (_, None) => {
                    return Err(wrong(format!(
                        "input `{}` was not given",
                        Escaped(&parameter.name)
                    )));
                }
            }
        }
        Ok(())
    }

    /// XLA would silently reinterpret an argument that has the right byte size.
    fn check(&self, parameter: &Parameter, given: &Given<'_>) -> Result<()> {
        let role = if parameter.role == Role::Weight { "weight" } else { "input" };
        let name = || parameter.name.clone();
        if !parameter.shape.accepts(given.shape()) {
            return Err(Error::WrongShape {
                role,
                name: name(),
                expected: parameter.shape.clone(),
                got: given.shape().clone(),
            });
        }
        if let Some(buffer) = given.buffer()
            && let Some(device) =
                self.devices.iter().find(|device| buffer.shard_on(device).is_none())
        {
            let describe = |theirs: Device| match Arc::ptr_eq(&theirs.client, &device.client) {
                true => theirs.to_string(),
                false => format!("{theirs} of another `Platform`"),
            };
            let got = buffer.devices().map(describe).collect::<Vec<_>>().join(", ");
            return Err(Error::WrongDevice {
                role,
                name: name(),
                expected: device.to_string(),
                got,
            });
        }
        if parameter.role == Role::Donated && matches!(given, Given::Lent(_)) {
            return Err(Error::LentDonation { name: name() });
        }
        Ok(())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable{} on {:?}", self.signature(), self.devices)
    }
}
