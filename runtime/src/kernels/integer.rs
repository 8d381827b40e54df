//! The operands of products of 8-bit integers.

use zmlc_ffi::internal::KernelOutput;
use zmlc_kernel_abi::{IntegerBranchCall, IntegerCall, QuantizeCall, RescaleCall};
use zmlc_kernels::{Cpu, IntegerBranch, IntegerInput, Misfit, Quantize, Rescale};

use super::{OUTPUTS, operands::Operands};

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
        quantize: given.quantize(call.quantize)?,
        byte: call.byte,
        zero: given.scalar()?,
    };
    let branches = call.branches.iter().zip(outputs).map(|(branch, out)| match out {
        KernelOutput::Fresh(bytes) => Ok((given.integer_branch(branch)?, &mut **bytes)),
        KernelOutput::InPlace(_) => Err(OUTPUTS),
    });
    cpu.multiply_integers(call.sizes, &input, branches.collect::<Result<_, _>>()?)
}

impl<'a> Operands<'a> {
    fn quantize(&mut self, call: Option<QuantizeCall>) -> Result<Option<Quantize>, Misfit> {
        call.map(|limits| Ok(Quantize { limits, scale: self.scalar()?, zero: self.scalar()? }))
            .transpose()
    }

    fn integer_branch(&mut self, call: &IntegerBranchCall) -> Result<IntegerBranch<'a>, Misfit> {
        Ok(IntegerBranch {
            outputs: call.outputs,
            packed: self.slice()?,
            zeros: (call.byte, self.bytes()?),
            offsets: call.offsets.then(|| self.slice()).transpose()?,
            rescale: call.rescale.map(|call| self.rescale(call)).transpose()?,
        })
    }

    fn rescale(&mut self, call: RescaleCall) -> Result<Rescale<'a>, Misfit> {
        Ok(Rescale {
            scales: self.slice()?,
            bias: call.bias.then(|| self.slice()).transpose()?,
            activation: call.activation,
            residual: call.residual.then(|| self.slice()).transpose()?,
            quantize: self.quantize(call.quantize)?,
        })
    }
}
