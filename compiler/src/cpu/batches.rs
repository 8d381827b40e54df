//! Running layers whose images are large a few images at a time.
//!
//! Each part then stays in the cache from layer to layer, and the temporaries grow little with the batch.

use std::collections::{HashMap, HashSet};

use zmlc_kernel_abi::Call;

use crate::{
    ir::{Block, Node, Op, ValueId},
    passes::Builder,
};

/// A batch of more bytes than this is worth splitting.
const LARGE: usize = 8 << 20;

/// The bytes that a part of the largest batch should have.
const PART: usize = 4 << 20;

/// Each part has its own copy of the ops, so with more than this they get larger instead.
const MOST_PARTS: usize = 32;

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
            Some((images, batched))
                if follows || is_layer(&node) && largest(block, &node, &batched) > LARGE =>
            {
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
    /// Appends its nodes to the block, in parts if that is of use. `uses` counts those of all the block.
    fn finish(mut self, block: &mut Block, uses: &[usize]) {
        let sizes =
            Vec::from_iter(self.nodes.iter().map(|(node, batched)| largest(block, node, batched)));
        let rest =
            self.nodes.split_off(sizes.iter().rposition(|&it| it > LARGE).map_or(0, |at| at + 1));
        if self.nodes.iter().filter(|(node, _)| is_layer(node)).count() > 1 {
            let each = sizes.into_iter().fold(0, usize::max) / self.images;
            self.emit(block, uses, self.images.div_ceil((PART / each).max(1)).min(MOST_PARTS));
        } else {
            block.nodes.extend(self.nodes.into_iter().map(|(node, _)| node));
        }
        block.nodes.extend(rest.into_iter().map(|(node, _)| node));
    }

    /// Each part takes slices of the operands, and the results that others read are joined. Maps see through both.
    fn emit(&self, block: &mut Block, uses: &[usize], parts: usize) {
        let mut inside: HashMap<ValueId, usize> = HashMap::new();
        let reads = self.nodes.iter().flat_map(|(node, _)| node.reads());
        reads.for_each(|id| *inside.entry(id).or_default() += 1);
        let made = self.nodes.iter().map(|(node, _)| node.results[0]);
        let needed = made.filter(|id| uses[*id] > inside.get(id).copied().unwrap_or(0));
        let mut outputs = Vec::from_iter(needed.map(|id| (id, Vec::new())));

        let location = self.nodes[0].0.location;
        let mut build = Builder { types: &mut block.types, nodes: &mut block.nodes, location };
        for part in 0..parts {
            let [first, end] = [part, part + 1].map(|it| self.images * it / parts);
            let mut own: HashMap<ValueId, ValueId> = HashMap::new();
            for (node, batched) in &self.nodes {
                let mut node = node.clone();
                for (operand, _) in node.operands.iter_mut().zip(batched).filter(|it| *it.1) {
                    let whole = *operand;
                    *operand = *own
                        .entry(whole)
                        .or_insert_with(|| build.along(whole, 0, [first, end - first, 1]));
                }
                let (whole, mut sizes) = (node.results[0], build.sizes(node.results[0]));
                sizes[0] = end - first;
                node.results[0] = build.value(build.types[whole].dtype(), &sizes);
                own.insert(whole, node.results[0]);
                shorten(&mut node.op, [self.images, end - first]);
                build.nodes.push(node);
            }
            outputs.iter_mut().for_each(|(whole, parts)| parts.push(own[whole]));
        }
        outputs
            .iter()
            .for_each(|(whole, parts)| build.define(*whole, Op::Concat { axis: 0 }, parts));
    }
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
