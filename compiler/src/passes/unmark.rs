//! Dropping the marks that no later pass reads.

use super::prune;
use crate::ir::{Block, Composite, Op};

/// Those of activations stay, since a map has an instruction for each.
pub(crate) fn unmark(block: &mut Block) {
    for node in &mut block.nodes {
        if matches!(&node.op, Op::Composite(it) if !matches!(it, Composite::Activation(_))) {
            node.op = Op::Reshape;
            node.operands.drain(..node.operands.len() - 1);
        }
    }
    prune(block);
}
