//! The operations on sizes that vary. See `sizes` for what becomes of them.

use std::collections::BTreeSet;

use zmlc_runtime::{Size, shapes::Symbol};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum SizeOp {
    /// Gives it as an i64 scalar. In a bounded graph, it takes the value of each of its symbols.
    Value(Size),
    /// Fails the call if `slack` is negative. A bounded graph has none, nor the next two.
    Require { slack: Size, problem: &'static str },
    /// Gives a symbol the value of an i64 scalar. If it `is_limited`, a value above the symbol's most fails the call.
    Define { symbol: Symbol, is_limited: bool },
    /// Gives an i64 pair: the model's seed, and the number of the call.
    Seed,
    /// Passes on its first operand, and says which of its elements count. It then takes the value of each symbol.
    Within(Vec<Digit>),
}

/// A place in the offsets of an array's elements. An element counts only if `offset / stride % bound` is below `size`.
///
/// A reshape changes no offset, so digits outlast it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Digit {
    pub stride: usize,
    pub bound: usize,
    pub size: Size,
}

impl Digit {
    /// The distance after which it repeats.
    pub fn span(&self) -> usize {
        self.stride * self.bound
    }
}

impl SizeOp {
    /// Those whose values are its last operands, in a bounded graph.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        match self {
            SizeOp::Value(size) => size.symbols(),
            SizeOp::Within(digits) => digits.iter().flat_map(|it| it.size.symbols()).collect(),
            _ => BTreeSet::new(),
        }
    }
}

pub(crate) const MAX_LIMIT: usize = 1 << 24;

/// An integer of which nothing is known is taken to be no further from 0 than this.
pub(crate) const UNBOUNDED: i64 = 1 << 60;

pub(crate) const LIMIT: &str = "--limit";

/// The most that a size without a bound of its own may be. Each bucket fixes it.
pub(crate) fn limit() -> Size {
    Symbol { name: LIMIT, serial: 0, least: 1, most: MAX_LIMIT.into() }.into()
}
