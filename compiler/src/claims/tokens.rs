//! Testing a decoder's claim that its tokens meet only in attention.

use super::{
    flow::{Flow, Walk},
    subject::Subject,
};
use crate::{Program, ir::Op};

impl Program {
    /// Where the tokens of a decoder's [single](crate::nn::Step::single) step meet outside its attention, if
    /// they do. `ids` and `len` are the positions of those inputs.
    #[doc(hidden)]
    pub fn where_tokens_meet(&self, ids: usize, len: usize) -> Option<String> {
        let subject = Subject::new(self.clone());
        let mut block = subject.graph()?.main.clone();
        block.results.truncate(1);
        // `Step::last` picks a token by the length. The tokens must be apart until then.
        let mut from_len = vec![false; block.types.len()];
        from_len[block.arguments[len]] = true;
        for node in &mut block.nodes {
            if node.op == Op::DynamicSlice && node.operands[1..].iter().any(|&id| from_len[id]) {
                block.results.push(node.operands[0]);
                (node.op, node.operands) = (Op::Iota { axis: 0 }, Vec::new());
            }
            let is_index = |&id: &usize| from_len[id] && block.types[id].len() == 1;
            let follows = node.operands.iter().any(is_index);
            node.results.iter().for_each(|&id| from_len[id] = follows);
        }
        let shape = block.types[block.arguments[ids]];
        let mut inputs = vec![Flow::default(); block.arguments.len()];
        inputs[ids] = Flow::along(shape, [0]);
        let walk = (shape.len() > 1).then(|| Walk::new(&block, shape.len(), &inputs))?;
        let mut all = Flow::default();
        block.results.iter().for_each(|&id| all.inherit(walk.flow(id)));
        // A custom op cannot be looked into.
        let moved = all.moved.filter(|place| !subject.custom_ops().contains(place));
        all.combined.or(all.quantized).or(moved).map(|place| place.to_string())
    }
}
