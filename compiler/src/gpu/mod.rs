//! Lowering for GPUs: plain StableHLO, in the forms that XLA turns into few passes over memory.
//!
//! Each replacement is written in ordinary ops, and is traced into the place of one node.

mod attention;
mod blocks;
pub(crate) mod cuda;
mod division;
mod products;

use zmlc_runtime::Shape;

use crate::{
    Result, Tensor,
    ir::{Block, Composite, Graph, Node, Op, Unary, ValueId},
    passes::{self, append, prune},
    trace::graph_of,
};

/// What stands in for a node with one result.
struct Replacement {
    inputs: Vec<ValueId>,
    body: Box<Body>,
}

type Body = dyn Fn(&[Tensor]) -> Tensor;

/// A block, and the node that makes each of its values.
struct Reader<'a> {
    block: &'a Block,
    makers: Vec<Option<usize>>,
}

impl<'a> Reader<'a> {
    fn maker(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.block.nodes[self.makers[value]?])
    }

    fn shape(&self, value: ValueId) -> &'static Shape {
        self.block.types[value]
    }
}

/// `None` if the portable form would be no different.
pub(crate) fn lower(graph: &Graph) -> Result<Option<Graph>> {
    if !may_change(graph) {
        return Ok(None);
    }
    let (mut graph, mut is_changed) = (graph.clone(), false);
    for block in graph.blocks_mut() {
        is_changed |= rewrite(block)?;
    }
    passes::verified(&graph, "lowering for GPUs")?;
    Ok(is_changed.then_some(graph))
}

/// Whether it has a decoder's step, blocks, a rounding, or a conversion that could be of a narrow matrix. This spares other graphs a copy.
fn may_change(graph: &Graph) -> bool {
    let matters = |node: &Node| {
        matches!(
            node.op,
            Op::Convert
                | Op::Unary(Unary::Floor | Unary::Ceil)
                | Op::Composite(Composite::Step { .. } | Composite::Decode(_))
        )
    };
    graph.functions.iter().map(|it| &it.body).chain([&graph.main]).any(|block| block.any(&matters))
}

/// Says whether anything changed.
fn rewrite(block: &mut Block) -> Result<bool> {
    let mut is_changed = false;
    for body in block.bodies_mut() {
        is_changed |= rewrite(body)?;
    }
    let reader = Reader { block, makers: block.makers() };
    let find = |node| {
        products::find(&reader, node)
            .or_else(|| attention::find(&reader, node))
            .or_else(|| division::find(&reader, node))
    };
    let replacements: Vec<_> = block.nodes.iter().map(find).collect();
    if replacements.iter().all(Option::is_none) {
        return Ok(is_changed);
    }
    for (node, replacement) in std::mem::take(&mut block.nodes).into_iter().zip(replacements) {
        let Some(Replacement { inputs, body }) = replacement else {
            block.nodes.push(node);
            continue;
        };
        let shapes = inputs.iter().map(|&id| block.types[id].unnamed()).collect();
        let traced = graph_of(shapes, node.location, |given| vec![body(given)])?;
        let made = append(block, &traced.main, &inputs, &traced.functions);
        block.nodes.push(Node::new(Op::Reshape, made, node.results, node.location));
    }
    prune(block);
    Ok(true)
}
