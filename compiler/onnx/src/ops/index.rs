//! Reading and writing at given positions.

use zmlc_compiler::ops::rules;
use zmlc_compiler::{Tensor, nn, ops::Indexing};
use zmlc_runtime::Size;
use zmlc_runtime::{DType, Shape, internal::Rule};

use super::{
    Operator, one,
    sizes::{along, positions, sizes, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure, refuse},
    value::Value,
};

pub(super) const OPERATORS: &[Operator] = &[
    one("Gather", "axis", gather),
    one("GatherElements", "axis", |n| {
        let [x, indices] = n.first()?;
        let axis = n.axis(0, x.rank())?;
        let indices = within(n, indices, x.size(axis))?;
        let larger = (0..x.rank()).filter(|&at| at != axis && x.size(at) != indices.size(at));
        Ok(larger.fold(x, |x, at| x.slice(at, ..indices.size(at))).take_along(axis, indices))
    }),
    one("GatherND", "batch_dims", |n| {
        let ([x, indices], batch) = (n.first()?, n.or("batch_dims", 0usize)?);
        let indexing = leading(x, batch, indices.dim(-1))?;
        Ok(x.gather(coordinates_within(n, indices, &sizes(x)[batch..])?, &indexing))
    }),
    one("OneHot", "axis", one_hot),
    one("ReverseSequence", "batch_axis time_axis", |n| {
        let [x, lengths] = n.first()?;
        let (batch, time): (usize, usize) = (n.or("batch_axis", 1)?, n.or("time_axis", 0)?);
        ensure!(
            batch + time == 1 && x.rank() >= 2,
            "its batch and time must be the first two axes"
        );
        let lengths = lengths.check_length(x.size(time));
        Ok(reverse_sequences(x, time, along(lengths, batch, x.rank())))
    }),
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction", scatter_elements),
    one("ScatterND", "reduction", |n| {
        let [x, indices, updates] = n.first()?;
        if indices.dim(-1) > 0 {
            return scatter(n, x, coordinates_within(n, indices, &sizes(x))?, updates);
        }
        // An empty index stands for the whole tensor.
        Ok(scatter(n, x.unsqueeze(0), indices.pad(-1, 0, 1, 0), updates)?.squeeze(0))
    }),
    one("TensorScatter", "axis mode", tensor_scatter),
];

/// The same indices, which fail the call unless they lie in an axis of this size, counted from either end.
///
/// zmlc's exporter for PyTorch marks the nodes whose operator there takes no negative index.
pub(super) fn within(n: &Call<'_, '_>, indices: Tensor, size: impl Into<Size>) -> Result<Tensor> {
    let (size, from_end) = (size.into(), !n.flag("_nonnegative")?);
    Ok(match size.fixed() {
        _ if n.node.inputs.get(1).is_some_and(|name| n.scope.positions.are_below(name, size))
            && n.input(1)?.shape() == indices.shape()
            && n.node.operator.starts_with("Gather") =>
        {
            indices
        }
        Some(size) => checked(n, indices, Rule::Index { size: size as u64, from_end }),
        None => indices.check_position(size, from_end),
    })
}

/// The same integers, which fail the call unless they keep a rule. A weight is checked now.
pub(super) fn checked(n: &Call<'_, '_>, values: Tensor, rule: Rule) -> Tensor {
    let arrays = n.scope.walk.arrays.borrow();
    let stored = values.weight_name().and_then(|name| arrays.weights.get(name));
    match stored.is_some_and(|it| rule.violation(it.dtype(), it.bytes()).is_none()) {
        true => values,
        false => values.check(rule),
    }
}

/// [`within`] for each of the coordinates in the last axis, which go with the first of `sizes`.
fn coordinates_within(n: &Call<'_, '_>, indices: Tensor, sizes: &[Size]) -> Result<Tensor> {
    let count = indices.dim(-1);
    ensure!(
        (1..=sizes.len()).contains(&count),
        "{indices} must have 1 to {} coordinates",
        sizes.len()
    );
    if sizes[..count].iter().all(|&size| size == sizes[0]) {
        return within(n, indices, sizes[0]);
    }
    let each = (0..count).map(|at| within(n, indices.slice(-1, at..at + 1), sizes[at]));
    Ok(Tensor::concat(each.collect::<Result<Vec<_>>>()?, -1))
}

fn gather(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, indices] = n.first()?;
    let axis = n.axis(0, x.rank())?;
    if let Value::Known(known) = n.value(1) {
        let (size, mut all) =
            (x.size(axis).most() as f64, known.scalars().map(|index| index.to_f64()));
        if let Some(index) = all.clone().find(|index| !(-size..size).contains(index)) {
            refuse!("the index {index} is outside axis {axis} of {x}");
        }
        if let (0, Some(index)) = (indices.rank(), all.next()) {
            return Ok(x.at(axis, index as isize));
        }
    }
    let indices = within(n, indices, x.size(axis))?;
    Ok(if axis == 0 { look_up(x, indices) } else { x.take(axis, indices) })
}

