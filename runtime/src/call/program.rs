//! What all clones of an executable share, worked out once.

use std::sync::Arc;

use zmlc_kernel_abi::{Argument, Plan};

use crate::{
    Error, MemoryNeeds, Parameter, Result, Role, Shape, Signature,
    call::sharded::{Placement, Spread},
    data::layout::Layout,
    derive,
    pjrt::RawExecutable,
    platform::memory::device_bytes,
};

pub(crate) struct Program {
    pub raw: RawExecutable,
    pub signature: Signature,
    /// The least version of the kernels that it needs.
    pub kernels: u32,
    /// Checked against the signature. Without one, the arguments are the parameters.
    pub plan: Option<Arc<Plan>>,
    /// Its leaves index `positions`, so that a call never walks the weights.
    pub inputs: Layout,
    /// Where each input is among the parameters.
    pub positions: Vec<usize>,
    pub outputs: Layout,
    /// `None` if it runs on one device.
    pub spread: Option<Spread>,
    /// `None` if the plugin does not tell.
    pub needs: Option<MemoryNeeds>,
    /// What a call adds to its arguments on each device: temporaries, and results that reuse no donated input.
    pub call_bytes: u64,
}

fn bytes(shape: &Shape, placement: Option<&Arc<Placement>>) -> u64 {
    placement.map_or_else(|| device_bytes(shape), |placement| device_bytes(&placement.part(shape)))
}

impl Program {
    pub fn new(
        raw: RawExecutable,
        signature: Signature,
        kernels: u32,
        plan: Option<Arc<Plan>>,
    ) -> Result<Program> {
        if let Some(plan) = &plan {
            derive::check(plan, &signature, "the program")?;
        }
        let ((_, outputs), spread) = (signature.layouts()?, Spread::of(&signature)?);
        let names = signature.inputs().map(|input| input.name.as_str());
        let inputs = Layout::new(names.zip(0..)).map_err(Error::Signature)?;
        let parameters = signature.parameters();
        let positions =
            (0..parameters.len()).filter(|&at| parameters[at].role != Role::Weight).collect();
        if spread.is_some() {
            raw.check_devices(signature.device_count())?;
        }
        let workspace = plan.as_ref().map_or(0, |plan| plan.workspace as u64);
        let needs = raw
            .program
            .memory_needs()
            .ok()
            .map(|it| MemoryNeeds { temporaries: it.temporaries.saturating_add(workspace), ..it });
        let program = Program {
            raw,
            signature,
            kernels,
            plan,
            inputs,
            positions,
            outputs,
            spread,
            needs,
            call_bytes: 0,
        };
        Ok(Program { call_bytes: program.count_call_bytes(), ..program })
    }

    fn count_call_bytes(&self) -> u64 {
        // XLA's own figure for the results includes padding and tuple tables, which no buffer counts.
        let results = (self.signature.outputs().iter().enumerate())
            .map(|(at, output)| {
                bytes(&output.shape, self.spread.as_ref().map(|it| &it.outputs[at]))
            })
            .fold(0, u64::saturating_add);
        let donated = self
            .positions
            .iter()
            .filter(|&&at| self.signature.parameters()[at].role == Role::Donated);
        let reusable =
            donated.map(|&at| self.bytes_of(at)).fold(0, u64::saturating_add).min(results);
        let (reused, temporaries) = self
            .needs
            .map_or((reusable, 0), |needs| (needs.aliased.min(reusable), needs.temporaries));
        (results - reused).saturating_add(temporaries)
    }

    #[inline]
    pub fn input(&self, index: usize) -> &Parameter {
        &self.signature.parameters()[self.positions[index]]
    }

    /// That of the parameter at `position`, if the program is sharded.
    #[inline]
    pub fn placement(&self, position: usize) -> Option<&Arc<Placement>> {
        self.spread.as_ref().map(|spread| &spread.parameters[position])
    }

    /// The bytes on each device of the parameter at `position`.
    #[inline]
    pub fn bytes_of(&self, position: usize) -> u64 {
        bytes(&self.signature.parameters()[position].shape, self.placement(position))
    }

    /// For each parameter, whether the compiled code takes it as it is.
    pub fn taken(&self) -> Vec<bool> {
        let mut taken = vec![self.plan.is_none(); self.signature.parameters().len()];
        for argument in self.plan.iter().flat_map(|plan| &plan.arguments) {
            if let Argument::Parameter(position) = *argument {
                taken[position] = true;
            }
        }
        taken
    }
}
