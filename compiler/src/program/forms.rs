//! What a program is made from, and the StableHLO forms that are made from that.

use std::sync::{Arc, OnceLock};

use zmlc_kernel_abi::Plan;
use zmlc_runtime::{
    Bytes, CompileOptions, Executable, Platform, Signature,
    internal::{self, Source},
};

use super::Program;
use crate::{
    Error, Result, cpu,
    emit::{Lowered, lower},
    ir::Graph,
    passes, stablehlo,
};

#[derive(Clone)]
pub(super) enum Body {
    Traced(Arc<Traced>),
    Foreign(Bytes),
}

/// A graph, and its forms as they come to be needed.
pub(super) struct Traced {
    pub graph: Arc<Graph>,
    portable: OnceLock<Lowered>,
    with_kernels: OnceLock<Option<WithKernels>>,
}

struct WithKernels {
    module: Lowered,
    version: u32,
    plan: Option<Arc<Plan>>,
}

fn kept<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|fresh| cell.get_or_init(|| fresh)), Ok)
}

impl Program {
    pub(crate) fn traced(graph: Arc<Graph>, signature: Signature) -> Program {
        let traced = Traced { graph, portable: OnceLock::new(), with_kernels: OnceLock::new() };
        let body = Body::Traced(Arc::new(traced));
        Program { body, signature, options: CompileOptions::default() }
    }

    #[cfg(test)]
    pub(crate) fn graph(&self) -> &Graph {
        let Body::Traced(traced) = &self.body else { panic!("it was not traced") };
        &traced.graph
    }

    /// Takes a StableHLO module, as text or bytecode, from JAX or elsewhere. It is compiled once on
    /// `platform` to learn its signature, whose inputs are `arg0`, ... and outputs `result0`, ...
    pub fn from_stablehlo(code: impl Into<Bytes>, platform: &Platform) -> Result<Program> {
        let (code, signature) = stablehlo::import(code.into(), platform)?;
        Ok(Program { body: Body::Foreign(code), signature, options: CompileOptions::default() })
    }

    /// The portable module as text, without source locations. An import from bytecode has no text.
    pub fn stablehlo(&self) -> Result<String> {
        let essence = self.source()?.essence;
        match stablehlo::is_bytecode(&essence) {
            true => Err(Error::Invalid(
                "the program was imported as bytecode, which zmlc cannot print".into(),
            )),
            false => Ok(String::from_utf8_lossy(&essence).into_owned()),
        }
    }

    /// Compiles it for this machine, or takes it from the compile cache.
    pub fn compile(&self, platform: &Platform) -> Result<Executable> {
        let lowered = if platform.kernel_isa().is_some() { self.cpu_source()? } else { None };
        Ok(internal::compile(platform, &lowered.map_or_else(|| self.source(), Ok)?)?)
    }

    /// The portable form.
    pub(crate) fn source(&self) -> Result<Source> {
        Ok(match &self.body {
            Body::Foreign(code) => {
                self.sourced(&Lowered { located: code.clone(), plain: code.clone() })
            }
            Body::Traced(traced) => self.sourced(kept(&traced.portable, || {
                lower(passes::verified(&traced.graph, "tracing")?, &self.signature)
            })?),
        })
    }

    /// The form that calls the CPU kernels, if it has a use for any.
    pub(crate) fn cpu_source(&self) -> Result<Option<Source>> {
        let (Body::Traced(traced), true) =
            (&self.body, self.options.allows_kernels() && self.signature.device_count() == 1)
        else {
            return Ok(None);
        };
        let select = || {
            let Some((graph, version)) = cpu::lower(&traced.graph)? else { return Ok(None) };
            let module = lower(&graph, &self.signature)?;
            Ok(Some(WithKernels { module, version, plan: graph.plan.map(Arc::new) }))
        };
        Ok(kept(&traced.with_kernels, select)?.as_ref().map(|form| Source {
            kernels: form.version,
            plan: form.plan.clone(),
            ..self.sourced(&form.module)
        }))
    }

    fn sourced(&self, Lowered { located, plain }: &Lowered) -> Source {
        let (signature, options) = (self.signature.clone(), self.options.clone());
        Source {
            code: located.clone(),
            essence: plain.clone(),
            signature,
            options,
            kernels: 0,
            plan: None,
        }
    }
}
