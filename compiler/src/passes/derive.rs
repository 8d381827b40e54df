//! Taking what depends on weights alone out of the program, and into a plan that runs when they are bound.

use std::collections::{HashMap, HashSet};

use zmlc_kernel_abi::{Argument, Call, Derivation, Plan, Step};

use crate::{
    ir::{Block, Composite, Deriving, Graph, Node, Op, Region, ValueId},
    passes::{
        fusing::{
            fixed::{SMALL, Scope, derivation, embedded_weight, sources},
            operands::float,
        },
        liveness, prune,
    },
};

/// Derived weights take at most this many times the bytes of the weights, and [`SLACK`] more.
/// Whatever does not fit is computed on each call.
const GROWTH: usize = 6;
const SLACK: usize = 64 << 20;

pub(crate) fn derive(graph: &mut Graph) {
    if graph.deriving == Deriving::Nothing {
        return;
    }
    let scope = Scope::of_main(graph);
    hoist(&mut graph.main, &scope);
    let main = &mut graph.main;
    let mut steps = Steps::new(main);
    let (mut room, mut counted) = (scope.weights.saturating_mul(GROWTH) + SLACK, HashSet::new());
    let derived = worthwhile(main, &scope.fixed(main), |value| {
        let step = steps.of(value);
        let bytes = if counted.contains(&step) { 0 } else { main.types[value].byte_size() };
        room.checked_sub(bytes).map(|left| (room = left, counted.insert(step))).is_some()
    });
    if derived.is_empty() {
        return;
    }

    // Values with one step become one argument.
    let (mut first, mut now) = (HashMap::new(), Vec::from_iter(0..main.types.len()));
    let weights = main.captures.iter().zip(main.arguments.len()..);
    let mut taken: Vec<_> = weights.map(|(&id, at)| (id, Argument::Parameter(at))).collect();
    for &value in &derived {
        let step = steps.of(value);
        now[value] = *first.entry(step).or_insert_with(|| {
            taken.push((value, Argument::Derived(step)));
            value
        });
    }
    let steps = steps.list;
    remove_makers(main, &derived);
    let reads = main.nodes.iter_mut().flat_map(Node::reads_mut);
    reads.chain(&mut main.results).for_each(|id| *id = now[*id]);
    prune(main);
    let (_, uses) = liveness(main, |node| &node.operands);
    let mut arguments = Vec::from_iter((0..main.arguments.len()).map(Argument::Parameter));
    main.captures.clear();
    for (value, argument) in taken.into_iter().filter(|&(value, _)| uses[value] > 0) {
        main.captures.push(value);
        arguments.push(argument);
    }
    graph.plan = Some(Plan { steps, arguments, workspace: 0 });
}

fn remove_makers(block: &mut Block, values: &[ValueId]) {
    let values: HashSet<_> = values.iter().collect();
    block.nodes.retain(|node| !node.results.iter().any(|id| values.contains(id)));
}

/// The fixed values that the rest of the block reads, and that are worth keeping in memory. Where one
/// is not, or `fits` says no, the values that it is made from are considered.
fn worthwhile(
    block: &Block,
    fixed: &[bool],
    mut fits: impl FnMut(ValueId) -> bool,
) -> Vec<ValueId> {
    // The bytes of weights that each value holds. What is made of small constants alone is left to XLA.
    let mut held = vec![0; block.types.len()];
    block.captures.iter().for_each(|&id| held[id] = block.types[id].byte_size());
    let is_fixed = |node: &Node| matches!(node.results[..], [result] if fixed[result]);
    for node in block.nodes.iter().filter(|node| is_fixed(node)) {
        let parts = sources(node).iter().map(|&id| held[id]);
        let bytes =
            if let Op::Concat { .. } = node.op { parts.sum() } else { parts.fold(0, usize::max) };
        let bytes = embedded_weight(node).unwrap_or(bytes);
        // No float kernel reads bytes where they lie, so they count as the f32 that they become.
        let widens =
            node.op == Op::Convert && float(block.types[node.operands[0]].dtype()).is_none();
        let bytes = if widens { 4 * bytes } else { bytes };
        held[node.results[0]] = bytes.min(block.types[node.results[0]].byte_size());
    }

    let (mut needed, mut found) = (vec![false; block.types.len()], Vec::new());
    block.results.iter().for_each(|&id| needed[id] = true);
    for node in block.nodes.iter().rev() {
        if is_fixed(node) {
            let value = node.results[0];
            let pays = match &node.op {
                Op::Kernel(call)
                    if matches!(call.description.call, Call::Pack(_) | Call::PackIntegers(_)) =>
                {
                    true
                }
                Op::Composite(Composite::Fp8) => true,
                // A plan cannot tell i8 from u8, so it gives the program neither.
                _ if float(block.types[value].dtype()).is_none() => false,
                Op::Reshape | Op::Broadcast { .. } | Op::Barrier => false,
                _ => held[value] > 0 && block.types[value].byte_size() <= held[value].max(SMALL),
            };
            if !needed[value] {
                continue;
            }
            if pays && fits(value) {
                found.push(value);
                continue;
            }
        }
        node.reads().for_each(|id| needed[id] = true);
    }
    found.reverse();
    found
}

