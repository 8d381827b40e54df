//! Giving convolutions and pooling their channels innermost, and keeping them there between layers.
//!
//! Each such op makes its result in the kernels' layout, and the traced value becomes a transpose of
//! that. An op that can work in any layout reads past the transpose and does the same, so the
//! transposes that anything still needs are those at the edges of a network.

use super::{
    conv,
    map::{FEWEST_ELEMENTS, is_sized_gather},
    pool,
};
use crate::{
    ir::{Addressing, Block, Composite, Conv, Node, Op, ValueId},
    passes::{Builder, fusing::analysis::Analysis, inverse, permuted},
};

/// A value in another layout. Axis `i` of `twin` is its axis `order[i]`.
#[derive(Clone)]
struct Moved {
    twin: ValueId,
    order: Vec<usize>,
}

/// An op in another layout.
struct Form {
    op: Op,
    /// How many of its operands, from the first, have the layout `taken`. The rest stay as they are.
    arrays: usize,
    taken: Vec<usize>,
    /// The layout of its results.
    given: Vec<usize>,
}

pub(super) fn lay_out(analysis: &Analysis<'_>) -> Option<Block> {
    let has_windows = |node: &Node| matches!(node.op, Op::Conv(_) | Op::ReduceWindow(_));
    analysis.block.nodes.iter().any(has_windows).then(|| rewrite(analysis, None))
}

/// Moves large transposes on, up to where a kernel or the caller needs their order. What a map stores on the way then
/// keeps the layout of its source.
pub(super) fn sink_transposes(analysis: &Analysis<'_>) -> Option<Block> {
    let block = analysis.block;
    let mut is_fixed = Vec::from_iter(block.types.iter().map(|it| it.len() < FEWEST_ELEMENTS));
    block.results.iter().for_each(|&id| is_fixed[id] = true);
    for node in block.nodes.iter().rev() {
        let is_memory = matches!(node.op, Op::Kernel(_))
            || node.op.is_control_flow()
            || matches!(node.op, Op::Size(_));
        if is_memory || node.op == Op::Reshape && is_fixed[node.results[0]] {
            node.reads().for_each(|id| is_fixed[id] = true);
        }
    }
    block
        .nodes
        .iter()
        .any(|it| matches!(it.op, Op::Kernel(_)))
        .then(|| rewrite(analysis, Some(&is_fixed)))
}

/// New layouts start at windows, or if it is given which values must stay as they are, at transposes.
fn rewrite(analysis: &Analysis<'_>, is_fixed: Option<&[bool]>) -> Block {
    let old = analysis.block;
    let mut block = old.clone();
    let mut moved: Vec<Option<Moved>> = vec![None; old.types.len()];
    for node in std::mem::take(&mut block.nodes) {
        let Block { types, nodes, .. } = &mut block;
        let mut build = Builder { types, nodes, location: node.location };
        let arrays = if let Op::Gather(_) = node.op { &node.operands[..1] } else { &node.operands };
        let order = arrays.iter().find_map(|&id| Some(&moved[id].as_ref()?.order[..]));
        let form = match (is_fixed, &node.op) {
            (None, _) => demanded(analysis, &node, order),
            // A gather along an axis that varies has that axis first only until the transpose after it.
            (_, Op::Transpose { .. })
                if order.is_none()
                    && analysis
                        .maker(node.operands[0])
                        .is_some_and(|it| is_sized_gather(analysis, it)) =>
            {
                None
            }
            (_, Op::Transpose { order: turned }) if order.is_none() => {
                carried(analysis, &node, &Vec::from_iter(0..turned.len()))
            }
            _ => None,
        };
        let Some(Form { op, arrays, taken, given }) =
            form.or_else(|| carried(analysis, &node, order?))
        else {
            build.nodes.push(node);
            continue;
        };
        let mut operands = node.operands.clone();
        for operand in &mut operands[..arrays] {
            *operand = match &moved[*operand] {
                Some(it) => build.transposed(it.twin, &permuted(&inverse(&it.order), &taken)),
                None => build.transposed(*operand, &taken),
            };
        }
        let twin = |&id: &ValueId| {
            build.value(analysis.shape(id).dtype(), &permuted(&analysis.sizes(id), &given))
        };
        let twins: Vec<ValueId> = node.results.iter().map(twin).collect();
        let results = node.results.clone();
        build.nodes.push(Node { op, operands, results: twins.clone(), ..node });
        for (result, twin) in results.into_iter().zip(twins) {
            build.define(result, Op::Transpose { order: inverse(&given) }, &[twin]);
            let may_move = !given.is_sorted() && is_fixed.is_none_or(|it| !it[result]);
            moved[result] = may_move.then(|| Moved { twin, order: given.clone() });
        }
    }
    block
}

/// The form that a kernel needs. `order` is the layout that an operand already has.
fn demanded(analysis: &Analysis<'_>, node: &Node, order: Option<&[usize]>) -> Option<Form> {
    match &node.op {
        Op::Conv(conv) if conv::suits(analysis, node) => {
            let last = |axes: &[usize]| [&axes[..1], &axes[2..], &axes[1..2]].concat();
            let axes = inverse(&last(&Vec::from_iter(0..conv.input.len())));
            let op = Op::Conv(Conv { input: axes.clone(), output: axes, ..conv.clone() });
            Some(Form { op, arrays: 1, taken: last(&conv.input), given: last(&conv.output) })
        }
        Op::ReduceWindow(_) => {
            let sizes = analysis.sizes(node.operands[0]);
            let (_, pooled) = pool::windows(analysis, node)?;
            let order = order.map_or_else(|| (0..sizes.len()).collect(), <[usize]>::to_vec);
            let places = permuted(&inverse(&order), &pooled);
            let (first, last) = (*places.iter().min()?, *places.iter().max()?);
            if last - first < pooled.len() && order[last + 1..].iter().any(|&axis| sizes[axis] > 1)
            {
                return carried(analysis, node, &order);
            }
            let mut rest: Vec<usize> =
                order.iter().copied().filter(|it| !pooled.contains(it)).collect();
            let channels = rest.iter().rposition(|&axis| sizes[axis] > 1).map(|at| rest.remove(at));
            let pooled = order.iter().copied().filter(|axis| pooled.contains(axis));
            carried(
                analysis,
                node,
                &rest.into_iter().chain(pooled).chain(channels).collect::<Vec<_>>(),
            )
        }
        _ => None,
    }
}

