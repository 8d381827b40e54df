//! Graphs for the tests of passes.

use zmlc_kernel_abi::{Call, Description, WriteLayout};
use zmlc_runtime::Shape;

use crate::{
    Tensor,
    ir::{Graph, KernelCall, Node, Op, ValueId},
    trace_fn,
};

pub(crate) fn traced(
    inputs: impl Into<Vec<Shape>>,
    function: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
) -> Graph {
    trace_fn(function, inputs.into()).unwrap().graph().clone()
}

pub(crate) fn ops(graph: &Graph) -> Vec<Op> {
    graph.main.nodes.iter().map(|node| node.op.clone()).collect()
}

/// Appends a kernel call that reads `read` and overwrites `written`, and returns its results from the graph.
pub(crate) fn overwrite(graph: &mut Graph, read: &[ValueId], written: &[ValueId]) -> Vec<ValueId> {
    let call =
        Call::Write(WriteLayout { lanes: [1; 2], capacity: 1, len: 1, row: 1, strides: [0; 3] });
    let buffers = (1..=read.len() as u8).collect();
    let description = Description::new(buffers, Vec::new(), call);
    let in_place = (0..written.len()).map(|at| (at, read.len() + at)).collect();
    let (op, main) = (Op::Kernel(Box::new(KernelCall { description, in_place })), &mut graph.main);
    let results: Vec<_> = written.iter().map(|&id| main.value(main.types[id])).collect();
    main.nodes.push(Node::new(op, [read, written].concat(), results.clone(), graph.location));
    main.results = results.clone();
    results
}
