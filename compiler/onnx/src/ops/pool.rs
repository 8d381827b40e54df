//! Pooling.

use zmlc_compiler::{Tensor, ops::Window};
use zmlc_runtime::Size;
use zmlc_runtime::{DType, Shape};

use super::{
    Operator, many, one,
    sizes::{from, image, in_floats, kept, sizes, volume},
    sliding::{Padding, Sliding},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |n| average(n, n.input(0)?),
    ),
    one("GlobalAveragePool", "", |n| global(n.input(0)?, |x, axes| x.mean(axes))),
    one("GlobalLpPool", "p", |n| {
        let p = n.or("p", 2.0)?;
        global(n.input(0)?, |x, axes| in_floats(x, |x| x.abs().pow(p).sum(axes).pow(1.0 / p)))
    }),
    one("GlobalMaxPool", "", |n| global(n.input(0)?, |x, axes| x.max(axes))),
    one("LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", |n| {
        let (x, p) = (n.input(0)?, n.or("p", 2.0)?);
        let (sliding, windows) = windows(n, x)?;
        Ok(in_floats(x, |x| {
            sum_pool(sliding.padded(x, 0).abs().pow(p), from(2, x), &windows).pow(1.0 / p)
        }))
    }),
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max),
    one("MaxUnpool", "kernel_shape pads strides", unpool),
];

pub(super) fn global(x: Tensor, reduce: impl FnOnce(Tensor, &[usize]) -> Tensor) -> Result<Tensor> {
    image(x)?;
    Ok(kept(reduce(x, &from(2, x)), x, &from(2, x)))
}

pub(super) fn sum_pool(x: Tensor, axes: Vec<usize>, windows: &[Window]) -> Tensor {
    Tensor::reduce_window(x, Tensor::scalar(0, x.dtype()), axes, windows, |a, b| a + b)
}

fn windows(n: &Call<'_, '_>, x: Tensor) -> Result<(Sliding, Vec<Window>)> {
    let sliding = Sliding::over(n, &image(x)?.2, n.need("kernel_shape")?)?;
    let rounds_up = n.flag("ceil_mode")? && sliding.padding == Padding::Explicit;
    let windows =
        sliding.windows().map(|window| if rounds_up { window.ceil() } else { window }).collect();
    Ok((sliding, windows))
}

pub(super) fn average(n: &Call<'_, '_>, x: Tensor) -> Result<Tensor> {
    let ((sliding, windows), counts_padding) = (windows(n, x)?, n.flag("count_include_pad")?);
    let windows = Vec::from_iter(
        windows
            .into_iter()
            .map(|window| if counts_padding { window } else { window.exclude_pad() }),
    );
    let mean = |x: Tensor| sliding.padded(x, 0).avg_pool(from(2, x), &windows);
    Ok(if sliding.varies() && !counts_padding { mean(x) / mean(x.full_like(1)) } else { mean(x) })
}

fn max(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = n.input(0)?;
    let (axes, (sliding, windows)) = (from(2, x), windows(n, x)?);
    let nothing = (Tensor::zeros(Shape::new(x.dtype(), [0])).max(0), Tensor::new(i64::MAX));
    let largest = sliding.padded(x, nothing.0).max_pool(&axes[..], &windows);
    if !n.wants(1) {
        return Ok(vec![largest]);
    }
    let numbered =
        |sizes: &[Size]| Tensor::arange(volume(sizes), DType::I64).reshape(sizes.iter().copied());
    let first_largest = |(a, i): (Tensor, Tensor), (b, j): (Tensor, Tensor)| {
        let stays = a.gt(b) | (a.eq(b) & i.lt(j)) | a.is_nan();
        (stays.select(a, b), stays.select(i, j))
    };
    let (_, places) = Tensor::reduce_window(
        (sliding.padded(x, nothing.0), sliding.padded(numbered(&sizes(x)), nothing.1)),
        nothing,
        &axes[..],
        &windows,
        first_largest,
    );
    if !n.flag("storage_order")? {
        return Ok(vec![largest, places]);
    }
    let order: Vec<usize> = [0, 1].into_iter().chain(axes.into_iter().rev()).collect();
    let by_columns =
        numbered(&Vec::from_iter(order.iter().map(|&axis| x.size(axis)))).transpose(order);
    Ok(vec![largest, by_columns.flatten().take(0, places)])
}

fn unpool(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, places] = n.first()?;
    let (batch, channels, input) = image(x)?;
    let sliding = Sliding::explicit(n, &input, n.need("kernel_shape")?)?;
    let size = |axis: usize| {
        let full = (input[axis] - 1).maximum(0) * sliding.strides[axis] + sliding.kernel[axis];
        (full - sliding.before[axis] - sliding.after[axis]).maximum(0)
    };
    let shape: Vec<Size> =
        [batch, channels].into_iter().chain((0..input.len()).map(size)).collect();
    ensure!(
        n.or(2, shape.clone())? == shape,
        "an `output_shape` other than {shape:?} is not supported: releases of the standard place the values differently"
    );
    let zeros = Tensor::zeros(Shape::new(x.dtype(), [volume(&shape)]));
    Ok(zeros.put(0, places.flatten().check_index(zeros.size(0)), x.flatten()).reshape(shape))
}
