//! Reading an image between its pixels, at coordinates that the program computes.

use super::sizes::{number, shared_out};
use zmlc_compiler::ops::rules;
use zmlc_compiler::{Tensor, einsum, ops::Indexing};
use zmlc_runtime::Size;
use zmlc_runtime::{DType, Shape};

use super::{
    Operator,
    conv::taps,
    one,
    sizes::{along, biased, dims, divided, image, positions, sizes, volume, wide},
    sliding::Sliding,
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("AffineGrid", "align_corners", affine_grid),
    one("DeformConv", "dilations group kernel_shape offset_group pads strides", deformable),
    one("GridSample", "align_corners mode padding_mode", grid_sample),
];

/// Each axis multiplies the number of pixels that are read for a point.
const MAX_AXES: usize = 4;

/// What lies beyond an image's edges.
#[derive(Clone, Copy)]
pub(super) enum Border {
    Zeros,
    Nearest,
    /// Mirrored at the centres of the edge pixels, or else at their outer sides.
    Mirror {
        at_centres: bool,
    },
}

/// The pixels along one axis that a coordinate reads, each with its weight.
pub(super) type Taps = Vec<(Tensor, Tensor)>;

pub(super) fn linear(at: Tensor) -> Taps {
    let low = at.floor();
    vec![(low, 1.0 - (at - low)), (low + 1, at - low)]
}

fn cubic(at: Tensor) -> Taps {
    const A: f64 = -0.75;
    let near = |d: Tensor| ((A + 2.0) * d - (A + 3.0)) * d * d + 1.0;
    let far = |d: Tensor| A * (((d - 5.0) * d + 8.0) * d - 4.0);
    let (low, t) = (at.floor(), at - at.floor());
    vec![(low - 1, far(t + 1)), (low, near(t)), (low + 1, near(1.0 - t)), (low + 2, far(2.0 - t))]
}

/// Every weighted pixel of some points. `pixels` is `[images, positions, channels]`, each axis has
/// its size and taps of `[images, points...]`, and each term is `[images, points..., channels]`.
pub(super) fn terms(
    pixels: Tensor,
    axes: Vec<(Size, Taps)>,
    border: Border,
) -> Result<Vec<Tensor>> {
    ensure!((1..=MAX_AXES).contains(&axes.len()), "it takes 1 to {MAX_AXES} spatial axes");
    let mut corners =
        vec![(Tensor::new(0i64), Tensor::new(true), Tensor::scalar(1, pixels.dtype()))];
    for (size, taps) in axes {
        let placed = |(at, weight): (Tensor, Tensor)| {
            let (at, last) = (at.convert(DType::I64), size - 1);
            match border {
                Border::Zeros => (at.clamp(0, last), at.ge(0) & at.le(last), weight),
                Border::Nearest => (at.clamp(0, last), Tensor::new(true), weight),
                Border::Mirror { at_centres } => {
                    let (period, edge) = if at_centres { (last * 2, 0) } else { (last * 2 + 2, 1) };
                    let at = at.rem_floor(period.maximum(1));
                    (at.le(last).select(at, -at + (period - edge)), Tensor::new(true), weight)
                }
            }
        };
        let taps: Vec<_> = taps.into_iter().map(placed).collect();
        let extend = |(offset, inside, total): (Tensor, Tensor, Tensor)| {
            taps.iter().map(move |&(at, is_inside, weight)| {
                (offset * size + at, inside & is_inside, total * weight)
            })
        };
        corners = corners.into_iter().flat_map(extend).collect();
    }
    let term = |(offset, is_inside, weight): (Tensor, Tensor, Tensor)| {
        let values = pixels.gather(offset.unsqueeze(-1), &Indexing::new().batch(0, 0).index(1));
        is_inside.unsqueeze(-1).select(values * weight.unsqueeze(-1), 0)
    };
    Ok(corners.into_iter().map(term).collect())
}

pub(super) fn total(terms: Vec<Tensor>) -> Tensor {
    terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
}

