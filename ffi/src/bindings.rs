use std::{
    borrow::Cow,
    marker::PhantomData,
    mem::MaybeUninit,
    sync::{Arc, OnceLock},
};

use serde::de::DeserializeOwned;
use zmlc_shape::{DType, Escaped};

use crate::{
    AnyIn, AnyOut, CustomOp, Gpu, Inputs, OpError, Outputs,
    attributes::{Attribute, decode},
    buffers::{Slots, Take},
    frame::Frame,
    stopwatch::Stopwatch,
};

/// The state of each op that one executable may call.
#[derive(Clone, Default)]
pub struct Bindings {
    ops: Vec<Binding>,
    /// What serves calls of zmlc's own kernels.
    pub kernels: Option<Arc<dyn KernelHost>>,
    /// Times every call, if it is set.
    pub stopwatch: Option<Arc<Stopwatch>>,
    /// If there is one, an op that fails leaves its message here, and no later op runs.
    pub(crate) deferred: Option<OnceLock<String>>,
}

/// The memory of one of a kernel's results.
#[derive(Debug)]
pub enum KernelOutput<'a> {
    /// It holds nothing yet.
    Fresh(&'a mut [MaybeUninit<u8>]),
    /// It holds values already, such as those of the operand that it overwrites.
    InPlace(&'a mut [u8]),
}

/// Runs kernels, whose buffers are plain bytes. An operand that is also an output is given as empty.
pub trait KernelHost: Send + Sync {
    /// Runs the kernel that the inputs ask for.
    fn run(&self, inputs: &[&[u8]], outputs: &mut [KernelOutput<'_>]) -> Result<(), String>;
    /// Describes it.
    fn name(&self, inputs: &[&[u8]]) -> String;
}

#[derive(Clone)]
struct Binding {
    name: Cow<'static, str>,
    version: u32,
    op: Arc<dyn Erased>,
}

impl Bindings {
    /// Adds an op, replacing any of the same name and version.
    pub fn insert<O: CustomOp>(&mut self, op: O) {
        self.push(Binding { name: O::NAME.into(), version: O::VERSION, op: Arc::new(op) });
    }

    /// Likewise for an op that is only known at run time, and has a body for the CPU alone. Bit `i` of `in_place` is for output `i`.
    pub fn insert_fn<A: DeserializeOwned + 'static>(
        &mut self,
        (name, version): (String, u32),
        in_place: u64,
        body: impl Fn(&[AnyIn<'_>], &mut [AnyOut<'_>], A) -> Result<(), OpError> + Send + Sync + 'static,
    ) {
        let op = Untyped { outputs: Slots::untyped(in_place), body, attributes: PhantomData };
        self.push(Binding { name: name.into(), version, op: Arc::new(op) });
    }

    /// Adds the ops of `other`, sharing their state.
    pub fn merge(&mut self, other: &Bindings) {
        other.ops.iter().cloned().for_each(|binding| self.push(binding));
        self.stopwatch = other.stopwatch.clone().or(self.stopwatch.take());
    }

    /// The same for one call, whose program goes on after an op has failed.
    pub fn deferring_failure(&self) -> Bindings {
        Bindings { deferred: Some(OnceLock::new()), ..self.clone() }
    }

    /// The message of that op.
    pub fn failure(&self) -> Option<&str> {
        self.deferred.as_ref()?.get().map(String::as_str)
    }

    fn push(&mut self, binding: Binding) {
        self.ops.retain(|old| (&old.name, old.version) != (&binding.name, binding.version));
        self.ops.push(binding);
    }

    /// The names of the ops.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.ops.iter().map(|binding| &*binding.name)
    }

    /// The name and the version of each.
    pub fn versions(&self) -> impl Iterator<Item = (&str, u32)> {
        self.ops.iter().map(|binding| (&*binding.name, binding.version))
    }

    /// Whether an op is bound, and takes and gives each of these lists of dtypes; if not, what is
    /// wrong. Without a version, any will do.
    pub fn check(
        &self,
        name: &str,
        version: Option<u32>,
        dtypes: &[[Vec<DType>; 2]],
    ) -> Result<(), String> {
        let op = self.find(name, version)?;
        let fits = |[inputs, outputs]: &[Vec<DType>; 2]| {
            let [taken, given] = op.slots();
            taken.check("input", inputs.iter().copied())?;
            given.check("output", outputs.iter().copied())
        };
        let misfit = |problem| format!("is bound, but does not fit the program: {problem}");
        dtypes.iter().try_for_each(fits).map_err(misfit)
    }

    /// Runs `call`, on the stopwatch if there is one.
    #[inline]
    pub(crate) fn timed<R>(&self, name: impl FnOnce() -> String, call: impl FnOnce() -> R) -> R {
        match &self.stopwatch {
            Some(stopwatch) => stopwatch.time(name, call),
            None => call(),
        }
    }

    pub(crate) fn find(&self, name: &str, version: Option<u32>) -> Result<&dyn Erased, String> {
        let mut named = self.ops.iter().rev().filter(|binding| binding.name == name);
        match (
            named.clone().find(|binding| version.is_none_or(|version| version == binding.version)),
            version,
            named.next(),
        ) {
            (Some(binding), ..) => Ok(&*binding.op),
            (None, Some(needed), Some(bound)) => Err(format!(
                "is bound in version {}, but the program needs version {needed}",
                bound.version
            )),
            (None, ..) => {
                let others = self.names().filter(|name| !name.starts_with("zmlc."));
                let others = Vec::from_iter(others.map(|name| format!("`{}`", Escaped(name))));
                Err(match others.is_empty() {
                    true => "is not bound".into(),
                    false => format!("is not bound\n  bound: {}", others.join(", ")),
                })
            }
        }
    }
}

impl std::fmt::Debug for Bindings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.ops.iter().map(|binding| (&binding.name, binding.version)))
            .finish()
    }
}

