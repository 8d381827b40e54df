//! Spelling a float model's products as a quantized model would, for the passes that select integers.
//!
//! Weights get a scale for each output. An input takes its range from calibration, or else from each token or image as it comes.

use std::{cell::RefCell, collections::HashMap};

use zmlc_kernel_abi::{
    Access, Activation, BinaryInstruction as B, Call, Element, Float, Fold, Instruction, MapCall,
    Nest, UnaryInstruction as U, Walk,
};
use zmlc_runtime::{Array, DType, ProductType};

use super::{conv, integer::Images, simplify};
use crate::{
    ir::{Binary, Block, Calibrated, Conv, Graph, Node, Op, Precision, Unary, ValueId},
    passes::{
        Builder,
        fusing::{
            analysis::{Analysis, rewrite_blocks},
            matrices::Product,
            rewrite::{Patch, Rewrite},
        },
        inverse, permuted,
    },
};

/// With fewer terms or outputs than this, a product gains too little.
const FEWEST: usize = 16;
/// Finding a range as the input comes is repaid if each of its values then meets this many weights.
const REPAID: usize = 96;
/// The least scale, which keeps the reciprocal of any finite.
const TINY: f32 = 1e-30;

/// A node whose input can be bytes.
struct Site<'a> {
    index: usize,
    node: &'a Node,
    input: ValueId,
    weights: ValueId,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Conv(&'a Conv),
    /// Its filter stays as it is, but reading bytes lets the layer before write them.
    Grouped,
    Product(Box<Product>),
}

fn sites<'a>(analysis: &Analysis<'a>) -> Vec<Site<'a>> {
    let site = |(index, node): (usize, &'a Node)| {
        let ([input, weights], kind) = match &node.op {
            Op::Conv(conv) if conv::suits(analysis, node) => {
                let is_plain = conv.strides.len() <= 2 && conv.spread.iter().all(|&it| it == 1);
                (is_plain && conv.input[0] == 0 && conv.precision == Precision::Default)
                    .then_some(())?;
                let filter = analysis.shape(node.operands[1]);
                let outputs = filter.dims()[conv.filter[0]].size();
                let kind = match conv.groups {
                    1 => (outputs.min(filter.len() / outputs) >= FEWEST)
                        .then_some(Kind::Conv(conv))?,
                    _ => Kind::Grouped,
                };
                ([node.operands[0], node.operands[1]], kind)
            }
            _ => {
                let product = Product::of(analysis, node).filter(Product::may_round)?;
                product.matrix.counts().iter().all(|&it| it >= FEWEST).then_some(())?;
                ([product.input.value, product.matrix.value], Kind::Product(product.into()))
            }
        };
        let is_float = Images::of(analysis, input, true).is_none() && !analysis.is_fixed(input);
        (is_float && analysis.is_fixed(weights)).then_some(Site {
            index,
            node,
            input,
            weights,
            kind,
        })
    };
    analysis.live().filter_map(site).collect()
}

impl Site<'_> {
    fn calibrated(&self, analysis: &Analysis<'_>, range: [f32; 2]) -> Calibrated {
        Calibrated {
            location: self.node.location,
            weights: analysis.sizes(self.weights),
            range: range.map(f32::to_bits),
        }
    }

    /// The weights that each value of the input meets.
    fn reuse(&self, analysis: &Analysis<'_>) -> usize {
        match &self.kind {
            Kind::Conv(conv) => {
                let (filter, strides) = (analysis.sizes(self.weights), conv.strides.iter());
                strides
                    .fold(filter.iter().product::<usize>() / filter[conv.filter[1]], |all, it| {
                        all / it
                    })
            }
            Kind::Grouped => 0,
            Kind::Product(product) => product.matrix.counts()[0],
        }
    }
}

/// Makes a graph without calls give the least and the greatest value of each input that can be calibrated, and lists those.
pub(crate) fn observe(graph: &mut Graph) -> Vec<Calibrated> {
    simplify(graph);
    let (main, found) = (graph.main.results.clone(), RefCell::default());
    rewrite_blocks(graph, |analysis| {
        (analysis.block.results == main).then_some(())?;
        let (mut block, sites) = (analysis.block.clone(), sites(analysis));
        let Block { types, nodes, results, .. } = &mut block;
        results.clear();
        for site in &sites {
            let mut build = Builder { types, nodes, location: site.node.location };
            let (wide, axes) =
                (build.converted(site.input, DType::F32), 0..analysis.shape(site.input).rank());
            for (function, start) in
                [(Binary::Minimum, f32::INFINITY), (Binary::Maximum, f32::NEG_INFINITY)]
            {
                results.push(build.reduced(
                    function,
                    wide,
                    Array::scalar(start),
                    axes.clone().collect(),
                ));
            }
        }
        found.replace(sites.iter().map(|it| it.calibrated(analysis, [0.0; 2])).collect());
        Some(block)
    });
    found.into_inner()
}

