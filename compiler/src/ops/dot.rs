//! Products that contract axes.

use super::{
    Axes,
    align::common_axes,
    axes::{label, pick},
    kinds::{Kind, same_dtype},
    sizes::agreed,
};
use zmlc_runtime::{Axis, DType, Dim, Shape};

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::others,
    ir::{self, Op},
    trace::{node::emit, site::op},
};

/// How exactly floats are multiplied.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The fastest. An accelerator may round f32 operands to TF32 or bf16. The CPU rounds only what
    /// it multiplies by a quantized weight, to 8 bits.
    #[default]
    Default,
    /// Between the other two.
    High,
    /// The dtype's full precision.
    Highest,
}

impl Precision {
    pub(crate) fn recorded(self) -> ir::Precision {
        match self {
            Self::Default => ir::Precision::Default,
            Self::High => ir::Precision::High,
            Self::Highest => ir::Precision::Highest,
        }
    }
}

/// The axes and options of [`Tensor::dot_general`].
#[derive(Debug, Clone, Default)]
pub struct Dot<'a> {
    contract: Vec<(Axis<'a>, Axis<'a>)>,
    batch: Vec<(Axis<'a>, Axis<'a>)>,
    precision: Precision,
    accumulate: Option<DType>,
}

impl<'a> Dot<'a> {
    /// Contracts nothing yet, which is an outer product.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sums over an axis of the left operand paired with one of the right.
    pub fn contract(mut self, left: impl Into<Axis<'a>>, right: impl Into<Axis<'a>>) -> Self {
        self.contract.push((left.into(), right.into()));
        self
    }

    /// Pairs two axes as a batch axis. Axes with the same name on both sides are paired anyway.
    pub fn batch(mut self, left: impl Into<Axis<'a>>, right: impl Into<Axis<'a>>) -> Self {
        self.batch.push((left.into(), right.into()));
        self
    }

    /// Sets the precision.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Accumulates in this dtype, which the result then has: `i32` for `i8` operands, say.
    pub fn accumulate(mut self, dtype: DType) -> Self {
        self.accumulate = Some(dtype);
        self
    }
}

/// The dtype of a product of `operand`s that is asked to accumulate in `wanted`.
pub(crate) fn accumulator(operand: DType, wanted: Option<DType>) -> Result<DType, Fault> {
    Kind::Number.check(operand)?;
    let wanted = wanted.unwrap_or(operand);
    let family = |dtype: DType| (dtype.is_float(), dtype.is_complex(), dtype.is_integer());
    let keeps_sign = !operand.is_signed_integer() || wanted.is_signed_integer();
    let holds = family(operand) == family(wanted)
        && keeps_sign
        && (wanted == operand || wanted.bits() > operand.bits());
    ensure!(
        holds,
        "{operand} cannot accumulate in {wanted}\nchoose a wider dtype of the same kind"
    );
    Ok(wanted)
}

