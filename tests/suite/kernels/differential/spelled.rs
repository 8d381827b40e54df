//! Layers that are spelled out in plain ops, and near misses of them.

use zmlc::prelude::*;

use super::{
    super::spelled::{ACTIVATIONS, ATTENTIONS, Heads, NORMS, ROPES},
    draw::{Draw, Fill, Named},
    products::project,
    views::fitted,
};

/// An entry of the table, and the words for it.
fn pick<T: Copy>(draw: &mut Draw, table: &[(&str, T)], name: &str) -> (T, String) {
    let at = draw.rng.usize(..table.len());
    (table[at].1, format!("{name}[{at}]"))
}

pub fn activation(draw: &mut Draw, x: Named) -> Named {
    let (function, name) = pick(draw, &ACTIVATIONS, "ACTIVATIONS");
    draw.define(function(*x), format!("{name}({x})"))
}

pub fn norm(draw: &mut Draw, x: Named) -> Named {
    let axis = if draw.one_in(3) { draw.rng.usize(..x.rank()) } else { x.rank() - 1 };
    // A sample's variance needs two.
    if x.dim(axis) == 1 {
        return activation(draw, x);
    }
    let (function, name) = pick(draw, &NORMS, "NORMS");
    let [w, b] = [(); 2].map(|()| draw.weight(&[x.dim(axis)], Fill::UNIT));
    // With small values, a variance that is taken in one pass rounds little.
    let turned = x.tanh().swap_axes(axis, -1);
    let y = function(turned, w.convert(DType::F32), b.convert(DType::F32)).swap_axes(axis, -1);
    draw.define(y, format!("{name}(tanh({x}), {w}, {b}) along {axis}"))
}

pub fn attention(draw: &mut Draw, x: Named) -> Named {
    let (batch, shared, width) =
        (draw.rng.usize(1..3), draw.rng.usize(1..3), draw.one_of(&[2, 8, 18]));
    let (heads, len) = (shared * draw.rng.usize(1..4), draw.one_of(&[1, 2, 5, 19]));
    let tokens = fitted(draw, x, &[batch, len, x.dim(-1)]);
    let [mut q, mut k, v] = [heads, shared, shared].map(|heads| {
        let y = project(draw, tokens, heads * width);
        let split = y.reshape([batch, len, heads, width]).swap_axes(1, 2);
        draw.define(split, format!("{y}, in {heads} heads"))
    });
    if draw.rng.bool() {
        let (function, name) = pick(draw, &ROPES, "ROPES");
        let sizes = [draw.one_of(&[1, batch]), 1, len, width / 2];
        let angles = draw.input(&sizes, Fill::UNIT, DType::F32);
        [q, k] =
            [q, k].map(|x| draw.define(function(*x, *angles), format!("{name}({x}, {angles})")));
    }
    let sizes = [[batch, 1, 1, len], [1, heads, len, len], [batch, 1, len, len], [1, 1, len, len]];
    let sizes = draw.one_of(&sizes);
    let bias = draw.input(&sizes, Fill::UNIT, DType::F32);
    // Every query sees the first key, so that no result is NaN.
    let seen = Tensor::iota(bias.shape().with_dtype(DType::I32), -1).eq(0).select(0.5, *bias);
    // The last is not continuous.
    let (function, name) = pick(draw, &ATTENTIONS[..ATTENTIONS.len() - 1], "ATTENTIONS");
    let y = function(Heads { q: *q, k: *k, v: *v, bias: seen });
    draw.define(y, format!("{name}({q}, {k}, {v}, {bias})"))
}
