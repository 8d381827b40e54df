//! Running the steps of a checked plan on the host.

use zmlc_ffi::internal::{KernelHost, KernelOutput};
use zmlc_kernel_abi::{Derivation, Float, JOINED_ALIGNMENT, Plan, Step};
use zmlc_loops as loops;
use zmlc_shape::ALIGNMENT;

use super::{pages::filled, schedule::schedule, shape};
use crate::{Array, Bytes, Error, Result};

/// Hands `deliver` the index and result of each `wanted` step, once. `read` gives the bytes of the
/// weight at a position. Every array is dropped after its last use.
pub(super) fn evaluate(
    plan: &Plan,
    wanted: &[usize],
    kernels: Option<&dyn KernelHost>,
    read: &dyn Fn(usize) -> Result<Bytes>,
    mut deliver: impl FnMut(usize, Array) -> Result<()>,
) -> Result<()> {
    let mut is_wanted = vec![false; plan.steps.len()];
    wanted.iter().for_each(|&step| is_wanted[step] = true);
    let mut values = vec![Bytes::new(); plan.steps.len()];
    for turn in schedule(plan, wanted.iter().copied()) {
        let step = &plan.steps[turn.step];
        let operands: Vec<_> =
            step.operands.iter().map(|&at| (&plan.steps[at], &values[at])).collect();
        values[turn.step] = run(step, &operands, kernels, read)?;
        if is_wanted[turn.step] {
            deliver(turn.step, Array::from_bytes(shape(step), values[turn.step].clone())?)?;
        }
        turn.dead.into_iter().for_each(|dead| values[dead] = Bytes::new());
    }
    Ok(())
}

/// The result is aligned as XLA's own buffers are, unless it is empty.
fn run(
    step: &Step,
    operands: &[(&Step, &Bytes)],
    kernels: Option<&dyn KernelHost>,
    read: &dyn Fn(usize) -> Result<Bytes>,
) -> Result<Bytes> {
    let len = shape(step).byte_size();
    if len == 0 {
        return Ok(Bytes::new());
    }
    let write = |fill: &dyn Fn(&mut [u8])| {
        filled(len, |out| {
            fill(out);
            Ok(())
        })
    };
    let all = || operands.iter().map(|(_, bytes)| &bytes[..]);
    let float = |step: &Step| step.float.unwrap_or(Float::F32);
    let floats = |at: usize| (float(operands[at].0), &operands[at].1[..]);
    match &step.derivation {
        &Derivation::Weight(position) => match read(position)? {
            bytes if bytes.as_ptr().addr().is_multiple_of(ALIGNMENT) => Ok(bytes),
            bytes => write(&|out| out.copy_from_slice(&bytes)),
        },
        Derivation::Constant(bytes) => write(&|out| out.copy_from_slice(bytes)),
        Derivation::View { start, strides } => {
            let (from, width) = (operands[0].1, step.float.map_or(1, Float::size));
            match from.len() == len && loops::is_dense(&step.sizes, strides) {
                true => Ok(from.clone()),
                false => write(&|out| loops::view(width, from, *start, &step.sizes, strides, out)),
            }
        }
        &Derivation::Unary(op) => write(&|out| loops::unary(op, floats(0), (float(step), out))),
        &Derivation::Binary(op) => {
            write(&|out| loops::binary(op, [floats(0), floats(1)], (float(step), out)))
        }
        Derivation::Sum(axes) => {
            write(&|out| loops::sum(floats(0), &operands[0].0.sizes, axes, (float(step), out)))
        }
        &Derivation::Concat(axis) => {
            let (parts, rows) = (Vec::from_iter(all()), step.sizes[..axis].iter().product());
            write(&|out| loops::concat(&parts, rows, out))
        }
        Derivation::Fp8Scales => write(&|out| loops::fp8_scales(floats(0), out)),
        Derivation::Fp8 => write(&|out| loops::fp8(floats(0), operands[1].1, out)),
        Derivation::Join => write(&|out| {
            let mut end = 0usize;
            for part in all() {
                let start = end.next_multiple_of(JOINED_ALIGNMENT);
                end = start + part.len();
                out[start..end].copy_from_slice(part);
            }
        }),
        Derivation::Kernel(description) => {
            let kernels = kernels.ok_or_else(|| {
                Error::Unsupported("only the CPU has the kernels that derive these weights".into())
            })?;
            let inputs: Vec<&[u8]> = [&description[..]].into_iter().chain(all()).collect();
            filled(len, |out| {
                let failed =
                    |problem| Error::Callback(format!("cannot derive a weight: {problem}"));
                kernels.run(&inputs, &mut [KernelOutput::InPlace(out)]).map_err(failed)
            })
        }
    }
}
