//! Losses.

use zmlc_compiler::Tensor;
use zmlc_runtime::DType;

use super::{Operator, many, one, sizes::in_floats};
use crate::{call::Call, fault::Result};

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |n| loss(n, n.input(0)?)),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", |n| {
        let logs = n.input(0)?.log_softmax(1);
        Ok(vec![loss(n, logs)?, logs])
    }),
];

fn loss(n: &Call<'_, '_>, logs: Tensor) -> Result<Tensor> {
    let (labels, by_class) = (n.input(1)?.convert(DType::I64), n.optional(2)?);
    let counts =
        n.get::<i64>("ignore_index")?.map_or(Tensor::new(true), |ignored| labels.ne(ignored));
    let labels = counts.select(labels, 0).check_index(logs.size(1));
    let mean: fn(Tensor, Tensor) -> Tensor = |losses, weights| losses.sum(..) / weights.sum(..);
    let reduce = n.choice(
        "reduction",
        &[("mean", mean), ("sum", |losses, _| losses.sum(..)), ("none", |losses, _| losses)],
    )?;
    Ok(in_floats(logs, |logs| {
        let picked = logs.take_along(1, labels.unsqueeze(1)).squeeze(1);
        let weights =
            by_class.map_or(picked.full_like(1), |it| it.convert(logs.dtype()).take(0, labels));
        reduce(counts.select(-picked * weights, 0), counts.select(weights, 0))
    }))
}
