//! Inlining calls, so that later passes see across them.

use crate::ir::{Block, Function, Graph, Node, Op, Region, ValueId};

pub(crate) fn inline(graph: &mut Graph) {
    graph.main = flattened(&graph.main, &std::mem::take(&mut graph.functions));
}

fn flattened(block: &Block, functions: &[Function]) -> Block {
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
pub(crate) fn append(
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
        let results = if let Op::Call { function } = node.op {
            append(flat, &functions[function].body, &operands, functions)
        } else {
            let regions = node.regions.iter().map(|Region { block, captured }| Region {
                block: flattened(block, functions),
                captured: renamed(captured),
            });
            let results: Vec<_> =
                node.results.iter().map(|&id| flat.value(body.types[id])).collect();
            flat.nodes.push(Node {
                op: node.op.clone(),
                regions: regions.collect(),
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
