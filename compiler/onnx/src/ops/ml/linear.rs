//! Linear models.

use zmlc_compiler::{Tensor, nn::Linear};
use zmlc_runtime::{Array, DType, shape};

use super::{Transform, floats, labels, rows, stored, vector};
use crate::{
    call::Call,
    fault::{Result, ensure},
    ops::{Operator, many, one, sizes::divided},
};

pub(super) const OPERATORS: &[Operator] = &[
    many(
        "LinearClassifier",
        "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform",
        classify,
    ),
    one("LinearRegressor", "coefficients intercepts post_transform targets", |n| {
        Ok(Transform::of(n)?.apply(scores(n, n.positive("targets", Some(1))?)?))
    }),
];

fn scores(n: &Call<'_, '_>, count: usize) -> Result<Tensor> {
    let (weights, bias) = (floats(n, &["coefficients"])?, floats(n, &["intercepts"])?);
    let shape = shape![count, divided(weights.len(), count, "rows of coefficients")?; f32];
    let bias =
        (bias.len() == count).then(|| vector(n, "intercepts", DType::F32, &bias)).transpose()?;
    Ok(Linear::new(stored(n, "coefficients", Array::from_scalars(shape, weights)?)?, bias)
        .forward(rows(n)?.convert(DType::F32))
        .unnamed())
}

fn classify(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (labels, count, transform) =
        (labels(n, "classlabels_ints")?, floats(n, &["intercepts"])?.len(), Transform::of(n)?);
    let (scores, table) = (scores(n, count)?, vector(n, "labels", DType::I64, &labels)?);
    if count > 1 {
        ensure!(labels.len() == count, "it has {} labels for {count} classes", labels.len());
        return Ok(vec![table.take(0, scores.argmax(1)), transform.apply(scores)]);
    }
    let is_positive = scores.squeeze(1).gt(0).convert(DType::I64);
    Ok(match labels.len() {
        2 if transform != Transform::Probit => {
            vec![table.take(0, is_positive), Tensor::concat([1.0 - scores, scores], 1)]
        }
        2 => vec![table.take(0, is_positive), transform.apply(scores)],
        _ => vec![is_positive, transform.apply(scores)],
    })
}
