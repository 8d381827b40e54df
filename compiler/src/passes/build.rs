//! Making new nodes in a pass.

use zmlc_runtime::{Array, DType, Shape};

use crate::{
    intern,
    ir::{Binary, Block, Compare, Node, Op, Place, Region, ValueId},
};

/// Appends nodes to a list, and their results to a block's types.
pub(crate) struct Builder<'a> {
    pub types: &'a mut Vec<&'static Shape>,
    pub nodes: &'a mut Vec<Node>,
    pub location: Place,
}

/// The order that undoes this one.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &axis)| places[axis] = place);
    places
}

/// The items at these places.
pub(crate) fn permuted<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&at| items[at]).collect()
}

impl Builder<'_> {
    pub fn sizes(&self, value: ValueId) -> Vec<usize> {
        self.types[value].sizes().collect()
    }

    /// A value that no node makes yet.
    pub fn value(&mut self, dtype: DType, sizes: &[usize]) -> ValueId {
        self.types.push(intern::shape(Shape::new(dtype, sizes.iter().copied())));
        self.types.len() - 1
    }

    pub fn define(&mut self, result: ValueId, op: Op, operands: &[ValueId]) {
        self.nodes.push(Node::new(op, operands.to_vec(), vec![result], self.location));
    }

    /// The result of an op, which has these sizes and the dtype of the last operand.
    pub fn apply(&mut self, op: Op, operands: &[ValueId], sizes: &[usize]) -> ValueId {
        let result = self.value(self.types[operands[operands.len() - 1]].dtype(), sizes);
        self.define(result, op, operands);
        result
    }

    pub fn constant(&mut self, array: Array) -> ValueId {
        let result = self.value(array.dtype(), &Vec::from_iter(array.shape().sizes()));
        self.define(result, Op::Constant(array), &[]);
        result
    }

    /// `value` repeated to these sizes. It is a scalar, or has their rank and 1 where it differs.
    pub fn broadcast(&mut self, value: ValueId, sizes: &[usize]) -> ValueId {
        if self.sizes(value) == sizes {
            return value;
        }
        self.apply(
            Op::Broadcast { places: (0..self.types[value].rank()).collect() },
            &[value],
            sizes,
        )
    }

    pub fn combined(&mut self, function: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.apply(Op::Binary(function), &[a, b], &self.sizes(a))
    }

    pub fn tested(&mut self, how: Compare, a: ValueId, b: ValueId) -> ValueId {
        let result = self.value(DType::Bool, &self.sizes(a));
        self.define(result, Op::Compare(how), &[a, b]);
        result
    }

    /// Of i64.
    pub fn filled(&mut self, number: i64, sizes: &[usize]) -> ValueId {
        let scalar = self.constant(Array::scalar(number));
        self.broadcast(scalar, sizes)
    }

    pub fn zeros(&mut self, dtype: DType, sizes: &[usize]) -> ValueId {
        let zero = self.constant(Array::zeros(Shape::scalar(dtype)).expect("a scalar is small"));
        self.broadcast(zero, sizes)
    }

    /// A region that applies `function` to two scalars.
    pub fn combiner(&self, function: Binary, dtype: DType) -> Region {
        let block = Block {
            types: vec![intern::shape(Shape::scalar(dtype)); 3],
            arguments: vec![0, 1],
            captures: Vec::new(),
            nodes: vec![Node::new(Op::Binary(function), vec![0, 1], vec![2], self.location)],
            results: vec![2],
        };
        Region { block, captured: Vec::new() }
    }

    pub fn transposed(&mut self, value: ValueId, order: &[usize]) -> ValueId {
        if order.is_sorted() {
            return value;
        }
        let sizes = permuted(&self.sizes(value), order);
        self.apply(Op::Transpose { order: order.to_vec() }, &[value], &sizes)
    }

    /// Some evenly spaced positions along one axis.
    pub fn along(
        &mut self,
        value: ValueId,
        axis: usize,
        [first, count, step]: [usize; 3],
    ) -> ValueId {
        let mut sizes = self.sizes(value);
        let (mut starts, mut limits, mut steps) =
            (vec![0; sizes.len()], sizes.clone(), vec![1; sizes.len()]);
        (starts[axis], limits[axis], steps[axis]) = (first, first + (count - 1) * step + 1, step);
        sizes[axis] = count;
        self.apply(Op::Slice { starts, limits, steps }, &[value], &sizes)
    }

    /// `value` combined along these axes, which ascend, from a scalar `start`.
    pub fn reduced(
        &mut self,
        function: Binary,
        value: ValueId,
        start: Array,
        axes: Vec<usize>,
    ) -> ValueId {
        let (start, mut sizes) = (self.constant(start), self.sizes(value));
        axes.iter().rev().for_each(|&axis| _ = sizes.remove(axis));
        let result = self.value(self.types[value].dtype(), &sizes);

        let node = Node::new(Op::Reduce { axes }, vec![value, start], vec![result], self.location);
        self.nodes.push(Node {
            regions: vec![self.combiner(function, self.types[start].dtype())],
            ..node
        });
        result
    }

    /// An f32 value, kept within two numbers.
    pub fn clamped(&mut self, value: ValueId, limits: [f32; 2]) -> ValueId {
        let sizes = self.sizes(value);
        let [low, high] = limits.map(|limit| {
            let limit = self.constant(Array::scalar(limit));
            self.broadcast(limit, &sizes)
        });
        self.apply(Op::Clamp, &[low, value, high], &sizes)
    }

    pub fn reshaped(&mut self, value: ValueId, sizes: &[usize]) -> ValueId {
        if self.sizes(value) == sizes { value } else { self.apply(Op::Reshape, &[value], sizes) }
    }

    pub fn converted(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self.types[value].dtype() == dtype {
            return value;
        }
        let result = self.value(dtype, &self.sizes(value));
        self.define(result, Op::Convert, &[value]);
        result
    }
}
