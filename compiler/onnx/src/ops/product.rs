//! Matrix products and determinants.

use zmlc_compiler::{Tensor, einsum, ops::Dot, scan};
use zmlc_runtime::{DType, Shape};

use super::{
    Operator,
    index::{look_up, within},
    one,
    sizes::{biased, dims, in_floats, positions, scaled},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("Det", "", determinant),
    one("Einsum", "equation", |n| Ok(einsum(n.need("equation")?, n.all()?))),
    one("Gemm", "alpha beta transA transB", gemm),
    one("GroupedMatMul", "transB", |n| {
        let [x, weights, groups] = n.first()?;
        dims::<2>(x).and(dims::<3>(weights)).and(dims::<2>(groups))?;
        let groups = within(n, groups, weights.dim(0))?;
        let dot = Dot::new().batch(0, 0).contract(1, if n.flag("transB")? { 3 } else { 2 });
        let bias = n.optional(3)?.map(|bias| look_up(bias, groups));
        Ok(biased(x.dot_general(weights.take(0, groups), dot), bias))
    }),
    one("MatMul", "", |n| n.first().map(|[a, b]| a.matmul(b))),
];

pub(super) fn gemm(n: &Call<'_, '_>) -> Result<Tensor> {
    let ([a, b], beta) = (n.first()?, n.or("beta", 1.0)?);
    dims::<2>(b)?;
    let summed = if n.flag("transA")? && a.rank() > 1 { -2 } else { -1 };
    let product = a.dot_general(b, Dot::new().contract(summed, usize::from(n.flag("transB")?)));
    let bias = n.optional(2)?.filter(|_| beta != 0.0).map(|bias| scaled(bias, beta));
    Ok(biased(scaled(product, n.or("alpha", 1.0)?), bias))
}

/// By elimination, with the largest pivot of each column.
fn determinant(n: &Call<'_, '_>) -> Result<Tensor> {
    let x = n.input(0)?;
    ensure!(x.rank() >= 2 && x.dim(-1) == x.dim(-2), "{x} is not a square matrix");
    let (rank, size) = (x.rank(), x.dim(-1));
    let ones = |x: Tensor| Tensor::ones(Shape::new(x.dtype(), x.shape().extents().take(rank - 2)));
    if size == 0 {
        return Ok(ones(x));
    }
    let eliminate = |(matrix, total): (Tensor, Tensor), &step: &Tensor| {
        let rows = positions(size, rank - 2, rank, DType::I32);
        let column = |matrix: Tensor| matrix.dynamic_slice(-1, step, 1);
        let best = rows.ge(step).select(column(matrix).abs(), -1).argmax(-2).unsqueeze(-1);
        let matrix =
            matrix.take_along(-2, rows.eq(step).select(best, rows.eq(best).select(step, rows)));
        let row = matrix.dynamic_slice(-2, step, 1);
        let pivot = column(row);
        let factors = (rows.gt(step) & pivot.ne(0)).select(column(matrix) / pivot, 0);
        let signed = best.eq(step).select(pivot, -pivot).squeeze([-2, -1]);
        ((matrix - factors * row, total * signed), ())
    };
    Ok(in_floats(x, |x| scan((x, ones(x)), &Tensor::arange(size, DType::I32), 0, eliminate).0.1))
}
