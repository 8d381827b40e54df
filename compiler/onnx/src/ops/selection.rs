//! Operators that choose by the data how many elements they give.

use zmlc_compiler::{Tensor, ops::rules, scan};
use zmlc_runtime::{DType, Size};

use super::{
    Operator, many, one,
    sizes::{check_table, dims, single, sizes, table, volume},
};
use crate::{call::Call, fault::Result};

pub(super) const OPERATORS: &[Operator] = &[
    one("Compress", "axis", |n| {
        let (x, kept) = (n.input(0)?, true_places(n, 1)?);
        let x = if n.attribute("axis").is_some() { x } else { x.flatten() };
        let axis = n.axis(0, x.rank())?;
        let is_short = volume(&sizes(n.input(1)?)).is_at_most(x.size(axis));
        Ok(x.take(axis, if is_short { kept } else { kept.check_index(x.size(axis)) }))
    }),
    one("NonMaxSuppression", "center_point_box", suppress),
    one("NonZero", "", |n| {
        let (places, sizes) = (true_places(n, 0)?, sizes(n.input(0)?));
        Ok(match sizes.len() {
            0 => places.unsqueeze(0).slice(0, ..0).convert(DType::I64),
            _ => coordinates(places, &sizes, 0),
        })
    }),
    many("Unique", "axis sorted", unique),
];

/// Where an input is not zero, once it is flat.
fn true_places(n: &Call<'_, '_>, index: usize) -> Result<Tensor> {
    let Some(values) = n.constant(index) else {
        return Ok(n.input(index)?.convert(DType::Bool).flatten().true_positions());
    };
    check_table(values.shape().len())?;
    let places = Vec::from_iter(
        values.scalars().enumerate().filter(|(_, it)| it.to_f64() != 0.0).map(|it| it.0),
    );
    table(places.len(), DType::I32, |at| places[at])
}

/// Those of flat places in an array of these sizes, along a new axis.
fn coordinates(places: Tensor, sizes: &[Size], axis: isize) -> Tensor {
    let coordinate = |at: usize| {
        let outer = if at + 1 == sizes.len() {
            places
        } else {
            places / volume(&sizes[at + 1..]).maximum(1)
        };
        if at == 0 { outer } else { outer % sizes[at].maximum(1) }
    };
    Tensor::stack((0..sizes.len()).map(coordinate), axis, "_").convert(DType::I64)
}

fn suppress(n: &Call<'_, '_>) -> Result<Tensor> {
    let [boxes, scores] = n.first()?.map(|it| it.convert(DType::F32));
    let ([batch, classes, count], [_, _, sides]) = (dims(scores)?, dims(boxes)?);
    let sides =
        rules::agreed(sides, 4, || format!("its boxes {boxes} must have four numbers each"));
    let boxes = boxes.reshape([boxes.size(0), boxes.size(1), sides]);
    rules::agreed(count, boxes.size(1), || {
        format!("{boxes} and {scores} differ in the number of boxes")
    });
    let (first, second) = (boxes.slice(2, ..2), boxes.slice(2, 2..));
    let corners = match n.flag("center_point_box")? {
        true => [first - second / 2, first + second / 2],
        false => [first.minimum(second), first.maximum(second)],
    };
    let corners =
        Tensor::concat(corners, 2).expand(1, classes).reshape([batch * classes, count, sides]);
    let scalar = |index| -> Result<_> {
        Ok(n.optional(index)?
            .filter(|it| !it.shape().is_empty())
            .map(|it| single(it).convert(DType::F32)))
    };
    let left = scalar(4)?.map_or(scores.maximum(f32::MIN), |least| {
        scores.gt(least).select(scores, f32::NEG_INFINITY)
    });
    let overlap = scalar(3)?.unwrap_or(Tensor::new(0f32));
    let is_share = (overlap.ge(0) & overlap.le(1)).to_sizes()[0];
    rules::at_most(1, is_share, || "its `iou_threshold` is not from 0 to 1".into());
    let kept =
        left.reshape([batch * classes, count]).suppress(corners, overlap, n.or(2, Size::from(0))?);
    Ok(coordinates(kept, &[batch, classes, count], 1))
}

fn unique(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let x = if n.attribute("axis").is_some() { n.input(0)? } else { n.input(0)?.flatten() };
    let axis = n.axis(0, x.rank())?;
    let (count, rows) = (x.size(axis), x.move_axis(axis, 0));
    let (rows, all) =
        (rows.reshape([count, volume(&sizes(rows)[1..])]), Tensor::arange(count, DType::I32));
    // Stable sorts, from the last column to the first.
    let refine =
        |order: Tensor, column: &Tensor| (order.take(0, column.take(0, order).argsort(0)), ());
    let (order, ()) = scan(all, &rows.reverse(1), 1, refine);
    let sorted = rows.take(0, order);
    let is_first = all.eq(0) | sorted.ne(sorted.take(0, (all - 1).maximum(0))).any(1);
    let starts = is_first.true_positions();
    let (mut firsts, mut counts) = (
        order.take(0, starts),
        starts.pad(0, -starts.size(0).minimum(1), starts.size(0).minimum(1), count) - starts,
    );
    let mut groups = all.put(0, order, is_first.convert(DType::I32).cumsum(0) - 1);
    if !n.or("sorted", true)? {
        let by_place = firsts.argsort(0);
        (firsts, counts, groups) = (
            firsts.take(0, by_place),
            counts.take(0, by_place),
            by_place.argsort(0).take(0, groups),
        );
    }
    Ok([x.take(axis, firsts)]
        .into_iter()
        .chain([firsts, groups, counts].map(|it| it.convert(DType::I64)))
        .collect())
}
