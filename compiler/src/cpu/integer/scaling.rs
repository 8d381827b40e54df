//! Reading the plain ops that turn floats into bytes, and bytes into floats.

use zmlc_kernel_abi::{Activation, QuantizeCall};
use zmlc_runtime::{Array, DType};

use crate::{
    fusing::{
        analysis::Analysis,
        operands::{View, byte},
    },
    ir::{Binary, Op, Unary, ValueId},
    passes::Builder,
};

/// The channels of an array: how many there are, and the elements between neighbours.
#[derive(Clone, Copy)]
pub(super) struct Channels {
    pub count: usize,
    pub stride: usize,
}

impl Channels {
    pub const ONE: Channels = Channels { count: 1, stride: 0 };

    /// What `value` repeats, if that is one number or one for each channel.
    pub fn vector(self, analysis: &Analysis<'_>, value: ValueId) -> Option<ValueId> {
        let (view, dense) =
            (analysis.view(value, false), View::whole(value, analysis.shape(value)));
        let len = analysis.shape(view.base).len();
        let agrees = |(&own, &whole): (&usize, &usize)| own == 0 || own * self.stride == whole;
        let is_vector = len == self.count && view.strides.iter().zip(&dense.strides).all(agrees);
        (len == 1 || is_vector).then_some(view.base)
    }
}

/// The operands of the op that makes `value`, if it is `function`.
fn binary(analysis: &Analysis<'_>, value: ValueId, function: Binary) -> Option<[ValueId; 2]> {
    analysis.made_by(value, &Op::Binary(function))?.operands[..].try_into().ok()
}

/// The bytes that `value` is converted from.
fn widened(analysis: &Analysis<'_>, value: ValueId) -> Option<ValueId> {
    let bytes = analysis.made_by(value, &Op::Convert)?.operands[0];
    byte(analysis.shape(bytes).dtype()).map(|_| bytes)
}

/// `clamp(round(floats / scale) + zero)` as bytes, with one f32 scale and zero point.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Quantized {
    pub floats: ValueId,
    pub limits: QuantizeCall,
    pub scale: ValueId,
    pub zero: Option<ValueId>,
}

impl Quantized {
    pub fn of(analysis: &Analysis<'_>, bytes: ValueId) -> Option<Quantized> {
        let dtype = analysis.shape(bytes).dtype();
        let range = byte(dtype).and(dtype.integer_range())?;
        let clamped = analysis.made_by(bytes, &Op::Convert)?.operands[0];
        let (Activation::Clamp(low, high), steps) =
            analysis.activation(analysis.maker(clamped)?)?
        else {
            return None;
        };
        let limit = |bits: u32| {
            let limit = f32::from_bits(bits);
            (limit.fract() == 0.0 && range.contains(&(limit as i128))).then_some(limit as i16)
        };
        let limits = QuantizeCall { low: limit(low)?, high: limit(high)? };
        let scalar = |value| Channels::ONE.vector(analysis, value);
        let quotient = |rounded| {
            let quotient = analysis.made_by(rounded, &Op::Unary(Unary::Round))?.operands[0];
            binary(analysis, quotient, Binary::Divide)
        };
        let ([floats, scale], zero) = match binary(analysis, steps, Binary::Add) {
            Some([a, b]) => [(a, b), (b, a)]
                .into_iter()
                .find_map(|it| Some((quotient(it.0)?, Some(scalar(it.1)?))))?,
            None => (quotient(steps)?, None),
        };
        Some(Quantized { floats, limits, scale: scalar(scale)?, zero })
    }

    /// Whether its zero point is known to be a whole number.
    pub fn is_whole(&self, analysis: &Analysis<'_>) -> bool {
        let is_whole = |zero| {
            analysis.splat(zero).map_or(widened(analysis, zero).is_some(), |it| it.fract() == 0.0)
        };
        self.zero.is_none_or(is_whole)
    }

    /// Those of its [`QuantizeCall`].
    pub fn operands(&self, build: &mut Builder<'_>) -> [ValueId; 2] {
        [self.scale, self.zero.unwrap_or_else(|| build.constant(Array::scalar(0.0f32)))]
    }
}

/// `(bytes - zero) * scale` as f32. The zero points have the type of the bytes.
pub(super) struct Dequantized {
    pub bytes: ValueId,
    pub zero: Option<ValueId>,
    pub scale: ValueId,
}

impl Dequantized {
    /// The scale and the zero point may differ along `channels`.
    pub fn of(analysis: &Analysis<'_>, floats: ValueId, channels: Channels) -> Option<Dequantized> {
        let [a, b] = binary(analysis, floats, Binary::Multiply)?;
        (analysis.shape(floats).dtype() == DType::F32).then_some(())?;
        [(a, b), (b, a)].into_iter().find_map(|(centred, scale)| {
            let scale = channels.vector(analysis, scale)?;
            let Some([wide, zero]) = binary(analysis, centred, Binary::Subtract) else {
                return Some(Dequantized { bytes: widened(analysis, centred)?, zero: None, scale });
            };
            let (bytes, zero) =
                (widened(analysis, wide)?, widened(analysis, channels.vector(analysis, zero)?)?);
            (analysis.shape(zero).dtype() == analysis.shape(bytes).dtype()).then_some(Dequantized {
                bytes,
                zero: Some(zero),
                scale,
            })
        })
    }
}
