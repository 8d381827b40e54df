//! Cutting a nest into tiles and units. Neither depends on the threads or the instruction set.
//!
//! A unit is one tile, or in a fold, a run of tiles that have the same results.

use std::ops::Range;

use zmlc_kernel_abi::{Access, Nest, Walk};

use super::steps::{Step, steps};
use crate::{panel::part, simd::WIDEST};

/// The most floats in a tile.
pub(super) const TILE: usize = 1024;
/// The side of a tile that has to be transposed.
const SQUARE: usize = 32;
/// The tiles in a task, if its code is short.
const TASK_TILES: usize = 8;
/// A fold with fewer tiles of results than this has its runs cut, so that threads can share it.
const ENOUGH_UNITS: usize = 16;
/// The most tiles that are summed in a row, which bounds the rounding.
const LONGEST_RUN: usize = 256;

pub(super) struct Tiling<'a> {
    pub nest: &'a Nest,
    /// The most rows and columns of a tile.
    pub sides: [usize; 2],
    /// Whether the rows are folded, and the columns.
    pub folds: [bool; 2],
    /// One for each instruction.
    pub steps: Vec<Step>,
    /// From the outermost: a loop, and its turns in one tile. Folded ones are last.
    order: Vec<[usize; 2]>,
    /// The tiles of results, the tiles that are folded into each, and the units that share those.
    counts: [usize; 3],
}

/// The first turn of each loop, and its rows and columns.
pub(super) struct Tile {
    turns: Vec<usize>,
    pub sides: [usize; 2],
}

impl Tile {
    /// Its first row and column.
    #[inline(always)]
    pub fn corner(&self) -> [usize; 2] {
        self.turns.last_chunk().copied().unwrap_or_default()
    }

    /// Where an access is, but for the rows and the columns.
    #[inline(always)]
    pub fn outer(&self, access: &Access) -> i64 {
        let outer = &self.turns[..self.turns.len() - 2];
        access.walks.iter().zip(outer).fold(access.start, |at, (walk, &turn)| at + walk.at(turn))
    }
}

impl<'a> Tiling<'a> {
    pub fn new(nest: &'a Nest, is_fold: bool) -> Tiling<'a> {
        let (rank, sizes) = (nest.sizes.len(), &nest.sizes);
        let is_turned = |it: &Access| matches!(it.walks[..], [.., Walk::UNIT, Walk::Stride(2..)]);
        let (height, width) = (sizes[rank - 2], sizes[rank - 1]);
        let widest = match nest.accesses().any(is_turned) {
            true => TILE / height.min(SQUARE).next_power_of_two(),
            false => TILE,
        };
        let columns = width.div_ceil(width.div_ceil(widest)).next_multiple_of(WIDEST).min(width);
        let rows = TILE / columns.next_multiple_of(WIDEST);
        // Transposing takes eight rows at a time.
        let sides = [height.min(if rows > 8 { rows / 8 * 8 } else { rows }), columns];

        let is_folded = |at: usize| is_fold && nest.out.walks[at] == Walk::STILL;
        let step = |at: usize| [at, (at + 2).checked_sub(rank).map_or(1, |side| sides[side])];
        let mut order = Vec::from_iter((0..rank).map(step));
        order.sort_by_key(|it| is_folded(it[0]));
        let [kept, folded] = [false, true].map(|which| {
            let own = order.iter().filter(|it| is_folded(it[0]) == which);
            own.map(|&[at, step]| sizes[at].div_ceil(step)).product::<usize>()
        });
        let parts = folded.div_ceil(if kept < ENOUGH_UNITS { 4 * TASK_TILES } else { LONGEST_RUN });
        let folds = [is_folded(rank - 2), is_folded(rank - 1)];
        Tiling {
            nest,
            sides,
            folds,
            steps: steps(&nest.code),
            order,
            counts: [kept, folded, parts],
        }
    }

    pub fn units(&self) -> usize {
        self.counts[0] * self.counts[2]
    }

    pub fn tasks(&self) -> usize {
        let steps = self.nest.turns().saturating_mul(self.nest.code.len().max(3));
        steps.div_ceil(3 * TASK_TILES * TILE).min(self.units())
    }

    /// The tiles of a unit.
    pub fn tiles(&self, unit: usize) -> Range<usize> {
        let [_, folded, parts] = self.counts;
        let (first, own) = (unit / parts * folded, part(folded, parts, unit % parts));
        first + own.start..first + own.end
    }

    /// Whether each of so many results of a fold comes from one unit, and from one place in it.
    pub fn owns(&self, results: usize) -> bool {
        let loops = self.nest.out.walks.iter().zip(&self.nest.sizes);
        let kept: usize = loops.filter(|it| *it.0 != Walk::STILL).map(|it| it.1).product();
        self.counts[2] == 1 && kept == results
    }

    /// The rows and columns that are left of a tile once it is folded.
    pub fn results(&self, tile: &Tile) -> [usize; 2] {
        [0, 1].map(|side| if self.folds[side] { 1 } else { tile.sides[side] })
    }

    /// The most results of a unit.
    pub fn slot(&self) -> usize {
        (0..2).filter(|&side| !self.folds[side]).map(|side| self.sides[side]).product()
    }

    pub fn tile(&self, index: usize) -> Tile {
        let mut tile = Tile { turns: vec![0; self.order.len()], sides: self.sides };
        self.seek(&mut tile, index);
        tile
    }

    pub fn seek(&self, tile: &mut Tile, mut index: usize) {
        for &[at, step] in self.order.iter().rev() {
            let count = self.nest.sizes[at].div_ceil(step);
            (tile.turns[at], index) = (index % count * step, index / count);
        }
        self.measure(tile);
    }

    /// Moves to a row, which is counted through all loops but the last, and takes no more than `most` of them.
    #[inline(always)]
    pub fn place(&self, tile: &mut Tile, [mut row, column]: [usize; 2], most: usize) {
        let last = self.order.len() - 1;
        for at in (1..last).rev() {
            (tile.turns[at], row) = (row % self.nest.sizes[at], row / self.nest.sizes[at]);
        }
        (tile.turns[0], tile.turns[last]) = (row, column);
        self.measure(tile);
        tile.sides[0] = tile.sides[0].min(most);
    }

    /// Moves on to the next tile, without dividing.
    #[inline(always)]
    pub fn advance(&self, tile: &mut Tile) {
        for &[at, step] in self.order.iter().rev() {
            tile.turns[at] += step;
            if tile.turns[at] < self.nest.sizes[at] {
                break;
            }
            tile.turns[at] = 0;
        }
        self.measure(tile);
    }

    #[inline(always)]
    fn measure(&self, tile: &mut Tile) {
        let (corner, sizes) = (tile.corner(), &self.nest.sizes[self.order.len() - 2..]);
        tile.sides = [0, 1].map(|side| self.sides[side].min(sizes[side] - corner[side]));
    }
}
