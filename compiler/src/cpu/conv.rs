//! Convolutions, each fused with the scales, biases, residual and activation after it.

use zmlc_kernel_abi::{Activation, Call, ConvCall, ConvLayout, Filter, Method, Residual, Slide};
use zmlc_runtime::{DType, ProductType};

use super::{
    integer::IntegerConv,
    method::{Choice, choose},
};
use crate::{
    ir::{Binary, Block, Conv, Graph, Node, Op, Precision, Unary, ValueId},
    passes::{
        Builder,
        fusing::{
            analysis::{Analysis, rewrite_blocks},
            operands::{View, float},
            rewrite::{Patch, Rewrite},
        },
        is_moderate, permuted,
    },
};

/// The kernels take no longer reach along one axis.
pub(super) const LONGEST: usize = 1 << 31;

/// An input with up to this many channels is read in whatever layout it has.
const FEW_CHANNELS: usize = 4;

/// Adding more than this rounds a result visibly, which a model may do on purpose.
const LARGEST_OFFSET: f64 = 4096.0;

/// Whether a kernel can compute it, in the right layout.
pub(super) fn suits(analysis: &Analysis<'_>, node: &Node) -> bool {
    let is_floats = |&id: &ValueId| {
        float(analysis.shape(id).dtype()).is_some() && !analysis.shape(id).is_empty()
    };
    node.operands.iter().chain(&node.results).all(is_floats) && slides(analysis, node).is_some()
}

/// Whether the kernels take it.
pub(super) fn is_bounded(slide: &Slide) -> bool {
    let &Slide { inputs, outputs, taps, stride, dilation, spread, pad, .. } = slide;
    let spans = [[inputs, spread], [outputs, stride], [taps, dilation]];
    spans.iter().all(|&[count, step]| (1..=LONGEST).contains(&count.saturating_mul(step)))
        && pad.unsigned_abs() <= LONGEST as u64
        && stride.min(spread) == 1
}

/// Those of its last two spatial axes.
fn slides(analysis: &Analysis<'_>, node: &Node) -> Option<[Slide; 2]> {
    let Op::Conv(conv) = &node.op else { return None };
    let [input, filter, output] =
        [node.operands[0], node.operands[1], node.results[0]].map(|id| analysis.sizes(id));
    let slide = |axis: usize| Slide {
        inputs: input[conv.input[2 + axis]],
        outputs: output[conv.output[2 + axis]],
        taps: filter[conv.filter[2 + axis]],
        stride: conv.strides[axis],
        dilation: conv.dilation[axis],
        spread: conv.spread[axis],
        pad: conv.padding[axis][0],
        after: conv.padding[axis][1],
    };
    let slides = match conv.strides.len() {
        1 => [Slide::pointwise(1), slide(0)],
        2 => [slide(0), slide(1)],
        3 if is_bounded(&slide(0)) => [slide(1), slide(2)],
        _ => return None,
    };
    slides.iter().all(is_bounded).then_some(slides)
}

pub(super) fn select(graph: &mut Graph) {
    let products = graph.products;
    rewrite_blocks(graph, |analysis| select_in(analysis, products));
}

fn select_in(analysis: &Analysis<'_>, products: ProductType) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    let mut taken = vec![false; analysis.block.nodes.len()];
    let (mut found, mut choices) = (Vec::new(), Vec::new());
    // Of two that are added, the later takes the sum.
    for (index, node) in analysis.live().rev() {
        let Op::Conv(conv) = &node.op else { continue };
        let is_laid_out = |axes: &[usize]| axes.len() <= 4 && axes[..2] == [0, axes.len() - 1];
        if suits(analysis, node) && is_laid_out(&conv.output) && conv.output[2..].is_sorted() {
            let (integers, choice) =
                (IntegerConv::of(analysis, node, conv), choice(analysis, node, conv)?);
            let mut tail = Tail::after(analysis, (index, integers.is_some()), &mut taken);
            let Some(integers) = integers else {
                found.push((node, conv, tail));
                choices.push(choice);
                continue;
            };
            tail.affine.splice(..0, integers.scales().map(|it| (Binary::Multiply, it)));
            rewrite.patch(tail.end, node, |patch| {
                let (Choice { images, slides, filter, .. }, [outputs, inputs, ..]) =
                    (choice, choice.filter.sizes);
                let pixel = inputs * filter.groups;
                let row = slides[1].inputs * pixel;
                let layout = ConvLayout {
                    images,
                    slides,
                    filter,
                    strides: [slides[0].inputs * row, row, pixel, 1],
                };
                let folded = tail.folded(&mut patch.build(), outputs);
                integers.call(patch, (conv, layout), folded, tail.result);
                Some(())
            });
        }
    }
    choose(&mut choices, analysis.weights, products);
    for ((node, conv, tail), choice) in found.into_iter().zip(choices) {
        rewrite
            .patch(tail.end, node, |patch| convolve(analysis, patch, (node, conv), choice, &tail));
    }
    rewrite.finish()
}

