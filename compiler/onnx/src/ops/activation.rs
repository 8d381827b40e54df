//! Activation functions, alone and as attributes of fused and recurrent operators.

use zmlc_compiler::Tensor;
use zmlc_runtime::Size;
use zmlc_runtime::shapes::Escaped;

use super::{
    Operator, one,
    sizes::{from, in_floats, regrouped},
};
use crate::{
    call::Call,
    fault::{Result, ensure, refuse},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("Celu", "alpha", |n| {
        let alpha = n.or("alpha", 1.0)?;
        Ok(in_floats(n.input(0)?, |x| x.maximum(0) + (alpha * (x / alpha).expm1()).minimum(0)))
    }),
    one("Elu", "alpha", own),
    one("GeGLU", "approximate", |n| gated(n, gelu(n)?)),
    one("Gelu", "approximate", |n| n.input(0).map(gelu(n)?)),
    one("HardSigmoid", "alpha beta", own),
    one("HardSwish", "", own),
    one("Hardmax", "axis", hardmax),
    one("LeakyRelu", "alpha", own),
    one("LogSoftmax", "axis", |n| Ok(n.input(0)?.log_softmax(softmax_axes(n)?))),
    one("Mish", "", own),
    one("PRelu", "", |n| {
        let [x, slope] = n.first()?;
        ensure!(n.version() >= 7 || slope.shape().len() == 1, "it needs opset 7 or later");
        Ok(x.prelu(slope.broadcast_to(x.shape())))
    }),
    one("Relu", "", own),
    one("Selu", "alpha gamma", |n| {
        let (alpha, gamma) =
            (n.or("alpha", 1.673_263_192_176_819)?, n.or("gamma", 1.050_701_022_148_132)?);
        Ok(in_floats(n.input(0)?, |x| gamma * x.elu(alpha)))
    }),
    one("Shrink", "bias lambd", |n| {
        let (bias, limit): (f64, f64) = (n.or("bias", 0.0)?, n.or("lambd", 0.5)?);
        Ok(in_floats(n.input(0)?, |x| {
            x.lt(-limit).select(x + bias, x.gt(limit).select(x - bias, 0))
        }))
    }),
    one("Sigmoid", "", own),
    one("Softmax", "axis", |n| Ok(n.input(0)?.softmax(softmax_axes(n)?))),
    one("Softplus", "", own),
    one("Softsign", "", own),
    one("SwiGLU", "alpha", |n| {
        let alpha = n.or("alpha", 1.0)?;
        gated(n, |x| swish(x, alpha))
    }),
    one("Swish", "alpha", |n| Ok(swish(n.input(0)?, n.or("alpha", 1.0)?))),
    one("Tanh", "", own),
    one("ThresholdedRelu", "alpha", own),
];

/// A function by the name of its operator, with its parameters.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    function: fn(Tensor, f64, f64) -> Tensor,
    alpha: f64,
    beta: f64,
}

impl Activation {
    /// `alpha` and `beta` are asked only if the function has such a parameter.
    pub fn named(
        name: &str,
        alpha: impl FnOnce() -> Option<f64>,
        beta: impl FnOnce() -> Option<f64>,
    ) -> Result<Activation> {
        type Function = fn(Tensor, f64, f64) -> Tensor;
        let (function, defaults): (Function, &[f64]) = match &*name.to_ascii_lowercase() {
            "affine" => (|x, alpha, beta| alpha * x + beta, &[1.0, 0.0]),
            "clip" => (|x, low, high| x.clamp(low, high), &[f64::NEG_INFINITY, f64::INFINITY]),
            "elu" => (|x, alpha, _| x.elu(alpha), &[1.0]),
            "hardsigmoid" => (hard_sigmoid, &[0.2, 0.5]),
            "hardswish" => (|x, _, _| x.hard_swish(), &[]),
            "leakyrelu" => (|x, alpha, _| x.leaky_relu(alpha), &[0.01]),
            "mish" => (|x, _, _| x.mish(), &[]),
            "relu" => (|x, _, _| x.relu(), &[]),
            "scaledtanh" => (|x, alpha, beta| alpha * (beta * x).tanh(), &[1.0, 1.0]),
            "sigmoid" => (|x, _, _| x.sigmoid(), &[]),
            "softplus" => (|x, _, _| x.softplus(), &[]),
            "softsign" => (|x, _, _| x / (1.0 + x.abs()), &[]),
            "tanh" => (|x, _, _| x.tanh(), &[]),
            "thresholdedrelu" => (|x, alpha, _| x.gt(alpha).select(x, 0), &[1.0]),
            _ => refuse!("the activation `{}` is not supported", Escaped(name)),
        };
        let alpha = defaults.first().map_or(0.0, |&default| alpha().unwrap_or(default));
        let beta = defaults.get(1).map_or(0.0, |&default| beta().unwrap_or(default));
        Ok(Activation { function, alpha, beta })
    }

    pub fn apply(self, x: Tensor) -> Tensor {
        (self.function)(x, self.alpha, self.beta)
    }
}

fn own(n: &Call<'_, '_>) -> Result<Tensor> {
    let (alpha, beta) = (n.get("alpha")?, n.get("beta")?);
    Ok(Activation::named(&n.node.operator, || alpha, || beta)?.apply(n.input(0)?))
}

fn hard_sigmoid(x: Tensor, alpha: f64, beta: f64) -> Tensor {
    let is_pytorchs = alpha as f32 == 1.0 / 6.0 && beta == 0.5;
    if is_pytorchs { x.hard_sigmoid() } else { (alpha * x + beta).clamp(0, 1) }
}

pub(super) fn swish(x: Tensor, alpha: f64) -> Tensor {
    match alpha as f32 {
        1.0 => x.silu(),
        1.702 => x.quick_gelu(),
        _ => in_floats(x, |x| x * (alpha * x).sigmoid()),
    }
}

fn gelu(n: &Call<'_, '_>) -> Result<fn(Tensor) -> Tensor> {
    n.choice("approximate", &[("none", Tensor::gelu as fn(_) -> _), ("tanh", Tensor::gelu_tanh)])
}

fn gated(n: &Call<'_, '_>, gate: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
    let [a, b] = n.first()?;
    ensure!(a.shape() == b.shape(), "its inputs {a} and {b} differ");
    Ok(in_floats(a, |a| gate(a) * b.convert(a.dtype())))
}

/// Before opset 13, the axis and all that follow it count as one.
fn softmax_axes(n: &Call<'_, '_>) -> Result<Vec<usize>> {
    let x = n.input(0)?;
    Ok(match n.version() < 13 {
        true => from(n.axis(1, x.rank())?, x),
        false => vec![n.axis(-1, x.rank())?],
    })
}

fn hardmax(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, axes) = (n.input(0)?, softmax_axes(n)?);
    let (axis, count) = (axes[0], axes.iter().map(|&axis| x.size(axis)).product::<Size>());
    let hot = regrouped(x, axis, axes.len(), &[count]).argmax(axis).one_hot(count, x.dtype());
    Ok(hot.move_axis(-1, axis).reshape(x.shape().dims()))
}
