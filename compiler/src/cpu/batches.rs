//! Running layers whose images are large in a loop, a few images at a time.
//!
//! Each part then stays in the cache from layer to layer. And XLA allocates its temporaries anew on
//! every call, which for tens of megabytes means faulting in fresh pages.

use std::collections::{BTreeSet, HashMap, HashSet};

use zmlc_kernel_abi::Call;
use zmlc_runtime::{Array, DType};

use crate::{
    intern,
    ir::{Binary, Block, Compare, Node, Op, Region, ValueId},
    ops::axes::resized,
    passes::Builder,
};

/// A batch of more bytes than this is worth splitting.
const LARGE: usize = 8 << 20;

/// The bytes that a part of the largest batch should have.
const PART: usize = 4 << 20;

/// Neighbouring nodes that treat each of `images` alone.
#[derive(Default)]
struct Run {
    images: usize,
    /// Each with, for every operand, whether that has the images along its first axis.
    nodes: Vec<(Node, Vec<bool>)>,
    made: HashSet<ValueId>,
}

pub(super) fn split(block: &mut Block) {
    let is_large = |node: &Node| {
        node.operands.iter().chain(&node.results).any(|&id| block.types[id].byte_size() > LARGE)
    };
    if !block.nodes.iter().any(|node| is_layer(node) && is_large(node)) {
        return;
    }
    let mut uses = vec![0; block.types.len()];
    let reads = block.nodes.iter().flat_map(Node::reads).chain(block.results.iter().copied());
    reads.for_each(|id| uses[id] += 1);

    let mut run = Run::default();
    for node in std::mem::take(&mut block.nodes) {
        let follows = node.reads().any(|id| run.made.contains(&id));
        let parted = parted(block, &node).filter(|(images, batched)| {
            let mut whole = node.operands.iter().zip(batched).filter(|it| !it.1);
            (run.nodes.is_empty() || *images == run.images)
                && !whole.any(|it| run.made.contains(it.0))
        });
        match parted {
            Some((images, batched)) if follows || largest(block, &node, &batched) > LARGE => {
                run.made.extend(&node.results);
                run.nodes.push((node, batched));
                run.images = images;
            }
            _ => {
                if follows {
                    std::mem::take(&mut run).finish(block, &uses);
                }
                block.nodes.push(node);
            }
        }
    }
    run.finish(block, &uses);
}

fn is_layer(node: &Node) -> bool {
    matches!(&node.op, Op::Kernel(it) if matches!(it.description.call, Call::Conv(_) | Call::Pool(_)))
}

/// The bytes in the largest batch that it reads or makes.
fn largest(block: &Block, node: &Node, batched: &[bool]) -> usize {
    let read = node.operands.iter().zip(batched).filter(|it| *it.1).map(|it| it.0);
    read.chain(&node.results).map(|&id| block.types[id].byte_size()).fold(0, usize::max)
}

/// If the node treats each item along its result's first axis alone: their count, and which of its
/// operands have that axis first too.
fn parted(block: &Block, node: &Node) -> Option<(usize, Vec<bool>)> {
    let &[result] = &node.results[..] else { return None };
    let images = block.types[result].sizes().next().filter(|&images| images > 1)?;
    let (all, mut first) = (vec![true; node.operands.len()], vec![false; node.operands.len()]);
    *first.first_mut()? = true;
    let batched = match &node.op {
        op if op.is_elementwise() => all,
        Op::Reshape | Op::Composite(_) | Op::Concat { axis: 1.. } => all,
        Op::Transpose { order } if order[0] == 0 => all,
        Op::Broadcast { places } if places.first() == Some(&0) => all,
        Op::Broadcast { places } if !places.contains(&0) => vec![false],
        Op::Slice { .. } => all,
        Op::Pad { low, interior, .. } if low[0] == 0 && interior[0] == 0 => first,
        Op::Reverse { axes } | Op::Reduce { axes } if !axes.contains(&0) => first,
        Op::Kernel(kernel) => match &kernel.description.call {
            Call::Pool(layout) if layout.images.is_multiple_of(images) => all,
            Call::Conv(call) if call.layout.images == images => {
                let places = &kernel.description.buffers;
                let last = places.len() - usize::from(call.residual.is_some());
                places[last..].iter().for_each(|&place| first[usize::from(place) - 1] = true);
                let is_outermost =
                    call.layout.strides[0] * images == block.types[node.operands[0]].len();
                let is_apart = places[1..last].iter().all(|&place| !first[usize::from(place) - 1]);
                (is_outermost && is_apart).then_some(first)?
            }
            _ => return None,
        },
        _ => return None,
    };
    let has_images = |&id: &ValueId| {
        let shape = block.types[id];
        // The CPU plugin cannot slice elements that it packs into bytes.
        let is_packed = shape.dtype().is_integer() && shape.dtype().bits() < 8;
        shape.sizes().next() == Some(images) && !shape.is_empty() && !is_packed
    };
    let read = node.operands.iter().zip(&batched).filter(|it| *it.1).map(|it| it.0);
    (read.chain(&node.results).all(has_images) && node.captured().next().is_none())
        .then_some((images, batched))
}