fn choice(analysis: &Analysis<'_>, node: &Node, conv: &Conv) -> Option<Choice> {
    let (input, weights, slides) = (node.operands[0], node.operands[1], slides(analysis, node)?);
    let [outputs, inputs] = [0, 1].map(|axis| analysis.sizes(weights)[conv.filter[axis]]);
    let sizes = [outputs, inputs, slides[0].taps, slides[1].taps];
    Some(Choice {
        images: analysis.sizes(input)[conv.input[0]],
        slides,
        filter: Filter { sizes, groups: conv.groups, method: Method::Direct },
        may_transform: conv.precision == Precision::Default && analysis.is_fixed(weights),
    })
}

/// The ops after a convolution that its kernel takes over.
struct Tail {
    /// Each applies a value with one element for each channel, or one for all, to the result so far.
    affine: Vec<(Binary, ValueId)>,
    residual: Option<(Residual, ValueId)>,
    activation: Option<Activation>,
    /// The index of the last node, and its result.
    end: usize,
    result: ValueId,
}

impl Tail {
    /// `taken` marks the nodes that belong to a tail. One of integers takes only affine ops, since it has a pass for the rest.
    fn after(
        analysis: &Analysis<'_>,
        (index, of_integers): (usize, bool),
        taken: &mut [bool],
    ) -> Tail {
        let conv = &analysis.block.nodes[index];
        let (result, filter) = (conv.results[0], conv.operands[1]);
        let channels = analysis.shape(result).sizes().next_back();
        let mut tail =
            Tail { affine: Vec::new(), residual: None, activation: None, end: index, result };
        while analysis.shape(tail.result).dtype() == DType::F32
            && let Some((index, user)) = analysis.only_user(tail.result).filter(|it| !taken[it.0])
            && (tail
                .take_affine(analysis, user, channels, !of_integers && analysis.is_fixed(filter))
                .is_some()
                || !of_integers && tail.take(analysis, user).is_some())
        {
            (taken[index], tail.end, tail.result) = (true, index, user.results[0]);
        }
        tail
    }

    /// The op that `user` is, and its operand besides the result so far.
    fn binary(&self, user: &Node) -> Option<(Binary, ValueId)> {
        let (&Op::Binary(function), &[left, right]) = (&user.op, &user.operands[..]) else {
            return None;
        };
        let commutes = matches!(function, Binary::Add | Binary::Multiply);
        if left == self.result {
            Some((function, right))
        } else {
            commutes.then_some((function, left))
        }
    }

    fn take_affine(
        &mut self,
        analysis: &Analysis<'_>,
        user: &Node,
        channels: Option<usize>,
        has_fixed_filter: bool,
    ) -> Option<()> {
        let Some((function, other)) = self.binary(user) else {
            return (user.op == Op::Reshape).then_some(());
        };
        let is_affine = is_factor(function) || matches!(function, Binary::Add | Binary::Subtract);
        (is_affine && self.activation.is_none() && self.residual.is_none()).then_some(())?;
        let vector =
            per_channel(analysis, other, channels).filter(|&it| may_fold(analysis, user, it))?;
        // A factor that changes would have the filter packed on every call.
        (!is_factor(function) || !has_fixed_filter || analysis.is_fixed(vector)).then_some(())?;
        self.affine.push((function, vector));
        Some(())
    }

    fn take(&mut self, analysis: &Analysis<'_>, user: &Node) -> Option<()> {
        if let Some((activation, input)) = analysis.activation(user) {
            (input == self.result && self.activation.is_none()).then_some(())?;
            self.activation = Some(activation);
            return Some(());
        }
        let (_, other) =
            self.binary(user).filter(|it| it.0 == Binary::Add && self.residual.is_none())?;
        let place = match self.activation {
            None => Residual::BeforeActivation,
            Some(_) => Residual::AfterActivation,
        };
        self.residual = Some((place, other));
        Some(())
    }

    /// The one factor and the one bias that do what the affine ops do.
    fn folded(&self, build: &mut Builder<'_>, channels: usize) -> [Option<ValueId>; 2] {
        let (mut scale, mut bias) = (None, None);
        for &(function, vector) in &self.affine {
            let flat = build.reshaped(vector, &[build.types[vector].len()]);
            let vector = match build.sizes(flat) == [channels] {
                true => flat,
                false => build.apply(Op::Broadcast { places: vec![0] }, &[flat], &[channels]),
            };
            let mut with = |earlier: Option<ValueId>| {
                Some(build.apply(Op::Binary(function), &[earlier?, vector], &[channels]))
            };
            let (scaled, biased) = (with(scale.filter(|_| is_factor(function))), with(bias));
            (scale, bias) = match function {
                Binary::Add => (scale, biased.or(Some(vector))),
                Binary::Multiply => (scaled.or(Some(vector)), biased),
                Binary::Subtract => {
                    let negated = || build.apply(Op::Unary(Unary::Negate), &[vector], &[channels]);
                    (scale, Some(biased.unwrap_or_else(negated)))
                }
                _ => (Some(scaled.unwrap_or_else(|| reciprocal(build, vector))), biased),
            };
        }
        [scale, bias]
    }
}

