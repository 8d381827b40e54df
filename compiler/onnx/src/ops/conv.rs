//! Convolutions.

use zmlc_compiler::ops::rules;
use zmlc_compiler::{Tensor, nn, ops::Convolution};
use zmlc_runtime::Size;
use zmlc_runtime::{DType, Shape};

use super::{
    Operator, many, one,
    sizes::{dims, image, number, numbers, positions, product, shared_out, volume},
    sliding::{Padding, Sliding, per_axis},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const CONV: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", "activation dilation", causal),
    one("Col2Im", "dilations pads strides", columns_to_image),
    one("Conv", CONV, conv),
    one(
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        transposed,
    ),
];

/// The spatial sizes of a filter.
pub(super) fn taps(n: &Call<'_, '_>, filter: Tensor) -> Result<Vec<usize>> {
    let taps = numbers(&image(filter)?.2)?;
    let stated: Vec<usize> = n.or("kernel_shape", taps.clone())?;
    ensure!(stated == taps, "`kernel_shape` is {stated:?}, but the filter is {filter}");
    Ok(taps)
}

pub(super) fn options(
    n: &Call<'_, '_>,
    x: Tensor,
    filter: Tensor,
) -> Result<(Tensor, Convolution<'static>)> {
    let sliding = Sliding::over(n, &image(x)?.2, taps(n, filter)?)?;
    let options = sliding.convolution(n.positive("group", Some(1))?);
    Ok((sliding.padded(x, 0), options))
}

pub(super) fn conv(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, filter] = n.first()?;
    let (x, options) = options(n, x, filter)?;
    Ok(nn::Conv::new(filter, n.optional(2)?).with(options).forward(x))
}

fn transposed(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, filter] = n.first()?;
    let input = image(x)?.2;
    let mut sliding = Sliding::explicit(n, &input, taps(n, filter)?)?;
    let mut extra = per_axis(n, "output_padding", input.len(), 0)?;
    let same =
        || input.iter().zip(&sliding.strides).map(|(&size, &stride)| size * stride).collect();
    let is_same = matches!(sliding.padding, Padding::SameUpper | Padding::SameLower);
    if let Some(wanted) = n.get::<Vec<Size>>("output_shape")?.or_else(|| is_same.then(same)) {
        // It may have the batch and the channels too.
        ensure!(
            [input.len(), input.len() + 2].contains(&wanted.len()),
            "`output_shape` has {} sizes",
            wanted.len()
        );
        for (axis, &wanted) in wanted[wanted.len() - input.len()..].iter().enumerate() {
            let full = (input[axis] - 1).maximum(0) * sliding.strides[axis]
                + sliding.reach(axis)
                + extra[axis];
            sliding.share(axis, number((full - wanted).maximum(0))?);
            extra[axis] += number((wanted - full).maximum(0))?;
        }
    }
    let options = sliding.convolution(n.positive("group", Some(1))?).transposed(&extra[..]);
    Ok(nn::Conv::new(filter, n.optional(2)?).with(options).forward(x))
}

fn causal(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let ([x, filter], dilation) = (n.first()?, n.positive("dilation", Some(1))?);
    let ([batch, channels, length], [_, _, taps]) = (dims(x)?, dims(filter)?);
    let shape = Shape::new(x.dtype(), [batch, channels, (taps - 1).maximum(0) * dilation]);
    let past = n.optional(3)?.unwrap_or_else(|| Tensor::zeros(shape.clone()));
    ensure!(*past.shape() == shape, "its state must be {shape}, not {past}");
    let (all, options) = (
        Tensor::concat([past, x], 2),
        Convolution::new().dilation(dilation).groups(number(channels)?),
    );
    let y = if length == 0 {
        x
    } else {
        nn::Conv::new(filter, n.optional(2)?).with(options).forward(all)
    };
    let is_gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    Ok(vec![if is_gated { y.silu() } else { y }, all.slice(2, length..)])
}

fn columns_to_image(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, wanted) =
        (n.input(0)?, Vec::from_iter(n.need::<Vec<Size>>(1)?.into_iter().map(rules::extent)));
    let ([batch, rows, _], sliding) = (dims(x)?, Sliding::explicit(n, &wanted, n.need(2)?)?);
    let (channels, count) =
        (shared_out(rows, product(&sliding.kernel), "positions of a block")?, wanted.len());
    let counts = sliding.counts(&wanted);
    // For each position of a block and each block: where it lies in the image, or past its end.
    let (mut place, mut is_inside) = (Tensor::new(0i64), Tensor::new(true));
    for (axis, &size) in wanted.iter().enumerate() {
        let taps =
            positions(sliding.kernel[axis], axis, 2 * count, DType::I64) * sliding.dilations[axis];
        let starts =
            positions(counts[axis], count + axis, 2 * count, DType::I64) * sliding.strides[axis];
        let at = taps + starts - sliding.before[axis];
        (place, is_inside) = (place * size + at, is_inside & at.ge(0) & at.lt(size));
    }
    let flat = Tensor::zeros(Shape::new(x.dtype(), [batch, channels, volume(&wanted)]));
    let places = is_inside.select(place, i64::MAX).flatten();
    let columns = x.reshape([batch, channels, places.size(0)]);
    Ok(flat
        .put_with(2, places, columns, |old, new| old + new)
        .reshape([batch, channels].into_iter().chain(wanted)))
}
