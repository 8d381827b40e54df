//! Giving what a kernel overwrites a buffer that none of the call's other operands has.
//!
//! XLA copies a value that is overwritten while a later op needs it, but not one that the same
//! custom call takes twice. And it makes one value of any two that it finds equal, which cannot be
//! foreseen: it merges equal ops, drops neutral ones and unrolls loops. So two operands count as
//! apart only for reasons that no such rewrite can undo.

use zmlc_kernel_abi::{Call, Description, WriteLayout};
use zmlc_runtime::{Array, shape};

use super::liveness;
use crate::{
    intern,
    ir::{Block, Graph, KernelCall, Node, Op, ValueId},
};

/// What is known about the buffers of a block's values.
pub(super) struct Buffers {
    sizes: Vec<usize>,
    uses: Vec<usize>,
    /// Whether XLA knows nothing of its elements and can find no twin for it: it is a parameter of
    /// the program, or what a kernel wrote in place. Each such call is emitted with its own serial.
    opaque: Vec<bool>,
}

impl Buffers {
    pub fn of(block: &Block, is_main: bool) -> Buffers {
        let mut opaque = vec![false; block.types.len()];
        block.arguments.iter().chain(&block.captures).for_each(|&id| opaque[id] = is_main);
        for node in &block.nodes {
            in_place(node).iter().for_each(|&(result, _)| opaque[node.results[result]] = true);
        }
        let sizes = block.types.iter().map(|shape| shape.byte_size()).collect();
        Buffers { sizes, uses: liveness(block, |node| &node.operands).1, opaque }
    }

    /// Whether another of a node's operands may have the buffer of the one at `place`.
    pub fn is_shared(&self, operands: &[ValueId], place: usize) -> bool {
        let own = operands[place];
        // No other value is computed from it, so none can turn out to be it.
        let exclusive = |id: ValueId| self.opaque[id] && self.uses[id] <= 1;
        let apart = |other: ValueId| {
            other != own
                && (self.sizes[own] != self.sizes[other]
                    || (self.opaque[own] && self.opaque[other])
                    || exclusive(own)
                    || exclusive(other))
        };
        operands.iter().enumerate().any(|(at, &other)| at != place && !apart(other))
    }

    /// Takes in the block's newest value, which has one use.
    fn add(&mut self, size: usize, opaque: bool) {
        self.sizes.push(size);
        self.uses.push(1);
        self.opaque.push(opaque);
    }
}

/// A kernel call's pairs of a result and the operand whose memory it is.
pub(super) fn in_place(node: &Node) -> &[(usize, usize)] {
    if let Op::Kernel(call) = &node.op { &call.in_place } else { &[] }
}

pub(crate) fn isolate(graph: &mut Graph) {
    isolate_in(&mut graph.main, true);
}

fn isolate_in(block: &mut Block, is_main: bool) {
    block.bodies_mut().for_each(|body| isolate_in(body, false));
    let mut buffers = Buffers::of(block, is_main);
    for mut node in std::mem::take(&mut block.nodes) {
        for (_, place) in in_place(&node).to_vec() {
            if buffers.is_shared(&node.operands, place) {
                node.operands[place] = claim(block, &mut buffers, &node, place);
            }
        }
        block.nodes.push(node);
    }
}

/// Writes no rows to the node's operand at `place`, and gives the result. That is an opaque value,
/// and XLA makes it a copy if anything else still needs the old one.
fn claim(block: &mut Block, buffers: &mut Buffers, node: &Node, place: usize) -> ValueId {
    let (old, size) = (node.operands[place], buffers.sizes[node.operands[place]]);
    // It serves as the start and as the rows, and its size sets it apart.
    let zeros = vec![0i32; if size == size_of::<i32>() { 2 } else { 1 }];
    let zeros = Array::new(shape![zeros.len(); i32], &zeros).expect("the shape is the values' own");
    let (start, claimed) =
        (block.value(intern::shape(zeros.shape().clone())), block.value(block.types[old]));
    buffers.add(zeros.bytes().len(), false);
    buffers.add(size, true);

    let layout = WriteLayout { lanes: [1, 1], capacity: 1, len: 0, row: size, strides: [0; 3] };
    let description = Description::new(vec![1, 1], Vec::new(), Call::Write(layout));
    let call = Op::Kernel(Box::new(KernelCall { description, in_place: vec![(0, 1)] }));
    block.nodes.extend([
        Node::new(Op::Constant(zeros), Vec::new(), vec![start], node.location),
        Node::new(call, vec![start, old], vec![claimed], node.location),
    ]);
    claimed
}

#[test]
fn only_what_may_be_shared_is_claimed() {
    use super::testing::{overwrite, traced};

    let claims = |read: &[ValueId], written: &[ValueId]| {
        let inputs = [shape![4; f32], shape![4; f32], shape![2; f32]];
        let mut graph = traced(inputs, |x| vec![-x[0], -x[0], -x[2]]);
        overwrite(&mut graph, read, written);
        isolate(&mut graph);
        let nodes = &super::verified(&graph, "isolate").unwrap().main.nodes;
        nodes.iter().filter(|node| !in_place(node).is_empty()).count() - 1
    };
    let [a, b, of_a, twin, short] = [0, 1, 3, 4, 5];
    assert_eq!(
        [claims(&[short], &[a, b]), claims(&[short], &[of_a]), claims(&[of_a], &[b])],
        [0; 3]
    );
    assert_eq!([claims(&[], &[of_a, twin]), claims(&[of_a], &[a]), claims(&[a], &[a])], [1; 3]);
    assert_eq!(claims(&[a], &[of_a, twin]), 2);
}
