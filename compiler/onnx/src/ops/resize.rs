//! Resampling axes to other sizes. The positions and weights are computed while importing.

use zmlc_compiler::Tensor;
use zmlc_runtime::DType;

use super::{
    Operator, one,
    sizes::{along, check_table, product, table, wide},
    slice::chosen,
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        resize,
    ),
    one("Upsample", "mode scales", resize),
];

/// The most taps that are added one by one. More are a sum over an axis.
const UNROLLED: usize = 4;

/// How one axis changes.
struct Change {
    axis: usize,
    from: usize,
    to: usize,
    /// As a fraction, so that a ratio of sizes stays exact.
    scale: [f64; 2],
    /// The part of the input that `tf_crop_and_resize` takes, as shares of it.
    region: [f64; 2],
}

impl Change {
    fn scale(&self) -> f64 {
        self.scale[0] / self.scale[1]
    }

    fn unscaled(&self, position: f64) -> f64 {
        position * self.scale[1] / self.scale[0]
    }

    /// The output's length before it is rounded.
    fn length(&self) -> f64 {
        self.from as f64 * self.scale[0] / self.scale[1]
    }

    fn last(&self) -> f64 {
        self.from as f64 - 1.0
    }
}

/// From an output's position to the input's.
type Transform = fn(&Change, f64) -> f64;

const HALF_PIXEL: Transform = |change, at| change.unscaled(at + 0.5) - 0.5;
const ASYMMETRIC: Transform = |change, at| change.unscaled(at);
const CROP: &str = "tf_crop_and_resize";
const TRANSFORMS: [(&str, Transform); 7] = [
    ("half_pixel", HALF_PIXEL),
    ("half_pixel_symmetric", |change, at| {
        change.from as f64 / 2.0 * (1.0 - change.to as f64 / change.length())
            + HALF_PIXEL(change, at)
    }),
    ("pytorch_half_pixel", |change, at| if change.to > 1 { HALF_PIXEL(change, at) } else { 0.0 }),
    ("tf_half_pixel_for_nn", |change, at| change.unscaled(at + 0.5)),
    ("align_corners", |change, at| {
        if change.to > 1 { at * change.last() / (change.length() - 1.0) } else { 0.0 }
    }),
    ("asymmetric", ASYMMETRIC),
    (CROP, |change, at| {
        let ([start, end], last) = (change.region, change.last());
        start * last
            + (end - start)
                * if change.to > 1 { at * last / (change.length() - 1.0) } else { last / 2.0 }
    }),
];

type Rounding = fn(f64) -> f64;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", |at| (at - 0.5).ceil()),
    ("round_prefer_ceil", |at| (at + 0.5).floor()),
    ("floor", f64::floor),
    ("ceil", f64::ceil),
];

fn changes(n: &Call<'_, '_>, x: Tensor, crops: bool) -> Result<Vec<Change>> {
    let given = |index| n.shape(index).is_ok_and(|shape| !shape.is_empty());
    let has_sizes = given(3);
    let values: Vec<f64> = n.need(if has_sizes {
        ("sizes", 3)
    } else {
        ("scales", if n.version() < 11 { 1 } else { 2 })
    })?;
    let (axes, count) = (chosen(n, "axes", values.len())?, values.len());
    ensure!(
        n.attribute("axes").is_some() || count == x.rank(),
        "it has {count} scales or sizes for {x}"
    );
    ensure!(
        values.iter().all(|&value| value > 0.0 || has_sizes && value == 0.0),
        "its scales or sizes are {values:?}"
    );
    let region: Vec<f64> =
        if crops && given(1) { n.need(1)? } else { [vec![0.0; count], vec![1.0; count]].concat() };
    ensure!(region.len() == 2 * count, "`roi` must have {} values", 2 * count);

    let scale =
        |index: usize| [values[index], if has_sizes { x.dim(axes[index]) as f64 } else { 1.0 }];
    let by_ratio = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
    let (least, most) =
        ((0..count).map(scale).min_by(by_ratio), (0..count).map(scale).max_by(by_ratio));
    let policies = [("stretch", None), ("not_larger", least), ("not_smaller", most)];
    let common = n.choice("keep_aspect_ratio_policy", &policies)?.filter(|_| has_sizes);
    let change = |(index, &axis): (usize, &usize)| {
        let (region, scale) =
            ([region[index], region[count + index]], common.unwrap_or(scale(index)));
        let change = Change { axis, from: x.dim(axis), to: 0, scale, region };
        // Scales are f32, and runtimes round their product as one: 10 times 0.7 is 7.
        let to =
            if has_sizes { change.length().round() } else { f64::from(change.length() as f32) };
        Change { to: to as usize, ..change }
    };
    let changes = axes.iter().enumerate().map(change);
    Ok(changes
        .filter(|it| {
            it.from != it.to || it.from > 0 && (it.scale() != 1.0 || it.region != [0.0, 1.0])
        })
        .collect())
}

