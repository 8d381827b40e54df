//! Products and convolutions of 8-bit integers.

use super::sizes::number;
use super::sizes::numbers;
use zmlc_compiler::{Tensor, ops::Precision};
use zmlc_runtime::DType;

use super::{
    Operator,
    conv::{CONV, options},
    one,
    quantize::{Scaling, centred, plain, widened_weight},
    sizes::{along, biased, divided, image, product, regrouped},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

/// An f32 holds every integer up to this.
const EXACT: usize = 1 << 24;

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
    operands.into_iter().try_for_each(check)?;
    let rows = zeros[0].map(|zero| if zero.rank() == 1 { zero.unsqueeze(1) } else { zero });
    Ok(operands[0].matmul_integer(operands[1], [rows, zeros[1]]))
}

fn check(x: Tensor) -> Result<()> {
    ensure!(matches!(x.dtype(), DType::I8 | DType::U8), "it takes 8-bit integers, not {x}");
    Ok(())
}

/// The input and the filter of a convolution, each less its zero point, as f32.
fn centred_both([x, filter]: [Tensor; 2], zeros: [Option<Tensor>; 2]) -> Result<[Tensor; 2]> {
    check(x).and(check(filter))?;
    Ok([centred(x, zeros[0]), centred(filter, zeros[1].map(|zero| along(zero, 0, filter.rank())))])
}

/// Only floats have fast convolutions, so unless the result is only cast to f32, each sum is cut into parts that floats hold exactly.
fn convolve(n: &Call<'_, '_>, operands: [Tensor; 2], zeros: [Option<Tensor>; 2]) -> Result<Tensor> {
    let [x, filter] = centred_both(operands, zeros)?;
    let ((x, options), (_, channels, taps)) = (options(n, x, filter)?, image(filter)?);
    if n.node.outputs.iter().all(|name| n.scope.widened.contains(&**name)) {
        return Ok(x.conv(filter, &options.precision(Precision::Highest)));
    }
    let channels = number(channels)?;
    let (groups, taps) = (n.positive("group", Some(1))?, product(&numbers(&taps)?));
    // A long filter meets the input one hexadecimal digit at a time.
    let (digits, largest) = match taps <= EXACT / (255 * 255) {
        true => (vec![(x, 1)], 255),
        false => (vec![((x / 16).floor(), 16), (x - (x / 16).floor() * 16, 1)], 16),
    };
    let step = EXACT / (largest * 255) / taps.max(1);
    if step == 0 || channels == 0 || divided(x.dim(1), groups, "groups")? != channels {
        return Ok(x.convert(DType::I32).conv(filter.convert(DType::I32), &options));
    }
    let options = options.precision(Precision::Highest);
    let part = |(x, weight): (Tensor, i32), start: usize| {
        let span = start..channels.min(start + step);
        let x = regrouped(x, 1, 1, &[groups, channels]).slice(2, span.clone());
        let sums = regrouped(x, 1, 2, &[groups * span.len()]).conv(filter.slice(1, span), &options);
        sums.round().convert(DType::I32) * weight
    };
    let parts =
        digits.iter().flat_map(|&digit| (0..channels).step_by(step).map(move |at| (digit, at)));
    Ok(parts.map(|(digit, at)| part(digit, at)).reduce(|a, b| a + b).expect("there is a channel"))
}

/// `x` stands for the first input, with its channels first.
pub(super) fn quantized_conv(n: &Call<'_, '_>, x: Tensor) -> Result<Tensor> {
    let (input, weights) = (Scaling::at(n, 1)?, Scaling::at(n, 4)?);
    let [wide, filter] = centred_both([x, n.input(3)?], [input.zero, weights.zero])?;
    let bias = widened_weight(n, 8)?.or(n.optional(8)?).map(|bias| along(bias, 1, x.rank()));
    let (wide, options) = options(n, wide, filter)?;
    let sums = biased(wide.conv(filter, &options), bias);
    Ok(Scaling::at(n, 6)?.quantize(rescaled(sums, [input, weights.along(1, x.rank())]), x.dtype()))
}

/// The f32 values of sums of products of integers with these scalings.
pub(super) fn rescaled(sums: Tensor, [left, right]: [Scaling; 2]) -> Tensor {
    sums.convert(DType::F32) * (left.scale.convert(DType::F32) * right.scale.convert(DType::F32))
}
