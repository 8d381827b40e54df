//! Making a static graph of a bounded one. Where padding would reach a sum or a window, a neutral element takes its place.

use std::collections::HashMap;

use zmlc_runtime::{Array, DType, Size, shapes::Step};

use super::frames::{Flow, Frame, flow};
use crate::{
    Error, Result,
    ir::{Binary, Block, Compare, Composite, Digit, Graph, Node, Op, Place, SizeOp, ValueId},
    passes::Builder,
};

/// Goes through the nodes of one block.
#[derive(Default)]
pub(crate) struct Masker {
    /// By value. It may be shorter than the block's types.
    frames: Vec<Frame>,
    /// The i64 scalars that hold sizes.
    sizes: HashMap<Size, ValueId>,
}

pub(crate) fn masked(graph: &Graph) -> Result<Graph> {
    fn mask(block: &mut Block) -> Result<(), Place> {
        block.bodies_mut().try_for_each(mask)?;
        let mut masker = Masker::default();
        for node in std::mem::take(&mut block.nodes) {
            let location = node.location;
            masker
                .node(
                    &mut Builder { types: &mut block.types, nodes: &mut block.nodes, location },
                    node,
                )
                .ok_or(location)?;
        }
        Ok(())
    }
    let mut graph = graph.clone();
    graph
        .blocks_mut()
        .try_for_each(mask)
        .map_err(|place| Error::Mlir(format!("the op at {place} would read padding")))?;
    Ok(graph)
}

impl Masker {
    pub fn frame(&self, value: ValueId) -> Frame {
        self.frames.get(value).cloned().unwrap_or_default()
    }

    pub fn set_frame(&mut self, value: ValueId, frame: Frame) {
        self.frames.resize(self.frames.len().max(value + 1), Frame::default());
        self.frames[value] = frame;
    }

    /// The i64 scalar that holds a size. Each of its symbols must have been met.
    fn value(&mut self, build: &mut Builder<'_>, size: Size) -> ValueId {
        size.compute(&mut self.sizes, &mut |step| match step {
            Step::Number(number) => build.filled(number, &[]),
            Step::Symbol(_) => unreachable!("a frame has only the symbols of the ops that made it"),
            Step::Add([a, b]) => build.combined(Binary::Add, a, b),
            Step::Multiply([a, b]) => build.combined(Binary::Multiply, a, b),
            Step::Least([a, b]) => build.combined(Binary::Minimum, a, b),
            Step::Greatest([a, b]) => build.combined(Binary::Maximum, a, b),
            Step::Quotient([a, b]) => {
                let (rest, zero) = (build.combined(Binary::Remainder, a, b), build.filled(0, &[]));
                let opposed = build.combined(Binary::Multiply, rest, b);
                let is_above = build.tested(Compare::Lt, opposed, zero);
                let (quotient, excess) =
                    (build.combined(Binary::Divide, a, b), build.converted(is_above, DType::I64));
                build.combined(Binary::Subtract, quotient, excess)
            }
            Step::Choice([test, a, b]) => {
                let zero = build.filled(0, &[]);
                let holds = build.tested(Compare::Gt, test, zero);
                build.apply(Op::Select, &[holds, a, b], &[])
            }
        })
    }

    /// The i64 scalar that holds a digit's size. After a fault in the call, that may lie outside its bounds.
    pub fn size(&mut self, build: &mut Builder<'_>, digit: &Digit) -> ValueId {
        self.value(build, digit.size)
    }