fn is_factor(function: Binary) -> bool {
    matches!(function, Binary::Multiply | Binary::Divide)
}

/// Whether `user`, which applies `vector`, gives much the same when it is merged into the filter and the bias.
fn may_fold(analysis: &Analysis<'_>, user: &Node, vector: ValueId) -> bool {
    if !matches!(user.op, Op::Binary(function) if is_factor(function)) {
        return analysis.may_all_be(vector, |offset| offset.abs() <= LARGEST_OFFSET);
    }
    // A sum of integers over 9 must be whole where it should be. A quantizer's steps are not met exactly.
    let result = user.results[0];
    let is_step = |node: &Node| {
        node.op == Op::Binary(Binary::Divide)
            && analysis.may_all_be(node.operands[1], |step| step < 1.0)
            && analysis
                .only_user(node.results[0])
                .is_some_and(|it| it.1.op == Op::Unary(Unary::Round))
    };
    let quantizes = is_step(user) || analysis.only_user(result).is_some_and(|it| is_step(it.1));
    let shows = analysis.shape(vector).len() == 1 && !quantizes && analysis.is_rounded(result);
    let is_harmless: fn(f64) -> bool = match user.op {
        Op::Binary(Binary::Multiply) => |factor| factor == 0.0 || is_moderate(factor),
        _ => is_moderate,
    };
    !shows && analysis.may_all_be(vector, is_harmless)
}

fn reciprocal(build: &mut Builder<'_>, vector: ValueId) -> ValueId {
    let (one, sizes) = (build.constant(zmlc_runtime::Array::scalar(1.0f32)), build.sizes(vector));
    let ones = build.broadcast(one, &sizes);
    build.apply(Op::Binary(Binary::Divide), &[ones, vector], &sizes)
}

/// What `value` repeats, if that is one number or one for each of these channels.
fn per_channel(
    analysis: &Analysis<'_>,
    value: ValueId,
    channels: Option<usize>,
) -> Option<ValueId> {
    let view = analysis.view(value, false);
    let (last, len) = (view.sizes.len().checked_sub(1)?, analysis.shape(view.base).len());
    let is_vector = Some(view.sizes[last]) == channels
        && len == view.sizes[last]
        && view.stride(0..last) == Some(0)
        && view.is_dense_from(last);
    (len == 1 || is_vector).then_some(view.base)
}

fn convolve(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    (node, conv): (&Node, &Conv),
    Choice { images, slides, filter, .. }: Choice,
    tail: &Tail,
) -> Option<()> {
    let (input, weights, [outputs, inputs, ..]) =
        (node.operands[0], node.operands[1], filter.sizes);
    // A signal is an image one pixel high.
    let lifted = |view: &View, axes: &[usize], at: usize| {
        let mut strides = permuted(&view.strides, axes);
        strides.splice(at..at, (axes.len() == 3).then_some(0));
        <[usize; 4]>::try_from(strides).ok()
    };
    let [scale, bias] = tail.folded(&mut patch.build(), outputs);
    let stored = analysis.view(weights, true);
    let stored = (stored.base, float(stored.dtype)?, lifted(&stored, &conv.filter, 2)?);
    let packed = patch.packed(filter, stored, scale);

    let axes = [&conv.input[..1], &conv.input[2..], &conv.input[1..2]].concat();
    let view = analysis.view(input, false);
    let (input, strides) = if filter.method == Method::Direct
        && inputs * conv.groups <= FEW_CHANNELS
        && view.dtype == analysis.shape(view.base).dtype()
    {
        (view.base, lifted(&view, &axes, 1)?)
    } else {
        let dense = patch.build().transposed(input, &axes);
        let view = View::whole(dense, patch.build().types[dense]);
        (dense, lifted(&view, &Vec::from_iter(0..axes.len()), 1)?)
    };

    let layout = ConvLayout { images, slides, filter, strides };
    let (residual, added) = tail.residual.unzip();
    let call = ConvCall { layout, bias: bias.is_some(), residual, activation: tail.activation };
    let operands = [Some(patch.operand_as(input, DType::F32)), Some(packed), bias, added];
    let result = patch.result_as(tail.result, DType::F32);
    patch.call(
        Call::Conv(Box::new(call)),
        &Vec::from_iter(operands.into_iter().flatten()),
        &[result],
    );
    Some(())
}
