//! Passing many small weights as one argument, since XLA's time to compile and to call grows with their count.

use crate::ir::Deriving;
use std::{collections::HashMap, ops::Range};

use zmlc_kernel_abi::{Argument, Derivation, JOINED_ALIGNMENT, Plan, Step};
use zmlc_runtime::shape;

use crate::{
    intern,
    ir::{Block, Graph, Node, Op, ValueId},
};

/// Fewer weights than this are left apart.
const FEWEST: usize = 48;

/// The most bytes of a weight that is joined.
const LARGEST: usize = 256 << 10;

pub(super) fn join(graph: &mut Graph) {
    let is_part = candidates(&graph.main);
    if graph.deriving == Deriving::Nothing
        || graph.main.captures.iter().filter(|&&id| is_part[id]).count() < FEWEST
    {
        return;
    }
    let (mut plan, main) = (std::mem::take(graph.plan_mut()), &mut graph.main);
    let (Plan { steps, arguments, .. }, inputs) = (&mut plan, main.arguments.len());
    let (mut parts, mut operands, mut end) = (HashMap::new(), Vec::new(), 0usize);
    let weights = std::mem::take(&mut main.captures).into_iter().zip(arguments.split_off(inputs));
    for (value, argument) in weights {
        if !is_part[value] {
            main.captures.push(value);
            arguments.push(argument);
            continue;
        }
        let (start, len) = (end.next_multiple_of(JOINED_ALIGNMENT), main.types[value].byte_size());
        end = start + len;
        parts.insert(value, start..end);
        operands.push(match argument {
            Argument::Derived(step) => step,
            Argument::Parameter(at) => append(steps, Derivation::Weight(at), Vec::new(), len),
        });
    }
    let joined = main.value(intern::shape(shape![end; u8]));
    main.captures.push(joined);
    arguments.push(Argument::Derived(append(steps, Derivation::Join, operands, end)));
    main.nodes.iter_mut().for_each(|node| redirect(node, &parts, joined));
    graph.plan = Some(plan);
}

/// Adds a step that gives `len` bytes.
fn append(
    steps: &mut Vec<Step>,
    derivation: Derivation,
    operands: Vec<usize>,
    len: usize,
) -> usize {
    steps.push(Step { derivation, operands, float: None, sizes: vec![len] });
    steps.len() - 1
}

/// For each value, whether it is small, and read only by kernels that overwrite nothing and take whole buffers.
fn candidates(main: &Block) -> Vec<bool> {
    let mut found = vec![false; main.types.len()];
    let (kernels, others): (Vec<&Node>, Vec<&Node>) = main
        .nodes
        .iter()
        .partition(|node| matches!(&node.op, Op::Kernel(it) if it.in_place.is_empty() && it.description.parts.is_empty()));
    for id in kernels.into_iter().flat_map(Node::reads) {
        found[id] = main.types[id].byte_size() <= LARGEST;
    }
    let elsewhere = others.into_iter().flat_map(Node::reads).chain(main.results.iter().copied());
    elsewhere.for_each(|id| found[id] = false);
    found
}

/// Has a kernel call read these values as parts of `joined`.
fn redirect(node: &mut Node, parts: &HashMap<ValueId, Range<usize>>, joined: ValueId) {
    let Op::Kernel(call) = &mut node.op else { return };
    if !node.operands.iter().any(|id| parts.contains_key(id)) {
        return;
    }
    let (old, description) =
        (std::mem::replace(&mut node.operands, vec![joined]), &mut call.description);
    let mut places = Vec::new();
    for &value in &old {
        node.operands.extend((!parts.contains_key(&value)).then_some(value));
        places.push(if parts.contains_key(&value) { 1 } else { node.operands.len() as u8 });
    }
    for place in &mut description.buffers {
        let at = usize::from(*place) - 1;
        description.parts.push(parts.get(&old[at]).cloned());
        *place = places[at];
    }
}
