//! Which nodes can become one call without that call depending on itself.

use std::collections::HashSet;

use super::analysis::inputs;
use crate::ir::{Block, ValueId};

/// The most nodes that one question looks at, which keeps the cost of all of them linear.
const SEARCHED: usize = 1024;

/// A block's nodes and what each reads, as they are after the joins so far.
pub(crate) struct Dependencies {
    /// For each value, the node that makes it. Joined nodes go by the index of one of them.
    makers: Vec<Option<usize>>,
    reads: Vec<Vec<ValueId>>,
    /// No node depends on one of a higher rank.
    ranks: Vec<usize>,
}

impl Dependencies {
    pub fn of(block: &Block) -> Dependencies {
        let reads = block
            .nodes
            .iter()
            .map(|node| inputs(node).iter().copied().chain(node.captured()).collect());
        Dependencies {
            makers: block.makers(),
            reads: reads.collect(),
            ranks: (0..block.nodes.len()).collect(),
        }
    }

    /// Records that one call makes `made` from `read`, unless any of `read` may depend on `made`.
    /// `made` must have all the results of its nodes, and of those that they were joined with before.
    pub fn join(&mut self, made: &[ValueId], read: &[ValueId]) -> bool {
        let members: Vec<usize> = made.iter().filter_map(|&id| self.makers[id]).collect();
        let Some(&first) = members.iter().min_by_key(|&&node| self.ranks[node]) else {
            return false;
        };
        let (rank, mut pending, mut needed) = (self.ranks[first], read.to_vec(), HashSet::new());
        while let Some(value) = pending.pop() {
            let Some(node) = self.makers[value].filter(|&node| self.ranks[node] >= rank) else {
                continue;
            };
            if members.contains(&node) || needed.len() + pending.len() > SEARCHED {
                return false;
            }
            if needed.insert(node) {
                pending.extend(&self.reads[node]);
            }
        }
        needed.into_iter().for_each(|node| self.ranks[node] = rank);
        made.iter().for_each(|&id| self.makers[id] = Some(first));
        self.reads[first] = read.to_vec();
        true
    }
}

#[test]
fn two_joins_that_are_each_harmless_may_not_form_a_cycle() {
    use crate::passes::testing::traced;

    let graph = traced([zmlc_runtime::shape![2; f32]], |x| {
        let (a, b) = (x[0].sin(), x[0].cos());
        vec![a.exp(), b.exp()]
    });
    let [x, a, b, of_a, of_b] = [0, 1, 2, 3, 4];
    assert!(!Dependencies::of(&graph.main).join(&[a, of_a], &[x, a]));
    assert!(Dependencies::of(&graph.main).join(&[b, of_a], &[x, a]));
    let mut dependencies = Dependencies::of(&graph.main);
    assert!(dependencies.join(&[a, of_b], &[x, b]));
    assert!(!dependencies.join(&[b, of_a], &[x, a]));
}
