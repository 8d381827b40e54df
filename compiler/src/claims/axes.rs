//! What each op does with the axes of its operands.

use zmlc_runtime::Shape;

use crate::ir::{Addressing, Block, Conv, Dot, Foreign, Node, Op, WindowAxis, others};

/// What becomes of the positions along one axis of an operand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// They are those of this axis of the results, and do not meet.
    Kept(usize),
    /// One value is computed from several of them.
    Combined,
    /// They are moved or picked, or it is not known.
    Moved,
}

fn kept_if(holds: bool, axis: usize) -> Fate {
    if holds { Fate::Kept(axis) } else { Fate::Moved }
}

fn kept_unless(is_combined: bool, axis: usize) -> Fate {
    if is_combined { Fate::Combined } else { Fate::Kept(axis) }
}

fn place(axes: &[usize], axis: usize) -> Option<usize> {
    axes.iter().position(|&it| it == axis)
}

/// Whether each element of the node's result follows from that of its operands at the same offset.
pub(super) fn keeps_offsets(node: &Node) -> bool {
    match &node.op {
        Op::Foreign(op) => matches!(**op, Foreign::TotalOrder(_)),
        other => other.is_elementwise() || *other == Op::Reshape,
    }
}

/// For a node that neither [keeps offsets](keeps_offsets) nor holds whole programs.
pub(super) fn fate(block: &Block, node: &Node, operand: usize, axis: usize) -> Fate {
    let shape = |operand: usize| block.types[node.operands[operand]];
    let size = |shape: &Shape| shape.dims().get(axis).map(|dim| dim.size());
    let (own, result) = (shape(operand), block.types[node.results[0]]);
    match &node.op {
        Op::Bitcast => kept_unless(axis >= result.rank(), axis),
        Op::Transpose { order } => place(order, axis).map_or(Fate::Moved, Fate::Kept),
        Op::Broadcast { places } => {
            kept_if(size(own) == Some(result.dims()[places[axis]].size()), places[axis])
        }
        Op::Slice { .. } | Op::DynamicSlice => kept_if(size(own) == size(result), axis),
        Op::DynamicUpdate => kept_if(size(shape(0)) == size(shape(1)), axis),
        Op::Pad { low, high, interior } => {
            kept_if((low[axis], high[axis], interior[axis]) == (0, 0, 0), axis)
        }
        Op::Reverse { axes } => kept_if(!axes.contains(&axis), axis),
        Op::Concat { .. } => kept_if(size(own) == size(result), axis),
        Op::Gather(_) if operand == 1 => kept_if(axis + 1 < own.rank(), axis),
        Op::Gather(addressing) => {
            let paired = place(&addressing.batch[0], axis).map(|at| addressing.batch[1][at]);
            let windowed = place(&window_axes(addressing, own), axis)
                .filter(|_| size(own) == Some(addressing.extents[axis]));
            paired.or(windowed.map(|at| shape(1).rank() - 1 + at)).map_or(Fate::Moved, Fate::Kept)
        }
        Op::Scatter(addressing) => {
            let count = node.results.len();
            let (windows, leading) = (window_axes(addressing, result), shape(count).rank() - 1);
            let is_whole = |&axis: &usize| {
                windows.contains(&axis) && addressing.extents[axis] == result.dims()[axis].size()
            };
            let paired = || place(&addressing.batch[1], axis).map(|at| addressing.batch[0][at]);
            let kept = match operand {
                _ if operand < count => {
                    Some(axis).filter(|it| addressing.batch[0].contains(it) || is_whole(it))
                }
                _ if operand == count || axis < leading => paired(),
                _ => Some(windows[axis - leading]).filter(is_whole),
            };
            kept.map_or(Fate::Moved, Fate::Kept)
        }
        Op::Dot(dot) => in_dot(dot, [shape(0), shape(1)], operand, axis),
        Op::Conv(conv) => in_conv(conv, shape(1), operand, axis),
        Op::Reduce { axes } => place(&others(own, axes), axis).map_or(Fate::Combined, Fate::Kept),
        Op::ReduceWindow(windows) | Op::SelectAndScatter(windows) => match windows[axis] {
            WindowAxis { size: 2.., .. } => Fate::Combined,
            WindowAxis { stride: 1, padding: [0, 0], spread: 1, .. } => Fate::Kept(axis),
            _ => Fate::Moved,
        },
        Op::Sort { axis: sorted } => kept_unless(axis == *sorted, axis),
        Op::TopK => kept_unless(axis + 1 == own.rank(), axis),
        Op::Fft { lengths, .. } => kept_unless(axis + lengths.len() >= own.rank(), axis),
        Op::TriangularSolve { left, .. } if operand == 1 => {
            kept_unless(axis + 1 + usize::from(*left) == own.rank(), axis)
        }
        Op::Cholesky | Op::TriangularSolve { .. } => kept_unless(axis + 2 >= own.rank(), axis),
        _ => Fate::Moved,
    }
}

/// The axes of the array that its slices keep.
fn window_axes(addressing: &Addressing, array: &Shape) -> Vec<usize> {
    others(array, &[&addressing.collapsed[..], &addressing.batch[0]].concat())
}

fn in_dot(Dot { batch, summed, .. }: &Dot, shapes: [&Shape; 2], side: usize, axis: usize) -> Fate {
    let free = |side: usize| others(shapes[side], &[&batch[side][..], &summed[side]].concat());
    let first = batch[0].len() + side * free(0).len();
    let kept = place(&batch[side], axis).or(place(&free(side), axis).map(|at| first + at));
    kept.map_or(Fate::Combined, Fate::Kept)
}

fn in_conv(conv: &Conv, filter: &Shape, operand: usize, axis: usize) -> Fate {
    let role = place(if operand == 0 { &conv.input } else { &conv.filter }, axis);
    match (operand, role) {
        (0, Some(0)) => Fate::Kept(conv.output[0]),
        // Rows may have been made groups, so that each has a filter of its own.
        (0, Some(1)) | (1, Some(0)) if conv.groups > 1 => Fate::Moved,
        (1, Some(0)) => Fate::Kept(conv.output[1]),
        (0, Some(role @ 2..)) if filter.dims()[conv.filter[role]].size() == 1 => {
            let at = role - 2;
            let is_plain = (conv.strides[at], conv.spread[at], conv.padding[at]) == (1, 1, [0, 0]);
            kept_if(is_plain, conv.output[role])
        }
        _ => Fate::Combined,
    }
}
