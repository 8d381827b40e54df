//! Resizing where a size or a scale varies, so that each call computes the positions that it reads.

use zmlc_compiler::{Tensor, ops::rules};
use zmlc_runtime::{DType, Size};

use super::{CROP, TRANSFORMS, is_given, key};
use crate::{
    call::Call,
    fault::{Result, ensure},
    ops::{sizes::along, slice::chosen},
};

/// One axis. Its numbers are f32 scalars, as ONNX Runtime has them.
struct Change {
    axis: usize,
    to: Size,
    from: Tensor,
    scale: Tensor,
    step: Tensor,
    region: [Tensor; 2],
}

fn float(size: Size) -> Tensor {
    Tensor::from_size(size, DType::F32)
}

/// The product, rounded down. A known scale bounds it by the size, whatever bounds that.
fn scaled(size: Size, scale: Tensor) -> Size {
    let product = || (scale * float(size)).convert(DType::I64);
    match scale
        .constant_value()
        .and_then(|it| it.scalars().next())
        .map(|it| it.to_f64())
        .filter(|it| (0.0..1e9).contains(it))
    {
        Some(scale) if scale.fract() == 0.0 => size * scale as usize,
        Some(scale) if size.most() >= rules::limit().most() => {
            product().counted(size * (scale * 1024.0).ceil() as usize / 1024 + 1)
        }
        _ => product().to_size(),
    }
}

fn changes(n: &Call<'_, '_>, x: Tensor, crops: bool) -> Result<Vec<Change>> {
    let sizes = is_given(n, 3).then(|| n.need::<Vec<Size>>(3)).transpose()?;
    let given = match n.optional(key(n).1)? {
        Some(given) => given.flatten(),
        None => Tensor::stack(n.need::<Vec<f64>>(key(n))?.into_iter().map(Tensor::new), 0, "_"),
    };
    let (count, axes) = (given.dim(0), chosen(n, "axes", given.dim(0))?);
    ensure!(
        n.attribute("axes").is_some() || count == x.rank(),
        "it has {count} scales or sizes for {x}"
    );
    let scales = Vec::from_iter(axes.iter().enumerate().map(|(at, &axis)| match &sizes {
        Some(sizes) if sizes[at] == x.size(axis) => Tensor::new(1f32),
        Some(sizes) => float(sizes[at]) / float(x.size(axis)),
        None => given.at(0, at as isize).convert(DType::F32),
    }));
    let all = Tensor::stack(scales.clone(), 0, "_");
    let policies =
        [("stretch", None), ("not_larger", Some(all.min(0))), ("not_smaller", Some(all.max(0)))];
    let common = n.choice("keep_aspect_ratio_policy", &policies)?.filter(|_| sizes.is_some());
    let region = n.optional(1)?.filter(|_| crops && is_given(n, 1));
    let mut changes = Vec::new();
    for (at, &axis) in axes.iter().enumerate() {
        let (from, scale) = (float(x.size(axis)), common.unwrap_or(scales[at]));
        let is_one =
            scale.constant_value().is_some_and(|it| it.scalars().all(|it| it.to_f64() == 1.0));
        let to = match (&sizes, common) {
            _ if is_one => x.size(axis),
            (Some(sizes), None) => rules::extent(sizes[at]),
            (Some(_), Some(_)) => (scale * from).round_away().convert(DType::I64).to_size(),
            (None, _) => scaled(x.size(axis), scale),
        };
        if !is_one || region.is_some() {
            rules::at_most(to.minimum(1), x.size(axis), || format!("axis {axis} of {x} is empty"));
            let end = |side: usize| {
                region.map_or(Tensor::scalar(side, DType::F32), |it| {
                    it.at(0, (side * count + at) as isize).convert(DType::F32)
                })
            };
            let step = if sizes.is_some() { from / to } else { 1.0 / scale };
            changes.push(Change { axis, to, from, scale, step, region: [0, 1].map(end) });
        }
    }
    Ok(changes)
}

/// The position in the input of each one in the output, by the formulas of `TRANSFORMS`.
fn sources(n: &Call<'_, '_>, mode: &str, change: &Change) -> Result<Tensor> {
    let &Change { to, from, scale, step, region: [start, end], .. } = change;
    let (at, last, is_long) = (Tensor::arange(to, DType::F32), from - 1, float(to).gt(1));
    let half_pixel = (at + 0.5) / scale - 0.5;
    Ok(match mode {
        "half_pixel" => half_pixel,
        "half_pixel_symmetric" => {
            let [offset, at, scale] = [from / 2 * (1.0 - float(to) / (scale * from)), at, scale]
                .map(|it| it.convert(DType::F64));
            (offset + (at + 0.5) / scale - 0.5).convert(DType::F32)
        }
        "pytorch_half_pixel" => is_long.select(half_pixel, 0),
        "tf_half_pixel_for_nn" => (at + 0.5) / scale,
        "align_corners" => is_long.select(at * last / (to - 1), 0),
        CROP => is_long.select(
            start * last + at * (end - start) * last / (to - 1),
            (0.5 * (start + end) * last).broadcast_to(at.shape()),
        ),
        _ if n.is_pytorchs()? => at * step,
        _ => at / scale,
    })
}

