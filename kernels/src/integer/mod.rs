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
mod tail;
#[cfg(test)]
mod tests;
mod tile;
mod tokens;
mod windows;

use crate::{
    Cpu, Misfit, OutBytes, fits,
    output::Room,
    panel::{cuts, keeps_rows, part},
    prefetch,
    scratch::{Scratch, Use},
    simd::{Integers, amx::SIDE, dispatch, vectorized},
    volume,
};
use std::ops::Range;

use zmlc_kernel_abi::{Byte, IntegerMatrices};

pub(crate) use self::tail::Rows;
use self::{
    finish::Columns,
    pack::Panel,
    tile::{BLOCK, ROWS, Sums},
    tokens::{Source, Tokens},
};
pub use self::{
    finish::Rescale,
    quantize::Quantize,
    tail::{Scaling, Step, Tail},
    tokens::IntegerInput,
};

/// The terms in a span.
const SPAN: usize = 64;
/// The lines in a span. A line has four terms of each of a panel's columns.
const LINES: usize = SPAN / 4;
/// The most columns in a panel.
const WIDTH: usize = 64;
/// The most tokens in one task.
const BAND: usize = 96;
/// Up to this many weights stay in a core's second-level cache, so a task may take them all for few tokens.
const CACHED: usize = 640 << 10;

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

impl IntegerBranch<'_> {
    /// The bytes of one result.
    fn size(&self) -> usize {
        self.rescale.map_or(4, |it| it.tail.size())
    }

    /// Whether its signed weights have any zero point but 0.
    fn has_zeros(&self) -> bool {
        self.zeros.1.iter().any(|&it| it != if self.zeros.0 == Byte::U8 { 0x80 } else { 0 })
    }

    fn check<'a>(
        &self,
        [batch, tokens, depth]: [usize; 3],
        groups: usize,
        out: OutBytes<'a>,
    ) -> Result<Room<'a>, Misfit> {
        let is_vector = |len: usize| len == 1 || len == self.outputs;
        let len = volume([batch, tokens, self.outputs]);
        let words = IntegerMatrices::packed_len([batch * groups, self.outputs / groups, depth]);
        fits(self.outputs > 0 && self.packed.len() == words, "matrix")?;
        fits(is_vector(self.zeros.1.len()), "zero point")?;
        fits(self.offsets.is_none_or(|it| is_vector(it.len())), "offset")?;
        if let Some(Rescale { factors, scales, bias, tail }) = self.rescale {
            fits(volume([batch, tokens]).is_multiple_of(factors.len()), "scale")?;
            fits(is_vector(scales.len()), "scale")?;
            fits(bias.is_none_or(|it| is_vector(it.len())), "bias")?;
            tail.check(len)?;
        }
        Room::new(out, len, self.size())
    }
}

impl Cpu {
    /// Multiplies an input by the matrices of each branch, each side less its zero point. `sizes` are
    /// the matrices of a branch, the tokens that meet each, and the terms in a sum. Sums wrap.
    pub fn multiply_integers(
        &self,
        sizes: [usize; 3],
        input: &IntegerInput<'_>,
        branches: Vec<(IntegerBranch<'_>, OutBytes<'_>)>,
    ) -> Result<(), Misfit> {
        input.check(sizes)?;
        dispatch!(self.level, |s| {
            multiply(
                s,
                self,
                sizes,
                Source { input, windows: None, group: 0, whole: has_dot(s) },
                branches,
            )
        })
    }
}

fn has_dot<S: Integers>(_: S) -> bool {
    S::DOT
}

