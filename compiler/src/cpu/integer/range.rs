//! The least and the greatest of one array, which dynamic quantization starts with, in one pass.

use std::collections::HashMap;

use zmlc_kernel_abi::Call;
use zmlc_runtime::DType;

use crate::{
    ir::{Binary, Node, Op, ValueId},
    passes::fusing::{analysis::Analysis, rewrite::Rewrite},
};

pub(super) fn select(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) {
    let mut found: HashMap<ValueId, [Option<ValueId>; 2]> = HashMap::new();
    for (index, node) in analysis.live() {
        let Some((array, end)) = extreme(analysis, node) else { continue };
        let ends = found.entry(array).or_default();
        ends[end] = Some(node.results[0]);
        if let [Some(least), Some(most)] = *ends
            && rewrite.join(&[least, most], &[array])
        {
            *ends = [None; 2];
            rewrite.patch(index, node, |patch| {
                [least, most].into_iter().for_each(|id| patch.absorb(analysis.position(id)));
                patch.call(Call::Range, &[array], &[least, most]);
                Some(())
            });
        }
    }
}

/// The f32 array that `node` reduces whole, and 0 if it gives the least or 1 if the greatest.
fn extreme(analysis: &Analysis<'_>, node: &Node) -> Option<(ValueId, usize)> {
    let (Op::Reduce { .. }, &[array, initial]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let shape = analysis.shape(array);
    let is_whole = shape.len() > 1 && analysis.shape(node.results[0]).len() == 1;
    (shape.dtype() == DType::F32 && is_whole).then_some(())?;
    match (node.combiner()?, analysis.splat(initial)?) {
        (Binary::Minimum, f32::INFINITY) => Some((array, 0)),
        (Binary::Maximum, f32::NEG_INFINITY) => Some((array, 1)),
        _ => None,
    }
}