/// `radius` is 0 for the nearest neighbour.
pub(super) fn resize(n: &Call<'_, '_>, mut y: Tensor, radius: i32) -> Result<Tensor> {
    let mode = if n.version() < 11 {
        "asymmetric"
    } else {
        n.or("coordinate_transformation_mode", TRANSFORMS[0].0)?
    };
    let changes = changes(n, y, mode == CROP)?;
    let is_new = |it: &Change| it.from.ne(it.to);
    let has_new_size = changes.iter().map(is_new).fold(Tensor::new(false), |a, b| a | b);
    for change in &changes {
        // A scale that changes no size is applied as with fixed ones.
        let applies =
            if n.flag("antialias")? || n.is_pytorchs()? { is_new(change) } else { has_new_size };
        let at = sources(n, mode, change)?;
        let at = if mode == CROP {
            at
        } else {
            applies.select(at, Tensor::arange(change.to, DType::F32))
        };
        y = if radius == 0 {
            nearest(n, y, change, at)?
        } else {
            interpolate(n, y, change, at, radius)?
        };
        if mode == CROP {
            let outside = Tensor::new(n.or("extrapolation_value", 0.0f64)?).convert(y.dtype());
            y = along(at.ge(0) & at.le(change.from - 1), change.axis, y.rank()).select(y, outside);
        }
    }
    Ok(y)
}

fn read(x: Tensor, change: &Change, at: Tensor) -> Tensor {
    x.take(change.axis, at.maximum(0).convert(DType::I32))
}

fn nearest(n: &Call<'_, '_>, x: Tensor, change: &Change, at: Tensor) -> Result<Tensor> {
    let (low, high) = (at.floor(), at.ceil());
    let preferring = |end: Tensor| (at - low - 0.5).abs().le(1e-6).select(end, at.round_away());
    let roundings = [
        ("round_prefer_floor", preferring(low)),
        ("round_prefer_ceil", preferring(high)),
        ("floor", low),
        ("ceil", high),
    ];
    let rounded = if n.version() < 11 {
        change.scale.lt(1).select(high, low)
    } else {
        n.choice("nearest_mode", &roundings)?
    };
    Ok(read(x, change, rounded))
}

fn interpolate(
    n: &Call<'_, '_>,
    x: Tensor,
    change: &Change,
    at: Tensor,
    radius: i32,
) -> Result<Tensor> {
    let (a, excludes, axis): (f64, _, _) =
        (n.or("cubic_coeff_a", -0.75)?, n.flag("exclude_outside")?, change.axis);
    let [at, scale, from] = [at, change.scale, change.from].map(|it| it.convert(DType::F64));
    let weight = |position: Tensor, distance: Tensor| {
        let d = distance.abs();
        let far = d.lt(2).select(a * (((d - 5.0) * d + 8.0) * d - 4.0), 0);
        let raw = if radius == 1 {
            (1.0 - d).maximum(0)
        } else {
            d.le(1).select(((a + 2.0) * d - (a + 3.0)) * d * d + 1.0, far)
        };
        if excludes { (position.ge(0) & position.lt(from)).select(raw, 0) } else { raw }
    };
    let share = |raw: Tensor, total: Tensor| total.eq(0).select(0, raw / total).convert(x.dtype());
    if n.flag("antialias")? {
        // No window is longer than at the greatest reduction.
        let (narrowing, reduction) =
            (scale.minimum(1), x.size(axis).most().div_euclid(change.to.least().max(1)) + 2);
        let half = (f64::from(radius) / narrowing).ceil().convert(DType::I64);
        let taps = (half * 2).counted((2 * reduction * i64::from(radius)).into());
        let positions = (at.floor() + 1 - half.convert(DType::F64)).unsqueeze(1)
            + Tensor::arange(taps, DType::F64);
        let raw = weight(positions, (positions - at.unsqueeze(1)) * narrowing);
        let shape = [change.to, taps].into_iter().chain((axis + 1..x.rank()).map(|_| 1.into()));
        return Ok((read(x, change, positions)
            * share(raw, raw.sum(1).unsqueeze(1)).reshape(shape))
        .sum(axis + 1));
    }
    let taps = Vec::from_iter(
        (1 - radius..=radius).map(|tap| at.floor() + tap).map(|it| (it, weight(it, it - at))),
    );
    let total = taps[1..].iter().fold(taps[0].1, |sum, it| sum + it.1);
    let term = |&(position, raw): &(Tensor, Tensor)| {
        read(x, change, position) * along(share(raw, total), axis, x.rank())
    };
    Ok(taps[1..].iter().fold(term(&taps[0]), |sum, it| sum + term(it)))
}
