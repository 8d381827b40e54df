//! Sizes that vary: reading them, computing with them, and making them from data.

use zmlc_runtime::{Axis, DType, Shape, Size, shape, shapes::Symbol};

use super::{axes::resized, kinds::Kind};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    intern,
    ir::{Composite, Op, SizeOp, UNBOUNDED, limit},
    trace::{
        node::emit,
        site::{self, op, op_or},
        state, symbolic,
    },
};

/// Makes the call fail unless `low` is at most `high`. Where that can never be, the trace fails.
pub(crate) fn at_most(
    low: impl Into<Size>,
    high: impl Into<Size>,
    problem: impl FnOnce() -> String,
) -> Result<(), Fault> {
    let (low, high) = (low.into(), high.into());
    if low.is_at_most(high) {
        return Ok(());
    } else if (high + 1).is_at_most(low) {
        return Err(Fault(problem()));
    } else if state::with(|trace| trace.is_new_requirement(high - low))? {
        let problem = intern::text(problem().lines().next().unwrap_or_default().into());
        emit(Op::Size(SizeOp::Require { slack: high - low, problem }), &[]).results([])?;
    }
    Ok(())
}

/// Likewise unless the two are equal. Gives the simpler.
pub(crate) fn agreed(
    a: impl Into<Size>,
    b: impl Into<Size>,
    problem: impl Fn() -> String,
) -> Result<Size, Fault> {
    let (a, b) = (a.into(), b.into());
    if a == b {
        return Ok(a);
    }
    at_most(a, b, &problem).and_then(|()| at_most(b, a, &problem))?;
    let intricacy = |it: Size| (it.fixed().is_none(), it.symbols().iter().any(|it| it.serial > 0));
    Ok(if intricacy(b) < intricacy(a) { b } else { a })
}

/// A size that must be at least `least`, in a form which shows that.
pub(crate) fn at_least(
    size: Size,
    least: usize,
    problem: impl FnOnce() -> String,
) -> Result<Size, Fault> {
    at_most(least, size, problem)?;
    if size.most() < UNBOUNDED >> 10 {
        return Ok(size.maximum(least));
    }
    let known = state::with(|trace| Ok(trace.limited(size)))?;
    let limited = known
        .map_or_else(|| Tensor::from_size(size, DType::I64).defined(least, limit(), true), Ok)?;
    state::with(|trace| trace.innermost().map(|frame| frame.limited.insert(size, limited)))?;
    Ok(limited)
}

/// What an importer needs to state its own rules on sizes. A fault is the trace's, as an op's is.
#[doc(hidden)]
pub mod rules {
    use super::*;
    pub use crate::trace::site::rehearsed;

    /// Fails the call unless `low` is at most `high`.
    #[track_caller]
    pub fn at_most(low: impl Into<Size>, high: impl Into<Size>, problem: impl FnOnce() -> String) {
        op_or("size", &[], drop, || super::at_most(low, high, problem));
    }

    /// Fails the call unless the two are equal, and gives one.
    #[track_caller]
    pub fn agreed(a: Size, b: impl Into<Size>, problem: impl Fn() -> String) -> Size {
        op_or("size", &[], |_| a, || super::agreed(a, b, problem))
    }

    /// A size that an axis can have. One that has no bound gets the program's limit.
    #[track_caller]
    pub fn extent(size: Size) -> Size {
        op_or(
            "size",
            &[],
            |_| 1.into(),
            || at_least(size, 0, || format!("the size {size} is negative")),
        )
    }

    /// The limit on sizes that have no bound, which each bucket fixes.
    pub fn limit() -> Size {
        super::limit()
    }

    /// The model's seed and the number of the call.
    #[track_caller]
    pub fn seed() -> Tensor {
        op("seed", &[], || emit(Op::Size(SizeOp::Seed), &[]).result(shape![2; i64]))
    }
}

