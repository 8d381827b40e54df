//! What a map can make of each node.

use std::collections::HashMap;

use zmlc_kernel_abi::{BinaryInstruction as B, Element, Fold, UnaryInstruction as U};
use zmlc_runtime::{Array, DType};

use super::index::strides;
use crate::{
    cpu::integer::Quantized,
    ir::{Addressing, Binary, Compare, Node, Op, Unary, ValueId, evaluate},
    passes::fusing::{
        analysis::Analysis,
        operands::{byte, float},
    },
};

/// The most indices of a gather that become a table.
const LONGEST_TABLE: usize = 16 << 10;
/// The most ops that they may be computed by.
const DEEPEST: usize = 16;

/// A node's result, in terms of its operands.
pub(super) enum Form {
    /// The first operand's elements, in their order.
    Same,
    /// Its coordinates, each times a stride, from a start.
    Strided(i64, Vec<i64>),
    /// The first axis picks a start from a list, and the others have these sizes and strides.
    Listed(Vec<i64>, Vec<(usize, i64)>),
    /// Likewise, but the list is the second operand, whose indices count along an axis of this size and stride.
    Taken((usize, i64), Vec<(usize, i64)>),
    Concat(usize),
    /// With so many elements before the operand, along each axis.
    Padded(Vec<i64>),
    Computed(Formula),
    Folded(Fold, Vec<usize>),
}

pub(super) enum Formula {
    Value(ValueId),
    Number(f32),
    Unary(U, Box<Formula>),
    Binary(B, Box<[Formula; 2]>),
    Select(Box<[Formula; 3]>),
}

impl Formula {
    /// Its time, in additions.
    pub fn cost(&self) -> usize {
        match self {
            Formula::Value(_) | Formula::Number(_) => 0,
            Formula::Unary(_, x) => 4 + x.cost(),
            Formula::Binary(_, pair) => 1 + pair[0].cost() + pair[1].cost(),
            Formula::Select(three) => 1 + three.iter().map(Formula::cost).sum::<usize>(),
        }
    }
}

pub(super) fn element(dtype: DType) -> Option<Element> {
    let number = float(dtype).map(Element::Float).or(byte(dtype).map(Element::Byte));
    number.or((dtype == DType::Bool).then_some(Element::Bool))
}

pub(super) fn form(analysis: &Analysis<'_>, node: &Node) -> Option<Form> {
    let (&[result], &input) = (&node.results[..], node.operands.first()?) else { return None };
    let (from, to) = (analysis.shape(input), analysis.shape(result));
    (element(from.dtype()).and(element(to.dtype())).is_some()
        && !from.is_empty()
        && !to.is_empty())
    .then_some(())?;
    let sizes = analysis.sizes(input);
    let dense = strides(&sizes);
    Some(match &node.op {
        Op::Reshape => Form::Same,
        Op::Convert if to.dtype() == DType::F32 => Form::Same,
        Op::Transpose { order } => Form::Strided(0, order.iter().map(|&it| dense[it]).collect()),
        Op::Broadcast { places } => {
            let mut spread = vec![0; to.rank()];
            let long = places.iter().enumerate().filter(|it| sizes[it.0] > 1);
            long.for_each(|(axis, &place)| spread[place] = dense[axis]);
            Form::Strided(0, spread)
        }
        Op::Slice { starts, steps, .. } => {
            let start = starts.iter().zip(&dense).map(|(&start, stride)| start as i64 * stride);
            let step = |axis: usize| steps[axis].min(sizes[axis]) as i64 * dense[axis];
            Form::Strided(start.sum(), (0..sizes.len()).map(step).collect())
        }
        Op::Reverse { axes } => {
            let start = axes.iter().map(|&axis| (sizes[axis] as i64 - 1) * dense[axis]);
            let step = |axis: usize| if axes.contains(&axis) { -dense[axis] } else { dense[axis] };
            Form::Strided(start.sum(), (0..sizes.len()).map(step).collect())
        }
        &Op::Concat { axis } => Form::Concat(axis),
        Op::Pad { low, interior, .. } if interior.iter().all(|&it| it == 0) => {
            Form::Padded(low.clone())
        }
        Op::Gather(addressing) => {
            listed(analysis, node, addressing).or_else(|| taken(analysis, node, addressing))?
        }
        Op::Reduce { axes } if to.dtype() == DType::F32 => {
            let fold = match (node.combiner()?, analysis.splat(node.operands[1])?) {
                (Binary::Add, 0.0) => Fold::Sum,
                (Binary::Maximum, f32::NEG_INFINITY) => Fold::Max,
                (Binary::Minimum, f32::INFINITY) => Fold::Min,
                _ => return None,
            };
            Form::Folded(fold, axes.clone())
        }
        _ => Form::Computed(formula(analysis, node)?),
    })
}

