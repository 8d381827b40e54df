//! Layers that keep their input's sizes, and that kernels fuse.

use zmlc::{
    nn::{BatchNorm, LayerNorm, RmsNorm},
    prelude::*,
};

use super::{
    super::ACTIVATIONS,
    draw::{Draw, Fill, Named},
};

/// Large enough that a norm does not magnify the errors of nearly equal values.
const EPS: f64 = 0.25;

pub fn activation(draw: &mut Draw, x: Named) -> Named {
    let (name, function) = draw.one_of(&ACTIVATIONS);
    draw.define(function(*x), format!("{name}({x})"))
}

fn residual(draw: &mut Draw, x: Named) -> Named {
    let mut pair = [x, draw.operand(&x.sizes())];
    draw.rng.shuffle(&mut pair);
    let [a, b] = pair;
    draw.define(*a + *b, format!("{a} + {b}"))
}

pub fn combine(draw: &mut Draw, x: Named) -> Named {
    let other = draw.operand(&x.sizes());
    match draw.rng.usize(..3) {
        0 => draw.define(*x * other.sigmoid(), format!("{x} * sigmoid({other})")),
        1 => draw.define(*x - *other, format!("{x} - {other}")),
        _ => draw.define(x.maximum(*other), format!("maximum({x}, {other})")),
    }
}

pub fn norm(draw: &mut Draw, x: Named) -> Named {
    let axis = if draw.one_in(5) { draw.rng.usize(..x.rank()) } else { x.rank() - 1 };
    let scale = draw.weight(&[x.dim(axis)], Fill::UNIT);
    if draw.rng.bool() {
        let y = RmsNorm::new(*scale).with_eps(EPS).forward_along(*x, axis);
        return draw.define(y, format!("rms_norm({x}, {scale}) along {axis}"));
    }
    let (shift, plus) = bias(draw, x.dim(axis));
    let y = LayerNorm::new(*scale, shift).with_eps(EPS).forward_along(*x, axis);
    draw.define(y, format!("layer_norm({x}, {scale}){plus} along {axis}"))
}

/// A bias or none, and the words for it.
pub fn bias(draw: &mut Draw, size: usize) -> (Option<Tensor>, String) {
    let bias = draw.rng.bool().then(|| draw.weight(&[size], Fill::UNIT));
    (bias.map(|bias| *bias), bias.map(|bias| format!(" + {bias}")).unwrap_or_default())
}

fn batch_norm(draw: &mut Draw, x: Named, axis: usize) -> Named {
    let size = x.dim(axis);
    let [mean, scale] = [(); 2].map(|()| draw.weight(&[size], Fill::UNIT));
    let variance = draw.weight(&[size], Fill::Between(0.25, 1.0));
    let (shift, plus) = bias(draw, size);
    let y = BatchNorm::new(*mean, *variance, Some(*scale), shift).forward(*x, axis);
    draw.define(y, format!("batch_norm({x}, {mean}, {variance}) * {scale}{plus} along {axis}"))
}

/// Arithmetic with one number, or with one for each position of an axis.
fn affine(draw: &mut Draw, x: Named, usual: usize) -> Named {
    let axis = if draw.one_in(4) { draw.rng.usize(..x.rank()) } else { usual };
    let (mut sizes, fill) = (vec![1; x.rank() - axis], Fill::Between(0.75, 1.25));
    sizes[0] = if draw.one_in(4) { 1 } else { x.dim(axis) };
    let by = match draw.rng.usize(..4) {
        0 => draw.name(Tensor::new(0.75f32), "0.75".into()),
        1 => draw.input(&sizes, fill, DType::F32),
        _ => draw.weight(&sizes, fill),
    };
    let wide = by.convert(DType::F32);
    let (y, how) = match draw.rng.usize(..5) {
        0 => (wide * *x, format!("{by} * {x}")),
        1 => (*x / wide, format!("{x} / {by}")),
        2 => (*x - wide, format!("{x} - {by}")),
        3 => (wide - *x, format!("{by} - {x}")),
        _ => (wide + *x, format!("{by} + {x}")),
    };
    draw.define(y, how)
}

/// Some of what follows a product or a convolution whose outputs lie along `axis`.
pub fn finish(draw: &mut Draw, mut x: Named, axis: usize, batch_norms: usize) -> Named {
    for _ in 0..batch_norms {
        x = batch_norm(draw, x, axis);
    }
    while draw.one_in(5) {
        x = affine(draw, x, axis);
    }
    if draw.one_in(4) {
        x = residual(draw, x);
    }
    if !draw.one_in(3) {
        x = activation(draw, x);
    }
    if draw.one_in(10) {
        x = affine(draw, x, axis);
    }
    if draw.one_in(4) {
        x = residual(draw, x);
    }
    x
}
