//! Activation functions beyond `relu`, `sigmoid` and `tanh`. Floats narrower than f32 are worked on in f32.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use zmlc_kernel_abi::Activation;
use zmlc_runtime::{Axis, DType};

use super::{Operand, kinds::Kind};
use crate::{Tensor, error::Fault, ir::Composite, trace::site::op};

/// In brackets stands what a kernel calls the function.
macro_rules! activations {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident),*) $([$fused:expr])? = |$x:ident| $formula:expr, $expression:expr => $expected:literal;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[doc = example!($expression => $expected)]
            #[track_caller]
            pub fn $name(self $(, $parameter: f64)*) -> Tensor {
                op(stringify!($name), &[self], || {
                    Kind::Float.check(self.dtype())?;
                    self.widened(|$x| Ok($formula)$(.and_then(|y| $x.activated($fused, y)))?)
                })
            }
        )*}
    };
}

activations! {
    /// `x * sigmoid(x)`, also called swish.
    silu() [Activation::Silu] = |x| x * x.sigmoid(), Tensor::new([-1.0, 1.0]).silu() => "[-0.2689, 0.7311]";
    /// The exact GELU: `x` times the normal distribution function at `x`.
    gelu() [Activation::Gelu] = |x| 0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf()), Tensor::new([-1.0, 1.0]).gelu() => "[-0.1587, 0.8413]";
    /// GELU approximated through `tanh`, as in GPT-2 and Gemma.
    gelu_tanh() [Activation::GeluTanh] = |x| 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh()), Tensor::new([1.0]).gelu_tanh() => "[0.8412]";
    /// GELU approximated as `x * sigmoid(1.702 x)`, as in CLIP.
    quick_gelu() [Activation::QuickGelu] = |x| x * (1.702 * x).sigmoid(), Tensor::new([1.0]).quick_gelu() => "[0.8458]";
    /// `x` where it is not negative, and `slope * x` elsewhere.
    leaky_relu(slope) [Activation::LeakyRelu((slope as f32).to_bits())] = |x| x.lt(0).select(x * slope, x), Tensor::new([-2.0, 2.0]).leaky_relu(0.1) => "[-0.2, 2]";
    /// `x` limited to the range from 0 to 6.
    relu6() = |x| x.clamp(0, 6), Tensor::new([-1.0, 7.0]).relu6() => "[0, 6]";
    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    elu(alpha) = |x| x.gt(0).select(x, alpha * x.expm1()), Tensor::new([-1.0, 2.0]).elu(1.0) => "[-0.6321, 2]";
    /// The self-normalizing multiple of [`elu`](Tensor::elu).
    selu() = |x| 1.050_700_987_355_480_5 * x.elu(1.673_263_242_354_377_2), Tensor::new([-1.0, 1.0]).selu() => "[-1.1113, 1.0507]";
    /// `log(1 + exp(x))`, without overflow.
    softplus() = |x| x.relu() + log1p_of_fraction((-x.abs()).exp()), Tensor::new([0.0, 1000.0]).softplus() => "[0.6931, 1000]";
    /// `log(sigmoid(x))`, without underflow.
    log_sigmoid() = |x| -(-x).softplus(), Tensor::new([0.0, -1000.0]).log_sigmoid() => "[-0.6931, -1000]";
    /// `x * tanh(softplus(x))`.
    mish() = |x| x * x.softplus().tanh(), Tensor::new([1.0]).mish() => "[0.8651]";
    /// `relu6(x + 3) / 6`.
    hard_sigmoid() [Activation::HardSigmoid] = |x| (x + 3).relu6() / 6, Tensor::new([-4.0, 0.0]).hard_sigmoid() => "[0, 0.5]";
    /// `x * hard_sigmoid(x)`.
    hard_swish() [Activation::HardSwish] = |x| x * x.hard_sigmoid(), Tensor::new([1.5]).hard_swish() => "[1.125]";
}

/// `log1p` of 0 to 1. In f32 it is the series of `2 atanh(x / (2 + x))`, which a map can run, and whose rounding does not depend on a vector's width as XLA's does.
fn log1p_of_fraction(x: Tensor) -> Tensor {
    if x.dtype() != DType::F32 {
        return x.log1p();
    }
    let ratio = x / (x + 2);
    let (square, term) = (ratio * ratio, |power: i32| 2.0 / f64::from(2 * power + 1));
    ratio * (0..6).rev().fold(square * term(7) + term(6), |sum, power| sum * square + term(power))
}

impl Tensor {
    /// `result`, which is this activation of `self`, marked as such if a kernel can fuse it.
    pub(super) fn activated(self, activation: Activation, result: Tensor) -> Result<Tensor, Fault> {
        match self.dtype() {
            DType::F32 => result.stands_for(Composite::Activation(activation), &[self]),
            _ => Ok(result),
        }
    }

    /// [`leaky_relu`](Tensor::leaky_relu) with a slope that may be a tensor.
    #[doc = example!(Tensor::new([-2.0, -2.0]).prelu(Tensor::new([0.5, 0.25])) => "[-1, -0.5]")]
    #[track_caller]
    pub fn prelu(self, slope: impl Into<Operand>) -> Tensor {
        op("prelu", &[self], || Ok(self.lt(0).select(self * slope, self)))
    }

    /// The first half of an axis, times the sigmoid of the second half.
    #[doc = example!(Tensor::new([4.0, 0.0]).glu(0) => "[2]")]
    #[track_caller]
    pub fn glu<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("glu", &[self], || {
            let [value, gate] = self.chunk(axis);
            Ok(value * gate.sigmoid())
        })
    }
}
