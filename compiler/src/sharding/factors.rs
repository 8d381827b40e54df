//! Along which axes an op can be computed a part at a time.
//!
//! Axes that must be cut alike share a number, their factor. One that no result has is summed over. An axis without a factor must be whole.

use zmlc_runtime::{Shape, shapes::Quantization};

use crate::ir::{Addressing, Binary, Block, Composite, Node, Op, WindowAxis, others};

/// For each axis of a value.
pub(super) type Factors = Vec<Option<usize>>;

/// Those of each operand, and then of each result. `is_zero` tells whether an operand is a constant 0.
pub(super) fn of(block: &Block, node: &Node, is_zero: impl Fn(usize) -> bool) -> Vec<Factors> {
    let shapes = block.shapes(&[&node.operands[..], &node.results].concat());
    let mut table = Table {
        factors: shapes.iter().map(|it| vec![None; it.rank()]).collect(),
        shapes,
        count: 0,
    };
    let (out, last) = (node.operands.len(), table.shapes.len().saturating_sub(1));
    if node.results.is_empty() || table.shapes.iter().any(|it| it.is_empty()) {
        return table.factors;
    }
    let (first, result) = (table.shapes[0], table.shapes[last]);
    let size = |shape: &Shape, axis: usize| shape.dims()[axis].size();
    match &node.op {
        op if op.is_elementwise() => table.aligned(|_| true),
        Op::Bitcast => (0..first.rank().min(result.rank()))
            .for_each(|axis| table.tie([(0, axis), (out, axis)])),
        // An axis that is as long in all of them is taken whole.
        Op::Slice { .. } | Op::DynamicSlice | Op::DynamicUpdate | Op::Concat { .. } => {
            table.aligned(|_| true)
        }
        Op::Pad { low, high, interior } => {
            table.aligned(|axis| (low[axis], high[axis], interior[axis]) == (0, 0, 0))
        }
        Op::Reverse { axes } => table.aligned(|axis| !axes.contains(&axis)),
        Op::Sort { axis: along } => table.aligned(|axis| axis != *along),
        Op::ReduceWindow(axes) | Op::SelectAndScatter(axes) => {
            table.aligned(|axis| axes[axis] == WindowAxis::STILL)
        }
        Op::TopK => table.aligned(|axis| axis + 1 < first.rank()),
        Op::Fft { lengths, .. } => table.aligned(|axis| axis + lengths.len() < first.rank()),
        Op::Cholesky | Op::TriangularSolve { .. } => table.aligned(|axis| axis + 2 < first.rank()),
        Op::Transpose { order } => {
            order.iter().enumerate().for_each(|(axis, &from)| table.tie([(0, from), (out, axis)]))
        }
        Op::Broadcast { places } => {
            let kept = places
                .iter()
                .enumerate()
                .filter(|&(axis, &place)| size(first, axis) == size(result, place));
            kept.for_each(|(axis, &place)| table.tie([(0, axis), (out, place)]));
        }
        // Two axes with as many elements before them cut the same runs.
        Op::Reshape => {
            let starts = |shape: &'static Shape| {
                (0..shape.rank())
                    .filter(|&axis| size(shape, axis) > 1)
                    .map(|axis| (axis, shape.sizes().take(axis).product::<usize>()))
            };
            for (axis, before) in starts(first) {
                starts(result)
                    .filter(|it| it.1 == before)
                    .for_each(|(place, _)| table.tie([(0, axis), (out, place)]));
            }
        }
        Op::Reduce { axes } => {
            for (place, axis) in others(first, axes).into_iter().enumerate() {
                table.tie(
                    (0..out / 2).map(|at| (at, axis)).chain((out..=last).map(|at| (at, place))),
                );
            }
            if node.combiner() == Some(Binary::Add) && is_zero(1) {
                axes.iter().for_each(|&axis| table.tie([(0, axis)]));
            }
        }
        Op::Dot(dot) => {
            let free = |side: usize| {
                others(table.shapes[side], &[&dot.batch[side][..], &dot.summed[side]].concat())
                    .into_iter()
                    .map(move |axis| vec![(side, axis)])
            };
            let pairs = |[left, right]: &[Vec<usize>; 2]| {
                Vec::from_iter(left.iter().zip(right).map(|(&a, &b)| vec![(0, a), (1, b)]))
            };
            let kept = Vec::from_iter(pairs(&dot.batch).into_iter().chain(free(0)).chain(free(1)));
            kept.into_iter()
                .enumerate()
                .for_each(|(place, axes)| table.tie(axes.into_iter().chain([(out, place)])));
            pairs(&dot.summed).into_iter().for_each(|axes| table.tie(axes));
        }
        Op::Grouped(blocks) => {
            table.tie([(0, 1), (1, 2)]);
            if blocks.is_none() || size(result, 1).is_multiple_of(Quantization::INTERLEAVED_ROWS) {
                table.tie([(1, 1), (out, 1)]);
            }
        }
        Op::Conv(conv) => {
            table.tie([(0, conv.input[0]), (out, conv.output[0])]);
            if conv.groups == 1 {
                table.tie([(1, conv.filter[0]), (out, conv.output[1])]);
                table.tie([(0, conv.input[1]), (1, conv.filter[1])]);
            }
        }
        Op::Gather(addressing) => {
            table.addressed(addressing, [vec![0], vec![1], vec![out]], true);
            // Each device looks up the rows that it has, and gives zeros for the others.
            if let ([axis], [_]) = (&addressing.addressed[..], &addressing.collapsed[..]) {
                table.tie([(0, *axis)]);
            }
        }
        Op::Scatter(addressing) => {
            let count = node.results.len();
            table.addressed(
                addressing,
                [(0..count).chain(out..=last).collect(), vec![count], (count + 1..out).collect()],
                false,
            );
        }
        Op::Composite(mark) => table.marked(mark, out),
        _ => {}
    }
    table.factors
}

