//! Reductions. Each removes the axes that it reduces.

use super::{
    Axes,
    align::broadcast_together,
    axes::{label, pick},
    kinds::Kind,
    sizes::at_most,
};
use zmlc_runtime::{Axis, DType, Scalar, Shape};

use crate::{
    Tensor, Tree,
    error::{Fault, ensure},
    ir::others,
    ir::{Op, Region},
    trace::{
        node::{emit, region},
        site::{as_user, op, op_or},
    },
    tree::rebuild,
};

/// The least and the greatest value of an ordered dtype.
pub(crate) fn extremes(dtype: DType) -> (Scalar, Scalar) {
    match dtype.integer_range() {
        Some(range) => (Scalar::Int(*range.start()), Scalar::Int(*range.end())),
        None if dtype == DType::F8E4M3FN => ((-448.0).into(), 448.0.into()),
        None => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
    }
}

/// Records a function of scalars, which XLA applies to elements. Also gives its results' dtypes,
/// which must be the `expected` ones if there are any.
pub(crate) fn scalar_region(
    dtypes: impl IntoIterator<Item = DType>,
    expected: Option<&[DType]>,
    body: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>,
) -> Result<(Region, Vec<DType>), Fault> {
    let (region, results) = region(dtypes.into_iter().map(Shape::scalar), |arguments| {
        let got = body(arguments);
        let results: Vec<DType> = got.iter().map(|tensor| tensor.dtype()).collect();
        let wanted: Vec<Shape> =
            expected.unwrap_or(&results).iter().copied().map(Shape::scalar).collect();
        ensure!(
            got.iter().map(|tensor| tensor.shape).eq(&wanted),
            "the body must return {wanted:?}, but returns {got:?}"
        );
        Ok((got, results))
    })?;
    ensure!(
        region.captured.is_empty(),
        "the body uses a tensor from outside\nit may use only its arguments and Rust scalars"
    );
    Ok((region, results))
}

/// The region that combines two groups of scalars, each with the structure of `like`.
pub(crate) fn combiner<T: Tree>(
    like: &T,
    combine: impl FnOnce(T, T) -> T,
) -> Result<Region, Fault> {
    let dtypes: Vec<DType> = like.tensors().into_iter().map(Tensor::dtype).collect();
    let (region, _) = scalar_region(dtypes.repeat(2), Some(&dtypes), |mut first| {
        let second = first.split_off(dtypes.len());
        combine(rebuild(like, first), rebuild(like, second)).tensors()
    })?;
    Ok(region)
}

/// The operands of `reduce` and `reduce_window`: the inputs with common axes, then their starting values.
pub(crate) fn with_initial(inputs: &impl Tree, initial: &impl Tree) -> Result<Vec<Tensor>, Fault> {
    let (mut operands, initial) = (inputs.tensors(), initial.tensors());
    ensure!(
        !operands.is_empty() && operands.len() == initial.len(),
        "it needs inputs, and one initial value for each"
    );
    broadcast_together(&mut operands)?;
    for (input, start) in operands.iter().zip(&initial) {
        ensure!(
            *start.shape == Shape::scalar(input.dtype()),
            "the initial value must be {}[], but is {start}",
            input.dtype()
        );
    }
    Ok([operands, initial].concat())
}

fn reduce<T: Tree>(
    inputs: &T,
    initial: &T,
    axes: &Axes<'_>,
    combine: impl FnOnce(T, T) -> T,
) -> Result<T, Fault> {
    let operands = with_initial(inputs, initial)?;
    let shape = operands[0].shape;
    let mut axes = axes.resolve(shape)?;
    axes.sort_unstable();
    let kept = pick(shape, &others(shape, &axes));
    let results = emit(Op::Reduce { axes }, &operands)
        .region(combiner(inputs, combine)?)
        .results(inputs.tensors().into_iter().map(|input| Shape::new(input.dtype(), &kept)))?;
    Ok(rebuild(inputs, results))
}

