//! The tensor cores take a filter of 16-bit floats with its inputs innermost. XLA would transpose any other at every call.

use super::replace::Replacement;
use crate::{
    ir::{Conv, Node, Op},
    passes::{fusing::analysis::Analysis, inverse},
    trace::{node::emit, site::op},
};

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    let Op::Conv(conv) = &node.op else { return None };
    let (filter, result) = (node.operands[1], analysis.shape(node.results[0]).unnamed());
    let order = [&conv.filter[..1], &conv.filter[2..], &conv.filter[1..2]].concat();
    (analysis.is_fixed(filter)
        && analysis.shape(filter).dtype().bits() == 16
        && !order.is_sorted())
    .then_some(())?;
    let places = inverse(&order);
    let conv =
        Conv { filter: conv.filter.iter().map(|&axis| places[axis]).collect(), ..conv.clone() };
    Replacement::new(node.operands.clone(), move |given| {
        op("conv", given, || {
            emit(Op::Conv(conv), &[given[0], given[1].permuted(&order)?]).result(result)
        })
    })
}
