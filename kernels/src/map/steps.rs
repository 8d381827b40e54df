//! A nest's code as the machine runs it: with the usual chain of a norm as one step, and a register for each value.

use zmlc_kernel_abi::{BinaryInstruction, Instruction, UnaryInstruction};

use crate::Activation;

/// `(x - a) * b + c` within some limits, of which any part may be missing. Each rounds as it would alone.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    /// The instructions that give `x`, `a`, `b` and `c`.
    pub operands: [Option<u8>; 4],
    pub limits: Option<[f32; 2]>,
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    /// What its instruction says.
    Plain,
    /// None, since a later step does it.
    Joined,
    Affine(Affine),
}

/// What becomes of one instruction.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub work: Work,
    pub register: usize,
}

pub(super) fn steps(code: &[Instruction]) -> Vec<Step> {
    let mut steps =
        Vec::from_iter((0..code.len()).map(|register| Step { work: Work::Plain, register }));
    let mut uses = [0u16; 256];
    code.iter().flat_map(Instruction::operands).for_each(|&it| uses[usize::from(it)] += 1);
    for last in (0..code.len()).rev() {
        if matches!(steps[last].work, Work::Plain) {
            join(code, &uses, &mut steps, last);
        }
    }

    // What is read keeps its register, since it may serve many tiles. What is computed takes one that is free
    // again, so that all stay in the first-level cache.
    let operands = |at: usize, work: Work| {
        let (plain, joined) = match work {
            Work::Plain => (code[at].operands(), [None; 4]),
            Work::Joined => (&[][..], [None; 4]),
            Work::Affine(it) => (&[][..], it.operands),
        };
        plain.iter().copied().chain(joined.into_iter().flatten()).map(usize::from)
    };
    let (mut last, mut free) = ([usize::MAX; 256], Vec::new());
    for (at, step) in steps.iter().enumerate() {
        operands(at, step.work).for_each(|it| last[it] = at);
    }
    for at in 0..steps.len() {
        for operand in operands(at, steps[at].work) {
            if last[operand] == at && !code[operand].operands().is_empty() {
                free.push(steps[operand].register);
                last[operand] = usize::MAX;
            }
        }
        if operands(at, steps[at].work).next().is_some() {
            steps[at].register = free.pop().unwrap_or(at);
        }
    }
    steps
}

/// Makes one step of the chain that ends at `last`, if that has several parts.
fn join(code: &[Instruction], uses: &[u16; 256], steps: &mut [Step], last: usize) {
    use BinaryInstruction::{Add, Multiply, Subtract};
    let (mut affine, mut at) = (Affine { operands: [None; 4], limits: None }, last);
    let is_inner = |at: usize| uses[at] == 1 && !code[at].operands().is_empty();
    let mut parts = Vec::new();
    if let Instruction::Unary(UnaryInstruction::Activation(activation), x) = code[at] {
        affine.limits = match activation {
            Activation::Relu => Some([0.0, f32::INFINITY]),
            Activation::Clamp(low, high) => Some([low, high].map(f32::from_bits)),
            _ => return,
        };
        parts.push(std::mem::replace(&mut at, x.into()));
    }
    for (slot, wanted) in [(3, Add), (2, Multiply), (1, Subtract)] {
        if let Instruction::Binary(function, [x, other]) = code[at]
            && function == wanted
            && (at == last || is_inner(at))
        {
            let swaps = function != Subtract && !is_inner(x.into()) && is_inner(other.into());
            let [x, other] = if swaps { [other, x] } else { [x, other] };
            affine.operands[slot] = Some(other);
            parts.push(std::mem::replace(&mut at, x.into()));
        }
    }
    if let [_, inner @ ..] = &parts[..]
        && !inner.is_empty()
    {
        affine.operands[0] = Some(at as u8);
        inner.iter().for_each(|&it| steps[it].work = Work::Joined);
        steps[last].work = Work::Affine(affine);
    }
}
