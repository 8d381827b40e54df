//! The operands of products and windows of 8-bit integers.

use zmlc_ffi::internal::KernelOutput;
use zmlc_kernel_abi::{
    Byte, ByteStep, ByteWindow, BytesCall, IntegerBranchCall, IntegerCall, QuantizeCall,
    RescaleCall,
};
use zmlc_kernels::{
    Cpu, FloatWindow, IntegerBranch, IntegerInput, Misfit, Quantize, Rescale, Scaling, Step, Tail,
};

use super::{
    OUTPUTS,
    operands::{Operands, bytes},
};

/// A branch without its rescaling, and the scales, the bias and the tail of that.
type Branch<'a> = (IntegerBranch<'a>, Option<(&'a [f32], Option<&'a [f32]>, Tail<'a>)>);

pub(super) fn multiply(
    cpu: &Cpu,
    call: &IntegerCall,
    mut given: Operands<'_>,
    outputs: &mut [KernelOutput<'_>],
) -> Result<(), Misfit> {
    if outputs.len() != call.branches.len() {
        return Err(OUTPUTS);
    }
    let input = IntegerInput {
        values: given.bytes()?,
        quantize: call.quantize.map(|it| given.quantize(it)).transpose()?,
        byte: call.byte,
        zero: given.scalar()?,
    };
    let parts = call.branches.iter().map(|branch| given.integer_branch(branch));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let branches = parts.iter().zip(outputs).map(|((branch, rescale), out)| {
        let rescale = rescale.as_ref().map(|&(scales, bias, ref tail)| Rescale {
            factors: &[1.0],
            scales,
            bias,
            tail,
        });
        (IntegerBranch { rescale, ..*branch }, bytes(out))
    });
    cpu.multiply_integers(call.sizes, &input, branches.collect())
}

pub(super) fn slide(
    cpu: &Cpu,
    call: &BytesCall,
    mut given: Operands<'_>,
    out: &mut KernelOutput<'_>,
) -> Result<(), Misfit> {
    let (values, byte, out) = (given.bytes()?, call.byte, bytes(out));
    let (scaling, window) = match call.window {
        ByteWindow::Floats(conv) => (given.scaling(byte)?, FloatWindow::Conv(given.stage(&conv)?)),
        ByteWindow::Pool(layout) => (given.scaling(byte)?, FloatWindow::Pool(layout)),
        ByteWindow::Integers(layout, stored) => {
            let input = IntegerInput { values, quantize: None, byte, zero: given.scalar()? };
            let (factors, packed, zeros) =
                (given.slice()?, given.slice()?, (stored, given.bytes()?));
            let (scales, bias, tail) = (given.slice()?, Some(given.slice()?), &given.tail(call)?);
            let (outputs, rescale) =
                (layout.filter.sizes[0], Some(Rescale { factors, scales, bias, tail }));
            let branch = IntegerBranch { outputs, packed, zeros, offsets: None, rescale };
            return cpu.convolve_integers(&layout, &input, branch, out);
        }
    };
    cpu.slide_over_bytes(&window, (values, scaling), &given.tail(call)?, out)
}

impl<'a> Operands<'a> {
    fn quantize(&mut self, limits: QuantizeCall) -> Result<Quantize, Misfit> {
        Ok(Quantize::new(limits, self.scalar()?, self.scalar()?))
    }

    fn scaling(&mut self, byte: Byte) -> Result<Scaling, Misfit> {
        Ok(Scaling { byte, zero: self.scalar()?, scale: self.scalar()? })
    }

    fn tail(&mut self, call: &BytesCall) -> Result<Tail<'a>, Misfit> {
        let steps = call.steps.iter().map(|&step| {
            Ok(match step {
                ByteStep::Activate(activation) => Step::Activate(activation),
                ByteStep::Round(limits, byte) => {
                    Step::Round(self.quantize(limits)?.inverted(), self.scaling(byte)?)
                }
                ByteStep::Add => Step::Add(self.slice()?),
                ByteStep::AddBytes(byte) => Step::AddBytes(self.bytes()?, self.scaling(byte)?),
            })
        });
        let steps = steps.collect::<Result<_, _>>()?;
        let quantize = call.quantize.map(|it| self.quantize(it)).transpose()?;
        let tail = Tail::new(steps, quantize.map(Quantize::inverted));
        if call.table { tail.with_table(self.bytes()?) } else { Ok(tail) }
    }

    fn integer_branch(&mut self, call: &IntegerBranchCall) -> Result<Branch<'a>, Misfit> {
        let branch = IntegerBranch {
            outputs: call.outputs,
            packed: self.slice()?,
            zeros: (call.byte, self.bytes()?),
            offsets: call.offsets.then(|| self.slice()).transpose()?,
            rescale: None,
        };
        let Some(RescaleCall { bias, activation, residual, quantize }) = call.rescale else {
            return Ok((branch, None));
        };
        let (scales, bias) = (self.slice()?, bias.then(|| self.slice()).transpose()?);
        let added = residual.then(|| self.slice()).transpose()?.map(Step::Add);
        let steps = activation.map(Step::Activate).into_iter().chain(added).collect();
        let quantize = quantize.map(|it| self.quantize(it)).transpose()?;
        Ok((branch, Some((scales, bias, Tail::new(steps, quantize)))))
    }
}