impl Tensor {
    /// Multiplies and sums over `axes`, which both operands have.
    ///
    /// Other axes with a name on both sides are batch axes. The result has those, then the left's
    /// remaining axes, then the right's.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).named(["out", "d"]).dot(Tensor::new([10, 1]).named(["d"]), "d") => "[12, 34]")]
    #[track_caller]
    pub fn dot<'a>(self, right: Tensor, axes: impl Into<Axes<'a>>) -> Tensor {
        op("dot", &[self, right], || {
            let axes = axes.into();
            let (ours, theirs) = (axes.resolve(self.shape)?, axes.resolve(right.shape)?);
            ensure!(ours.len() == theirs.len(), "the operands have different numbers of axes");
            Ok(self.dot_general(
                right,
                ours.into_iter().zip(theirs).fold(Dot::new(), |dot, (l, r)| dot.contract(l, r)),
            ))
        })
    }

    /// [`dot`](Tensor::dot) with axes paired explicitly, a precision and an accumulation type.
    #[doc = example!(Tensor::new([[100i8, 100]]).dot_general(Tensor::new([[2i8], [3]]), Dot::new().contract(1, 0).accumulate(DType::I32)) => "[[500]]")]
    #[track_caller]
    pub fn dot_general(self, right: Tensor, dot: Dot<'_>) -> Tensor {
        op("dot_general", &[self, right], || {
            same_dtype(&[self, right])?;
            let dtype = accumulator(self.dtype(), dot.accumulate)?;
            let (left_axes, right_axes): (Vec<_>, Vec<_>) =
                dot.contract.iter().chain(&dot.batch).copied().unzip();
            let mut ours = Axes::from(left_axes).resolve(self.shape)?;
            let mut theirs = Axes::from(right_axes).resolve(right.shape)?;
            for axis in others(self.shape, &ours) {
                let twin =
                    self.shape.dims()[axis].name().and_then(|name| right.shape.position(name));
                if let Some(twin) = twin.filter(|twin| !theirs.contains(twin)) {
                    ours.push(axis);
                    theirs.push(twin);
                }
            }
            for (&l, &r) in ours.iter().zip(&theirs) {
                let (left, right) = (self.size(l), right.size(r));
                agreed(left, right, || {
                    format!(
                        "axis {} is {left} on the left but {right} on the right",
                        label(self.shape, l)
                    )
                })?;
            }

            let ((left_sum, left_batch), (right_sum, right_batch)) =
                (ours.split_at(dot.contract.len()), theirs.split_at(dot.contract.len()));
            let dims = [
                pick(self.shape, left_batch),
                pick(self.shape, &others(self.shape, &ours)),
                pick(right.shape, &others(right.shape, &theirs)),
            ];
            let numbers = ir::Dot {
                batch: [left_batch, right_batch].map(Vec::from),
                summed: [left_sum, right_sum].map(Vec::from),
                precision: dot.precision.recorded(),
            };
            // cuBLAS sums in f64 only what is given to it in f64.
            let widened =
                |it: Tensor| if dtype.real() == DType::F64 { it.convert(dtype) } else { it };
            let operands = [self.decoded(), right.decoded()].map(widened);
            emit(Op::Dot(numbers), &operands).result(Shape::new(dtype, dims.concat()))
        })
    }

    /// NumPy's matrix product, by position: the last two axes are the matrices, a lone axis is a
    /// vector, and leading axes broadcast. The result keeps the names that do not clash.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).matmul(Tensor::new([[1], [1]])) => "[[3], [7]]")]
    #[track_caller]
    pub fn matmul(self, right: Tensor) -> Tensor {
        op("matmul", &[self, right], || {
            ensure!(self.rank() > 0 && right.rank() > 0, "both operands need at least one axis");
            let inner = right.rank().saturating_sub(2);
            let (product, mut dims) = if self.rank() == 1 || right.rank() <= 2 {
                let dims = [
                    &self.shape.dims()[..self.rank() - 1],
                    &pick(right.shape, &others(right.shape, &[inner])),
                ]
                .concat();
                (self.unnamed().dot_general(right.unnamed(), Dot::new().contract(-1, inner)), dims)
            } else {
                let ([left, right], batch) = share_batch([self, right], 2)?;
                let dot = (0..batch.len())
                    .fold(Dot::new().contract(-1, -2), |dot, axis| dot.batch(axis, axis));
                let dims = [
                    batch,
                    pick(left.shape, &[left.rank() - 2]),
                    pick(right.shape, &[right.rank() - 1]),
                ]
                .concat();
                (left.unnamed().dot_general(right.unnamed(), dot), dims)
            };
            for axis in 0..dims.len() {
                if dims[..axis].iter().any(|earlier| earlier.name() == dims[axis].name()) {
                    dims[axis] = dims[axis].with_name(None);
                }
            }
            Ok(product.reshape(dims))
        })
    }

    /// Every product of an element of `self` with one of `right`. Axes with the same name are shared.
    #[doc = example!(Tensor::new([1, 2]).outer(Tensor::new([1, 10])) => "[[1, 10], [2, 20]]")]
    #[track_caller]
    pub fn outer(self, right: Tensor) -> Tensor {
        op("outer", &[self, right], || {
            Ok(self.dot_general(right, Dot::new().precision(Precision::Highest)))
        })
    }
}

/// Broadcasts all but the last `kept` axes of two tensors against each other. Also gives those axes.
pub(crate) fn share_batch(
    tensors: [Tensor; 2],
    kept: usize,
) -> Result<([Tensor; 2], Vec<Dim>), Fault> {
    let leading =
        |tensor: Tensor| Shape::new(tensor.dtype(), &tensor.shape.dims()[..tensor.rank() - kept]);
    let (batch, mappings) = common_axes(&tensors.map(leading).each_ref())?;
    let mut shared = tensors;
    for (tensor, mut mapping) in shared.iter_mut().zip(mappings) {
        mapping.extend(batch.len()..batch.len() + kept);
        *tensor = tensor
            .spread(&mapping, &[&batch, &tensor.shape.dims()[tensor.rank() - kept..]].concat())?;
    }
    Ok((shared, batch))
}
