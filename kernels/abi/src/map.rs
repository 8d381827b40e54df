//! Loops over arrays, for any chain of views, elementwise ops and one last reduction. All are since version 6.

#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::{Activation, Byte, Float};

/// Takes an operand for each of `operands`, and fills one dense f32 output.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MapCall {
    pub operands: Vec<Element>,
    /// How the values for one element of the output are combined. Without it, each element gets just one.
    pub fold: Option<Fold>,
    pub nests: Vec<Nest>,
}

/// What an operand holds. It is read as f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    Float(Float),
    Byte(Byte),
    /// 0 or 1.
    Bool,
    /// The i32 indices of a [`Take`].
    Index,
}

/// The greatest and the least are NaN if any value is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Fold {
    Sum,
    Max,
    Min,
}

/// Nested loops, which compute one value in each turn.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nest {
    /// The turns of each loop, of which there are at least two. The last two are the rows and the columns of a tile.
    pub sizes: Vec<usize>,
    /// Where the value goes.
    pub out: Access,
    /// Each takes earlier ones by their index, and the last is the value.
    pub code: Vec<Instruction>,
}

/// An element for each turn of a nest: `start` plus an offset for each loop.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Access {
    pub start: i64,
    pub walks: Vec<Walk>,
}

/// The offsets of one loop's turns. The first is 0.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Walk {
    Stride(i64),
    Table(Vec<i64>),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Instruction {
    /// From the operand with this index.
    Read(u8, Access),
    /// The bits of an f32.
    Number(u32),
    Unary(UnaryInstruction, u8),
    Binary(BinaryInstruction, [u8; 2]),
    /// The second where the first is 1, and the third where it is 0.
    Select([u8; 3]),
    /// Only in a [sized](crate::SizedCall) call.
    Take(Box<Take>),
}

/// Reads `operand` at `access`, plus `stride` times the index that lies at `place`. That moves along one loop at most.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Take {
    pub operand: u8,
    pub access: Access,
    pub indices: u8,
    pub place: Access,
    pub stride: usize,
    /// An index is kept below this.
    pub rows: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum UnaryInstruction {
    Abs,
    Sqrt,
    Exp,
    Tanh,
    Floor,
    /// To the nearest whole number, and to an even one from halfway.
    Round,
    Activation(Activation),
}

/// Comparisons give 1 or 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BinaryInstruction {
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
    Less,
    LessOrEqual,
    Equal,
    /// The first as a whole number, plus the second, within these limits. NaN becomes 0.
    Quantize(i16, i16),
}

impl MapCall {
    /// Whether each nest's last loop is a run within a row of this width, and its other loops go through all rows in order.
    pub fn makes_rows(&self, width: usize) -> bool {
        let rows = |nest: &Nest| {
            let (&columns, sizes) = nest.sizes.split_last()?;
            let (last, walks) = nest.out.walks.split_last()?;
            let end = usize::try_from(nest.out.start).ok()?.checked_add(columns)?;
            (*last == Walk::UNIT && end <= width && matches!(walks.last()?, Walk::Stride(_)))
                .then_some(())?;
            sizes.iter().zip(walks).try_rfold(width, |stride, (&size, walk)| {
                (size == 1 || *walk == Walk::Stride(stride.try_into().ok()?)).then_some(())?;
                stride.checked_mul(size)
            })
        };
        let len = self.nests.iter().map(Nest::turns).fold(0, usize::saturating_add);
        self.fold.is_none() && self.nests.iter().all(|nest| rows(nest) == Some(len))
    }
}

impl Walk {
    /// Along a loop that stays on one element.
    pub const STILL: Walk = Walk::Stride(0);
    /// Along one that takes neighbours.
    pub const UNIT: Walk = Walk::Stride(1);

    /// The one with these offsets.
    pub fn of(offsets: Vec<i64>) -> Walk {
        let stride = offsets.get(1).copied().unwrap_or(0);
        match (0..).zip(&offsets).all(|(turn, &offset)| offset == turn * stride) {
            true => Walk::Stride(stride),
            false => Walk::Table(offsets),
        }
    }

    #[inline(always)]
    pub fn at(&self, turn: usize) -> i64 {
        match self {
            Walk::Stride(stride) => stride * turn as i64,
            Walk::Table(offsets) => offsets[turn],
        }
    }

    /// The least and the greatest offset of so many turns.
    pub fn span(&self, turns: usize) -> [i64; 2] {
        let widen = |[low, high]: [i64; 2], &offset: &i64| [low.min(offset), high.max(offset)];
        match self {
            Walk::Stride(stride) => widen([0; 2], &stride.saturating_mul(turns as i64 - 1)),
            Walk::Table(offsets) => offsets.iter().fold([0; 2], widen),
        }
    }
}

impl Access {
    /// The first and the last element that loops of these sizes reach.
    pub fn span(&self, sizes: &[usize]) -> [i64; 2] {
        let spans = self.walks.iter().zip(sizes).map(|(walk, &turns)| walk.span(turns));
        spans.fold([self.start; 2], |[a, b], [c, d]| [a.saturating_add(c), b.saturating_add(d)])
    }
}

impl Nest {
    /// The turns of its innermost loop.
    pub fn turns(&self) -> usize {
        self.sizes.iter().copied().fold(1, usize::saturating_mul)
    }

    /// That of the output, then those of the reads.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        let reads = self.code.iter().flat_map(|it| match it {
            Instruction::Read(_, access) => [Some(access), None],
            Instruction::Take(take) => [Some(&take.access), Some(&take.place)],
            _ => [None; 2],
        });
        [&self.out].into_iter().chain(reads.flatten())
    }

    /// Likewise.
    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let reads = self.code.iter_mut().flat_map(|it| match it {
            Instruction::Read(_, access) => [Some(access), None],
            Instruction::Take(take) => [Some(&mut take.access), Some(&mut take.place)],
            _ => [None, None],
        });
        [&mut self.out].into_iter().chain(reads.flatten())
    }
}

impl Instruction {
    /// The instructions whose values it takes.
    pub fn operands(&self) -> &[u8] {
        match self {
            Instruction::Read(..) | Instruction::Number(_) | Instruction::Take(_) => &[],
            Instruction::Unary(_, operand) => std::slice::from_ref(operand),
            Instruction::Binary(_, operands) => operands,
            Instruction::Select(operands) => operands,
        }
    }
}