/// Rows of a table, as an embedding layer if it is a float weight. The ids are not checked.
pub(super) fn look_up(table: Tensor, ids: Tensor) -> Tensor {
    match table.weight_name().is_some() && table.rank() == 2 && table.dtype().is_float() {
        true => nn::Embedding::new(table).rows(ids).unnamed(),
        false => table.take(0, ids),
    }
}

/// Indexes the `count` axes of `x` that follow its `batch` axes.
fn leading(x: Tensor, batch: usize, count: usize) -> Result<Indexing<'static>> {
    ensure!(batch + count <= x.rank(), "{x} has fewer than {} axes", batch + count);
    let paired = (0..batch).fold(Indexing::new(), |indexing, axis| indexing.batch(axis, axis));
    Ok((batch..batch + count).fold(paired, Indexing::index))
}

/// The last axis of `indices` has a coordinate for each of the first axes of `x`.
fn scatter(n: &Call<'_, '_>, x: Tensor, indices: Tensor, updates: Tensor) -> Result<Tensor> {
    type Combine = fn(Tensor, Tensor) -> Tensor;
    let indexing = leading(x, 0, indices.dim(-1))?;
    let (max, min): (Combine, Combine) = (|a, b| a.maximum(b), |a, b| a.minimum(b));
    let (add, mul): (Combine, Combine) =
        if x.dtype() == DType::Bool { (max, min) } else { (|a, b| a + b, |a, b| a * b) };
    if n.get("reduction")? == Some("mean") {
        let widened =
            |x: Tensor| if x.dtype().is_float() { wide(x) } else { x.convert(DType::I64) };
        let sums = widened(x).scatter(indices, widened(updates), &indexing, add);
        let counts = sums.full_like(1).scatter(indices, 1, &indexing, add);
        let means = if x.dtype().is_float() { sums / counts } else { sums.div_floor(counts) };
        return Ok(means.convert(x.dtype()));
    }
    let replace: Combine = |_, new| new;
    let reductions = [("none", replace), ("add", add), ("mul", mul), ("max", max), ("min", min)];
    Ok(x.scatter(indices, updates, &indexing, n.choice("reduction", &reductions)?))
}

fn scatter_elements(n: &Call<'_, '_>) -> Result<Tensor> {
    let [x, indices, updates] = n.first()?;
    let axis = n.axis(0, x.rank())?;
    ensure!(indices.rank() == x.rank(), "{indices} must have as many axes as {x}");
    let indices = within(n, indices, x.size(axis))?;
    let coordinate =
        |at| if at == axis { indices } else { Tensor::iota(indices.shape().clone(), at) };
    let coordinates = Tensor::stack((0..x.rank()).map(coordinate), -1, "_");
    scatter(n, x, coordinates, updates)
}

fn one_hot(n: &Call<'_, '_>) -> Result<Tensor> {
    let [indices, depth, values] = n.first()?;
    let depth = depth.convert(DType::I64).to_sizes().into_iter().sum::<Size>();
    ensure!(
        sizes(values) == [2] && depth.least() < 1 << 31,
        "it takes two values, and a depth below 2^31"
    );
    let depth = rules::extent(depth);
    let (indices, axis) = (indices.convert(DType::I64), n.axis(-1, indices.rank() + 1)?);
    let hot = indices.lt(0).select(indices + depth, indices).one_hot(depth, DType::Bool);
    Ok(hot.move_axis(-1, axis).select(values.at(0, 1), values.at(0, 0)))
}

/// Reverses the first `lengths` positions of `time`. They broadcast against `x`.
pub(super) fn reverse_sequences(x: Tensor, time: usize, lengths: Tensor) -> Tensor {
    let steps = positions(x.size(time), time, x.rank(), lengths.dtype());
    x.take_along(time, steps.lt(lengths).select(lengths - 1 - steps, steps))
}

fn tensor_scatter(n: &Call<'_, '_>) -> Result<Tensor> {
    let [cache, update] = n.first()?;
    let (axis, is_circular) =
        (n.axis(-2, cache.rank())?, n.choice("mode", &[("linear", false), ("circular", true)])?);
    ensure!(axis > 0, "its axis cannot be the batch");
    let starts =
        n.optional(2)?.unwrap_or_else(|| Tensor::zeros(Shape::new(DType::I64, [cache.size(0)])));
    let places = starts.unsqueeze(1) + Tensor::arange(update.size(axis), starts.dtype());
    let places = if is_circular { places % cache.size(axis) } else { places };
    let places = places.check_index(cache.size(axis));
    let indexing = Indexing::new().batch(0, 0).index(axis);
    Ok(cache.scatter(places.unsqueeze(-1), update.move_axis(axis, 1), &indexing, |_, new| new))
}
