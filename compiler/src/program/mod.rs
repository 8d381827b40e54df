mod checks;
mod fix;
pub(crate) mod forms;
mod open;
pub(crate) mod tracing;

use std::{collections::HashSet, fmt, sync::Arc};

use zmlc_runtime::{
    CompileOptions, Output, Parameter, ProductType, Role, Signature, Weights,
    internal::WeightSource, shapes::Escaped,
};

use self::forms::Body;
use crate::{Error, Result, Sharding, ir::Calibrated, module, sharding};

/// A function, ready to compile or to put in an artifact. Clones share it.
///
/// It comes from [`trace`](crate::trace()) or from [`Program::from_stablehlo`].
#[derive(Clone)]
pub struct Program {
    body: Body,
    signature: Signature,
    options: CompileOptions,
    /// As in its graph.
    pub(crate) ranges: Arc<[Calibrated]>,
    /// On sizes that follow the data.
    limit: usize,
}

impl Program {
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
        let program = self.resigned(parameters, self.signature.outputs().to_vec())?;
        Ok(match &self.body {
            // The runtime checks only inputs, so the program must now check these itself.
            Body::Traced(traced) if !self.signature.checks().is_empty() => {
                Program::traced(traced.marked.clone(), program.signature)
                    .with_options(program.options)
            }
            _ => program,
        })
    }

    /// Gives each weight that was loaded from a file the name that `rename` has for it, if any.
    pub(crate) fn rename_weights(
        &mut self,
        rename: impl Fn(&WeightSource) -> Option<String>,
    ) -> Result<()> {
        if self.signature.weights().any(|weight| weight.source().and_then(&rename).is_some()) {
            let mut parameters = self.signature.parameters().to_vec();
            for parameter in &mut parameters {
                if let Some(name) = parameter.source().and_then(&rename) {
                    parameter.name = name;
                }
            }
            *self = self.resigned(parameters, self.signature.outputs().to_vec())?;
        }
        Ok(())
    }

    fn resigned(&self, parameters: Vec<Parameter>, outputs: Vec<Output>) -> Result<Program> {
        let signature = Signature::new(parameters, outputs)?
            .with_checks(self.signature.checks().to_vec())
            .with_custom_ops(self.signature.custom_ops().to_vec())
            .with_varying(self.signature.varying().cloned())?;
        let signature =
            self.signature.mesh().cloned().into_iter().try_fold(signature, Signature::with_mesh)?;
        Ok(Program { signature, ..self.clone() })
    }

    /// The same function over several devices, with its arrays split as `sharding` says. Its names
    /// are matched as they are now. Its custom ops run on the first device, with whole arrays.
    pub fn sharded(&self, sharding: &Sharding) -> Result<Program> {
        let graph = match &self.body {
            Body::Traced(traced) => traced.marked.clone(),
            Body::Imported(imported) => Arc::new(imported.graph()?.clone()),
            Body::Open(_) => {
                return Err(zmlc_runtime::Error::Sharding("its sizes must not vary".into()).into());
            }
        };
        sharding::check_loops(&graph)?;
        let signature = sharding.apply(&self.signature, &graph.aliases)?;
        Ok(Program::traced(graph, signature).with_options(self.options.clone()))
    }

    /// Sets the options with which it is compiled, here and wherever its artifact is loaded.
    pub fn with_options(self, options: CompileOptions) -> Program {
        Program { options, ..self }
    }

    /// Those with which it is compiled.
    pub fn options(&self) -> &CompileOptions {
        &self.options
    }

    pub(crate) fn precision(&self) -> ProductType {
        self.options.product_type()
    }

    pub(crate) fn with_precision(&self, precision: ProductType) -> Program {
        self.clone().with_options(self.options.clone().precision(precision))
    }

    /// The full names of the tensors under the prefix of `weights` that the program does not take.
    pub fn unused_weights(&self, weights: &Weights) -> Vec<String> {
        module::unused(weights, self.weight_names())
    }

    /// The names of its weights, also as their files have them.
    pub(crate) fn weight_names(&self) -> impl Iterator<Item = &str> {
        let weights = self.signature.weights();
        weights.flat_map(|it| [&*it.name].into_iter().chain(it.source().map(|it| &*it.name)))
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
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().map(AsRef::as_ref).find(|&name| !seen.insert(name)) {
        let problem = format!("the name `{}` is used twice", Escaped(name));
        return Err(zmlc_runtime::Error::Signature(problem).into());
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
