//! Keeping the large values that only kernels read in a workspace, which the runtime reuses from call to call.
//!
//! XLA allocates its temporaries anew each time, and past a few megabytes they come as untouched pages, whose faults can
//! take as long as the model. The calls that use the workspace hand a token on, so they run in the order that was planned.

use crate::ir::Deriving;
use std::{collections::BTreeMap, ops::Range};

use zmlc_kernel_abi::{Staging, TOKEN_BYTES};
use zmlc_runtime::{DType, shape};

use crate::{
    intern,
    ir::{Block, Graph, Node, Op, ValueId},
    passes::prune,
};

/// The bytes in the smallest value that it holds, and in the smallest workspace.
const SMALLEST_VALUE: usize = 32 << 10;
const SMALLEST: usize = 512 << 10;
/// Up to this many bytes of the workspace are set apart for values of one size each.
const SET_APART: usize = 8 << 20;
const ALIGNMENT: usize = 64;

pub(super) fn stage(graph: &mut Graph) {
    // If one of these failed, no later kernel would give the workspace back.
    let may_fail = graph.main.any(&|node| matches!(node.op, Op::Custom(_) | Op::Foreign(_)));
    if may_fail || graph.deriving == Deriving::Nothing {
        return;
    }
    let (places, bytes) = lay_out(&graph.main);
    if bytes < SMALLEST {
        return;
    }
    graph.plan_mut().workspace = bytes;
    let Block { types, nodes, .. } = &mut graph.main;
    let uses = |node: &Node| {
        is_plain_kernel(node)
            && node.operands.iter().chain(&node.results).any(|&id| places[id].is_some())
    };
    let mut staged =
        Vec::from_iter(nodes.iter_mut().filter(|node| uses(node))).into_iter().peekable();
    let mut token = None;
    while let Some(Node { op: Op::Kernel(call), operands, results, .. }) = staged.next() {
        let [inputs, outputs] = [&mut *operands, &mut *results].map(|values| {
            let all = values.iter().map(|&id| places[id].clone()).collect();
            values.retain(|&id| places[id].is_none());
            all
        });
        let (is_first, is_last) = (token.is_none(), staged.peek().is_none());
        call.description.staging = Some(Staging { bytes, is_first, is_last, inputs, outputs });
        types.push(intern::shape(shape![TOKEN_BYTES; u8]));
        operands.extend(token.replace(types.len() - 1));
        results.extend(token);
    }
    prune(&mut graph.main);
}

fn is_plain_kernel(node: &Node) -> bool {
    matches!(&node.op, Op::Kernel(call) if call.in_place.is_empty())
}

/// The bytes of each value that goes into the workspace, and the size of that.
fn lay_out(block: &Block) -> (Vec<Option<Range<usize>>>, usize) {
    // A reshape is the value that it reshapes.
    let mut origins = Vec::from_iter(0..block.types.len());
    // For each that a kernel makes and only kernels read, the last node that needs it.
    let mut ends: Vec<Option<usize>> = vec![None; origins.len()];
    for (index, node) in block.nodes.iter().enumerate() {
        if node.op == Op::Reshape {
            origins[node.results[0]] = origins[node.operands[0]];
            continue;
        }
        let end = is_plain_kernel(node).then_some(index);
        node.reads().for_each(|id| ends[origins[id]] = ends[origins[id]].and(end));
        for &id in &node.results {
            let shape = block.types[id];
            ends[id] = end.filter(|_| {
                matches!(shape.dtype(), DType::F32 | DType::U8 | DType::I8)
                    && shape.byte_size() >= SMALLEST_VALUE
            });
        }
    }
    block.results.iter().for_each(|&id| ends[origins[id]] = None);

    let (mut places, mut bytes) = (vec![None; origins.len()], 0);
    // By their start, each with its end and its value.
    let mut taken: BTreeMap<usize, (usize, ValueId)> = BTreeMap::new();
    // Threads share a value by its rows. Where one of the same size lay before, each thus writes what is in its own cache.
    let (mut slots, mut top) = (BTreeMap::<usize, Vec<usize>>::new(), 0);
    for (index, node) in block.nodes.iter().enumerate() {
        for &id in node.results.iter().filter(|&&id| ends[id].is_some()) {
            taken.retain(|_, &mut (_, value)| ends[value] >= Some(index));
            let len = block.types[id].byte_size();
            let is_free = |&start: &usize| {
                taken.range(..start + len).next_back().is_none_or(|(_, &(end, _))| end <= start)
            };
            let own = slots.entry(len).or_default();
            let start = own.iter().copied().find(is_free).unwrap_or_else(|| {
                if 4 * len <= SET_APART && top + len <= SET_APART && is_free(&top) {
                    own.push(top);
                    let end = (top + len).next_multiple_of(ALIGNMENT);
                    return std::mem::replace(&mut top, end);
                }
                // The first gap is the likeliest to be in the cache.
                let ends = taken.values().map(|it| it.0.next_multiple_of(ALIGNMENT));
                [0].into_iter().chain(ends).find(is_free).expect("there is room after the last")
            });
            taken.insert(start, (start + len, id));
            (places[id], bytes) = (Some(start..start + len), bytes.max(start + len));
        }
    }
    (origins.iter().map(|&origin| places[origin].clone()).collect(), bytes)
}
