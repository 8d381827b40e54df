//! Running a nest's instructions on one tile after another.

use std::ops::Range;

use zmlc_kernel_abi::{Access, Fold, Instruction, Walk};

use super::{
    Elements, Target,
    arithmetic::{self, Rows},
    moves::{self, Window},
    steps::{Affine, Work},
    tiling::{TILE, Tile, Tiling},
};
use crate::{
    Floats, Out,
    scratch::Scratch,
    simd::{Integers, Simd, WIDEST},
};

/// From one register to the next. Were it a power of two, they would share the sets of the cache.
const REGISTER: usize = TILE + WIDEST;

/// A window's offset, corner and sides.
type Source = (i64, [usize; 2], [usize; 2]);

pub(super) struct Machine<'a> {
    tiling: &'a Tiling<'a>,
    operands: &'a [Elements<'a>],
    /// Those of the instructions, and one for a fold's running results.
    registers: &'a mut [f32],
    /// For each instruction, where its value lies.
    values: Vec<Rows>,
    /// For each, what its register was last filled from. A value that is the same for many tiles is filled once.
    held: Vec<Option<Source>>,
}

impl<'a> Machine<'a> {
    pub fn new(
        tiling: &'a Tiling<'a>,
        operands: &'a [Elements<'a>],
        scratch: &'a mut Scratch,
    ) -> Machine<'a> {
        let count = tiling.nest.code.len();
        let (values, held) = (vec![Rows::NOWHERE; count], vec![None; count]);
        Machine { tiling, operands, registers: scratch.slice((count + 1) * REGISTER), values, held }
    }

    /// # Safety
    /// The nest must have been checked against the operands and `out`, where nothing else may use these units' elements.
    pub unsafe fn map<S: Integers>(&mut self, s: S, units: Range<usize>, out: &Target<'_>) {
        let (access, mut tile) = (&self.tiling.nest.out, self.tiling.tile(units.start));
        for _ in units {
            let window = Window::new(access, &tile, tile.sides);
            let direct =
                if let Target::Floats(out) = out { window.rows(out.start()) } else { None };
            // SAFETY: the caller's promise.
            unsafe {
                let value = self.evaluate(s, &tile, direct);
                match out {
                    _ if direct == Some(value) => {}
                    Target::Floats(out) => moves::store(s, value, &window, out.start()),
                    Target::Bytes(out) => moves::store_bytes(s, value, &window, out.0),
                }
            }
            self.tiling.advance(&mut tile);
        }
    }

    /// Computes some rows of a nest that [makes rows](zmlc_kernel_abi::MapCall::makes_rows), of a result that would start at `whole`.
    ///
    /// # Safety
    /// The nest must have been checked against the operands, and those rows must be there, where nothing else may use them.
    pub unsafe fn rows<S: Integers>(&mut self, s: S, mut rows: Range<usize>, whole: *mut f32) {
        let (tiling, mut tile) = (self.tiling, self.tiling.tile(0));
        let (access, width) = (&tiling.nest.out, tiling.nest.sizes[tiling.nest.sizes.len() - 1]);
        while !rows.is_empty() {
            for column in (0..width).step_by(tiling.sides[1]) {
                tiling.place(&mut tile, [rows.start, column], rows.len());
                let to =
                    Window::new(access, &tile, tile.sides).rows(whole).expect("its rows are runs");
                // SAFETY: the caller's promise.
                unsafe {
                    let value = self.evaluate(s, &tile, Some(to));
                    if value != to {
                        arithmetic::copy(s, value, to, tile.sides);
                    }
                }
            }
            rows.start += tile.sides[0];
        }
    }

    /// The results go where the nest says, or with `slots` to a slot for each unit, counted from there.
    ///
    /// # Safety
    /// As for [`map`](Self::map), and `out` must have any such slots.
    pub unsafe fn fold<S: Integers>(
        &mut self,
        s: S,
        fold: Fold,
        units: Range<usize>,
        (out, slots): (&Out<'_>, Option<usize>),
    ) {
        let (tiling, totals) = (self.tiling, self.register(self.values.len()));
        let (access, mut tile) = (&tiling.nest.out, tiling.tile(tiling.tiles(units.start).start));
        for unit in units {
            let results = tiling.results(&tile);
            let full =
                [0, 1].map(|it| if tiling.folds[it] { tiling.sides[it] } else { results[it] });
            let window = Window::new(access, &tile, results);
            // SAFETY: the caller's promise, and a register holds any tile.
            unsafe {
                arithmetic::fill(s, arithmetic::identity(fold), totals, full);
                for _ in tiling.tiles(unit) {
                    let value = self.evaluate(s, &tile, None);
                    arithmetic::accumulate(s, fold, value, totals, tile.sides);
                    tiling.advance(&mut tile);
                }
                arithmetic::collapse(s, fold, totals, full, tiling.folds);
                match slots {
                    None => moves::store(s, totals, &window, out.start()),
                    Some(first) => {
                        let start = out.start().add(first + unit * tiling.slot());
                        let slot = Rows { start, stride: results[1] as isize, step: 1 };
                        arithmetic::copy(s, totals, slot, results);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn register(&mut self, index: usize) -> Rows {
        assert!((index + 1) * REGISTER <= self.registers.len());
        let start = self.registers.as_mut_ptr().wrapping_add(index * REGISTER);
        Rows { start, stride: self.tiling.sides[1].next_multiple_of(WIDEST) as isize, step: 1 }
    }

    /// Gives where the tile's value lies, which is `direct` if it had to be computed.
    ///
    /// # Safety
    /// The nest must have been checked, and `direct` must have room for the tile.
    #[inline(always)]
    unsafe fn evaluate<S: Integers>(&mut self, s: S, tile: &Tile, direct: Option<Rows>) -> Rows {
        let (code, sides) = (&self.tiling.nest.code, tile.sides);
        for (at, instruction) in code.iter().enumerate() {
            let direct = direct.filter(|_| at + 1 == code.len());
            let to = direct.unwrap_or_else(|| self.register(self.tiling.steps[at].register));
            let value = |index: u8| self.values[usize::from(index)];
            match self.tiling.steps[at].work {
                Work::Plain => {}
                Work::Joined => continue,
                Work::Affine(Affine { operands, limits }) => {
                    let from = std::array::from_fn(|slot| {
                        operands[slot].map_or(Rows::neutral(slot), value)
                    });
                    // SAFETY: as below.
                    unsafe { arithmetic::affine(s, (from, limits), to, sides) };
                    self.values[at] = to;
                    continue;
                }
            }
            // SAFETY: the caller's promise. Earlier values cover the tile, and a register holds any.
            self.values[at] = unsafe {
                match *instruction {
                    Instruction::Take(_) => unreachable!("a map that was checked has none"),
                    Instruction::Read(operand, ref access) => {
                        self.read(s, (at, operand, access), tile, direct)
                    }
                    Instruction::Number(bits) => {
                        let step = usize::from(at + 1 == code.len());
                        let row = Rows {
                            stride: 0,
                            step,
                            ..self.register(self.tiling.steps[at].register)
                        };
                        if self.held[at].replace(Default::default()).is_none() {
                            let sides = [1, if step == 0 { WIDEST } else { self.tiling.sides[1] }];
                            arithmetic::fill(s, f32::from_bits(bits), row, sides);
                        }
                        row
                    }
                    Instruction::Unary(function, x) => {
                        arithmetic::unary(s, function, value(x), to, sides);
                        to
                    }
                    Instruction::Binary(function, pair) => {
                        arithmetic::binary(s, function, pair.map(value), to, sides);
                        to
                    }
                    Instruction::Select(three) => {
                        arithmetic::select(s, three.map(value), to, sides);
                        to
                    }
                }
            };
        }
        self.values[code.len() - 1]
    }

    /// Rows of f32 are used where they lie. Anything else is copied into such rows.
    ///
    /// # Safety
    /// As for [`evaluate`](Self::evaluate).
    #[inline(always)]
    unsafe fn read<S: Simd>(
        &mut self,
        s: S,
        (at, operand, access): (usize, u8, &Access),
        tile: &Tile,
        direct: Option<Rows>,
    ) -> Rows {
        let (elements, mut window) =
            (self.operands[usize::from(operand)], Window::new(access, tile, tile.sides));
        if let Elements::Floats(Floats::F32(floats)) = elements
            && let Some(rows) = window.rows(floats.as_ptr().cast_mut())
        {
            return rows;
        }
        let mut to = self.register(self.tiling.steps[at].register);
        if *window.walks[1] == Walk::STILL && at + 1 < self.values.len() {
            (window.corner[1], window.sides[1], to.stride, to.step) =
                (0, WIDEST, WIDEST as isize, 0);
        }
        if *window.walks[0] == Walk::STILL {
            (window.corner[0], window.sides[0], to.stride) = (0, 1, 0);
        } else if let Some(direct) = direct {
            (to, self.held[at]) = (direct, None);
        }
        let source = (window.outer, window.corner, window.sides);
        if self.held[at].replace(source) != Some(source) {
            // SAFETY: the caller's promise, and a register holds any tile.
            unsafe { moves::load(s, elements, &window, to) };
        }
        to
    }
}