impl Tensor {
    /// Reduces one tensor, or a tuple of them together, with a function of scalars. `combine` must
    /// be associative and commutative, and `initial` its identity.
    #[doc = example!(Tensor::reduce(Tensor::new([1, 2, 4]), Tensor::new(0), 0, |a, b| a | b) => "7")]
    #[track_caller]
    pub fn reduce<'a, T: Tree>(
        inputs: T,
        initial: T,
        axes: impl Into<Axes<'a>>,
        combine: impl FnOnce(T, T) -> T,
    ) -> T {
        let build = || reduce(&inputs, &initial, &axes.into(), |a, b| as_user(|| combine(a, b)));
        op_or("reduce", &inputs.tensors(), |failed| inputs.map_each(|_| failed), build)
    }

    fn fold(
        self,
        axes: &Axes<'_>,
        kind: Kind,
        initial: impl Into<Scalar>,
        combine: fn(Tensor, Tensor) -> Tensor,
    ) -> Result<Tensor, Fault> {
        kind.check(self.dtype())?;
        reduce(&self, &Tensor::scalar(initial, self.dtype()), axes, combine)
    }

    /// The sum. Floats narrower than f32 are added in f32; integers wrap.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).sum(-1) => "[3, 7]", Tensor::new([[1, 2], [3, 4]]).sum(..) => "10")]
    #[track_caller]
    pub fn sum<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("sum", &[self], || self.widened(|x| x.fold(&axes.into(), Kind::Number, 0, |a, b| a + b)))
    }

    /// The product.
    #[doc = example!(Tensor::new([2, 3, 4]).product(0) => "24")]
    #[track_caller]
    pub fn product<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("product", &[self], || {
            self.widened(|x| x.fold(&axes.into(), Kind::Number, 1, |a, b| a * b))
        })
    }

    /// The largest element, or NaN if there is one. An empty axis gives the dtype's least value.
    #[doc = example!(Tensor::new([[1.0, 5.0], [f64::NAN, 2.0]]).max(1) => "[5, NaN]")]
    #[track_caller]
    pub fn max<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("max", &[self], || {
            self.fold(&axes.into(), Kind::Ordered, extremes(self.dtype()).0, |a, b| a.maximum(b))
        })
    }

    /// The smallest element, or NaN if there is one. An empty axis gives the dtype's greatest value.
    #[doc = example!(Tensor::new([3, 1, 2]).min(0) => "1")]
    #[track_caller]
    pub fn min<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("min", &[self], || {
            self.fold(&axes.into(), Kind::Ordered, extremes(self.dtype()).1, |a, b| a.minimum(b))
        })
    }

    /// Whether every bool is true.
    #[doc = example!(Tensor::new([true, false]).all(0) => "false")]
    #[track_caller]
    pub fn all<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("all", &[self], || self.fold(&axes.into(), Kind::Bool, true, |a, b| a & b))
    }

    /// Whether some bool is true.
    #[doc = example!(Tensor::new([true, false]).any(0) => "true")]
    #[track_caller]
    pub fn any<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("any", &[self], || self.fold(&axes.into(), Kind::Bool, false, |a, b| a | b))
    }

    /// The `i32` position of the largest element. The first of equals wins, and NaN beats all numbers.
    #[doc = example!(Tensor::new([1, 7, 7]).argmax(0) => "1")]
    #[track_caller]
    pub fn argmax<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("argmax", &[self], || {
            self.position_of(axis.into(), extremes(self.dtype()).0, |a, b| a.maximum(b))
        })
    }

    /// The `i32` position of the smallest element. The first of equals wins, and NaN beats all numbers.
    #[doc = example!(Tensor::new([4.0, 1.0, f64::NAN]).argmin(0) => "2")]
    #[track_caller]
    pub fn argmin<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        op("argmin", &[self], || {
            self.position_of(axis.into(), extremes(self.dtype()).1, |a, b| a.minimum(b))
        })
    }

    fn position_of(
        self,
        axis: Axis<'_>,
        worst: Scalar,
        better: fn(Tensor, Tensor) -> Tensor,
    ) -> Result<Tensor, Fault> {
        Kind::Ordered.check(self.dtype())?;
        let axis = self.shape.axis(axis)?;
        at_most(1, self.size(axis), || format!("axis {} is empty", label(self.shape, axis)))?;
        let initial = (Tensor::scalar(worst, self.dtype()), Tensor::scalar(i32::MAX, DType::I32));
        let (mut values, mut positions) = (self, self.positions(axis)?);
        // A NaN becomes the best number, and wins ties by the sign of its position.
        if self.dtype().is_float() {
            values = self.is_nan().select(-initial.0, self);
            positions = self.is_nan().select(positions | i32::MIN, positions);
        }
        // Each result reads its own kind once. Otherwise LLVM's time can double with each element that it unrolls.
        let (_, position) =
            reduce(&(values, positions), &initial, &axis.into(), |(a, i), (b, j)| {
                let best = better(a, b);
                (best, a.eq(best).select(i, i32::MAX).minimum(b.eq(best).select(j, i32::MAX)))
            })?;
        Ok(position & i32::MAX)
    }

    /// Each element's `i32` position along `axis`.
    pub(crate) fn positions(self, axis: usize) -> Result<Tensor, Fault> {
        ensure!(
            self.size(axis).fixed().is_none_or(|size| i32::try_from(size).is_ok()),
            "axis {} is too long for i32 positions",
            label(self.shape, axis)
        );
        Ok(Tensor::iota(self.shape.with_dtype(DType::I32), axis))
    }
}
