//! Finding a range along which each row gets the result that it would get alone, so that a server may join requests along it.

use zmlc_runtime::{Shape, Signature, Size, shapes::Symbol};

use crate::ir::{Block, Graph, Node, Op, SizeOp, WindowAxis};

/// The graph must have no calls. Anything that is not plainly independent is taken not to be.
pub(super) fn independent(graph: &Graph, signature: &Signature) -> Option<&'static str> {
    let shapes = || {
        signature.inputs().map(|it| &it.shape).chain(signature.outputs().iter().map(|it| &it.shape))
    };
    let candidates = signature.inputs().next()?.shape.extents().filter_map(Size::symbol);
    let has_once = |rows: Symbol| {
        shapes().all(|it| it.extents().filter(|&it| has(it, rows)).eq([Size::from(rows)]))
    };
    let is_fixed = |it: &Shape| it.extents().all(|it| it.symbols().iter().all(|it| it.serial == 0));
    let mut found = candidates.filter(|&rows| has_once(rows) && keeps_apart(&graph.main, rows));
    found.next().filter(|_| shapes().all(is_fixed)).map(|it| it.name)
}

fn has(size: Size, rows: Symbol) -> bool {
    size.fixed().is_none() && size.symbols().contains(&rows)
}

/// The distance between a value's rows, by value. It is unknown for one that repeats along them, or has none.
fn keeps_apart(block: &Block, rows: Symbol) -> bool {
    let mut distances: Vec<Option<Size>> = vec![None; block.types.len()];
    let outermost = |shape: &Shape| {
        let axis = shape.extents().position(|it| has(it, rows))?;
        (shape.dims()[axis].extent() == Size::from(rows))
            .then(|| shape.extents().skip(axis + 1).product())
    };
    for &id in block.arguments.iter().chain(&block.captures) {
        distances[id] = outermost(block.types[id]);
    }
    let is_placed = |id: usize, distances: &[Option<Size>]| {
        distances[id].is_none() || distances[id] == outermost(block.types[id])
    };
    let are_given_plainly =
        block.arguments.iter().chain(&block.captures).all(|&id| {
            distances[id].is_some() || !block.types[id].extents().any(|it| has(it, rows))
        });
    let follows = |node: &Node| {
        let shapes = block.shapes(&node.operands);
        let is_once = |shape: &&Shape| {
            shape
                .extents()
                .filter(|&it| has(it, rows))
                .all(|it| it.exactly_over(rows).is_some_and(|it| !has(it, rows)))
                && shape.extents().filter(|&it| has(it, rows)).count() <= 1
        };
        let along = |operand: usize, axes: &[usize]| {
            axes.iter().any(|&axis| has(shapes[operand].dims()[axis].extent(), rows))
        };
        let mixes = match &node.op {
            Op::Size(SizeOp::Value(size) | SizeOp::Require { slack: size, .. }) => has(*size, rows),
            Op::Size(_) | Op::RandomBits | Op::Custom(_) | Op::Foreign(_) => true,
            &Op::Iota { axis } => has(block.types[node.results[0]].dims()[axis].extent(), rows),
            Op::Slice { .. } => {
                !shapes[0].extents().any(|it| has(it, rows))
                    && block.types[node.results[0]].extents().any(|it| has(it, rows))
            }
            Op::Reduce { axes } => along(0, axes),
            &Op::Concat { axis } | &Op::Sort { axis } => along(0, &[axis]),
            Op::TopK => along(0, &[shapes[0].rank() - 1]),
            Op::Dot(dot) => along(0, &dot.summed[0]),
            Op::Conv(conv) => along(0, &conv.input[1..]),
            Op::ReduceWindow(windows) => along(
                0,
                &Vec::from_iter((0..windows.len()).filter(|&it| windows[it] != WindowAxis::STILL)),
            ),
            Op::Gather(it) => along(0, &it.addressed),
            Op::Scatter(it) => {
                along(0, &it.addressed)
                    || it.batch[0].is_empty() && shapes[1].extents().any(|it| has(it, rows))
            }
            op if op.is_control_flow() => {
                !node.reads().all(|id| is_placed(id, &distances))
                    || !node.regions.iter().all(|it| keeps_apart(&it.block, rows))
            }
            _ => false,
        };
        // Within its axis, a row may have company on either side. That on the inside stays with it.
        let within = |id: usize| {
            let axis = block.types[id].extents().position(|it| has(it, rows))?;
            Some(
                distances[id]?
                    .exactly_over(block.types[id].extents().skip(axis + 1).product::<Size>()),
            )
        };
        let inside = Vec::from_iter(node.reads().filter_map(within));
        if mixes
            || !block.shapes(&node.results).iter().all(is_once)
            || inside.iter().any(|it| it.is_none() || *it != inside[0])
        {
            return false;
        }
        for &id in &node.results {
            let Some(axis) = block.types[id].extents().position(|it| has(it, rows)) else {
                continue;
            };
            let inner: Size = block.types[id].extents().skip(axis + 1).product();
            distances[id] = match node.op {
                Op::Reshape => distances[node.operands[0]],
                _ => inside.first().copied().flatten().map(|it| it * inner),
            };
            let fits = |distance: Size| {
                distance
                    .exactly_over(inner)
                    .and_then(|it| block.types[id].dims()[axis].extent().exactly_over(it * rows))
            };
            if distances[id].is_some_and(|it| fits(it).is_none()) {
                return false;
            }
        }
        true
    };
    are_given_plainly
        && block.nodes.iter().all(follows)
        && block.results.iter().all(|&id| is_placed(id, &distances))
}