/// The form that takes its operands in the layout `order`, if that costs nothing.
fn carried(analysis: &Analysis<'_>, node: &Node, order: &[usize]) -> Option<Form> {
    // The CPU plugin aborts when it has to copy packed elements into another layout.
    let is_movable = |&id: &ValueId| {
        let shape = analysis.shape(id);
        let is_packed = shape.dtype().is_integer() && shape.dtype().bits() < 8;
        !shape.is_empty() && !is_packed
    };
    node.operands.iter().chain(&node.results).all(is_movable).then_some(())?;
    let (places, mut given, mut arrays) = (inverse(order), order.to_vec(), node.results.len());
    let op = match &node.op {
        op if op.is_elementwise() || matches!(op, Op::Composite(Composite::Activation(_))) => {
            arrays = node.operands.len();
            op.clone()
        }
        &Op::Concat { axis } => {
            arrays = node.operands.len();
            Op::Concat { axis: places[axis] }
        }
        Op::Transpose { order: turned } => {
            given = permuted(&inverse(turned), order);
            Op::Reshape
        }
        Op::Reshape => {
            given =
                regrouped([node.operands[0], node.results[0]].map(|id| analysis.sizes(id)), order)?;
            Op::Reshape
        }
        Op::Slice { starts, limits, steps } => {
            let [starts, limits, steps] = [starts, limits, steps].map(|it| permuted(it, order));
            Op::Slice { starts, limits, steps }
        }
        Op::Pad { low, high, interior } => Op::Pad {
            low: permuted(low, order),
            high: permuted(high, order),
            interior: permuted(interior, order),
        },
        Op::Reverse { axes } => Op::Reverse { axes: permuted(&places, axes) },
        Op::ReduceWindow(windows) => Op::ReduceWindow(permuted(windows, order)),
        Op::Gather(it) if it.batch[0].is_empty() && it.collapsed.len() < order.len() => {
            let leading = analysis.shape(node.operands[1]).rank() - 1;
            let kept = order.iter().filter(|axis| !it.collapsed.contains(axis));
            let moved =
                |axis: &usize| leading + axis - it.collapsed.iter().filter(|it| *it < axis).count();
            given = (0..leading).chain(kept.map(moved)).collect();
            let mut collapsed = permuted(&places, &it.collapsed);
            collapsed.sort_unstable();
            let (addressed, extents) =
                (permuted(&places, &it.addressed), permuted(&it.extents, order));
            Op::Gather(Box::new(Addressing { addressed, collapsed, extents, ..(**it).clone() }))
        }
        Op::Reduce { axes } => {
            given.retain(|axis| !axes.contains(axis));
            given
                .iter_mut()
                .for_each(|axis| *axis -= axes.iter().filter(|it| **it < *axis).count());
            let mut axes = permuted(&places, axes);
            axes.sort_unstable();
            Op::Reduce { axes }
        }
        _ => return None,
    };
    Some(Form { op, arrays, taken: order.to_vec(), given })
}

/// The layout that a reshape gives, unless it merges axes that are not neighbours in `order`.
fn regrouped([from, to]: [Vec<usize>; 2], order: &[usize]) -> Option<Vec<usize>> {
    let long = |sizes: &[usize]| Vec::from_iter((0..sizes.len()).filter(|&axis| sizes[axis] > 1));
    let stored: Vec<usize> = order.iter().copied().filter(|&axis| from[axis] > 1).collect();
    let place = |axis: usize| stored.iter().position(|&it| it == axis);
    // Each new axis, after the place of the first old axis of the run that it is cut from.
    let (mut cut, mut new) = (Vec::new(), long(&to).into_iter());
    let (mut have, mut made, mut first, mut last) = (1, 1, 0, 0);
    for axis in long(&from) {
        let at = place(axis)?;
        match have == made {
            true => first = at,
            false => (at == last + 1).then_some(())?,
        }
        (have, last) = (have * from[axis], at);
        while made < have {
            let axis = new.next()?;
            made *= to[axis];
            cut.push((first, axis));
        }
    }
    cut.sort_unstable();
    let short = (0..to.len()).filter(|&axis| to[axis] == 1);
    Some(short.chain(cut.into_iter().map(|(_, axis)| axis)).collect())
}

#[test]
fn reshapes_keep_a_layout_unless_they_merge_across_it() {
    let from = |to: &[usize]| regrouped([vec![2, 6, 4, 5], to.to_vec()], &[0, 2, 3, 1]);
    assert_eq!(from(&[2, 6, 20]), Some(vec![0, 2, 1]));
    assert_eq!(from(&[2, 3, 2, 1, 10, 2]), Some(vec![3, 0, 4, 5, 1, 2]));
    assert_eq!([from(&[2, 120]), from(&[12, 4, 5]), from(&[2, 3, 8, 5])], [None, None, None]);
}
