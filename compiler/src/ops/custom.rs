//! Calling Rust from a traced program.

use zmlc_runtime::{
    Array, DType,
    custom::{CustomOp, Inputs, Outputs, Print, RequiredOp, Taps},
    internal::ffi,
    shape,
};

use crate::{
    Spec, Tensor, Tree,
    error::{Fault, ensure},
    ir::{CustomCall, Op, Setting},
    tensor::Origin,
    trace::{call::shapes, node::emit, site::op_or, state, taps},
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

    let attributes = ffi::encode(attributes)
        .map_err(|reason| Fault(format!("its attributes cannot be stored: {reason}")))?;
    let settings = attributes.map(setting).transpose()?;
    state::with(|trace| {
        let (ops, dtypes) = (&mut trace.custom_ops, [inputs, outputs].map(dtypes));
        let is_this = |it: &RequiredOp| it.name == O::NAME && it.version == Some(O::VERSION);
        let at = ops.iter().position(is_this).unwrap_or_else(|| {
            ops.push(RequiredOp::of::<O>());
            ops.len() - 1
        });
        let known = &mut ops[at].dtypes;
        known.extend((!known.contains(&dtypes)).then_some(dtypes));
        Ok(())
    })?;
    let call = CustomCall {
        name: O::NAME,
        version: O::VERSION,
        settings,
        in_place,
        side_effects: O::SIDE_EFFECTS,
    };
    emit(Op::Custom(Box::new(call)), &operands).results(shapes(outputs))
}

fn dtypes(tensors: &[Tensor]) -> Vec<DType> {
    tensors.iter().map(|tensor| tensor.dtype()).collect()
}

fn setting(value: ffi::Attribute) -> Result<Setting, Fault> {
    Ok(match value {
        ffi::Attribute::Bool(value) => Setting::Bool(value),
        ffi::Attribute::Int(value) => Setting::Int(value),
        ffi::Attribute::Float(value) => Setting::Float(value.to_bits()),
        ffi::Attribute::Text(text) => Setting::Text(text),
        ffi::Attribute::Ints(values) => Setting::Ints(values),
        ffi::Attribute::Floats(values) => {
            Setting::Floats(Array::new(shape![values.len(); f64], &values)?)
        }
        ffi::Attribute::Dictionary(entries) => Setting::Dictionary(
            entries
                .into_iter()
                .map(|(name, value)| Ok((name, setting(value)?)))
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
