//! Serving a call whose sizes are among its operands.

use std::mem::MaybeUninit;

use zmlc_ffi::internal::KernelOutput;
use zmlc_kernel_abi::{
    Call, CopyCall, Description, Fold, Instruction, LinkedInput, MapCall, Resolved, SizedCall, Walk,
};
use zmlc_kernels::Misfit;

use super::{
    Kernels, OUTPUTS,
    operands::{Operands, cast},
};

/// Writes bytes at an offset of an output.
fn write(out: &mut KernelOutput<'_>, at: usize, bytes: &[u8]) -> Option<()> {
    match out {
        KernelOutput::Fresh(out) => {
            _ = out.get_mut(at..)?.get_mut(..bytes.len())?.write_copy_of_slice(bytes)
        }
        KernelOutput::InPlace(out) => {
            out.get_mut(at..)?.get_mut(..bytes.len())?.copy_from_slice(bytes)
        }
    }
    Some(())
}

fn fill(out: &mut KernelOutput<'_>, pattern: [u8; 4]) {
    match out {
        KernelOutput::Fresh(out) => out
            .iter_mut()
            .zip(pattern.iter().cycle())
            .for_each(|(out, &byte)| *out = MaybeUninit::new(byte)),
        KernelOutput::InPlace(out) => {
            out.iter_mut().zip(pattern.iter().cycle()).for_each(|(out, &byte)| *out = byte)
        }
    }
}

impl Kernels {
    pub(super) fn serve_sized(
        &self,
        (own, sized): (&Description, &SizedCall),
        inputs: &[&[u8]],
        outputs: &mut [KernelOutput<'_>],
    ) -> Result<(), Misfit> {
        let given = |place: u8| {
            Some(i64::from_ne_bytes((*inputs.get(usize::from(place))?).try_into().ok()?))
        };
        let Resolved { mut description, outputs: lens, has_empty_axis } =
            sized.resolved(own, &given).ok_or(Misfit("list of sizes"))?;
        let outputs = outputs.iter_mut().zip(&lens).map(|(out, &len)| match out {
            KernelOutput::Fresh(bytes) => bytes.get_mut(..len).map(KernelOutput::Fresh),
            KernelOutput::InPlace(bytes) => bytes.get_mut(..len).map(KernelOutput::InPlace),
        });
        let mut outputs = outputs.collect::<Option<Vec<_>>>().ok_or(OUTPUTS)?;
        if has_empty_axis
            || lens
                .iter()
                .take(if own.feeders.is_empty() { usize::MAX } else { 1 })
                .all(|&len| len == 0)
        {
            let neutral = match &description.call {
                Call::Map(map) if map.fold == Some(Fold::Max) => f32::NEG_INFINITY,
                Call::Map(map) if map.fold == Some(Fold::Min) => f32::INFINITY,
                _ => 0.0,
            };
            outputs.iter_mut().for_each(|out| fill(out, neutral.to_ne_bytes()));
            return Ok(());
        }
        match &mut description.call {
            Call::Map(map) | Call::MapToBytes(map) => tabulate(map, own, inputs)?,
            Call::Linked(call) => {
                if let LinkedInput::Mapped(map) = &mut call.input {
                    tabulate(map, own, inputs)?;
                }
            }
            Call::Sized(_) => return Err(Misfit("list of sizes")),
            _ => {}
        }
        self.serve(&description, inputs, &mut outputs)
    }
}

/// Turns each read at given indices into one through a table.
fn tabulate(map: &mut MapCall, own: &Description, inputs: &[&[u8]]) -> Result<(), Misfit> {
    const INDICES: Misfit = Misfit("list of indices");
    for nest in &mut map.nests {
        for instruction in &mut nest.code {
            let Instruction::Take(take) = instruction else { continue };
            let mut operands = Operands::new(inputs, own);
            let indices: &[i32] =
                cast((0..=take.indices).try_fold(&[][..], |_, _| operands.bytes())?)?;
            let offset = |at: i64| {
                let index = *indices.get(usize::try_from(take.place.start + at).ok()?)?;
                Some(((index.max(0) as usize).min(take.rows.max(1) - 1) * take.stride) as i64)
            };
            let (mut access, first) = (take.access.clone(), offset(0).ok_or(INDICES)?);
            access.start += first;
            for ((walk, place), &turns) in
                access.walks.iter_mut().zip(&take.place.walks).zip(&nest.sizes)
            {
                if *place != Walk::STILL {
                    let each = (0..turns)
                        .map(|turn| Some(walk.at(turn) + offset(place.at(turn))? - first));
                    *walk = Walk::of(each.collect::<Option<_>>().ok_or(INDICES)?);
                }
            }
            *instruction = Instruction::Read(take.operand, access);
        }
    }
    Ok(())
}

pub(super) fn copy(call: &CopyCall, from: &[u8], out: &mut KernelOutput<'_>) -> Result<(), Misfit> {
    fn each(
        loops: &[[usize; 3]],
        [read, written]: [usize; 2],
        copy: &mut dyn FnMut(usize, usize) -> Option<()>,
    ) -> Option<()> {
        let Some((&[turns, from, to], inner)) = loops.split_first() else {
            return copy(read, written);
        };
        (0..turns).try_for_each(|turn| each(inner, [read + turn * from, written + turn * to], copy))
    }
    each(&call.loops, [0; 2], &mut |read, written| {
        write(out, written, from.get(read..)?.get(..call.run)?)
    })
    .ok_or(Misfit("layout"))
}

/// Writes how many items there are, and then those.
pub(super) fn list(all: &[i32], out: &mut KernelOutput<'_>) -> Result<(), Misfit> {
    items(&[all.len() as i32], 0, out).and_then(|()| items(all, 1, out))
}

/// Writes integers from this position on.
pub(super) fn items(items: &[i32], at: usize, out: &mut KernelOutput<'_>) -> Result<(), Misfit> {
    write(out, 4 * at, bytemuck::cast_slice(items)).ok_or(OUTPUTS)
}
