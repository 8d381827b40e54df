//! Following a dimension through a graph, to find where its positions meet.
//!
//! The dimension's place in an array is a stride: element `i`, in row-major order, belongs to position
//! `i / stride % size`. A reshape leaves that as it is, so a batch is followed into merged axes too.

use std::{cell::RefCell, collections::HashSet};

use zmlc_runtime::{Array, Shape};

use super::axes::{Fate, fate, keeps_offsets};
use crate::ir::{Binary, Block, Composite, Node, Op, Place, Region, Unary, ValueId};

/// How a value depends on the dimension. Each place is that of the first such node on the way to it.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Flow {
    /// Ascending. The scores of attention have two.
    pub strides: Vec<usize>,
    /// A value was computed from several positions.
    pub combined: Option<Place>,
    /// The range of all positions was taken, to quantize them.
    pub quantized: Option<Place>,
    /// Positions were moved or paired, so they may have met.
    pub moved: Option<Place>,
    /// Positions were treated differently.
    pub uneven: Option<Place>,
}

impl Flow {
    pub fn along(shape: &Shape, axes: impl IntoIterator<Item = usize>) -> Flow {
        let mut flow = Flow::default();
        axes.into_iter().for_each(|axis| flow.add_stride(stride(shape, axis)));
        flow
    }

    /// Why the graph alone does not show that each position has a result of its own.
    pub fn doubt(&self) -> Option<Place> {
        self.combined.or(self.moved).or(self.uneven)
    }

    pub fn inherit(&mut self, from: &Flow) {
        self.combined = self.combined.or(from.combined);
        self.quantized = self.quantized.or(from.quantized);
        self.moved = self.moved.or(from.moved);
        self.uneven = self.uneven.or(from.uneven);
    }

    fn add_stride(&mut self, stride: usize) {
        if let Err(at) = self.strides.binary_search(&stride) {
            self.strides.insert(at, stride);
        }
    }
}

fn stride(shape: &Shape, axis: usize) -> usize {
    shape.sizes().skip(axis + 1).product()
}

/// A block whose calls are inlined, and the flows of its values.
pub(super) struct Walk<'a> {
    block: &'a Block,
    /// The dimension's. It is 2 or more.
    size: usize,
    /// The enclosing walk, and its value for each of the block's captures.
    outer: Option<(&'a Walk<'a>, &'a [ValueId])>,
    makers: Vec<Option<usize>>,
    flows: Vec<Flow>,
    /// For each value, whether it is part of a scale by which something is rounded.
    scales: Vec<bool>,
    /// Values and strides that are known to be [even](Self::is_even).
    even: RefCell<HashSet<(ValueId, usize)>>,
}

impl<'a> Walk<'a> {
    /// `arguments` has a flow for each of the block's.
    pub fn new(block: &'a Block, size: usize, arguments: &[Flow]) -> Walk<'a> {
        Walk::within(None, block, size, arguments)
    }

    fn within(
        outer: Option<(&'a Walk<'a>, &'a [ValueId])>,
        block: &'a Block,
        size: usize,
        arguments: &[Flow],
    ) -> Walk<'a> {
        let (makers, mut flows) = (block.makers(), vec![Flow::default(); block.types.len()]);
        block.arguments.iter().zip(arguments).for_each(|(&id, flow)| flows[id] = flow.clone());
        if let Some((walk, captured)) = outer {
            for (&id, &there) in block.captures.iter().zip(captured) {
                flows[id] = walk.flows[there].clone();
            }
        }
        let (scales, even) = (scales(block, &makers), RefCell::default());
        let mut walk = Walk { block, size, outer, makers, flows, scales, even };
        for node in block.nodes.iter().filter(|node| !node.results.is_empty()) {
            for (&id, flow) in node.results.iter().zip(walk.through(node)) {
                walk.flows[id] = if block.types[id].is_empty() { Flow::default() } else { flow };
            }
        }
        walk
    }

    fn region<'b>(&'b self, region: &'b Region, arguments: &[Flow]) -> Walk<'b> {
        Walk::within(Some((self, &region.captured)), &region.block, self.size, arguments)
    }

    pub fn flow(&self, value: ValueId) -> &Flow {
        &self.flows[value]
    }

    /// The flow of a value that is meant to have exactly these strides.
    pub fn expecting(&self, value: ValueId, strides: &[usize], fallback: Place) -> Flow {
        let mut flow = self.flows[value].clone();
        let place = self.makers[value].map_or(fallback, |at| self.block.nodes[at].location);
        if flow.strides.iter().any(|it| !strides.contains(it)) {
            flow.moved.get_or_insert(place);
        }
        flow.strides = strides.to_vec();
        self.check_even(&mut flow, value, place);
        flow
    }

    /// Notes in `flow` if `value`, which is laid out like it, lacks one of its strides and differs along that.
    fn check_even(&self, flow: &mut Flow, value: ValueId, place: Place) {
        let fits = |&stride: &usize| self.follows(value, stride);
        if flow.doubt().is_none() && !flow.strides.iter().all(fits) {
            flow.uneven = Some(place);
        }
    }

    fn follows(&self, value: ValueId, stride: usize) -> bool {
        self.flows[value].strides.contains(&stride) || self.is_even(value, stride)
    }

    /// The flow of what may be any of these values, or is made of them element by element.
    fn merged<'w>(
        values: impl Iterator<Item = (&'w Walk<'w>, ValueId)> + Clone,
        mut flow: Flow,
        place: Place,
    ) -> Flow {
        for (walk, id) in values.clone() {
            flow.inherit(&walk.flows[id]);
            walk.flows[id].strides.iter().for_each(|&stride| flow.add_stride(stride));
        }
        values.for_each(|(walk, id)| walk.check_even(&mut flow, id, place));
        flow
    }

