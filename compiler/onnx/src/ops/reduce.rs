//! Reductions, running totals and ranking.

use zmlc_compiler::ops::rules;
use zmlc_compiler::{Tensor, ops::Window, switch};
use zmlc_runtime::DType;
use zmlc_runtime::Size;

use super::{
    Operator, many, one,
    sizes::{in_floats, kept, single},
};
use crate::{
    call::{Call, axes, axis},
    fault::Result,
};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const POSITION: &str = "axis keepdims select_last_index";

pub(super) const OPERATORS: &[Operator] = &[
    one("ArgMax", POSITION, |n| position(n, |x, axis| x.argmax(axis))),
    one("ArgMin", POSITION, |n| position(n, |x, axis| x.argmin(axis))),
    one("CumProd", "exclusive reverse", |n| running(n, 1, |x, axis| x.cumprod(axis))),
    one("CumSum", "exclusive reverse", |n| running(n, 0, |x, axis| x.cumsum(axis))),
    one("LogCumSumExp", "axis", log_cum_sum_exp),
    one("ReduceL1", REDUCE, |n| reduce(n, |x, axes| x.abs().sum(axes))),
    one("ReduceL2", REDUCE, |n| reduce(n, |x, axes| in_floats(x, |x| x.square().sum(axes).sqrt()))),
    one("ReduceLogSum", REDUCE, |n| reduce(n, |x, axes| in_floats(x, |x| x.sum(axes).log()))),
    one("ReduceLogSumExp", REDUCE, |n| reduce(n, |x, axes| in_floats(x, |x| x.logsumexp(axes)))),
    one("ReduceMax", REDUCE, |n| reduce(n, |x, axes| x.max(axes))),
    one("ReduceMean", REDUCE, |n| reduce(n, |x, axes| in_floats(x, |x| x.mean(axes)))),
    one("ReduceMin", REDUCE, |n| reduce(n, |x, axes| x.min(axes))),
    one("ReduceProd", REDUCE, |n| reduce(n, |x, axes| x.product(axes))),
    one("ReduceSum", REDUCE, |n| reduce(n, |x, axes| x.sum(axes))),
    one("ReduceSumSquare", REDUCE, |n| reduce(n, |x, axes| x.square().sum(axes))),
    // An order is allowed even where none is asked for.
    many("TopK", "axis k largest sorted", top_k),
];

fn reduce(n: &Call<'_, '_>, f: fn(Tensor, &[usize]) -> Tensor) -> Result<Tensor> {
    let x = n.input(0)?;
    let mut axes = axes(&n.or::<Vec<i64>>(("axes", 1), Vec::new())?, x.rank())?;
    if axes.is_empty() && !n.flag("noop_with_empty_axes")? {
        axes.extend(0..x.rank());
    }
    Ok(if n.or("keepdims", true)? { kept(f(x, &axes), x, &axes) } else { f(x, &axes) })
}

fn position(n: &Call<'_, '_>, find: fn(Tensor, usize) -> Tensor) -> Result<Tensor> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let found = match n.flag("select_last_index")? {
        true => -find(x.reverse(axis), axis) + (x.size(axis) - 1),
        false => find(x, axis),
    };
    Ok(if n.or("keepdims", true)? { kept(found, x, &[axis]) } else { found }.convert(DType::I64))
}

fn running(n: &Call<'_, '_>, identity: i64, total: fn(Tensor, usize) -> Tensor) -> Result<Tensor> {
    let ([x, given], is_exclusive, is_reversed) =
        (n.first()?, n.flag("exclusive")?, n.flag("reverse")?);
    let along = |axis: usize| {
        let turned = |x: Tensor| if is_reversed { x.reverse(axis) } else { x };
        let totals = total(turned(x), axis);
        turned(if is_exclusive && x.size(axis) != 0 {
            totals.pad(axis, 1, -1, identity)
        } else {
            totals
        })
    };
    Ok(match n.constant(1) {
        Some(_) => along(axis(n.need(1)?, x.rank())?),
        None => switch(single(given).convert(DType::I32).rem_floor(x.rank()), x.rank(), along),
    })
}

fn log_cum_sum_exp(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let size = x.dim(axis).max(1);
    let combine = |a: Tensor, b: Tensor| {
        let (high, low) = (a.maximum(b), a.minimum(b));
        high.is_finite().select(high + (low - high).exp().log1p(), high)
    };
    Ok(in_floats(x, |x| {
        let (nothing, window) = (Tensor::scalar(f64::NEG_INFINITY, x.dtype()), Window::new(size));
        Tensor::reduce_window(x, nothing, axis, window.stride(1).pad(size - 1, 0), combine)
    }))
}

fn top_k(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, k) = (n.input(0)?, n.need::<Size>(("k", 1))?);
    let axis = n.axis(-1, x.rank())?;
    rules::at_most(0, k, || format!("k is {k}"));
    rules::at_most(k, x.size(axis), || format!("axis {axis} of {x} has fewer than {k} elements"));
    let k = k.maximum(0).minimum(x.size(axis));
    let (values, places) = match n.or("largest", true)? {
        true => x.top_k(axis, k),
        false => {
            let places = x.argsort(axis).slice(axis, ..k);
            (x.take_along(axis, places), places)
        }
    };
    Ok(vec![values, places.convert(DType::I64)])
}
