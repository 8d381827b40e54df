//! Having each kernel wait for all that could run beside it.
//!
//! Whenever two ops are ready, XLA hands one to its own threads. Those must be woken, and then share the cores with the kernels' threads.
//! So a kernel takes further operands, which it never reads.

use crate::{
    ir::{Graph, Node, Op, ValueId},
    passes::sort,
};

/// The most bytes in a value of XLA's that is made sooner than it is needed, and the most of those for one kernel.
const SMALL: usize = 256 << 10;
const MOST: usize = 8;

pub(super) fn sequence(Graph { main, aliases, .. }: &mut Graph) {
    let is_kernel = |node: &Node| matches!(node.op, Op::Kernel(_));
    // XLA would copy what is overwritten after such a read.
    let overwrites = |node: &Node| match &node.op {
        Op::Kernel(call) => !call.in_place.is_empty(),
        other => matches!(other, Op::Custom(_) | Op::Foreign(_) | Op::While),
    };
    if aliases.iter().any(Option::is_some) || main.nodes.iter().any(overwrites) {
        return;
    }
    // For each value, how many kernels must have run before it, and whether XLA computes it.
    let (mut after, mut is_computed) = (vec![0; main.types.len()], vec![false; main.types.len()]);
    let mut kernels: Vec<usize> = Vec::new();
    for (index, node) in main.nodes.iter().enumerate() {
        kernels.extend(is_kernel(node).then_some(index));
        let inherited = node.reads().map(|id| after[id]).fold(0, usize::max);
        for &id in &node.results {
            after[id] = if is_kernel(node) { kernels.len() } else { inherited };
            is_computed[id] = match node.op {
                Op::Kernel(_) | Op::Constant(_) => false,
                Op::Reshape => is_computed[node.operands[0]],
                _ => true,
            };
        }
    }
    let mut awaited: Vec<Vec<ValueId>> = vec![Vec::new(); kernels.len() + 1];
    let stored = kernels.iter().flat_map(|&at| &main.nodes[at].operands).chain(&main.results);
    for &id in stored.filter(|&&id| is_computed[id] && main.types[id].byte_size() <= SMALL) {
        awaited[after[id]].push(id);
    }
    for (count, &at) in kernels.iter().enumerate() {
        let follows =
            main.nodes[at].operands.iter().chain(&awaited[count]).any(|&id| after[id] == count);
        let previous = (count > 0 && !follows).then(|| main.nodes[kernels[count - 1]].results[0]);
        let operands = &mut main.nodes[at].operands;
        for id in awaited[count].iter().copied().take(MOST).chain(previous) {
            operands.extend((!operands.contains(&id)).then_some(id));
        }
    }
    sort(main);
}
