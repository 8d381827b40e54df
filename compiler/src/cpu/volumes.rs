//! Windows over three axes, as windows over two.

use zmlc_runtime::Array;

use super::conv;
use crate::{
    ir::{Binary, Block, Conv, Node, Op, ValueId, WindowAxis},
    passes::{
        Builder,
        fusing::{analysis::Analysis, rewrite::Rewrite},
    },
};

/// With more taps along the depth than this, their planes are convolved one by one, since copies of them all would be large.
const MOST_JOINED: usize = 7;

/// A window's sum or greatest value is that of its planes' sums or greatest values.
pub(super) fn separate_pooling(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.live() {
        let Some((_, pooled)) = super::pool::windows(analysis, node) else { continue };
        let (Op::ReduceWindow(windows), &[depth, _, _]) = (&node.op, &pooled[..]) else { continue };
        rewrite.patch(index, node, |patch| {
            let (mut build, still) = (patch.build(), WindowAxis::STILL);
            let (mut flat, mut deep) = (windows.clone(), vec![still; windows.len()]);
            std::mem::swap(&mut flat[depth], &mut deep[depth]);
            let mut sizes = analysis.sizes(node.results[0]);
            sizes[depth] = analysis.sizes(node.operands[0])[depth];
            let planes = build.value(analysis.shape(node.results[0]).dtype(), &sizes);
            let operands = vec![planes, node.operands[1]];
            build.nodes.extend([
                Node { op: Op::ReduceWindow(flat), results: vec![planes], ..node.clone() },
                Node { op: Op::ReduceWindow(deep), operands, ..node.clone() },
            ]);
            Some(())
        });
    }
    rewrite.finish()
}

/// The planes of all volumes become a batch of images, and the taps along the depth become further channels.
/// The convolutions must have been laid out.
pub(super) fn flatten_convolutions(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.live() {
        if let Op::Conv(conv) = &node.op
            && conv.strides.len() == 3
            && conv::suits(analysis, node)
        {
            rewrite.patch(index, node, |patch| flatten(&mut patch.build(), node, conv));
        }
    }
    rewrite.finish()
}

fn flatten(build: &mut Builder<'_>, node: &Node, conv: &Conv) -> Option<()> {
    let (input, result) = (node.operands[0], node.results[0]);
    let filter = build.transposed(node.operands[1], &conv.filter);
    let sizes = |value| <[usize; 5]>::try_from(build.sizes(value)).ok();
    let ([images, depth, height, width, channels], made) = (sizes(input)?, sizes(result)?);
    let ([outputs, inputs, taps, down, across], dtype) =
        (sizes(filter)?, build.types[result].dtype());
    let convolve =
        |build: &mut Builder<'_>, axes: [usize; 2], operands: [ValueId; 2], sizes: [usize; 4]| {
            let two = |all: &[usize]| axes.map(|axis| all[axis]).to_vec();
            let flat = Conv {
                input: vec![0, 3, 1, 2],
                filter: vec![0, 1, 2, 3],
                output: vec![0, 3, 1, 2],
                strides: two(&conv.strides),
                padding: axes.map(|axis| conv.padding[axis]).to_vec(),
                spread: two(&conv.spread),
                dilation: two(&conv.dilation),
                ..conv.clone()
            };
            let made = build.value(dtype, &sizes);
            build.define(made, Op::Conv(flat), &operands);
            made
        };
    let is_still = |axis: usize| {
        [conv.strides[axis], conv.spread[axis]] == [1; 2] && conv.padding[axis] == [0; 2]
    };
    if [down, across] == [1; 2] && is_still(1) && is_still(2) {
        let input = build.reshaped(input, &[images, depth, height * width, channels]);
        let filter = build.reshaped(filter, &[outputs, inputs, taps, 1]);
        let flat =
            convolve(build, [0, 1], [input, filter], [images, made[1], height * width, outputs]);
        build.define(result, Op::Reshape, &[flat]);
        return Some(());
    }

    let ([before, after], planes) = (conv.padding[0], images * made[1]);
    let deep = usize::try_from(((depth - 1) * conv.spread[0] + 1) as i64 + before + after).ok()?;
    let zero = build.constant(Array::scalar(0f32));
    let zero = build.converted(zero, build.types[input].dtype());
    let [low, high] = [before, after].map(|pad| vec![0, pad, 0, 0, 0]);
    let pad = Op::Pad { low, high, interior: vec![0, conv.spread[0] - 1, 0, 0, 0] };
    let padded = build.apply(pad, &[input, zero], &[images, deep, height, width, channels]);
    // Joined, the taps of a depthwise filter would leave groups that are too narrow for the other methods.
    let joined = if conv.groups > 1 && inputs == 1 || taps > MOST_JOINED { 1 } else { taps };
    let mut total = None;
    for first in (0..taps).step_by(joined) {
        let seen = Vec::from_iter((first..first + joined).map(|tap| {
            let own = build.along(padded, 1, [tap * conv.dilation[0], made[1], conv.strides[0]]);
            build.reshaped(own, &[planes, height, width, conv.groups, inputs])
        }));
        let sizes = [planes, height, width, conv.groups, joined * inputs];
        let seen = build.apply(Op::Concat { axis: 4 }, &seen, &sizes);
        let seen = build.reshaped(seen, &[planes, height, width, joined * channels]);
        let own = build.along(filter, 2, [first, joined, 1]);
        let own = build.transposed(own, &[0, 2, 1, 3, 4]);
        let own = build.reshaped(own, &[outputs, joined * inputs, down, across]);
        let sizes = [planes, made[2], made[3], outputs];
        let sums = convolve(build, [1, 2], [seen, own], sizes);
        total = Some(
            total.map_or(sums, |it| build.apply(Op::Binary(Binary::Add), &[it, sums], &sizes)),
        );
    }
    build.define(result, Op::Reshape, &[total?]);
    Some(())
}