impl Run {
    /// Appends its nodes to the block, in a loop if that is of use. `uses` counts those of all the block.
    fn finish(mut self, block: &mut Block, uses: &[usize]) {
        let sizes =
            Vec::from_iter(self.nodes.iter().map(|(node, batched)| largest(block, node, batched)));
        let rest =
            self.nodes.split_off(sizes.iter().rposition(|&it| it > LARGE).map_or(0, |at| at + 1));
        if self.nodes.iter().filter(|(node, _)| is_layer(node)).count() > 1 {
            let each = sizes.into_iter().fold(0, usize::max) / self.images;
            let turns = self.images.div_ceil((PART / each).max(1));
            self.emit_loop(block, uses, turns);
        } else {
            block.nodes.extend(self.nodes.into_iter().map(|(node, _)| node));
        }
        block.nodes.extend(rest.into_iter().map(|(node, _)| node));
    }

    /// The loop carries the first image of its part, then the results that are read outside it. A
    /// last part that would reach past the end is moved back by XLA, and repeats some images.
    fn emit_loop(self, block: &mut Block, uses: &[usize], turns: usize) {
        let (part, location) = (self.images.div_ceil(turns), self.nodes[0].0.location);
        let mut inside: HashMap<ValueId, usize> = HashMap::new();
        let reads = self.nodes.iter().flat_map(|(node, _)| node.reads());
        reads.for_each(|id| *inside.entry(id).or_default() += 1);
        let made = BTreeSet::from_iter(self.nodes.iter().map(|(node, _)| node.results[0]));
        let is_needed = |id: &ValueId| uses[*id] > inside.get(id).copied().unwrap_or(0);
        let outputs: Vec<ValueId> = made.iter().copied().filter(is_needed).collect();

        let mut build = Builder { types: &mut block.types, nodes: &mut block.nodes, location };
        let mut carried = vec![index(&mut build, 0)];
        for &output in &outputs {
            let (zero, sizes) = (index(&mut build, 0), build.sizes(output));
            let zero = build.converted(zero, build.types[output].dtype());
            carried.push(build.apply(Op::Broadcast { places: Vec::new() }, &[zero], &sizes));
        }
        let end = build.value(DType::I64, &[]);
        let start = Block {
            types: block.shapes(&carried),
            arguments: (0..carried.len()).collect(),
            ..Block::default()
        };
        let (mut condition, mut body) = (start.clone(), start);

        let mut build =
            Builder { types: &mut condition.types, nodes: &mut condition.nodes, location };
        let (limit, goes_on) = (index(&mut build, self.images), build.value(DType::Bool, &[]));
        build.define(goes_on, Op::Compare(Compare::Lt), &[0, limit]);
        condition.results = vec![goes_on];

        let Block { types, nodes, captures, results, .. } = &mut body;
        let mut build = Builder { types, nodes, location };
        let (zero, step) = (index(&mut build, 0), index(&mut build, part));
        let starts = |id: ValueId| [0].into_iter().chain(vec![zero; block.types[id].rank() - 1]);
        let cut = |build: &mut Builder<'_>, id: ValueId| {
            build.types.push(intern::shape(resized(block.types[id], 0, part)));
            build.types.len() - 1
        };
        // By the outer value, and whether only a part of it is meant.
        let (mut known, mut captured) = (HashMap::new(), Vec::new());
        for (mut node, batched) in self.nodes {
            for (operand, is_batched) in node.operands.iter_mut().zip(batched) {
                let outer = *operand;
                if !known.contains_key(&(outer, is_batched)) {
                    let whole = *known.entry((outer, false)).or_insert_with(|| {
                        build.types.push(block.types[outer]);
                        captures.push(build.types.len() - 1);
                        captured.push(outer);
                        build.types.len() - 1
                    });
                    if is_batched {
                        let own = cut(&mut build, outer);
                        let operands = Vec::from_iter([whole].into_iter().chain(starts(outer)));
                        build.define(own, Op::DynamicSlice, &operands);
                        known.insert((outer, true), own);
                    }
                }
                *operand = known[&(outer, is_batched)];
            }
            let own = cut(&mut build, node.results[0]);
            known.insert((std::mem::replace(&mut node.results[0], own), true), own);
            shorten(&mut node.op, [self.images, part]);
            build.nodes.push(node);
        }
        results.push(build.apply(Op::Binary(Binary::Add), &[0, step], &[]));
        for (so_far, &output) in (1..).zip(&outputs) {
            let operands =
                Vec::from_iter([so_far, known[&(output, true)]].into_iter().chain(starts(output)));
            let sizes = build.sizes(so_far);
            let updated = build.value(block.types[output].dtype(), &sizes);
            build.define(updated, Op::DynamicUpdate, &operands);
            results.push(updated);
        }

        let regions = vec![
            Region { block: condition, captured: Vec::new() },
            Region { block: body, captured },
        ];
        let results = [vec![end], outputs].concat();
        block.nodes.push(Node { op: Op::While, operands: carried, results, regions, location });
    }
}

fn index(build: &mut Builder<'_>, value: usize) -> ValueId {
    build.constant(Array::scalar(value as i64))
}

/// Has an op that took all `images` take a `part` of them.
fn shorten(op: &mut Op, [images, part]: [usize; 2]) {
    match op {
        Op::Slice { limits, .. } => limits[0] = part,
        Op::Kernel(kernel) => match &mut kernel.description.call {
            Call::Conv(call) => call.layout.images = part,
            Call::Pool(layout) => layout.images = layout.images / images * part,
            _ => {}
        },
        _ => {}
    }
}
