//! Constants and ranges.

use super::axes::volume;
use zmlc_runtime::{
    Array, Axis, Complex, DType, Dim, Element, F8E4M3FN, F8E5M2, I4, Scalar, Shape, U4, bf16, f16,
};

use super::kinds::Kind;
use crate::{
    Tensor,
    error::Fault,
    ir::Op,
    trace::{node::emit, site::op},
};

/// A Rust value that [`Tensor::new`] accepts: an element, or arrays of elements nested to any depth.
pub trait Literal {
    /// The type of the innermost values.
    type Element: Element;

    /// Appends the size of each level of nesting.
    #[doc(hidden)]
    fn sizes(sizes: &mut Vec<usize>);

    /// Appends the elements in row-major order.
    #[doc(hidden)]
    fn flatten(self, elements: &mut Vec<Self::Element>);
}

macro_rules! element_literals {
    ($($type:ty),*) => {$(
        impl Literal for $type {
            type Element = $type;

            fn sizes(_: &mut Vec<usize>) {}

            fn flatten(self, elements: &mut Vec<$type>) {
                elements.push(self);
            }
        }
    )*};
}
element_literals!(
    bool, I4, i8, i16, i32, i64, U4, u8, u16, u32, u64, F8E4M3FN, F8E5M2, f16, bf16, f32, f64
);
element_literals!(Complex<f32>, Complex<f64>);

impl<L: Literal, const N: usize> Literal for [L; N] {
    type Element = L::Element;

    fn sizes(sizes: &mut Vec<usize>) {
        sizes.push(N);
        L::sizes(sizes);
    }

    fn flatten(self, elements: &mut Vec<L::Element>) {
        self.into_iter().for_each(|item| item.flatten(elements));
    }
}

impl Tensor {
    /// A constant with unnamed axes and the values' own dtype. Note that `1.5` alone is an `f64`.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]) => "[[1, 2], [3, 4]]")]
    #[track_caller]
    pub fn new<L: Literal>(values: L) -> Tensor {
        let (mut sizes, mut elements) = (Vec::new(), Vec::new());
        L::sizes(&mut sizes);
        values.flatten(&mut elements);
        op("new", &[], || {
            Tensor::dense(&Array::new(Shape::new(L::Element::DTYPE, sizes), &elements)?)
        })
    }

    /// A constant that is compiled into the program. Anything large should be a weight instead.
    #[doc = example!(Tensor::constant(&Array::scalar(7u8)) => "7")]
    #[track_caller]
    pub fn constant(array: &Array) -> Tensor {
        op("constant", &[], || Tensor::dense(array))
    }

    /// A single value of the given dtype.
    #[doc = example!(Tensor::scalar(0.5, DType::BF16) => "0.5")]
    #[track_caller]
    pub fn scalar(value: impl Into<Scalar>, dtype: DType) -> Tensor {
        op("scalar", &[], || Tensor::splat(Shape::scalar(dtype), value))
    }

    /// One value, repeated.
    #[doc = example!(Tensor::full(shape![n = 3; i8], -2) => "[-2, -2, -2]")]
    #[track_caller]
    pub fn full(shape: Shape, value: impl Into<Scalar>) -> Tensor {
        op("full", &[], || Tensor::splat(shape, value))
    }

    /// All zeros.
    #[doc = example!(Tensor::zeros(shape![2; f32]) => "[0, 0]")]
    #[track_caller]
    pub fn zeros(shape: Shape) -> Tensor {
        op("zeros", &[], || Tensor::splat(shape, 0))
    }

    /// All ones.
    #[doc = example!(Tensor::ones(shape![2; bool]) => "[true, true]")]
    #[track_caller]
    pub fn ones(shape: Shape) -> Tensor {
        op("ones", &[], || Tensor::splat(shape, 1))
    }

