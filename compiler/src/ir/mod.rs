//! What a trace records: plain data, which `lower` turns into MLIR.

use std::panic::Location;

use zmlc_kernel_abi::{Activation, RopeLayout};
use zmlc_runtime::{Array, Shape, shapes::Quantization};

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
    /// Passes on its last operand, and says that this is a known function of the others alone. So
    /// the ops before it are the portable decomposition, and a target may call a kernel instead.
    Composite(Composite),
}

/// What a [`Kind::Composite`] computes. None of its values is empty. Floats are kept as their bits.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Composite {
    /// The f32 values of interleaved blocks.
    Decode(Quantization),
    /// An input times a matrix, over `axis` and the matrix's columns. The rows become the result's
    /// first axis or its last. If it is `exact`, the input may not be rounded.
    Product { axis: usize, rows_first: bool, exact: bool },
    /// Of an f32 input.
    Activation(Activation),
    /// The last axis of an f32 input, with a weight and perhaps a bias.
    Norm { centered: bool, eps: u32 },
    /// Of an f32 input, cosines and sines.
    Rope(RopeLayout),
    /// Of i32 ids and a table.
    LookUp { sizes: [usize; 2], blocks: Option<Quantization> },
    /// Of queries, keys and values as `[batch..., heads, positions, features]`, the i32 starts if
    /// there is a window, and any masks. With `heads_inside`, the result has its positions before its heads.
    Attention { scale: u32, window: Option<u32>, heads_inside: bool },
    /// Of an i32 start, the new rows and the cache.
    Write { axis: usize },
}

impl Block {
    pub fn value(&mut self, shape: &'static Shape) -> ValueId {
        self.types.push(shape);
        self.types.len() - 1
    }
}

impl Node {
    /// What it computes and from which values, if it is a composite.
    pub fn composite(&self) -> Option<(&Composite, &[ValueId])> {
        let Kind::Composite(composite) = &self.kind else { return None };
        Some((composite, self.operands.split_last()?.1))
    }

    pub fn op_name(&self) -> Option<&'static str> {
        if let Kind::Op { name, .. } = self.kind { Some(name) } else { None }
    }

    pub fn regions(&self) -> &[Region] {
        if let Kind::Op { regions, .. } = &self.kind { regions } else { &[] }
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        let Kind::Op { attributes, .. } = &self.kind else { return None };
        attributes.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// The numbers of an [`Attribute::sizes`], or none.
    pub fn sizes(&self, name: &str) -> Vec<usize> {
        let Some(Attribute::I64s(values)) = self.attribute(name) else { return Vec::new() };
        values.iter().map(|&value| value as usize).collect()
    }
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
