//! Cutting and padding axes.

use zmlc_compiler::ops::rules;
use zmlc_compiler::{
    Tensor,
    ops::{PadMode, Span},
};
use zmlc_runtime::DType;
use zmlc_runtime::Size;

use super::{
    Operator, many, one,
    sizes::{check_table, positions, single},
};
use crate::{
    call::{Call, axes},
    fault::{Result, ensure},
    setting::Key,
};

pub(super) const OPERATORS: &[Operator] = &[
    one("CenterCropPad", "axes", |n| {
        let (x, wanted) = (n.input(0)?, n.need::<Vec<Size>>(1)?);
        Ok(chosen(n, "axes", wanted.len())?.into_iter().zip(wanted).fold(x, |x, (axis, size)| {
            let growth = rules::extent(size) - x.size(axis);
            let before = growth.choose(growth / 2, -(-growth / 2));
            x.pad(axis, before, growth - before, 0)
        }))
    }),
    one("Pad", "mode pads value", pad),
    one("Slice", "starts ends axes", slice),
    many("Split", "axis split num_outputs", split),
    one("Trilu", "upper", |n| {
        let x = n.input(0)?;
        ensure!(x.rank() >= 2, "{x} is not a matrix");
        let at = |back: usize| positions(x.size(x.rank() - back), 2 - back, 2, DType::I64);
        let (offset, k) = (at(1) - at(2), n.optional(1)?.map_or(Tensor::new(0i64), single));
        Ok(if n.or("upper", true)? { offset.ge(k) } else { offset.le(k) }.select(x, 0))
    }),
];

/// The `count` axes of the first input that a setting lists. By default they are the first ones.
pub(super) fn chosen(n: &Call<'_, '_>, key: impl Into<Key>, count: usize) -> Result<Vec<usize>> {
    let given: Vec<i64> = n.or(key, (0..count as i64).collect())?;
    ensure!(given.len() == count, "it has values for {count} axes, but lists {}", given.len());
    axes(&given, n.shape(0)?.rank())
}

fn slice(n: &Call<'_, '_>) -> Result<Tensor> {
    let (starts, ends): (Vec<Size>, Vec<Size>) = (n.need(("starts", 1))?, n.need(("ends", 2))?);
    let (mut x, steps) = (n.input(0)?, n.or(4, vec![1i64; starts.len()])?);
    ensure!(
        ends.len() == starts.len() && steps.len() == starts.len(),
        "its starts, ends and steps differ in number"
    );
    for (index, axis) in chosen(n, ("axes", 3), starts.len())?.into_iter().enumerate() {
        let (size, step) = (x.size(axis), steps[index]);
        ensure!(step != 0, "a step is 0");
        let [start, end] = [starts[index], ends[index]].map(|at| (at + 1).choose(at, at + size));
        let (start, end) = match step > 0 {
            true => (start.maximum(0).minimum(size), end.maximum(0).minimum(size)),
            // Counted from the other end.
            false => (
                size - 1 - start.maximum(0).minimum(size - 1),
                size - 1 - end.maximum(-1).minimum(size - 1),
            ),
        };
        x = if step > 0 { x } else { x.reverse(axis) };
        if start != 0 || end != size || step.unsigned_abs() != 1 {
            x = x.slice(
                axis,
                Span::stepped(start..end.maximum(start), step.unsigned_abs() as usize),
            );
        }
    }
    Ok(x)
}

fn split(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, count) = (n.input(0)?, n.node.outputs.len().max(1));
    let axis = n.axis(0, x.rank())?;
    let given = n.get::<Vec<Size>>(("split", 1))?.filter(|given| !given.is_empty());
    let even = || {
        let (size, part) = (x.size(axis), x.size(axis).div_ceil(count));
        (0..count).map(|index| (size - part * index).maximum(0).minimum(part)).collect()
    };
    let lengths: Vec<Size> = given.unwrap_or_else(even);
    ensure!(
        lengths.len() == count && n.or("num_outputs", count)? == count,
        "its parts are not as many as its {count} outputs"
    );
    parts(x, axis, &lengths)
}

pub(super) fn parts(
    x: Tensor,
    axis: usize,
    lengths: &[impl Into<Size> + Copy],
) -> Result<Vec<Tensor>> {
    let total: Size = lengths.iter().map(|&it| it.into()).sum();
    ensure!(lengths.iter().all(|&it| it.into().most() >= 0), "a part's length is negative");
    rules::agreed(total, x.size(axis), || {
        format!("its parts add up to {total}, but axis {axis} of {x} does not")
    });
    let mut end = Size::from(0);
    let part = |&length| {
        let start = end;
        end = end + length;
        x.slice(axis, start..end)
    };
    Ok(lengths.iter().map(part).collect())
}

fn pad(n: &Call<'_, '_>) -> Result<Tensor> {
    let (mut x, amounts) = (n.input(0)?, n.need::<Vec<Size>>(("pads", 1))?);
    let count = if n.has(3) { amounts.len() / 2 } else { x.rank() };
    ensure!(amounts.len() == 2 * count, "`pads` has {} values for {count} axes", amounts.len());
    let modes = [
        ("constant", None),
        ("edge", Some(PadMode::Edge)),
        ("reflect", Some(PadMode::Reflect)),
        ("wrap", Some(PadMode::Wrap)),
    ];
    let mode = n.choice("mode", &modes)?;
    let fill = match n.optional(2)?.filter(|fill| !fill.shape().is_empty()) {
        Some(fill) => single(fill),
        None => Tensor::scalar(n.or("value", 0.0)?, x.dtype()),
    };
    for (index, axis) in chosen(n, 3, count)?.into_iter().enumerate() {
        let (before, after) = (amounts[index], amounts[index + count]);
        x = match mode {
            _ if before == 0 && after == 0 => x,
            None => x.pad(axis, before, after, fill),
            Some(mode) => {
                check_table(before.maximum(after).least().max(0) as usize)?;
                let cut = if before.minimum(after).least() < 0 {
                    x.pad(axis, before.minimum(0), after.minimum(0), 0)
                } else {
                    x
                };
                cut.pad_with(axis, before.maximum(0), after.maximum(0), mode)
            }
        };
    }
    Ok(x)
}
