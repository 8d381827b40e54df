//! Sparing a convolution's input its trip through memory.
//!
//! A pointwise convolution computes the map before it a few pixels at a time, whatever that map is. A result that only
//! filters in bf16 read is stored in bf16, as they would round it anyway.

use std::collections::HashMap;

use zmlc_kernel_abi::{Access, Call, ConvCall, LinkedCall, LinkedInput, Method, Nest, Slide, Walk};

use super::map::{change_walks, reorder};
use crate::{
    ir::{Block, Node, Op, ValueId},
    passes::fusing::{
        analysis::Analysis,
        rewrite::{OPERANDS, Rewrite},
    },
};

pub(super) fn link(analysis: &Analysis<'_>) -> Option<Block> {
    let layers = Vec::from_iter(
        analysis.live().filter_map(|(index, node)| Some((index, node, product(node)?))),
    );
    // For each value, how many filters in bf16 have it as their input alone.
    let mut rounded = vec![0; analysis.block.types.len()];
    for (_, _, (conv, operands)) in &layers {
        let rounds =
            conv.layout.filter.method == Method::BF16 && !operands[1..].contains(&operands[0]);
        rounded[operands[0]] += usize::from(rounds);
    }
    let (mut rewrite, mut narrowed) = (Rewrite::new(analysis.block), HashMap::new());
    for (index, node, (conv, mut operands)) in layers {
        let (mut result, filter) = (node.results[0], conv.layout.filter);
        let narrows = rounded[result] == analysis.uses(result)
            && conv.residual.is_none()
            && (filter.sizes[0] / filter.groups).is_multiple_of(2);
        let input = if let Some(&pairs) = narrowed.get(&operands[0]) {
            operands[0] = pairs;
            LinkedInput::Narrow
        } else if let Some((input, own)) = mapped(analysis, &conv, &operands) {
            operands.splice(..1, own);
            input
        } else if narrows {
            LinkedInput::Wide
        } else {
            continue;
        };
        rewrite.patch(index, node, |patch| {
            if narrows {
                result = patch.room(analysis.shape(result).len() / 2);
                narrowed.insert(node.results[0], result);
            }
            patch.call(
                Call::Linked(Box::new(LinkedCall { input, conv, narrows })),
                &operands,
                &[result],
            );
            Some(())
        });
    }
    rewrite.finish()
}

/// A convolution that is a product of dense windows, and its operands.
fn product(node: &Node) -> Option<(ConvCall, Vec<ValueId>)> {
    let (Call::Conv(conv), operands) = node.kernel()? else { return None };
    let suits = matches!(conv.layout.filter.method, Method::Direct | Method::BF16)
        && conv.layout.is_dense();
    suits.then_some((**conv, operands))
}

/// The map that makes its input for it alone, and that map's operands.
fn mapped(
    analysis: &Analysis<'_>,
    conv: &ConvCall,
    operands: &[ValueId],
) -> Option<(LinkedInput, Vec<ValueId>)> {
    // Any other window would have pixels computed twice, or in short runs.
    let is_pointwise = conv.layout.slides.iter().all(|it| *it == Slide::pointwise(it.inputs));
    let mut input = Some(operands[0]).filter(|it| is_pointwise && !operands[1..].contains(it))?;
    let maker = loop {
        match analysis.maker(input).filter(|_| analysis.uses(input) == 1)? {
            reshape if reshape.op == Op::Reshape => input = reshape.operands[0],
            maker => break maker,
        }
    };
    let (Call::Map(map), own) = maker.kernel()? else { return None };
    let (width, mut map) = (conv.layout.input_sizes()[3], (**map).clone());
    map.nests.iter_mut().for_each(|nest| cut_into_rows(nest, width));
    (map.makes_rows(width) && own.len() + operands.len() <= OPERANDS)
        .then_some((LinkedInput::Mapped(map), own))
}

/// Puts its loops in the order of the result, and makes two of a last one that runs through several rows.
fn cut_into_rows(nest: &mut Nest, width: usize) {
    let mut order = Vec::from_iter(0..nest.sizes.len());
    order
        .sort_by_key(|&at| (nest.sizes[at] > 1, -nest.out.walks[at].at(nest.sizes[at].min(2) - 1)));
    reorder(nest, &order);
    let last = nest.sizes.len() - 1;
    let (turns, is_even) =
        (nest.sizes[last], |it: &Access| matches!(it.walks[last], Walk::Stride(_)));
    if turns > width && turns.is_multiple_of(width) && nest.accesses().all(is_even) {
        nest.sizes.splice(last.., [turns / width, width]);
        change_walks(nest, |walks| walks.insert(last, Walk::Stride(walks[last].at(width))));
    }
}
