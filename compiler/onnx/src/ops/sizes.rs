//! Sizes, positions and precision, as many operators need them.

use zmlc_compiler::Tensor;
use zmlc_compiler::ops::rules;
use zmlc_runtime::Size;
use zmlc_runtime::{Array, DType, Scalar, Shape};

use crate::fault::{Result, ensure, fault, refuse};

/// The most elements in a table that is computed while importing.
const MAX_TABLE: usize = 1 << 22;

pub(super) fn sizes(x: Tensor) -> Vec<Size> {
    x.shape().extents().collect()
}

/// For an operator that works only with a size that is the same on every call.
pub(super) fn number(size: Size) -> Result<usize> {
    let fixed = size
        .fixed()
        .ok_or_else(|| fault!("it needs a fixed size where it has {size}, which varies"))?;
    usize::try_from(fixed).map_err(|_| fault!("a size is {size}"))
}

pub(super) fn numbers(sizes: &[Size]) -> Result<Vec<usize>> {
    sizes.iter().copied().map(number).collect()
}

/// A shape whose sizes a node has computed.
pub(super) fn shape_of(dtype: DType, sizes: &[Size]) -> Result<Shape> {
    ensure!(
        sizes.len() <= Shape::MAX_RANK,
        "an array may have {} axes, not {}",
        Shape::MAX_RANK,
        sizes.len()
    );
    if let Some(size) = sizes.iter().find(|it| it.most() < 0) {
        refuse!("a size is {size}");
    }
    let shape = Shape::new(dtype, sizes.iter().map(|&size| rules::extent(size)));
    Ok(shape.validate().map(|()| shape)?)
}

/// Whether it has one element on every call.
pub(super) fn is_single(x: Tensor) -> bool {
    x.shape().extents().all(|size| size == 1)
}

/// The sizes of a tensor that must have `N` axes.
pub(super) fn dims<const N: usize>(x: Tensor) -> Result<[Size; N]> {
    sizes(x).try_into().map_err(|_| fault!("{x} must have {N} axes"))
}

/// The batch, the channels and the spatial sizes.
pub(super) fn image(x: Tensor) -> Result<(Size, Size, Vec<Size>)> {
    ensure!(x.rank() >= 2, "{x} must have a batch axis and a channel axis");
    Ok((x.size(0), x.size(1), sizes(x).split_off(2)))
}

/// One that overflows is too large for any shape, and is refused there.
pub(super) fn product(sizes: &[usize]) -> usize {
    sizes.iter().copied().fold(1, usize::saturating_mul)
}

pub(super) fn volume(sizes: &[Size]) -> Size {
    sizes.iter().copied().product()
}

/// As [`divided`]. A call in which it is not exact fails.
pub(super) fn shared_out(size: Size, parts: usize, what: &str) -> Result<Size> {
    let problem = || format!("{size} does not divide into {parts} {what}");
    ensure!(parts > 0 && size.fixed().is_none_or(|it| it % parts as i64 == 0), "{}", problem());
    rules::agreed(size, size / parts * parts, problem);
    Ok(size / parts)
}

/// The exact quotient, where `what` names the parts.
pub(super) fn divided(size: usize, parts: usize, what: &str) -> Result<usize> {
    ensure!(parts > 0 && size.is_multiple_of(parts), "{size} does not divide into {parts} {what}");
    Ok(size / parts)
}

pub(super) fn from(first: usize, x: Tensor) -> Vec<usize> {
    (first..x.rank()).collect()
}

/// `x` with `parts` in the place of `count` axes from `axis` on.
pub(super) fn regrouped(
    x: Tensor,
    axis: usize,
    count: usize,
    parts: &[impl Into<Size> + Copy],
) -> Tensor {
    let sizes = || x.shape().extents();
    x.reshape(
        sizes()
            .take(axis)
            .chain(parts.iter().map(|&it| it.into()))
            .chain(sizes().skip(axis + count)),
    )
}

/// A vector, or a single value, shaped to broadcast along one axis of `rank`.
pub(super) fn along(values: Tensor, axis: usize, rank: usize) -> Tensor {
    values.reshape((0..rank).map(|at| if at == axis { volume(&sizes(values)) } else { 1.into() }))
}

/// 0, 1, 2, ... along one axis of `rank`.
pub(super) fn positions(count: impl Into<Size>, axis: usize, rank: usize, dtype: DType) -> Tensor {
    along(Tensor::arange(count.into(), dtype), axis, rank)
}

/// A reduction of `x` over `axes`, with those axes put back at size 1.
pub(super) fn kept(reduced: Tensor, x: Tensor, axes: &[usize]) -> Tensor {
    let size = |(axis, size)| if axes.contains(&axis) { Size::from(1) } else { size };
    reduced.reshape(x.shape().extents().enumerate().map(size))
}

/// A tensor of one element, without its axes.
pub(super) fn single(x: Tensor) -> Tensor {
    x.reshape([0usize; 0])
}

/// A constant vector.
pub(super) fn table<T: Into<Scalar>>(
    count: usize,
    dtype: DType,
    value: impl FnMut(usize) -> T,
) -> Result<Tensor> {
    check_table(count)?;
    Ok(Tensor::constant(&Array::from_scalars(Shape::new(dtype, [count]), (0..count).map(value))?))
}

pub(super) fn check_table(count: usize) -> Result<()> {
    ensure!(count <= MAX_TABLE, "it needs a table of {count} values, and the most is {MAX_TABLE}");
    Ok(())
}

/// `x` as f32, or as f64 if f32 cannot hold it.
pub(super) fn wide(x: Tensor) -> Tensor {
    x.convert(if x.dtype().is_float() && x.dtype().bits() <= 32 { DType::F32 } else { DType::F64 })
}

/// Computes `f` in [`wide`] floats, and gives the result the type of `x`.
pub(super) fn in_floats(x: Tensor, f: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    f(wide(x)).convert(x.dtype())
}

/// `x` plus `bias`, if there is one.
pub(super) fn biased(x: Tensor, bias: Option<Tensor>) -> Tensor {
    bias.map_or(x, |bias| x + bias.convert(x.dtype()).broadcast_to(x.shape()))
}

/// `x` times `factor`, unless that is 1.
pub(super) fn scaled(x: Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x } else { in_floats(x, |x| x * factor) }
}
