//! The activations that kernels fuse.
//!
//! Elementwise ops of one value are multiplied out to `p(x) + q(x) * f(r(x))`, with three polynomials
//! and one other function. So the order of the factors, and where a constant stands, do not matter.

use std::{
    collections::HashMap,
    f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI},
};

use zmlc_kernel_abi::Activation;
use zmlc_runtime::DType;

use super::{
    is_moderate,
    reader::{Reader, is_near},
};
use crate::{
    ir::{Binary, Compare, Composite, Node, Op, Unary, ValueId},
    passes::Builder,
};

/// The most ops in a spelling.
const LONGEST: usize = 16;

pub(super) fn mark(
    reader: &Reader<'_>,
    build: &mut Builder<'_>,
    node: &Node,
    plain: ValueId,
) -> Option<ValueId> {
    let result = node.results[0];
    (node.op.is_elementwise() && reader.dtype(result) == DType::F32).then_some(())?;
    let (nodes, mut inputs) = reader.cone(result, LONGEST, is_understood);
    let first_call = nodes.iter().position(|node| !is_polynomial(&node.op))?;
    inputs.retain(|&(_, count)| count > first_call);
    let (activation, input) = inputs.into_iter().rev().find_map(|(input, count)| {
        (reader.dtype(input) == DType::F32).then_some(())?;
        Some((evaluate(reader, &nodes[..count], input)?.activation()?, input))
    })?;
    let op = Op::Composite(Composite::Activation(activation));
    Some(build.apply(op, &[input, plain], &reader.sizes(result)))
}

fn is_polynomial(op: &Op) -> bool {
    use Binary::*;
    matches!(op, Op::Unary(Unary::Negate) | Op::Binary(Add | Subtract | Multiply | Divide | Power))
}

fn is_understood(op: &Op) -> bool {
    use Unary::*;
    is_polynomial(op)
        || matches!(op, Op::Unary(Erf | Erfc | Tanh | Sigmoid | Exp) | Op::Clamp | Op::Select)
        || matches!(op, Op::Binary(Binary::Maximum | Binary::Minimum) | Op::Compare(_))
        || matches!(op, Op::Composite(Composite::Activation(_)))
}

/// Coefficients, from that of the constant term.
type Polynomial = [f64; 4];

const ZERO: Polynomial = [0.0; 4];
const ONE: Polynomial = [1.0, 0.0, 0.0, 0.0];
const X: Polynomial = [0.0, 1.0, 0.0, 0.0];

fn scaled(polynomial: Polynomial, factor: f64) -> Polynomial {
    polynomial.map(|it| if it == 0.0 { 0.0 } else { it * factor })
}

fn multiplied(a: Polynomial, b: Polynomial) -> Option<Polynomial> {
    let mut product = ZERO;
    for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))) {
        if a[i] != 0.0 && b[j] != 0.0 {
            *product.get_mut(i + j)? += a[i] * b[j];
        }
    }
    Some(product)
}

#[derive(Clone, Copy, PartialEq)]
enum Function {
    Unary(Unary),
    Clamp(f64, f64),
    /// The argument, times this where it is negative.
    Leaky(f64),
    /// Whether the argument is above zero, or else below. It is neither if it is NaN.
    Positive(bool),
}

/// `free + factor * function(argument)`.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    free: Polynomial,
    factor: Polynomial,
    call: Option<(Function, Polynomial)>,
}

/// `nodes` are in reverse order.
fn evaluate(reader: &Reader<'_>, nodes: &[&Node], input: ValueId) -> Option<Form> {
    let mut forms = HashMap::from([(input, Form::of(X))]);
    for node in nodes.iter().rev() {
        let constant = |id| reader.number(id).map(|number| Form::of([number, 0.0, 0.0, 0.0]));
        let operands =
            node.operands.iter().map(|&id| forms.get(&id).copied().or_else(|| constant(id)));
        forms.insert(node.results[0], apply(&node.op, &operands.collect::<Option<Vec<_>>>()?)?);
    }
    forms.remove(&nodes.first()?.results[0])
}

