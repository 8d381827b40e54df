//! Pooling: the greatest value or the sum of windows.

use zmlc_kernel_abi::{Call, PoolLayout, Pooling, Slide};
use zmlc_runtime::DType;

use super::conv;
use crate::{
    ir::{Binary, Block, Node, Op, Unary, WindowAxis},
    passes::fusing::{
        analysis::Analysis,
        operands::{byte, float},
        rewrite::Rewrite,
    },
};

/// A longer window that is mostly padding is a running total, which XLA computes in less than quadratic time.
const SHORT: usize = 16;

pub(super) fn select(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.live() {
        let Some(layout) = layout(analysis, node) else { continue };
        rewrite.patch(index, node, |patch| {
            let input = patch.operand_as(node.operands[0], DType::F32);
            let (pool, result) = (Call::Pool(Box::new(layout)), node.results[0]);
            let Some(range) = analysis.shape(result).dtype().integer_range() else {
                let wide = patch.result_as(result, DType::F32);
                patch.call(pool, &[input], &[wide]);
                return Some(());
            };
            let wide = patch.build().value(DType::F32, &analysis.sizes(result));
            patch.call(pool, &[input], &[wide]);
            // As a quantizer would, which the call can then take over.
            let build = &mut patch.build();
            let whole = build.apply(Op::Unary(Unary::Round), &[wide], &analysis.sizes(result));
            let clamped = build.clamped(whole, [*range.start() as f32, *range.end() as f32]);
            build.define(result, Op::Convert, &[clamped]);
            Some(())
        });
    }
    rewrite.finish()
}

/// What a reduction of floats or bytes computes, if it starts from what the kernel pads with.
fn pooling(analysis: &Analysis<'_>, node: &Node) -> Option<Pooling> {
    let (&[input, initial], &[result]) = (&node.operands[..], &node.results[..]) else {
        return None;
    };
    [input, result].iter().all(|&id| !analysis.shape(id).is_empty()).then_some(())?;
    let dtype = analysis.shape(input).dtype();
    if let Some(range) = byte(dtype).and(dtype.integer_range()) {
        let Op::Constant(start) = &analysis.maker(initial)?.op else { return None };
        let is_least = start.scalars().all(|it| it.to_f64() == *range.start() as f64);
        return (is_least && node.combiner()? == Binary::Maximum).then_some(Pooling::Max);
    }
    float(dtype)?;
    match (node.combiner()?, analysis.splat(initial)?) {
        (Binary::Add, 0.0) => Some(Pooling::Sum),
        (Binary::Maximum, f32::NEG_INFINITY) => Some(Pooling::Max),
        _ => None,
    }
}

/// The pooling that `node` is, and the one to three axes that its windows move along.
pub(super) fn windows(analysis: &Analysis<'_>, node: &Node) -> Option<(Pooling, Vec<usize>)> {
    let Op::ReduceWindow(windows) = &node.op else { return None };
    let is_still =
        |it: &WindowAxis| [it.size, it.stride, it.spread] == [1; 3] && it.padding == [0; 2];
    let pooled: Vec<usize> = (0..windows.len()).filter(|&axis| !is_still(&windows[axis])).collect();
    let suits = |&WindowAxis { size, padding, dilation, spread, .. }: &WindowAxis| {
        let padded = padding[0].max(padding[1]).unsigned_abs() as usize;
        spread == 1 && (size <= SHORT || padded <= size.saturating_mul(dilation) / 2)
    };
    ((1..=3).contains(&pooled.len()) && windows.iter().all(suits))
        .then_some((pooling(analysis, node)?, pooled))
}

fn layout(analysis: &Analysis<'_>, node: &Node) -> Option<PoolLayout> {
    let ((pooling, pooled), Op::ReduceWindow(windows)) = (windows(analysis, node)?, &node.op)
    else {
        return None;
    };
    let [input, output] = [node.operands[0], node.results[0]].map(|id| analysis.sizes(id));
    let (first, last) = (*pooled.iter().min()?, *pooled.iter().max()?);
    (last - first + 1 == pooled.len() && pooled.len() <= 2).then_some(())?;
    let slide = |axis: usize| {
        let WindowAxis { size: taps, stride, padding: [pad, after], dilation, spread } =
            windows[axis];
        Slide {
            inputs: input[axis],
            outputs: output[axis],
            taps,
            stride,
            dilation,
            spread,
            pad,
            after,
        }
    };
    let slides = [if first < last { slide(first) } else { Slide::pointwise(1) }, slide(last)];
    let [images, channels] = [&input[..first], &input[last + 1..]].map(|it| it.iter().product());
    slides.iter().all(conv::is_bounded).then_some(PoolLayout { images, slides, channels, pooling })
}
