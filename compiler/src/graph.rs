//! What a trace records: plain data, which `lower` turns into MLIR.

use std::panic::Location;

use zmlc_runtime::{Array, Shape};

/// A value of one block: an index into [`Block::types`].
pub(crate) type ValueId = usize;

#[derive(Debug)]
pub(crate) struct Graph {
    pub main: Block,
    /// For each input of `main`, the result that reuses its memory.
    pub aliases: Vec<Option<usize>>,
    /// Each is called by `main` or by a later one.
    pub functions: Vec<Function>,
    pub location: &'static Location<'static>,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: String,
    pub body: Block,
}

/// Straight-line code. It refers to nothing outside itself, so equal blocks compute the same thing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub types: Vec<&'static Shape>,
    pub arguments: Vec<ValueId>,
    /// Values that come from outside: weights in `main`, the enclosing block's values elsewhere.
    pub captures: Vec<ValueId>,
    pub nodes: Vec<Node>,
    pub results: Vec<ValueId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub kind: Kind,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    pub location: &'static Location<'static>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// One MLIR operation.
    Op { name: &'static str, attributes: Vec<(&'static str, Attribute)>, regions: Vec<Region> },
    /// Calls one of [`Graph::functions`] with its arguments, then its captures.
    Call { function: usize },
}

/// A block inside an operation.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub block: Block,
    /// For each of the block's captures, the value of the enclosing block.
    pub captured: Vec<ValueId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Attribute {
    Bool(bool),
    I32(i32),
    I64(i64),
    I64s(Vec<i64>),
    Dense(Array),
    U64(u64),
    /// The bits of an `f64`.
    F64(u64),
    Text(String),
    List(Vec<Attribute>),
    Dictionary(Vec<(String, Attribute)>),
    /// An attribute of the StableHLO dialect, which this MLIR can only parse from text.
    /// It never holds a name that came from a user or a file.
    Dialect(String),
}

impl Attribute {
    pub fn sizes(values: impl IntoIterator<Item = usize>) -> Attribute {
        Attribute::I64s(values.into_iter().map(|value| value as i64).collect())
    }

    pub fn index(value: usize) -> Attribute {
        Attribute::I64(value as i64)
    }

    /// A case of one of StableHLO's enums, such as `#stablehlo<comparison_direction LT>`.
    pub fn case(enumeration: &str, case: &str) -> Attribute {
        Attribute::Dialect(format!("#stablehlo<{enumeration} {case}>"))
    }
}
