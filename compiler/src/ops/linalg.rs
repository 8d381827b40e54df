//! Factorizations and solves, on matrices with any batch axes.

use super::{
    Axes,
    axes::spliced,
    dot::share_batch,
    kinds::{Kind, same_dtype},
};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::others,
    ir::{Op, Orientation},
    trace::{node::emit, site::op},
};

/// Which system [`Tensor::triangular_solve`] solves. The other half of the matrix is not read.
#[derive(Debug, Clone)]
pub struct Triangle<'a> {
    lower: bool,
    unit_diagonal: bool,
    right: bool,
    matrix: Orientation,
    axes: [Axes<'a>; 2],
}

impl<'a> Triangle<'a> {
    /// `a x = b` for a lower triangular `a`, with the matrices in the last two axes of each.
    pub fn lower() -> Self {
        Triangle {
            lower: true,
            unit_diagonal: false,
            right: false,
            matrix: Orientation::Plain,
            axes: [[-2, -1].into(), [-2, -1].into()],
        }
    }

    /// The same for an upper triangular `a`.
    pub fn upper() -> Self {
        Self { lower: false, ..Self::lower() }
    }

    /// Says where `a` and `b` have their rows and columns.
    pub fn axes(self, a: impl Into<Axes<'a>>, b: impl Into<Axes<'a>>) -> Self {
        Self { axes: [a.into(), b.into()], ..self }
    }

    /// Takes the diagonal of `a` to be ones.
    pub fn unit_diagonal(self) -> Self {
        Self { unit_diagonal: true, ..self }
    }

    /// Solves `x a = b` instead.
    pub fn right(self) -> Self {
        Self { right: true, ..self }
    }

    /// Uses the transpose of `a`.
    pub fn transposed(self) -> Self {
        Self { matrix: Orientation::Transposed, ..self }
    }

    /// Uses the conjugate transpose of `a`.
    pub fn adjoint(self) -> Self {
        Self { matrix: Orientation::Adjoint, ..self }
    }
}

impl Tensor {
    /// The tensor with two axes moved last, and the order that did so.
    fn matrices(self, axes: &Axes<'_>, square: bool) -> Result<(Tensor, Vec<usize>), Fault> {
        Kind::Inexact.check(self.dtype())?;
        let axes = axes.resolve(self.shape)?;
        ensure!(axes.len() == 2, "a matrix has two axes, rows and then columns");
        ensure!(!square || self.dim(axes[0]) == self.dim(axes[1]), "the matrix must be square");
        let order = [others(self.shape, &axes), axes].concat();
        Ok((self.permuted(&order)?, order))
    }

    /// The lower triangular `l` whose product with its conjugate transpose is the matrix in these two
    /// axes. Only the lower half is read. A matrix that is not positive definite gives NaN.
    #[doc = example!(Tensor::new([[4.0, 2.0], [2.0, 10.0]]).cholesky([0, 1]) => "[[2, 0], [1, 3]]")]
    #[track_caller]
    pub fn cholesky<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("cholesky", &[self], || {
            let (a, order) = self.matrices(&axes.into(), true)?;
            let factor = |a: Tensor| emit(Op::Cholesky, &[a]).result(a.shape.clone());
            if a.shape.is_empty() {
                Ok(self)
            } else {
                a.widened(factor)?.tril([-2, -1], 0).unpermuted(&order)
            }
        })
    }

    /// Solves a system whose matrix is this triangular tensor. Batch axes broadcast, and the result is laid out like `b`.
    #[doc = example!(Tensor::new([[2.0, 0.0], [1.0, 4.0]]).triangular_solve(Tensor::new([[2.0], [9.0]]), &Triangle::lower()) => "[[1], [2]]")]
    #[track_caller]
    pub fn triangular_solve(self, b: Tensor, system: &Triangle<'_>) -> Tensor {
        op("triangular_solve", &[self, b], || {
            same_dtype(&[self, b])?;
            let ((a, _), (b, order)) =
                (self.matrices(&system.axes[0], true)?, b.matrices(&system.axes[1], false)?);
            let (size, given) = (a.dim(-1), b.dim(if system.right { -1 } else { -2 }));
            ensure!(
                size == given,
                "the matrix is {size} by {size}, but the right-hand side has {given} equations"
            );
            let bare =
                a.relabelled(spliced(a.shape, a.rank() - 2..a.rank(), [size.into(), size.into()]));
            let ([full, a], _) = share_batch([b, bare], 2)?;
            let solve = |b: Tensor| {
                let &Triangle { lower, unit_diagonal, right, matrix, .. } = system;
                let solve = Op::TriangularSolve { left: !right, lower, unit_diagonal, matrix };
                emit(solve, &[a.convert(b.dtype()), b]).result(b.shape.clone())
            };
            let x = if full.shape.is_empty() { full } else { full.widened(solve)? };
            if x.rank() == order.len() { x.unpermuted(&order) } else { Ok(x) }
        })
    }
}
