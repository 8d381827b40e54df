//! Resampling, with PyTorch's `interpolate` conventions and no antialiasing.

use super::sizes::{at_least, at_most};
use zmlc_runtime::Axis;
use zmlc_runtime::{DType, Size};

use super::{axes::label, kinds::Kind};
use crate::{
    Tensor,
    error::{Fault, ensure},
    trace::site::op,
};

/// How [`Tensor::resize`] finds the values between samples.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The sample at or before each position. It works on any dtype.
    Nearest,
    /// Linear along each axis.
    Bilinear {
        /// Whether the centres of the first and last samples stay put, as opposed to their outer edges.
        align_corners: bool,
    },
    /// Keys' cubic with a = -0.75 along each axis. It may overshoot.
    Bicubic {
        /// As for `Bilinear`.
        align_corners: bool,
    },
}

/// The cubic's coefficient, as PyTorch has it.
const A: f64 = -0.75;

fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x if x <= 1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
        x => ((x - 5.0) * x + 8.0) * x * A - 4.0 * A,
    }
}

fn resample(x: Tensor, axis: Axis<'_>, count: Size, mode: Interpolation) -> Result<Tensor, Fault> {
    let axis = x.shape.axis(axis)?;
    let count = at_least(count, 0, || format!("the size {count} is negative"))?;
    if x.size(axis) == count {
        return Ok(x);
    }
    let [Some(size), Some(count)] =
        [x.size(axis), count].map(|it| it.fixed().map(|it| it as usize))
    else {
        return resample_any(x, axis, count, mode);
    };
    ensure!(size > 0, "axis {} is empty", label(x.shape, axis));
    let (taps, weight, align_corners): (_, fn(f64) -> f64, _) = match mode {
        Interpolation::Nearest => {
            // In f32, as PyTorch has it, whose rounding decides the positions that are whole.
            let step = size as f32 / count as f32;
            let source = |i: usize| ((i as f32 * step) as i64).min(size as i64 - 1);
            return x.reordered(axis, count, (0..count).map(source));
        }
        Interpolation::Bilinear { align_corners } => {
            (0..=1, |distance| 1.0 - distance.abs(), align_corners)
        }
        Interpolation::Bicubic { align_corners } => (-1..=2, cubic, align_corners),
    };
    let centres = (0..count).map(|i| match align_corners {
        true => i as f64 * (size - 1) as f64 / (count.max(2) - 1) as f64,
        false => (i as f64 + 0.5) * size as f64 / count as f64 - 0.5,
    });
    let mut terms = taps.map(|tap: i64| {
        let samples = x.reordered(
            axis,
            count,
            centres.clone().map(|centre| (centre.floor() as i64 + tap).clamp(0, size as i64 - 1)),
        )?;
        Ok(samples
            * samples.along(
                axis,
                centres.clone().map(|centre| weight(centre - centre.floor() - tap as f64)),
            )?)
    });
    let first = terms.next().unwrap_or(Ok(x))?;
    terms.try_fold(first, |sum, term: Result<Tensor, Fault>| Ok(sum + term?))
}

/// Likewise where a size varies, so that each call computes the positions and their weights.
fn resample_any(x: Tensor, axis: usize, count: Size, mode: Interpolation) -> Result<Tensor, Fault> {
    let size = x.size(axis);
    at_most(1, size, || format!("axis {} is empty", label(x.shape, axis)))?;
    let (taps, align_corners) = match mode {
        Interpolation::Nearest => {
            let step = Tensor::from_size(size, DType::F32) / count;
            return x
                .taken_at(axis, count, |at| (at.convert(DType::F32) * step).convert(DType::I32));
        }
        Interpolation::Bilinear { align_corners } => (0..=1, align_corners),
        Interpolation::Bicubic { align_corners } => (-1..=2, align_corners),
    };
    let at = Tensor::arange(count, DType::F64);
    let centres = if align_corners {
        at * (size - 1) / (count - 1).maximum(1)
    } else {
        (at + 0.5) * size / count - 0.5
    };
    let term = |tap: i32| {
        let (samples, x) = (
            x.taken_at(axis, count, |_| centres.floor().convert(DType::I32) + tap)?,
            (centres - centres.floor() - tap).abs(),
        );
        let weights = match mode {
            Interpolation::Bicubic { .. } => x.le(1).select(
                ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
                ((x - 5.0) * x + 8.0) * x * A - 4.0 * A,
            ),
            _ => 1.0 - x,
        };
        Ok(samples * samples.along_axis(axis, weights.convert(samples.dtype()))?)
    };
    taps.map(term).reduce(|sum, term| Ok(sum? + term?)).unwrap_or(Ok(x))
}

impl Tensor {
    /// Resamples each given axis to a new size.
    #[doc = example!(
        Tensor::new([1, 2]).resize([(0, 4)], Interpolation::Nearest) => "[1, 1, 2, 2]",
        Tensor::new([0.0, 4.0]).resize([(0, 4)], Interpolation::Bilinear { align_corners: false }) => "[0, 1, 3, 4]"
    )]
    #[track_caller]
    pub fn resize<'a>(
        self,
        sizes: impl IntoIterator<Item = (impl Into<Axis<'a>>, impl Into<Size>)>,
        mode: Interpolation,
    ) -> Tensor {
        op("resize", &[self], || {
            Kind::check(
                if mode == Interpolation::Nearest { Kind::Any } else { Kind::Float },
                self.dtype(),
            )?;
            self.widened(|x| {
                sizes
                    .into_iter()
                    .try_fold(x, |x, (axis, count)| resample(x, axis.into(), count.into(), mode))
            })
        })
    }
}
