//! Elementwise functions of one tensor.

use std::ops::{Neg, Not};

use zmlc_kernel_abi::Activation;
use zmlc_runtime::DType;

use super::kinds::Kind;
use crate::{
    Tensor,
    ir::{Op, Unary},
    trace::{node::emit, site::op},
};

impl Tensor {
    #[track_caller]
    fn unary(self, name: &'static str, function: Unary, kind: Kind) -> Tensor {
        op(name, &[self], || {
            kind.check(self.dtype())?;
            let apply = |x: Tensor| emit(Op::Unary(function), &[x]).result(x.shape.clone());
            // XLA would count the bits of the sign-extended byte.
            if self.is_packed() && matches!(kind, Kind::Integer) {
                let spare = if function == Unary::LeadingZeros { 4 } else { 0 };
                return Ok((apply(self.convert(DType::I8) & 15)? - spare).convert(self.dtype()));
            }
            // XLA expands these into approximations that need f32's precision.
            if function.is_expanded() { self.widened(apply) } else { apply(self) }
        })
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($kind:ident) = $function:ident, $expression:expr => $expected:literal;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[doc = example!($expression => $expected)]
            #[track_caller]
            pub fn $name(self) -> Tensor {
                self.unary(stringify!($name), Unary::$function, Kind::$kind)
            }
        )*}
    };
}

functions! {
    /// e to the power of each element.
    exp(Inexact) = Exp, Tensor::new([0.0, 1.0]).exp() => "[1, 2.7183]";
    /// `exp(x) - 1`, accurate near zero.
    expm1(Inexact) = Expm1, Tensor::new([0.0, 1.0]).expm1() => "[0, 1.7183]";
    /// The natural logarithm.
    log(Inexact) = Log, Tensor::new([1.0, 2.0]).log() => "[0, 0.6931]";
    /// `log(1 + x)`, accurate near zero.
    log1p(Inexact) = Log1P, Tensor::new([0.0, 1.0]).log1p() => "[0, 0.6931]";
    /// The square root.
    sqrt(Inexact) = Sqrt, Tensor::new([4.0, 2.0]).sqrt() => "[2, 1.4142]";
    /// One over the square root.
    rsqrt(Inexact) = Rsqrt, Tensor::new([4.0]).rsqrt() => "[0.5]";
    /// The cube root.
    cbrt(Float) = Cbrt, Tensor::new([-27.0]).cbrt() => "[-3]";
    /// The sine.
    sin(Inexact) = Sin, Tensor::new([0.0, 1.0]).sin() => "[0, 0.8415]";
    /// The cosine.
    cos(Inexact) = Cos, Tensor::new([0.0, 1.0]).cos() => "[1, 0.5403]";
    /// The tangent.
    tan(Inexact) = Tan, Tensor::new([1.0]).tan() => "[1.5574]";
    /// The inverse sine.
    asin(Float) = Asin, Tensor::new([1.0]).asin() => "[1.5708]";
    /// The inverse cosine.
    acos(Float) = Acos, Tensor::new([0.0]).acos() => "[1.5708]";
    /// The inverse tangent.
    atan(Float) = Atan, Tensor::new([1.0]).atan() => "[0.7854]";
    /// The hyperbolic sine.
    sinh(Float) = Sinh, Tensor::new([1.0]).sinh() => "[1.1752]";
    /// The hyperbolic cosine.
    cosh(Float) = Cosh, Tensor::new([1.0]).cosh() => "[1.5431]";
    /// The hyperbolic tangent.
    tanh(Inexact) = Tanh, Tensor::new([1.0]).tanh() => "[0.7616]";
    /// The inverse hyperbolic sine.
    asinh(Float) = Asinh, Tensor::new([1.0]).asinh() => "[0.8814]";
    /// The inverse hyperbolic cosine.
    acosh(Float) = Acosh, Tensor::new([2.0]).acosh() => "[1.317]";
    /// The inverse hyperbolic tangent.
    atanh(Float) = Atanh, Tensor::new([0.5]).atanh() => "[0.5493]";
    /// The logistic function, `1 / (1 + exp(-x))`.
    sigmoid(Inexact) = Sigmoid, Tensor::new([0.0, 2.0]).sigmoid() => "[0.5, 0.8808]";
    /// The error function.
    erf(Float) = Erf, Tensor::new([1.0]).erf() => "[0.8427]";
    /// `1 - erf(x)`, accurate for large `x`.
    erfc(Float) = Erfc, Tensor::new([1.0]).erfc() => "[0.1573]";
    /// The inverse of the error function.
    erf_inv(Float) = ErfInv, Tensor::new([0.5]).erf_inv() => "[0.4769]";
    /// The logarithm of the gamma function's magnitude.
    lgamma(Float) = Lgamma, Tensor::new([4.0]).lgamma() => "[1.7918]";
    /// The derivative of [`lgamma`](Tensor::lgamma).
    digamma(Float) = Digamma, Tensor::new([1.0]).digamma() => "[-0.5772]";
    /// Rounds down.
    floor(Float) = Floor, Tensor::new([-1.5, 1.5]).floor() => "[-2, 1]";
    /// Rounds up.
    ceil(Float) = Ceil, Tensor::new([-1.5, 1.5]).ceil() => "[-1, 2]";
    /// Rounds to the nearest integer, with halves to even, as NumPy and PyTorch do.
    round(Float) = Round, Tensor::new([0.5, 1.5, 2.5]).round() => "[0, 2, 2]";
    /// Rounds to the nearest integer, with halves away from zero, as Rust does.
    round_away(Float) = RoundAway, Tensor::new([-0.5, 2.5]).round_away() => "[-1, 3]";
    /// The number of set bits.
    count_ones(Integer) = CountOnes, Tensor::new([7u8, 8]).count_ones() => "[3, 1]";
    /// The number of zero bits above the highest set one.
    leading_zeros(Integer) = LeadingZeros, Tensor::new([1u8, 0]).leading_zeros() => "[7, 8]";
}

