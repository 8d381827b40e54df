//! Giving one call to a depthwise convolution and those before and after it.
//!
//! Such layers do little work for each value, so they wait for memory. The kernel runs all of them on a
//! strip of rows at a time, and what lies between them stays in the cache.

use zmlc_kernel_abi::{Call, ConvCall, Method};

use crate::{
    ir::{Block, Node, ValueId},
    passes::fusing::{analysis::Analysis, rewrite::Rewrite},
};

/// An image between two layers needs this many floats before it is worth keeping in the cache.
const IMAGE: usize = 64 << 10;

/// And this many rows.
const ROWS: usize = 24;

/// Each strip reads every filter, so a filter may have only this many floats.
const FILTER: usize = 64 << 10;

/// A convolution's call.
struct Layer {
    index: usize,
    call: ConvCall,
    /// The input comes first.
    operands: Vec<ValueId>,
    result: ValueId,
}

impl Layer {
    fn of((index, node): (usize, &Node)) -> Option<Layer> {
        let (Call::Conv(call), operands) = node.kernel()? else { return None };
        let suits = call.layout.runs_in_strips() && call.layout.filter.packed_len() <= FILTER;
        suits.then_some(Layer { index, call: **call, operands, result: node.results[0] })
    }

    fn is_depthwise(&self) -> bool {
        self.call.layout.filter.method == Method::Depthwise
    }

    /// The layer that alone reads its result, if the two may share a call.
    fn next(&self, analysis: &Analysis<'_>) -> Option<Layer> {
        let next = Layer::of(analysis.only_user(self.result)?)?;
        let follows =
            next.operands[0] == self.result && next.call.layout.follows(&self.call.layout);
        let [_, rows, columns, channels] = self.call.layout.output_sizes();
        // Threads share an image by its rows, and a signal has only one.
        let is_large = rows * columns * channels >= IMAGE && rows >= ROWS;
        let is_only_input = !next.operands[1..].contains(&self.result);
        (follows && is_large && is_only_input && self.call.residual.is_none()).then_some(next)
    }
}

pub(super) fn chain(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    let mut taken = vec![false; analysis.block.nodes.len()];
    for first in analysis.live().filter_map(Layer::of) {
        if taken[first.index] {
            continue;
        }
        let mut layers = vec![first];
        if !layers[0].is_depthwise() {
            let Some(depthwise) = layers[0].next(analysis).filter(Layer::is_depthwise) else {
                continue;
            };
            layers.push(depthwise);
        }
        let is_pointwise = |it: &Layer| it.call.layout.filter.sizes[2..] == [1, 1];
        layers.extend(layers[layers.len() - 1].next(analysis).filter(is_pointwise));
        let [first, .., last] = &layers[..] else { continue };
        layers.iter().for_each(|layer| taken[layer.index] = true);
        let rest = layers.iter().flat_map(|layer| &layer.operands[1..]);
        let operands = Vec::from_iter([&first.operands[0]].into_iter().chain(rest).copied());
        let call = Call::Convs(layers.iter().map(|layer| layer.call).collect());
        rewrite.patch(last.index, &analysis.block.nodes[last.index], |patch| {
            patch.call(call, &operands, &[last.result]);
            Some(())
        });
    }
    rewrite.finish()
}