    fn through(&self, node: &Node) -> Vec<Flow> {
        let of = |id: &ValueId| self.flows[*id].clone();
        let mut flow = Flow::default();
        match &node.op {
            Op::While => return self.through_loop(node),
            Op::If | Op::Case => return self.through_branches(node),
            Op::Barrier => return node.operands.iter().map(of).collect(),
            Op::Composite(_) => return vec![self.through_composite(node)],
            _ => node.reads().for_each(|id| flow.inherit(&self.flows[id])),
        }
        flow = match keeps_offsets(node) {
            true => Walk::merged(node.operands.iter().map(|&id| (self, id)), flow, node.location),
            false => self.through_axes(node, flow),
        };
        let most = node.operands.iter().map(|&id| self.flows[id].strides.len()).fold(1, usize::max);
        if flow.strides.len() > most {
            flow.moved.get_or_insert(node.location);
        }
        vec![flow; node.results.len()]
    }

    /// Most are the ops that they mark. A few keep a promise that those ops do not show.
    fn through_composite(&self, node: &Node) -> Flow {
        let marked = self.flows[node.operands[node.operands.len() - 1]].clone();
        let Some((composite, inputs)) = node.composite() else { return marked };
        let (mut flow, result) = (Flow::default(), self.block.types[node.results[0]]);
        inputs.iter().for_each(|&id| flow.inherit(&self.flows[id]));
        let rows = match composite {
            Composite::Rowwise | Composite::Recurrence => inputs,
            Composite::Step { .. } | Composite::Stateful(_) => &inputs[..1],
            Composite::Store | Composite::States => &[],
            _ => return marked,
        };
        for &id in rows {
            for &stride in &self.flows[id].strides {
                match self.locate(self.block.types[id], stride) {
                    Some((0, inner)) => flow.add_stride(inner * self::stride(result, 0)),
                    _ => return marked,
                }
            }
        }
        for &stride in &flow.strides {
            let row = stride / self::stride(result, 0);
            if !rows.iter().all(|&id| self.follows(id, row * self::stride(self.block.types[id], 0)))
            {
                flow.uneven.get_or_insert(node.location);
            }
        }
        flow
    }

    fn through_axes(&self, node: &Node, mut flow: Flow) -> Flow {
        let (result, place) = (self.block.types[node.results[0]], node.location);
        let is_range = self.scales[node.results[0]]
            && matches!(node.op, Op::Reduce { .. })
            && matches!(node.combiner(), Some(Binary::Minimum | Binary::Maximum));
        for (operand, &id) in node.operands.iter().enumerate() {
            let shape = self.block.types[id];
            // Its stride may have been lost on the way.
            let seems_along = flow.doubt().is_some() && shape.sizes().any(|it| it == self.size);
            if is_range && (seems_along || !self.flows[id].strides.is_empty()) {
                flow.quantized.get_or_insert(place);
                continue;
            }
            for &stride in &self.flows[id].strides {
                let located = self.locate(shape, stride);
                match located.map(|(axis, inner)| (fate(self.block, node, operand, axis), inner)) {
                    Some((Fate::Kept(axis), inner)) => {
                        flow.add_stride(inner * self::stride(result, axis));
                    }
                    Some((Fate::Combined, _)) => _ = flow.combined.get_or_insert(place),
                    _ => _ = flow.moved.get_or_insert(place),
                }
            }
        }
        let fits = |&stride: &usize| {
            let sources = self.sources(node, stride);
            sources.is_some_and(|it| it.into_iter().all(|(id, stride)| self.follows(id, stride)))
        };
        if flow.doubt().is_none() && !flow.strides.iter().all(fits) {
            flow.uneven = Some(place);
        }
        flow
    }

    fn through_branches(&self, node: &Node) -> Vec<Flow> {
        let branches = Vec::from_iter(node.regions.iter().map(|it| self.region(it, &[])));
        let result = |at: usize| {
            let values = branches.iter().map(move |walk| (walk, walk.block.results[at]));
            Walk::merged(values, self.flows[node.operands[0]].clone(), node.location)
        };
        (0..node.results.len()).map(result).collect()
    }

