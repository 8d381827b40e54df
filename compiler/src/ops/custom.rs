//! Calling Rust from a traced program.

use zmlc_runtime::{
    Array, DType, Shape,
    custom::{CustomOp, Inputs, Outputs, Print, RequiredOp, Taps},
    internal::ffi,
    shape,
};

use crate::{
    Spec, Tensor, Tree,
    error::{Fault, ensure},
    ir::Attribute,
    tensor::Origin,
    trace::{
        call::shapes,
        state::{self, emit, op_or},
        taps,
    },
    tree::rebuild,
};

/// Puts a [`CustomOp`] into a trace. Every op has it.
pub trait Apply: CustomOp + Sized {
    /// Calls the op on `inputs`, a tensor or a tuple or `Vec` of them.
    ///
    /// `outputs` has a shape for each output, except that an `InOut` takes the tensor to update.
    /// What comes back has the same structure, in tensors.
    #[track_caller]
    fn apply<S: Spec>(inputs: impl Tree, outputs: S, attributes: &Self::Attributes) -> S::Traced {
        let (inputs, outputs) = (inputs.tensors(), outputs.placeholders());
        let build =
            || Ok(rebuild(&outputs, custom_call::<Self>(&inputs, &outputs.tensors(), attributes)?));
        op_or(Self::NAME, &inputs, |failed| outputs.map_each(|_| failed), build)
    }
}

impl<O: CustomOp> Apply for O {}

fn custom_call<O: CustomOp>(
    inputs: &[Tensor],
    outputs: &[Tensor],
    attributes: &O::Attributes,
) -> Result<Vec<Tensor>, Fault> {
    let slots = O::Outputs::slots();
    O::Inputs::slots().check("input", inputs.iter().map(|input| input.dtype())).map_err(Fault)?;
    slots.check("output", outputs.iter().map(|output| output.dtype())).map_err(Fault)?;

    let (mut operands, mut in_place) = (inputs.to_vec(), Vec::new());
    for (index, &output) in outputs
        .iter()
        .enumerate()
        .filter(|&(index, _)| slots.get(index).is_some_and(|slot| slot.in_place))
    {
        ensure!(
            !matches!(output.origin, Origin::Placeholder { .. }),
            "output {index} is in place, so it takes a tensor and not a shape"
        );
        in_place.push((index, operands.len()));
        operands.push(output);
    }

    let mut config = vec![
        (ffi::NAME.into(), Attribute::Text(O::NAME.into())),
        (ffi::VERSION.into(), Attribute::I64(O::VERSION.into())),
    ];
    if let Some(attributes) = ffi::encode(attributes)
        .map_err(|reason| Fault(format!("its attributes cannot be stored: {reason}")))?
    {
        config.push((ffi::ATTRIBUTES.into(), attribute(attributes)?));
    }
    state::with(|trace| {
        let required = RequiredOp::of::<O>();
        trace.custom_ops.extend((!trace.custom_ops.contains(&required)).then_some(required));
        Ok(())
    })?;
    let types = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.shape).collect();
    let call = CustomCall {
        target: ffi::TARGET,
        operands: types(&operands),
        results: types(outputs),
        in_place,
    };
    (call.attributes().into_iter())
        .fold(emit("stablehlo.custom_call", &operands), |op, (name, value)| {
            op.attribute(name, value)
        })
        .attribute("backend_config", Attribute::Dictionary(config))
        .attribute("has_side_effect", Attribute::Bool(O::SIDE_EFFECTS))
        .results(shapes(outputs))
}

/// What every `stablehlo.custom_call` states.
pub(crate) struct CustomCall {
    pub target: &'static str,
    pub operands: Vec<&'static Shape>,
    pub results: Vec<&'static Shape>,
    /// Pairs of a result and the operand whose memory it is.
    pub in_place: Vec<(usize, usize)>,
}

impl CustomCall {
    pub fn attributes(&self) -> Vec<(&'static str, Attribute)> {
        let alias = |&(result, operand): &(usize, usize)| {
            let tuple_indices = if self.results.len() == 1 { Vec::new() } else { vec![result] };
            Attribute::Dialect(format!(
                "#stablehlo.output_operand_alias<output_tuple_indices = {tuple_indices:?}, operand_index = {operand}, operand_tuple_indices = []>"
            ))
        };
        vec![
            ("call_target_name", Attribute::Text(self.target.into())),
            ("api_version", Attribute::I32(4)),
            ("operand_layouts", row_major(&self.operands)),
            ("result_layouts", row_major(&self.results)),
            ("output_operand_aliases", Attribute::List(self.in_place.iter().map(alias).collect())),
        ]
    }
}

/// Without stated layouts, XLA may hand over a transposed operand as it lies.
fn row_major(shapes: &[&Shape]) -> Attribute {
    let layout = |shape: &&Shape| {
        let minor_to_major: Vec<usize> = (0..shape.rank()).rev().collect();
        let elements =
            if minor_to_major.is_empty() { String::new() } else { format!("{minor_to_major:?}") };
        Attribute::Dialect(format!("dense<{elements}> : tensor<{}xindex>", shape.rank()))
    };
    Attribute::List(shapes.iter().map(layout).collect())
}

fn attribute(value: ffi::Attribute) -> Result<Attribute, Fault> {
    Ok(match value {
        ffi::Attribute::Bool(value) => Attribute::Bool(value),
        ffi::Attribute::Int(value) => {
            i64::try_from(value).map_or(Attribute::U64(value as u64), Attribute::I64)
        }
        ffi::Attribute::Float(value) => Attribute::F64(value.to_bits()),
        ffi::Attribute::Text(text) => Attribute::Text(text),
        ffi::Attribute::Ints(values) => Attribute::I64s(values),
        ffi::Attribute::Floats(values) => {
            Attribute::Dense(Array::new(shape![values.len(); f64], &values)?)
        }
        ffi::Attribute::Dictionary(entries) => Attribute::Dictionary(
            entries
                .into_iter()
                .map(|(name, value)| Ok((name, attribute(value)?)))
                .collect::<Result<_, Fault>>()?,
        ),
    })
}

impl Tensor {
    /// Writes the value to stderr each time the program runs, and gives it back unchanged. Prints
    /// that do not depend on each other may come in any order.
    #[doc = example!(Tensor::new([1, 2]).print("before") + 1 => "[2, 3]")]
    #[track_caller]
    pub fn print(self, label: &str) -> Tensor {
        self.observe::<Print>("print", &format!("{label}: {}", self.shape))
    }

    /// Records the value for comparison with a reference, and gives it back unchanged.
    ///
    /// It adds nothing to the program unless that is traced by [`trace_with_taps`](crate::trace_with_taps).
    /// There, its name follows the path of the innermost module that was entered through
    /// [`Module::call`](crate::Module::call) or [`scan`](crate::scan).
    #[doc = example!(Tensor::new([1, 2]).tap("input") => "[1, 2]")]
    #[track_caller]
    pub fn tap(self, name: &str) -> Tensor {
        match taps::next(name) {
            Some(tap) => self.observe::<Taps>("tap", &tap),
            None => self,
        }
    }

    #[track_caller]
    fn observe<O: CustomOp>(self, name: &'static str, attributes: &O::Attributes) -> Tensor {
        let unpacked = || if self.is_packed() { self.convert(DType::I8) } else { self };
        op_or(
            name,
            &[self],
            |_| self,
            || custom_call::<O>(&[unpacked()], &[], attributes).map(|_| self),
        )
    }
}