/// Truth is 1 or 0.
fn formula(analysis: &Analysis<'_>, node: &Node) -> Option<Formula> {
    use Formula::Number;
    let operand = |at: usize| Formula::Value(node.operands[at]);
    let unary = |function, x| Formula::Unary(function, Box::new(x));
    let binary = |function, a, b| Formula::Binary(function, Box::new([a, b]));
    let (pair, negated) = (
        |function| binary(function, operand(0), operand(1)),
        |x| binary(B::Multiply, x, Number(-1.0)),
    );
    if let Some((activation, input)) = analysis.activation(node) {
        return Some(unary(U::Activation(activation), Formula::Value(input)));
    }
    Some(match (analysis.shape(node.operands[0]).dtype(), &node.op) {
        (_, Op::Select) => Formula::Select(Box::new([0, 1, 2].map(operand))),
        (_, Op::Convert) => {
            let Quantized { limits, terms: (quotient, zero), .. } =
                Quantized::of(analysis, node.results[0]).filter(|it| it.is_whole(analysis))?;
            let zero = zero.map_or(Number(0.0), Formula::Value);
            binary(B::Quantize(limits.low, limits.high), Formula::Value(quotient), zero)
        }
        (DType::Bool, Op::Unary(Unary::Not)) => binary(B::Subtract, Number(1.0), operand(0)),
        (DType::Bool, Op::Binary(Binary::And)) => pair(B::Multiply),
        (DType::Bool, Op::Binary(Binary::Or)) => pair(B::Maximum),
        (DType::F32, Op::Clamp) => binary(B::Minimum, pair(B::Maximum), operand(2)),
        (DType::F32, Op::Unary(function)) => match function {
            Unary::Negate => negated(operand(0)),
            Unary::Abs => unary(U::Abs, operand(0)),
            Unary::Sqrt => unary(U::Sqrt, operand(0)),
            Unary::Rsqrt => binary(B::Divide, Number(1.0), unary(U::Sqrt, operand(0))),
            Unary::Exp => unary(U::Exp, operand(0)),
            Unary::Tanh => unary(U::Tanh, operand(0)),
            Unary::Round => unary(U::Round, operand(0)),
            Unary::Floor => unary(U::Floor, operand(0)),
            Unary::Ceil => negated(unary(U::Floor, negated(operand(0)))),
            _ => return None,
        },
        (DType::F32, Op::Binary(function)) => pair(match function {
            Binary::Add => B::Add,
            Binary::Subtract => B::Subtract,
            Binary::Multiply => B::Multiply,
            Binary::Divide => B::Divide,
            Binary::Maximum => B::Maximum,
            Binary::Minimum => B::Minimum,
            _ => return None,
        }),
        (_, Op::Compare(compare)) => match compare {
            Compare::Lt => pair(B::Less),
            Compare::Le => pair(B::LessOrEqual),
            Compare::Gt => binary(B::Less, operand(1), operand(0)),
            Compare::Ge => binary(B::LessOrEqual, operand(1), operand(0)),
            Compare::Eq => pair(B::Equal),
            Compare::Ne => binary(B::Subtract, Number(1.0), pair(B::Equal)),
        },
        _ => return None,
    })
}

/// A gather whose indices are known now, as those of resizing are.
fn listed(analysis: &Analysis<'_>, node: &Node, addressing: &Addressing) -> Option<Form> {
    let Addressing { addressed, collapsed, batch, extents } = addressing;
    (batch[0].is_empty() && !addressed.is_empty()).then_some(())?;
    let indices = constant(analysis, node.operands[1], DEEPEST, &mut HashMap::new())?;
    let (indices, sizes) = (Vec::from_iter(indices.scalars()), analysis.sizes(node.operands[0]));
    let dense = strides(&sizes);
    // A slice that would reach outside is moved back in.
    let start = |coordinates: &[zmlc_runtime::Scalar]| {
        let offsets = coordinates.iter().zip(addressed).map(|(index, &axis)| {
            (index.to_f64() as i64).clamp(0, (sizes[axis] - extents[axis]) as i64) * dense[axis]
        });
        offsets.sum()
    };
    let kept = (0..sizes.len()).filter(|axis| !collapsed.contains(axis));
    let kept = kept.map(|axis| (extents[axis], dense[axis])).collect();
    Some(Form::Listed(indices.chunks(addressed.len()).map(start).collect(), kept))
}

/// Whether it gathers along an axis whose size varies, or to one.
pub(in crate::cpu) fn is_sized_gather(analysis: &Analysis<'_>, node: &Node) -> bool {
    matches!(node.op, Op::Gather(_))
        && analysis.maker(node.operands[1]).is_some_and(|it| matches!(it.op, Op::Size(_)))
}

fn taken(analysis: &Analysis<'_>, node: &Node, addressing: &Addressing) -> Option<Form> {
    let (&[axis], indices) = (&addressing.addressed[..], analysis.shape(node.operands[1])) else {
        return None;
    };
    (is_sized_gather(analysis, node)
        && addressing.batch[0].is_empty()
        && addressing.collapsed == [axis]
        && indices.dtype() == DType::I32
        && indices.rank() <= 2)
        .then_some(())?;
    let sizes = analysis.sizes(node.operands[0]);
    let mut kept = Vec::from_iter(sizes.iter().copied().zip(strides(&sizes)));
    Some(Form::Taken(kept.remove(axis), kept))
}

fn constant(
    analysis: &Analysis<'_>,
    value: ValueId,
    depth: usize,
    known: &mut HashMap<ValueId, Array>,
) -> Option<Array> {
    if !known.contains_key(&value) {
        let (node, shape, depth) =
            (analysis.maker(value)?, analysis.shape(value), depth.checked_sub(1)?);
        (shape.len() <= LONGEST_TABLE && node.results.len() == 1).then_some(())?;
        let operands = node.operands.iter().map(|&id| constant(analysis, id, depth, known));
        let array = evaluate(node, &operands.collect::<Option<Vec<_>>>()?, shape)?;
        known.insert(value, array);
    }
    known.get(&value).cloned()
}
