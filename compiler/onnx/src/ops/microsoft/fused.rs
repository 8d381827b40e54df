//! Products and convolutions with an activation, and the GELUs.

use zmlc_compiler::Tensor;

use crate::{
    call::Call,
    fault::{Result, ensure},
    ops::{
        Operator,
        activation::{Activation, swish},
        conv::conv,
        one,
        product::gemm,
        sizes::{biased, scaled},
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    one("BiasAdd", "", |n| n.first().map(|[x, bias, skip]| x + bias + skip)),
    one("BiasGelu", "", |n| n.first().map(|[x, bias]| (x + bias).gelu())),
    one("BiasSplitGelu", "", |n| {
        let [value, gate] = n.first().map(|[x, bias]| x + bias)?.chunk(-1);
        Ok(value * gate.gelu())
    }),
    one("FastGelu", "", |n| Ok(biased(n.input(0)?, n.optional(1)?).gelu_tanh())),
    one(
        "FusedConv",
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
        |n| {
            let parameters: Vec<f64> = n.or("activation_params", Vec::new())?;
            activated(
                n,
                biased(conv(n)?, n.optional(3)?),
                [0, 1].map(|at| parameters.get(at).copied()),
            )
        },
    ),
    one("FusedGemm", "activation activation_alpha activation_beta alpha beta transA transB", |n| {
        activated(n, gemm(n)?, [n.get("activation_alpha")?, n.get("activation_beta")?])
    }),
    one("FusedMatMul", "alpha transA transB transBatchA transBatchB", |n| {
        let a = arranged(n.input(0)?, n.flag("transBatchA")?, n.flag("transA")?)?;
        let b = arranged(n.input(1)?, n.flag("transBatchB")?, n.flag("transB")?)?;
        Ok(scaled(a.matmul(b), n.or("alpha", 1.0)?))
    }),
    one("Gelu", "", |n| Ok(n.input(0)?.gelu())),
    one("GemmFastGelu", "", |n| {
        Ok(biased(n.input(0)?.matmul(n.input(1)?), n.optional(2)?).gelu_tanh())
    }),
    one("QuickGelu", "alpha", |n| Ok(swish(n.input(0)?, n.or("alpha", 1.702)?))),
];

fn activated(n: &Call<'_, '_>, x: Tensor, [alpha, beta]: [Option<f64>; 2]) -> Result<Tensor> {
    Ok(match n.or("activation", "")? {
        "" => x,
        name => Activation::named(name, || alpha, || beta)?.apply(x),
    })
}

/// With `rows_first`, the rows come before the batch axes.
fn arranged(x: Tensor, rows_first: bool, is_transposed: bool) -> Result<Tensor> {
    ensure!(!rows_first || x.rank() > 2, "{x} has no batch axes");
    let x = if rows_first { x.move_axis(0, -2) } else { x };
    Ok(if is_transposed && x.rank() > 1 { x.swap_axes(-2, -1) } else { x })
}
