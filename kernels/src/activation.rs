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
