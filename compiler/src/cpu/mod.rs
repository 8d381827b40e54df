//! Lowering for the CPU, where zmlc's kernels take the place of ops.
//!
//! It looks only at the graph, so it serves any model. Whatever no kernel fits keeps its decomposition.

mod analysis;
mod attention;
mod dependencies;
mod operands;
mod product;
mod rewrite;
mod select;

use self::select::select;
use crate::{
    Result,
    ir::{Graph, Op},
    passes::{self, Pass, canonicalize, each_block, inline, prune},
};

const PIPELINE: &[Pass] = &[
    ("inline", inline),
    ("canonicalize", |graph| each_block(&mut graph.main, canonicalize)),
    ("prune", |graph| each_block(&mut graph.main, prune)),
    ("select", select),
];

/// The graph with kernels, or `None` if it has no use for any.
pub(crate) fn lower(graph: &Graph) -> Result<Option<Graph>> {
    let graph = passes::run(graph.clone(), PIPELINE)?;
    Ok(graph.main.any(&|node| matches!(node.op, Op::Kernel(_))).then_some(graph))
}