pub(super) fn quantize(graph: &mut Graph) {
    let (main, ranges) = (graph.main.results.clone(), graph.ranges.clone());
    if graph.products == ProductType::Int8 {
        rewrite_blocks(graph, |it| {
            quantize_in(it, if it.block.results == main { &ranges } else { &[] })
        });
        simplify(graph);
    }
}

fn quantize_in(analysis: &Analysis<'_>, ranges: &[Calibrated]) -> Option<Block> {
    let (mut rewrite, sites) = (Rewrite::new(analysis.block), sites(analysis));
    let range = |at: usize| ranges[at].range.map(f32::from_bits);
    // At other sizes than those that were calibrated, a model may have other layers.
    let is_own =
        |(at, site): (usize, &Site<'_>)| site.calibrated(analysis, range(at)) == ranges[at];
    let is_calibrated = ranges.len() == sites.len() && sites.iter().enumerate().all(is_own);
    // By each input, and the axes that its tokens are made of.
    let mut rounded = HashMap::new();
    for (at, site) in sites.iter().enumerate() {
        let (range, &Site { index, node, input, .. }) = (is_calibrated.then(|| range(at)), site);
        if range.is_none() && site.reuse(analysis) < REPAID {
            continue;
        }
        let product = if let Kind::Product(product) = &site.kind { Some(product) } else { None };
        let key = (input, product.map(|it| &it.input.axes));
        let is_positive = is_rectified(analysis, input);
        // All readers of a rectified image take its bytes, so that its floats are never stored.
        if let (Some(range), None, true) = (range, product, is_positive)
            && !analysis.block.results.contains(&input)
            && !rounded.contains_key(&key)
            && let Some((maker, own)) = analysis.position(input).zip(analysis.maker(input))
        {
            rewrite.patch(maker, own, |patch| {
                let build = &mut patch.build();
                let exact = build.value(DType::F32, &analysis.sizes(input));
                build.nodes.push(Node { results: vec![exact], ..own.clone() });
                let made = within(build, exact, range);
                build.define(input, Op::Reshape, &[made]);
                rounded.insert(key, input);
                Some(())
            });
        }
        rewrite.patch(index, node, |patch| {
            let input = *rounded.entry(key).or_insert_with(|| {
                let build = &mut patch.build();
                let input = product.map_or(input, |it| as_signals(build, it));
                let wide = build.converted(input, DType::F32);
                match range {
                    Some(range) => within(build, wide, range),
                    None => by_own_range(build, wide, is_positive),
                }
            });
            site.rewrite(analysis, patch, input);
            Some(())
        });
    }
    rewrite.finish()
}

impl Site<'_> {
    fn rewrite(&self, analysis: &Analysis<'_>, patch: &mut Patch<'_>, input: ValueId) {
        let (result, sizes) = (self.node.results[0], analysis.sizes(self.weights));
        let (filter, conv) = match &self.kind {
            Kind::Grouped => (patch.operand_as(self.weights, DType::F32), self.node.op.clone()),
            Kind::Conv(conv) => {
                let rows = patch.build().transposed(self.weights, &conv.filter);
                let filter = rounded_rows(patch, rows, &permuted(&sizes, &conv.filter));
                (filter, Op::Conv(Conv { filter: (0..sizes.len()).collect(), ..(*conv).clone() }))
            }
            Kind::Product(product) => {
                let ([tokens, _], [outputs, depth]) =
                    (product.input.counts(), product.matrix.counts());
                let rows = patch.build().transposed(self.weights, &product.matrix.axes.concat());
                let (filter, build) =
                    (rounded_rows(patch, rows, &[outputs, depth, 1]), &mut patch.build());
                let made =
                    build.apply(Op::Conv(pointwise()), &[input, filter], &[tokens, 1, outputs]);
                let made = build.converted(made, analysis.shape(result).dtype());
                return product.define(build, made);
            }
        };
        let made = patch.result_as(result, DType::F32);
        patch.build().define(made, conv, &[input, filter]);
    }
}

/// Each token as a signal of one position, so that its product is a [`pointwise`] convolution.
fn as_signals(build: &mut Builder<'_>, Product { input, .. }: &Product) -> ValueId {
    let (turned, [tokens, depth]) =
        (build.transposed(input.value, &input.axes.concat()), input.counts());
    build.reshaped(turned, &[tokens, 1, depth])
}

fn pointwise() -> Conv {
    let (axes, one) = (inverse(&[0, 2, 1]), || vec![1]);
    Conv {
        input: axes.clone(),
        filter: vec![0, 1, 2],
        output: axes,
        strides: one(),
        padding: vec![[0; 2]],
        spread: one(),
        dilation: one(),
        groups: 1,
        precision: Precision::Default,
    }
}

fn is_rectified(analysis: &Analysis<'_>, value: ValueId) -> bool {
    match analysis.maker(value).and_then(|it| analysis.activation(it)) {
        Some((Activation::Clamp(low, _), _)) => f32::from_bits(low) >= 0.0,
        other => matches!(other, Some((Activation::Relu, _))),
    }
}

