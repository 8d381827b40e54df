//! Replacing some of a block's nodes. Where a replacement stands among the others does not matter.

use std::{collections::HashMap, ops::Range};

use zmlc_kernel_abi::{Call, Description, Feeder, Filter, Float, PackCall};
use zmlc_runtime::{DType, Shape};

use super::{analysis::Analysis, dependencies::Dependencies};
use crate::{
    ir::{Block, KernelCall, Node, Op, Place, ValueId},
    passes::{Builder, append, prune, sort},
};

/// The most operands of one custom call.
pub(crate) const OPERANDS: usize = u8::MAX as usize;

pub(crate) struct Rewrite<'a> {
    block: &'a Block,
    types: Vec<&'static Shape>,
    /// What stands in the place of each node that is replaced.
    replacements: HashMap<usize, Vec<Node>>,
    dependencies: Dependencies,
}

impl<'a> Rewrite<'a> {
    pub fn new(block: &'a Block) -> Rewrite<'a> {
        let (replacements, dependencies) = (HashMap::new(), Dependencies::of(block));
        Rewrite { block, types: block.types.clone(), replacements, dependencies }
    }

    /// See [`Dependencies::join`]. A patch that makes the results of several nodes must ask first.
    pub fn join(&mut self, made: &[ValueId], read: &[ValueId]) -> bool {
        self.dependencies.join(made, read)
    }

    pub fn is_replaced(&self, index: usize) -> bool {
        self.replacements.contains_key(&index)
    }

    /// Replaces `node`, which stands at `index`, unless `build` gives up. The new nodes may read
    /// whatever `node` depends on.
    pub fn patch(
        &mut self,
        index: usize,
        node: &Node,
        build: impl FnOnce(&mut Patch<'_>) -> Option<()>,
    ) {
        let Rewrite { types, dependencies, .. } = self;
        let (nodes, last, absorbed) = Default::default();
        let mut patch =
            Patch { types, dependencies, nodes, last, absorbed, location: node.location };
        if build(&mut patch).is_some() {
            let nodes = patch.nodes.into_iter().chain(patch.last.into_iter().rev()).collect();
            self.replacements.extend(patch.absorbed.into_iter().map(|at| (at, Vec::new())));
            self.replacements.insert(index, nodes);
        }
    }

    /// Replaces all the nodes that make `results`.
    pub fn patch_makers(
        &mut self,
        analysis: &Analysis<'_>,
        results: &[ValueId],
        build: impl FnOnce(&mut Patch<'_>) -> Option<()>,
    ) {
        let Some(index) = analysis.position(results[0]) else { return };
        self.patch(index, &analysis.block.nodes[index], |patch| {
            results.iter().for_each(|&result| patch.absorb(analysis.position(result)));
            build(patch)
        });
    }

    /// `None` if nothing was replaced.
    pub fn finish(mut self) -> Option<Block> {
        if self.replacements.is_empty() {
            return None;
        }
        let mut nodes = Vec::new();
        for (index, node) in self.block.nodes.iter().enumerate() {
            nodes.extend(self.replacements.remove(&index).unwrap_or_else(|| vec![node.clone()]));
        }
        let Block { arguments, captures, results, .. } = self.block;
        let [arguments, captures, results] = [arguments, captures, results].map(Vec::clone);
        let mut block = Block { types: self.types, arguments, captures, nodes, results };
        sort(&mut block);
        prune(&mut block);
        Some(block)
    }
}

/// The nodes that replace one.
pub(crate) struct Patch<'a> {
    types: &'a mut Vec<&'static Shape>,
    dependencies: &'a mut Dependencies,
    nodes: Vec<Node>,
    /// These follow `nodes`, in reverse order.
    last: Vec<Node>,
    absorbed: Vec<usize>,
    location: Place,
}

impl Patch<'_> {
    /// For nodes that come before the next call.
    pub fn build(&mut self) -> Builder<'_> {
        Builder { types: self.types, nodes: &mut self.nodes, location: self.location }
    }

    /// Adds the nodes of a block without calls, given its arguments. Gives its results.
    pub fn append(&mut self, body: &Block, given: &[ValueId]) -> Vec<ValueId> {
        let mut flat = Block { types: std::mem::take(self.types), ..Block::default() };
        let results = append(&mut flat, body, given, &[]);
        *self.types = flat.types;
        self.nodes.extend(flat.nodes);
        results
    }

    /// `value` converted to `dtype`.
    pub fn operand_as(&mut self, value: ValueId, dtype: DType) -> ValueId {
        self.build().converted(value, dtype)
    }

    /// A value of `dtype` for a call to make, which is then converted to `result`.
    pub fn result_as(&mut self, result: ValueId, dtype: DType) -> ValueId {
        if self.types[result].dtype() == dtype {
            return result;
        }
        let sizes = self.build().sizes(result);
        let made = self.build().value(dtype, &sizes);
        self.last.push(Node::new(Op::Convert, vec![made], vec![result], self.location));
        made
    }

    /// An output that holds `len` floats for a call's own use.
    pub fn room(&mut self, len: usize) -> ValueId {
        self.build().value(DType::F32, &[len])
    }

    /// What the pack kernel makes of the filter that lies in `base` at these strides.
    pub fn packed(
        &mut self,
        filter: Filter,
        (base, float, strides): (ValueId, Float, [usize; 4]),
        scale: Option<ValueId>,
    ) -> ValueId {
        let packed = self.room(filter.packed_len());
        let call = PackCall { filter, float, strides, scaled: scale.is_some() };
        let operands: Vec<ValueId> = [base].into_iter().chain(scale).collect();
        self.call(Call::Pack(Box::new(call)), &operands, &[packed]);
        packed
    }

    /// As [`Rewrite::join`].
    pub fn join(&mut self, made: &[ValueId], read: &[ValueId]) -> bool {
        self.dependencies.join(made, read)
    }

    /// Has the node at `index` removed, since this patch makes its result.
    pub fn absorb(&mut self, index: Option<usize>) {
        self.absorbed.extend(index);
    }

    pub fn call(&mut self, call: Call, operands: &[ValueId], results: &[ValueId]) {
        self.fused((Vec::new(), call), operands, results, &[]);
    }

    /// Has the last call take only these bytes of its first operands.
    pub fn narrow<const N: usize>(&mut self, parts: [Option<Range<usize>>; N]) {
        if let Some(Node { op: Op::Kernel(call), .. }) = self.nodes.last_mut()
            && parts.iter().any(Option::is_some)
        {
            call.description.parts = parts.into();
            call.description.parts.resize(call.description.buffers.len(), None);
        }
    }

    /// One custom call. `updated` pairs the place of a result with the value that it overwrites.
    pub fn fused(
        &mut self,
        (feeders, call): (Vec<Feeder>, Call),
        operands: &[ValueId],
        results: &[ValueId],
        updated: &[(usize, ValueId)],
    ) {
        let mut buffers = Vec::new();
        let mut place = |operand: &ValueId| {
            let place = buffers.iter().position(|known| known == operand).unwrap_or(buffers.len());
            buffers.extend((place == buffers.len()).then_some(operand));
            u8::try_from(place + 1).expect("no call has more than `OPERANDS` operands")
        };
        let places: Vec<u8> = operands.iter().map(&mut place).collect();
        let description = Description::new(places, feeders, call);
        let in_place = updated.iter().map(|&(result, _)| result).zip(buffers.len()..).collect();
        buffers.extend(updated.iter().map(|&(_, old)| old));
        let call = Box::new(KernelCall { description, in_place });
        self.nodes.push(Node::new(Op::Kernel(call), buffers, results.to_vec(), self.location));
    }
}
