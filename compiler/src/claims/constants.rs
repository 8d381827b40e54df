//! Finding what a program computes from a dimension's size, as a mean does.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use crate::ir::{Block, Op, Place};

/// The first place whose ops or numbers differ between the programs for two sizes.
pub(super) fn first_difference(blocks: [&Block; 2]) -> Option<Place> {
    let lists = blocks.map(|block| {
        let mut facts = Vec::new();
        collect(block, &mut facts);
        facts
    });
    let sets = lists.each_ref().map(HashSet::<_>::from_iter);
    let lone = |at: usize| lists[at].iter().find(|fact| !sets[1 - at].contains(fact));
    lone(1).or_else(|| lone(0)).map(|fact| fact.0)
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// All that decides an element's value, but for the sizes of the axes that an op only keeps.
fn collect(block: &Block, facts: &mut Vec<(Place, u64)>) {
    for node in &block.nodes {
        let sizes = |axes: &[usize]| -> usize {
            axes.iter().map(|&axis| block.types[node.operands[0]].dims()[axis].size()).product()
        };
        let fact = match &node.op {
            Op::Constant(array) => {
                let distinct = HashSet::<_>::from_iter(array.bytes().chunks(array.dtype().size()));
                Some(distinct.into_iter().map(hash).fold(0, u64::wrapping_add))
            }
            Op::Reduce { axes } | Op::Reverse { axes } => Some(hash(sizes(axes))),
            Op::Dot(dot) => Some(hash(sizes(&dot.summed[0]))),
            Op::Slice { starts, .. } => starts.iter().any(|&it| it > 0).then(|| hash(starts)),
            op @ (Op::Conv(_) | Op::Pad { .. } | Op::ReduceWindow(_) | Op::Custom(_)) => {
                Some(hash(op))
            }
            op => op.is_elementwise().then(|| hash(op)),
        };
        facts.extend(fact.map(|fact| (node.location, fact)));
        node.regions.iter().for_each(|region| collect(&region.block, facts));
    }
}
