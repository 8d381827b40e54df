use std::fmt;

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

use super::{
    check::Check,
    listing::list,
    sources::{Traced, WeightSource},
    varying::{Range, Varying, shown},
};
use crate::{
    Error, Mesh, Result, Shape, call::sharded::Spread, custom::RequiredOp, data::layout::Layout,
};

/// How a program's parameter gets its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Given at each call.
    Input,
    /// Given at each call and consumed by it, so that a result can reuse its memory.
    Donated,
    /// Bound once, by name.
    Weight,
    /// Filled in by the runtime at each call, with the sizes that vary and a seed.
    Hidden,
}

impl Role {
    /// Whether each call gives it.
    pub fn is_input(self) -> bool {
        matches!(self, Role::Input | Role::Donated)
    }
}

/// One array that a program takes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parameter {
    /// A weight's full name, or an input's dotted path such as `arg1.keys`.
    pub name: String,
    /// Its dtype and axes.
    #[serde(flatten)]
    pub shape: Shape,
    /// How it gets its value.
    pub role: Role,
    /// For each axis, the axis of the [mesh](Signature::mesh) that it is split over. Empty if none is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub split: Vec<Option<String>>,
    /// The name of a quantized weight's format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocks: Option<String>,
    #[serde(skip)]
    source: Traced,
}

impl Parameter {
    /// A parameter with these fields, not split.
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, shape: Shape, role: Role) -> Parameter {
        Parameter {
            name: name.into(),
            shape,
            role,
            split: Vec::new(),
            blocks: None,
            source: Traced(None),
        }
    }

    /// The same weight, traced with this tensor.
    #[doc(hidden)]
    pub fn with_source(self, source: Option<WeightSource>) -> Parameter {
        Parameter { source: Traced(source), ..self }
    }

    /// The tensor that it was traced with, if that was in this process.
    #[doc(hidden)]
    pub fn source(&self) -> Option<&WeightSource> {
        self.source.0.as_ref()
    }
}

/// One array that a program returns.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// Its dotted path, such as `result0` or `cache.keys`.
    pub name: String,
    /// Its dtype and axes.
    #[serde(flatten)]
    pub shape: Shape,
    /// As [`Parameter::split`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub split: Vec<Option<String>>,
}

impl Output {
    /// An output with these fields, not split.
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, shape: Shape) -> Output {
        Output { name: name.into(), shape, split: Vec::new() }
    }
}

/// The names and shapes of what a program takes and returns, in the program's own order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Signature {
    parameters: Vec<Parameter>,
    outputs: Vec<Output>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    custom_ops: Vec<RequiredOp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mesh: Option<Mesh>,
    #[serde(skip_serializing_if = "Option::is_none")]
    varying: Option<Box<Varying>>,
}

/// A signature as a file spells it, which must pass the checks that a new one does.
#[derive(Deserialize)]
struct Unchecked {
    parameters: Vec<Parameter>,
    outputs: Vec<Output>,
    #[serde(default)]
    custom_ops: Vec<RequiredOp>,
    #[serde(default)]
    checks: Vec<Check>,
    mesh: Option<Vec<(String, usize)>>,
    varying: Option<Varying>,
}

impl TryFrom<Unchecked> for Signature {
    type Error = Error;

    fn try_from(given: Unchecked) -> Result<Self> {
        let Unchecked { parameters, outputs, custom_ops, checks, mesh, varying } = given;
        let signature = Signature::new(parameters, outputs)?
            .with_custom_ops(custom_ops)
            .with_checks(checks)
            .with_varying(varying)?;
        let is_input =
            |at| signature.parameters.get(at).is_some_and(|it: &Parameter| it.role.is_input());
        if !signature.checks.iter().filter_map(|check| check.input).all(is_input) {
            return Err(Error::Signature("it checks an input that it does not have".into()));
        }
        let Some(axes) = mesh else { return Ok(signature) };
        // `Mesh::new` compares every two names, so they are counted first.
        check_mesh_rank(axes.len())?;
        signature.with_mesh(Mesh::new(axes)?)
    }
}

fn check_mesh_rank(rank: usize) -> Result<()> {
    const MAX: usize = Shape::MAX_RANK;
    match rank {
        ..=MAX => Ok(()),
        _ => Err(Error::Sharding(format!("a mesh may have {MAX} axes, and this one has {rank}"))),
    }
}

impl Signature {
    /// Checks that the inputs' names are distinct and within the limits, and so are the outputs'.
    #[doc(hidden)]
    pub fn new(parameters: Vec<Parameter>, outputs: Vec<Output>) -> Result<Signature> {
        let signature = Signature {
            parameters,
            outputs,
            custom_ops: Vec::new(),
            checks: Vec::new(),
            mesh: None,
            varying: None,
        };
        signature.layouts()?;
        Ok(signature)
    }

    /// The same signature, for a program that calls these ops.
    #[doc(hidden)]
    pub fn with_custom_ops(self, custom_ops: Vec<RequiredOp>) -> Signature {
        Signature { custom_ops, ..self }
    }

    /// The same signature, for a program that has these checks.
    #[doc(hidden)]
    pub fn with_checks(self, checks: Vec<Check>) -> Signature {
        Signature { checks, ..self }
    }