fn apply(op: &Op, operands: &[Form]) -> Option<Form> {
    let minus = Form::of(scaled(ONE, -1.0));
    let either = |a, b, apply: fn(Form, Form) -> Option<Form>| apply(a, b).or_else(|| apply(b, a));
    match (op, operands) {
        (Op::Composite(_), &[_, plain]) => Some(plain),
        (Op::Unary(Unary::Negate), &[x]) => x.times(minus),
        (&Op::Unary(function), &[x]) => {
            Some(Form::call(Function::Unary(function), x.polynomial()?))
        }
        (Op::Binary(Binary::Add), &[a, b]) => a.plus(b),
        (Op::Binary(Binary::Subtract), &[a, b]) => a.plus(b.times(minus)?),
        (Op::Binary(Binary::Multiply), &[a, b]) => a.times(b),
        (Op::Binary(Binary::Divide), &[a, b]) => a.times(b.reciprocal()?),
        (Op::Binary(Binary::Power), &[x, power]) => match power.number()? {
            2.0 => x.times(x),
            3.0 => x.times(x)?.times(x),
            _ => None,
        },
        (Op::Binary(Binary::Maximum), &[a, b]) => either(a, b, |x, other| match other.number() {
            Some(low) => x.clamped(low, f64::INFINITY),
            None => x.leaky(other).filter(|_| other.free[1] > 0.0 && other.free[1] < 1.0),
        }),
        (Op::Binary(Binary::Minimum), &[a, b]) => {
            either(a, b, |x, high| x.clamped(f64::NEG_INFINITY, high.number()?))
        }
        (Op::Clamp, &[low, x, high]) => x.clamped(low.number()?, high.number()?),
        (&Op::Compare(direction), &[a, b]) => {
            let is_greater = match direction {
                Compare::Gt | Compare::Ge => true,
                Compare::Lt | Compare::Le => false,
                Compare::Eq | Compare::Ne => return None,
            };
            match [a.polynomial()?, b.polynomial()?] {
                [X, ZERO] => Some(Form::call(Function::Positive(is_greater), X)),
                [ZERO, X] => Some(Form::call(Function::Positive(!is_greater), X)),
                _ => None,
            }
        }
        (Op::Select, &[condition, then, otherwise]) => match condition.call?.0 {
            Function::Positive(true) => then.leaky(otherwise),
            // NaN takes the other branch, so only this way round is it kept.
            Function::Positive(false) if [then, otherwise] == [ZERO, X].map(Form::of) => {
                otherwise.clamped(0.0, f64::INFINITY)
            }
            Function::Positive(false) => otherwise.leaky(then),
            _ => None,
        },
        _ => None,
    }
}

impl Form {
    fn of(free: Polynomial) -> Form {
        Form { free, factor: ZERO, call: None }
    }

    fn call(function: Function, argument: Polynomial) -> Form {
        Form { free: ZERO, factor: ONE, call: Some((function, argument)) }
    }

    fn polynomial(self) -> Option<Polynomial> {
        self.call.is_none().then_some(self.free)
    }

    fn number(self) -> Option<f64> {
        self.polynomial().filter(|it| it[1..] == [0.0; 3]).map(|it| it[0])
    }

    /// Like terms are refused, since they could cancel, and infinities do not.
    fn plus(self, other: Form) -> Option<Form> {
        let is_apart = self.free.iter().zip(other.free).all(|(&a, b)| a == 0.0 || b == 0.0);
        let free = std::array::from_fn(|at| self.free[at] + other.free[at]);
        let caller = if other.call.is_none() { self } else { self.polynomial().map(|_| other)? };
        is_apart.then_some(Form { free, ..caller })
    }

