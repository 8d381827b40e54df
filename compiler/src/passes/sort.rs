//! Putting every node after those whose results it reads.

use crate::ir::Block;

/// A node moves only if an earlier one needs it, and then to just before that one. A cycle is left
/// for the verifier to report.
pub(crate) fn sort(block: &mut Block) {
    let (makers, count) = (block.makers(), block.nodes.len());
    let (mut seen, mut order) = (vec![false; count], Vec::with_capacity(count));
    // Each node is met twice: to ask for its operands, and when those are in place.
    let mut pending: Vec<(usize, bool)> = (0..count).rev().map(|index| (index, false)).collect();
    while let Some((index, ready)) = pending.pop() {
        if ready {
            order.push(index);
        } else if !std::mem::replace(&mut seen[index], true) {
            pending.push((index, true));
            let needed = block.nodes[index].reads().filter_map(|id| makers[id]);
            pending.extend(needed.map(|maker| (maker, false)));
        }
    }
    let mut nodes: Vec<_> = block.nodes.drain(..).map(Some).collect();
    block.nodes.extend(order.into_iter().filter_map(|index| nodes[index].take()));
}

#[test]
fn a_long_chain_is_sorted_and_a_sorted_block_stays() {
    let chain = |x: Vec<crate::Tensor>| vec![(0..20_000).fold(x[0], |x, _| -x), x[0].exp()];
    let sorted = super::testing::traced([zmlc_runtime::shape![2; f32]], chain).main;
    let mut block = sorted.clone();
    sort(&mut block);
    assert!(block == sorted);
    block.nodes[..20_000].reverse();
    sort(&mut block);
    assert!(block == sorted);
}
