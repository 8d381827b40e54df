//! Attention through a state of fixed size.

use zmlc_compiler::{Tensor, scan};
use zmlc_runtime::Shape;

use super::{
    Operator,
    attention::{merge_heads, split_heads},
    many,
    sizes::{dims, divided, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

// `chunk_size` is a hint.
pub(super) const OPERATORS: &[Operator] = &[many(
    "LinearAttention",
    "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
    attend,
)];

fn attend(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let ([given, keys, values], past) = (n.first()?, n.optional(3)?);
    let (query_heads, key_heads) =
        (n.positive("q_num_heads", None)?, n.positive("kv_num_heads", None)?);
    let heads = Some(n.or("v_num_heads", 0usize)?).filter(|&heads| heads > 0).unwrap_or(key_heads);
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    ensure!(
        n.choice("update_rule", &rules)? == [n.has(4), n.has(5)],
        "its `decay` and `beta` do not fit its `update_rule`"
    );
    let widened = |x: Tensor, own: usize, wanted: usize| -> Result<Tensor> {
        Ok(split_heads(wide(x), own)?.repeat_interleave(1, divided(wanted, own, "heads")?))
    };
    let readers = divided(query_heads.max(heads), heads, "heads")?;
    let queries = widened(given, query_heads, query_heads.max(heads))?;
    let (keys, values) = (widened(keys, key_heads, heads)?, widened(values, heads, heads)?);
    let decay = n.optional(4)?.map(|decay| widened(decay, heads, heads)).transpose()?;
    let rate = n.optional(5)?.map(|rate| split_heads(wide(rate), rate.dim(-1))).transpose()?;
    let [batch, _, _, width] = dims(keys)?;
    let scale = Some(n.or("scale", 0.0)?)
        .filter(|&scale| scale != 0.0)
        .unwrap_or((keys.dim(3) as f64).powf(-0.5));
    let zeros =
        Tensor::zeros(Shape::new(keys.dtype(), [batch, heads.into(), width, values.size(-1)]));

    // The state is `[batch, heads, key features, value features]`.
    let advance = |state: Tensor,
                   &(query, key, value, decay, rate): &(
        Tensor,
        Tensor,
        Tensor,
        Option<Tensor>,
        Option<Tensor>,
    )| {
        let (key, state) =
            (key.unsqueeze(-1), decay.map_or(state, |decay| state * decay.exp().unsqueeze(-1)));
        let update = rate.map_or(value, |rate| rate * (value - (state * key).sum(-2)));
        let state = state + key * update.unsqueeze(-2);
        let read = (query.unsqueeze(-1) * state.repeat_interleave(1, readers)).sum(-2) * scale;
        (state, (read, n.wants(2).then_some(state)))
    };
    let (last, (reads, states)) =
        scan(past.map_or(zeros, wide), &(queries, keys, values, decay, rate), 2, advance);
    let states = [last].into_iter().chain(states.map(|states| states.swap_axes(0, 1)));
    let y = merge_heads(reads.move_axis(0, 2)).convert(given.dtype());
    Ok([y]
        .into_iter()
        .chain(states.map(|state| state.convert(past.unwrap_or(given).dtype())))
        .collect())
}
