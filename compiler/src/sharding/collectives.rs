//! The nodes by which a device finds its part of a value, and shares it with the others.

use zmlc_runtime::{DType, Mesh};

use crate::{
    ir::{Binary, Block, Collective, Compare, Node, Op, Region, ValueId},
    passes::Builder,
};

/// The sizes of a mesh's axes.
pub(super) struct Grid(pub Vec<usize>);

impl Grid {
    pub fn of(mesh: &Mesh) -> Grid {
        Grid(mesh.axes().map(|(_, size)| size).collect())
    }

    fn stride(&self, over: usize) -> usize {
        self.0[over + 1..].iter().product()
    }

    /// The devices that differ only along one axis.
    fn groups(&self, over: usize) -> Vec<Vec<usize>> {
        let (stride, size) = (self.stride(over), self.0[over]);
        let firsts = (0..self.0.iter().product()).filter(|device| device / stride % size == 0);
        firsts.map(|first| (0..size).map(|at| first + at * stride).collect()).collect()
    }

    /// Where this device's part starts, as an i64, if each has `len` positions.
    fn offset(&self, build: &mut Builder<'_>, over: usize, len: usize) -> ValueId {
        let steps = [
            (Binary::Divide, self.stride(over)),
            (Binary::Remainder, self.0[over]),
            (Binary::Multiply, len),
        ];
        steps.into_iter().fold(device(build), |value, (function, number)| {
            let number = build.filled(number as i64, &[]);
            build.combined(function, value, number)
        })
    }

    /// This device's part of a value that all have.
    pub fn cut(
        &self,
        build: &mut Builder<'_>,
        value: ValueId,
        axis: usize,
        over: usize,
    ) -> ValueId {
        let mut sizes = build.sizes(value);
        sizes[axis] /= self.0[over];
        let mut operands = vec![build.filled(0, &[]); sizes.len() + 1];
        (operands[0], operands[axis + 1]) = (value, self.offset(build, over, sizes[axis]));
        let part = build.value(build.types[value].dtype(), &sizes);
        build.define(part, Op::DynamicSlice, &operands);
        part
    }

    pub fn gather(
        &self,
        build: &mut Builder<'_>,
        part: ValueId,
        axis: usize,
        over: usize,
    ) -> ValueId {
        let (all, mut sizes) = (gathered(build, part, self.groups(over)), build.sizes(part));
        let order = Vec::from_iter((1..=axis).chain([0]).chain(axis + 1..=sizes.len()));
        let all = build.transposed(all, &order);
        sizes[axis] *= self.0[over];
        build.reshaped(all, &sizes)
    }

    pub fn sum(&self, build: &mut Builder<'_>, term: ValueId, over: usize) -> ValueId {
        let (wide, sizes) = (transferable(build, term), build.sizes(term));
        let (dtype, op) =
            (build.types[wide].dtype(), Op::Collective(Collective::Sum(self.groups(over))));
        let (total, adder) = (build.value(dtype, &sizes), build.combiner(Binary::Add, dtype));
        build.nodes.push(Node {
            regions: vec![adder],
            ..Node::new(op, vec![wide], vec![total], build.location)
        });
        build.converted(total, build.types[term].dtype())
    }

    /// Indices into this device's part of an axis, which has `len` positions, and whether each lies in it.
    pub fn own_indices(
        &self,
        build: &mut Builder<'_>,
        indices: ValueId,
        over: usize,
        len: usize,
    ) -> [ValueId; 2] {
        let sizes = build.sizes(indices);
        let clamped = |build: &mut Builder<'_>, value, len: usize| {
            let [low, high] = [0, len as i64 - 1].map(|it| build.filled(it, &sizes));
            build.apply(Op::Clamp, &[low, value, high], &sizes)
        };
        let (wide, offset) = (build.converted(indices, DType::I64), self.offset(build, over, len));
        let (whole, offset) =
            (clamped(build, wide, len * self.0[over]), build.broadcast(offset, &sizes));
        let own = build.combined(Binary::Subtract, whole, offset);
        let kept = clamped(build, own, len);
        [kept, build.tested(Compare::Eq, own, kept)]
    }

    /// Has only the first device run `node`, whose operands are whole, and gives all of them its results.
    pub fn once(&self, build: &mut Builder<'_>, node: Node) -> Vec<ValueId> {
        let (captured, results) = (node.operands.clone(), node.results.clone());
        let types = Vec::from_iter(captured.iter().chain(&results).map(|&id| build.types[id]));
        let (inputs, outputs) =
            (Vec::from_iter(0..captured.len()), Vec::from_iter(captured.len()..types.len()));
        let nodes = vec![Node { operands: inputs.clone(), results: outputs.clone(), ..node }];
        let first =
            Block { types, arguments: Vec::new(), captures: inputs, nodes, results: outputs };
        let mut other = Block::default();
        let mut idle =
            Builder { types: &mut other.types, nodes: &mut other.nodes, location: build.location };
        other.results = results
            .iter()
            .map(|&id| idle.zeros(build.types[id].dtype(), &build.sizes(id)))
            .collect();

        let (own, zero) = (device(build), build.filled(0, &[]));
        let is_first = build.tested(Compare::Eq, own, zero);
        let regions =
            vec![Region { block: first, captured }, Region { block: other, captured: Vec::new() }];
        build.nodes.push(Node {
            regions,
            ..Node::new(Op::If, vec![is_first], results.clone(), build.location)
        });
        let shared = |result: ValueId| {
            let all = gathered(build, result, vec![(0..self.0.iter().product()).collect()]);
            let first = build.along(all, 0, [0, 1, 1]);
            build.reshaped(first, &build.sizes(result))
        };
        results.into_iter().map(shared).collect()
    }
}

fn device(build: &mut Builder<'_>) -> ValueId {
    let number = build.value(DType::U32, &[]);
    build.define(number, Op::Collective(Collective::Device), &[]);
    build.converted(number, DType::I64)
}

/// The parts of a group's devices, along a new first axis. For any other, XLA would choose a layout that the CPU's Fourier transform refuses.
fn gathered(build: &mut Builder<'_>, part: ValueId, groups: Vec<Vec<usize>>) -> ValueId {
    let (wide, mut sizes) = (transferable(build, part), [vec![1], build.sizes(part)].concat());
    let own = build.reshaped(wide, &sizes);
    sizes[0] = groups[0].len();
    let all = build.apply(Op::Collective(Collective::Gather(groups)), &[own], &sizes);
    build.converted(all, build.types[part].dtype())
}

/// Collectives do not take every narrow type.
fn transferable(build: &mut Builder<'_>, value: ValueId) -> ValueId {
    match build.types[value].dtype() {
        DType::F8E4M3FN | DType::F8E5M2 => build.converted(value, DType::F16),
        dtype if dtype.is_integer() && dtype.bits() < 8 => build.converted(value, DType::I8),
        _ => value,
    }
}
