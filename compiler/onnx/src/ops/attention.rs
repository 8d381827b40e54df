//! Softmax attention and rotary embeddings.

use zmlc_compiler::{Tensor, einsum, nn};
use zmlc_runtime::DType;

use super::{
    Operator, many, one,
    sizes::{along, dims, divided, number, positions, regrouped, sizes, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure, refuse},
};

pub(super) const OPERATORS: &[Operator] = &[
    // The softmax is always taken in f32 or wider.
    many(
        "Attention",
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap softmax_precision",
        attention,
    ),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", |n| {
        let ([x, cos, sin], ids) = (n.first()?, n.optional(3)?);
        let ids = ids.map(|ids| ids.check_index(cos.size(0)));
        let tables = [cos, sin].map(|table| ids.map_or(table, |ids| table.take(0, ids)));
        rotary(n, x, tables, n.or("num_heads", 0)?)
    }),
];

/// `[batch, sequence, heads * features]` as `[batch, heads, sequence, features]`. That form stays as it is.
pub(super) fn split_heads(x: Tensor, heads: usize) -> Result<Tensor> {
    match sizes(x)[..] {
        [_, _, width] => {
            Ok(regrouped(x, 2, 1, &[heads, divided(number(width)?, heads, "heads")?])
                .swap_axes(1, 2))
        }
        [_, _, _, _] => Ok(x),
        _ => refuse!("{x} must have 3 or 4 axes"),
    }
}

pub(super) fn merge_heads(x: Tensor) -> Tensor {
    x.swap_axes(1, 2).merge([2, 3], "features").unnamed()
}

/// What stands between the scores and their softmax.
#[derive(Default)]
pub(super) struct Scoring {
    pub scale: Option<f64>,
    /// 0 for none.
    pub softcap: f64,
    /// Bools that let a key through, or floats to add. They broadcast to `[batch, heads, queries, keys]`.
    pub masks: Vec<Tensor>,
    /// If it is causal: where among the keys the first query stands, once or for each batch row.
    pub start: Option<Tensor>,
}

impl Scoring {
    /// All four have the form of [`split_heads`].
    pub fn attend(&self, [queries, keys, values]: [Tensor; 3]) -> Result<Tensor> {
        if self.softcap > 0.0 {
            let weights = self.stages(queries, keys)?[3].convert(values.dtype());
            return Ok(einsum("bhqk,bhkd->bhqd", [weights, shared(values, queries)?]));
        }
        let layer = self.scale.into_iter().fold(nn::Attention::new(), nn::Attention::scale);
        let layer = self.start.into_iter().fold(layer, |layer, start| layer.causal().start(start));
        let layer = self.masks.iter().copied().fold(layer, nn::Attention::mask);
        // With the heads inside the sequence, a kernel writes its result as the next layer reads it.
        let [q, k, v] = [queries, keys, values.convert(queries.dtype())].map(|x| x.swap_axes(1, 2));
        Ok(layer.axes(1, 2).forward(q, k, v).swap_axes(1, 2).unnamed())
    }

    /// The scores; then capped; then masked; then their softmax.
    pub fn stages(&self, queries: Tensor, keys: Tensor) -> Result<[Tensor; 4]> {
        let scale = self.scale.unwrap_or((queries.dim(-1) as f64).powf(-0.5));
        let scores = einsum("bhqd,bhkd->bhqk", [queries, shared(keys, queries)?].map(wide)) * scale;
        let capped =
            if self.softcap > 0.0 { (scores / self.softcap).tanh() * self.softcap } else { scores };
        let causal = self.start.map(|start| behind(queries, keys, start).ge(0));
        let masked =
            self.masks.iter().copied().chain(causal).fold(capped, |scores, mask| {
                match mask.dtype() {
                    DType::Bool => mask.select(scores, f64::NEG_INFINITY),
                    _ => scores + mask.convert(scores.dtype()),
                }
            });
        let is_blind = masked.max(-1).eq(f64::NEG_INFINITY).unsqueeze(-1);
        Ok([scores, capped, masked, is_blind.select(0, masked.softmax(-1))])
    }
}

/// Keys or values with each head repeated for the queries that share it.
fn shared(x: Tensor, queries: Tensor) -> Result<Tensor> {
    Ok(x.repeat_interleave(1, divided(queries.dim(1), x.dim(1), "key heads")?))
}

/// How far each key lies behind each query.
pub(super) fn behind(queries: Tensor, keys: Tensor, start: Tensor) -> Tensor {
    let at = |x: Tensor, axis| positions(x.size(2), axis, 4, DType::I64);
    along(start.convert(DType::I64), 0, 4) + at(queries, 2) - at(keys, 3)
}

