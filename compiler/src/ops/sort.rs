//! Sorting. Every sort is stable, and NaN counts as larger than any number.

use super::{
    align::broadcast_together,
    axes::{label, resized},
    kinds::Kind,
    reduce::scalar_region,
    sizes::at_most,
};
use crate::{
    Tensor, Tree,
    error::{Fault, ensure},
    ir::{Composite, Op, others},
    trace::{
        call::shapes,
        node::emit,
        site::{as_user, op, op_or},
    },
    tree::rebuild,
};
use zmlc_runtime::Size;
use zmlc_runtime::{Axis, DType};

fn sort_by<T: Tree>(
    inputs: &T,
    axis: Axis<'_>,
    precedes: impl FnOnce(T, T) -> Tensor,
) -> Result<T, Fault> {
    let mut operands = inputs.tensors();
    ensure!(!operands.is_empty(), "there is nothing to sort");
    broadcast_together(&mut operands)?;
    let axis = operands[0].shape.axis(axis)?;
    // XLA cannot sort packed elements on a GPU.
    let own = Vec::from_iter(operands.iter().map(|operand| operand.dtype()));
    operands.iter_mut().filter(|it| it.is_packed()).for_each(|it| *it = it.convert(DType::I8));
    let restored =
        |parts: Vec<Tensor>| parts.into_iter().zip(&own).map(|(it, &own)| it.convert(own));
    // XLA interleaves the two sides: a0, b0, a1, b1, ...
    let dtypes = operands.iter().flat_map(|operand| [operand.dtype(); 2]);
    let (comparator, _) = scalar_region(dtypes, Some(&[DType::Bool]), |pairs| {
        let side = |first| {
            rebuild(inputs, restored(pairs.iter().copied().skip(first).step_by(2).collect()))
        };
        vec![precedes(side(0), side(1))]
    })?;
    let sorted =
        emit(Op::Sort { axis }, &operands).region(comparator).results(shapes(&operands))?;
    Ok(rebuild(inputs, restored(sorted)))
}

/// A k that may be larger gets its room from each bucket.
const MOST_FOR_THE_KERNEL: i64 = 1 << 14;

fn less(a: Tensor, b: Tensor) -> Tensor {
    if a.dtype().is_float() { a.lt(b) | (b.is_nan() & !a.is_nan()) } else { a.lt(b) }
}

impl Tensor {
    /// Sorts one tensor, or a tuple of them together. `precedes` compares scalars and must be a strict order.
    #[doc = example!(Tensor::sort_by((Tensor::new([2, -3, 1]), Tensor::new([10, 20, 30])), 0, |a, b| a.0.abs().lt(b.0.abs())).1 => "[30, 10, 20]")]
    #[track_caller]
    pub fn sort_by<'a, T: Tree>(
        inputs: T,
        axis: impl Into<Axis<'a>>,
        precedes: impl FnOnce(T, T) -> Tensor,
    ) -> T {
        let build = || sort_by(&inputs, axis.into(), |a, b| as_user(|| precedes(a, b)));
        op_or("sort_by", &inputs.tensors(), |failed| inputs.map_each(|_| failed), build)
    }

    /// Smallest first, with NaN last.
    #[doc = example!(Tensor::new([2.0, f64::NAN, 1.0]).sort(0) => "[1, 2, NaN]")]
    #[track_caller]
    pub fn sort<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("sort", &[self], || sort_by(&self, axis.into(), less))
    }

    /// Largest first, with NaN before all.
    #[doc = example!(Tensor::new([2, 3, 1]).sort_descending(0) => "[3, 2, 1]")]
    #[track_caller]
    pub fn sort_descending<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("sort_descending", &[self], || sort_by(&self, axis.into(), |a, b| less(b, a)))
    }

    /// The `i32` positions that [`sort`](Tensor::sort) takes its elements from. Equals keep their order.
    #[doc = example!(Tensor::new([5, 1, 5, 0]).argsort(0) => "[3, 1, 0, 2]")]
    #[track_caller]
    pub fn argsort<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("argsort", &[self], || Ok(self.ranked(axis.into(), less)?.1))
    }

    /// The same for [`sort_descending`](Tensor::sort_descending).
    #[doc = example!(Tensor::new([5, 1, 5, 0]).argsort_descending(0) => "[0, 2, 1, 3]")]
    #[track_caller]
    pub fn argsort_descending<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("argsort_descending", &[self], || Ok(self.ranked(axis.into(), |a, b| less(b, a))?.1))
    }

    fn ranked(
        self,
        axis: Axis<'_>,
        precedes: fn(Tensor, Tensor) -> Tensor,
    ) -> Result<(Tensor, Tensor), Fault> {
        sort_by(&(self, self.positions(self.shape.axis(axis)?)?), axis, |a, b| precedes(a.0, b.0))
    }

    /// The `k` largest elements, largest first, and their `i32` positions. The first of equals wins.
    #[doc = example!(Tensor::new([1.0f32, 9.0, 4.0, 9.0]).top_k(0, 3).1 => "[1, 3, 2]")]
    #[track_caller]
    pub fn top_k<'a>(self, axis: impl Into<Axis<'a>>, k: impl Into<Size>) -> (Tensor, Tensor) {
        let k = k.into();
        let build = || {
            Kind::Ordered.check(self.dtype())?;
            let axis = self.shape.axis(axis)?;
            let problem =
                || format!("axis {} has fewer than {k} elements", label(self.shape, axis));
            at_most(0, k, || format!("k is {k}"))
                .and_then(|()| at_most(k, self.size(axis), problem))?;
            let k = k.minimum(self.size(axis));
            if self.dtype() != DType::F32 || k == 0 || self.shape.is_empty() {
                return Ok(self
                    .ranked(axis.into(), |a, b| less(b, a))?
                    .map_each(|part| part.slice(axis, ..k)));
            }
            // XLA's fast routine orders by bits, which tells -0 from 0 and puts a negative NaN last.
            let order = [others(self.shape, &[axis]), vec![axis]].concat();
            let keys =
                self.is_nan().select(f32::NAN, self.eq(0).select(0, self)).permuted(&order)?;
            let (last, len) = (keys.rank() - 1, self.size(axis));
            let is_plain = len.fixed().is_some() || k.most() > MOST_FOR_THE_KERNEL;
            let room = if is_plain { k } else { k.most().into() };
            let shape = resized(keys.shape, last, room);
            let top =
                emit(Op::TopK, &[keys]).results([shape.clone(), shape.with_dtype(DType::I32)])?;
            if is_plain {
                return Ok((top[0].unpermuted(&order)?, top[1].unpermuted(&order)?));
            }
            // A kernel looks only at the elements that there are.
            let own = self.permuted(&order)?;
            let places = top[1]
                .stands_for(Composite::Largest, &[own])?
                .slice(last, ..k)
                .unpermuted(&order)?;
            Ok((
                if self.rank() == 1 {
                    self.take(0, places.unnamed()).reshaped(places.shape.with_dtype(DType::F32))?
                } else {
                    self.take_along(axis, places)
                },
                places,
            ))
        };
        op_or("top_k", &[self], |failed| (failed, failed), build)
    }
}
