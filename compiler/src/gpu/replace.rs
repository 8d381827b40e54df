//! Replacing nodes with what is written in ordinary ops, and is traced into their place.

use crate::{
    Tensor,
    ir::{Graph, Node, Op, ValueId},
    passes::fusing::{
        analysis::{Analysis, rewrite_blocks},
        rewrite::Rewrite,
    },
    trace::graph_of,
};

/// What stands in for a node with one result. Its body gives that result's elements in order, in any dtype.
pub(super) struct Replacement {
    inputs: Vec<ValueId>,
    body: Box<Body>,
}

type Body = dyn FnOnce(&[Tensor]) -> Tensor;

impl Replacement {
    pub fn new(
        inputs: Vec<ValueId>,
        body: impl FnOnce(&[Tensor]) -> Tensor + 'static,
    ) -> Option<Replacement> {
        Some(Replacement { inputs, body: Box::new(body) })
    }
}

pub(super) fn replace(
    graph: &mut Graph,
    find: impl Fn(&Analysis<'_>, &Node) -> Option<Replacement>,
) {
    rewrite_blocks(graph, |analysis| {
        let mut rewrite = Rewrite::new(analysis.block);
        for (index, node) in analysis.live() {
            rewrite.patch(index, node, |patch| {
                let Replacement { inputs, body } = find(analysis, node)?;
                let shapes = inputs.iter().map(|&id| analysis.shape(id).unnamed()).collect();
                let dtype = analysis.shape(node.results[0]).dtype();
                let traced =
                    graph_of(shapes, node.location, |given| vec![body(given).convert(dtype)]);
                debug_assert!(traced.is_ok(), "{traced:?}");
                let made = patch.append(&traced.ok()?.main, &inputs);
                patch.build().define(node.results[0], Op::Reshape, &made);
                Some(())
            });
        }
        rewrite.finish()
    });
}