impl Tensor {
    /// The size of an axis, whether it varies or not. Ops take it wherever they take a size, and as an operand.
    ///
    /// ```
    /// use zmlc_compiler::prelude::*;
    ///
    /// let halves = trace_fn(|x| x.slice(0, ..x.size(0) / 2) * x.size(0), shape![n = 1..=100; f32])?;
    /// let run = halves.compile(&Platform::auto()?)?;
    /// assert_eq!(run.call(Array::new(shape![5; f32], &[1f32, 2.0, 3.0, 4.0, 5.0])?)?.to_vec::<f32>()?, [5.0, 10.0]);
    /// # Ok::<(), zmlc_compiler::Error>(())
    /// ```
    #[track_caller]
    pub fn size<'a>(self, axis: impl Into<Axis<'a>>) -> Size {
        match self.shape.axis(axis) {
            Ok(axis) => self.shape.dims()[axis].extent(),
            Err(error) => {
                site::report("size", self, error.into());
                1.into()
            }
        }
    }

    /// A scalar that holds a size.
    #[doc = super::example!(Tensor::from_size(Tensor::new([5, 6]).size(0), DType::F32) => "2")]
    #[track_caller]
    pub fn from_size(size: Size, dtype: DType) -> Tensor {
        op("from_size", &[], || match size.fixed() {
            Some(number) => Tensor::splat(Shape::scalar(dtype), number),
            None => {
                Ok(emit(Op::Size(SizeOp::Value(size)), &[]).result(shape![; i64])?.convert(dtype))
            }
        })
    }

    /// The value of an integer scalar as a size. A call in which it is negative fails.
    ///
    /// If nothing in the program bounds it, the artifact's [limit](crate::ArtifactBuilder::limit) does.
    #[doc = super::example!(Tensor::arange(Tensor::new([true, false, true]).convert(DType::I32).sum(0).to_size(), DType::I32) => "[0, 1]")]
    #[track_caller]
    pub fn to_size(self) -> Size {
        let build = || {
            ensure!(self.rank() == 0 && self.dtype().is_integer(), "it takes an integer scalar");
            let size = symbolic::sizes(self)?[0];
            at_least(size, 0, || "the size is negative".into())
        };
        op_or("to_size", &[self], |_| 1.into(), build)
    }

    /// The values of a few integers, as sizes of any sign.
    #[doc(hidden)]
    #[track_caller]
    pub fn to_sizes(self) -> Vec<Size> {
        op_or(
            "to_sizes",
            &[self],
            |_| vec![1.into(); self.shape.len().min(64)],
            || symbolic::sizes(self),
        )
    }

    /// A size that has the value of this integer scalar, which must lie from 0 to `most`. If that is the limit, a higher value fails the call.
    #[doc(hidden)]
    #[track_caller]
    pub fn counted(self, most: Size) -> Size {
        op_or(
            "counted",
            &[self],
            |_| 1.into(),
            || self.convert(DType::I64).defined(0, most, most == limit()),
        )
    }

    fn defined(self, least: usize, most: Size, is_limited: bool) -> Result<Size, Fault> {
        let serial = state::with(|trace| Ok(trace.next_serial()))?;
        let symbol = Symbol { name: "n", serial, least: least as i64, most };
        emit(Op::Size(SizeOp::Define { symbol, is_limited }), &[self]).results([])?;
        Ok(symbol.into())
    }

    /// The positions at which a vector of bools is true, as i32. How many they are follows the data.
    #[doc = super::example!(Tensor::new([false, true, true, false, true]).true_positions() => "[1, 2, 4]")]
    #[track_caller]
    pub fn true_positions(self) -> Tensor {
        op("true_positions", &[self], || {
            Kind::Bool.check(self.dtype())?;
            let [length] = Vec::from_iter(self.shape.extents())[..] else {
                refuse!("it takes one axis")
            };
            let flags = self.unnamed();
            let listed = Tensor::listing(flags, flags.positions(0)?, length)?;
            Ok(listed.stands_for(Composite::Positions, &[flags])?.listed(length))
        })
    }

    /// How many of `length` flags are true, and then the i32 items at those.
    pub(crate) fn listing(flags: Tensor, items: Tensor, length: Size) -> Result<Tensor, Fault> {
        let (ones, none) = (flags.convert(DType::I32), Tensor::zeros(shape![length + 1; i32]));
        let listed = none.put(0, flags.select(ones.cumsum(0), i32::MAX), items);
        Ok(none.positions(0)?.eq(0).select(ones.sum(0), listed))
    }

    /// Of a vector that holds a count of up to `most`, and then that many items: the items.
    pub(crate) fn listed(self, most: Size) -> Tensor {
        let count = self.at(0, 0).counted(most);
        self.slice(0, Size::from(1)..count + 1)
    }

    /// The elements at the positions that `source` gives for those of the result. It serves where a size varies.
    pub(crate) fn taken_at(
        self,
        axis: usize,
        len: Size,
        source: impl FnOnce(Tensor) -> Tensor,
    ) -> Result<Tensor, Fault> {
        if self.size(axis) == 0 {
            return Tensor::splat(resized(self.shape, axis, len), 0);
        }
        let positions = source(Tensor::arange(len, DType::I32)).maximum(0);
        self.unnamed().take(axis, positions).reshaped(resized(self.shape, axis, len))
    }

    /// A vector, repeated along all other axes.
    pub(crate) fn along_axis(self, axis: usize, vector: Tensor) -> Result<Tensor, Fault> {
        vector.spread(&[axis], self.shape.dims())
    }
}