fn grid_sample(n: &Call<'_, '_>) -> Result<Tensor> {
    let ([x, grid], at_centres) = (n.first()?, n.flag("align_corners")?);
    let (batch, channels, input) = image(x)?;
    ensure!(
        grid.rank() == x.rank() && grid.dim(-1) == input.len(),
        "the grid {grid} does not fit {x}"
    );
    let borders = [
        ("zeros", Border::Zeros),
        ("border", Border::Nearest),
        ("reflection", Border::Mirror { at_centres }),
    ];
    let nearest: fn(Tensor) -> Taps = |at| vec![(at.round(), at.full_like(1))];
    let modes = [
        ("linear", linear as fn(_) -> _),
        ("bilinear", linear),
        ("nearest", nearest),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    let (taps, pixels) = (
        n.choice("mode", &modes)?,
        wide(x).reshape([batch, channels, volume(&input)]).swap_axes(1, 2),
    );
    // The grid has the last axis first, from -1 to 1.
    let axis = |(axis, &size): (usize, &Size)| {
        let at = grid.at(-1, -1 - axis as isize).convert(pixels.dtype()) + 1;
        (size, taps(if at_centres { at / 2 * (size - 1) } else { (at * size - 1) / 2 }))
    };
    let terms = terms(
        pixels,
        input.iter().enumerate().map(axis).collect(),
        n.choice("padding_mode", &borders)?,
    )?;
    Ok(total(terms).move_axis(-1, 1).convert(x.dtype()))
}

fn affine_grid(n: &Call<'_, '_>) -> Result<Tensor> {
    let (theta, wanted, at_centres) =
        (n.input(0)?, n.need::<Vec<Size>>(1)?, n.flag("align_corners")?);
    let [batch, _, columns] = dims(theta)?;
    let count = theta.dim(1);
    ensure!(
        columns == count + 1 && wanted.len() == count + 2,
        "{theta} does not fit the size {wanted:?}"
    );
    let (matrix, rank) = (wide(theta), count + 2);
    let column = |at: usize| {
        matrix
            .at(2, at as isize)
            .reshape([batch].into_iter().chain(vec![1.into(); count]).chain([count.into()]))
    };
    let mut grid = column(count);
    for (axis, &size) in wanted[2..].iter().enumerate() {
        let at = positions(rules::extent(size), axis + 1, rank, matrix.dtype());
        let share = if at_centres { at / (size.maximum(2) - 1) } else { (at + 0.5) / size };
        grid += (2.0 * share - 1.0) * column(count - 1 - axis);
    }
    Ok(grid.convert(theta.dtype()))
}

fn deformable(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, filter, offsets] = n.first()?;
    let ((batch, channels, input), outputs) = (image(x)?, filter.dim(0));
    let sliding = Sliding::explicit(n, &input, taps(n, filter)?)?;
    let (groups, parts) = (n.positive("group", Some(1))?, n.positive("offset_group", Some(1))?);
    let (counts, count, images) = (sliding.counts(&input), input.len(), batch * parts);
    let pixels = wide(x)
        .reshape([images, shared_out(channels, parts, "offset groups")?, volume(&input)])
        .swap_axes(1, 2);
    // Points are `[images, taps..., windows...]`.
    let kernel = Vec::from_iter(sliding.kernel.iter().copied().map(Size::from));
    let (points, dtype) = ([&[images], &kernel[..], &counts].concat(), pixels.dtype());
    let (each, windows) = (volume(&kernel), volume(&counts));
    let offsets = offsets.convert(dtype).reshape([images, each, count.into(), windows]);
    let axis = |axis: usize| {
        let at = |place: usize| Tensor::iota(Shape::new(dtype, points.clone()), place);
        let regular =
            at(1 + axis) * sliding.dilations[axis] + at(1 + count + axis) * sliding.strides[axis];
        (
            input[axis],
            linear(
                regular - sliding.before[axis]
                    + offsets.at(2, axis as isize).reshape(sizes(regular)),
            ),
        )
    };
    let read = total(terms(pixels, (0..count).map(axis).collect(), Border::Zeros)?);
    let read = n.optional(4)?.map_or(read, |mask| {
        read * mask.convert(dtype).reshape(points.iter().copied().chain([1.into()]))
    });
    let (inputs, outputs_each) =
        (divided(number(channels)?, groups, "groups")?, divided(outputs, groups, "groups")?);
    let [groups, inputs, outputs_each, outputs] =
        [groups, inputs, outputs_each, outputs].map(Size::from);
    let columns = read.move_axis(-1, 1).reshape([batch, groups, inputs, each, windows]);
    let y = einsum(
        "gock,ngckw->ngow",
        [filter.convert(dtype).reshape([groups, outputs_each, inputs, each]), columns],
    );
    let y = y.reshape([batch, outputs].into_iter().chain(counts));
    Ok(biased(y, n.optional(3)?.map(|bias| along(bias, 1, x.rank()))).convert(x.dtype()))
}
