//! Normalization.

use zmlc_compiler::{Tensor, nn, ops::Window};

use super::{
    Operator, many, one,
    pool::sum_pool,
    sizes::{along, biased, from, image, in_floats, kept, regrouped, shared_out, sizes, wide},
};
use crate::{
    call::{Call, axes},
    fault::{Result, ensure},
};

// Statistics are always taken in f32 or wider, which no `stash_type` forbids.
pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", "epsilon momentum spatial training_mode", batch_norm),
    one("GroupNormalization", "epsilon num_groups stash_type", |n| {
        let ([x, scale, bias], groups) = (n.first()?, n.positive("num_groups", None)?);
        let within = shared_out(image(x)?.1, groups, "groups")?;
        // Opset 18 has one value for each group.
        let [scale, bias] = [scale, bias].map(|it| {
            if n.version() < 21 && it.shape().len() == groups {
                it.repeat_interleave(0, within)
            } else {
                it
            }
        });
        Ok(nn::GroupNorm::new(scale, Some(bias)).with_eps(epsilon(n)?).forward(
            x,
            groups,
            1,
            from(2, x),
        ))
    }),
    one("InstanceNormalization", "epsilon", |n| {
        let ([x, scale, bias], eps) = (n.first()?, epsilon(n)?);
        let channel = |values: Tensor, x: Tensor| {
            along(values.convert(x.dtype()), 1, x.rank()).broadcast_to(x.shape())
        };
        image(x)?;
        Ok(in_floats(x, |x| x.standardize(from(2, x), eps) * channel(scale, x) + channel(bias, x)))
    }),
    one("LRN", "alpha beta bias size", |n| {
        let (x, size) = (n.input(0)?, n.positive("size", None)?);
        let (alpha, beta, bias): (f64, f64, f64) =
            (n.or("alpha", 1e-4)?, n.or("beta", 0.75)?, n.or("bias", 1.0)?);
        let window = Window::new(size).stride(1).pad((size - 1) / 2, size / 2);
        Ok(in_floats(x, |x| {
            x / (bias + alpha / size as f64 * sum_pool(x.square(), vec![1], &[window])).pow(beta)
        }))
    }),
    many("LayerNormalization", "axis epsilon stash_type", |n| {
        let ([x, scale], eps) = (n.first()?, epsilon(n)?);
        let axes = from(n.axis(-1, x.rank())?, x);
        let y = layer_norm(x, &axes, scale, n.optional(2)?, eps);
        Ok([y].into_iter().chain(statistics(x, &axes, eps)).collect())
    }),
    one("LpNormalization", "axis p", |n| {
        let (x, p) = (n.input(0)?, n.or("p", 2i64)?);
        let axis = n.axis(-1, x.rank())?;
        ensure!(p == 1 || p == 2, "`p` must be 1 or 2");
        Ok(in_floats(x, |x| {
            let length = kept(if p == 1 { x.abs().sum(axis) } else { x.norm(axis) }, x, &[axis]);
            length.eq(0).select(0, x / length)
        }))
    }),
    one("MeanVarianceNormalization", "axes epsilon", |n| {
        let (x, eps): (_, f64) = (n.input(0)?, n.or("epsilon", 1e-9)?);
        let given = axes(&n.or("axes", vec![0, 2, 3])?, x.rank())?;
        let axes = if given.is_empty() { from(0, x) } else { given };
        Ok(in_floats(x, |x| {
            (x - kept(x.mean(&axes[..]), x, &axes)) / (kept(x.std(&axes[..], 0), x, &axes) + eps)
        }))
    }),
    many("RMSNormalization", "axis epsilon stash_type", root_mean_square),
    // ONNX Runtime writes it into the default domain.
    many("SimplifiedLayerNormalization", "axis epsilon stash_type", root_mean_square),
];

fn epsilon(n: &Call<'_, '_>) -> Result<f64> {
    n.or("epsilon", 1e-5)
}

pub(super) fn layer_norm(
    x: Tensor,
    axes: &[usize],
    scale: Tensor,
    bias: Option<Tensor>,
    eps: f64,
) -> Tensor {
    let fits = |values: Tensor| sizes(values).into_iter().eq(axes.iter().map(|&axis| x.size(axis)));
    match fits(scale) && bias.is_none_or(fits) {
        true => nn::LayerNorm::new(scale, bias).with_eps(eps).forward(x),
        false => biased(
            x.standardize(axes, eps) * scale.convert(x.dtype()).broadcast_to(x.shape()),
            bias,
        ),
    }
}

/// The mean, and one over the standard deviation.
pub(super) fn statistics(x: Tensor, axes: &[usize], eps: f64) -> [Tensor; 2] {
    [wide(x).mean(axes), (wide(x).variance(axes, 0) + eps).rsqrt()].map(|it| kept(it, x, axes))
}

fn root_mean_square(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let ([x, scale], eps) = (n.first()?, epsilon(n)?);
    let axes = from(n.axis(-1, x.rank())?, x);
    let y = match axes.len() == 1 && sizes(scale) == [x.size(-1)] {
        true => nn::RmsNorm::new(scale).with_eps(eps).forward(x).convert(scale.dtype()),
        false => {
            x.rms_normalize(&axes[..], eps).convert(scale.dtype()) * scale.broadcast_to(x.shape())
        }
    };
    Ok(vec![y, kept((wide(x).square().mean(&axes[..]) + eps).rsqrt(), x, &axes)])
}

fn batch_norm(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let ([given, scale, bias, mean, variance], eps) = (n.first()?, epsilon(n)?);
    // Without `spatial`, every position is a channel of its own.
    let x = match given.rank() {
        1 => given.unsqueeze(1),
        rank if !n.or("spatial", true)? => regrouped(given, 1, rank, &[scale.shape().len()]),
        _ => given,
    };
    let normalized = |mean: Tensor, variance: Tensor| {
        let layer = nn::BatchNorm::new(
            mean.flatten(),
            variance.flatten(),
            Some(scale.flatten()),
            Some(bias.flatten()),
        );
        layer.with_eps(eps).forward(x, 1).reshape(given.shape().dims())
    };
    if !n.flag("training_mode")? {
        return Ok(vec![normalized(mean, variance)]);
    }
    let (axes, momentum): (_, f64) = ([vec![0], from(2, x)].concat(), n.or("momentum", 0.9)?);
    let (own_mean, own_variance) = (wide(x).mean(&axes[..]), wide(x).variance(&axes[..], 0));
    let running =
        |old: Tensor, new: Tensor| old * momentum + new.convert(old.dtype()) * (1.0 - momentum);
    Ok(vec![
        normalized(own_mean, own_variance),
        running(mean, own_mean),
        running(variance, own_variance),
    ])
}
