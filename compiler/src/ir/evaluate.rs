//! Computing one node on the host, element by element. It serves small values, such as shapes.

use zmlc_runtime::{Array, DType, Scalar, Shape};

use super::{Addressing, Binary, Compare, Node, Op, Unary};

/// The only result of `node`, which has this shape. `None` if the op is not one that is known here.
pub(crate) fn evaluate(node: &Node, operands: &[Array], shape: &Shape) -> Option<Array> {
    match &node.op {
        Op::Constant(array) => return Some(array.clone()),
        // It is left for the call to fail on, if that comes here at all.
        Op::Composite(super::Composite::Check { rule, .. })
            if rule.violation(operands[0].dtype(), operands[0].bytes()).is_some() =>
        {
            return None;
        }
        Op::Reshape | Op::Barrier | Op::Composite(_) => {
            return operands.last()?.reshape(shape.dims()).ok();
        }
        _ if operands.iter().any(|operand| operand.dtype().is_complex()) => return None,
        _ => {}
    }
    let inputs: Vec<Grid> = operands.iter().map(Grid::of).collect();
    let (sizes, dtype) = (Vec::from_iter(shape.sizes()), shape.dtype());
    let values = match (&node.op, &inputs[..]) {
        (Op::Reduce { axes }, [x, initial]) => {
            let (function, mut totals) = (node.combiner()?, Grid::full(sizes, initial.values[0]));
            for (mut at, &value) in positions(&x.sizes).zip(&x.values) {
                axes.iter().rev().for_each(|&axis| _ = at.remove(axis));
                let total = totals.offset(&at);
                totals.values[total] = binary(function, totals.values[total], value, dtype)?;
            }
            totals.values
        }
        (Op::Scatter(addressing), [x, indices, updates]) => {
            let (mut result, body) = (x.clone(), &node.regions[0].block);
            let replaces = body.results[..] == body.arguments[1..];
            for (at, &new) in positions(&updates.sizes).zip(&updates.values) {
                let (place, true) = address(addressing, x, indices, &at) else { continue };
                let old = &mut result.values[x.offset(&place)];
                *old = if replaces { new } else { binary(node.combiner()?, *old, new, dtype)? };
            }
            result.values
        }
        _ => {
            positions(&sizes).map(|at| element(node, &inputs, at, dtype)).collect::<Option<_>>()?
        }
    };
    Array::from_scalars(shape.clone(), values).ok()
}

fn element(node: &Node, inputs: &[Grid], mut at: Vec<usize>, dtype: DType) -> Option<Scalar> {
    Some(match (&node.op, inputs) {
        (&Op::Iota { axis }, _) => convert(at[axis].into(), dtype),
        (Op::Convert, [x]) => convert(x.at(&at), dtype),
        (&Op::Unary(function), [x]) => unary(function, x.at(&at), dtype)?,
        (&Op::Binary(function), [a, b]) => binary(function, a.at(&at), b.at(&at), dtype)?,
        (&Op::Compare(direction), [a, b]) => compare(direction, a.at(&at), b.at(&at)).into(),
        (Op::Select, [holds, yes, no]) => {
            if integer(holds.at(&at))? == 1 { yes } else { no }.at(&at)
        }
        (Op::Clamp, [low, x, high]) => {
            let raised = binary(Binary::Maximum, x.at(&at), low.at(&at), dtype)?;
            binary(Binary::Minimum, raised, high.at(&at), dtype)?
        }
        (Op::Transpose { order }, [x]) => {
            let mut from = at.clone();
            order.iter().zip(&at).for_each(|(&axis, &position)| from[axis] = position);
            x.at(&from)
        }
        (Op::Broadcast { places }, [x]) => {
            let from = places.iter().zip(&x.sizes).map(|(&place, &size)| at[place] % size);
            x.at(&from.collect::<Vec<_>>())
        }
        (Op::Slice { starts, steps, .. }, [x]) => {
            (0..at.len()).for_each(|axis| at[axis] = starts[axis] + at[axis] * steps[axis]);
            x.at(&at)
        }
        (Op::Reverse { axes }, [x]) => {
            axes.iter().for_each(|&axis| at[axis] = x.sizes[axis] - 1 - at[axis]);
            x.at(&at)
        }
        (Op::Pad { low, interior, .. }, [x, fill]) if interior.iter().all(|&gap| gap == 0) => {
            let from = at.iter().zip(low).map(|(&position, low)| position as i64 - low);
            x.get(from).unwrap_or(fill.values[0])
        }
        (&Op::Concat { axis }, parts) => {
            let mut parts = parts.iter();
            loop {
                let part = parts.next()?;
                let Some(rest) = at[axis].checked_sub(part.sizes[axis]) else { break part.at(&at) };
                at[axis] = rest;
            }
        }
        (Op::Gather(addressing), [x, indices]) => x.at(&address(addressing, x, indices, &at).0),
        (Op::ReduceWindow(windows), [x, initial]) => {
            let (function, taps) =
                (node.combiner()?, Vec::from_iter(windows.iter().map(|w| w.size)));
            let is_small = taps.iter().try_fold(1usize, |all, &n| all.checked_mul(n))? <= 64;
            (is_small && windows.iter().all(|window| window.spread == 1)).then_some(())?;
            positions(&taps).try_fold(initial.values[0], |total, tap| {
                let from = (windows.iter().zip(&at).zip(tap)).map(|((window, at), tap)| {
                    (at * window.stride + tap * window.dilation) as i64 - window.padding[0]
                });
                binary(function, total, x.get(from).unwrap_or(initial.values[0]), dtype)
            })?
        }
        _ => return None,
    })
}