/// The source must have been checked.
fn multiply<S: Integers>(
    s: S,
    cpu: &Cpu,
    sizes @ [batch, count, depth]: [usize; 3],
    source: Source<'_>,
    branches: Vec<(IntegerBranch<'_>, OutBytes<'_>)>,
) -> Result<(), Misfit> {
    fits(!branches.is_empty(), "list of outputs")?;
    let branches = branches.into_iter().map(|(it, out)| Ok((it, it.check(sizes, 1, out)?)));
    let branches: Vec<(IntegerBranch<'_>, Room<'_>)> = branches.collect::<Result<_, _>>()?;
    let has_zeros = branches.iter().any(|it| it.0.has_zeros());
    let form = Tokens::form::<S>(source, [batch * count, depth], has_zeros);

    let panels_of = |branch: &IntegerBranch<'_>| branch.outputs.div_ceil(S::PANEL);
    let panels: usize = branches.iter().map(|(branch, _)| panels_of(branch)).sum();
    let work = volume([batch, count, depth, panels, S::PANEL]);
    // With enough bands for all threads, each task prepares its own tokens, and they stay in its cache.
    let share = count / cpu.pool.threads();
    let weights = panels * S::PANEL * depth;
    let is_apart = share >= 8 * if weights <= CACHED { ROWS } else { BAND }
        || keeps_rows(&cpu.pool, count, depth + panels * S::PANEL, weights / 2);
    // Bands are whole tiles, and come out even among the threads.
    let unit = if s.amx().is_some() { SIDE } else { ROWS };
    let (units, mut scratch) = (count.div_ceil(unit), Scratch::take(Use::Job));
    let bands = match is_apart {
        true => (share.div_ceil(BAND).max((share / BLOCK).min(4)) * cpu.pool.threads()).min(units),
        false => count.div_ceil(BAND),
    };
    let shared = form.in_place().or_else(|| (!is_apart).then(|| form.of_all(s, cpu, &mut scratch)));
    let cuts = if is_apart { 1 } else { cuts(&cpu.pool, batch * bands, panels) };
    cpu.pool.for_each(batch * bands * cuts, work, |task| {
        let (matrix, band) = (task / cuts / bands, task / cuts % bands);
        let (own, first) = (part(units, bands, band), matrix * count);
        let rows = first + own.start * unit..first + count.min(own.end * unit);
        let mut scratch = Scratch::take(Use::Task);
        let tokens = shared.unwrap_or_else(|| form.of_some(s, rows.clone(), &mut scratch));
        let (wanted, mut first) = (part(panels, cuts, task % cuts), 0);
        for (branch, room) in &branches {
            let end = first + panels_of(branch);
            for index in wanted.start.max(first)..wanted.end.min(end) {
                let panel =
                    Panel::of::<S>(branch.packed, [branch.outputs, depth], [matrix, index - first]);
                let columns = (index - first) * S::PANEL..branch.outputs;
                // SAFETY: no other task has both these rows and this panel of this branch.
                unsafe { run(s, (&tokens, rows.clone()), (&panel, columns), (branch, room)) };
            }
            first = end;
        }
    });
    Ok(())
}

/// Some tokens times the panel that has the first of these columns.
///
/// # Safety
/// The branch must have been checked, and nothing else may use that part of its room meanwhile.
unsafe fn run<S: Integers>(
    s: S,
    (tokens, mut rows): (&Tokens<'_>, Range<usize>),
    (panel, columns): (&Panel<'_>, Range<usize>),
    (branch, room): (&IntegerBranch<'_>, &Room<'_>),
) {
    prefetch::note(panel.lines);
    let columns = vectorized!(s, Columns::new::<S>(branch, panel, tokens, columns));
    let (mut scratch, wanted) = (Scratch::take(Use::Piece), (panel, columns.len()));
    let sums = scratch.slice(BLOCK * WIDTH).as_chunks_mut().0;
    while !rows.is_empty() {
        let block = rows.start..rows.end.min(rows.start + BLOCK);
        let in_blocks = |amx| Sums(sums).multiply_blocks::<S>(amx, (tokens, block.clone()), wanted);
        let mut row = block.start + s.amx().map_or(0, in_blocks);
        while row < block.end {
            let (tile, touched) =
                (row..row + tile::height(block.end - row), &columns.touched(room, row));
            Sums(&mut sums[row - block.start..]).multiply(
                s,
                (tokens, tile.clone()),
                wanted,
                touched,
            );
            row = tile.end;
        }
        rows.start = block.end;
        // SAFETY: the caller's promise.
        vectorized!(s, unsafe { columns.finish(s, (tokens, block), sums, room) });
    }
}
