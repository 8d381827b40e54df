//! Dropping the marks that no later pass reads.

use super::prune;
use crate::ir::{Block, Composite, Graph, Op};

/// Those that it `drops`.
pub(crate) fn unmark_all(graph: &mut Graph, drops: fn(&Composite) -> bool) {
    fn visit(block: &mut Block, drops: fn(&Composite) -> bool) {
        block.bodies_mut().for_each(|body| visit(body, drops));
        let marks = block
            .nodes
            .iter_mut()
            .filter(|node| matches!(&node.op, Op::Composite(it) if drops(it)));
        marks.for_each(|node| node.unmark());
        prune(block);
    }
    graph.blocks_mut().for_each(|block| visit(block, drops));
}
