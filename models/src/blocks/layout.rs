//! Bringing a checkpoint's tensors into the form that the layers load.

use std::collections::BTreeSet;

use zmlc_compiler::{Result, prelude::*};

use super::GATED;

/// Settles whether the output layer is the embedding, for a model whose config says that it is `tied`.
/// As in transformers, a `head` that differs is kept.
pub fn tie(weights: Weights, [embedding, head]: [&str; 2], tied: bool) -> Result<(Weights, bool)> {
    if !tied || !weights.contains(head) {
        return Ok((weights, tied));
    } else if !weights.contains(embedding) {
        return Ok((
            weights.renamed(|name| Some(if name == head { embedding } else { name }.into()))?,
            true,
        ));
    }
    let (ours, theirs) = (weights.read(head)?, weights.read(embedding)?);
    let is_copy = ours.shape().sizes().eq(theirs.shape().sizes())
        && (ours.dtype() == theirs.dtype() && ours.bytes() == theirs.bytes()
            || ours.scalars().eq(theirs.scalars()));
    Ok((weights.renamed(|name| (!is_copy || name != head).then(|| name.into()))?, is_copy))
}

/// The name and the number of rows of a part of a layer; `None` shares what the others leave.
pub type Part<'a> = (&'a str, Option<usize>);

/// Puts `parts` in the place of each layer whose name ends in `fused`, which holds their rows in turn.
pub fn unfuse(weights: Weights, fused: &str, parts: &[Part<'_>]) -> Result<Weights> {
    let around = |name: &str| {
        let (before, after) = name.rsplit_once(fused)?;
        ["", ".weight", ".bias", ".column_order"]
            .contains(&after)
            .then(|| (before.to_owned(), after.to_owned()))
    };
    let mut made = Vec::new();
    for (name, shape) in weights.iter() {
        let Some((before, after)) = around(name) else { continue };
        if after == ".column_order" {
            let order = weights.lazy(name)?;
            made.extend(parts.iter().map(|it| (format!("{before}{}{after}", it.0), order.clone())));
            continue;
        }
        let (axis, mut start) = (shape.rank().saturating_sub(2), 0);
        let rest = shape.dim(axis)?.saturating_sub(parts.iter().filter_map(|it| it.1).sum());
        for &(part, rows) in parts {
            let rows =
                rows.unwrap_or_else(|| rest / parts.iter().filter(|it| it.1.is_none()).count());
            made.push((
                format!("{before}{part}{after}"),
                weights.lazy(name)?.slice(axis, start..start + rows)?,
            ));
            start += rows;
        }
        if start != shape.dim(axis)? {
            return Err(weights.misshapen(name, format!("{start} rows")).into());
        }
    }
    Ok(weights.renamed(|name| around(name).is_none().then(|| name.into()))?.with(made))
}

/// With each layer's experts in three stacks, as `experts.gate_proj` and so on, however the checkpoint has them.
pub fn stacked(weights: Weights) -> Result<Weights> {
    let modern =
        [("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")];
    let weights = unfuse(
        with_parts_renamed(&weights, &modern)?,
        "gate_up_proj",
        &[("gate_proj", None), ("up_proj", None)],
    )?;
    fn layer_of(name: &str) -> Option<&str> {
        let (layer, rest) = name.split_once(".experts.")?;
        rest.starts_with(|first: char| first.is_ascii_digit()).then_some(layer)
    }
    let (mut stacks, mut taken) = (Vec::new(), BTreeSet::new());
    for layer in BTreeSet::from_iter(weights.iter().filter_map(|(name, _)| layer_of(name))) {
        let router = |name: &str| weights.shape(&format!("{layer}.{name}.weight"));
        let count = router("router.proj").or_else(|_| router("gate"))?.dim(0)?;
        for (part, (end, suffix)) in GATED
            .iter()
            .flat_map(|it| [(it, ("weight", "")), (it, ("column_order", "_column_order"))])
        {
            let name = |expert: usize| format!("{layer}.experts.{expert}.{part}.{end}");
            if suffix.is_empty() || weights.contains(&name(0)) {
                let of = |expert: usize| weights.lazy(&name(expert));
                let others = (1..count).map(of).collect::<Result<Vec<_>, _>>()?;
                stacks.push((format!("{layer}.experts.{part}{suffix}"), of(0)?.stack(&others)?));
                taken.extend((0..count).map(name));
            }
        }
    }
    Ok(weights.renamed(|name| (!taken.contains(name)).then(|| name.into()))?.with(stacks))
}

/// Replaces whole parts of the dotted names: each pair's first, which may be a run of parts, with its second.
pub fn with_parts_renamed(weights: &Weights, pairs: &[(&str, &str)]) -> Result<Weights> {
    let dotted = |part: &str| if part.is_empty() { ".".into() } else { format!(".{part}.") };
    Ok(weights.renamed(|name| {
        let name = pairs
            .iter()
            .fold(dotted(name), |name, (old, new)| name.replace(&dotted(old), &dotted(new)));
        Some(name.trim_matches('.').into())
    })?)
}