struct Table {
    shapes: Vec<&'static Shape>,
    factors: Vec<Factors>,
    count: usize,
}

impl Table {
    /// Gives a new factor to these axes, each after the place of its value.
    fn tie(&mut self, axes: impl IntoIterator<Item = (usize, usize)>) {
        axes.into_iter().for_each(|(at, axis)| self.factors[at][axis] = Some(self.count));
        self.count += 1;
    }

    /// Ties each axis that `passes` in all values but scalars, if they agree on its size.
    fn aligned(&mut self, passes: impl Fn(usize) -> bool) {
        let like = self.shapes[self.shapes.len() - 1];
        let all = Vec::from_iter((0..self.shapes.len()).filter(|&at| self.shapes[at].rank() > 0));
        for axis in (0..like.rank()).filter(|&axis| passes(axis)) {
            if all.iter().all(|&at| {
                self.shapes[at].dims().get(axis).map(|it| it.size())
                    == Some(like.dims()[axis].size())
            }) {
                self.tie(all.iter().map(|&at| (at, axis)));
            }
        }
    }

    /// Given the places of the arrays, of the indices and of the slices. A gather can take any part of its indices.
    fn addressed(
        &mut self,
        it: &Addressing,
        [arrays, indices, slices]: [Vec<usize>; 3],
        is_gather: bool,
    ) {
        let (array, listed) = (self.shapes[arrays[0]], self.shapes[indices[0]].rank() - 1);
        let along =
            |places: &[usize], axis: usize| Vec::from_iter(places.iter().map(|&at| (at, axis)));
        for axis in 0..listed {
            let paired = it.batch[1]
                .iter()
                .position(|&it| it == axis)
                .map(|at| along(&arrays, it.batch[0][at]));
            if is_gather || paired.is_some() {
                self.tie(
                    [paired.unwrap_or_default(), along(&indices, axis), along(&slices, axis)]
                        .concat(),
                );
            }
        }
        for (place, axis) in
            (listed..).zip(others(array, &[&it.collapsed[..], &it.batch[0]].concat()))
        {
            if !it.addressed.contains(&axis) && it.extents[axis] == array.dims()[axis].size() {
                self.tie([along(&arrays, axis), along(&slices, place)].concat());
            }
        }
    }

    /// `out` is the place of its result, which comes after its decomposition's.
    fn marked(&mut self, mark: &Composite, out: usize) {
        let rank = self.shapes[out].rank();
        let mut tie = |axis: usize, inputs: &[(usize, usize)]| {
            self.tie(inputs.iter().copied().chain([(out - 1, axis), (out, axis)]))
        };
        match *mark {
            Composite::Activation(_) => (0..rank).for_each(|axis| tie(axis, &[(0, axis)])),
            Composite::Norm { .. } | Composite::LookUp { .. } => {
                (0..rank - 1).for_each(|axis| tie(axis, &[(0, axis)]))
            }
            Composite::Decode(_) if rank > 1 => (0..rank).for_each(|axis| tie(axis, &[(0, axis)])),
            Composite::Blocks { .. } => tie(0, &Vec::from_iter((0..out - 1).map(|at| (at, 0)))),
            Composite::Write { axis: along } => (0..rank)
                .filter(|&it| it != along)
                .for_each(|axis| tie(axis, &[(1, axis), (2, axis)])),
            Composite::Store => tie(0, &[(0, 1), (1, 0)]),
            Composite::Step { scoring, .. } => {
                let sinks = scoring.has_sinks.then_some((out - 2, 0));
                tie(1, &Vec::from_iter([(0, 1), (1, 0), (2, 0)].into_iter().chain(sinks)))
            }
            Composite::Attention { window, heads_inside, .. } => {
                for axis in 0..rank - 2 {
                    let (is_heads, starts) = (axis == rank - 3, window.map(|_| 3));
                    let inputs = (0..out - 1)
                        .filter(|&at| !is_heads || Some(at) != starts)
                        .map(|at| (at, axis));
                    tie(axis + usize::from(is_heads && heads_inside), &Vec::from_iter(inputs));
                }
            }
            // Those within a run of rows that share their angles.
            Composite::Rope(layout) => {
                let (sizes, mut inner) = (Vec::from_iter(self.shapes[out].sizes()), 1);
                for axis in
                    (0..rank - 1).rev().filter(|_| self.shapes[0].sizes().eq(sizes.iter().copied()))
                {
                    inner *= sizes[axis];
                    if layout.run.is_multiple_of(inner) {
                        self.factors[0][axis] = Some(axis);
                        (out - 1..=out).for_each(|at| self.factors[at][axis] = Some(axis));
                    }
                }
            }
            _ => {}
        }
    }
}
