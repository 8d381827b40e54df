//! Causal attention with a cache, as decoders are exported for ONNX Runtime.

use zmlc_compiler::ops::rules;
use zmlc_compiler::{Tensor, ops::Indexing};
use zmlc_runtime::DType;
use zmlc_runtime::Size;

use crate::{
    call::Call,
    fault::{Result, ensure},
    ops::{
        Operator,
        attention::{Scoring, behind, merge_heads, rotate, split_heads, within},
        many,
        sizes::{divided, positions},
        slice::parts,
    },
};

pub(super) const OPERATORS: &[Operator] = &[many(
    "GroupQueryAttention",
    "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale smooth_softmax softcap",
    attend,
)];

/// The cache grows by the new tokens, which each row puts after its own valid ones.
fn attend(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let inputs = [
        (11, "head_sink"),
        (12, "k_scale"),
        (13, "v_scale"),
        (14, "q_norm_weight"),
        (15, "k_norm_weight"),
        (16, "query_seqlens"),
    ];
    n.without(&inputs)?;
    ensure!(n.or("smooth_softmax", 0i64)? != 1, "`smooth_softmax` is not supported");
    let (heads, shared) = (n.positive("num_heads", None)?, n.positive("kv_num_heads", None)?);
    let projected = match n.has(1) {
        true => n.first::<3>()?.to_vec(),
        false => {
            let width = divided(n.input(0)?.dim(-1), heads + 2 * shared, "heads")?;
            parts(n.input(0)?, 2, &[heads * width, shared * width, shared * width])?
        }
    };
    let [mut queries, mut keys, values] = [
        split_heads(projected[0], heads)?,
        split_heads(projected[1], shared)?,
        split_heads(projected[2], shared)?,
    ];
    let (count, lengths) = (queries.size(2), n.input(5)?.flatten().convert(DType::I64) + 1);
    // A first prompt may be padded at its end.
    let start = (lengths - count).maximum(0);
    let places = start.unsqueeze(1) + positions(count, 1, 2, DType::I64);
    if n.flag("do_rotary")? {
        let ids = n.optional(9)?.unwrap_or(places).check_index(n.input(7)?.size(0));
        let (tables, is_interleaved) =
            ([n.input(7)?.take(0, ids), n.input(8)?.take(0, ids)], n.flag("rotary_interleaved")?);
        (queries, keys) =
            (rotate(queries, tables, is_interleaved)?, rotate(keys, tables, is_interleaved)?);
    }
    // The present is as long as the past if that has room for all, as a buffer that they share has.
    let total = n.need::<Size>(6)?;
    let cached = |past: Option<Tensor>, new: Tensor| {
        let Some(past) = past.filter(|past| past.size(2) != 0) else { return new };
        let held = past.size(2);
        rules::at_most(total, held + count, || {
            "`total_sequence_length` is more than the past and the new tokens".into()
        });
        let size = total.minimum(held + count).maximum(held);
        let grown = within(past, start).swap_axes(2, 3).select(past, 0).pad(2, 0, size - held, 0);
        let places = places.check_index(size);
        grown.scatter(
            places.unsqueeze(-1),
            new.swap_axes(1, 2),
            &Indexing::new().batch(0, 0).index(2),
            |_, new| new,
        )
    };
    let (keys, values) = (cached(n.optional(3)?, keys), cached(n.optional(4)?, values));
    let window = n.get::<i64>("local_window_size")?.filter(|&size| size > 0);
    let masks =
        window.map(|size| behind(queries, keys, start).lt(size)).into_iter().chain(n.optional(10)?);
    let scale = n.get("scale")?.filter(|&scale: &f64| scale != 0.0);
    let scoring = Scoring {
        scale,
        softcap: n.or("softcap", 0.0)?,
        masks: masks.collect(),
        start: Some(start),
    };
    Ok(vec![merge_heads(scoring.attend([queries, keys, values])?), keys, values])
}
