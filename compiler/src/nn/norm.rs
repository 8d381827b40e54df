//! Normalization layers. Floats narrower than f32 are normalized in f32.

use zmlc_runtime::{Axis, DType, Dim};

use super::linear::with_features_last;
use crate::{
    Module, Tensor,
    error::{Fault, ensure},
    ir::Composite,
    ops::{
        Axes,
        axes::{label, spliced},
        example,
    },
    trace::site::op,
};

/// `x * weight + bias`, with the weights' axes laid along `axes`.
fn affine(
    x: Tensor,
    axes: &[usize],
    weight: Tensor,
    bias: Option<Tensor>,
) -> Result<Tensor, Fault> {
    let spread = |values: Tensor| {
        let sizes: Vec<usize> = axes.iter().map(|&axis| x.dim(axis)).collect();
        ensure!(
            values.shape.sizes().eq(sizes.iter().copied()),
            "{values} does not fit axes of the sizes {sizes:?}"
        );
        values.convert(x.dtype()).spread(axes, x.shape.dims())
    };
    let scaled = x * spread(weight)?;
    bias.map_or(Ok(scaled), |bias| Ok(scaled + spread(bias)?))
}

/// Layer normalization if `centered`, and else RMS normalization.
fn normalize(
    x: Tensor,
    axes: &[usize],
    centered: bool,
    eps: f64,
    weight: Tensor,
    bias: Option<Tensor>,
) -> Result<Tensor, Fault> {
    let plain = if centered { x.standardize(axes, eps) } else { x.rms_normalize(axes, eps) };
    let y = affine(plain, axes, weight, bias)?;
    if x.dtype() != DType::F32 || !matches!(axes, [last] if last + 1 == x.rank()) {
        return Ok(y);
    }
    let inputs: Vec<Tensor> = [x, weight].into_iter().chain(bias).collect();
    y.stands_for(Composite::Norm { centered, eps: (eps as f32).to_bits() }, &inputs)
}

macro_rules! with_eps {
    ($($layer:ident),*) => {$(
        impl $layer {
            /// The same weights with another `eps`.
            pub fn with_eps(self, eps: f64) -> Self {
                Self { eps, ..self }
            }
        }
    )*};
}
with_eps!(LayerNorm, RmsNorm, BatchNorm, GroupNorm);

/// Brings features to mean 0 and variance 1, then scales and shifts them.
#[doc = example!(nn::LayerNorm::new(Tensor::new([1.0, 10.0]), None).forward(Tensor::new([10.0, 50.0])) => "[-1, 10]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale, with the shape of the normalized axes.
    pub weight: Tensor,
    /// The shift.
    pub bias: Option<Tensor>,
    /// Added to the variance; 1e-5 by default.
    #[module(value = 1e-5)]
    pub eps: f64,
}

impl LayerNorm {
    /// A layer with these weights.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> LayerNorm {
        LayerNorm { weight, bias, eps: 1e-5 }
    }

    /// Normalizes as many last axes as the weight has.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let x = if self.weight.rank() == 1 { with_features_last("LayerNorm", x) } else { x };
        self.forward_along(x, (-(self.weight.rank() as isize)..0).collect::<Vec<_>>())
    }

    /// Normalizes the given axes.
    #[track_caller]
    pub fn forward_along<'a>(&self, x: Tensor, axes: impl Into<Axes<'a>>) -> Tensor {
        op("LayerNorm", &[x, self.weight], || {
            let axes = axes.into().resolve(x.shape)?;
            x.widened(|x| normalize(x, &axes, true, self.eps, self.weight, self.bias))
        })
    }
}

/// Divides features by their root mean square, then scales them.
#[doc = example!(nn::RmsNorm::new(Tensor::new([1.0, 10.0])).forward(Tensor::new([1.0, 7.0])) => "[0.2, 14]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale.
    #[axes(d)]
    pub weight: Tensor,
    /// Added to the mean square; 1e-6 by default, as in Llama's first release.
    #[module(value = 1e-6)]
    pub eps: f64,
}

impl RmsNorm {
    /// A layer with this scale.
    pub fn new(weight: Tensor) -> RmsNorm {
        RmsNorm { weight, eps: 1e-6 }
    }