pub(crate) trait Erased: Send + Sync {
    /// Its inputs and its outputs.
    fn slots(&self) -> [Slots; 2];

    fn run(
        &self,
        frame: Frame<'_>,
        gpu: Option<Gpu>,
        attributes: Option<Attribute>,
    ) -> Result<(), OpError>;
}

impl<O: CustomOp> Erased for O {
    fn slots(&self) -> [Slots; 2] {
        [O::Inputs::slots(), O::Outputs::slots()]
    }

    fn run(
        &self,
        frame: Frame<'_>,
        gpu: Option<Gpu>,
        attributes: Option<Attribute>,
    ) -> Result<(), OpError> {
        let attributes =
            decode(attributes).map_err(|reason| format!("its attributes are wrong: {reason}"))?;
        let buffers = frame.into_buffers(&O::Inputs::slots(), &O::Outputs::slots())?;
        if let Some(gpu) = gpu {
            return self.gpu(buffers.on_gpu(gpu)?, attributes);
        }
        let (inputs, outputs) = buffers.on_cpu()?;
        match (Take::take(&mut inputs.into_iter()), Take::take(&mut outputs.into_iter())) {
            (Some(inputs), Some(outputs)) => self.cpu(inputs, outputs, attributes),
            _ => Err("it was given too few buffers".into()),
        }
    }
}

struct Untyped<F, A> {
    outputs: Slots,
    body: F,
    attributes: PhantomData<fn(A)>,
}

impl<F, A: DeserializeOwned> Erased for Untyped<F, A>
where
    F: Fn(&[AnyIn<'_>], &mut [AnyOut<'_>], A) -> Result<(), OpError> + Send + Sync,
{
    fn slots(&self) -> [Slots; 2] {
        [Slots::untyped(0), self.outputs.clone()]
    }

    fn run(
        &self,
        frame: Frame<'_>,
        gpu: Option<Gpu>,
        attributes: Option<Attribute>,
    ) -> Result<(), OpError> {
        if let Some(gpu) = gpu {
            return Err(format!("it has no body for {}", gpu.name()).into());
        }
        let (inputs, mut outputs) =
            frame.into_buffers(&Slots::untyped(0), &self.outputs)?.on_cpu()?;
        (self.body)(&inputs, &mut outputs, decode(attributes)?)
    }
}
