//! Between floats and the integers that stand for them.

use super::sizes::is_single;
use zmlc_compiler::Tensor;
use zmlc_runtime::{Array, DType};

use super::{
    Operator,
    cast::cast,
    many, one,
    sizes::{along, single},
};
use crate::{
    arrays::Origin,
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", "axis block_size output_dtype", dequantize),
    many("DynamicQuantizeLinear", "", |n| {
        let (x, Scaling { scale, zero }) = dynamic(n.input(0)?);
        Ok([x, scale].into_iter().chain(zero).collect())
    }),
    one("QuantizeLinear", "axis block_size output_dtype precision saturate", quantize),
];

/// An integer stands for its distance from `zero`, times `scale`. Both broadcast against the integers.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub scale: Tensor,
    pub zero: Option<Tensor>,
}

impl Scaling {
    /// From the input at `index` and the next. One value loses its axes.
    pub fn at(n: &Call<'_, '_>, index: usize) -> Result<Scaling> {
        Ok(Scaling { scale: n.input(index)?, zero: n.optional(index + 1)? }.map(plain))
    }

    pub fn map(self, f: impl Fn(Tensor) -> Tensor) -> Scaling {
        Scaling { scale: f(self.scale), zero: self.zero.map(f) }
    }

    /// With any vectors laid along one axis of `rank`.
    pub fn along(self, axis: usize, rank: usize) -> Scaling {
        self.map(|values| if values.rank() == 1 { along(values, axis, rank) } else { values })
    }

    /// As f32.
    pub fn dequantize(self, x: Tensor) -> Tensor {
        centred(x, self.zero) * self.scale.convert(DType::F32).broadcast_to(x.shape())
    }

    /// To the type of the zero point, or else to `dtype`.
    pub fn quantize(self, x: Tensor, dtype: DType) -> Tensor {
        self.rounded(x / self.scale.convert(x.dtype()).broadcast_to(x.shape()), dtype, true)
    }

    fn rounded(self, steps: Tensor, dtype: DType, saturates: bool) -> Tensor {
        let (steps, dtype) = (steps.convert(DType::F32), self.zero.map_or(dtype, Tensor::dtype));
        let shifted = |x: Tensor| {
            self.zero.map_or(x, |zero| x + zero.convert(DType::F32).broadcast_to(x.shape()))
        };
        match dtype.integer_range() {
            Some(range) => shifted(steps.round())
                .clamp(*range.start() as f64, *range.end() as f64)
                .convert(dtype),
            None => cast(shifted(steps), dtype, saturates),
        }
    }
}

/// The distances from a zero point, as f32.
pub(super) fn centred(x: Tensor, zero: Option<Tensor>) -> Tensor {
    let exact =
        if x.dtype().is_integer() && x.dtype().bits() > 16 { DType::I32 } else { DType::F32 };
    zero.map_or(x, |zero| x.convert(exact) - zero.convert(exact).broadcast_to(x.shape()))
        .convert(DType::F32)
}

/// A tensor of one element as a scalar, and any other as it is.
pub(super) fn plain(x: Tensor) -> Tensor {
    if is_single(x) { single(x) } else { x }
}

/// The scaling of the second and third inputs: for the whole first one, along an axis, or by blocks.
fn scaling(n: &Call<'_, '_>) -> Result<Scaling> {
    let (x, scaling, block) = (n.input(0)?, Scaling::at(n, 1)?, n.or("block_size", 0usize)?);
    if scaling.scale.rank() == 0 {
        return Ok(scaling);
    }
    let axis = n.axis(1, x.rank())?;
    if block == 0 {
        ensure!(scaling.scale.rank() == 1, "its scale {} needs a `block_size`", scaling.scale);
        return Ok(scaling.along(axis, x.rank()));
    }
    Ok(scaling.map(|values| by_blocks(values, axis, block, x.dim(axis))))
}

/// One value for each block, repeated to an axis of `size`. The last block may be short.
pub(super) fn by_blocks(values: Tensor, axis: usize, block: usize, size: usize) -> Tensor {
    let values = if values.dtype().bits() == 4 { values.convert(DType::I8) } else { values }
        .repeat_interleave(axis, block);
    if values.dim(axis) == size { values } else { values.slice(axis, ..size) }
}

fn output_dtype(n: &Call<'_, '_>, name: &'static str, default: DType) -> Result<DType> {
    if n.flag(name)? { n.need(name) } else { Ok(default) }
}

/// An input that is a weight of i32, as a bias is, stored as f32. What follows from it can then be derived once.
pub(super) fn widened_weight(n: &Call<'_, '_>, index: usize) -> Result<Option<Tensor>> {
    let name =
        n.optional(index)?.filter(|it| it.dtype() == DType::I32).and_then(|it| it.weight_name());
    let Some((name, array)) = name.zip(name.and_then(|_| n.constant(index))) else {
        return Ok(None);
    };
    let floats = array.scalars().map(|value| value.to_f64());
    let widen = |_: &mut _| Ok(Array::from_scalars(array.shape().with_dtype(DType::F32), floats)?);
    let origin = Origin::Computed(format!("floats of {name}"));
    n.scope.walk.arrays.borrow_mut().value(origin, name, widen)?.tensor().map(Some)
}

pub(super) fn dequantize(n: &Call<'_, '_>) -> Result<Tensor> {
    let (scaling, is_zero) =
        (scaling(n)?, |zero: Array| zero.bytes().iter().all(|&byte| byte == 0));
    let floats = match widened_weight(n, 0)? {
        Some(x) if !n.has(2) || n.constant(2).is_some_and(is_zero) => {
            Scaling { zero: None, ..scaling }.dequantize(x)
        }
        _ => scaling.dequantize(n.input(0)?),
    };
    Ok(floats.convert(output_dtype(n, "output_dtype", n.shape(1)?.dtype())?))
}

pub(super) fn quantize(n: &Call<'_, '_>) -> Result<Tensor> {
    let (scaling, given) = (scaling(n)?, n.optional(2)?.map(Tensor::dtype));
    let divided_in = output_dtype(
        n,
        "precision",
        Some(scaling.scale.dtype()).filter(|it| it.is_float()).unwrap_or(DType::F32),
    )?;
    let (x, dtype) = (
        n.input(0)?.convert(divided_in),
        output_dtype(n, "output_dtype", given.unwrap_or(DType::U8))?,
    );
    let steps = x / scaling.scale.convert(divided_in).broadcast_to(x.shape());
    Ok(scaling.rounded(steps, dtype, n.or("saturate", true)?).convert(dtype))
}

/// `x` as u8, scaled to its own range and zero.
pub(super) fn dynamic(x: Tensor) -> (Tensor, Scaling) {
    let (least, most) = (x.min(..).minimum(0), x.max(..).maximum(0));
    let scale = most.eq(least).select(1, most - least) / 255;
    let scaling =
        Scaling { scale, zero: Some((-least / scale).clamp(0, 255).round().convert(DType::U8)) };
    (scaling.quantize(x, DType::U8), scaling)
}
