//! Calling Rust from a traced program.

use zmlc_runtime::{
    Array, DType,
    custom::{CustomOp, Inputs, Outputs, Print, RequiredOp, Taps},
    internal::{IsBound, ffi},
    shape,
};

use crate::{
    Spec, Tensor, Tree, cond,
    error::{Fault, ensure},
    ir::{Composite, CustomCall, Op, Setting},
    tensor::Origin,
    trace::{
        call::shapes,
        node::{emit, region},
        site::{op, op_or},
        state, taps,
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
        let build = || {
            Ok(rebuild(
                &outputs,
                custom_call::<Self>(&inputs, &outputs.tensors(), attributes, false)?,
            ))
        };
        op_or(Self::NAME, &inputs, |failed| outputs.map_each(|_| failed), build)
    }

    /// A layer that is `plain` ops, with this op as a faster way to the same one result.
    ///
    /// The op runs where it is bound, on the CPU. The plain ops run everywhere else, and in a program that is
    /// sharded or whose inputs here have an axis that varies. So the program needs no binding, and compiles for any platform.
    #[track_caller]
    fn apply_or<T: Tree>(
        inputs: T,
        attributes: &Self::Attributes,
        plain: impl Fn(T) -> Tensor,
    ) -> Tensor {
        let (given, result) = (inputs.tensors(), plain(inputs.map_each(|it| it)));
        op(Self::NAME, &[&given[..], &[result]].concat(), || {
            if given.iter().chain([&result]).any(|it| it.shape.varies()) {
                return Ok(result);
            }
            let (either, ()) = region(shapes(&given), |given| {
                let key = Setting::Text(IsBound::key(Self::NAME, Self::VERSION));
                let ask = CustomCall {
                    name: IsBound::NAME,
                    version: IsBound::VERSION,
                    settings: Some(key),
                    in_place: Vec::new(),
                    side_effects: false,
                };
                let is_bound = emit(Op::Custom(Box::new(ask)), &[]).result(shape![; i32])?.ne(0);
                let fast = || {
                    op(Self::NAME, &given, || {
                        Ok(custom_call::<Self>(
                            &given,
                            &[Tensor::placeholder(result.shape.clone())],
                            attributes,
                            true,
                        )?[0])
                    })
                };
                Ok((vec![cond(is_bound, fast, || plain(rebuild(&inputs, given.clone())))], ()))
            })?;
            emit(Op::Composite(Composite::Optional), &[&given[..], &[result]].concat())
                .region(either)
                .result(result.shape.clone())
        })
    }
}

impl<O: CustomOp> Apply for O {}

fn custom_call<O: CustomOp>(
    inputs: &[Tensor],
    outputs: &[Tensor],
    attributes: &O::Attributes,
    is_optional: bool,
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
            ops.last_mut().into_iter().for_each(|it| it.is_optional = true);
            ops.len() - 1
        });
        ops[at].is_optional &= is_optional;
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
            || custom_call::<O>(&[unpacked()], &[], attributes, false).map(|_| self),
        )
    }
}