/// True for the keys below each batch row's length.
pub(super) fn within(keys: Tensor, lengths: Tensor) -> Tensor {
    positions(keys.size(2), 3, 4, lengths.dtype()).lt(along(lengths, 0, 4))
}

/// `new` after `past`, along the sequence.
pub(super) fn appended(past: Option<Tensor>, new: Tensor) -> Tensor {
    past.map_or(new, |past| Tensor::concat([past, new], 2))
}

fn attention(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let ([given, keys, values], shared_heads) = (n.first()?, n.or("kv_num_heads", 0)?);
    let queries = split_heads(given, n.or("q_num_heads", 0)?)?;
    let keys = appended(n.optional(4)?, split_heads(keys, shared_heads)?);
    let values = appended(n.optional(5)?, split_heads(values, shared_heads)?);
    let (past, lengths) = (n.optional(4)?.map_or(0.into(), |past| past.size(2)), n.optional(6)?);
    let start =
        lengths.map_or(Tensor::from_size(past, DType::I64), |lengths| lengths - queries.size(2));

    let mut masks = Vec::from_iter(lengths.map(|lengths| within(keys, lengths)));
    if let Some(mask) = n.optional(3)? {
        // A mask that is too short hides the rest.
        let mask = if mask.dtype().is_integer() { mask.convert(queries.dtype()) } else { mask };
        let (missing, hidden) = (
            (keys.size(2) - mask.size(-1)).maximum(0),
            if mask.dtype() == DType::Bool { 0.0 } else { f64::NEG_INFINITY },
        );
        masks.push(if missing != 0 { mask.pad(-1, 0, missing, hidden) } else { mask });
    }
    for (name, sign) in [("left_window_size", 1i64), ("right_window_size", -1)] {
        let size = n.get::<i64>(name)?.filter(|&size| size >= 0);
        masks.extend(size.map(|size| (behind(queries, keys, start) * sign).le(size)));
    }
    let scoring = Scoring {
        scale: n.get("scale")?,
        softcap: n.or("softcap", 0.0)?,
        masks,
        start: n.flag("is_causal")?.then_some(start),
    };
    let y = scoring.attend([queries, keys, values])?;
    let mut results = vec![if given.rank() == 3 { merge_heads(y) } else { y }, keys, values];
    if n.wants(3) {
        let stage =
            scoring.stages(queries, keys)?.get(n.or("qk_matmul_output_mode", 0usize)?).copied();
        ensure!(stage.is_some(), "`qk_matmul_output_mode` must be 0 to 3");
        results.extend(stage.map(|stage| stage.convert(given.dtype())));
    }
    Ok(results)
}

/// Rotates `x`, in either form, by cosines and sines of `[batch, sequence, pairs]`.
pub(super) fn rotary(
    n: &Call<'_, '_>,
    x: Tensor,
    tables: [Tensor; 2],
    heads: usize,
) -> Result<Tensor> {
    let (split, rotated) = (split_heads(x, heads)?, n.or("rotary_embedding_dim", 0usize)?);
    let rotated = if rotated == 0 { split.dim(-1) } else { rotated };
    ensure!(
        rotated / 2 == tables[0].dim(-1),
        "its tables {} do not fit {rotated} rotated features",
        tables[0]
    );
    let y = rotate(split, tables, n.flag("interleaved")?)?;
    Ok(if x.rank() == 3 { merge_heads(y) } else { y })
}

/// Of the form of [`split_heads`]. The features beyond the tables' pairs stay as they are.
pub(super) fn rotate(x: Tensor, tables: [Tensor; 2], is_interleaved: bool) -> Result<Tensor> {
    let pairs = number(dims::<3>(tables[0])?[2])?;
    let [cos, sin] = tables.map(|table| table.convert(x.dtype()).unsqueeze(1));
    let turning = if 2 * pairs == x.dim(-1) { x } else { x.slice(-1, ..2 * pairs) };
    let turned = if is_interleaved {
        let paired = regrouped(turning, 3, 1, &[pairs, 2]);
        let (a, b) = (paired.at(-1, 0), paired.at(-1, 1));
        Tensor::stack([a * cos - b * sin, b * cos + a * sin], -1, "_").reshape(sizes(turning))
    } else {
        let ([a, b], twice) = (turning.chunk(-1), |table| Tensor::concat([table, table], -1));
        turning * twice(cos) + Tensor::concat([-b, a], -1) * twice(sin)
    };
    Ok(if 2 * pairs == x.dim(-1) {
        turned
    } else {
        Tensor::concat([turned, x.slice(-1, 2 * pairs..)], -1)
    })
}
