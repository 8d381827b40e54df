//! The memory in which a call's kernels hand their large values on. It is kept for the next call.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

use memmap2::MmapMut;
use zmlc_ffi::internal::KernelOutput;
use zmlc_kernel_abi::{Staging, TOKEN_BYTES};

const MISFIT: &str = "its workspace does not fit its operands";

/// Those of one platform's programs: at most one for each call that has been in flight at once.
#[derive(Default)]
pub(crate) struct Workspaces(Mutex<State>);

#[derive(Default)]
struct State {
    idle: Vec<MmapMut>,
    /// Those of calls that are between two kernels, by their token.
    lent: HashMap<u64, MmapMut>,
    tokens: u64,
}

impl Workspaces {
    /// Gives `kernel` all its buffers, whether they are the custom call's or lie in the workspace.
    pub fn run(
        &self,
        staging: &Staging,
        (inputs, outputs): (&[&[u8]], &mut [KernelOutput<'_>]),
        kernel: impl FnOnce(&[&[u8]], &mut [KernelOutput<'_>]) -> Result<(), String>,
    ) -> Result<(), String> {
        let [outputs @ .., KernelOutput::Fresh(next)] = outputs else { return Err(MISFIT.into()) };
        let (token, mut memory) = match staging.is_first {
            true => self.lend(staging.bytes)?,
            false => {
                let token = inputs.last().and_then(|&it| it.try_into().ok()).ok_or(MISFIT)?;
                let token = u64::from_ne_bytes(token);
                (token, self.state().lent.remove(&token).ok_or(MISFIT)?)
            }
        };
        next.get_mut(..TOKEN_BYTES).ok_or(MISFIT)?.write_copy_of_slice(&token.to_ne_bytes());
        let (inputs, mut outputs) = divide(staging, &mut memory, inputs, outputs).ok_or(MISFIT)?;
        kernel(&inputs, &mut outputs)?;
        match staging.is_last {
            true => self.state().idle.push(memory),
            false => drop(self.state().lent.insert(token, memory)),
        }
        Ok(())
    }

    /// One that is too small makes way for a new one.
    fn lend(&self, bytes: usize) -> Result<(u64, MmapMut), String> {
        let mut state = self.state();
        state.tokens += 1;
        let fitting = state.idle.iter().rposition(|it| it.len() >= bytes);
        let (token, kept) = (
            state.tokens,
            fitting.or(state.idle.len().checked_sub(1)).map(|at| state.idle.remove(at)),
        );
        drop(state);
        if let Some(memory) = kept.filter(|it| it.len() >= bytes) {
            return Ok((token, memory));
        }
        let memory = MmapMut::map_anon(bytes)
            .map_err(|_| zmlc_shape::Error::OutOfMemory { bytes }.to_string())?;
        // A system that refuses the advice has only small pages.
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok((token, memory))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A kernel's inputs, after its description, and its outputs. `None` if an output overlaps any other part.
fn divide<'a>(
    staging: &Staging,
    mut rest: &'a mut [u8],
    inputs: &[&'a [u8]],
    outputs: &'a mut [KernelOutput<'_>],
) -> Option<(Vec<&'a [u8]>, Vec<KernelOutput<'a>>)> {
    let mut ranges = Vec::from_iter(staging.outputs.iter().flatten());
    ranges.sort_by_key(|range| range.start);
    // Each with its start.
    let (mut gaps, mut parts, mut end) = (Vec::<(usize, &[u8])>::new(), Vec::new(), 0);
    for range in ranges {
        gaps.push((end, rest.split_off_mut(..range.start.checked_sub(end)?)?));
        parts.push((range.start, rest.split_off_mut(..range.len())?));
        end = range.start + range.len();
    }
    gaps.push((end, rest));

    let (mut inputs, mut outputs) = (inputs.iter().copied(), outputs.iter_mut());
    let input = |place: &Option<Range<usize>>| {
        let Some(range) = place else { return inputs.next() };
        let &(start, gap) = gaps.iter().rfind(|gap| gap.0 <= range.start)?;
        gap.get(range.start - start..)?.get(..range.len())
    };
    let output = |place: &Option<Range<usize>>| {
        Some(match place {
            Some(range) => {
                let at = parts.iter().position(|part| part.0 == range.start)?;
                KernelOutput::InPlace(parts.swap_remove(at).1)
            }
            None => match outputs.next()? {
                KernelOutput::Fresh(bytes) => KernelOutput::Fresh(bytes),
                KernelOutput::InPlace(bytes) => KernelOutput::InPlace(bytes),
            },
        })
    };
    let inputs = [&None].into_iter().chain(&staging.inputs).map(input).collect::<Option<_>>()?;
    Some((inputs, staging.outputs.iter().map(output).collect::<Option<_>>()?))
}
