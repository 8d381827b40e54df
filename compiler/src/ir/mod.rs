//! The graph that tracing records, passes rewrite and `emit` turns into MLIR. It is plain data.

mod elementwise;
mod evaluate;
mod op;
mod sizes;

use std::{fmt, panic::Location, sync::Arc};

use zmlc_kernel_abi::{Argument, Plan};
use zmlc_runtime::{ProductType, Shape};

pub(crate) use self::{elementwise::*, evaluate::evaluate, op::*, sizes::*};

/// A value of one block: an index into [`Block::types`].
pub(crate) type ValueId = usize;

/// Where a node came from, as errors and profiles name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Line(&'static Location<'static>),
    /// Something in an imported model, such as one of its nodes.
    Label(&'static str),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => line.fmt(f),
            Self::Label(label) => f.write_str(label),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Graph {
    pub main: Block,
    /// For each input of `main`, the result that reuses its memory.
    pub aliases: Vec<Option<usize>>,
    /// Each is called by `main` or by a later one.
    pub functions: Vec<Function>,
    /// Where the arguments and captures of `main` come from, unless they are the signature's parameters.
    pub plan: Option<Plan>,
    pub deriving: Deriving,
    /// What the kernels may round the products of [default](Precision::Default) precision to.
    pub products: ProductType,
    /// Empty, or one for each product of `main` that can take bytes.
    pub ranges: Arc<[Calibrated]>,
    pub location: Place,
    /// The tokens of a decoder's step, if it is one whose results must not depend on that number.
    pub step_tokens: Option<usize>,
}

/// What a plan may compute from a graph's weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Deriving {
    /// A sharded program has no plan.
    Nothing,
    /// Only the CPU's platform has kernels.
    WithoutKernels,
    #[default]
    All,
}

/// A product or a convolution, and what its input was seen to be.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Calibrated {
    pub location: Place,
    /// Their sizes.
    pub weights: Vec<usize>,
    /// The bits of the least and the greatest f32, and 0 lies between.
    pub range: [u32; 2],
}

#[derive(Debug, Clone)]
pub(crate) struct Function {
    pub name: String,
    pub body: Block,
    /// Whether XLA must not inline it.
    pub apart: bool,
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
    pub op: Op,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    pub regions: Vec<Region>,
    pub location: Place,
}

/// A block inside an operation.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub block: Block,
    /// For each of the block's captures, the value of the enclosing block.
    pub captured: Vec<ValueId>,
}

impl Graph {
    /// If it has none, it gets one that passes its parameters on.
    pub fn plan_mut(&mut self) -> &mut Plan {
        let parameters = 0..self.main.arguments.len() + self.main.captures.len();
        let arguments = parameters.map(Argument::Parameter);
        self.plan.get_or_insert_with(|| Plan { arguments: arguments.collect(), ..Plan::default() })
    }

    /// The functions' bodies, then `main`.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> + Clone {
        self.functions.iter().map(|function| &function.body).chain([&self.main])
    }

    pub fn blocks_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.functions.iter_mut().map(|function| &mut function.body).chain([&mut self.main])
    }
}

impl Block {
    pub fn value(&mut self, shape: &'static Shape) -> ValueId {
        self.types.push(shape);
        self.types.len() - 1
    }

    pub fn shapes(&self, ids: &[ValueId]) -> Vec<&'static Shape> {
        ids.iter().map(|&id| self.types[id]).collect()
    }

    /// For each value, the index of the node that makes it; `None` for one that comes from outside.
    pub fn makers(&self) -> Vec<Option<usize>> {
        let mut makers = vec![None; self.types.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.results.iter().for_each(|&id| makers[id] = Some(index));
        }
        makers
    }

    /// The blocks of its own loops and branches.
    pub fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        let nodes = self.nodes.iter_mut().filter(|node| node.op.is_control_flow());
        nodes.flat_map(|node| &mut node.regions).map(|region| &mut region.block)
    }

    /// Whether `test` holds for a node of it, or of any region within it.
    pub fn any(&self, test: &impl Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(|node| test(node) || node.regions.iter().any(|it| it.block.any(test)))
    }
}

impl Node {
    /// One without regions.
    pub fn new(op: Op, operands: Vec<ValueId>, results: Vec<ValueId>, location: Place) -> Node {
        Node { op, operands, results, regions: Vec::new(), location }
    }

    /// What it computes and from which values, if it is a composite.
    pub fn composite(&self) -> Option<(&Composite, &[ValueId])> {
        let Op::Composite(composite) = &self.op else { return None };
        Some((composite, self.operands.split_last()?.1))
    }

    /// Has a composite only pass its decomposition's result on.
    pub fn unmark(&mut self) {
        (self.op, self.regions) = (Op::Reshape, Vec::new());
        self.operands.drain(..self.operands.len() - 1);
    }

    /// What it asks of a kernel, and the operands in the order that the kernel takes them.
    pub fn kernel(&self) -> Option<(&zmlc_kernel_abi::Call, Vec<ValueId>)> {
        let Op::Kernel(kernel) = &self.op else { return None };
        let places = kernel.description.buffers.iter();
        Some((
            &kernel.description.call,
            places.map(|&it| self.operands[usize::from(it) - 1]).collect(),
        ))
    }

    /// The function that its region applies to its two arguments, if it does nothing else.
    pub fn combiner(&self) -> Option<Binary> {
        let [Region { block, .. }] = &self.regions[..] else { return None };
        let [Node { op: Op::Binary(function), operands, results, .. }] = &block.nodes[..] else {
            return None;
        };
        (*operands == block.arguments && *results == block.results).then_some(*function)
    }

    /// The values that its regions capture.
    pub fn captured(&self) -> impl Iterator<Item = ValueId> {
        self.regions.iter().flat_map(|region| region.captured.iter().copied())
    }

    /// Its operands, then the values that its regions capture.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.operands.iter().copied().chain(self.captured())
    }

    pub fn reads_mut(&mut self) -> impl Iterator<Item = &mut ValueId> {
        self.operands.iter_mut().chain(self.regions.iter_mut().flat_map(|it| &mut it.captured))
    }
}

/// The positions of `shape` that are not among `axes`.
pub(crate) fn others(shape: &Shape, axes: &[usize]) -> Vec<usize> {
    (0..shape.rank()).filter(|axis| !axes.contains(axis)).collect()
}
