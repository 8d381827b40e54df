//! Attention as the optimizer for transformers fuses it.

use zmlc_compiler::Tensor;
use zmlc_runtime::DType;
use zmlc_runtime::Size;

use crate::{
    call::Call,
    fault::{Result, ensure, refuse},
    ops::{
        Operator,
        attention::{Scoring, appended, behind, merge_heads, rotary, split_heads, within},
        integer::{multiply, rescaled},
        many, one,
        quantize::{Scaling, plain},
        sizes::{biased, divided, positions, regrouped, single, sizes},
        slice::parts,
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    many(
        "Attention",
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale unidirectional",
        |n| {
            let ([x, weights], widths) = (n.first()?, widths(n, n.input(1)?)?);
            let bias = n.optional(2)?.map(|bias| parts(bias, 0, &widths)).transpose()?;
            // Three products, whose results a kernel reads where they lie.
            let projected = parts(weights, 1, &widths)?.into_iter().enumerate();
            let projected = projected
                .map(|(at, matrix)| biased(x.matmul(matrix), bias.as_ref().map(|bias| bias[at])));
            self_attention(n, projected.collect(), [n.optional(3)?, n.optional(4)?, n.optional(5)?])
        },
    ),
    many("MultiHeadAttention", "mask_filter_value num_heads scale unidirectional", multi_head),
    many(
        "QAttention",
        "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional",
        |n| {
            let [x, weights, bias, scale, weight_scale] = n.first()?;
            let zeros = [n.optional(6)?.map(plain), n.optional(7)?.map(plain)];
            let scalings =
                [scale, weight_scale].map(|scale| Scaling { scale: plain(scale), zero: None });
            let all =
                rescaled(multiply([x, weights], zeros)?, scalings).convert(bias.dtype()) + bias;
            self_attention(
                n,
                parts(all, 2, &widths(n, weights)?)?,
                [n.optional(5)?, n.optional(8)?, None],
            )
        },
    ),
    one(
        "RotaryEmbedding",
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        |n| {
            let [x, ids, cos, sin] = n.first()?;
            ensure!(
                !n.flag("is_packed_batching")? && n.or("scale", 1.0)? == 1.0,
                "`is_packed_batching` and `scale` are not supported"
            );
            // One position is that of the first token.
            let from_first =
                || (single(ids) + Tensor::arange(x.size(-2), ids.dtype())).unsqueeze(0);
            let ids = if ids.rank() < 2 { from_first() } else { ids }.check_index(cos.size(0));
            let heads = Some(n.or("num_heads", 0)?)
                .filter(|&heads| heads > 0)
                .unwrap_or(x.dim(-1) / 2 / cos.dim(-1).max(1));
            let rotated =
                Some(n.or("rotary_embedding_dim", 0usize)?).filter(|&rotated| rotated > 0);
            let used =
                |table: Tensor| rotated.map_or(table, |rotated| table.slice(-1, ..rotated / 2));
            rotary(n, x, [cos, sin].map(|table| used(table).take(0, ids)), heads)
        },
    ),
];

/// Of the queries, keys and values that one matrix makes.
fn widths(n: &Call<'_, '_>, weights: Tensor) -> Result<Vec<usize>> {
    let widths = n
        .get("qkv_hidden_sizes")?
        .map_or_else(|| divided(weights.dim(1), 3, "parts").map(|width| vec![width; 3]), Ok)?;
    ensure!(widths.len() == 3, "`qkv_hidden_sizes` must have three values");
    Ok(widths)
}

fn self_attention(
    n: &Call<'_, '_>,
    projected: Vec<Tensor>,
    [mask, past, bias]: [Option<Tensor>; 3],
) -> Result<Vec<Tensor>> {
    ensure!(
        !n.flag("do_rotary")? && !n.flag("past_present_share_buffer")?,
        "`do_rotary` and `past_present_share_buffer` are not supported"
    );
    let heads = n.positive("num_heads", None)?;
    let cached = |at: usize| -> Result<Tensor> {
        Ok(appended(
            past.map(|past| past.at(0, at as isize - 1)),
            split_heads(projected[at], heads)?,
        ))
    };
    let (queries, keys, values) = (split_heads(projected[0], heads)?, cached(1)?, cached(2)?);
    let scoring =
        scoring(n, [queries, keys], past.map_or(0.into(), |past| past.size(3)), mask, bias)?;
    let y = merge_heads(scoring.attend([queries, keys, values])?);
    Ok([y].into_iter().chain(n.wants(1).then(|| Tensor::stack([keys, values], 0, "_"))).collect())
}

fn multi_head(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    n.without(&[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    let (first, heads) = (n.input(0)?, n.positive("num_heads", None)?);
    // Packed ones are `[batch, sequence, heads, 2 or 3, features]`.
    let unpacked = |x: Tensor, at| x.at(3, at).swap_axes(1, 2);
    let mut all = match (n.optional(1)?, n.optional(2)?) {
        (Some(keys), Some(values)) => [first, keys, values],
        (Some(both), None) => [first, unpacked(both, 0), unpacked(both, 1)],
        _ => [0, 1, 2].map(|at| unpacked(first, at)),
    };
    let (bias, mut end) = (n.optional(3)?, 0);
    for (at, x) in all.iter_mut().enumerate() {
        // Keys and values that come already split into heads have had their bias.
        let (has_had_bias, split) = (at > 0 && n.has(2) && x.rank() == 4, split_heads(*x, heads)?);
        let (start, width) = (end, split.dim(-1));
        end += heads.saturating_mul(width);
        let own = bias
            .filter(|_| !has_had_bias)
            .map(|bias| bias.slice(0, start..end).reshape([heads, 1, width]));
        *x = biased(split, own);
    }
    let (queries, keys, values) =
        (all[0], appended(n.optional(6)?, all[1]), appended(n.optional(7)?, all[2]));
    let past = n.optional(6)?.map_or(0.into(), |past| past.size(2));
    let scoring = scoring(n, [queries, keys], past, n.optional(4)?, n.optional(5)?)?;
    Ok(vec![merge_heads(scoring.attend([queries, keys, values])?), keys, values])
}

/// `past` counts the keys that come from a cache.
fn scoring(
    n: &Call<'_, '_>,
    [queries, keys]: [Tensor; 2],
    past: Size,
    mask: Option<Tensor>,
    bias: Option<Tensor>,
) -> Result<Scoring> {
    let (batch, hidden): (_, f64) = (queries.size(0), n.or("mask_filter_value", -10000.0)?);
    let visible = mask.map(|mask| match sizes(mask)[..] {
        [count] if count == batch => Ok(within(keys, mask)),
        // The ends, then the starts.
        [count] if count == batch * 2 => {
            Ok(within(keys, mask.slice(0, ..batch)) & !within(keys, mask.slice(0, batch..)))
        }
        [_, _] => Ok(regrouped(mask.gt(0), 1, 0, &[1, 1])),
        [_, _, _] => Ok(mask.gt(0).unsqueeze(1)),
        _ => refuse!("a mask of {mask} is not supported"),
    });
    let mask = visible.transpose()?.map(|visible| visible.select(Tensor::new(0f32), hidden));
    let mut masks = Vec::from_iter(mask.into_iter().chain(bias));
    let mut start = n.flag("unidirectional")?.then(|| Tensor::from_size(past, DType::I64));
    // The first query stands at the first new key. But ONNX Runtime, which defines these operators,
    // hides nothing from the last query, even if more keys follow its own.
    let count = queries.size(2);
    if let Some(start) = start.take_if(|_| !keys.size(2).is_at_most(past + count)) {
        let is_last = positions(count, 2, 4, DType::I64).eq(count - 1);
        masks.push(behind(queries, keys, start).ge(0) | is_last);
    }
    Ok(Scoring {
        scale: n.get("scale")?.filter(|&scale: &f64| scale != 0.0),
        softcap: 0.0,
        masks,
        start,
    })
}