    fn times(self, other: Form) -> Option<Form> {
        let (form, by) = if other.call.is_none() { (self, other) } else { (other, self) };
        let is_plain = |it: Form| it.number().is_none_or(is_moderate);
        let by = by.polynomial().filter(|_| is_plain(form) && is_plain(by))?;
        Some(Form {
            free: multiplied(form.free, by)?,
            factor: multiplied(form.factor, by)?,
            ..form
        })
    }

    /// Of a number, or of `1 + exp(y)`, which gives the sigmoid of `-y`.
    fn reciprocal(self) -> Option<Form> {
        match self {
            Form {
                free: ONE,
                factor: ONE,
                call: Some((Function::Unary(Unary::Exp), argument)),
            } => Some(Form::call(Function::Unary(Unary::Sigmoid), scaled(argument, -1.0))),
            _ => Some(Form::of(scaled(ONE, self.number()?.recip()))),
        }
    }

    fn clamped(self, low: f64, high: f64) -> Option<Form> {
        (low <= high).then_some(())?;
        let (low, high, argument) = match self {
            Form {
                free: ZERO,
                factor: ONE,
                call: Some((Function::Clamp(least, most), argument)),
            } => (low.max(least), high.min(most), argument),
            _ => (low, high, self.polynomial()?),
        };
        (low <= high).then(|| Form::call(Function::Clamp(low, high), argument))
    }

    /// The input where it is positive, and else `negative`, which must be a multiple of it.
    fn leaky(self, negative: Form) -> Option<Form> {
        let [0.0, slope, 0.0, 0.0] = negative.polynomial()? else { return None };
        (self == Form::of(X) && is_moderate(slope)).then(|| Form::call(Function::Leaky(slope), X))
    }

    fn activation(self) -> Option<Activation> {
        use Unary::{Erf, Erfc, Sigmoid, Tanh};
        let (function, argument) = self.call?;
        let is = |found: [Polynomial; 3], wanted: [Polynomial; 3]| {
            found.as_flattened().iter().zip(wanted.as_flattened()).all(|(&a, &b)| is_near(a, b))
        };
        let (found, bits) = ([self.free, self.factor, argument], |it: f64| (it as f32).to_bits());
        let x = |factor| scaled(X, factor);
        match function {
            Function::Leaky(slope) if found == [ZERO, ONE, X] => {
                Some(Activation::LeakyRelu(bits(slope)))
            }
            Function::Clamp(0.0, f64::INFINITY) if found == [ZERO, ONE, X] => {
                Some(Activation::Relu)
            }
            Function::Clamp(low, high) if found == [ZERO, ONE, X] => {
                Some(Activation::Clamp(bits(low), bits(high)))
            }
            Function::Clamp(0.0, high) => {
                let found = [self.free, scaled(self.factor, high), scaled(argument, high.recip())];
                let known = [(Activation::HardSigmoid, ONE), (Activation::HardSwish, X)];
                let ramp = [0.5, 1.0 / 6.0, 0.0, 0.0];
                known
                    .into_iter()
                    .find(|&(_, factor)| is(found, [ZERO, factor, ramp]))
                    .map(|it| it.0)
            }
            Function::Unary(function) => {
                let cubic = scaled([0.0, 1.0, 0.0, 0.044715], FRAC_2_PI.sqrt());
                let known = [
                    (Activation::Gelu, Erf, [x(0.5), x(0.5), x(FRAC_1_SQRT_2)]),
                    (Activation::Gelu, Erfc, [ZERO, x(0.5), x(-FRAC_1_SQRT_2)]),
                    (Activation::GeluTanh, Tanh, [x(0.5), x(0.5), cubic]),
                    (Activation::GeluTanh, Sigmoid, [ZERO, X, scaled(cubic, 2.0)]),
                    (Activation::QuickGelu, Sigmoid, [ZERO, X, x(1.702)]),
                    (Activation::Silu, Sigmoid, [ZERO, X, X]),
                    (Activation::Sigmoid, Sigmoid, [ZERO, ONE, X]),
                ];
                known.into_iter().find(|it| it.1 == function && is(found, it.2)).map(|it| it.0)
            }
            _ => None,
        }
    }
}
