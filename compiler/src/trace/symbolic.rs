//! Following, while tracing, the small computations that give sizes.
//!
//! Exporters compute shapes with ordinary ops. Each element of such a value is kept as a [`Size`]. An integer that cannot be
//! followed becomes a symbol, which is defined only if a size that is asked for has it.

use std::{collections::HashMap, rc::Rc};

use zmlc_runtime::{Array, DType, Scalar, Shape, Size, shapes::Symbol};

use super::{
    node::emit,
    state::{self, Trace},
    turns,
};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::{Binary, Compare, Node, Op, SizeOp, UNBOUNDED, Unary, ValueId, evaluate},
    tensor::Origin,
};

/// The most elements in a value that is followed, the most ops in a row, and the most terms in a size.
const LARGEST: usize = 256;
const DEEPEST: usize = 96;
const MOST_TERMS: usize = 128;

/// An f32 holds each whole number up to this.
const WHOLE: i64 = 1 << 24;

/// `size / divisor`.
#[derive(Clone, Copy)]
struct Number {
    size: Size,
    divisor: i64,
    accuracy: Accuracy,
}

/// How near a float is to the fraction that stands for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Accuracy {
    Exact,
    /// It is the nearest float, and lies on the same side of each whole number.
    Rounded,
    /// It differs by less than 1.
    Near,
    /// Too large to follow, as the bound that a clip leaves out is. Only its sign is known.
    Beyond,
}

type Elements = Rc<[Option<Number>]>;

/// What is known of one block's values.
#[derive(Default)]
pub(super) struct Followed {
    values: HashMap<ValueId, Elements>,
    makers: HashMap<ValueId, usize>,
    seen: usize,
}

impl From<Size> for Number {
    fn from(size: Size) -> Number {
        Number { size, divisor: 1, accuracy: Accuracy::Exact }
    }
}

impl Number {
    fn of(scalar: Scalar) -> Option<Number> {
        match scalar {
            Scalar::Bool(it) => Some(Size::from(i64::from(it)).into()),
            Scalar::Int(it) => Some(Size::from(i64::try_from(it).ok()?).into()),
            _ if scalar.to_f64().abs() > UNBOUNDED as f64 => Some(Number {
                accuracy: Accuracy::Beyond,
                ..Size::from(scalar.to_f64().signum() as i64).into()
            }),
            _ => {
                let (value, mut divisors) = (scalar.to_f64(), (0..31).map(|bits| 1i64 << bits));
                let divisor = divisors
                    .find(|&it| (value * it as f64).fract() == 0.0)
                    .filter(|_| value.abs() < WHOLE as f64)?;
                Some(Number {
                    size: ((value * divisor as f64) as i64).into(),
                    divisor,
                    accuracy: Accuracy::Exact,
                })
            }
        }
    }

    fn whole(self) -> Option<Size> {
        (self.divisor == 1 && self.accuracy == Accuracy::Exact).then_some(self.size)
    }

    /// The float that an op makes of this fraction.
    fn stored(self, dtype: DType) -> Option<Number> {
        let largest = self.size.most().max(self.size.least().saturating_neg());
        let accuracy = match (largest < WHOLE / 2, self.divisor.count_ones()) {
            _ if dtype.bits() < 32 || largest / self.divisor >= WHOLE / 16 && largest >= WHOLE => {
                return None;
            }
            (true, 1) => Accuracy::Exact,
            (true, _) => Accuracy::Rounded,
            (false, _) => Accuracy::Near,
        };
        Some(Number { accuracy: self.accuracy.max(accuracy), ..self })
    }
}

/// Rounds towards 0.
fn truncated(a: Size, b: Size) -> Size {
    let signed = |size: Size, by: Size| (by + 1).choose(size, -size);
    signed(signed(signed(a, a) / signed(b, b), a), b)
}

