//! Keeping XLA from changing what float arithmetic gives.
//!
//! Its simplifier treats floats as real numbers. It multiplies by a constant's reciprocal instead of dividing, merges
//! constants, turns `a / b / c` into `a / (b * c)` and cancels `log(exp(x))`, and LLVM then contracts products and sums.
//! No flag turns off just those. So each operand that such a rule would look into gets a fence: 0 is subtracted from it, which
//! changes no value, and XLA cannot know that it is 0. Unlike a barrier on the operand itself, that still fuses.

use std::collections::HashMap;

use zmlc_runtime::{Array, DType, Shape, shape};

use super::Builder;
use crate::ir::{Binary, Block, Function, Graph, Node, Op, Unary, ValueId};

/// Whether a product and the sum that takes it may round once, as one instruction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contraction {
    Allowed,
    Forbidden,
}

pub(super) fn fence(graph: &mut Graph, contraction: Contraction) {
    Fencer { functions: &mut graph.functions, contraction }.block(&mut graph.main, &[]);
}

/// The op that makes a value, as XLA's rules tell them apart.
#[derive(Clone, Copy, Default, PartialEq)]
enum Form {
    #[default]
    Other,
    /// What an earlier visit's fences subtract.
    HiddenZero,
    /// Converted from bools.
    Mask,
    /// A sum with a constant.
    Shifted,
    /// A product with a constant.
    Scaled,
    Product,
    Quotient,
    Exp,
    Power,
    Root,
}

/// What XLA can find out about a value, once it has inlined calls and moved views aside.
#[derive(Clone, Copy, Default)]
struct Facts {
    form: Form,
    is_constant: bool,
    is_broadcast: bool,
    /// The one number that fills it.
    number: Option<f64>,
}

impl Facts {
    /// Whether dividing by it is multiplying by its reciprocal, in any float of 16 bits or more.
    fn has_exact_reciprocal(self) -> bool {
        self.number.is_some_and(|number| (-14..=14).any(|power| number.abs() == 2f64.powi(power)))
    }
}

struct Fencer<'a> {
    functions: &'a mut [Function],
    contraction: Contraction,
}

impl Fencer<'_> {
    /// From the facts of its arguments and captures, to those of its results.
    /// A function is visited at each call, and keeps the fences that any of them needs.
    fn block(&mut self, block: &mut Block, given: &[Facts]) -> Vec<Facts> {
        let (mut facts, mut zero) = (vec![Facts::default(); block.types.len()], None);
        let mut zeros = HashMap::new();
        let parameters = block.arguments.iter().chain(&block.captures);
        parameters.zip(given).for_each(|(&id, &known)| facts[id] = known);
        for mut node in std::mem::take(&mut block.nodes) {
            let mut operands = Vec::from_iter(node.operands.iter().map(|&id| facts[id]));
            for at in 0..operands.len().min(2) {
                let dtype = block.types[node.operands[at]].dtype();
                if dtype.is_float() && dtype.bits() >= 16 && self.exposes(&node.op, &operands, at) {
                    let Block { types, nodes, .. } = block;
                    let mut build = Builder { types, nodes, location: node.location };
                    let zero = *zero.get_or_insert_with(|| hidden_zero(&mut build));
                    node.operands[at] = fenced(&mut build, node.operands[at], zero, &mut zeros);
                    operands[at] =
                        Facts { is_broadcast: operands[at].is_broadcast, ..Facts::default() };
                }
            }
            let results = self.results(block, &mut node, &operands, &facts);
            node.results.iter().zip(results).for_each(|(&id, known)| facts[id] = known);
            block.nodes.push(node);
        }
        block.results.iter().map(|&id| facts[id]).collect()
    }

    /// Whether a rule for `op` looks into its operand `at`.
    fn exposes(&self, op: &Op, operands: &[Facts], at: usize) -> bool {
        use Form::*;
        let (own, other) = (operands[at], operands.get(1 - at).copied().unwrap_or_default());
        let merges = other.is_constant || other.is_broadcast || other.form == Scaled;
        match (op, own.form) {
            _ if other.form == HiddenZero => false,
            (Op::Binary(Binary::Add | Binary::Subtract), Shifted) => other.is_constant,
            (Op::Binary(Binary::Add | Binary::Subtract), Scaled | Product | Power) => {
                self.contraction == Contraction::Forbidden || [own.form, other.form] == [Scaled; 2]
            }
            (Op::Binary(Binary::Multiply), Scaled) => merges,
            (Op::Binary(Binary::Multiply), Exp | Root) => own.form == other.form,
            (Op::Binary(Binary::Multiply | Binary::Divide), Mask) => true,
            (Op::Binary(Binary::Divide), Quotient | Power) => true,
            (Op::Binary(Binary::Divide), Scaled) if at == 0 => other.has_exact_reciprocal(),
            (Op::Binary(Binary::Divide), form) if at == 1 => {
                matches!(form, Exp | Root) || own.is_constant && !own.has_exact_reciprocal()
            }
            (Op::Binary(Binary::Power), Exp | Power) => at == 0,
            (Op::Unary(Unary::Log | Unary::Log1P), Exp | Power) => true,
            (Op::Unary(Unary::Sqrt), Product | Power) => true,
            (Op::Unary(Unary::Rsqrt), Quotient | Power) => true,
            _ => false,
        }
    }

    fn results(
        &mut self,
        block: &Block,
        node: &mut Node,
        operands: &[Facts],
        facts: &[Facts],
    ) -> Vec<Facts> {
        if let Op::Call { function } = node.op {
            let mut body = std::mem::take(&mut self.functions[function].body);
            let results = self.block(&mut body, operands);
            self.functions[function].body = body;
            return results;
        }
        if !node.op.is_control_flow() {
            return vec![result(block, node, operands); node.results.len()];
        }
        for region in &mut node.regions {
            // A loop's state may turn out never to change.
            let state = (0..region.block.arguments.len()).map(|at| Facts {
                is_constant: operands.get(at).is_some_and(|it| it.is_constant),
                ..Facts::default()
            });
            let given = Vec::from_iter(state.chain(region.captured.iter().map(|&id| facts[id])));
            self.block(&mut region.block, &given);
        }
        Vec::new()
    }
}

