//! A kernel as an op: XLA's call of the PTX in its attributes.

use std::collections::HashMap;

use zmlc_runtime::Shape;

use super::ptx::Kernel;
use crate::{
    Tensor,
    ir::{Block, Foreign, Function, Graph, Node, Op},
    trace::{node::emit, site},
};

const TARGET: &str = "__gpu$xla.gpu.ptx";

/// `in_place` pairs the place of a result with that of the operand whose memory it is.
pub(super) fn op(
    Kernel { name, code, blocks, threads }: Kernel,
    in_place: Vec<(usize, usize)>,
) -> Op {
    let config = format!(
        "{{name = \"{name}\", kernel_type = \"ptx\", kernel_data = {code:?}, shared_mem_bytes = 0, \
         grid_x = {blocks}, grid_y = 1, grid_z = 1, block_x = {threads}, block_y = 1, block_z = 1}}"
    );
    let target = TARGET.to_owned();
    Op::Foreign(
        Foreign::Call {
            target,
            api_version: 4,
            config,
            row_major: true,
            in_place,
            side_effects: false,
        }
        .into(),
    )
}

/// Within a trace.
pub(super) fn launch(kernel: Kernel, operands: &[Tensor], result: Shape) -> Tensor {
    site::op("kernel", operands, || emit(op(kernel, Vec::new()), operands).result(result))
}

/// The name of the kernel that `node` launches.
pub(super) fn launched(node: &Node) -> Option<&str> {
    let Op::Foreign(op) = &node.op else { return None };
    let Foreign::Call { target, config, .. } = &**op else { return None };
    config.split('"').nth(1).filter(|_| target == TARGET)
}

/// In a graph that was inlined, gives equal launches one function, so that the module has their text once.
pub(super) fn share(graph: &mut Graph) {
    type Known = HashMap<(Op, Vec<&'static Shape>), usize>;
    fn visit(block: &mut Block, known: &mut Known, functions: &mut Vec<Function>) {
        block.bodies_mut().for_each(|body| visit(body, known, functions));
        for node in block.nodes.iter_mut().filter(|it| launched(it).is_some()) {
            let types = Vec::from_iter(
                node.operands.iter().chain(&node.results).map(|&id| block.types[id]),
            );
            let (arguments, results) = (
                Vec::from_iter(0..node.operands.len()),
                Vec::from_iter(node.operands.len()..types.len()),
            );
            let function = *known.entry((node.op.clone(), types.clone())).or_insert_with(|| {
                let nodes = vec![Node::new(
                    node.op.clone(),
                    arguments.clone(),
                    results.clone(),
                    node.location,
                )];
                let body = Block { types, arguments, captures: Vec::new(), nodes, results };
                functions.push(Function {
                    name: format!("kernel{}", functions.len()),
                    body,
                    apart: false,
                });
                functions.len() - 1
            });
            node.op = Op::Call { function };
        }
    }
    if graph.functions.is_empty() {
        visit(&mut graph.main, &mut Known::new(), &mut graph.functions);
    }
}
