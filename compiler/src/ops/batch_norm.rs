//! Batch normalization along a channel axis. Every other operand has one value for each channel.

use super::{
    axes::label,
    kinds::{Kind, same_dtype},
    sizes::agreed,
};
use zmlc_runtime::Axis;

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::others,
    trace::site::{op, op_or},
};

impl Tensor {
    /// Broadcasts a vector along one axis of this tensor.
    pub(crate) fn per_channel(self, axis: usize, vector: Tensor) -> Result<Tensor, Fault> {
        same_dtype(&[self, vector])?;
        let problem = || {
            format!(
                "axis {} is {}, which does not fit {vector}",
                label(self.shape, axis),
                self.size(axis)
            )
        };
        ensure!(vector.rank() == 1, "{}", problem());
        agreed(vector.size(0), self.size(axis), problem)?;
        vector.spread(&[axis], self.shape.dims())
    }

    /// `(x - mean) / sqrt(variance + eps) * scale + offset`, given `[scale, offset, mean, variance]`.
    #[doc = example!(Tensor::new([[5.0], [9.0]]).batch_norm(1, [[10.0], [1.0], [5.0], [4.0]].map(Tensor::new), 0.0) => "[[1], [21]]")]
    #[track_caller]
    pub fn batch_norm<'a>(
        self,
        channels: impl Into<Axis<'a>>,
        statistics: [Tensor; 4],
        eps: f64,
    ) -> Tensor {
        op("batch_norm", &[self], || {
            Kind::Float.check(self.dtype())?;
            let axis = self.shape.axis(channels)?;
            statistics.iter().try_for_each(|&vector| self.per_channel(axis, vector).map(drop))?;
            self.widened(|x| {
                let [scale, offset, mean, variance] =
                    statistics.map(|vector| vector.unnamed().convert(x.dtype()));
                Ok((x - x.per_channel(axis, mean)?)
                    * x.per_channel(axis, scale * (variance + eps).rsqrt())?
                    + x.per_channel(axis, offset)?)
            })
        })
    }

    /// [`batch_norm`](Tensor::batch_norm) with the batch's own statistics. Gives the result, the mean and the variance.
    #[doc = example!(Tensor::new([[5.0], [9.0]]).batch_norm_training(1, Tensor::new([1.0]), Tensor::new([0.0]), 0.0)[0] => "[[-1], [1]]")]
    #[track_caller]
    pub fn batch_norm_training<'a>(
        self,
        channels: impl Into<Axis<'a>>,
        scale: Tensor,
        offset: Tensor,
        eps: f64,
    ) -> [Tensor; 3] {
        let build = || {
            let axis = self.shape.axis(channels)?;
            let batch = others(self.shape, &[axis]);
            let (mean, variance) = (self.mean(&batch[..]), self.variance(&batch[..], 0));
            Ok([self.batch_norm(axis, [scale, offset, mean, variance], eps), mean, variance])
        };
        op_or("batch_norm_training", &[self], |failed| [failed; 3], build)
    }

    /// The gradients of [`batch_norm_training`](Tensor::batch_norm_training) with respect to its input,
    /// scale and offset, given `[scale, mean, variance]` and the gradient of its result.
    #[doc = example!(Tensor::new([[5.0], [9.0]]).batch_norm_grad(1, [[1.0], [7.0], [4.0]].map(Tensor::new), Tensor::new([[1.0], [4.0]]), 0.0)[1] => "[3]")]
    #[track_caller]
    pub fn batch_norm_grad<'a>(
        self,
        channels: impl Into<Axis<'a>>,
        statistics: [Tensor; 3],
        gradient: Tensor,
        eps: f64,
    ) -> [Tensor; 3] {
        let build = || {
            let (axis, [scale, mean, variance], gradient) =
                (self.shape.axis(channels)?, statistics, gradient.fit(self.shape)?);
            let (batch, spread) =
                (others(self.shape, &[axis]), |vector| self.per_channel(axis, vector));
            let inverse = spread((variance + eps).rsqrt())?;
            let normalized = (self - spread(mean)?) * inverse;
            let centred = gradient
                - spread(gradient.mean(&batch[..]))?
                - normalized * spread((gradient * normalized).mean(&batch[..]))?;
            Ok([
                spread(scale)? * inverse * centred,
                (gradient * normalized).sum(&batch[..]),
                gradient.sum(&batch[..]),
            ])
        };
        op_or("batch_norm_grad", &[self, gradient], |failed| [failed; 3], build)
    }
}
