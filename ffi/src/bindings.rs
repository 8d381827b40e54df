use std::sync::Arc;

use crate::{
    CustomOp, Gpu, Inputs, OpError, Outputs,
    attributes::{Attribute, decode},
    buffers::Take,
    frame::Frame,
};

/// The state of each op that one executable may call.
#[derive(Clone, Default)]
pub struct Bindings(Vec<Binding>);

#[derive(Clone)]
struct Binding {
    name: &'static str,
    version: u32,
    op: Arc<dyn Erased>,
}

impl Bindings {
    /// Adds an op, replacing any of the same name and version.
    pub fn insert<O: CustomOp>(&mut self, op: O) {
        self.push(Binding { name: O::NAME, version: O::VERSION, op: Arc::new(op) });
    }

    /// Adds the ops of `other`, sharing their state.
    pub fn merge(&mut self, other: &Bindings) {
        other.0.iter().cloned().for_each(|binding| self.push(binding));
    }

    fn push(&mut self, binding: Binding) {
        self.0.retain(|old| (old.name, old.version) != (binding.name, binding.version));
        self.0.push(binding);
    }

    /// Whether an op is bound; if not, what is wrong. Without a version, any will do.
    pub fn check(&self, name: &str, version: Option<u32>) -> Result<(), String> {
        self.find(name, version).map(drop)
    }

    pub(crate) fn find(&self, name: &str, version: Option<u32>) -> Result<&dyn Erased, String> {
        let mut named = self.0.iter().rev().filter(|binding| binding.name == name);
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
            (None, ..) => Err("is not bound".into()),
        }
    }
}

impl std::fmt::Debug for Bindings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|binding| (binding.name, binding.version)))
            .finish()
    }
}

pub(crate) trait Erased: Send + Sync {
    fn run(
        &self,
        frame: Frame<'_>,
        gpu: Option<Gpu>,
        attributes: Option<Attribute>,
    ) -> Result<(), OpError>;
}

impl<O: CustomOp> Erased for O {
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