/// Moves what is worth deriving out of the bodies of loops and branches, at any depth.
fn hoist(block: &mut Block, scope: &Scope) {
    let fixed = scope.fixed(block);
    for mut node in std::mem::take(&mut block.nodes) {
        let is_control_flow = node.op.is_control_flow();
        for region in node.regions.iter_mut().filter(|_| is_control_flow) {
            let scope = scope.within(&fixed, &region.captured);
            hoist(&mut region.block, &scope);
            hoist_from(region, &scope, block);
        }
        block.nodes.push(node);
    }
    prune(block);
}

/// Appends the region's fixed nodes to `outer`, and has it capture the results that are worth it.
fn hoist_from(Region { block: body, captured }: &mut Region, scope: &Scope, outer: &mut Block) {
    let fixed = scope.fixed(body);
    let hoisted = worthwhile(body, &fixed, |_| true);
    if hoisted.is_empty() {
        return;
    }
    let mut outside: HashMap<ValueId, ValueId> =
        body.captures.iter().copied().zip(captured.iter().copied()).collect();
    for node in body.nodes.iter().filter(|node| matches!(node.results[..], [id] if fixed[id])) {
        let mut copy = node.clone();
        if let Op::Composite(Composite::Activation(_)) = node.op {
            copy.unmark();
        }
        copy.reads_mut().for_each(|id| *id = outside[id]);
        copy.results = vec![outer.value(body.types[node.results[0]])];
        outside.insert(node.results[0], copy.results[0]);
        outer.nodes.push(copy);
    }
    remove_makers(body, &hoisted);
    captured.extend(hoisted.iter().map(|id| outside[id]));
    body.captures.extend(hoisted);
    prune(body);
    let (_, uses) = liveness(body, |node| &node.operands);
    let pairs = body.captures.iter().copied().zip(captured.iter().copied());
    (body.captures, *captured) = pairs.filter(|&(inner, _)| uses[inner] > 0).unzip();
}

/// The steps that compute fixed values of `main`, each of which stands once.
struct Steps<'a> {
    main: &'a Block,
    makers: Vec<Option<usize>>,
    /// For each weight, its position among the parameters.
    weights: HashMap<ValueId, usize>,
    by_value: Vec<Option<usize>>,
    known: HashMap<Step, usize>,
    list: Vec<Step>,
}

impl<'a> Steps<'a> {
    fn new(main: &'a Block) -> Steps<'a> {
        Steps {
            main,
            makers: main.makers(),
            weights: main.captures.iter().copied().zip(main.arguments.len()..).collect(),
            by_value: vec![None; main.types.len()],
            known: HashMap::new(),
            list: Vec::new(),
        }
    }

    /// The index of the step that gives a fixed value.
    fn of(&mut self, wanted: ValueId) -> usize {
        let mut pending = vec![wanted];
        loop {
            if let Some(step) = self.by_value[wanted] {
                return step;
            }
            let Some(value) = pending.pop().filter(|&id| self.by_value[id].is_none()) else {
                continue;
            };
            let node = self.makers[value].map(|index| &self.main.nodes[index]);
            let sources = node.map_or(&[][..], sources);
            let Some(operands) = sources.iter().map(|&id| self.by_value[id]).collect() else {
                pending.push(value);
                pending.extend(sources);
                continue;
            };
            let derivation = match node {
                Some(node) => derivation(self.main, node).expect("the value is fixed"),
                None => Derivation::Weight(self.weights[&value]),
            };
            let shape = self.main.types[value];
            let step = Step {
                derivation,
                operands,
                float: float(shape.dtype()),
                sizes: shape.sizes().collect(),
            };
            self.by_value[value] = Some(*self.known.entry(step).or_insert_with_key(|step| {
                self.list.push(step.clone());
                self.list.len() - 1
            }));
        }
    }
}
