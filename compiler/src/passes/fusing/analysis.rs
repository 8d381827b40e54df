//! Reading a block at the level of its composites.

use std::collections::VecDeque;

use zmlc_runtime::Shape;

use super::fixed::Scope;
use crate::{
    ir::{Binary, Block, Composite, Graph, Node, Op, Unary, ValueId},
    passes::liveness,
};

/// The most ops after a value that are searched for one that rounds it.
const NEARBY: usize = 12;

/// A block in which each composite counts as one op, without its decomposition.
pub(crate) struct Analysis<'a> {
    pub block: &'a Block,
    /// The bytes in all of the program's weights.
    pub weights: usize,
    pub is_main: bool,
    fixed: Vec<bool>,
    makers: Vec<Option<usize>>,
    live: Vec<bool>,
    uses: Vec<usize>,
    /// For each value, the indices of the live nodes that use it, in order and once for each use.
    users: Vec<Vec<usize>>,
}

/// The operands of a node, without a composite's decomposition.
pub(crate) fn inputs(node: &Node) -> &[ValueId] {
    node.composite().map_or(&node.operands, |(_, inputs)| inputs)
}

/// Replaces `main`, each function, and the body of each loop and branch, by what `pass` makes of it, if anything.
pub(crate) fn rewrite_blocks(graph: &mut Graph, pass: impl Fn(&Analysis<'_>) -> Option<Block>) {
    fn visit(block: &mut Block, scope: &Scope, pass: &impl Fn(&Analysis<'_>) -> Option<Block>) {
        let fixed = scope.fixed(block);
        let nodes = block.nodes.iter_mut().filter(|node| node.op.is_control_flow());
        for region in nodes.flat_map(|node| &mut node.regions) {
            visit(&mut region.block, &scope.within(&fixed, &region.captured), pass);
        }
        if let Some(rewritten) = pass(&Analysis::of(block, fixed, scope)) {
            *block = rewritten;
        }
    }
    let scope = Scope::of_main(graph);
    visit(&mut graph.main, &scope, &pass);
    for function in &mut graph.functions {
        visit(&mut function.body, &scope.within(&[], &[]), &pass);
    }
}

impl<'a> Analysis<'a> {
    fn of(
        block: &'a Block,
        fixed: Vec<bool>,
        &Scope { weights, is_main, .. }: &Scope,
    ) -> Analysis<'a> {
        let (live, uses) = liveness(block, inputs);
        let mut users = vec![Vec::new(); block.types.len()];
        for (index, node) in block.nodes.iter().enumerate().filter(|&(index, _)| live[index]) {
            inputs(node)
                .iter()
                .copied()
                .chain(node.captured())
                .for_each(|id| users[id].push(index));
        }
        Analysis { block, weights, is_main, fixed, makers: block.makers(), live, uses, users }
    }

    pub fn live(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Node)> {
        self.block.nodes.iter().enumerate().filter(|&(index, _)| self.live[index])
    }

    /// Whether the node at `index` is more than part of a decomposition.
    pub fn is_live(&self, index: usize) -> bool {
        self.live[index]
    }

    /// Whether it can be computed before any call.
    pub fn is_fixed(&self, value: ValueId) -> bool {
        self.fixed[value]
    }

    /// The node that has the only use of `value`, and its index.
    pub fn only_user(&self, value: ValueId) -> Option<(usize, &'a Node)> {
        let &[index] = &self.users[value][..] else { return None };
        (self.uses[value] == 1).then(|| (index, &self.block.nodes[index]))
    }

    /// The indices of the live nodes that use it.
    pub fn users(&self, value: ValueId) -> &[usize] {
        &self.users[value]
    }

    pub fn sizes(&self, value: ValueId) -> Vec<usize> {
        self.shape(value).sizes().collect()
    }

    pub fn shape(&self, value: ValueId) -> &'static Shape {
        self.block.types[value]
    }

    pub fn uses(&self, value: ValueId) -> usize {
        self.uses[value]
    }

    /// Whether it is a weight, or in a loop's body, comes from outside the loop.
    pub fn is_captured(&self, value: ValueId) -> bool {
        self.block.captures.binary_search(&value).is_ok()
    }

    /// How often `value` is used by the nodes before the one at `end`.
    pub fn uses_before(&self, value: ValueId, end: usize) -> usize {
        self.users[value].partition_point(|&user| user < end)
    }

    /// The index of the node that makes a value; `None` for one that comes from outside.
    pub fn position(&self, value: ValueId) -> Option<usize> {
        self.makers[value]
    }

    pub fn maker(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.block.nodes[(*self.makers.get(value)?)?])
    }

    /// Whether `test` holds for each of its elements, as far as they are known now.
    pub fn may_all_be(&self, value: ValueId, test: fn(f64) -> bool) -> bool {
        match self.maker(self.view(value, true).base).map(|node| &node.op) {
            Some(Op::Constant(array)) => array.scalars().all(|it| test(it.to_f64())),
            _ => true,
        }
    }

    /// Whether one of the next few elementwise ops makes a whole number of it, so that its last bit can show.
    pub fn is_rounded(&self, value: ValueId) -> bool {
        let mut pending = VecDeque::from_iter(self.users[value].iter().take(NEARBY));
        for _ in 0..NEARBY {
            let Some(&index) = pending.pop_front() else { break };
            let node = &self.block.nodes[index];
            match node.op {
                Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round | Unary::RoundAway)
                | Op::Binary(Binary::Remainder) => return true,
                Op::Convert if self.shape(node.results[0]).dtype().is_integer() => return true,
                Op::Reshape | Op::Transpose { .. } | Op::Composite(Composite::Activation(_)) => {}
                _ if node.op.is_elementwise() => {}
                _ => continue,
            }
            pending.extend(self.users[node.results[0]].iter().take(NEARBY));
        }
        false
    }

    /// The node that makes `value`, if it is `op`.
    pub fn made_by(&self, value: ValueId, op: &Op) -> Option<&'a Node> {
        self.maker(value).filter(|node| node.op == *op)
    }
}
