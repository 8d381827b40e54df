//! Reading a block at the level of its composites, and replacing some of its nodes.

use std::{collections::HashMap, panic::Location};

use zmlc_kernel_abi::{Call, Description, Feeder};
use zmlc_runtime::{Array, DType, Shape, internal::ffi, shape};

use super::flatten::liveness;
use crate::{
    intern,
    ir::{Attribute, Block, Kind, Node, ValueId},
    ops::{axes::pick, custom::CustomCall},
};

/// The most operands of one custom call.
pub(super) const OPERANDS: usize = u8::MAX as usize;

/// A block in which each composite counts as one op, without its decomposition.
pub(super) struct Analysis<'a> {
    block: &'a Block,
    makers: Vec<Option<usize>>,
    live: Vec<bool>,
    uses: Vec<usize>,
}

fn inputs(node: &Node) -> &[ValueId] {
    node.composite().map_or(&node.operands, |(_, inputs)| inputs)
}

impl<'a> Analysis<'a> {
    pub fn of(block: &'a Block) -> Analysis<'a> {
        let mut makers = vec![None; block.types.len()];
        for (index, node) in block.nodes.iter().enumerate() {
            node.results.iter().for_each(|&id| makers[id] = Some(index));
        }
        let (live, uses) = liveness(block, inputs);
        Analysis { block, makers, live, uses }
    }

    pub fn live(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Node)> {
        self.block.nodes.iter().enumerate().filter(|&(index, _)| self.live[index])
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
        let between = (self.makers[value].unwrap_or(0)..end).filter(|&index| self.live[index]);
        let used = between.map(|index| &self.block.nodes[index]).flat_map(|node| {
            inputs(node).iter().chain(node.regions().iter().flat_map(|region| &region.captured))
        });
        used.filter(|&&operand| operand == value).count()
    }

    /// The index of the node that makes a value; `None` for one that comes from outside.
    pub fn position(&self, value: ValueId) -> Option<usize> {
        self.makers[value]
    }

    pub fn maker(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.block.nodes[(*self.makers.get(value)?)?])
    }

    /// The node that makes `value`, if it is the StableHLO op `name`.
    pub fn made_by(&self, value: ValueId, name: &str) -> Option<&'a Node> {
        self.maker(value).filter(|node| {
            node.op_name().and_then(|op| op.strip_prefix("stablehlo.")) == Some(name)
        })
    }
}

pub(super) struct Rewrite<'a> {
    block: &'a Block,
    types: Vec<&'static Shape>,
    /// What stands in the place of each node that is replaced.
    replacements: HashMap<usize, Vec<Node>>,
    /// The constant of each distinct call, and the nodes that make them, which go first.
    descriptions: HashMap<Vec<u8>, ValueId>,
    constants: Vec<Node>,
}

impl<'a> Rewrite<'a> {
    pub fn new(block: &'a Block) -> Rewrite<'a> {
        let (replacements, descriptions, constants) = Default::default();
        Rewrite { block, types: block.types.clone(), replacements, descriptions, constants }
    }

    pub fn is_replaced(&self, index: usize) -> bool {
        self.replacements.contains_key(&index)
    }

    /// Replaces `node`, which stands at `index`, unless `build` gives up.
    pub fn patch(
        &mut self,
        index: usize,
        node: &Node,
        build: impl FnOnce(&mut Patch<'_>) -> Option<()>,
    ) {
        let Rewrite { types, descriptions, constants, .. } = self;
        let (nodes, last, absorbed) = Default::default();
        let mut patch = Patch {
            types,
            descriptions,
            constants,
            nodes,
            last,
            absorbed,
            location: node.location,
        };
        if build(&mut patch).is_some() {
            let nodes = patch.nodes.into_iter().chain(patch.last.into_iter().rev()).collect();
            self.replacements.extend(patch.absorbed.into_iter().map(|at| (at, Vec::new())));
            self.replacements.insert(index, nodes);
        }
    }

    /// `None` if nothing was replaced.
    pub fn finish(mut self) -> Option<Block> {
        if self.replacements.is_empty() {
            return None;
        }
        let mut nodes = self.constants;
        for (index, node) in self.block.nodes.iter().enumerate() {
            nodes.extend(self.replacements.remove(&index).unwrap_or_else(|| vec![node.clone()]));
        }
        let Block { arguments, captures, results, .. } = self.block;
        let [arguments, captures, results] = [arguments, captures, results].map(Vec::clone);
        Some(Block { types: self.types, arguments, captures, nodes, results })
    }
}

/// The nodes that replace one.
pub(super) struct Patch<'a> {
    types: &'a mut Vec<&'static Shape>,
    descriptions: &'a mut HashMap<Vec<u8>, ValueId>,
    constants: &'a mut Vec<Node>,
    nodes: Vec<Node>,
    /// These follow `nodes`, in reverse order.
    last: Vec<Node>,
    absorbed: Vec<usize>,
    location: &'static Location<'static>,
}

impl Patch<'_> {
    fn value(&mut self, shape: Shape) -> ValueId {
        self.types.push(intern::shape(shape));
        self.types.len() - 1
    }