/// `x` through unsigned bytes that span a range.
fn within(build: &mut Builder<'_>, x: ValueId, [least, most]: [f32; 2]) -> ValueId {
    let scale = (most.max(0.0) / 255.0 - least.min(0.0) / 255.0).max(TINY);
    let zero = build.constant(Array::scalar((-least / scale).round_ties_even() as u8));
    let (scale, zero) = (build.constant(Array::scalar(scale)), build.converted(zero, DType::F32));
    through_bytes(build, x, (scale, Some(zero)), DType::U8)
}

/// `x` through bytes with a scale for each item along its first axis.
fn by_own_range(build: &mut Builder<'_>, x: ValueId, is_positive: bool) -> ValueId {
    let sizes = build.sizes(x);
    let (dtype, steps, size) = match is_positive {
        true => (DType::U8, 255.0, x),
        false => (DType::I8, 127.0, build.apply(Op::Unary(Unary::Abs), &[x], &sizes)),
    };
    let most = build.reduced(
        Binary::Maximum,
        size,
        Array::scalar(f32::NEG_INFINITY),
        (1..sizes.len()).collect(),
    );
    let scales = with_number(build, Binary::Multiply, most, 1.0 / steps);
    let scales = with_number(build, Binary::Maximum, scales, TINY);
    through_bytes(build, x, (scales, None), dtype)
}

fn with_number(build: &mut Builder<'_>, function: Binary, x: ValueId, number: f32) -> ValueId {
    let number = build.constant(Array::scalar(number));
    with(build, function, x, number)
}

/// `other` is a scalar, or lies along the first axis of `x`.
fn with(build: &mut Builder<'_>, function: Binary, x: ValueId, other: ValueId) -> ValueId {
    let (sizes, places) = (build.sizes(x), (0..build.types[other].rank()).collect());
    let other = build.apply(Op::Broadcast { places }, &[other], &sizes);
    build.apply(Op::Binary(function), &[x, other], &sizes)
}

fn through_bytes(
    build: &mut Builder<'_>,
    x: ValueId,
    (scale, zero): (ValueId, Option<ValueId>),
    dtype: DType,
) -> ValueId {
    let (sizes, steps) = (build.sizes(x), with(build, Binary::Divide, x, scale));
    let steps = build.apply(Op::Unary(Unary::Round), &[steps], &sizes);
    let steps = zero.map_or(steps, |zero| with(build, Binary::Add, steps, zero));
    let steps =
        build.clamped(steps, if dtype == DType::U8 { [0.0, 255.0] } else { [-127.0, 127.0] });
    let bytes = build.converted(steps, dtype);
    let wide = build.converted(bytes, DType::F32);
    let centred = zero.map_or(wide, |zero| with(build, Binary::Subtract, wide, zero));
    with(build, Binary::Multiply, centred, scale)
}

/// Weights, as f32 of these sizes, through signed bytes with a scale for each item along the first. Maps find those, since a plan can call them.
fn rounded_rows(patch: &mut Patch<'_>, weights: ValueId, sizes: &[usize]) -> ValueId {
    let (rows, depth) = (sizes[0], sizes[1..].iter().product::<usize>());
    let access = |walks: [Walk; 2]| Access { start: 0, walks: walks.into() };
    let (each, by_row) =
        (access([Walk::Stride(depth as i64), Walk::UNIT]), access([Walk::UNIT, Walk::STILL]));
    let map = |fold, operands, out: &Access, code| {
        let nests = vec![Nest { sizes: vec![rows, depth], out: out.clone(), code }];
        Box::new(MapCall { operands: vec![Element::Float(Float::F32); operands], fold, nests })
    };
    let (weights, scales) = (patch.operand_as(weights, DType::F32), patch.room(rows));
    let code = vec![
        Instruction::Read(0, each.clone()),
        Instruction::Unary(U::Abs, 0),
        Instruction::Number((1f32 / 127.0).to_bits()),
        Instruction::Binary(B::Multiply, [1, 2]),
        Instruction::Number(TINY.to_bits()),
        Instruction::Binary(B::Maximum, [3, 4]),
    ];
    patch.call(Call::Map(map(Some(Fold::Max), 1, &by_row, code)), &[weights], &[scales]);
    let code = vec![
        Instruction::Read(0, each.clone()),
        Instruction::Read(1, by_row),
        Instruction::Binary(B::Divide, [0, 1]),
        Instruction::Unary(U::Round, 2),
    ];
    let bytes = patch.build().value(DType::I8, sizes);
    patch.call(Call::MapToBytes(map(None, 2, &each, code)), &[weights, scales], &[bytes]);
    let build = &mut patch.build();
    let wide = build.converted(bytes, DType::F32);
    with(build, Binary::Multiply, wide, scales)
}