fn whole_binary(function: Binary, a: Size, b: Size, dtype: DType) -> Option<Size> {
    Some(match function {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply if a.term_count() * b.term_count() <= MOST_TERMS => a * b,
        Binary::Divide => truncated(a, b),
        Binary::Remainder => a - truncated(a, b) * b,
        Binary::Minimum => a.minimum(b),
        Binary::Maximum => a.maximum(b),
        Binary::Power => {
            std::iter::repeat_n(a, b.fixed().filter(|it| (0..4).contains(it))? as usize).product()
        }
        Binary::And if dtype == DType::Bool => a.minimum(b),
        Binary::Or if dtype == DType::Bool => a.maximum(b),
        Binary::Xor if dtype == DType::Bool => a.choose(-b + 1, b),
        _ => return None,
    })
}

fn binary(function: Binary, a: Number, b: Number, dtype: DType) -> Option<Number> {
    if let Some([far, other]) =
        [[a, b], [b, a]].into_iter().find(|it| it[0].accuracy == Accuracy::Beyond)
    {
        return (function == if far.size == 1 { Binary::Minimum } else { Binary::Maximum })
            .then_some(other);
    } else if !dtype.is_float() {
        return whole_binary(function, a.whole()?, b.whole()?, dtype).map(Number::from);
    }
    let (ours, theirs, both) = (
        a.size * b.divisor,
        b.size * a.divisor,
        a.divisor.checked_mul(b.divisor).filter(|it| *it < 1 << 40)?,
    );
    let (size, divisor) = match function {
        Binary::Add | Binary::Subtract | Binary::Minimum | Binary::Maximum => {
            (whole_binary(function, ours, theirs, dtype)?, both)
        }
        Binary::Multiply => (whole_binary(function, a.size, b.size, dtype)?, both),
        Binary::Divide => (ours, theirs.fixed().filter(|&it| it > 0)?),
        _ => return None,
    };
    let accuracy = if a.accuracy.max(b.accuracy) == Accuracy::Exact {
        Accuracy::Exact
    } else {
        Accuracy::Near
    };
    let (size, divisor) = size.exactly_over(divisor).map_or((size, divisor), |size| (size, 1));
    Number { size, divisor, accuracy }.stored(dtype)
}

fn compare(direction: Compare, a: Number, b: Number) -> Option<Size> {
    (a.accuracy.max(b.accuracy) == Accuracy::Exact).then_some(())?;
    let (a, b) = (a.size * b.divisor, b.size * a.divisor);
    let below = |a: Size, b: Size| {
        if (a + 1).is_at_most(b) {
            1.into()
        } else if b.is_at_most(a) {
            0.into()
        } else {
            (b - a).choose(1, 0)
        }
    };
    Some(match direction {
        Compare::Lt => below(a, b),
        Compare::Gt => below(b, a),
        Compare::Le => below(a, b + 1),
        Compare::Ge => below(b, a + 1),
        Compare::Ne => below(a, b).maximum(below(b, a)),
        Compare::Eq => below(a, b + 1).minimum(below(b, a + 1)),
    })
}

fn element(op: &Op, operands: &[Option<Number>], dtype: DType) -> Option<Number> {
    if let (Op::Select, &[Some(holds), yes, no]) = (op, operands) {
        return match holds.size.fixed() {
            Some(holds) => [no, yes][holds as usize],
            None => Some(holds.size.choose(yes?.whole()?, no?.whole()?).into()),
        };
    }
    let operands = operands.iter().copied().collect::<Option<Vec<_>>>()?;
    let rounded = |x: Number, round: fn(Size, Size) -> Size| {
        let accuracy = if x.accuracy == Accuracy::Near { Accuracy::Near } else { Accuracy::Exact };
        Number { size: round(x.size, x.divisor.into()), divisor: 1, accuracy }
    };
    Some(match (op, &operands[..]) {
        (&Op::Binary(function), &[a, b]) => binary(function, a, b, dtype)?,
        (&Op::Compare(direction), &[a, b]) => compare(direction, a, b)?.into(),
        (Op::Clamp, &[low, x, high]) => {
            binary(Binary::Minimum, binary(Binary::Maximum, x, low, dtype)?, high, dtype)?
        }
        (_, &[x]) if x.accuracy == Accuracy::Beyond => return None,
        (Op::Convert, &[x]) if dtype.is_float() => x.stored(dtype)?,
        (Op::Convert, &[x]) => rounded(x, truncated),
        (Op::Unary(Unary::Floor), &[x]) => rounded(x, |a, b| a / b),
        (Op::Unary(Unary::Ceil), &[x]) => rounded(x, Size::div_ceil),
        (Op::Unary(Unary::Negate), &[x]) => Number { size: -x.size, ..x },
        (Op::Unary(Unary::Abs), &[x]) => Number { size: x.size.maximum(-x.size), ..x },
        (Op::Unary(Unary::Sign), &[x]) => x.whole()?.minimum(1).maximum(-1).into(),
        (Op::Unary(Unary::Not), &[x]) if dtype == DType::Bool => (-x.size + 1).into(),
        _ => return None,
    })
}

