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

/// Some of what follows a product or a convolution whose outputs lie along `axis`.
pub fn finish(draw: &mut Draw, mut x: Named, axis: usize, batch_norms: usize) -> Named {
    for _ in 0..batch_norms {
        x = batch_norm(draw, x, axis);
    }
    if draw.one_in(4) {
        x = residual(draw, x);
    }
    if !draw.one_in(3) {
        x = activation(draw, x);
    }
    if draw.one_in(4) {
        x = residual(draw, x);
    }
    x
}