    /// Flows only grow, so this ends.
    fn through_loop(&self, node: &Node) -> Vec<Flow> {
        let mut state = Vec::from_iter(node.operands.iter().map(|&id| self.flows[id].clone()));
        loop {
            let [condition, body] = [0, 1].map(|at| self.region(&node.regions[at], &state));
            let advance = |(at, now): (usize, &Flow)| {
                let mut flow = now.clone();
                flow.inherit(&condition.flows[condition.block.results[0]]);
                let values = [(self, node.operands[at]), (&body, body.block.results[at])];
                Walk::merged(values.into_iter(), flow, node.location)
            };
            let next = Vec::from_iter(state.iter().enumerate().map(advance));
            if next == state {
                return state;
            }
            state = next;
        }
    }

    /// The axis that holds a stride's positions, and the stride within that axis.
    fn locate(&self, shape: &Shape, wanted: usize) -> Option<(usize, usize)> {
        let holds = |(axis, size): (usize, usize)| {
            let inner = wanted.checked_div(stride(shape, axis)).filter(|&it| it > 0)?;
            let fits = inner * stride(shape, axis) == wanted;
            (fits && size.is_multiple_of(inner * self.size)).then_some((axis, inner))
        };
        shape.sizes().enumerate().find_map(holds)
    }

    /// The operands, with their strides, that the positions of a stride of the node's result come from.
    /// `None` if the op itself treats those positions differently.
    fn sources(&self, node: &Node, wanted: usize) -> Option<Vec<(ValueId, usize)>> {
        if keeps_offsets(node) {
            return Some(node.operands.iter().map(|&id| (id, wanted)).collect());
        }
        let (axis, inner) = self.locate(self.block.types[node.results[0]], wanted)?;
        let mut sources = Vec::new();
        for (operand, &id) in node.operands.iter().enumerate() {
            let shape = self.block.types[id];
            let feeds = |&own: &usize| fate(self.block, node, operand, own) == Fate::Kept(axis);
            let axes = (0..shape.rank()).filter(feeds);
            sources.extend(axes.map(|own| (id, inner * stride(shape, own))));
        }
        match node.op {
            Op::Iota { axis: counted } => (axis != counted).then_some(sources),
            Op::Broadcast { .. } => Some(sources),
            _ => Some(sources).filter(|it| !it.is_empty()),
        }
    }

    /// Whether a value is the same at all the positions of a stride.
    fn is_even(&self, value: ValueId, stride: usize) -> bool {
        let (mut pending, mut seen) = (vec![(value, stride)], HashSet::new());
        while let Some(key @ (id, stride)) = pending.pop() {
            let is_known = self.block.types[id].is_empty() || self.even.borrow().contains(&key);
            if is_known || !seen.insert(key) {
                continue;
            }
            let sources = match self.makers[id].map(|at| &self.block.nodes[at]) {
                None => self.outer.and_then(|(walk, captured)| {
                    let at = self.block.captures.iter().position(|&it| it == id)?;
                    walk.is_even(captured[at], stride).then(Vec::new)
                }),
                Some(node) => match &node.op {
                    Op::Constant(array) => repeats(array, stride, self.size).then(Vec::new),
                    Op::Composite(_) => node.operands.last().map(|&id| vec![(id, stride)]),
                    Op::Barrier => (node.results.iter().position(|&it| it == id))
                        .map(|at| vec![(node.operands[at], stride)]),
                    op if op.is_control_flow() || node.results[0] != id => None,
                    _ => self.sources(node, stride),
                },
            };
            let Some(sources) = sources else { return false };
            pending.extend(sources);
        }
        self.even.borrow_mut().extend(seen);
        true
    }
}

fn repeats(array: &Array, stride: usize, size: usize) -> bool {
    let run = stride * array.dtype().size();
    let is_even = |all: &[u8]| all.chunks(run).all(|it| it == &all[..it.len()]);
    array.bytes().chunks(run * size).all(is_even)
}

/// Marks the single numbers that go into `round(x / scale)` or `round(x * scale)`.
fn scales(block: &Block, makers: &[Option<usize>]) -> Vec<bool> {
    let (mut marked, mut pending) = (vec![false; block.types.len()], Vec::new());
    let maker = |id: ValueId| makers[id].map(|at| &block.nodes[at]);
    let is_rounding = |it: &&Node| matches!(it.op, Op::Unary(Unary::Round | Unary::RoundAway));
    for scaled in block.nodes.iter().filter(is_rounding).filter_map(|it| maker(it.operands[0])) {
        if matches!(scaled.op, Op::Binary(Binary::Divide | Binary::Multiply)) {
            pending.extend(&scaled.operands);
        }
    }
    while let Some(id) = pending.pop() {
        let Some(node) = maker(id) else { continue };
        let is_single = block.types[id].len() == 1;
        let is_view = matches!(node.op, Op::Broadcast { .. } | Op::Reshape | Op::Barrier);
        if is_single && std::mem::replace(&mut marked[id], true) {
            continue;
        } else if is_view || (is_single && !matches!(node.op, Op::Reduce { .. })) {
            pending.extend(&node.operands);
        }
    }
    marked
}