    /// The same signature, for a program whose last parameter but for weights is the hidden one.
    #[doc(hidden)]
    pub fn with_varying(self, varying: Option<Varying>) -> Result<Signature> {
        let mut own = self
            .parameters
            .iter()
            .filter(|it| it.role != Role::Weight)
            .skip_while(|it| it.role.is_input());
        let hidden = own.next().map(|it| &it.shape);
        let fits =
            hidden == varying.as_ref().map(Varying::hidden_shape).as_ref() && own.next().is_none();
        match fits && varying.as_ref().is_none_or(|it| it.is_sound(&self)) {
            true => Ok(Signature { varying: varying.map(Box::new), ..self }),
            false => Err(Error::Signature("its sizes that vary do not fit its arrays".into())),
        }
    }

    /// What differs from call to call, if sizes or random numbers do.
    #[doc(hidden)]
    #[inline]
    pub fn varying(&self) -> Option<&Varying> {
        self.varying.as_deref()
    }

    /// The sizes that each call chooses. An axis that varies has its largest size in the shapes here.
    pub fn ranges(&self) -> &[Range] {
        self.varying().map_or(&[], |it| &it.ranges)
    }

    /// Shapes that its inputs may have. Its ranges get the largest sizes that it takes short of their ends, so that there is padding.
    #[doc(hidden)]
    pub fn usual_shapes(&self) -> Vec<Shape> {
        let whole = Vec::from_iter(self.inputs().map(|it| it.shape.clone()));
        let shorter = |less: usize| self.varying()?.shapes(self, less);
        (1..=64).chain([0]).find_map(shorter).unwrap_or(whole)
    }

    /// The rules that a call's values must keep.
    #[doc(hidden)]
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// Whether the program returns a flag after its outputs.
    #[doc(hidden)]
    pub fn has_flag(&self) -> bool {
        self.checks.iter().any(|check| check.input.is_none())
    }

    /// The same signature, for a program that is sharded over `mesh`. Checks every split against it.
    #[doc(hidden)]
    pub fn with_mesh(self, mesh: Mesh) -> Result<Signature> {
        check_mesh_rank(mesh.axes().len())?;
        let signature = Signature { mesh: Some(mesh), ..self };
        Spread::of(&signature).map(|_| signature)
    }

    /// The mesh, if the program is sharded.
    pub fn mesh(&self) -> Option<&Mesh> {
        self.mesh.as_ref()
    }

    /// The number of devices that the program runs on.
    pub fn device_count(&self) -> usize {
        self.mesh().map_or(1, Mesh::device_count)
    }

    /// The custom ops that must be bound before the program can run.
    pub fn custom_ops(&self) -> &[RequiredOp] {
        &self.custom_ops
    }

    /// Inputs, weights and any [hidden](Role::Hidden) parameter.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The parameters that each call gives, donated ones included.
    pub fn inputs(&self) -> impl Iterator<Item = &Parameter> + Clone {
        self.parameters.iter().filter(|parameter| parameter.role.is_input())
    }

    /// The parameters that are bound by name.
    pub fn weights(&self) -> impl Iterator<Item = &Parameter> + Clone {
        self.parameters.iter().filter(|parameter| parameter.role == Role::Weight)
    }

    /// What the program returns.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// The trees of inputs and of outputs, whose leaves index `parameters` and `outputs`.
    pub(crate) fn layouts(&self) -> Result<(Layout, Layout)> {
        let inputs =
            self.parameters.iter().enumerate().filter(|(_, parameter)| parameter.role.is_input());
        let inputs = Layout::new(inputs.map(|(i, parameter)| (parameter.name.as_str(), i)));
        let outputs = Layout::new(
            self.outputs.iter().enumerate().map(|(i, output)| (output.name.as_str(), i)),
        );
        Ok((inputs.map_err(Error::Signature)?, outputs.map_err(Error::Signature)?))
    }

    /// The error for arguments that have this problem.
    #[doc(hidden)]
    pub fn refusal(&self, problem: String) -> Error {
        Error::Arguments { problem, expected: self.describe_inputs() }
    }

    pub(crate) fn describe_inputs(&self) -> String {
        let extents = self.varying().map_or(&[][..], |it| &it.inputs);
        list(self.inputs().enumerate().map(|(at, input)| {
            let donated = if input.role == Role::Donated { "donated " } else { "" };
            (input.name.as_str(), format!("{donated}{}", shown(&input.shape, at, extents)))
        }))
    }
}

/// `(arg0: u8[h=28, w=28]) -> (result0: u8[])`, without the weights. A run of like arrays is one item,
/// such as `cache.*: 60 x f32[8]`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extents = self.varying().map_or(&[][..], |it| &it.outputs);
        let outputs = self
            .outputs
            .iter()
            .enumerate()
            .map(|(at, it)| (it.name.as_str(), shown(&it.shape, at, extents)));
        write!(f, "{} -> {}", self.describe_inputs(), list(outputs))?;
        self.ranges()
            .iter()
            .try_for_each(|it| write!(f, ", {}={}..{}", Escaped(&it.name), it.least, it.most))
    }
}
