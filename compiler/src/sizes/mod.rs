//! Programs whose sizes vary. XLA compiles only static ones, so such a program takes two steps.
//!
//! 1. As it is traced, a graph is *open*: its types hold expressions. `bound` gives each axis a bound, for one bucket. In the *bounded*
//!    graph that results, types are static, and [`Within`](SizeOp::Within) says which elements count. No other element may reach one that counts,
//!    except through a sum, a product or a window, which is to skip it. The passes work on this graph as on any other.
//! 2. `mask` makes a static graph of that, by giving those ops neutral elements in the place of padding. The CPU's kernels take the true sizes instead.

mod bound;
mod buckets;
pub(crate) mod frames;
mod layout;
pub(crate) mod mask;
mod rows;
mod signature;

pub(crate) use self::{
    bound::bound,
    buckets::{Bounds, DEFAULT_LIMIT, ladder},
};
use crate::ir::{Block, Graph, Node, Op, SizeOp};

fn blocks(graph: &Graph) -> impl Iterator<Item = &Block> {
    graph.functions.iter().map(|it| &it.body).chain([&graph.main])
}

fn has(graph: &Graph, test: impl Fn(&SizeOp, &Node) -> bool) -> bool {
    blocks(graph).any(|block| block.any(&|node| matches!(&node.op, Op::Size(op) if test(op, node))))
}

/// Whether it must be bounded before it can be compiled.
pub(crate) fn is_open(graph: &Graph) -> bool {
    fn varies(block: &Block) -> bool {
        block.types.iter().any(|it| it.varies())
            || block.nodes.iter().flat_map(|it| &it.regions).any(|it| varies(&it.block))
    }
    blocks(graph).any(varies)
        || has(graph, |op, node| node.operands.is_empty() || matches!(op, SizeOp::Define { .. }))
}

/// Whether it is bounded, and not yet static.
pub(crate) fn is_bounded(graph: &Graph) -> bool {
    has(graph, |_, _| true)
}
