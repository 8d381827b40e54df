use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use zmlc_ffi::internal::Bindings;
use zmlc_kernel_abi::Plan;
use zmlc_shape::Escaped;

use super::{
    check::{check_input, read_flag},
    program::Program,
    sources::WeightFiles,
    varying::{Seeds, Sizes},
};
use crate::{
    Arg, Buffer, Bytes, Device, Error, Form, Parameter, Params, Pending, Result, Role, Shape,
    Signature, Value,
    call::{arg::Given, sharded::Placement},
    custom::{self, CustomOp},
    data::blocks,
    derive::Derived,
    pjrt::{ArgumentList, Context, Event, RawBuffer, RawExecutable},
    platform::memory::Reservation,
};

/// A compiled program, ready to call from any number of threads. Clones share it.
#[derive(Clone)]
pub struct Executable {
    pub(crate) program: Arc<Program>,
    /// The devices that it runs on, each with a shard of every argument.
    pub(super) devices: SmallVec<[Device; 1]>,
    /// One for each device; `None` while it has weights to bind.
    weights: Option<Arc<[ArgumentList]>>,
    pub(crate) context: Arc<Context>,
    pub(crate) form: Option<Form>,
    pub(crate) compiled: bool,
    /// Whether a call fails on the signature's checks.
    checks: bool,
    pub(crate) seeds: Arc<Seeds>,
}

/// What a call leaves besides its results.
#[derive(Default)]
struct Report {
    flag: Option<RawBuffer>,
    /// If its sizes vary: those of its inputs, and those that the program reports.
    sizes: Option<(Sizes, Option<RawBuffer>)>,
}

/// The memory that one call needs on each of its devices, in bytes.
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

impl MemoryNeeds {
    /// All that is in use at once.
    pub fn total(&self) -> u64 {
        self.arguments
            .saturating_add(self.results.saturating_sub(self.aliased))
            .saturating_add(self.temporaries)
    }
}

impl Executable {
    pub(crate) fn new(
        raw: RawExecutable,
        signature: Signature,
        kernels: u32,
        plan: Option<Arc<Plan>>,
    ) -> Result<Executable> {
        let reports = signature.varying().is_some_and(|it| it.reported() > 0);
        if raw.outputs
            != signature.outputs().len() + usize::from(reports) + usize::from(signature.has_flag())
        {
            let listed = signature.outputs().len();
            return Err(Error::Signature(format!(
                "it lists {listed} outputs, but the program has {}",
                raw.outputs
            )));
        }
        let device = |index| Device { client: raw.client.clone(), index };
        let devices: SmallVec<[Device; 1]> = (0..signature.device_count()).map(device).collect();
        let context = Arc::new(Context::new(&raw.client, custom::built_in(&raw.client))?);
        let checks = !signature.checks().is_empty();
        let program = Arc::new(Program::new(raw, signature, kernels, plan)?);
        let seeds = Arc::new(Seeds::new(None));
        Executable {
            weights: None,
            program,
            devices,
            context,
            form: None,
            compiled: false,
            checks,
            seeds,
        }
        .bound_if_weightless()
    }

    fn bound_if_weightless(self) -> Result<Executable> {
        match self.signature().weights().count() {
            0 => self.bind(&Params::default()),
            _ => Ok(self),
        }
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
        self.program.needs.map_or_else(|| self.program.raw.program.memory_needs(), Ok)
    }

    /// The same program on another device of its platform, with its weights unbound.
    pub fn on(&self, device: &Device) -> Result<Executable> {
        if !Arc::ptr_eq(&device.client, &self.program.raw.client) {
            return Err(Error::Unsupported(format!(
                "{device} belongs to another `Platform` than the executable"
            )));
        }
        if self.devices.len() > 1 {
            return Err(Error::Unsupported(
                "a sharded program runs on its platform's first devices, and cannot be moved"
                    .into(),
            ));
        }
        let devices = SmallVec::from_buf([device.clone()]);
        Executable { weights: None, devices, ..self.clone() }.bound_if_weightless()
    }

