//! Normalization with what comes before it.

use zmlc_compiler::{Tensor, nn};
use zmlc_runtime::{DType, Shape};

use crate::{
    call::Call,
    fault::Result,
    ops::{
        Operator,
        index::look_up,
        many,
        norm::{layer_norm, statistics},
        one,
        sizes::{biased, dims, wide},
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    many("EmbedLayerNormalization", "epsilon mask_index_type", embed),
    one("GroupNorm", "activation channels_last epsilon groups", |n| {
        let ([x, scale, bias], groups) = (n.first()?, n.positive("groups", None)?);
        let (channels, spatial) =
            if n.or("channels_last", true)? { (3, [1, 2]) } else { (1, [2, 3]) };
        dims::<4>(x)?;
        let y = nn::GroupNorm::new(scale, Some(bias))
            .with_eps(n.or("epsilon", 1e-5)?)
            .forward(x, groups, channels, spatial);
        Ok(if n.flag("activation")? { y.silu() } else { y })
    }),
    many("SkipLayerNormalization", "epsilon", |n| {
        let ([x, skip, scale], eps) = (n.first()?, epsilon(n)?);
        let (sum, axes) =
            (biased(biased(x, n.optional(4)?), Some(skip)), [x.rank().saturating_sub(1)]);
        let [mean, factor] = statistics(sum, &axes, eps);
        Ok(vec![layer_norm(sum, &axes, scale, n.optional(3)?, eps), mean, factor, sum])
    }),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| {
        let ([x, skip, scale], eps) = (n.first()?, epsilon(n)?);
        let sum = biased(biased(x, n.optional(3)?), Some(skip));
        let factor = (wide(sum).square().mean(-1) + eps).rsqrt().unsqueeze(-1);
        Ok(vec![
            nn::RmsNorm::new(scale).with_eps(eps).forward(sum),
            factor.full_like(0),
            factor,
            sum,
        ])
    }),
];

fn epsilon(n: &Call<'_, '_>) -> Result<f64> {
    n.or("epsilon", 1e-12)
}

fn embed(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (ids, by_position) = (n.input(0)?, n.input(3)?);
    let [batch, length] = dims(ids)?;
    let look_up = |table: Tensor, ids: Tensor| look_up(table, ids.check_index(table.size(0)));
    let places = n
        .optional(8)?
        .map_or_else(|| by_position.slice(0, ..length), |places| look_up(by_position, places));
    let segments = n.optional(1)?.zip(n.optional(4)?).map(|(ids, table)| look_up(table, ids));
    let sum = biased(biased(look_up(n.input(2)?, ids), Some(places)), segments);
    let lengths = n.optional(7)?.map(|mask| mask.eq(1).convert(DType::I32).sum(1));
    let y = layer_norm(sum, &[2], n.input(5)?, n.optional(6)?, epsilon(n)?);
    Ok(vec![y, lengths.unwrap_or_else(|| Tensor::zeros(Shape::new(DType::I32, [batch]))), sum])
}
