//! Arithmetic, logic and comparisons.

use super::sizes::is_single;
use zmlc_compiler::Tensor;
use zmlc_runtime::{DType, internal::Rule};

use super::{
    Operator,
    index::checked,
    one,
    sizes::{in_floats, single, wide},
    values,
};
use crate::{call::Call, fault::Result};

macro_rules! unary {
    ($name:literal, $f:expr) => {
        one($name, "", |n| n.input(0).map($f))
    };
}

macro_rules! binary {
    ($name:literal, |$a:ident, $b:ident| $result:expr) => {
        one($name, "", |n| n.first().map(|[$a, $b]| $result))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!("Abs", Tensor::abs),
    unary!("Acos", Tensor::acos),
    unary!("Acosh", Tensor::acosh),
    unary!("Asin", Tensor::asin),
    unary!("Asinh", Tensor::asinh),
    unary!("Atan", Tensor::atan),
    unary!("Atanh", Tensor::atanh),
    unary!("BitwiseNot", |x| !x),
    unary!("Ceil", Tensor::ceil),
    unary!("Cos", Tensor::cos),
    unary!("Cosh", Tensor::cosh),
    unary!("Erf", |x| in_floats(x, Tensor::erf)),
    unary!("Exp", Tensor::exp),
    unary!("Expm1", Tensor::expm1),
    unary!("Floor", Tensor::floor),
    unary!("IsNaN", Tensor::is_nan),
    unary!("Log", Tensor::log),
    unary!("Log1p", Tensor::log1p),
    unary!("Neg", |x| -x),
    unary!("Not", |x| !x),
    unary!("Reciprocal", Tensor::recip),
    unary!("Round", Tensor::round),
    unary!("Sign", Tensor::sign),
    unary!("Sin", Tensor::sin),
    unary!("Sinh", Tensor::sinh),
    unary!("Sqrt", Tensor::sqrt),
    unary!("Tan", Tensor::tan),
    binary!("Add", |a, b| a + b),
    binary!("And", |a, b| a & b),
    binary!("BitwiseAnd", |a, b| a & b),
    binary!("BitwiseOr", |a, b| a | b),
    binary!("BitwiseXor", |a, b| a ^ b),
    binary!("Equal", |a, b| a.eq(b)),
    binary!("Greater", |a, b| a.gt(b)),
    binary!("GreaterOrEqual", |a, b| a.ge(b)),
    binary!("Less", |a, b| a.lt(b)),
    binary!("LessOrEqual", |a, b| a.le(b)),
    binary!("Mul", |a, b| a * b),
    binary!("Or", |a, b| a | b),
    binary!("Sub", |a, b| a - b),
    binary!("Xor", |a, b| a ^ b),
    one("BitShift", "direction", |n| {
        let [x, by] = n.first()?;
        Ok(if n.choice("direction", &[("LEFT", true), ("RIGHT", false)])? {
            x << by
        } else {
            x >> by
        })
    }),
    one("Clip", "min max", clip),
    one("Div", "", |n| Ok(n.input(0)? / divisor(n)?)),
    values("Identity", "", |n| Ok(vec![n.value(0).clone()])),
    one("IsInf", "detect_negative detect_positive", |n| {
        let x = wide(n.input(0)?);
        let negative = x.eq(f64::NEG_INFINITY) & n.or("detect_negative", true)?;
        Ok(negative | (x.eq(f64::INFINITY) & n.or("detect_positive", true)?))
    }),
    one("Max", "", |n| fold(n, |a, b| a.maximum(b))),
    one("Mean", "", |n| Ok(fold(n, |a, b| a + b)? / n.inputs.len())),
    one("Min", "", |n| fold(n, |a, b| a.minimum(b))),
    one("Mod", "fmod", modulo),
    one("Pow", "", power),
    one("Sum", "", |n| fold(n, |a, b| a + b)),
    one("Where", "", |n| n.first().map(|[holds, yes, no]| holds.select(yes, no))),
];

fn fold(n: &Call<'_, '_>, combine: fn(Tensor, Tensor) -> Tensor) -> Result<Tensor> {
    (1..n.inputs.len()).try_fold(n.input(0)?, |total, index| Ok(combine(total, n.input(index)?)))
}

fn clip(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    // A bound that is left out is the largest finite number, though not in PyTorch.
    let largest = match x.dtype() {
        _ if n.is_pytorchs()? => None,
        DType::F32 => Some(f32::MAX.into()),
        DType::F64 => Some(f64::MAX),
        _ => None,
    };
    let bound = |name, index, sign: f64| -> Result<Option<Tensor>> {
        let number = |value: f64| Tensor::scalar(value, x.dtype());
        let given = n.get::<f64>(name)?.map(number).or(n.optional(index)?.map(single));
        Ok(given.or_else(|| largest.map(|it| number(sign * it))))
    };
    Ok(match (bound("min", 1, -1.0)?, bound("max", 2, 1.0)?) {
        (Some(low), Some(high)) => x.clamp(low, high),
        (Some(low), None) => x.maximum(low),
        (None, Some(high)) => x.minimum(high),
        (None, None) => x,
    })
}

/// The second input. An integer 0 in it fails the call.
fn divisor(n: &Call<'_, '_>) -> Result<Tensor> {
    let divisor = n.input(1)?;
    Ok(if divisor.dtype().is_integer() { checked(n, divisor, Rule::Divisor) } else { divisor })
}

fn modulo(n: &Call<'_, '_>) -> Result<Tensor> {
    let (a, b) = (n.input(0)?, divisor(n)?);
    Ok(match n.flag("fmod")? {
        true => a % b,
        false if a.dtype().is_float() => {
            let rest = a.rem_floor(b);
            rest.eq(0).select(b.sign() * 0.0, rest)
        }
        false => a.rem_floor(b),
    })
}

fn power(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, exponent] = n.first()?;
    let is_single = is_single(exponent) && exponent.rank() <= x.rank();
    let known = n.constant(1).filter(|_| is_single).and_then(|array| array.scalars().next());
    Ok(match known.map(|value| value.to_f64()) {
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        _ if x.dtype() == exponent.dtype() => x.pow(exponent),
        _ if x.dtype().is_integer() && exponent.dtype().is_integer() => {
            x.convert(DType::I64).pow(exponent.convert(DType::I64)).convert(x.dtype())
        }
        _ => in_floats(x, |x| x.pow(exponent.convert(x.dtype()))),
    })
}
