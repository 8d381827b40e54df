//! Fixing the order of the short sums in a decoder's step, such as a router's. XLA would choose it by the number of tokens.

use zmlc_runtime::DType;

use super::map::FEWEST_FOR_A_TOKEN;
use crate::{
    Tensor,
    ir::{Binary, Block, Graph, Op},
    passes::fusing::{
        analysis::{Analysis, rewrite_blocks},
        rewrite::Rewrite,
    },
    trace::graph_of,
};

pub(super) fn order(graph: &mut Graph) {
    if graph.step_tokens.is_some() {
        rewrite_blocks(graph, order_in);
    }
}

fn order_in(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.live() {
        let (Op::Reduce { axes }, &[x, start]) = (&node.op, &node.operands[..]) else { continue };
        let shape = analysis.shape(x);
        let is_sum = node.combiner() == Some(Binary::Add) && analysis.splat(start) == Some(0.0);
        if let &[axis] = &axes[..]
            && is_sum
            && shape.dtype() == DType::F32
            && (2..FEWEST_FOR_A_TOKEN).contains(&shape.dims()[axis].size())
            && !analysis.is_fixed(x)
        {
            rewrite.patch(index, node, |patch| {
                let halves = graph_of(vec![shape.unnamed()], node.location, |it| {
                    vec![by_halves(it[0], axis)]
                });
                let made = patch.append(&halves.ok()?.main, &[x]);
                patch.build().define(node.results[0], Op::Reshape, &made);
                Some(())
            });
        }
    }
    rewrite.finish()
}

fn by_halves(x: Tensor, axis: usize) -> Tensor {
    let (len, half) = (x.dim(axis), x.dim(axis) / 2);
    if len == 1 {
        return x;
    }
    let sum = by_halves(x.slice(axis, ..half) + x.slice(axis, half..2 * half), axis);
    if len > 2 * half { sum + x.slice(axis, 2 * half..) } else { sum }
}
