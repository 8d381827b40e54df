//! The float dots that no other kernel took. Their operands are read through strides.

use zmlc_kernel_abi::{Call, DotLayout};
use zmlc_runtime::DType;

use crate::{
    ir::{Block, Dot, Node, Op, others},
    passes::{
        fusing::{
            analysis::Analysis,
            matrices::SHORTEST,
            operands::{View, float},
            rewrite::{Patch, Rewrite},
        },
        permuted,
    },
};

/// XLA's own loops do better on a product of short sums with fewer multiplications than this.
const TINY: usize = 512;

/// With fewer multiplications than this, a dot in a decomposition, or of decoded blocks, is not worth
/// breaking XLA's fusions for.
const LIGHT: usize = 1 << 16;

pub(super) fn select(graph: &mut crate::ir::Graph) {
    let tokens = graph.step_tokens;
    crate::passes::fusing::analysis::rewrite_blocks(graph, |analysis| select_in(analysis, tokens));
}

/// `tokens` are those of a decoder's step, if it is one.
fn select_in(analysis: &Analysis<'_>, tokens: Option<usize>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.block.nodes.iter().enumerate() {
        if let Op::Dot(dot) = &node.op {
            let is_decoded =
                |&id: &_| analysis.unconverted(analysis.view(id, true).base).1.is_some();
            let is_fused = !analysis.is_live(index) || node.operands.iter().any(is_decoded);
            let least = if is_fused { LIGHT } else { 1 };
            rewrite.patch(index, node, |patch| {
                multiply(analysis, patch, (node, dot), (least, tokens))
            });
        }
    }
    rewrite.finish()
}

/// Gives up on fewer multiplications than `least`.
fn multiply(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    (node, Dot { batch, summed, .. }): (&Node, &Dot),
    (least, tokens): (usize, Option<usize>),
) -> Option<()> {
    let shapes = [0, 1].map(|side| analysis.shape(node.operands[side]));
    shapes
        .iter()
        .chain([&analysis.shape(node.results[0])])
        .try_for_each(|it| float(it.dtype()).map(drop))?;
    let kept = [0, 1].map(|side| others(shapes[side], &[&batch[side][..], &summed[side]].concat()));
    let count = |side: usize, axes: &[usize]| -> usize {
        axes.iter().map(|&axis| shapes[side].dims()[axis].size()).product()
    };
    let sizes @ [_, _, depth] = [count(0, &kept[0]), count(1, &kept[1]), count(0, &summed[0])];
    // A step's tokens meet a weight one at a time, so that a token's sums do not depend on their number.
    let apart =
        if tokens == Some(sizes[0]) && analysis.is_fixed(node.operands[1]) { sizes[0] } else { 1 };
    let sizes = [sizes[0] / apart, sizes[1], depth];
    let each = sizes.into_iter().fold(1, usize::saturating_mul);
    // XLA would order a step's sums by its number of tokens.
    let is_tiny = depth <= 1 || (depth < SHORTEST && each < TINY && tokens.is_none());
    (!is_tiny && each.saturating_mul(count(0, &batch[0])) >= least).then_some(())?;

    let [left, right] = [0, 1].map(|side| {
        let (value, groups) = (node.operands[side], [&kept[side], &summed[side]]);
        let view = analysis.view(value, true);
        if let [Some(lines), Some(terms)] = groups.map(|axes| view.stride(axes.iter().copied())) {
            let outer = permuted(&view.strides, &batch[side]);
            return (view.base, view.dtype, outer, [lines, terms]);
        }
        let order = [&batch[side][..], groups[0], groups[1]].concat();
        let turned = patch.build().transposed(value, &order);
        let mut view = View::whole(turned, patch.build().types[turned]);
        view.strides.truncate(batch[side].len());
        (turned, view.dtype, view.strides, [depth, 1])
    });
    let outer = batch[0].iter().enumerate();
    let layout = DotLayout {
        batch: outer
            .map(|(at, &axis)| [count(0, &[axis]), left.2[at], right.2[at]])
            .chain((apart > 1).then_some([apart, left.3[0], 0]))
            .collect(),
        sizes,
        floats: [float(left.1)?, float(right.1)?],
        strides: [left.3, right.3],
    };
    let result = patch.result_as(node.results[0], DType::F32);
    patch.call(Call::Dot(Box::new(layout)), &[left.0, right.0], &[result]);
    Some(())
}
