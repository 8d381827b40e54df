//! Dropping the nodes that nothing needs.

use crate::ir::{Block, Foreign, Node, Op, SizeOp, ValueId};

pub(crate) fn prune(block: &mut Block) {
    let mut live = liveness(block, |node| &node.operands).0.into_iter();
    block.nodes.retain(|_| live.next() == Some(true));
}

/// For each node, whether anything needs it, and for each value, how often it is used. `reads`
/// gives the operands of a node that count.
pub(crate) fn liveness(block: &Block, reads: fn(&Node) -> &[ValueId]) -> (Vec<bool>, Vec<usize>) {
    let (mut live, mut uses) = (vec![false; block.nodes.len()], vec![0; block.types.len()]);
    block.results.iter().for_each(|&id| uses[id] += 1);
    for (node, live) in block.nodes.iter().zip(&mut live).rev() {
        *live = node.results.iter().any(|&id| uses[id] > 0) || has_effects(node);
        if *live {
            reads(node).iter().copied().chain(node.captured()).for_each(|id| uses[id] += 1);
        }
    }
    (live, uses)
}

/// A call is taken to have some.
fn has_effects(node: &Node) -> bool {
    let own = |node: &Node| match &node.op {
        Op::Custom(call) => call.side_effects,
        Op::Foreign(op) => matches!(**op, Foreign::Call { side_effects: true, .. }),
        other => matches!(
            other,
            Op::Call { .. } | Op::Size(SizeOp::Require { .. } | SizeOp::Define { .. })
        ),
    };
    own(node) || node.regions.iter().any(|region| region.block.any(&own))
}