    fn node(
        &self,
        name: &'static str,
        attributes: Vec<(&'static str, Attribute)>,
        operands: Vec<ValueId>,
        results: &[ValueId],
    ) -> Node {
        let kind = Kind::Op { name, attributes, regions: Vec::new() };
        Node { kind, operands, results: results.to_vec(), location: self.location }
    }

    fn transpose(&self, from: ValueId, order: &[usize], to: ValueId) -> Node {
        let permutation = ("permutation", Attribute::sizes(order.iter().copied()));
        self.node("stablehlo.transpose", vec![permutation], vec![from], &[to])
    }

    /// `value` converted to `dtype`.
    pub fn operand_as(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self.types[value].dtype() == dtype {
            return value;
        }
        let converted = self.value(self.types[value].with_dtype(dtype));
        self.nodes.push(self.node("stablehlo.convert", Vec::new(), vec![value], &[converted]));
        converted
    }

    /// A value of `dtype` for a call to make, which is then converted to `result`.
    pub fn result_as(&mut self, result: ValueId, dtype: DType) -> ValueId {
        if self.types[result].dtype() == dtype {
            return result;
        }
        let made = self.value(self.types[result].with_dtype(dtype));
        self.last.push(self.node("stablehlo.convert", Vec::new(), vec![made], &[result]));
        made
    }

    /// The order that moves `axis` last, and the shape that it gives.
    fn moving_last(&self, value: ValueId, axis: usize) -> (Vec<usize>, Shape) {
        let shape = self.types[value];
        let order: Vec<usize> = (0..shape.rank()).filter(|&at| at != axis).chain([axis]).collect();
        let moved = Shape::new(shape.dtype(), pick(shape, &order));
        (order, moved)
    }

    /// `value` with `axis` moved last.
    pub fn operand_along(&mut self, value: ValueId, axis: usize) -> ValueId {
        let (order, shape) = self.moving_last(value, axis);
        if order.is_sorted() {
            return value;
        }
        let moved = self.value(shape);
        self.nodes.push(self.transpose(value, &order, moved));
        moved
    }

    /// A value for a call to make, whose last axis then becomes the first of `result`.
    pub fn result_rotated(&mut self, result: ValueId) -> ValueId {
        let (order, shape) = self.moving_last(result, 0);
        let (made, last) = (self.value(shape), order.len() - 1);
        let back: Vec<usize> = [last].into_iter().chain(0..last).collect();
        self.last.push(self.transpose(made, &back, result));
        made
    }

    /// An output that holds `len` floats for a call's own use.
    pub fn room(&mut self, len: usize) -> ValueId {
        self.value(shape![len; f32])
    }

    /// Has the node at `index` removed, since this patch makes its result.
    pub fn absorb(&mut self, index: Option<usize>) {
        self.absorbed.extend(index);
    }

    pub fn call(&mut self, call: Call, operands: &[ValueId], results: &[ValueId]) {
        self.fused((Vec::new(), call), operands, results, &[]);
    }

    /// One custom call. `updated` pairs the place of a result with the value that it overwrites.
    pub fn fused(
        &mut self,
        (feeders, call): (Vec<Feeder>, Call),
        operands: &[ValueId],
        results: &[ValueId],
        updated: &[(usize, ValueId)],
    ) {
        // The description comes first, once it is known.
        let mut buffers = vec![ValueId::MAX];
        let mut place = |operand: &ValueId| {
            let place = buffers.iter().position(|known| known == operand).unwrap_or(buffers.len());
            buffers.extend((place == buffers.len()).then_some(operand));
            u8::try_from(place).expect("no call has more than `OPERANDS` operands")
        };
        let places: Vec<u8> = operands.iter().map(&mut place).collect();
        buffers[0] = self.description(
            Description { buffers: places, feeders, call, parts: Vec::new() }.encode(),
        );
        let in_place = updated.iter().map(|&(result, _)| result).zip(buffers.len()..).collect();
        buffers.extend(updated.iter().map(|&(_, old)| old));

        let shapes = |ids: &[ValueId]| ids.iter().map(|&id| self.types[id]).collect();
        let (operands, types) = (shapes(&buffers), shapes(results));
        let call = CustomCall { target: ffi::KERNEL_TARGET, operands, results: types, in_place };
        self.nodes.push(self.node("stablehlo.custom_call", call.attributes(), buffers, results));
    }

    fn description(&mut self, bytes: Vec<u8>) -> ValueId {
        if let Some(&known) = self.descriptions.get(&bytes) {
            return known;
        }
        let array =
            Array::new(shape![bytes.len(); u8], &bytes).expect("the shape is the bytes' own");
        let value = self.value(array.shape().clone());
        let content = vec![("value", Attribute::Dense(array))];
        self.constants.push(self.node("stablehlo.constant", content, Vec::new(), &[value]));
        self.descriptions.insert(bytes, value);
        value
    }
}
