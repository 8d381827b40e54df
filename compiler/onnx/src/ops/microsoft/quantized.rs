//! Operators on 8-bit integers that the standard lacks.

use crate::ops::sizes::number;
use zmlc_compiler::Tensor;
use zmlc_runtime::DType;

use crate::{
    call::Call,
    fault::{Result, ensure},
    ops::{
        Operator,
        integer::{multiply, quantized_conv, rescaled},
        many, one,
        pool::{average, global},
        quantize::{Scaling, dequantize, dynamic, plain, quantize},
        recurrent::lstm,
        sizes::{biased, dims, from},
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", "axis", dequantize),
    many(
        "DynamicQuantizeLSTM",
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
        |n| {
            // Its matrices are transposed, with a scale for each direction and perhaps each gate's output.
            let matrix = |index: usize, at: usize| -> Result<Tensor> {
                let (x, scaling) = (n.input(index)?, Scaling::at(n, at)?);
                let directions = number(dims::<3>(x)?[0])?;
                let per_direction =
                    |it: Tensor| it.reshape([directions, 1, it.shape().len() / directions.max(1)]);
                Ok(scaling.map(per_direction).dequantize(x).swap_axes(1, 2))
            };
            lstm(n, [n.input(0)?, matrix(1, 8)?, matrix(2, 10)?])
        },
    ),
    one("DynamicQuantizeMatMul", "", |n| {
        let (x, scaling) = dynamic(n.input(0)?);
        Ok(biased(product([x, n.input(1)?], [scaling, Scaling::at(n, 2)?])?, n.optional(4)?))
    }),
    one("MatMulIntegerToFloat", "", |n| {
        let [a, b, left, right] = n.first()?;
        let [left, right] = [(left, n.optional(4)?), (right, n.optional(5)?)]
            .map(|(scale, zero)| Scaling { scale, zero }.map(plain));
        Ok(biased(product([a, b], [left, right])?.convert(left.scale.dtype()), n.optional(6)?))
    }),
    one("QGemm", "alpha transA transB", |n| {
        let turned = |index, name| -> Result<Tensor> {
            Ok(if n.flag(name)? { n.input(index)?.swap_axes(0, 1) } else { n.input(index)? })
        };
        let (operands, scalings) = (
            [turned(0, "transA")?, turned(3, "transB")?],
            [Scaling::at(n, 1)?, Scaling::at(n, 4)?],
        );
        let sums = biased(multiply(operands, scalings.map(|it| it.zero))?, n.optional(6)?);
        let y = rescaled(sums, scalings) * n.or("alpha", 1.0f64)?;
        if n.has(7) { output(n, 7, y) } else { Ok(y) }
    }),
    one("QLinearAdd", "", |n| output(n, 6, floats(n, 0)? + floats(n, 3)?)),
    one(
        "QLinearAveragePool",
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        |n| output(n, 3, channels_first(n, floats(n, 0)?, |x| average(n, x))?),
    ),
    one("QLinearConcat", "axis", |n| {
        let parts = (2..n.inputs.len().max(3))
            .step_by(3)
            .map(|index| floats(n, index))
            .collect::<Result<Vec<_>>>()?;
        Ok(Scaling::at(n, 0)?.quantize(Tensor::concat(parts, n.need::<i64>("axis")?), DType::U8))
    }),
    one("QLinearConv", "auto_pad channels_last dilations group kernel_shape pads strides", |n| {
        channels_first(n, n.input(0)?, |x| quantized_conv(n, x))
    }),
    one("QLinearGlobalAveragePool", "channels_last", |n| {
        output(n, 3, channels_first(n, floats(n, 0)?, |x| global(x, |x, axes| x.mean(axes)))?)
    }),
    one("QLinearLeakyRelu", "alpha", |n| {
        output(n, 3, floats(n, 0)?.leaky_relu(n.or("alpha", 0.01)?))
    }),
    one("QLinearMul", "", |n| output(n, 6, floats(n, 0)? * floats(n, 3)?)),
    one("QLinearSigmoid", "", |n| output(n, 3, floats(n, 0)?.sigmoid())),
    one("QLinearSoftmax", "axis opset", |n| {
        let x = floats(n, 0)?;
        let axis = n.axis(-1, x.rank())?;
        output(
            n,
            3,
            x.softmax(if n.need::<i64>("opset")? < 13 { from(axis, x) } else { vec![axis] }),
        )
    }),
    one("QLinearWhere", "", |n| {
        Ok(Scaling::at(n, 7)?.quantize(n.input(0)?.select(floats(n, 1)?, floats(n, 4)?), DType::U8))
    }),
    one("QuantizeLinear", "axis", quantize),
];

/// The input at `index`, by the scale and zero point that follow it.
fn floats(n: &Call<'_, '_>, index: usize) -> Result<Tensor> {
    let scaling = Scaling::at(n, index + 1)?;
    ensure!(scaling.scale.rank() == 0, "input {index} must have one scale");
    Ok(scaling.dequantize(n.input(index)?))
}

/// `y` by the scale at `index`.
fn output(n: &Call<'_, '_>, index: usize, y: Tensor) -> Result<Tensor> {
    Ok(Scaling::at(n, index)?.quantize(y, n.shape(0)?.dtype()))
}

fn product(operands: [Tensor; 2], scalings: [Scaling; 2]) -> Result<Tensor> {
    Ok(rescaled(
        multiply(operands, scalings.map(|it| it.zero))?,
        [scalings[0].along(0, 2), scalings[1]],
    ))
}

fn channels_first(
    n: &Call<'_, '_>,
    x: Tensor,
    f: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if n.flag("channels_last")? { Ok(f(x.move_axis(-1, 1))?.move_axis(1, -1)) } else { f(x) }
}