fn resize(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, is_old) = (n.input(0)?, n.version() < 11);
    let radius =
        n.choice("mode", &[("nearest", 0), ("linear", 1), ("bilinear", 1), ("cubic", 2)])?;
    let transform =
        if is_old { ASYMMETRIC } else { n.choice("coordinate_transformation_mode", &TRANSFORMS)? };
    let crops = n.get("coordinate_transformation_mode")? == Some(CROP);
    let mut y = if radius == 0 { x } else { wide(x) };
    for change in changes(n, x, crops)? {
        check_table(change.to)?;
        ensure!(change.from > 0, "axis {} of {x} is empty", change.axis);
        let sources: Vec<f64> = (0..change.to).map(|at| transform(&change, at as f64)).collect();
        y = match (radius, is_old) {
            (0, true) => nearest(
                y,
                &change,
                &sources,
                if change.scale() < 1.0 { f64::ceil } else { f64::floor },
            )?,
            (0, false) => nearest(y, &change, &sources, n.choice("nearest_mode", &ROUNDINGS)?)?,
            _ => interpolate(n, y, &change, &sources, radius)?,
        };
        if crops {
            let is_inside =
                table(change.to, DType::Bool, |at| (0.0..=change.last()).contains(&sources[at]))?;
            let outside = Tensor::new(n.or("extrapolation_value", 0.0f64)?).convert(y.dtype());
            y = along(is_inside, change.axis, x.rank()).select(y, outside);
        }
    }
    Ok(if radius > 0 && x.dtype().is_integer() { y.round() } else { y }.convert(x.dtype()))
}

/// Positions are taken as f32, like the scales, so that a tie stays one.
fn nearest(x: Tensor, change: &Change, sources: &[f64], round: Rounding) -> Result<Tensor> {
    let (source, copies) = (
        |at: usize| round(f64::from(sources[at] as f32)).clamp(0.0, change.last()) as usize,
        change.to / change.from,
    );
    Ok(
        match copies > 0
            && copies * change.from == change.to
            && (0..change.to).all(|at| source(at) == at / copies)
        {
            true => x.repeat_interleave(change.axis, copies),
            false => x.take(change.axis, table(change.to, DType::I32, source)?),
        },
    )
}

/// Keys' cubic at a distance, as a weight.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance {
        ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        ..2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        _ => 0.0,
    }
}

/// `radius` is 1 for a line and 2 for a cubic.
fn interpolate(
    n: &Call<'_, '_>,
    x: Tensor,
    change: &Change,
    sources: &[f64],
    radius: i32,
) -> Result<Tensor> {
    let (a, excludes, &Change { axis, to, .. }) =
        (n.or("cubic_coeff_a", -0.75)?, n.flag("exclude_outside")?, change);
    let narrowing = if n.flag("antialias")? && to > 0 { change.scale().min(1.0) } else { 1.0 };
    let half = (f64::from(radius) / narrowing).ceil();
    let taps = (2.0 * half) as usize;
    check_table(product(&[to, taps]))?;
    let position = |at: usize, tap: usize| sources[at].floor() + 1.0 - half + tap as f64;
    let raw = |at: usize, tap: usize| match (position(at, tap) - sources[at]).abs() * narrowing {
        _ if excludes && !(0.0..=change.last()).contains(&position(at, tap)) => 0.0,
        distance if radius == 1 => (1.0 - distance).max(0.0),
        distance => cubic(distance, a),
    };
    let totals: Vec<f64> = (0..to).map(|at| (0..taps).map(|tap| raw(at, tap)).sum()).collect();
    let weight = |at: usize, tap| if totals[at] == 0.0 { 0.0 } else { raw(at, tap) / totals[at] };
    let source = |at, tap| position(at, tap).clamp(0.0, change.last()) as usize;
    if taps > UNROLLED {
        let sources =
            table(to * taps, DType::I32, |at| source(at / taps, at % taps))?.reshape([to, taps]);
        let weights = table(to * taps, x.dtype(), |at| weight(at / taps, at % taps))?;
        let weights =
            weights.reshape([to, taps].into_iter().chain((axis + 1..x.rank()).map(|_| 1)));
        return Ok((x.take(axis, sources) * weights).sum(axis + 1));
    }
    let term = |tap: usize| -> Result<Tensor> {
        let weights = along(table(to, x.dtype(), |at| weight(at, tap))?, axis, x.rank());
        Ok(x.take(axis, table(to, DType::I32, |at| source(at, tap))?) * weights)
    };
    (1..taps).try_fold(term(0)?, |sum, tap| Ok(sum + term(tap)?))
}
