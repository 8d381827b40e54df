//! Resampling axes to other sizes. The positions and weights are computed while importing.
//!
//! Scales and positions are f32, step by step as in ONNX Runtime, since their rounding decides which of two samples is the nearer.

mod varying;

use zmlc_compiler::Tensor;
use zmlc_runtime::DType;
use zmlc_runtime::Size;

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

/// How far the rounding of positions can leave a result below the integer that it stands for.
const SHORTFALL: f64 = 1e-4;

/// How one axis changes.
struct Change {
    axis: usize,
    from: usize,
    to: usize,
    scale: f32,
    /// Its reciprocal, rounded once.
    step: f32,
    /// The part of the input that `tf_crop_and_resize` takes, as shares of it.
    region: [f32; 2],
}

impl Change {
    fn last(&self) -> f32 {
        self.from as f32 - 1.0
    }

    /// Where the output's position lies, if its first is at 0 and its last at `share` of the input's last.
    fn between_corners(&self, at: f32, share: f32) -> f32 {
        at * share * self.last() / (self.to as f32 - 1.0)
    }
}

/// From an output's position to the input's.
type Transform = fn(&Change, f32) -> f32;

const HALF_PIXEL: Transform = |change, at| (at + 0.5) / change.scale - 0.5;
const ASYMMETRIC: Transform = |change, at| at / change.scale;
/// PyTorch multiplies by a step, so a whole position may fall on the other side.
const PYTORCHS_ASYMMETRIC: Transform = |change, at| at * change.step;
const CROP: &str = "tf_crop_and_resize";
const TRANSFORMS: [(&str, Transform); 7] = [
    ("half_pixel", HALF_PIXEL),
    ("half_pixel_symmetric", |&Change { from, to, scale, .. }, at| {
        let offset = from as f32 / 2.0 * (1.0 - to as f32 / (scale * from as f32));
        (f64::from(offset) + (f64::from(at) + 0.5) / f64::from(scale) - 0.5) as f32
    }),
    ("pytorch_half_pixel", |change, at| if change.to > 1 { HALF_PIXEL(change, at) } else { 0.0 }),
    ("tf_half_pixel_for_nn", |change, at| ASYMMETRIC(change, at + 0.5)),
    (
        "align_corners",
        |change, at| if change.to > 1 { change.between_corners(at, 1.0) } else { 0.0 },
    ),
    ("asymmetric", ASYMMETRIC),
    (CROP, |change, at| match (change.region, change.to > 1) {
        ([start, end], true) => start * change.last() + change.between_corners(at, end - start),
        ([start, end], false) => 0.5 * (start + end) * change.last(),
    }),
];

type Rounding = fn(f32) -> f32;

const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", |at| if is_tie(at) { at.floor() } else { at.round() }),
    ("round_prefer_ceil", |at| if is_tie(at) { at.ceil() } else { at.round() }),
    ("floor", f32::floor),
    ("ceil", f32::ceil),
];

fn is_tie(position: f32) -> bool {
    (position - position.floor() - 0.5).abs() <= 1e-6
}

fn is_given(n: &Call<'_, '_>, index: usize) -> bool {
    n.shape(index).is_ok_and(|shape| !shape.is_empty())
}

/// That of its sizes, or else of its scales.
fn key(n: &Call<'_, '_>) -> (&'static str, usize) {
    if is_given(n, 3) { ("sizes", 3) } else { ("scales", if n.version() < 11 { 1 } else { 2 }) }
}

/// Whether it reads the same positions on every call.
fn is_settled(n: &Call<'_, '_>, x: Tensor) -> Result<bool> {
    let (index, is_cropped) =
        (key(n).1, n.get("coordinate_transformation_mode")? == Some(CROP) && is_given(n, 1));
    let (are_given, stretches) = (
        !n.has(index) || n.constant(index).is_some(),
        n.or("keep_aspect_ratio_policy", "stretch")? == "stretch",
    );
    if is_cropped && (n.constant(1).is_none() || x.shape().varies())
        || !is_given(n, 3) && !are_given
    {
        return Ok(false);
    }
    // For each axis, its new size if that is known, and whether it stays.
    let fits = |axis: usize, is_fixed: bool, stays: bool| {
        stays && stretches || is_fixed && x.size(axis).fixed().is_some()
    };
    Ok(if is_given(n, 3) {
        let sizes = n.need::<Vec<Size>>(3)?;
        chosen(n, "axes", sizes.len())?
            .into_iter()
            .zip(sizes)
            .all(|(axis, size)| fits(axis, size.fixed().is_some(), size == x.size(axis)))
    } else {
        let scales = n.need::<Vec<f64>>(key(n))?;
        chosen(n, "axes", scales.len())?
            .into_iter()
            .zip(scales)
            .all(|(axis, scale)| fits(axis, true, scale == 1.0))
    })
}

