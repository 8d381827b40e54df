//! Swapping composite ops for calls of the kernels, fusing neighbours.

use zmlc_kernel_abi::Call;

use super::{
    attention::{self, Write},
    look_ups, product,
};
use crate::{
    fusing::{
        analysis::Analysis,
        rewrite::{Patch, Rewrite},
    },
    ir::{Block, Composite, Node},
};

pub(super) fn select(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    product::select(analysis, &mut rewrite);
    look_ups::select(analysis, &mut rewrite);
    for (index, node) in analysis.live() {
        if !rewrite.is_replaced(index) {
            rewrite.patch(index, node, |patch| alone(analysis, patch, node));
        }
    }
    rewrite.finish()
}

/// The kernels that replace one composite each.
fn alone(analysis: &Analysis<'_>, patch: &mut Patch<'_>, node: &Node) -> Option<()> {
    let (composite, inputs) = node.composite()?;
    let result = node.results[0];
    match (composite, inputs) {
        (Composite::Norm { .. }, _) => {
            let (input, call, operands) = analysis.norm(result)?;
            patch.call(Call::Norm(call), &[&[input], &operands[..]].concat(), &[result]);
        }
        (&Composite::Rope(layout), _) => patch.call(Call::Rope(layout), inputs, &[result]),
        (Composite::Attention { .. }, _) => attention::attend(analysis, patch, node)?,
        (Composite::Step { .. }, _) => attention::step(analysis, patch, node)?,
        (Composite::Write { .. }, _) => {
            let Write { layout, start, new, cache } = Write::of(analysis, result)?;
            patch.fused((Vec::new(), Call::Write(layout)), &[start, new], &[result], &[(0, cache)]);
        }
        _ => return None,
    }
    Some(())
}