impl Tensor {
    /// The magnitude. That of a complex number is a float.
    #[doc = example!(Tensor::new([-2, 3]).abs() => "[2, 3]")]
    #[track_caller]
    pub fn abs(self) -> Tensor {
        op("abs", &[self], || {
            Kind::Number.check(self.dtype())?;
            match self.dtype() {
                dtype if dtype.is_unsigned_integer() => Ok(self),
                dtype => {
                    emit(Op::Unary(Unary::Abs), &[self]).result(self.shape.with_dtype(dtype.real()))
                }
            }
        })
    }

    /// -1, 0 or 1 by the sign; NaN stays NaN. A complex number is scaled to magnitude 1.
    #[doc = example!(Tensor::new([-2, 0, 3]).sign() => "[-1, 0, 1]")]
    #[track_caller]
    pub fn sign(self) -> Tensor {
        match self.dtype().is_unsigned_integer() {
            true => self.minimum(1),
            false => self.unary("sign", Unary::Sign, Kind::Number),
        }
    }

    /// Each element times itself.
    #[doc = example!(Tensor::new([-2, 3]).square() => "[4, 9]")]
    #[track_caller]
    pub fn square(self) -> Tensor {
        op("square", &[self], || Ok(self * self))
    }

    /// One over each element.
    #[doc = example!(Tensor::new([4.0]).recip() => "[0.25]")]
    #[track_caller]
    pub fn recip(self) -> Tensor {
        op("recip", &[self], || Kind::Inexact.check(self.dtype()).map(|()| 1.0 / self))
    }

    /// The logarithm to base 2.
    #[doc = example!(Tensor::new([8.0]).log2() => "[3]")]
    #[track_caller]
    pub fn log2(self) -> Tensor {
        op("log2", &[self], || self.widened(|x| Ok(x.log() / std::f64::consts::LN_2)))
    }

    /// The logarithm to base 10.
    #[doc = example!(Tensor::new([100.0]).log10() => "[2]")]
    #[track_caller]
    pub fn log10(self) -> Tensor {
        op("log10", &[self], || self.widened(|x| Ok(x.log() / std::f64::consts::LN_10)))
    }

    /// Rounds towards zero.
    #[doc = example!(Tensor::new([-1.5, 1.5]).trunc() => "[-1, 1]")]
    #[track_caller]
    pub fn trunc(self) -> Tensor {
        op("trunc", &[self], || Ok(self.lt(0).select(self.ceil(), self.floor())))
    }

    /// `max(x, 0)`.
    #[doc = example!(Tensor::new([-1.0, 2.0]).relu() => "[0, 2]")]
    #[track_caller]
    pub fn relu(self) -> Tensor {
        op("relu", &[self], || {
            Kind::Real.check(self.dtype())?;
            self.activated(Activation::Relu, self.maximum(0))
        })
    }

    /// Whether each float is neither infinite nor NaN.
    #[doc = example!(Tensor::new([1.0, f64::INFINITY, f64::NAN]).is_finite() => "[true, false, false]")]
    #[track_caller]
    pub fn is_finite(self) -> Tensor {
        op("is_finite", &[self], || {
            Kind::Float.check(self.dtype())?;
            emit(Op::Unary(Unary::IsFinite), &[self]).result(self.shape.with_dtype(DType::Bool))
        })
    }

    /// Whether each element is NaN.
    #[doc = example!(Tensor::new([1.0, f64::NAN]).is_nan() => "[false, true]")]
    #[track_caller]
    pub fn is_nan(self) -> Tensor {
        op("is_nan", &[self], || Ok(self.ne(self)))
    }

    /// Whether each float is infinite.
    #[doc = example!(Tensor::new([f64::NEG_INFINITY, f64::NAN]).is_infinite() => "[true, false]")]
    #[track_caller]
    pub fn is_infinite(self) -> Tensor {
        op("is_infinite", &[self], || Ok(!(self.is_finite() | self.is_nan())))
    }
}

/// Negation. Unsigned integers wrap.
#[doc = example!(-Tensor::new([1, -2]) => "[-1, 2]")]
impl Neg for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        self.unary("neg", Unary::Negate, Kind::Number)
    }
}

/// Logical or bitwise negation.
#[doc = example!(!Tensor::new([true, false]) => "[false, true]")]
impl Not for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn not(self) -> Tensor {
        self.unary("not", Unary::Not, Kind::Bits)
    }
}