    /// Normalizes the last axis.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_along(with_features_last("RmsNorm", x), -1)
    }

    /// Normalizes the given axis.
    #[track_caller]
    pub fn forward_along<'a>(&self, x: Tensor, axis: impl Into<Axis<'a>>) -> Tensor {
        op("RmsNorm", &[x, self.weight], || {
            let axis = x.shape.axis(axis)?;
            x.widened(|x| normalize(x, &[axis], false, self.eps, self.weight, None))
        })
    }
}

/// Normalizes each channel with the statistics that training left.
#[doc = example!(nn::BatchNorm::new(Tensor::new([5.0]), Tensor::new([400.0]), None, None).forward(Tensor::new([[45.0]]), 1) => "[[2]]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct BatchNorm {
    /// Each channel's mean.
    #[axes(c)]
    pub running_mean: Tensor,
    /// Each channel's variance.
    #[axes(c)]
    pub running_var: Tensor,
    /// The scale.
    #[axes(c)]
    pub weight: Option<Tensor>,
    /// The shift.
    #[axes(c)]
    pub bias: Option<Tensor>,
    /// Added to the variance; 1e-5 by default.
    #[module(value = 1e-5)]
    pub eps: f64,
}

impl BatchNorm {
    /// A layer with these statistics and weights.
    pub fn new(
        running_mean: Tensor,
        running_var: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
    ) -> BatchNorm {
        BatchNorm { running_mean, running_var, weight, bias, eps: 1e-5 }
    }

    /// Normalizes `x`, whose channels are in the given axis.
    #[track_caller]
    pub fn forward<'a>(&self, x: Tensor, channels: impl Into<Axis<'a>>) -> Tensor {
        op("BatchNorm", &[x, self.running_mean], || {
            let (mean, or_all) = (self.running_mean, |given: Option<Tensor>, value| {
                given.unwrap_or_else(|| self.running_mean.full_like(value))
            });
            let statistics = [or_all(self.weight, 1), or_all(self.bias, 0), mean, self.running_var];
            x.widened(|x| {
                Ok(x.batch_norm(
                    channels,
                    statistics.map(|vector| vector.convert(x.dtype())),
                    self.eps,
                ))
            })
        })
    }
}

/// Normalizes groups of channels together with all spatial positions, then scales and shifts each channel.
#[doc = example!(nn::GroupNorm::new(Tensor::new([1.0, 10.0]), None).forward(Tensor::new([[10.0], [50.0]]), 1, 0, 1) => "[[-1], [10]]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The scale.
    #[axes(c)]
    pub weight: Tensor,
    /// The shift.
    #[axes(c)]
    pub bias: Option<Tensor>,
    /// Added to the variance; 1e-5 by default.
    #[module(value = 1e-5)]
    pub eps: f64,
}

impl GroupNorm {
    /// A layer with these weights.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> GroupNorm {
        GroupNorm { weight, bias, eps: 1e-5 }
    }

    /// Normalizes `x` in `groups` groups of its channels. Axes that are not mentioned are batch axes.
    #[track_caller]
    pub fn forward<'a>(
        &self,
        x: Tensor,
        groups: usize,
        channels: impl Into<Axis<'a>>,
        spatial: impl Into<Axes<'a>>,
    ) -> Tensor {
        op("GroupNorm", &[x, self.weight], || {
            let (axis, spatial) = (x.shape.axis(channels)?, spatial.into().resolve(x.shape)?);
            let size = x.dim(axis);
            ensure!(
                groups > 0 && size.is_multiple_of(groups),
                "axis {} is {size}, which has no {groups} groups",
                label(x.shape, axis)
            );
            let grouped = spliced(x.shape, axis..axis + 1, [groups, size / groups].map(Dim::from));
            let axes: Vec<usize> = spatial
                .into_iter()
                .chain([axis])
                .map(|at| if at >= axis { at + 1 } else { at })
                .collect();
            x.widened(|x| {
                affine(
                    x.reshape(grouped.dims()).standardize(axes, self.eps).reshape(x.shape.dims()),
                    &[axis],
                    self.weight,
                    self.bias,
                )
            })
        })
    }
}
