//! Pooling.

use zmlc_compiler::{Tensor, ops::Window};
use zmlc_runtime::{DType, Shape};

use super::{
    Operator, many, one,
    sizes::{from, image, in_floats, kept, product, sizes},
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
        let windows = windows(n, x)?;
        Ok(in_floats(x, |x| sum_pool(x.abs().pow(p), from(2, x), &windows).pow(1.0 / p)))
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

fn windows(n: &Call<'_, '_>, x: Tensor) -> Result<Vec<Window>> {
    let sliding = Sliding::over(n, &image(x)?.2, n.need("kernel_shape")?)?;
    let rounds_up = n.flag("ceil_mode")? && sliding.padding == Padding::Explicit;
    Ok(sliding.windows().map(|window| if rounds_up { window.ceil() } else { window }).collect())
}

pub(super) fn average(n: &Call<'_, '_>, x: Tensor) -> Result<Tensor> {
    let (windows, counts_padding) = (windows(n, x)?.into_iter(), n.flag("count_include_pad")?);
    let windows = windows.map(|window| if counts_padding { window } else { window.exclude_pad() });
    Ok(x.avg_pool(from(2, x), windows.collect::<Vec<_>>()))
}

fn max(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = n.input(0)?;
    let (axes, windows) = (from(2, x), windows(n, x)?);
    let largest = x.max_pool(&axes[..], &windows);
    if !n.wants(1) {
        return Ok(vec![largest]);
    }
    let numbered =
        |sizes: &[usize]| Tensor::arange(product(sizes), DType::I64).reshape(sizes.iter().copied());
    let nothing = (Tensor::zeros(Shape::new(x.dtype(), [0])).max(0), Tensor::new(i64::MAX));
    let first_largest = |(a, i): (Tensor, Tensor), (b, j): (Tensor, Tensor)| {
        let stays = a.gt(b) | (a.eq(b) & i.lt(j)) | a.is_nan();
        (stays.select(a, b), stays.select(i, j))
    };
    let (_, places) = Tensor::reduce_window(
        (x, numbered(&sizes(x))),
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
        numbered(&Vec::from_iter(order.iter().map(|&axis| x.dim(axis)))).transpose(order);
    Ok(vec![largest, by_columns.flatten().take(0, places)])
}

fn unpool(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, places] = n.first()?;
    let (batch, channels, input) = image(x)?;
    let sliding = Sliding::explicit(n, &input, n.need("kernel_shape")?)?;
    let size = |axis: usize| {
        let full = input[axis].saturating_sub(1) * sliding.strides[axis] + sliding.kernel[axis];
        full.saturating_sub(sliding.before[axis] + sliding.after[axis])
    };
    let shape: Vec<usize> =
        [batch, channels].into_iter().chain((0..input.len()).map(size)).collect();
    ensure!(
        n.or(2, shape.clone())? == shape,
        "an `output_shape` other than {shape:?} is not supported: releases of the standard place the values differently"
    );
    let zeros = Tensor::zeros(Shape::new(x.dtype(), [product(&shape)]));
    Ok(zeros.put(0, places.flatten().check_index(zeros.dim(0)), x.flatten()).reshape(shape))
}
