//! Pooling over regions of interest.

use zmlc_compiler::{Tensor, while_loop};
use zmlc_runtime::Size;
use zmlc_runtime::{DType, Shape};

use super::{
    Operator, one,
    sample::{Border, linear, terms, total},
    sizes::{along, dims, positions, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure, fault},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", "pooled_shape spatial_scale", max_pool),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        align,
    ),
];

/// A bin is sampled at most this often along an axis, so that a wild box cannot hang a call.
const MAX_SAMPLES: usize = 1024;

/// One axis of every region, as `[regions, rows, columns]` after broadcasting.
#[derive(Clone, Copy)]
struct Bins {
    starts: Tensor,
    length: Tensor,
    samples: Tensor,
}

/// The number of samples can depend on a box, so they are taken in a loop.
fn align(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, boxes, images] = n.first()?;
    let ([batch, channels, height, width], [count, _]) = (dims(x)?, dims(boxes)?);
    let images = images.check_index(batch);
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centred = n.version() >= 16 && n.choice("coordinate_transformation_mode", &modes)?;
    let (is_mean, ratio) =
        (n.choice("mode", &[("avg", true), ("max", false)])?, n.or("sampling_ratio", 0i64)?);
    let wanted = [n.positive("output_height", Some(1))?, n.positive("output_width", Some(1))?];
    ensure!(ratio <= MAX_SAMPLES as i64, "`sampling_ratio` may be at most {MAX_SAMPLES}");

    let pixels =
        wide(x).transpose([0, 2, 3, 1]).reshape([1.into(), batch * height * width, channels]);
    let dtype = pixels.dtype();
    let corners =
        boxes.convert(dtype) * n.or("spatial_scale", 1.0f64)? - if is_centred { 0.5 } else { 0.0 };
    let [rows, columns] = [0, 1].map(|axis| {
        let [start, end] = [1, 3].map(|at| along(corners.at(1, at - axis as isize), 0, 3));
        let length = if is_centred { end - start } else { (end - start).maximum(1) } / wanted[axis];
        let samples =
            if ratio > 0 { length.full_like(ratio) } else { length.ceil().clamp(0, MAX_SAMPLES) };
        Bins {
            starts: start + positions(wanted[axis], axis + 1, 3, dtype) * length,
            length,
            samples,
        }
    });
    let [down, across] =
        [rows, columns].map(|bins| bins.samples.convert(DType::I32).max(..).maximum(0));
    let shape = Shape::new(dtype, [count, wanted[0].into(), wanted[1].into(), channels]);
    let mut failure = None;
    let step = |(step, so_far): (Tensor, Tensor)| {
        let axis = |bins: Bins, sample: Tensor, size: Size| {
            let at = bins.starts + (sample.convert(dtype) + 0.5) * bins.length / bins.samples;
            let taps = linear(at.clamp(0, size - 1).unsqueeze(0));
            (sample.convert(dtype).lt(bins.samples), at.ge(-1) & at.le(size), (size, taps))
        };
        let (y, x) = (axis(rows, step / across, height), axis(columns, step % across, width));
        let image = (batch, vec![(along(images, 1, 4), Tensor::scalar(1, dtype))]);
        let terms = terms(pixels, vec![image, y.2, x.2], Border::Nearest);
        let Ok(terms) = terms.map_err(|fault| failure = Some(fault)) else { return (step, so_far) };
        let value = if is_mean { total(terms) } else { Tensor::stack(terms, 0, "_").max(0) };
        let value = (y.1 & x.1).unsqueeze(-1).select(value.squeeze(0), 0);
        let next =
            if is_mean { so_far + value } else { step.eq(0).select(value, so_far.maximum(value)) };
        (step + 1, (y.0 & x.0).unsqueeze(-1).select(next, so_far))
    };
    let (_, y) = while_loop(
        (Tensor::new(0), Tensor::zeros(shape)),
        |(step, _)| step.lt(down * across),
        step,
    );
    let y = if is_mean { y / (rows.samples * columns.samples).maximum(1).unsqueeze(-1) } else { y };
    failure.map_or(Ok(y.move_axis(-1, 1).convert(x.dtype())), Err)
}

fn max_pool(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, boxes] = n.first()?;
    let wanted: [usize; 2] = n
        .need::<Vec<usize>>("pooled_shape")?
        .try_into()
        .map_err(|_| fault!("`pooled_shape` must have two sizes"))?;
    dims::<4>(x).and(dims::<2>(boxes))?;
    let corners = (wide(boxes) * n.or("spatial_scale", 1.0f64)?).round_away();
    let mut y = x.take(0, boxes.at(1, 0).convert(DType::I32).check_index(x.size(0)));
    // Each turn takes the axis at position 2 into bins at the end: `[regions, channels, other, bins, pixels]`.
    for (axis, bins) in wanted.into_iter().enumerate() {
        let [start, end] = [2, 4].map(|at| along(corners.at(1, at - axis as isize), 0, 5));
        let (length, bin) =
            ((end - start + 1).maximum(1) / bins, positions(bins, 3, 5, corners.dtype()));
        let at = positions(y.size(2), 4, 5, corners.dtype()) - start;
        let is_inside = at.ge((bin * length).floor()) & at.lt(((bin + 1) * length).ceil());
        y = is_inside.select(y.move_axis(2, -1).unsqueeze(3), f64::NEG_INFINITY).max(-1);
    }
    Ok(y.eq(f64::NEG_INFINITY).select(0, y))
}
