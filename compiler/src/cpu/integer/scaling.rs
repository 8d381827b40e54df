//! Reading the plain ops that turn floats into bytes, and bytes into floats.

use zmlc_kernel_abi::{Activation, Byte, QuantizeCall};
use zmlc_runtime::{Array, DType};

use crate::{
    ir::{Binary, Node, Op, Unary, ValueId},
    passes::{
        Builder,
        fusing::{
            analysis::Analysis,
            operands::{View, byte},
        },
    },
};

/// The most products of bytes whose sum surely fits an i32, as it must if the source has it in floats.
pub(super) const LONGEST_SUM: usize = 1 << 15;

/// The most views that an input is looked through.
const DEEPEST: usize = 8;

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

/// `clamp(round(floats / scale) + zero)` as bytes, with one f32 zero point. Either that or the scale may be missing.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Quantized {
    pub floats: ValueId,
    pub limits: QuantizeCall,
    scale: Option<ValueId>,
    zero: Option<ValueId>,
    /// What is rounded, and the zero point in its shape.
    pub terms: (ValueId, Option<ValueId>),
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
        let rounded = |value| Some(analysis.made_by(value, &Op::Unary(Unary::Round))?.operands[0]);
        let terms @ (quotient, zero) = match binary(analysis, steps, Binary::Add) {
            Some([a, b]) => {
                [(a, b), (b, a)].into_iter().find_map(|it| Some((rounded(it.0)?, Some(it.1))))?
            }
            None => (rounded(steps)?, None),
        };
        let zero =
            zero.map_or(Some(None), |zero| Channels::ONE.vector(analysis, zero).map(Some))?;
        let (floats, scale) = match binary(analysis, quotient, Binary::Divide) {
            Some([floats, scale]) => (floats, Some(analysis.view(scale, false).base)),
            None => (quotient, None),
        };
        Some(Quantized { floats, limits, scale, zero, terms })
    }

    /// Whether its zero point is known to be a whole number.
    pub fn is_whole(&self, analysis: &Analysis<'_>) -> bool {
        let is_whole = |zero| {
            analysis.splat(zero).map_or(widened(analysis, zero).is_some(), |it| it.fract() == 0.0)
        };
        self.zero.is_none_or(is_whole)
    }

    /// Whether all its values have one scale.
    pub fn is_uniform(&self, analysis: &Analysis<'_>) -> bool {
        self.scale.is_none_or(|scale| analysis.shape(scale).len() == 1)
    }

    /// Those of its [`QuantizeCall`]. It must be uniform.
    pub fn operands(&self, build: &mut Builder<'_>) -> [ValueId; 2] {
        [(self.scale, 1f32), (self.zero, 0.0)]
            .map(|(given, plain)| given.unwrap_or_else(|| build.constant(Array::scalar(plain))))
    }
}

/// `(bytes - zero) * scale` as f32. The zero points have the type of the bytes. Either they or the scale may be missing.
#[derive(Clone, Copy)]
pub(super) struct Dequantized {
    pub bytes: ValueId,
    pub byte: Byte,
    pub zero: Option<ValueId>,
    pub scale: Option<ValueId>,
}

impl Dequantized {
    /// The scale and the zero point may differ along `channels`.
    pub fn of(analysis: &Analysis<'_>, floats: ValueId, channels: Channels) -> Option<Dequantized> {
        (analysis.shape(floats).dtype() == DType::F32).then_some(())?;
        let with = |centred: ValueId, scale: Option<ValueId>| {
            let (bytes, zero) = match binary(analysis, centred, Binary::Subtract) {
                Some([wide, zero]) => {
                    (wide, Some(widened(analysis, channels.vector(analysis, zero)?)?))
                }
                None => (centred, None),
            };
            let bytes = widened(analysis, bytes)?;
            let dtype = analysis.shape(bytes).dtype();
            let agrees = zero.is_none_or(|zero| analysis.shape(zero).dtype() == dtype);
            agrees.then_some(Dequantized { bytes, byte: byte(dtype)?, zero, scale })
        };
        let Some([a, b]) = binary(analysis, floats, Binary::Multiply) else {
            return with(floats, None);
        };
        [(a, b), (b, a)]
            .into_iter()
            .find_map(|it| with(it.0, Some(channels.vector(analysis, it.1)?)))
    }

    /// The bytes, the zero point and the scale.
    pub fn operands(&self, build: &mut Builder<'_>) -> [ValueId; 3] {
        let zero = if self.byte == Byte::U8 { Array::scalar(0u8) } else { Array::scalar(0i8) };
        let zero = self.zero.unwrap_or_else(|| build.constant(zero));
        [self.bytes, zero, self.scale.unwrap_or_else(|| build.constant(Array::scalar(1f32)))]
    }
}

/// A view of dequantized bytes with one zero point.
pub(in crate::cpu) struct Images<'a> {
    stored: Dequantized,
    views: Vec<(&'a Op, Vec<usize>)>,
}

impl<'a> Images<'a> {
    /// It has one scale, or if `each` may, one for each item along its first axis.
    pub fn of(analysis: &Analysis<'a>, value: ValueId, each: bool) -> Option<Images<'a>> {
        let (root, views) = views(analysis, value);
        let count = analysis.shape(value).sizes().next().filter(|&it| it > 0)?;
        let keeps_items = |node: &&Node| {
            analysis.shape(node.operands[0]).sizes().next() == Some(count)
                && !matches!(&node.op, Op::Transpose { order } if order[0] != 0)
        };
        let items = Channels { count, stride: analysis.shape(value).len() / count };
        let channels = if each && views.iter().all(keeps_items) { items } else { Channels::ONE };
        let stored = Dequantized::of(analysis, root, channels)?;
        let views = views.iter().map(|node| (&node.op, analysis.sizes(node.results[0]))).collect();
        stored
            .zero
            .is_none_or(|zero| analysis.shape(zero).len() == 1)
            .then_some(Images { stored, views })
    }

    pub fn byte(&self) -> Byte {
        self.stored.byte
    }

    /// That view of the bytes, the zero point and the scale.
    pub fn operands(&self, build: &mut Builder<'_>) -> [ValueId; 3] {
        let view =
            |bytes, (op, sizes): &(&Op, Vec<usize>)| build.apply((*op).clone(), &[bytes], sizes);
        let bytes = self.views.iter().fold(self.stored.bytes, view);
        Dequantized { bytes, ..self.stored }.operands(build)
    }
}

/// What `value` is made from by reshapes and transposes, and those in their order.
pub(super) fn views<'a>(analysis: &Analysis<'a>, mut value: ValueId) -> (ValueId, Vec<&'a Node>) {
    let mut nodes = Vec::new();
    while let Some(node) = analysis.maker(value).filter(|_| nodes.len() < DEEPEST)
        && matches!(node.op, Op::Reshape | Op::Transpose { .. })
    {
        nodes.insert(0, node);
        value = node.operands[0];
    }
    (value, nodes)
}
