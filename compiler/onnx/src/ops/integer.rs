//! Products and convolutions of 8-bit integers.

use zmlc_compiler::{Tensor, ops::Dot};
use zmlc_runtime::DType;

use super::{
    Operator,
    conv::{CONV, options},
    one,
    quantize::{Scaling, plain},
    sizes::{along, biased, kept},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    one("ConvInteger", CONV, |n| {
        convolve(n, n.first()?, [n.optional(2)?.map(plain), n.optional(3)?.map(plain)])
    }),
    one("MatMulInteger", "", |n| {
        multiply(n.first()?, [n.optional(2)?.map(plain), n.optional(3)?.map(plain)])
    }),
    one("QLinearConv", CONV, |n| quantized_conv(n, n.input(0)?)),
    one("QLinearMatMul", "", |n| {
        let ([a, b], scalings) =
            ([n.input(0)?, n.input(3)?], [Scaling::at(n, 1)?, Scaling::at(n, 4)?]);
        let sums = multiply([a, b], scalings.map(|it| it.zero))?;
        Ok(Scaling::at(n, 6)?
            .quantize(rescaled(sums, [scalings[0].along(0, 2), scalings[1]]), a.dtype()))
    }),
];

/// The i32 matrix product of two 8-bit operands, each less its zero point. A vector of those has
/// one for each row on the left, and for each column on the right.
pub(super) fn multiply(operands: [Tensor; 2], zeros: [Option<Tensor>; 2]) -> Result<Tensor> {
    let zeros =
        [zeros[0].map(|zero| if zero.rank() == 1 { zero.unsqueeze(1) } else { zero }), zeros[1]];
    if operands[0].rank() < 2 || operands[1].rank() != 2 {
        return Ok(centred(operands[0], zeros[0])?.matmul(centred(operands[1], zeros[1])?));
    }
    // Devices multiply signed bytes fast, so the zero points are taken out of the sums afterwards.
    let [(a, a_zero), (b, b_zero)] =
        [signed(operands[0], zeros[0])?, signed(operands[1], zeros[1])?];
    let product = a.dot_general(b, Dot::new().contract(-1, 0).accumulate(DType::I32));
    let rows = kept(a.convert(DType::I32).sum(-1), a, &[a.rank() - 1]) - a_zero * a.dim(-1);
    Ok(product - a_zero * b.convert(DType::I32).sum(0) - rows * b_zero)
}

fn check(x: Tensor) -> Result<()> {
    ensure!(matches!(x.dtype(), DType::I8 | DType::U8), "it takes 8-bit integers, not {x}");
    Ok(())
}

fn centred(x: Tensor, zero: Option<Tensor>) -> Result<Tensor> {
    check(x)?;
    let x = x.convert(DType::I32);
    Ok(zero.map_or(x, |zero| x - zero.convert(DType::I32).broadcast_to(x.shape())))
}

/// The same differences from i8 values and an i32 zero point.
fn signed(x: Tensor, zero: Option<Tensor>) -> Result<(Tensor, Tensor)> {
    check(x)?;
    let zero = zero.map_or(Tensor::new(0), |zero| zero.convert(DType::I32));
    Ok(if x.dtype() == DType::U8 { ((x ^ 128).bitcast(DType::I8), zero - 128) } else { (x, zero) })
}

fn convolve(
    n: &Call<'_, '_>,
    [x, filter]: [Tensor; 2],
    zeros: [Option<Tensor>; 2],
) -> Result<Tensor> {
    let per_output = zeros[1].map(|zero| along(zero, 0, filter.rank()));
    Ok(centred(x, zeros[0])?.conv(centred(filter, per_output)?, &options(n, x, filter)?))
}

/// `x` stands for the first input, with its channels first.
pub(super) fn quantized_conv(n: &Call<'_, '_>, x: Tensor) -> Result<Tensor> {
    let (filter, input, weights) = (n.input(3)?, Scaling::at(n, 1)?, Scaling::at(n, 4)?);
    let bias = n.optional(8)?.map(|bias| along(bias, 1, x.rank()));
    let sums = biased(convolve(n, [x, filter], [input.zero, weights.zero])?, bias);
    Ok(Scaling::at(n, 6)?.quantize(rescaled(sums, [input, weights.along(1, x.rank())]), x.dtype()))
}

/// The f32 values of sums of products of integers with these scalings.
pub(super) fn rescaled(sums: Tensor, [left, right]: [Scaling; 2]) -> Tensor {
    sums.convert(DType::F32) * (left.scale.convert(DType::F32) * right.scale.convert(DType::F32))
}
