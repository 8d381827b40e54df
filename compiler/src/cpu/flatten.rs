//! Inlining calls, so that fusion sees across them, and dropping what a rewrite left unused.

use crate::ir::{Attribute, Block, Function, Kind, Node, Region, ValueId};

pub(super) fn inline(block: &Block, functions: &[Function]) -> Block {
    let mut flat = Block::default();
    let mut declare = |ids: &[ValueId]| -> Vec<ValueId> {
        ids.iter().map(|&id| flat.value(block.types[id])).collect()
    };
    (flat.arguments, flat.captures) = (declare(&block.arguments), declare(&block.captures));
    let parameters = [&flat.arguments[..], &flat.captures].concat();
    flat.results = append(&mut flat, block, &parameters, functions);
    flat
}

/// Copies the nodes of `body`, given the values of its arguments and captures. Gives its results.
fn append(
    flat: &mut Block,
    body: &Block,
    given: &[ValueId],
    functions: &[Function],
) -> Vec<ValueId> {
    let mut now = vec![ValueId::MAX; body.types.len()];
    body.arguments.iter().chain(&body.captures).zip(given).for_each(|(&old, &new)| now[old] = new);
    for node in &body.nodes {
        let renamed = |ids: &[ValueId]| ids.iter().map(|&id| now[id]).collect::<Vec<_>>();
        let operands = renamed(&node.operands);
        let results = if let Kind::Call { function } = node.kind {
            append(flat, &functions[function].body, &operands, functions)
        } else {
            let mut kind = node.kind.clone();
            if let Kind::Op { regions, .. } = &mut kind {
                for Region { block, captured } in regions {
                    (*block, *captured) = (inline(block, functions), renamed(captured));
                }
            }
            let results: Vec<_> =
                node.results.iter().map(|&id| flat.value(body.types[id])).collect();
            flat.nodes.push(Node {
                kind,
                operands,
                results: results.clone(),
                location: node.location,
            });
            results
        };
        node.results.iter().zip(results).for_each(|(&old, new)| now[old] = new);
    }
    body.results.iter().map(|&id| now[id]).collect()
}

/// For each node, whether anything needs it, and for each value, how often it is used. `reads`
/// gives the operands of a node that count.
pub(super) fn liveness(block: &Block, reads: fn(&Node) -> &[ValueId]) -> (Vec<bool>, Vec<usize>) {
    let (mut live, mut uses) = (vec![false; block.nodes.len()], vec![0; block.types.len()]);
    block.results.iter().for_each(|&id| uses[id] += 1);
    for (node, live) in block.nodes.iter().zip(&mut live).rev() {
        *live = node.results.iter().any(|&id| uses[id] > 0) || has_effects(node);
        if *live {
            let captured = node.regions().iter().flat_map(|region| &region.captured);
            reads(node).iter().chain(captured).for_each(|&id| uses[id] += 1);
        }
    }
    (live, uses)
}

pub(super) fn prune(mut block: Block) -> Block {
    let mut live = liveness(&block, |node| &node.operands).0.into_iter();
    block.nodes.retain(|_| live.next() == Some(true));
    block
}

fn has_effects(node: &Node) -> bool {
    node.attribute("has_side_effect") == Some(&Attribute::Bool(true))
        || node.regions().iter().flat_map(|region| &region.block.nodes).any(has_effects)
}
