//! Running any chain of views, elementwise ops and a last reduction in one pass over memory.
//!
//! A nest is cut into tiles that fit the first-level cache. Each instruction is one tight loop over a tile, so
//! choosing the next costs little, and only the reads and the last result touch the arrays.

mod arithmetic;
mod machine;
mod moves;
mod steps;
mod tiling;

use std::ops::Range;

use zmlc_kernel_abi::{Access, Byte, Element, Fold, Instruction, MapCall, Nest, Walk};

use self::{machine::Machine, tiling::Tiling};
use crate::{
    Cpu, Floats, Misfit, Out, OutBytes, fits,
    output::Room,
    panel::part,
    scratch::{Scratch, Use},
    simd::{Integers, dispatch_floats},
};

/// The elements of one operand of a map.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Elements<'a> {
    Floats(Floats<'a>),
    Unsigned(&'a [u8]),
    Signed(&'a [i8]),
    Bools(&'a [u8]),
}

impl<'a> Elements<'a> {
    /// Views bytes, which must be aligned for the type.
    pub fn new(element: Element, bytes: &'a [u8]) -> Result<Elements<'a>, Misfit> {
        Ok(match element {
            Element::Float(float) => Elements::Floats(Floats::new(float, bytes)?),
            Element::Byte(Byte::U8) | Element::Index => Elements::Unsigned(bytes),
            Element::Byte(Byte::I8) => Elements::Signed(bytemuck::cast_slice(bytes)),
            Element::Bool => Elements::Bools(bytes),
        })
    }

    fn len(self) -> usize {
        match self {
            Elements::Floats(floats) => floats.len(),
            Elements::Unsigned(bytes) | Elements::Bools(bytes) => bytes.len(),
            Elements::Signed(bytes) => bytes.len(),
        }
    }
}

impl Cpu {
    /// Every access is checked against its array. That no two turns write one element, unless they are folded, is
    /// the compiler's promise: a description is part of a program, and is trusted as its machine code is.
    pub fn map<'a>(
        &self,
        call: &MapCall,
        operands: &[Elements<'_>],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let out = out.into();
        self.map_to(call, operands, out.len(), Target::Floats(out))
    }

    /// Likewise without a fold, storing the low byte of each value.
    pub fn map_to_bytes(
        &self,
        call: &MapCall,
        operands: &[Elements<'_>],
        out: OutBytes<'_>,
    ) -> Result<(), Misfit> {
        let len = out.0.len();
        fits(call.fold.is_none(), "output")?;
        self.map_to(call, operands, len, Target::Bytes(Room::new(out, len, 1)?))
    }

    fn map_to(
        &self,
        call: &MapCall,
        operands: &[Elements<'_>],
        len: usize,
        out: Target<'_>,
    ) -> Result<(), Misfit> {
        check_all(call, operands, len)?;
        dispatch_floats!(self.level, |s| run(s, self, call, operands, (out, len)));
        Ok(())
    }
}

enum Target<'a> {
    Floats(Out<'a>),
    Bytes(Room<'a>),
}

/// Whether it fits these operands and an output of this length.
pub(crate) fn check_all(
    call: &MapCall,
    operands: &[Elements<'_>],
    len: usize,
) -> Result<(), Misfit> {
    call.nests.iter().try_for_each(|nest| check(nest, operands, len))?;
    let turns = call.nests.iter().map(Nest::turns).fold(0, usize::saturating_add);
    fits(turns == len || call.fold.is_some() && turns > 0, "output")
}

fn check(nest: &Nest, operands: &[Elements<'_>], out: usize) -> Result<(), Misfit> {
    let Nest { sizes, code, .. } = nest;
    fits(sizes.len() >= 2 && (1..1 << 60).contains(&nest.turns()) && !code.is_empty(), "layout")?;
    let is_within = |access: &Access, len: usize| {
        let has_turns = |(walk, &turns): (&Walk, _)| match walk {
            Walk::Table(offsets) => offsets.len() == turns,
            Walk::Stride(_) => true,
        };
        let [first, last] = access.span(sizes);
        access.walks.len() == sizes.len()
            && access.walks.iter().zip(sizes).all(has_turns)
            && first >= 0
            && last < len as i64
    };
    fits(is_within(&nest.out, out), "output")?;
    code.iter().enumerate().try_for_each(|(at, instruction)| match instruction {
        Instruction::Read(operand, access) => {
            let operand = operands.get(usize::from(*operand));
            fits(operand.is_some_and(|it| is_within(access, it.len())), "input")
        }
        Instruction::Take(_) => Err(Misfit("code")),
        _ => fits(instruction.operands().iter().all(|&it| usize::from(it) < at), "code"),
    })
}

fn run<S: Integers>(
    s: S,
    cpu: &Cpu,
    call: &MapCall,
    operands: &[Elements<'_>],
    (out, len): (Target<'_>, usize),
) {
    let tilings = Vec::from_iter(call.nests.iter().map(|it| Tiling::new(it, call.fold.is_some())));
    // Where several units have a share in one result, they leave it in a slot of their own.
    let shared = call.fold.filter(|_| !matches!(&tilings[..], [it] if it.owns(len)));
    // Each nest's first slot.
    let (mut firsts, mut end) = (Vec::new(), 0);
    for tiling in &tilings {
        firsts.push(end);
        end += tiling.units() * tiling.slot();
    }
    let mut scratch = Scratch::take(Use::Job);
    let slots: &mut [f32] = scratch.slice(if shared.is_some() { end } else { 0 });
    let room = Out::from(&mut *slots);
    let work = call.nests.iter().map(|it| it.turns().saturating_mul(8 * it.code.len()));
    // A task takes the same part of every nest. Nests often share their rows, which then stay with one thread.
    let tasks =
        tilings.iter().map(Tiling::tasks).fold(1, usize::max).next_multiple_of(cpu.pool.threads());
    cpu.pool.for_each(tasks, work.fold(0, usize::saturating_add), |task| {
        let mut scratch = Scratch::take(Use::Map);
        for (tiling, &first) in tilings.iter().zip(&firsts) {
            let units = part(tiling.units(), tasks, task);
            if units.is_empty() {
                continue;
            }
            let mut machine = Machine::new(tiling, operands, &mut scratch);
            // SAFETY: the nest was checked, and no other task has these units.
            unsafe {
                match (call.fold, &out) {
                    (None, _) | (_, Target::Bytes(_)) => machine.map(s, units, &out),
                    (Some(fold), Target::Floats(out)) => match shared {
                        None => machine.fold(s, fold, units, (out, None)),
                        Some(_) => machine.fold(s, fold, units, (&room, Some(first))),
                    },
                }
            }
        }
    });
    if let (Some(fold), Target::Floats(out)) = (shared, out) {
        gather(fold, &tilings, slots, out.zeroed());
    }
}

/// Makes any rows of a map's result, for the kernel that reads them.
pub(crate) struct RowMaker<'a> {
    tilings: Vec<Tiling<'a>>,
    operands: &'a [Elements<'a>],
    width: usize,
}

impl<'a> RowMaker<'a> {
    /// The map must [make rows](MapCall::makes_rows) of this width.
    pub fn new(call: &'a MapCall, operands: &'a [Elements<'a>], width: usize) -> RowMaker<'a> {
        let tilings = call.nests.iter().map(|it| Tiling::new(it, false)).collect();
        RowMaker { tilings, operands, width }
    }

    /// # Safety
    /// The map must have been checked, and its result must have these rows.
    pub unsafe fn make<S: Integers>(&self, s: S, rows: Range<usize>, to: &mut [f32]) {
        assert!(to.len() == rows.len() * self.width);
        let (mut scratch, whole) =
            (Scratch::take(Use::Map), to.as_mut_ptr().wrapping_sub(rows.start * self.width));
        for tiling in &self.tilings {
            // SAFETY: the caller's promise, and the nest writes only within the rows that it is asked for.
            unsafe {
                Machine::new(tiling, self.operands, &mut scratch).rows(s, rows.clone(), whole)
            };
        }
    }
}

/// Folds the units' slots into the output, in an order that does not depend on the threads.
fn gather(fold: Fold, tilings: &[Tiling<'_>], mut slots: &[f32], out: &mut [f32]) {
    out.fill(arithmetic::identity(fold));
    for tiling in tilings {
        let (access, mut tile) = (&tiling.nest.out, tiling.tile(0));
        let [.., down, across] = &access.walks[..] else { continue };
        for unit in 0..tiling.units() {
            tiling.seek(&mut tile, tiling.tiles(unit).start);
            let ([rows, columns], outer) = (tiling.results(&tile), tile.outer(access));
            let [top, left] = tile.corner();
            for (row, values) in slots.chunks(columns).take(rows).enumerate() {
                let at = |column| (outer + down.at(top + row) + across.at(left + column)) as usize;
                if (fold, across) == (Fold::Sum, &Walk::UNIT) {
                    out[at(0)..].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                    continue;
                }
                for (column, &value) in values.iter().enumerate() {
                    out[at(column)] = arithmetic::fold_two(fold, out[at(column)], value);
                }
            }
            slots = &slots[tiling.slot()..];
        }
    }
}
