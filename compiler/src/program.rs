use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use zmlc_kernel_abi::Plan;
use zmlc_runtime::{
    Bytes, CompileOptions, Executable, Output, Parameter, Platform, Role, Signature, Weights,
    internal::{self, Source},
    shapes::Escaped,
};

use crate::{
    Error, Result, Sharding, cpu,
    emit::{Lowered, lower},
    ir::Graph,
    module, passes, stablehlo,
};

/// A function with fixed shapes, ready to compile or to put in an artifact. Clones share it.
///
/// It comes from [`trace`](crate::trace()) or from [`Program::from_stablehlo`].
#[derive(Clone)]
pub struct Program {
    body: Body,
    signature: Signature,
    options: CompileOptions,
}

#[derive(Clone)]
enum Body {
    Traced(Arc<Traced>),
    Foreign(Bytes),
}

/// A graph, and its forms as they come to be needed.
struct Traced {
    graph: Arc<Graph>,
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

    /// What it takes and returns.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Renames the top-level inputs, in order. The fields below them keep their names.
    pub fn with_input_names(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Program> {
        let mut parameters = self.signature.parameters().to_vec();
        let inputs = parameters.iter_mut().filter(|parameter| parameter.role != Role::Weight);
        rename_heads("inputs", inputs.map(|input| &mut input.name).collect(), names)?;
        self.resigned(parameters, self.signature.outputs().to_vec())
    }

    /// Renames the top-level outputs, in order. The fields below them keep their names.
    pub fn with_output_names(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Program> {
        let mut outputs: Vec<Output> = self.signature.outputs().to_vec();
        rename_heads(
            "outputs",
            outputs.iter_mut().map(|output| &mut output.name).collect(),
            names,
        )?;
        self.resigned(self.signature.parameters().to_vec(), outputs)
    }

    /// Turns inputs into weights, each given as its input's name and the weight's name. This is how
    /// an imported module's parameters come to be stored in an artifact.
    pub fn with_weights(
        self,
        names: impl IntoIterator<Item = (impl AsRef<str>, impl Into<String>)>,
    ) -> Result<Program> {
        let mut parameters: Vec<Parameter> = self.signature.parameters().to_vec();
        for (input, weight) in names {
            let input = input.as_ref();
            match parameters
                .iter_mut()
                .find(|parameter| parameter.role != Role::Weight && parameter.name == input)
            {
                Some(parameter) if parameter.role == Role::Input => {
                    (parameter.name, parameter.role) = (weight.into(), Role::Weight)
                }
                Some(_) => {
                    return Err(Error::Invalid(format!(
                        "`{}` is donated, so it cannot be a weight",
                        Escaped(input)
                    )));
                }
                None => {
                    return Err(Error::Invalid(format!(
                        "the program has no input `{}`",
                        Escaped(input)
                    )));
                }
            }
        }
        self.resigned(parameters, self.signature.outputs().to_vec())
    }

    fn resigned(&self, parameters: Vec<Parameter>, outputs: Vec<Output>) -> Result<Program> {
        let signature = Signature::new(parameters, outputs)?
            .with_custom_ops(self.signature.custom_ops().to_vec());
        let signature =
            self.signature.mesh().cloned().into_iter().try_fold(signature, Signature::with_mesh)?;
        Ok(Program { signature, ..self.clone() })
    }

    /// The same function over several devices, with its arrays split as `sharding` says. Its names
    /// are matched as they are now. A sharded program calls no CPU kernels, and may call no custom op.
    pub fn sharded(&self, sharding: &Sharding) -> Result<Program> {
        let Body::Traced(traced) = &self.body else {
            return Err(zmlc_runtime::Error::Sharding(
                "an imported module has no named axes".into(),
            )
            .into());
        };
        let signature = sharding.apply(&self.signature, &traced.graph.aliases)?;
        Ok(Program::traced(traced.graph.clone(), signature).with_options(self.options.clone()))
    }

    /// Sets the options with which it is compiled, here and wherever its artifact is loaded.
    pub fn with_options(self, options: CompileOptions) -> Program {
        Program { options, ..self }
    }

    /// The full names of the tensors under the prefix of `weights` that the program does not take.
    pub fn unused_weights(&self, weights: &Weights) -> Vec<String> {
        module::unused(weights, self.signature.weights().map(|weight| weight.name.as_str()))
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

/// Replaces the first segment of each path by the name at that segment's position.
fn rename_heads(
    what: &str,
    paths: Vec<&mut String>,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<()> {
    let names: Vec<_> = names.into_iter().collect();
    let head = |path: &str| path.split('.').next().unwrap_or_default().to_owned();
    let mut heads: Vec<String> = Vec::new();
    let positions: Vec<usize> = (paths.iter().map(|path| head(path)))
        .map(|head| {
            heads.iter().position(|known| *known == head).unwrap_or_else(|| {
                heads.push(head);
                heads.len() - 1
            })
        })
        .collect();
    if heads.len() != names.len() {
        return Err(Error::Invalid(format!(
            "the program has {} {what}, but {} names were given",
            heads.len(),
            names.len()
        )));
    }
    for (path, position) in paths.into_iter().zip(positions) {
        path.replace_range(..heads[position].len(), names[position].as_ref());
    }
    Ok(())
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program{}", self.signature)
    }
}
