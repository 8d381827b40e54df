//! Means, norms and normalizations. Floats narrower than f32 are worked on in f32.

use super::{
    Axes,
    axes::{pick, volume},
    kinds::Kind,
};
use crate::{Tensor, error::Fault, ir::others, trace::site::op};
use zmlc_runtime::Size;

/// A tensor of floats, and the axes to reduce.
#[derive(Clone, Copy)]
struct Over<'a> {
    x: Tensor,
    axes: &'a [usize],
}

impl Over<'_> {
    fn count(self) -> Size {
        volume(&pick(self.x.shape, self.axes))
    }

    /// Broadcasts a reduction's result back over the reduced axes.
    fn restore(self, reduced: Tensor) -> Result<Tensor, Fault> {
        reduced.spread(&others(self.x.shape, self.axes), self.x.shape.dims())
    }

    fn centred(self) -> Result<Tensor, Fault> {
        Ok(self.x - self.restore(self.x.mean(self.axes))?)
    }

    /// `x` less its largest value, and that value. An infinite one counts as 0, to avoid inf - inf.
    fn shifted(self) -> Result<(Tensor, Tensor), Fault> {
        let top = self.x.max(self.axes);
        let top = top.is_finite().select(top, 0);
        Ok((self.x - self.restore(top)?, top))
    }
}

impl Tensor {
    #[track_caller]
    fn over(
        self,
        name: &'static str,
        kind: Kind,
        axes: Axes<'_>,
        f: impl FnOnce(Over<'_>) -> Result<Tensor, Fault>,
    ) -> Tensor {
        op(name, &[self], || {
            kind.check(self.dtype())?;
            let axes = axes.resolve(self.shape)?;
            self.widened(|x| f(Over { x, axes: &axes }))
        })
    }

    /// The mean. That of nothing is NaN.
    #[doc = example!(Tensor::new([[1.0, 2.0], [3.0, 6.0]]).mean(-1) => "[1.5, 4.5]")]
    #[track_caller]
    pub fn mean<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        self.over("mean", Kind::Inexact, axes.into(), |over| {
            Ok(over.x.sum(over.axes) / over.count())
        })
    }

    /// The variance, dividing by the count less `correction`: 0 for a population, 1 for a sample.
    #[doc = example!(Tensor::new([1.0, 2.0, 6.0]).variance(0, 1) => "7")]
    #[track_caller]
    pub fn variance<'a>(self, axes: impl Into<Axes<'a>>, correction: usize) -> Tensor {
        let variance = |over: Over<'_>| {
            Ok(over.centred()?.square().sum(over.axes) / (over.count() - correction).maximum(0))
        };
        self.over("variance", Kind::Float, axes.into(), variance)
    }

    /// The square root of the [`variance`](Tensor::variance).
    #[doc = example!(Tensor::new([1.0, 5.0]).std(0, 0) => "2")]
    #[track_caller]
    pub fn std<'a>(self, axes: impl Into<Axes<'a>>, correction: usize) -> Tensor {
        self.over("std", Kind::Float, axes.into(), |over| {
            Ok(over.x.variance(over.axes, correction).sqrt())
        })
    }

    /// The Euclidean length.
    #[doc = example!(Tensor::new([3.0, 4.0]).norm(0) => "5")]
    #[track_caller]
    pub fn norm<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        self.over("norm", Kind::Inexact, axes.into(), |over| {
            Ok(over.x.abs().square().sum(over.axes).sqrt())
        })
    }

    /// Divides by the Euclidean length, or by `eps` if that is larger.
    #[doc = example!(Tensor::new([3.0, 4.0]).normalize(0, 1e-12) => "[0.6, 0.8]")]
    #[track_caller]
    pub fn normalize<'a>(self, axes: impl Into<Axes<'a>>, eps: f64) -> Tensor {
        self.over("normalize", Kind::Float, axes.into(), |over| {
            Ok(over.x / over.restore(over.x.norm(over.axes).maximum(eps))?)
        })
    }

    /// `(x - mean) / sqrt(variance + eps)`: a layer norm without its weights.
    #[doc = example!(Tensor::new([1.0, 5.0]).standardize(0, 0.0) => "[-1, 1]")]
    #[track_caller]
    pub fn standardize<'a>(self, axes: impl Into<Axes<'a>>, eps: f64) -> Tensor {
        self.over("standardize", Kind::Float, axes.into(), |over| {
            Ok(over.centred()?.rms_normalize(over.axes, eps))
        })
    }

    /// `x / sqrt(mean(x²) + eps)`: an RMS norm without its weights.
    #[doc = example!(Tensor::new([1.0, 7.0]).rms_normalize(0, 0.0) => "[0.2, 1.4]")]
    #[track_caller]
    pub fn rms_normalize<'a>(self, axes: impl Into<Axes<'a>>, eps: f64) -> Tensor {
        let normalize = |over: Over<'_>| {
            Ok(over.x * over.restore((over.x.square().mean(over.axes) + eps).rsqrt())?)
        };
        self.over("rms_normalize", Kind::Float, axes.into(), normalize)
    }

    /// `log(sum(exp(x)))`, without overflow.
    #[doc = example!(Tensor::new([1000.0, 1000.0]).logsumexp(0) => "1000.6931")]
    #[track_caller]
    pub fn logsumexp<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        self.over("logsumexp", Kind::Float, axes.into(), |over| {
            over.shifted().map(|(x, top)| x.exp().sum(over.axes).log() + top)
        })
    }

    /// `exp(x) / sum(exp(x))`, without overflow.
    #[doc = example!(Tensor::new([0.0, 1.0, f64::NEG_INFINITY]).softmax(0) => "[0.2689, 0.7311, 0]")]
    #[track_caller]
    pub fn softmax<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        self.over("softmax", Kind::Float, axes.into(), |over| {
            let weights = over.shifted()?.0.exp();
            Ok(weights / over.restore(weights.sum(over.axes))?)
        })
    }

    /// The logarithm of the [`softmax`](Tensor::softmax), accurate where that underflows.
    #[doc = example!(Tensor::new([0.0, 1000.0]).log_softmax(0) => "[-1000, 0]")]
    #[track_caller]
    pub fn log_softmax<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        self.over("log_softmax", Kind::Float, axes.into(), |over| {
            let (x, _) = over.shifted()?;
            Ok(x - over.restore(x.exp().sum(over.axes).log())?)
        })
    }
}
