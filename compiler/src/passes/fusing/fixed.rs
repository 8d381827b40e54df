//! Which values can be computed before any call, from weights and constants alone.

use zmlc_kernel_abi::{BinaryStep, Call, Derivation, Description, UnaryStep};
use zmlc_runtime::DType;

use super::operands::{View, byte, float};
use crate::{
    ir::{Binary, Block, Composite, Deriving, Graph, Node, Op, Unary, ValueId},
    passes::origins,
};

/// No fixed value passes twice the size of all weights by more than this many bytes.
const SLACK: usize = 16 << 20;

/// A value of up to this many bytes costs little to copy, or to compute on each call.
pub(crate) const SMALL: usize = 16 << 10;

/// The bytes in the constant that `node` makes, if it is so large that it counts as a weight.
pub(crate) fn embedded_weight(node: &Node) -> Option<usize> {
    let Op::Constant(array) = &node.op else { return None };
    Some(array.bytes().len()).filter(|&bytes| bytes > SMALL)
}

fn embedded_weights(block: &Block) -> usize {
    let inner = block.nodes.iter().flat_map(|it| &it.regions).map(|it| embedded_weights(&it.block));
    block.nodes.iter().filter_map(embedded_weight).chain(inner).fold(0, usize::saturating_add)
}

/// What a block knows of the program around it.
pub(crate) struct Scope {
    /// For each capture, whether it is fixed.
    captures: Vec<bool>,
    /// The bytes in all weights.
    pub weights: usize,
    pub is_main: bool,
    deriving: Deriving,
}

impl Scope {
    pub fn of_main(&Graph { ref main, deriving, .. }: &Graph) -> Scope {
        let bytes = main.captures.iter().map(|&id| main.types[id].byte_size());
        let captures = main
            .captures
            .iter()
            .map(|&id| deriving > Deriving::Nothing && is_number(main, id))
            .collect();
        let weights = bytes.fold(embedded_weights(main), usize::saturating_add);
        Scope { captures, weights, is_main: true, deriving }
    }

    /// That of a region which captures these values of a block with these `fixed` ones.
    pub fn within(&self, fixed: &[bool], captured: &[ValueId]) -> Scope {
        Scope { captures: captured.iter().map(|&id| fixed[id]).collect(), is_main: false, ..*self }
    }

    /// For each value of the block, whether it is fixed.
    pub fn fixed(&self, block: &Block) -> Vec<bool> {
        let largest = self.weights.saturating_mul(2).saturating_add(SLACK);
        let mut fixed = vec![false; block.types.len()];
        let mut zero = fixed.clone();
        let is_possible =
            |it| self.deriving == Deriving::All || !matches!(it, Derivation::Kernel(_));
        block.captures.iter().zip(&self.captures).for_each(|(&id, &is)| fixed[id] = is);
        for node in &block.nodes {
            let &[result] = &node.results[..] else { continue };
            let is_bounded = match &node.op {
                Op::Constant(_) | Op::Kernel(_) => true,
                _ => block.types[result].byte_size() <= largest,
            };
            zero[result] =
                matches!(&node.op, Op::Constant(it) if it.bytes().iter().all(|&byte| byte == 0));
            fixed[result] = is_bounded
                && (!matches!(node.op, Op::Reduce { .. }) || zero[node.operands[1]])
                && is_number(block, result)
                && sources(node).iter().all(|&id| fixed[id])
                && (matches!(node.op, Op::Constant(_))
                    || derivation(block, node).is_some_and(is_possible));
        }
        fixed
    }
}

/// Whether a plan can compute with it. Of bytes, it only takes views and makes floats.
fn is_number(block: &Block, value: ValueId) -> bool {
    let dtype = block.types[value].dtype();
    (float(dtype).is_some() || byte(dtype).is_some()) && !block.types[value].is_empty()
}