#[derive(Clone)]
struct Grid {
    sizes: Vec<usize>,
    values: Vec<Scalar>,
}

impl Grid {
    fn of(array: &Array) -> Grid {
        Grid { sizes: array.shape().sizes().collect(), values: array.scalars().collect() }
    }

    fn full(sizes: Vec<usize>, value: Scalar) -> Grid {
        Grid { values: vec![value; sizes.iter().product()], sizes }
    }

    fn offset(&self, at: &[usize]) -> usize {
        at.iter().zip(&self.sizes).fold(0, |offset, (position, size)| offset * size + position)
    }

    fn at(&self, at: &[usize]) -> Scalar {
        self.values[self.offset(at)]
    }

    fn get(&self, at: impl Iterator<Item = i64>) -> Option<Scalar> {
        let inside = |(at, &size)| usize::try_from(at).ok().filter(|&at: &usize| at < size);
        Some(self.at(&at.zip(&self.sizes).map(inside).collect::<Option<Vec<_>>>()?))
    }
}

/// Every position, in row-major order.
fn positions(sizes: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..sizes.iter().product()).map(move |mut offset: usize| {
        let mut at = vec![0; sizes.len()];
        for (position, size) in at.iter_mut().zip(sizes).rev() {
            (*position, offset) = (offset % size, offset / size);
        }
        at
    })
}

/// The position in `x` of this one among the slices, and whether its slice fit without being moved.
fn address(addressing: &Addressing, x: &Grid, indices: &Grid, at: &[usize]) -> (Vec<usize>, bool) {
    let Addressing { addressed, collapsed, batch, extents } = addressing;
    let (which, within) = at.split_at(indices.sizes.len() - 1);
    let (mut place, mut fits) = (vec![0; x.sizes.len()], true);
    let kept =
        (0..place.len()).filter(|axis| !collapsed.contains(axis) && !batch[0].contains(axis));
    kept.zip(within).for_each(|(axis, &position)| place[axis] = position);
    batch[0].iter().zip(&batch[1]).for_each(|(&axis, &twin)| place[axis] = which[twin]);
    for (coordinate, &axis) in addressed.iter().enumerate() {
        let start = integer(indices.at(&[which, &[coordinate]].concat())).unwrap_or_default();
        let moved = start.clamp(0, (x.sizes[axis] - extents[axis]) as i128);
        (place[axis], fits) = (place[axis] + moved as usize, fits && moved == start);
    }
    (place, fits)
}

fn integer(value: Scalar) -> Option<i128> {
    match value {
        Scalar::Bool(value) => Some(value.into()),
        Scalar::Int(value) => Some(value),
        _ => None,
    }
}

/// Integers wrap, and floats become the nearest integer towards zero that `dtype` has.
fn convert(value: Scalar, dtype: DType) -> Scalar {
    let Some((least, most)) = dtype.integer_range().map(|range| range.into_inner()) else {
        return value;
    };
    Scalar::Int(match integer(value) {
        Some(value) => value.wrapping_sub(least).rem_euclid(most - least + 1) + least,
        None => (value.to_f64() as i128).clamp(least, most),
    })
}

fn unary(function: Unary, value: Scalar, dtype: DType) -> Option<Scalar> {
    if let Some(x) = integer(value) {
        let result = match function {
            Unary::Negate => -x,
            Unary::Not => !x,
            Unary::Abs => x.abs(),
            Unary::Sign => x.signum(),
            _ => return None,
        };
        return Some(convert(Scalar::Int(result), dtype));
    }
    let x = value.to_f64();
    Some(Scalar::Float(match function {
        Unary::IsFinite => return Some(x.is_finite().into()),
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        _ => return None,
    }))
}

fn binary(function: Binary, a: Scalar, b: Scalar, dtype: DType) -> Option<Scalar> {
    if let (Some(a), Some(b)) = (integer(a), integer(b)) {
        let result = match function {
            Binary::Add => a + b,
            Binary::Subtract => a - b,
            Binary::Multiply => a.wrapping_mul(b),
            Binary::Divide => a.checked_div(b)?,
            Binary::Remainder => a.checked_rem(b)?,
            Binary::Maximum => a.max(b),
            Binary::Minimum => a.min(b),
            Binary::Power => a.wrapping_pow(b.try_into().ok()?),
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            _ => return None,
        };
        return Some(convert(Scalar::Int(result), dtype));
    }
    let (a, b) = (a.to_f64(), b.to_f64());
    Some(Scalar::Float(match function {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide => a / b,
        Binary::Remainder => a % b,
        Binary::Maximum | Binary::Minimum if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Maximum => a.max(b),
        Binary::Minimum => a.min(b),
        Binary::Power => a.powf(b),
        _ => return None,
    }))
}

fn compare(direction: Compare, a: Scalar, b: Scalar) -> bool {
    let order = match (integer(a), integer(b)) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => a.to_f64().partial_cmp(&b.to_f64()),
    };
    order.map_or(direction == Compare::Ne, |order| match direction {
        Compare::Eq => order.is_eq(),
        Compare::Ne => order.is_ne(),
        Compare::Lt => order.is_lt(),
        Compare::Le => order.is_le(),
        Compare::Gt => order.is_gt(),
        Compare::Ge => order.is_ge(),
    })
}
