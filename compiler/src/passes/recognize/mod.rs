//! Finding layers that are spelled out in plain ops, and marking them as composites.
//!
//! A block is read from its end, so the longest spelling wins, and the ops that only a marked value
//! needs are passed over. Each pattern looks a bounded distance back from one node.

mod access;
mod activation;
mod attention;
mod erf;
mod mask;
mod norm;
mod numbers;
mod reader;
mod rope;
mod softmax;

use zmlc_runtime::Shape;

use self::reader::Reader;
pub(crate) use self::{erf::collapse_erf, numbers::is_moderate};
use super::{Builder, liveness};
use crate::ir::{Block, Node, Op, ValueId};

/// If the node ends a spelling of the pattern, this appends nodes that mark its result, which is
/// given last, and gives the value to use instead.
type Pattern = fn(&Reader<'_>, &mut Builder<'_>, &Node, ValueId) -> Option<ValueId>;

const PATTERNS: [Pattern; 4] = [attention::mark, norm::mark, rope::mark, activation::mark];

/// The block must be canonical. What `is_fixed` is left alone, since it can be computed before any call.
pub(crate) fn recognize(block: &Block, is_fixed: impl Fn(ValueId) -> bool) -> Option<Block> {
    let (reader, mut types) = (Reader::of(block), block.types.clone());
    let (live, mut needed) = (liveness(block, |node| &node.operands).0, vec![false; types.len()]);
    block.results.iter().for_each(|&id| needed[id] = true);
    let mut reversed: Vec<Node> = Vec::new();
    for (node, _) in block.nodes.iter().zip(live).rev().filter(|&(_, live)| live) {
        let marked = match node.results[..] {
            [result] if needed[result] && !is_fixed(result) && !block.types[result].is_empty() => {
                PATTERNS.iter().find_map(|&pattern| attempt(pattern, &reader, &mut types, node))
            }
            _ => None,
        };
        needed.resize(types.len(), false);
        for node in marked.unwrap_or_else(|| vec![node.clone()]).into_iter().rev() {
            if node.results.is_empty() || node.results.iter().any(|&id| needed[id]) {
                let inputs = node.composite().map_or(&node.operands[..], |(_, inputs)| inputs);
                inputs.iter().copied().chain(node.captured()).for_each(|id| needed[id] = true);
            }
            reversed.push(node);
        }
    }
    let nodes = reversed.into_iter().rev().collect();
    let [arguments, captures, results] =
        [&block.arguments, &block.captures, &block.results].map(Vec::clone);
    (types.len() > block.types.len()).then_some(Block {
        types,
        arguments,
        captures,
        nodes,
        results,
    })
}

/// The nodes that take the place of `node`, if the pattern is there.
fn attempt(
    pattern: Pattern,
    reader: &Reader<'_>,
    types: &mut Vec<&'static Shape>,
    node: &Node,
) -> Option<Vec<Node>> {
    let (result, plain, mut nodes) = (node.results[0], types.len(), Vec::new());
    types.push(types[result]);
    let mut build = Builder { types, nodes: &mut nodes, location: node.location };
    let Some(marked) = pattern(reader, &mut build, node, plain) else {
        types.truncate(plain);
        return None;
    };
    build.define(result, Op::Reshape, &[marked]);
    nodes.insert(0, Node { results: vec![plain], ..node.clone() });
    Some(nodes)
}
