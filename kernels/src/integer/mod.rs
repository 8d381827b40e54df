//! Exact products of 8-bit integers.
//!
//! Inputs become unsigned and weights signed, as VNNI multiplies them, or both signed for Arm's `sdot`.
//! With either that is all. Without, two products are added in 16 bits, which they can overflow, so:
//!
//! - Each input is limited to 129 values around its zero point, which no weights can overflow. What
//!   is cut off the few outliers is multiplied apart.
//! - Where the norms of a span's inputs and weights prove that its sums fit 16 bits, they stay in
//!   16 bits to the span's end. That takes two instructions for each vector of products, not three.

mod finish;
mod pack;
mod quantize;
#[cfg(test)]
mod tests;
mod tile;
mod tokens;

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range};

use zmlc_kernel_abi::{Byte, IntegerMatrices};

use self::{finish::Columns, pack::Panel, tile::Sums, tokens::Tokens};
pub use self::{finish::Rescale, quantize::Quantize, tokens::IntegerInput};
use crate::{
    Cpu, Misfit, fits,
    panel::{cuts, part},
    prefetch,
    scratch::{Scratch, Use},
    simd::{Integers, dispatch, vectorized},
    volume,
};

/// The terms in a span.
const SPAN: usize = 64;
/// The lines in a span. A line has four terms of each of a panel's columns.
const LINES: usize = SPAN / 4;
/// The most columns in a panel.
const WIDTH: usize = 64;
/// The most tokens in one task.
const BAND: usize = 96;

/// One output of [`Cpu::multiply_integers`]. A vector has a value for each output, or one for all.
#[derive(Debug, Clone, Copy)]
pub struct IntegerBranch<'a> {
    /// Of each matrix.
    pub outputs: usize,
    /// What [`Cpu::pack_integers`] made.
    pub packed: &'a [i32],
    /// The type that it was made from, and a vector of zero points of that type.
    pub zeros: (Byte, &'a [u8]),
    /// A vector to add to the sums.
    pub offsets: Option<&'a [i32]>,
    /// Without it, the result is the i32 sums.
    pub rescale: Option<Rescale<'a>>,
}

/// Room for results, of which each task writes its own part.
struct Room<'a>(*mut u8, PhantomData<&'a mut [u8]>);

// SAFETY: tasks write parts that do not overlap.
unsafe impl Sync for Room<'_> {}

impl IntegerBranch<'_> {
    /// The bytes of one result.
    fn size(&self) -> usize {
        if self.rescale.is_some_and(|it| it.quantize.is_some()) { 1 } else { 4 }
    }

    fn check<'a>(
        &self,
        [batch, tokens, depth]: [usize; 3],
        out: &'a mut [MaybeUninit<u8>],
    ) -> Result<Room<'a>, Misfit> {
        let is_vector = |len: usize| len == 1 || len == self.outputs;
        let len = volume([batch, tokens, self.outputs]);
        let words = IntegerMatrices::packed_len([batch, self.outputs, depth]);
        fits(self.outputs > 0 && self.packed.len() == words, "matrix")?;
        fits(is_vector(self.zeros.1.len()), "zero point")?;
        fits(self.offsets.is_none_or(|it| is_vector(it.len())), "offset")?;
        if let Some(Rescale { scales, bias, residual, .. }) = self.rescale {
            fits(is_vector(scales.len()), "scale")?;
            fits(bias.is_none_or(|it| is_vector(it.len())), "bias")?;
            fits(residual.is_none_or(|it| it.len() == len), "residual")?;
        }
        fits(out.len() == volume([len, self.size()]), "output")?;
        fits(out.as_ptr().addr().is_multiple_of(self.size()), "alignment")?;
        Ok(Room(out.as_mut_ptr().cast(), PhantomData))
    }
}

impl Cpu {
    /// Multiplies an input by the matrices of each branch, each side less its zero point. `sizes` are
    /// the matrices of a branch, the tokens that meet each, and the terms in a sum. Sums wrap.
    pub fn multiply_integers(
        &self,
        sizes: [usize; 3],
        input: &IntegerInput<'_>,
        branches: Vec<(IntegerBranch<'_>, &mut [MaybeUninit<u8>])>,
    ) -> Result<(), Misfit> {
        dispatch!(self.level, |s| multiply(s, self, sizes, (input, has_dot(s)), branches))
    }
}

fn has_dot<S: Integers>(_: S) -> bool {
    S::DOT
}

/// `whole` leaves the inputs unlimited, for a level whose `dot` takes any.
fn multiply<S: Integers>(
    s: S,
    cpu: &Cpu,
    sizes @ [batch, count, depth]: [usize; 3],
    (input, whole): (&IntegerInput<'_>, bool),
    branches: Vec<(IntegerBranch<'_>, &mut [MaybeUninit<u8>])>,
) -> Result<(), Misfit> {
    input.check(sizes)?;
    fits(!branches.is_empty(), "list of outputs")?;
    let branches = branches.into_iter().map(|(it, out)| Ok((it, it.check(sizes, out)?)));
    let branches: Vec<(IntegerBranch<'_>, Room<'_>)> = branches.collect::<Result<_, _>>()?;
    let mut scratch = Scratch::take(Use::Job);
    let tokens = Tokens::new(s, cpu, (input, whole), [batch * count, depth], &mut scratch);

    let panels_of = |branch: &IntegerBranch<'_>| branch.outputs.div_ceil(S::PANEL);
    let panels: usize = branches.iter().map(|(branch, _)| panels_of(branch)).sum();
    let bands = count.div_ceil(BAND);
    let cuts = cuts(&cpu.pool, batch * bands, panels);
    let work = volume([batch, count, depth, panels, S::PANEL]);
    cpu.pool.for_each(batch * bands * cuts, work, |task| {
        let (matrix, band) = (task / cuts / bands, task / cuts % bands);
        let rows = matrix * count + band * BAND..matrix * count + count.min((band + 1) * BAND);
        let (wanted, mut first) = (part(panels, cuts, task % cuts), 0);
        for (branch, room) in &branches {
            let end = first + panels_of(branch);
            for index in wanted.start.max(first)..wanted.end.min(end) {
                let panel = Panel::of::<S>(branch, depth, [matrix, index - first]);
                let columns = (index - first) * S::PANEL;
                // SAFETY: no other task has both these rows and this panel of this branch.
                unsafe { run(s, (&tokens, rows.clone()), (&panel, columns), (branch, room)) };
            }
            first = end;
        }
    });
    Ok(())
}

/// Some tokens times the panel that starts at column `first`.
///
/// # Safety
/// The branch must have been checked, and nothing else may use that part of its room meanwhile.
unsafe fn run<S: Integers>(
    s: S,
    (tokens, mut rows): (&Tokens<'_>, Range<usize>),
    (panel, first): (&Panel<'_>, usize),
    (branch, room): (&IntegerBranch<'_>, &Room<'_>),
) {
    prefetch::note(panel.lines);
    let columns = vectorized!(s, Columns::new::<S>(branch, panel, tokens, first));
    let mut sums = Sums::default();
    while !rows.is_empty() {
        let height = tile::height(rows.len());
        let tile = rows.start..rows.start + height;
        sums.multiply(s, (tokens, tile.clone()), panel, &columns.touched(room, tile.start));
        // SAFETY: the caller's promise.
        vectorized!(s, unsafe { columns.finish(s, (tokens, tile), &mut sums, room) });
        rows.start += height;
    }
}