/// The operands that its [`derivation`] takes.
pub(crate) fn sources(node: &Node) -> &[ValueId] {
    match node.op {
        Op::Composite(Composite::Fp8Scales | Composite::Fp8) => {
            &node.operands[..node.operands.len() - 1]
        }
        Op::Composite(_) => &node.operands[node.operands.len() - 1..],
        Op::Reduce { .. } => &node.operands[..1],
        _ => &node.operands,
    }
}

/// How a plan computes the only result of `node`, if it can. A sum must start from zero.
pub(crate) fn derivation(block: &Block, node: &Node) -> Option<Derivation> {
    let to = block.types[node.results[0]];
    let from = sources(node).first().map_or(to, |&id| block.types[id]);
    let dense = |shape| View::whole(0, shape).strides.into_iter().map(|it| it as i64);
    let mut strides: Vec<i64> = dense(from).collect();
    let mut start = 0;
    match &node.op {
        Op::Constant(array) => return Some(Derivation::Constant(array.bytes().to_vec())),
        Op::Convert if to.dtype() == DType::F32 && byte(from.dtype()).is_some() => {
            let description =
                Description::new(vec![1], Vec::new(), Call::Widen(byte(from.dtype())?));
            return Some(Derivation::Kernel(description.encode()));
        }
        Op::Convert | Op::Unary(_) | Op::Binary(_) | Op::Reduce { .. }
            if byte(from.dtype()).or(byte(to.dtype())).is_some() =>
        {
            return None;
        }
        Op::Convert => return Some(Derivation::Unary(UnaryStep::Convert)),
        Op::Unary(function) => return unary(*function).map(Derivation::Unary),
        Op::Binary(function) => return binary(*function).map(Derivation::Binary),
        &Op::Concat { axis } => return Some(Derivation::Concat(axis)),
        Op::Reduce { axes } => {
            return (node.combiner()? == Binary::Add).then(|| Derivation::Sum(axes.clone()));
        }
        Op::Kernel(call) => {
            let suits = matches!(
                call.description.call,
                Call::Pack(_)
                    | Call::PackIntegers(_)
                    | Call::Dot(_)
                    | Call::Map(_)
                    | Call::MapToBytes(_)
            );
            return suits.then(|| Derivation::Kernel(call.description.encode()));
        }
        Op::Composite(Composite::Fp8Scales) => return Some(Derivation::Fp8Scales),
        Op::Composite(Composite::Fp8) => return Some(Derivation::Fp8),
        Op::Reshape | Op::Barrier | Op::Composite(Composite::Activation(_)) => {
            strides = dense(to).collect();
        }
        Op::Slice { starts, steps, .. } => {
            for ((stride, &first), &step) in strides.iter_mut().zip(starts).zip(steps) {
                start += first * *stride as usize;
                *stride = stride.saturating_mul(step.min(from.len()) as i64);
            }
        }
        Op::Reverse { axes } => {
            for &axis in axes {
                start += (from.dims()[axis].size() - 1) * strides[axis] as usize;
                strides[axis] *= -1;
            }
        }
        other => {
            let origins = origins(other, from, to)?.into_iter();
            strides = origins.map(|origin| origin.map_or(0, |axis| strides[axis])).collect();
        }
    }
    Some(Derivation::View { start, strides })
}

fn unary(function: Unary) -> Option<UnaryStep> {
    Some(match function {
        Unary::Negate => UnaryStep::Negate,
        Unary::Abs => UnaryStep::Abs,
        Unary::Sqrt => UnaryStep::Sqrt,
        Unary::Rsqrt => UnaryStep::Rsqrt,
        Unary::Exp => UnaryStep::Exp,
        Unary::Log => UnaryStep::Log,
        Unary::Tanh => UnaryStep::Tanh,
        _ => return None,
    })
}

fn binary(function: Binary) -> Option<BinaryStep> {
    Some(match function {
        Binary::Add => BinaryStep::Add,
        Binary::Subtract => BinaryStep::Subtract,
        Binary::Multiply => BinaryStep::Multiply,
        Binary::Divide => BinaryStep::Divide,
        Binary::Maximum => BinaryStep::Maximum,
        Binary::Minimum => BinaryStep::Minimum,
        _ => return None,
    })
}
