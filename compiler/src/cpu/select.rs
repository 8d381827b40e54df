//! Swapping composite ops for calls of the kernels, fusing neighbours.

use zmlc_kernel_abi::Call;
use zmlc_kernel_abi::CopyCall;
use zmlc_runtime::ProductType;

use super::{
    attention::{self, Write},
    look_ups, product,
};
use crate::{
    ir::{Block, Composite, Graph, Node, Op, Precision},
    passes::fusing::{
        analysis::{Analysis, rewrite_blocks},
        rewrite::{Patch, Rewrite},
    },
};

pub(super) fn select(graph: &mut Graph) {
    // A mark does not say which precision its products had.
    let is_precise =
        |node: &Node| matches!(&node.op, Op::Dot(dot) if dot.precision != Precision::Default);
    let may_narrow = graph.products == ProductType::BF16 && !graph.main.any(&is_precise);
    rewrite_blocks(graph, |analysis| select_in(analysis, may_narrow));
}

fn select_in(analysis: &Analysis<'_>, may_narrow: bool) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    product::select(analysis, &mut rewrite);
    look_ups::select(analysis, &mut rewrite);
    for (index, node) in analysis.live() {
        if !rewrite.is_replaced(index) {
            rewrite.patch(index, node, |patch| alone(analysis, patch, node, may_narrow));
        }
    }
    rewrite.finish()
}

/// The kernels that replace one composite each.
fn alone(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    node: &Node,
    may_narrow: bool,
) -> Option<()> {
    let (composite, inputs) = node.composite()?;
    let result = node.results[0];
    match (composite, inputs) {
        (Composite::Norm { .. }, _) => {
            let (input, call, operands) = analysis.norm(result)?;
            patch.call(Call::Norm(call), &[&[input], &operands[..]].concat(), &[result]);
        }
        (&Composite::Rope(layout), _) => patch.call(Call::Rope(layout), inputs, &[result]),
        // Passing the sizes completes it.
        (Composite::Relaid, _) => {
            patch.call(Call::Copy(CopyCall { loops: Vec::new(), run: 0 }), inputs, &[result])
        }
        (Composite::Positions, _) => patch.call(Call::Positions, inputs, &[result]),
        (Composite::Largest, &[x]) => {
            let [len, count] =
                [x, result].map(|id| analysis.sizes(id).last().copied().unwrap_or(1));
            patch.call(
                Call::Largest([analysis.shape(x).len() / len, len, count]),
                inputs,
                &[result],
            )
        }
        (Composite::Suppression, &[scores, ..]) => {
            patch.call(Call::Suppress(analysis.sizes(scores).try_into().ok()?), inputs, &[result])
        }
        (&Composite::Trees(call), _) => patch.call(Call::Trees(call), inputs, &[result]),
        (Composite::Attention { .. }, _) => attention::attend(analysis, patch, node, may_narrow)?,
        (Composite::Step { .. }, _) => attention::step(analysis, patch, node)?,
        (Composite::States, &[output]) => {
            let (&Composite::Stateful(call), read @ [operands @ .., old]) =
                analysis.maker(output)?.composite()?
            else {
                return None;
            };
            patch.join(&[output, result], read).then_some(())?;
            patch.fused(
                (Vec::new(), Call::Stateful(call)),
                operands,
                &[output, result],
                &[(1, *old)],
            );
            patch.absorb(analysis.position(output));
        }
        (Composite::Write { .. }, _) => {
            let Write { layout, start, new, cache } = Write::of(analysis, result)?;
            patch.fused((Vec::new(), Call::Write(layout)), &[start, new], &[result], &[(0, cache)]);
        }
        _ => return None,
    }
    Some(())
}

/// Has each layer with an op of the user's ask for that.
pub(super) fn offer_ops(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.block.nodes.iter().enumerate() {
        let Some((Composite::Optional, inputs)) = node.composite() else { continue };
        rewrite.patch(index, node, |patch| {
            let made =
                patch.append(&node.regions[0].block, &[inputs, &node.regions[0].captured].concat());
            patch.build().define(node.results[0], Op::Reshape, &made);
            Some(())
        });
    }
    rewrite.finish()
}