    /// Appends a node that is no kernel, with the masks that it needs.
    pub fn node(&mut self, build: &mut Builder<'_>, mut node: Node) -> Option<()> {
        self.frames.resize(build.types.len(), Frame::default());
        let Flow { result, exposed } = flow(&node, build.types, &self.frames)?;
        let varies = node.reads().any(|id| !self.frames[id].is_whole());
        node.results.iter().for_each(|&id| self.frames[id] = result.clone());
        for (at, axes) in exposed {
            let neutral = match node.op {
                Op::Reduce { .. } | Op::ReduceWindow(_) => node.operands[node.results.len() + at],
                _ => build.zeros(build.types[node.operands[at]].dtype(), &[]),
            };
            node.operands[at] = self.masked(build, node.operands[at], &axes, neutral);
        }
        if let Op::Size(op) = &node.op {
            let symbols = op.symbols();
            let values = node.operands.split_off(node.operands.len() - symbols.len());
            symbols
                .into_iter()
                .zip(values)
                .for_each(|(symbol, value)| _ = self.sizes.entry(symbol.into()).or_insert(value));
            if let SizeOp::Value(size) = *op {
                node.operands = vec![self.value(build, size)];
            }
            node.op = Op::Reshape;
        } else if varies && let Op::Composite(mark) = &node.op {
            let stays = match mark {
                Composite::Activation(_) | Composite::LookUp { .. } | Composite::Norm { .. } => {
                    true
                }
                Composite::Attention { .. } => self.hide_keys(build, &mut node).is_some(),
                _ => false,
            };
            // A kernel that took its place would know nothing of the masks.
            if !stays {
                node.unmark();
            }
        }
        build.nodes.push(node);
        Some(())
    }

    /// Gives a mark of attention one more mask, against the padding among its keys, and zeros for that among its values.
    fn hide_keys(&mut self, build: &mut Builder<'_>, node: &mut Node) -> Option<()> {
        let axes =
            |at: usize| self.frame(node.operands[at]).by_axis(build.types[node.operands[at]]);
        let ([queries, keys, values], mut sizes) =
            ([axes(0)?, axes(1)?, axes(2)?], build.sizes(node.operands[0]));
        let (span, last) = (sizes.len() - 2, sizes.len() - 1);
        let is_plain = [&queries, &keys, &values].iter().all(|it| it[last].is_whole());
        // Keys that all repeat one may have padding that their frame does not show.
        (is_plain && !keys[span].is_whole() && keys[span] == values[span]).then_some(())?;
        let zero = build.zeros(build.types[node.operands[2]].dtype(), &[]);
        node.operands[2] =
            self.masked(build, node.operands[2], &[(span, keys[span].clone())], zero);
        sizes[last] = build.sizes(node.operands[1])[span];
        let [yes, no] = [true, false].map(|it| build.constant(Array::scalar(it)));
        let all = build.broadcast(yes, &sizes[last..]);
        let seen = self.masked(build, all, &[(0, keys[span].clone())], no);
        let mask = build.apply(Op::Broadcast { places: vec![last] }, &[seen], &sizes);
        node.operands.insert(node.operands.len() - 1, mask);
        Some(())
    }

    fn masked(
        &mut self,
        build: &mut Builder<'_>,
        mut value: ValueId,
        axes: &[(usize, Frame)],
        neutral: ValueId,
    ) -> ValueId {
        let sizes = build.sizes(value);
        for (axis, digit) in
            axes.iter().flat_map(|(axis, frame)| frame.digits().iter().map(move |it| (*axis, it)))
        {
            let (len, mut place) = ([sizes[axis]], build.value(DType::I64, &[sizes[axis]]));
            build.define(place, Op::Iota { axis: 0 }, &[]);
            for (function, number) in
                [(Binary::Divide, digit.stride), (Binary::Remainder, digit.bound)]
                    .into_iter()
                    .filter(|_| digit.bound < len[0])
            {
                let number = build.filled(number as i64, &len);
                place = build.combined(function, place, number);
            }
            let size = self.size(build, digit);
            let size = build.broadcast(size, &len);
            let counts = build.tested(Compare::Lt, place, size);
            let (counts, neutral) = (
                build.apply(Op::Broadcast { places: vec![axis] }, &[counts], &sizes),
                build.broadcast(neutral, &sizes),
            );
            value = build.apply(Op::Select, &[counts, value, neutral], &sizes);
        }
        value
    }
}