fn changes(n: &Call<'_, '_>, x: Tensor, crops: bool) -> Result<Vec<Change>> {
    let given = |index| is_given(n, index);
    let has_sizes = given(3);
    // Along an axis that varies, the size stays.
    let values: Vec<f64> = if has_sizes {
        n.need::<Vec<Size>>(key(n))?.iter().map(|it| it.most() as f64).collect()
    } else {
        n.need(key(n))?
    };
    let size = |axis: usize| x.size(axis).most() as usize;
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

    let scale = |index: usize| match (has_sizes, size(axes[index])) {
        (true, 0) => 1.0,
        (true, from) => values[index] as f32 / from as f32,
        (false, _) => values[index] as f32,
    };
    let [least, most] = [f32::min, f32::max].map(|pick| (0..count).map(scale).reduce(pick));
    let policies = [("stretch", None), ("not_larger", least), ("not_smaller", most)];
    let common = n.choice("keep_aspect_ratio_policy", &policies)?.filter(|_| has_sizes);
    let change = |(index, &axis): (usize, &usize)| {
        let (from, scale) = (size(axis), common.unwrap_or(scale(index)));
        let to = match (has_sizes, common) {
            (true, None) => values[index] as usize,
            (true, Some(_)) => (scale * from as f32).round() as usize,
            // The product is an f32 too: 10 times 0.7 is 7.
            (false, _) => (scale * from as f32) as usize,
        };
        let region = [index, count + index].map(|at| region[at] as f32);
        let step = if has_sizes { from as f32 / to as f32 } else { scale.recip() };
        Change { axis, from, to, scale, step, region }
    };
    let mut changes = Vec::from_iter(axes.iter().enumerate().map(change));
    // A scale too near 1 to change its axis's size changes nothing, in PyTorch. ONNX Runtime still
    // applies it if another size changes, unless it antialiases.
    let has_new_size = changes.iter().any(|it| it.from != it.to);
    let applies_all = has_new_size && !n.flag("antialias")? && !n.is_pytorchs()?;
    changes.retain(|it| {
        it.from != it.to
            || it.from > 0 && (applies_all && it.scale != 1.0 || it.region != [0.0, 1.0])
    });
    Ok(changes)
}

fn resize(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, is_old) = (n.input(0)?, n.version() < 11);
    let radius =
        n.choice("mode", &[("nearest", 0), ("linear", 1), ("bilinear", 1), ("cubic", 2)])?;
    let transform = match n.get("coordinate_transformation_mode")? {
        _ if is_old => ASYMMETRIC,
        Some("asymmetric") if n.is_pytorchs()? => PYTORCHS_ASYMMETRIC,
        _ => n.choice("coordinate_transformation_mode", &TRANSFORMS)?,
    };
    let crops = n.get("coordinate_transformation_mode")? == Some(CROP);
    let mut y = if radius == 0 { x } else { wide(x) };
    let changes = match is_settled(n, x)? {
        true => changes(n, x, crops)?,
        false => {
            y = varying::resize(n, y, radius)?;
            Vec::new()
        }
    };
    for change in changes {
        check_table(change.to)?;
        ensure!(change.from > 0, "axis {} of {x} is empty", change.axis);
        let sources: Vec<f32> = (0..change.to).map(|at| transform(&change, at as f32)).collect();
        y = match (radius, is_old) {
            (0, true) => nearest(
                y,
                &change,
                &sources,
                if change.scale < 1.0 { f32::ceil } else { f32::floor },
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
    Ok(match radius {
        _ if !x.dtype().is_integer() => y,
        0 => y,
        // ONNX Runtime drops the fraction of these. A whole number must not fall short of itself.
        1 if !n.flag("antialias")? => y + y.sign() * SHORTFALL,
        _ => y.round(),
    }
    .convert(x.dtype()))
}

fn nearest(x: Tensor, change: &Change, sources: &[f32], round: Rounding) -> Result<Tensor> {
    let (source, copies) = (
        |at: usize| round(sources[at]).clamp(0.0, change.last()) as usize,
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
    sources: &[f32],
    radius: i32,
) -> Result<Tensor> {
    let (a, excludes, &Change { axis, to, .. }) =
        (n.or("cubic_coeff_a", -0.75)?, n.flag("exclude_outside")?, change);
    let (sources, last) =
        (Vec::from_iter(sources.iter().copied().map(f64::from)), f64::from(change.last()));
    let narrowing =
        if n.flag("antialias")? && to > 0 { f64::from(change.scale).min(1.0) } else { 1.0 };
    let half = (f64::from(radius) / narrowing).ceil();
    let taps = (2.0 * half) as usize;
    check_table(product(&[to, taps]))?;
    let position = |at: usize, tap: usize| sources[at].floor() + 1.0 - half + tap as f64;
    let raw = |at: usize, tap: usize| match (position(at, tap) - sources[at]).abs() * narrowing {
        _ if excludes && !(0.0..=last).contains(&position(at, tap)) => 0.0,
        distance if radius == 1 => (1.0 - distance).max(0.0),
        distance => cubic(distance, a),
    };
    let totals: Vec<f64> = (0..to).map(|at| (0..taps).map(|tap| raw(at, tap)).sum()).collect();
    let weight = |at: usize, tap| if totals[at] == 0.0 { 0.0 } else { raw(at, tap) / totals[at] };
    let source = |at, tap| position(at, tap).clamp(0.0, last) as usize;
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
