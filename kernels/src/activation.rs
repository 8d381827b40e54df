use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crate::{Activation, simd::Simd};

#[inline(always)]
pub(crate) fn activate<S: Simd>(s: S, activation: Activation, x: S::F) -> S::F {
    let exponent = match activation {
        Activation::Relu => return s.max(s.zero(), x),
        Activation::Clamp(low, high) => return clamp(s, x, [low, high].map(f32::from_bits)),
        Activation::LeakyRelu(slope) => {
            return s.if_less(x, s.zero(), s.mul(x, s.splat(f32::from_bits(slope))), x);
        }
        Activation::HardSigmoid => return hard_sigmoid(s, x),
        Activation::HardSwish => return s.mul(x, hard_sigmoid(s, x)),
        Activation::Gelu => return s.mul(x, normal_distribution(s, x)),
        Activation::Silu | Activation::Sigmoid => s.sub(s.zero(), x),
        Activation::QuickGelu => s.mul(x, s.splat(-1.702)),
        // (1 + tanh(u)) / 2 is sigmoid(2 u).
        Activation::GeluTanh => {
            const SLOPE: f32 = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            s.mul(x, s.fma(s.mul(x, x), s.splat(0.044715 * SLOPE), s.splat(SLOPE)))
        }
    };
    let numerator = if activation == Activation::Sigmoid { s.splat(1.0) } else { x };
    s.div(numerator, s.add(s.splat(1.0), s.rough_exp(exponent)))
}

/// It keeps NaN.
#[inline(always)]
pub(crate) fn clamp<S: Simd>(s: S, x: S::F, [low, high]: [f32; 2]) -> S::F {
    s.min(s.splat(high), s.max(s.splat(low), x))
}

#[inline(always)]
fn hard_sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.mul(clamp(s, s.add(x, s.splat(3.0)), [0.0, 6.0]), s.splat(1.0 / 6.0))
}

/// Through formula 7.1.26 of Abramowitz and Stegun for `erfc`, which is within 1.5e-7.
#[inline(always)]
fn normal_distribution<S: Simd>(s: S, x: S::F) -> S::F {
    let (one, magnitude) = (s.splat(1.0), s.max(s.sub(s.zero(), x), x));
    let t = s.div(one, s.fma(magnitude, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = s.splat(1.061_405_4 / 2.0);
    for term in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = s.fma(series, t, s.splat(term / 2.0));
    }
    let tail = s.mul(s.mul(series, t), s.exp2(s.mul(s.mul(x, x), s.splat(-0.5 * LOG2_E))));
    s.if_less(x, s.zero(), tail, s.sub(one, tail))
}

#[inline(always)]
pub(crate) fn abs<S: Simd>(s: S, x: S::F) -> S::F {
    s.max(x, s.sub(s.zero(), x))
}

/// `size` with the sign of `x`.
#[inline(always)]
fn signed<S: Simd>(s: S, size: S::F, x: S::F) -> S::F {
    s.if_less(x, s.zero(), s.mul(size, s.splat(-1.0)), size)
}

/// Near 0, where the formula would cancel, it is Taylor's series.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::F) -> S::F {
    let (size, square, one) = (abs(s, x), s.mul(x, x), s.splat(1.0));
    let mut series = s.splat(21844.0 / 6_081_075.0);
    for term in [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = s.fma(series, square, s.splat(term));
    }
    let far = s.sub(one, s.div(s.splat(2.0), s.add(s.exp(s.add(size, size)), one)));
    s.if_less(size, s.splat(0.5), s.mul(series, x), signed(s, far, x))
}
