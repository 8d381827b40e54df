use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use zmlc_runtime::{
    Bytes, CompileOptions, Executable, Output, Parameter, Platform, Role, Signature, Weights,
    internal::{self, Source},
    shapes::Escaped,
};

use crate::{
    Error, Result, foreign,
    graph::Graph,
    lower::{Lowered, lower},
    module,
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
    Traced { graph: Arc<Graph>, lowered: Arc<OnceLock<Lowered>> },
    Foreign(Bytes),
}

impl Program {
    pub(crate) fn traced(graph: Graph, signature: Signature) -> Program {
        let body = Body::Traced { graph: Arc::new(graph), lowered: Arc::default() };
        Program { body, signature, options: CompileOptions::default() }
    }

    /// Takes a StableHLO module, as text or bytecode, from JAX or elsewhere. It is compiled once on
    /// `platform` to learn its signature, whose inputs are `arg0`, ... and outputs `result0`, ...
    pub fn from_stablehlo(code: impl Into<Bytes>, platform: &Platform) -> Result<Program> {
        let (code, signature) = foreign::import(code.into(), platform)?;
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
        Ok(Program { signature, ..self.clone() })
    }

    /// Sets the options with which XLA compiles it, here and wherever its artifact is loaded.
    pub fn with_options(self, options: CompileOptions) -> Program {
        Program { options, ..self }
    }

    /// The full names of the tensors under the prefix of `weights` that the program does not take.
    pub fn unused_weights(&self, weights: &Weights) -> Vec<String> {
        module::unused(weights, self.signature.weights().map(|weight| weight.name.as_str()))
    }

    /// The module as text, without source locations. An import from bytecode has no text.
    pub fn stablehlo(&self) -> Result<String> {
        let essence = self.source()?.essence;
        match foreign::is_bytecode(&essence) {
            true => Err(Error::Invalid(
                "the program was imported as bytecode, which zmlc cannot print".into(),
            )),
            false => Ok(String::from_utf8_lossy(&essence).into_owned()),
        }
    }

    /// Compiles it for this machine, or takes it from the compile cache.
    pub fn compile(&self, platform: &Platform) -> Result<Executable> {
        Ok(internal::compile(platform, &self.source()?)?)
    }

    pub(crate) fn source(&self) -> Result<Source> {
        let (code, essence) = match &self.body {
            Body::Foreign(code) => (code.clone(), code.clone()),
            Body::Traced { graph, lowered } => {
                let Lowered { located, plain } = match lowered.get() {
                    Some(known) => known,
                    None => lower(graph).map(|fresh| lowered.get_or_init(|| fresh))?,
                };
                (located.clone(), plain.clone())
            }
        };
        Ok(Source {
            code,
            essence,
            signature: self.signature.clone(),
            options: self.options.clone(),
        })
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
