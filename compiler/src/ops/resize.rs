//! Resampling, with PyTorch's `interpolate` conventions and no antialiasing.

use zmlc_runtime::Axis;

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

fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance.abs() {
        x if x <= 1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
        x => ((x - 5.0) * x + 8.0) * x * A - 4.0 * A,
    }
}

fn resample(x: Tensor, axis: Axis<'_>, count: usize, mode: Interpolation) -> Result<Tensor, Fault> {
    let axis = x.shape.axis(axis)?;
    let size = x.dim(axis);
    if size == count {
        return Ok(x);
    }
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

impl Tensor {
    /// Resamples each given axis to a new size.
    #[doc = example!(
        Tensor::new([1, 2]).resize([(0, 4)], Interpolation::Nearest) => "[1, 1, 2, 2]",
        Tensor::new([0.0, 4.0]).resize([(0, 4)], Interpolation::Bilinear { align_corners: false }) => "[0, 1, 3, 4]"
    )]
    #[track_caller]
    pub fn resize<'a>(
        self,
        sizes: impl IntoIterator<Item = (impl Into<Axis<'a>>, usize)>,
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
                    .try_fold(x, |x, (axis, count)| resample(x, axis.into(), count, mode))
            })
        })
    }
}