/// Of a node that is neither a call nor control flow.
fn result(block: &Block, node: &Node, operands: &[Facts]) -> Facts {
    let is_constant = operands.iter().all(|it| it.is_constant);
    let has_constant = operands.iter().any(|it| it.is_constant);
    let keeps_len = || block.types[node.operands[0]].len() == block.types[node.results[0]].len();
    let form = match (&node.op, operands) {
        (Op::Constant(array), _) if *array == hiding_place() => Form::HiddenZero,
        (Op::Barrier | Op::Convert, &[x]) if x.form == Form::HiddenZero => {
            return Facts { is_constant: false, ..x };
        }
        (Op::Constant(array), _) => {
            let first = array.scalars().next().filter(|_| array.shape().len() == 1);
            return Facts { is_constant, number: first.map(|it| it.to_f64()), ..Facts::default() };
        }
        (Op::Barrier | Op::Custom(_) | Op::Foreign(_) | Op::Kernel(_), _) => {
            return Facts::default();
        }
        (Op::Broadcast { .. }, &[x]) => return Facts { is_broadcast: true, ..x },
        (Op::Reshape | Op::Transpose { .. } | Op::Slice { .. } | Op::Reverse { .. }, &[x])
        | (Op::Concat { .. }, &[x])
        | (Op::Composite(_), &[.., x]) => return x,
        (Op::Reduce { .. } | Op::Pad { .. }, &[x, _]) if keeps_len() => {
            return Facts { number: None, ..x };
        }
        (Op::Unary(Unary::Negate), &[x]) => return Facts { number: x.number.map(|it| -it), ..x },
        (Op::Convert, &[x]) => {
            let is_mask =
                x.form == Form::Mask || block.types[node.operands[0]].dtype() == DType::Bool;
            let number = x.number.filter(|_| block.types[node.results[0]].dtype().is_float());
            return Facts { form: if is_mask { Form::Mask } else { Form::Other }, number, ..x };
        }
        (&Op::Binary(function), &[a, b]) => match (function, a.number, b.number) {
            // XLA drops these first.
            (Binary::Add | Binary::Subtract, _, Some(0.0))
            | (Binary::Multiply | Binary::Divide | Binary::Power, _, Some(1.0)) => return a,
            (Binary::Add, Some(0.0), _) | (Binary::Multiply, Some(1.0), _) => return b,
            (Binary::Add | Binary::Subtract, ..) if has_constant => Form::Shifted,
            (Binary::Multiply, ..) if has_constant => Form::Scaled,
            (Binary::Multiply, ..) => Form::Product,
            (Binary::Divide, ..) if b.is_constant => Form::Scaled,
            (Binary::Divide, ..) => Form::Quotient,
            (Binary::Power, ..) => Form::Power,
            _ => Form::Other,
        },
        (Op::Unary(Unary::Exp | Unary::Expm1), _) => Form::Exp,
        (Op::Unary(Unary::Sqrt | Unary::Rsqrt), _) => Form::Root,
        (Op::Unary(Unary::Sigmoid), _) => Form::Quotient,
        _ => Form::Other,
    };
    let is_broadcast = node.op.is_elementwise() && operands.iter().all(|it| it.is_broadcast);
    Facts { form, is_constant, is_broadcast, number: None }
}

/// Its first element is one that a model's own constants are not likely to have.
fn hiding_place() -> Array {
    Array::new(shape![2; f32], &[-7.77e-33f32, 0.0]).expect("it has two elements")
}

/// The barrier hides it from the simplifier. The CPU plugin drops barriers before it fuses, and
/// would show LLVM a scalar constant, so it is an element of a longer one.
fn hidden_zero(build: &mut Builder<'_>) -> ValueId {
    let pair = build.constant(hiding_place());
    let hidden = build.apply(Op::Barrier, &[pair], &[2]);
    let second = Op::Slice { starts: vec![1], limits: vec![2], steps: vec![1] };
    let zero = build.apply(second, &[hidden], &[1]);
    build.reshaped(zero, &[])
}

/// `zeros` has those that were made from `zero` so far, by their shape.
fn fenced(
    build: &mut Builder<'_>,
    value: ValueId,
    zero: ValueId,
    zeros: &mut HashMap<&'static Shape, ValueId>,
) -> ValueId {
    let shape = build.types[value];
    let zeros = *zeros.entry(shape).or_insert_with(|| {
        let zero = build.converted(zero, shape.dtype());
        build.broadcast(zero, &build.sizes(value))
    });
    build.types.push(shape);
    build.define(build.types.len() - 1, Op::Binary(Binary::Subtract), &[value, zeros]);
    build.types.len() - 1
}