    /// The same program with its weights taken from `params`, by name. The buffers are shared.
    ///
    /// A CPU program may want some weights in another form, such as packed for a kernel. Those are
    /// derived here, once for all the executables that are bound to `params`.
    pub fn bind(&self, params: &Params) -> Result<Executable> {
        let files = WeightFiles::of(self.signature().weights());
        let share = |(position, parameter): (usize, &Parameter)| {
            if parameter.role != Role::Weight {
                return Ok(None);
            }
            let buffer = params.share(parameter, &files)?;
            let buffer = match blocks::widened(&buffer, &parameter.shape)? {
                Some(values) => Arc::new(self.enqueue_for(position, &values)?),
                None => buffer,
            };
            self.check(position, &Given::Lent(&buffer))?;
            Ok(Some(buffer))
        };
        let weights: Vec<_> =
            self.signature().parameters().iter().enumerate().map(share).collect::<Result<_>>()?;
        // Derived weights are shared by the names of their sources.
        let (mut all, own) = (self.signature().weights(), Derived::default());
        let is_by_name = all.all(|weight| params.is_by_name(weight, &files));
        self.bind_checked(&weights, if is_by_name { params.derived() } else { &own }, &|position| {
            let buffer = weights[position].as_ref().expect("only weights are read");
            Ok(buffer.to_array()?.bytes().clone())
        })
    }

    /// `weights` has, by position, at least those that the program takes as they are. `read` gives
    /// the bytes of any other, whose shape must have been checked too.
    pub(crate) fn bind_checked(
        &self,
        weights: &[Option<Arc<Buffer>>],
        derived: &Derived,
        read: &dyn Fn(usize) -> Result<Bytes>,
    ) -> Result<Executable> {
        let planned =
            |plan| derived.arguments((plan, self.signature()), &self.devices[0], weights, read);
        let planned = self.program.plan.as_deref().map(planned).transpose()?;
        let arguments = planned.as_deref().unwrap_or(weights);
        let lists = self.devices.iter().map(|device| ArgumentList::new(device, arguments));
        Ok(Executable { weights: Some(lists.collect()), ..self.clone() })
    }

    /// The same program with `op` as the state of that custom op. Bind an `Arc` to keep a handle to it.
    ///
    /// It fails if `op` has another version or other dtypes than the program calls it with, or if the
    /// program has no use for it and lacks another.
    pub fn bind_op<O: CustomOp>(&self, op: O) -> Result<Executable> {
        let mut bindings = Bindings::default();
        bindings.insert(op);
        let (bound, required) = (self.bind_ops(&bindings)?, self.signature().custom_ops());
        let namesakes = || required.iter().filter(|it| it.name == O::NAME);
        // A program may call several versions of one op, which are bound one by one.
        let served = namesakes().find(|it| it.version.is_none_or(|version| version == O::VERSION));
        match served.or_else(|| namesakes().next()) {
            Some(required) => required.check_bound(&bindings)?,
            // Printing and taps may be set up before a model has any.
            None if O::NAME.starts_with("zmlc.") => {}
            None => custom::check_bound(self.signature(), bound.context.bindings())?,
        }
        Ok(bound)
    }

    /// The same program, whose calls do not fail on an index or a divisor. It is for a caller that
    /// knows its values to be right, and must not wait for those that are still on a device.
    #[doc(hidden)]
    pub fn unchecked(self) -> Executable {
        Executable { checks: false, ..self }
    }

    /// The same program, whose random operators give the same numbers in its first call, its second and so on whenever it gets this seed.
    pub fn with_seed(&self, seed: u64) -> Executable {
        Executable { seeds: Arc::new(Seeds::new(Some(seed))), ..self.clone() }
    }

    /// As [`bind_op`](Self::bind_op) with several, which need no types of their own.
    #[doc(hidden)]
    pub fn bind_ops(&self, more: &Bindings) -> Result<Executable> {
        let mut bindings = self.context.bindings().clone();
        bindings.merge(more);
        bindings.insert(custom::bound::IsBound::among(&bindings));
        Ok(Executable {
            context: Arc::new(Context::new(&self.program.raw.client, bindings)?),
            ..self.clone()
        })
    }

