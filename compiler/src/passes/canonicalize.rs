//! Composing chains of transposes, reshapes and broadcasts, and dropping ops that change nothing.

use zmlc_runtime::Shape;

use crate::ir::{Block, Node, Op, ValueId};

/// For each axis of a result, the operand's axis that it runs along. Axes of one element, and those
/// along which values repeat, have none.
type Origins = Vec<Option<usize>>;

/// The nodes that it bypasses are left for `prune`.
pub(crate) fn canonicalize(block: &mut Block) {
    let makers = block.makers();
    let Block { types, nodes, results, .. } = block;
    let mut now: Vec<ValueId> = (0..types.len()).collect();
    // A decomposition must keep reading its composite's inputs, which is all that analyses see of it.
    let mut marked = vec![false; types.len()];
    for (_, inputs) in nodes.iter().filter_map(Node::composite) {
        inputs.iter().for_each(|&id| marked[id] = true);
    }
    for index in 0..nodes.len() {
        let (earlier, [node, ..]) = nodes.split_at_mut(index) else { break };
        node.reads_mut().for_each(|id| *id = now[*id]);
        let (Some(&(mut operand)), &[result]) = (node.operands.first(), &node.results[..]) else {
            continue;
        };
        while let Some(inner) = makers[operand].filter(|_| !marked[operand]).map(|at| &earlier[at])
            && let [source] = inner.operands[..]
            && let Some(op) =
                compose([&inner.op, &node.op], [source, operand, result].map(|id| types[id]))
        {
            (node.op, node.operands[0], operand) = (op, source, source);
        }
        if is_identity(&node.op, types[operand], types[result]) {
            now[result] = operand;
            marked[operand] |= marked[result];
        }
    }
    results.iter_mut().for_each(|id| *id = now[*id]);
}

/// The origins of a transpose, a broadcast, or a reshape that only adds and removes axes of one element.
pub(crate) fn origins(op: &Op, from: &Shape, to: &Shape) -> Option<Origins> {
    let mut origins = vec![None; to.rank()];
    match op {
        Op::Transpose { order } => origins = order.iter().copied().map(Some).collect(),
        Op::Broadcast { places } => {
            places.iter().enumerate().for_each(|(axis, &place)| origins[place] = Some(axis))
        }
        Op::Reshape if long(from).map(|it| it.1).eq(long(to).map(|it| it.1)) => {
            long(from).zip(long(to)).for_each(|(old, new)| origins[new.0] = Some(old.0));
        }
        _ => return None,
    }
    Some(origins.into_iter().map(|it| it.filter(|&axis| from.dims()[axis].size() != 1)).collect())
}

/// The axes that do not have one element, with their sizes.
fn long(shape: &Shape) -> impl Iterator<Item = (usize, usize)> {
    shape.sizes().enumerate().filter(|&(_, size)| size != 1)
}

/// Whether the result has the operand's elements, once each and in their order.
fn keeps_order(op: &Op, from: &Shape, to: &Shape) -> bool {
    let in_order = |origins: Origins| origins.iter().flatten().is_sorted();
    *op == Op::Reshape || (from.len() == to.len() && origins(op, from, to).is_some_and(in_order))
}

/// One op that does what two in a row do, given the types before, between and after them.
fn compose([first, second]: [&Op; 2], [from, between, to]: [&Shape; 3]) -> Option<Op> {
    if keeps_order(first, from, between) && keeps_order(second, between, to) {
        return Some(Op::Reshape);
    }
    // The CPU plugin aborts when it has to copy packed elements into another layout.
    if to.dtype().is_integer() && to.dtype().bits() < 8 {
        return None;
    }
    let (inner, outer) = (origins(first, from, between)?, origins(second, between, to)?);
    let both: Origins = outer.into_iter().map(|axis| inner[axis?]).collect();
    if from.len() == to.len() && both.iter().flatten().is_sorted() && !to.is_empty() {
        return Some(Op::Reshape);
    }
    // An axis of one element can stand in any place that no other takes.
    let mut free = (0..to.rank()).filter(|&place| both[place].is_none());
    let place = |axis| both.iter().position(|&origin| origin == Some(axis)).or_else(|| free.next());
    let places: Vec<usize> = (0..from.rank()).map(place).collect::<Option<_>>()?;
    if from.rank() < to.rank() || !from.sizes().eq(places.iter().map(|&at| to.dims()[at].size())) {
        return Some(Op::Broadcast { places });
    }
    let mut order: Vec<usize> = (0..to.rank()).collect();
    order.sort_by_key(|&axis| places[axis]);
    Some(Op::Transpose { order })
}

/// Whether the result is the first operand.
fn is_identity(op: &Op, from: &Shape, to: &Shape) -> bool {
    from.same_type(to)
        && match op {
            Op::Convert | Op::Bitcast | Op::Slice { .. } | Op::DynamicSlice | Op::Concat { .. } => {
                true
            }
            Op::Pad { low, interior, .. } => {
                low.iter().all(|&it| it == 0) && interior.iter().all(|&it| it == 0)
            }
            Op::Reverse { axes } => axes.iter().all(|&axis| from.dims()[axis].size() == 1),
            _ => keeps_order(op, from, to),
        }
}

#[cfg(test)]
mod tests {
    use zmlc_runtime::shape;

    use super::*;
    use crate::{
        Tensor,
        passes::{
            prune,
            testing::{ops, traced},
            verified,
        },
    };

    fn canonical(input: Shape, function: impl FnOnce(Tensor) -> Tensor) -> Vec<Op> {
        let mut graph = traced([input], |x| vec![function(x[0])]);
        canonicalize(&mut graph.main);
        prune(&mut graph.main);
        ops(verified(&graph, "canonicalize").unwrap())
    }

    #[test]
    fn chains_become_one_op() {
        let cube = || shape![2, 3, 4; f32];
        let turned =
            canonical(cube(), |x| x.swap_axes(0, 1).unsqueeze(0).swap_axes(2, 3).squeeze(0));
        assert_eq!(turned, [Op::Transpose { order: vec![1, 2, 0] }]);
        assert_eq!(canonical(cube(), |x| x.flatten().unsqueeze(0).reshape([6, 4])), [Op::Reshape]);
        let spread = canonical(shape![2, 3; f32], |x| x.expand(0, 5).swap_axes(0, 2).expand(1, 7));
        assert_eq!(spread, [Op::Broadcast { places: vec![2, 0] }]);
    }

    #[test]
    fn identities_go() {
        let square = || shape![3, 3; f32];
        assert_eq!(canonical(square(), |x| (0..20_000).fold(x, |x, _| x.swap_axes(0, 1))), []);
        assert_eq!(
            canonical(square(), |x| x.slice(0, ..).pad(1, 0, 0, 1).flatten().reshape([3, 3])),
            []
        );
    }

    #[test]
    fn what_moves_elements_stays() {
        let square = || shape![3, 3; f32];
        assert_eq!(
            canonical(square(), |x| x.swap_axes(0, 1).flatten().reshape([3, 3])),
            [Op::Transpose { order: vec![1, 0] }]
        );
        assert_eq!(canonical(shape![2, 3; f32], |x| x.reshape([3, 2]).swap_axes(0, 1)).len(), 2);
        assert_eq!(canonical(square(), |x| x.reverse(0)), [Op::Reverse { axes: vec![0] }]);
        assert!(matches!(canonical(square(), |x| x.pad(0, 1, -1, 0))[..], [_, Op::Pad { .. }]));
    }
}