    /// One value, repeated over this tensor's shape.
    #[doc = example!(Tensor::new([1, 2]).full_like(9) => "[9, 9]")]
    #[track_caller]
    pub fn full_like(self, value: impl Into<Scalar>) -> Tensor {
        op("full_like", &[self], || Tensor::splat(self.shape.clone(), value))
    }

    /// Each element's position along one axis.
    #[doc = example!(Tensor::iota(shape![r = 2, c = 3; i32], "c") => "[[0, 1, 2], [0, 1, 2]]")]
    #[track_caller]
    pub fn iota<'a>(shape: Shape, axis: impl Into<Axis<'a>>) -> Tensor {
        op("iota", &[], || {
            Kind::Number.check(shape.dtype())?;
            emit(Op::Iota { axis: shape.axis(axis)? }, &[]).result(shape)
        })
    }

    /// 0, 1, 2, ... along one axis, given as a size or as a name and a size.
    #[doc = example!(Tensor::arange(("position", 4), DType::F32) => "[0, 1, 2, 3]")]
    #[track_caller]
    pub fn arange(dim: impl Into<Dim>, dtype: DType) -> Tensor {
        op("arange", &[], || Ok(Tensor::iota(Shape::new(dtype, [dim]), 0)))
    }

    /// Evenly spaced floats from `start` to `end`, both included.
    #[doc = example!(Tensor::linspace(5, 0.0, 1.0, DType::F32) => "[0, 0.25, 0.5, 0.75, 1]")]
    #[track_caller]
    pub fn linspace(dim: impl Into<Dim>, start: f64, end: f64, dtype: DType) -> Tensor {
        op("linspace", &[], || {
            Kind::Float.check(dtype)?;
            let shape = Shape::new(dtype, [dim]);
            if shape.varies() {
                let shares = Tensor::iota(shape.with_dtype(DType::F64), 0)
                    / (volume(shape.dims()) - 1).maximum(1);
                return Ok(((1.0 - shares) * start + shares * end).convert(dtype));
            }
            let fractions = (0..shape.len()).map(|i| i as f64 / (shape.len().max(2) - 1) as f64);
            Tensor::dense(&Array::from_scalars(
                shape.clone(),
                fractions.map(|t| start * (1.0 - t) + end * t),
            )?)
        })
    }

    /// Ones where the positions along the last two axes are equal, and zeros elsewhere.
    #[doc = example!(Tensor::eye(shape![2, 3; i32]) => "[[1, 0, 0], [0, 1, 0]]")]
    #[track_caller]
    pub fn eye(shape: Shape) -> Tensor {
        op("eye", &[], || {
            let position = |axis: i32| Tensor::iota(shape.with_dtype(DType::I32), axis);
            Ok(position(-2).eq(position(-1)).convert(shape.dtype()))
        })
    }

    pub(crate) fn splat(shape: Shape, value: impl Into<Scalar>) -> Result<Tensor, Fault> {
        Tensor::dense(&Array::from_scalars(Shape::scalar(shape.dtype()), [value])?)?
            .spread(&[], shape.dims())
    }

    fn dense(array: &Array) -> Result<Tensor, Fault> {
        let shape = array.shape();
        if shape.is_empty() {
            return Tensor::splat(shape.clone(), 0);
        }
        // MLIR's versions disagree on how elements narrower than a byte are packed in text.
        if shape.dtype().bits() < 8 {
            let bytes = Array::from_bytes(shape.with_dtype(DType::I8), array.bytes().clone())?;
            return Ok(Tensor::dense(&bytes)?.convert(shape.dtype()));
        }
        let constant = emit(Op::Constant(array.clone()), &[]).result(shape.clone())?;
        // The plugin folds `maximum` and `minimum` of two constants as it imports them, and loses NaN.
        let may_fold_to_nan = shape.dtype().is_float()
            && (shape.len() > 1 || array.scalars().any(|value| value.to_f64().is_nan()));
        Ok(if may_fold_to_nan { Tensor::barrier(constant) } else { constant })
    }
}