fn is_small(shape: &Shape) -> bool {
    !shape.varies() && shape.len() <= LARGEST
}

fn known(elements: &[Option<Number>], shape: &Shape) -> Option<Array> {
    let numbers =
        elements.iter().map(|it| it.as_ref()?.whole()?.fixed()).collect::<Option<Vec<_>>>()?;
    Array::from_scalars(shape.clone(), numbers).ok()
}

impl Trace {
    /// The elements of a small value of the block at `level`.
    fn followed(&mut self, (level, id): (usize, ValueId), depth: usize) -> Elements {
        let frame = &mut self.frames[level];
        if let Some(known) = frame.followed.values.get(&id) {
            return known.clone();
        } else if let Some(outer) = frame.outer(id) {
            return self.followed((level - 1, outer), depth);
        }
        let Followed { makers, seen, .. } = &mut frame.followed;
        for (index, node) in frame
            .block
            .nodes
            .iter()
            .enumerate()
            .skip(std::mem::replace(seen, frame.block.nodes.len()))
        {
            makers.extend(node.results.iter().map(|&id| (id, index)));
        }
        let (shape, tensor) = (frame.block.types[id], frame.value(id));
        let node = frame.followed.makers.get(&id).map(|&at| frame.block.nodes[at].clone());
        let node = node.filter(|it| it.results.len() == 1 && depth < DEEPEST);
        let found = node.and_then(|node| self.result(level, &node, depth + 1));
        let settled = |(at, number): (usize, Option<Number>)| {
            let all =
                shape.dtype().integer_range().or((shape.dtype() == DType::Bool).then_some(0..=1));
            let Some(all) = all else { return number };
            let [low, high] = [*all.start(), *all.end()]
                .map(|it| it.clamp((-UNBOUNDED).into(), UNBOUNDED.into()) as i64);
            // What may not fit a narrow type could wrap.
            let fits = |it: &Number| {
                it.size.term_count() <= MOST_TERMS
                    && (shape.dtype().bits() == 64
                        || low <= it.size.least() && it.size.most() <= high)
            };
            let (least, most) = match number.filter(fits) {
                Some(exact) if exact.accuracy == Accuracy::Exact => return Some(exact),
                Some(near) => {
                    (near.size.least() - i64::from(near.size.least() != 0), near.size + 1)
                }
                None if shape.dtype().bits() < 32 => (low, high.into()),
                None => (-UNBOUNDED, UNBOUNDED.into()),
            };
            let symbol = Symbol { name: "n", serial: self.next_serial(), least, most };
            self.undefined.insert(symbol, (tensor, at));
            Some(Size::from(symbol).into())
        };
        let elements: Elements = found
            .unwrap_or_else(|| vec![None; shape.len()])
            .into_iter()
            .enumerate()
            .map(settled)
            .collect();
        self.frames[level].followed.values.insert(id, elements.clone());
        elements
    }