    /// Runs the program and waits for it. The results stay on the device. See [`Arg`] for `args`.
    ///
    /// Count, dtypes, shapes, devices and the [memory limit](crate::PlatformOptions::memory_limit)
    /// are checked first. What is moved in is consumed even on failure, a refusal by these checks included.
    ///
    /// An index past its table fails the call with [`Error::Check`], where the model's source would fail.
    pub fn call<'a>(&self, args: impl Into<Arg<'a>>) -> Result<Value> {
        let mut report = Report::default();
        let results = self.call_with_report(args.into(), &mut report)?;
        self.finish(results, report)
    }

    /// Like [`call`](Self::call), but gives the results beside any fault that the program reports.
    pub(crate) fn call_despite_faults(&self, args: Arg<'_>) -> Result<(Value, Result<()>)> {
        let mut report = Report::default();
        let results = self.call_with_report(args, &mut report)?;
        Ok((results, read_flag(self.signature(), report.flag)))
    }

    #[inline]
    fn call_with_report(&self, args: Arg<'_>, report: &mut Report) -> Result<Value> {
        let (results, event, _scratch) = self.enqueue(args, true, report)?;
        event.wait()?;
        results
    }

    /// Fails on the fault that the program reports, and cuts the padding off its results.
    #[inline]
    fn finish(&self, mut results: Value, Report { flag, sizes }: Report) -> Result<Value> {
        let signature = self.signature();
        read_flag(signature, flag)?;
        let varying = signature.varying().filter(|it| !it.outputs.is_empty());
        let Some((varying, (sizes, reported))) = varying.zip(sizes) else { return Ok(results) };
        let reported =
            reported.map(|it| it.read(&crate::shape![varying.reported(); i64])).transpose()?;
        let reported = reported.map(|it| it.to_vec::<i64>()).transpose()?.unwrap_or_default();
        Value::from_layout(&self.program.outputs, &mut |at| {
            let padded = results.take(&signature.outputs()[at].name)?.into_buffer()?;
            varying.cut((at, padded), &sizes, &reported, &self.devices[0])
        })
    }

    /// Like [`call`](Self::call), but returns once the work is queued. XLA runs very small programs at once.
    ///
    /// Its temporaries count as [in use](crate::MemoryStats::in_use) until it has been waited for
    /// or, if it is dropped or detached, until the work is over.
    ///
    /// Indices are checked as in a call. So it waits for an input of indices that is still being
    /// computed, and `detach` waits for a program that checks indices which it computes itself.
    pub fn launch<'a>(&self, args: impl Into<Arg<'a>>) -> Result<Pending<Value>> {
        let mut report = Report::default();
        let (results, event, scratch) = self.enqueue(args.into(), false, &mut report)?;
        let scratch: Vec<_> = scratch.into_iter().map(Reservation::into_owned).collect();
        let own = self.clone();
        let finish = move || own.finish(results?, report);
        Ok(Pending::new(event, Arc::new((self.clone(), scratch)), finish))
    }

    /// Once there is an event, the caller must not return before it is ready or watched. The
    /// reservations are for the memory that is in use only until then. One that `waits` gives out the results only if the event succeeds.
    #[inline]
    fn enqueue(
        &self,
        args: Arg<'_>,
        waits: bool,
        Report { flag, sizes }: &mut Report,
    ) -> Result<(Result<Value>, Event, SmallVec<[Reservation<'_>; 1]>)> {
        let (program, device) = (&*self.program, &self.devices[0]);
        let Program { raw, signature, positions, outputs, .. } = program;
        let mut slots = SmallVec::<[_; 8]>::new();
        positions.iter().for_each(|_| slots.push(None));
        let uploads = self.gather(args, &mut slots, sizes)?;
        let weights = self.weights.as_deref().ok_or_else(|| Error::Unbound {
            name: signature.weights().next().map(|weight| weight.name.clone()).unwrap_or_default(),
        })?;

        let flag = (self.checks && signature.has_flag()).then_some(flag);

        if let Some(spread) = &program.spread {
            let (results, event, reserved) =
                self.enqueue_spread(spread, weights, &mut slots, uploads, flag)?;
            return Ok((results, event, reserved.into()));
        }

        let bytes = program.call_bytes.saturating_add(uploads);
        let mut reserved = Reservation::new(device, bytes, format_args!("run the program"))?;
        for given in slots.iter_mut().flatten() {
            if let Given::Host(array) = given {
                *given = Given::Moved(device.enqueue_reserved(array, &mut reserved)?);
            }
            if let Given::Moved(buffer) = given {
                buffer.surrender(device, &mut reserved);
            }
        }

        let inputs = positions.iter().zip(&slots).filter_map(|(&position, slot)| {
            Some((position, slot.as_ref()?.buffer()?.shard_on(device)?))
        });
        let (results, event) =
            raw.execute(device.index, &self.context, &weights[0], inputs, |results| {
                if let Some(flag) = flag {
                    *flag = results.take(raw.outputs - 1);
                }
                if let Some((_, reported)) = sizes
                    .as_mut()
                    .filter(|_| signature.varying().is_some_and(|it| it.reported() > 0))
                {
                    *reported = results.take(signature.outputs().len());
                }
                Value::from_layout(outputs, &mut |index| match results.take(index) {
                    Some(mut shard) => {
                        shard.is_filled = waits;
                        Ok(Buffer::new(
                            signature.outputs()[index].shape.clone(),
                            shard,
                            &mut reserved,
                        ))
                    }
                    None => Err(Error::Signature("an output is missing".into())),
                })
            })?;
        Ok((results, event, SmallVec::from_buf([reserved])))
    }

    /// Fills one slot for each input, or explains why not. Gives the bytes that are yet to be uploaded.
    fn gather<'a>(
        &self,
        args: Arg<'a>,
        slots: &mut [Option<Given<'a>>],
        sizes: &mut Option<(Sizes, Option<RawBuffer>)>,
    ) -> Result<u64> {
        let wrong = |problem| self.signature().refusal(problem);
        let (varying, all) = (self.signature().varying(), slots.len());
        let own = &mut slots[..all - usize::from(varying.is_some())];
        args.place(&self.program.inputs, "", own).map_err(wrong)?;
        if let Some(varying) = varying.filter(|_| own.iter().all(Option::is_some)) {
            *sizes = Some((varying.pad(self.signature(), slots, &self.seeds)?, None));
        }
        custom::check_bound(self.signature(), self.context.bindings())?;
        let mut uploads = 0;
        for (index, slot) in slots.iter().enumerate() {
            let input = self.program.input(index);
            let Some(given) = slot else {
                return Err(wrong(format!("input `{}` was not given", Escaped(&input.name))));
            };
            self.check(self.program.positions[index], given)?;
            if self.checks {
                check_input(self.signature(), self.program.positions[index], given)?;
            }
            if let Given::Host(_) = given {
                uploads += self.program.bytes_of(self.program.positions[index]);
            }
        }
        Ok(uploads)
    }

    /// Whether a buffer of the right shape lies where the parameter at `position` must.
    #[inline]
    pub(crate) fn can_take(&self, position: usize, buffer: &Buffer) -> bool {
        buffer.placement.as_ref() == self.program.placement(position)
            && buffer.shard_on(&self.devices[0]).is_some()
    }

    /// XLA would silently reinterpret an argument that has the right byte size.
    #[inline]
    pub(crate) fn check_shape(&self, position: usize, shape: &Shape) -> Result<()> {
        let parameter = &self.signature().parameters()[position];
        match parameter.shape.accepts(shape) {
            true => Ok(()),
            false => Err(Error::WrongShape {
                role: role_of(parameter),
                name: parameter.name.clone(),
                expected: parameter.shape.clone(),
                got: shape.clone(),
            }),
        }
    }

    pub(super) fn check(&self, position: usize, given: &Given<'_>) -> Result<()> {
        self.check_shape(position, given.shape())?;
        let parameter = &self.signature().parameters()[position];
        let (role, name) = (role_of(parameter), || parameter.name.clone());
        if let Some(buffer) = given.buffer().filter(|buffer| !self.can_take(position, buffer)) {
            let (device, placement) = (&self.devices[0], self.program.placement(position));
            let (shape, theirs) =
                (&parameter.shape, buffer.devices().next().unwrap_or(device.clone()));
            let mut got = Placement::describe(buffer.placement.as_deref(), shape)
                .unwrap_or(theirs.to_string());
            if !Arc::ptr_eq(&theirs.client, &device.client) {
                got += " of another `Platform`";
            }
            let expected = Placement::describe(placement.map(Arc::as_ref), shape).map_or(device.to_string(), |spread| {
                format!("{spread}\n  help: upload it with the executable's `upload_weights` or `upload_input`")
            });
            return Err(Error::WrongDevice { role, name: name(), expected, got });
        }
        if parameter.role == Role::Donated && matches!(given, Given::Lent(_)) {
            return Err(Error::LentDonation { name: name() });
        }
        Ok(())
    }
}

fn role_of(parameter: &Parameter) -> &'static str {
    if parameter.role == Role::Weight { "weight" } else { "input" }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable{} on {:?}", self.signature(), self.devices)
    }
}
