//! Cutting a very long program into functions. XLA's time to compile and to load a function grows with
//! the square of its custom calls.

use std::collections::HashMap;

use super::{isolate::in_place, liveness};
use crate::ir::{Block, Function, Graph, Node, Op, ValueId};

/// The kernel calls in each function. Up to twice as many are left as they are.
const CALLS: usize = 128;

pub(crate) fn outline(Graph { main, functions, .. }: &mut Graph) {
    let is_kernel = |node: &Node| matches!(node.op, Op::Kernel(_));
    // XLA would copy what a function overwrites, and might reorder effects.
    let must_stay = |node: &Node| !in_place(node).is_empty() || matches!(node.op, Op::Custom(_));
    if main.nodes.iter().filter(|node| is_kernel(node)).count() <= 2 * CALLS || main.any(&must_stay)
    {
        return;
    }
    let (_, uses) = liveness(main, |node| &node.operands);
    let (mut run, mut calls) = (Vec::new(), 0);
    for node in std::mem::take(&mut main.nodes) {
        calls += usize::from(is_kernel(&node));
        run.push(node);
        if calls == CALLS {
            let location = run[0].location;
            let (body, [operands, results]) = cut(main, std::mem::take(&mut run), &uses);
            let call = Op::Call { function: functions.len() };
            functions.push(Function {
                name: format!("part{}", functions.len()),
                body,
                apart: true,
            });
            main.nodes.push(Node::new(call, operands, results, location));
            calls = 0;
        }
    }
    main.nodes.extend(run);
}

/// A block of these nodes, with the values of `outer` that it takes and gives.
fn cut(outer: &Block, nodes: Vec<Node>, uses: &[usize]) -> (Block, [Vec<ValueId>; 2]) {
    let (mut body, mut taken, mut made) = (Block::default(), Vec::new(), Vec::new());
    // For each outer value, the inner one and how often it is read here.
    let mut inner: HashMap<ValueId, (ValueId, usize)> = HashMap::new();
    for mut node in nodes {
        for id in node.reads_mut() {
            let (own, reads) = inner.entry(*id).or_insert_with(|| {
                let own = body.value(outer.types[*id]);
                body.arguments.push(own);
                taken.push(*id);
                (own, 0)
            });
            (*id, *reads) = (*own, *reads + 1);
        }
        for id in &mut node.results {
            made.push(*id);
            *id = inner.entry(*id).or_insert((body.value(outer.types[*id]), 0)).0;
        }
        body.nodes.push(node);
    }
    made.retain(|id| uses[*id] > inner[id].1);
    body.results = made.iter().map(|id| inner[id].0).collect();
    (body, [taken, made])
}