    fn result(&mut self, level: usize, node: &Node, depth: usize) -> Option<Vec<Option<Number>>> {
        let block = &self.frames[level].block;
        let (shapes, shape) = (block.shapes(&node.operands), block.types[node.results[0]]);
        if let Op::Composite(_) = node.op {
            return Some(self.followed((level, *node.operands.last()?), depth).to_vec());
        }
        shapes.iter().all(|it| is_small(it)).then_some(())?;
        let operands =
            Vec::from_iter(node.operands.iter().map(|&id| self.followed((level, id), depth)));
        let all = Vec::from_iter(operands.iter().flat_map(|it| it.iter().copied()));
        // An op that only moves elements is run on their numbers.
        let (mut next, numbered) = (0, |shape: &Shape| shape.with_dtype(DType::I64));
        let mut numbers = |at: usize| {
            next += shapes[at].len();
            Array::from_scalars(numbered(shapes[at]), next - shapes[at].len()..next).ok()
        };
        let moved = |given: Option<Vec<Array>>| {
            Some(
                evaluate(node, &given?, &numbered(shape))?
                    .scalars()
                    .map(|it| all[it.to_f64() as usize])
                    .collect(),
            )
        };
        match &node.op {
            Op::Size(SizeOp::Value(size)) => Some(vec![Some((*size).into())]),
            Op::Constant(_) | Op::Iota { .. } => {
                Some(evaluate(node, &[], shape)?.scalars().map(Number::of).collect())
            }
            Op::Reshape
            | Op::Barrier
            | Op::Transpose { .. }
            | Op::Broadcast { .. }
            | Op::Slice { .. }
            | Op::Reverse { .. }
            | Op::Pad { .. }
            | Op::Concat { .. } => moved((0..shapes.len()).map(numbers).collect()),
            Op::Gather(_) | Op::Scatter(_)
                if node.regions.iter().all(|it| it.block.nodes.is_empty()) =>
            {
                let each = (0..shapes.len()).map(|at| {
                    numbers(at).and_then(|it| {
                        if at == 1 { known(&operands[1], shapes[1]) } else { Some(it) }
                    })
                });
                moved(each.collect())
            }
            Op::Reduce { .. } if shape.len() == 1 => {
                let function = node.combiner()?;
                Some(vec![
                    all.iter().copied().reduce(|a, b| binary(function, a?, b?, shape.dtype()))?,
                ])
            }
            op if op.is_elementwise() => Some(
                (0..shape.len())
                    .map(|at| {
                        element(
                            op,
                            &Vec::from_iter(operands.iter().map(|it| it[at])),
                            shape.dtype(),
                        )
                    })
                    .collect(),
            ),
            _ => None,
        }
    }

    fn elements(&mut self, tensor: Tensor) -> Option<Elements> {
        let (Origin::Value { id, .. }, true) = (tensor.origin, is_small(tensor.shape)) else {
            return None;
        };
        self.has_folded = true;
        Some(self.followed((self.depth_of(tensor)?, id), 0))
    }

    /// Integers or bools that are the same on every call, although they are computed from sizes.
    pub(super) fn fixed_value(&mut self, tensor: Tensor) -> Option<Array> {
        (self.varies && (tensor.dtype().is_integer() || tensor.dtype() == DType::Bool))
            .then_some(())?;
        known(&self.elements(tensor)?, tensor.shape)
    }
}

/// The values of a few integers or bools.
pub(crate) fn sizes(tensor: Tensor) -> Result<Vec<Size>, Fault> {
    ensure!(is_small(tensor.shape), "sizes must come in a fixed number of at most {LARGEST}");
    ensure!(
        tensor.dtype().is_integer() || tensor.dtype() == DType::Bool,
        "sizes must be integers, not {}",
        tensor.dtype()
    );
    // A weight becomes a value of the block.
    let tensor = emit(Op::Reshape, &[tensor]).result(tensor.shape.clone())?;
    let elements = state::with(|trace| Ok(trace.elements(tensor)))?.unwrap_or_default();
    let sizes = Vec::from_iter(elements.iter().flatten().map(|it| it.size));
    let mut pending = Vec::from_iter(sizes.iter().flat_map(|it| it.symbols()));
    let mut defined = Vec::new();
    while let Some(symbol) = pending.pop() {
        pending.extend(symbol.most.symbols());
        defined.extend(state::with(|trace| Ok(trace.undefined.remove_entry(&symbol)))?);
    }
    defined.sort_by_key(|it| it.0.serial);
    for (symbol, (holder, at)) in defined {
        turns::beside(holder, || {
            let value = holder.flatten().at(0, at as isize).convert(DType::I64);
            emit(Op::Size(SizeOp::Define { symbol, is_limited: false }), &[value]).results([])
        })?;
    }
    Ok(sizes)
}
