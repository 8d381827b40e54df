//! Finding the ops that make bytes of bytes one by one, as a quantized activation does. A table of 256 results takes their place.

use std::collections::{BTreeSet, HashMap};

use zmlc_runtime::{Array, Shape};

use crate::{
    ir::{Composite, Op, ValueId, evaluate},
    passes::fusing::{analysis::Analysis, operands::byte},
};

/// The most ops in such a function, and in a row.
const MOST_OPS: usize = 48;
const DEEPEST: usize = 64;

#[derive(Clone)]
pub(super) struct Table {
    /// The result for each pattern of bits.
    pub values: Array,
    /// The indices of its nodes, and the last one's result.
    pub nodes: Vec<usize>,
    pub result: ValueId,
}

impl Table {
    /// The longest that is all that reads `bytes`, and has no node that is `taken`.
    pub fn after(analysis: &Analysis<'_>, bytes: ValueId, taken: &[bool]) -> Option<Table> {
        let dtype = analysis.shape(bytes).dtype();
        let all = Array::from_bytes(Shape::new(dtype, [256]), Vec::from_iter(0..=u8::MAX)).ok()?;
        let (mut known, mut pending) = (HashMap::from([(bytes, all)]), BTreeSet::new());
        let (mut nodes, mut best, mut last) = (Vec::new(), None, bytes);
        while nodes.len() < MOST_OPS && !analysis.block.results.contains(&last) {
            pending.extend(analysis.users(last));
            let Some(index) = pending.pop_first().filter(|&at: &usize| !taken[at]) else { break };
            let &[result] = &analysis.block.nodes[index].results[..] else { break };
            let Some(values) = tabulated(analysis, result, DEEPEST, &mut known) else { break };
            nodes.push(index);
            if pending.is_empty() && byte(values.dtype()).is_some() {
                best = Some(Table { values, nodes: nodes.clone(), result });
            }
            last = result;
        }
        best
    }
}

/// Its element for each of the 256 bytes, if it follows from the one at its own position and from single numbers.
fn tabulated(
    analysis: &Analysis<'_>,
    value: ValueId,
    depth: usize,
    known: &mut HashMap<ValueId, Array>,
) -> Option<Array> {
    if !known.contains_key(&value) {
        let (node, depth) = (analysis.maker(value)?, depth.checked_sub(1)?);
        let shape = Shape::new(analysis.shape(value).dtype(), [256]);
        let is_one = |id: ValueId| analysis.shape(id).len() == 1;
        let array = match &node.op {
            Op::Constant(one) if is_one(value) => {
                Array::from_bytes(shape, one.bytes().repeat(256)).ok()?
            }
            Op::Broadcast { .. } | Op::Reshape if is_one(node.operands[0]) => {
                tabulated(analysis, node.operands[0], depth, known)?
            }
            op if op.is_elementwise() || matches!(op, Op::Composite(Composite::Activation(_))) => {
                let operands =
                    node.operands.iter().map(|&id| tabulated(analysis, id, depth, known));
                evaluate(node, &operands.collect::<Option<Vec<_>>>()?, &shape)?
            }
            _ => return None,
        };
        known.insert(value, array);
    }
    known.get(&value).cloned()
}
