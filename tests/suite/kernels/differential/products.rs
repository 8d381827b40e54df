//! Layers that multiply matrices.

use zmlc::{
    nn::{Linear, RmsNorm},
    ops::{Dot, Precision},
    prelude::*,
    runtime::{shapes::Quantization, weights::Storage},
};

use super::{
    draw::{Draw, F32, Fill, MOST, Named},
    pointwise::{self, finish},
    views::fitted,
};

/// A size for a new axis of a result that has `others` elements without it.
pub fn outputs(draw: &mut Draw, others: usize) -> usize {
    draw.size().min((2 * MOST / others).max(1))
}

pub fn apply(draw: &mut Draw, x: Named, axis: usize, weight: Named) -> Named {
    let (bias, plus) = pointwise::bias(draw, weight.dim(0));
    let y = Linear::new(*weight, bias).forward_along(*x, axis);
    draw.define(y, format!("linear({x}, {weight}){plus} along {axis}"))
}

pub fn project(draw: &mut Draw, x: Named, outputs: usize) -> Named {
    let weight = draw.weight(&[outputs, x.dim(-1)], Fill::summing(x.dim(-1)));
    apply(draw, x, x.rank() - 1, weight)
}

pub fn linear(draw: &mut Draw, x: Named) -> Named {
    let axis = if draw.one_in(5) { draw.rng.usize(..x.rank()) } else { x.rank() - 1 };
    let inputs = x.dim(axis);
    let rows = if draw.one_in(3) { inputs } else { outputs(draw, x.shape().len() / inputs) };
    let weight = draw.factor(&[rows, inputs], inputs);
    let mut y = apply(draw, x, axis, weight);
    if draw.one_in(5) {
        let other = draw.operand(&x.sizes());
        let tied = apply(draw, other, axis, weight);
        y = draw.define(*y + *tied, format!("{y} + {tied}"));
    }
    let batch_norms = usize::from(draw.one_in(8));
    finish(draw, y, axis, batch_norms)
}

/// A transformer's feed-forward block.
pub fn gated(draw: &mut Draw, x: Named) -> Named {
    let (inputs, last) = (x.dim(-1), x.rank() - 1);
    let sizes = [outputs(draw, x.shape().len() / inputs), inputs];
    let storage = Storage::Dense(draw.one_of(&[DType::F32, DType::F16, DType::BF16]));
    let normed = pointwise::norm(draw, x);
    let [gate, up] = [(); 2].map(|()| {
        let weight = draw.stored(&sizes, Fill::summing(inputs), storage);
        apply(draw, normed, last, weight)
    });
    let gate = pointwise::activation(draw, gate);
    let hidden = draw.define(*gate * *up, format!("{gate} * {up}"));
    let y = project(draw, hidden, inputs);
    draw.define(*x + *y, format!("{x} + {y}"))
}

/// Enough small weights that they travel as one argument.
pub fn crowd(draw: &mut Draw, x: Named) -> Named {
    let rows = draw.few();
    let x = fitted(draw, x, &[rows, 16]);
    let mut sum = *x;
    for _ in 0..300 {
        let weight = draw.stored(&[16, 16], Fill::summing(16 * 300), F32);
        let bias = draw.stored(&[16], Fill::summing(300), F32);
        sum += Linear::new(*weight, Some(*bias)).forward(*x).relu();
    }
    draw.define(sum, format!("{x} + the sum of relu(linear({x})) with those weights"))
}

/// A product that rounds its input or its result, on values for which that is exact.
pub fn rounded(draw: &mut Draw, x: Named) -> Named {
    let (last, depth) = (x.rank() - 1, draw.one_of(&[32, 64, 96]));
    let (mut sizes, rows) = (x.sizes(), x.dim(-1));
    sizes[last] = depth;
    let y = if draw.one_in(3) {
        // Sums of up to 256 such terms fit the 8 bits of a bf16.
        let dtype = draw.one_of(&[DType::F16, DType::BF16]);
        let input = draw.input(&sizes, Fill::Signs(1.0), dtype);
        let weight = draw.stored(&[depth, rows], Fill::Signs(0.125), Storage::Dense(dtype));
        let right = if draw.rng.bool() {
            weight
        } else {
            draw.input(&[depth, rows], Fill::Signs(0.125), dtype)
        };
        draw.define(input.matmul(*right).convert(DType::F32), format!("{input}.matmul({right})"))
    } else {
        let mut input = draw.input(&sizes, Fill::Signs(0.75), DType::F32);
        if draw.one_in(3) {
            let scale = draw.stored(&[depth], Fill::Signs(0.5), F32);
            let normed = RmsNorm::new(*scale).forward(*input);
            input = draw.define(normed, format!("rms_norm({input}, {scale})"));
        }
        let storage = Storage::Blocks(draw.one_of(&[Quantization::Q4_0, Quantization::Q8_0]));
        let weight = draw.stored(&[rows, depth], Fill::summing(depth), storage);
        apply(draw, input, last, weight)
    };
    let y = if draw.rng.bool() { pointwise::activation(draw, y) } else { y };
    draw.define(*y + *x, format!("{y} + {x}"))
}

/// The other operand of a product whose sums have `depth` terms.
fn partner(draw: &mut Draw, sizes: &[usize], depth: usize) -> Named {
    if draw.one_in(3) {
        let (value, scale) = (draw.operand(sizes), (depth as f64).sqrt().recip());
        return draw.name(value.tanh() * scale, format!("tanh({value}) * {scale}"));
    }
    let factor = draw.factor(sizes, depth);
    match factor.dtype() {
        DType::F32 => factor,
        _ => draw.name(factor.convert(DType::F32), format!("{factor}.convert()")),
    }
}

pub fn matmul(draw: &mut Draw, x: Named) -> Named {
    let on_left = !draw.one_in(3);
    let depth = if on_left || x.rank() == 1 { x.dim(-1) } else { x.dim(-2) };
    let free = outputs(draw, x.shape().len() / depth);
    let matrix = if on_left { [depth, free] } else { [free, depth] };
    let sizes = match draw.rng.usize(..6) {
        0 if x.rank() > 1 => vec![depth],
        1 | 2 if x.rank() > 2 => {
            let first = draw.rng.usize(..x.rank() - 2);
            let batch = &x.sizes()[first..x.rank() - 2];
            let within = batch.iter().product::<usize>() * depth * free <= 4 * MOST;
            [if within { batch } else { &[] }, &matrix].concat()
        }
        _ => matrix.into(),
    };
    let other = partner(draw, &sizes, depth);
    let [a, b] = if on_left { [x, other] } else { [other, x] };
    let mut y = draw.define(a.matmul(*b), format!("{a}.matmul({b})"));
    if draw.rng.bool() {
        let bias = draw.stored(&[y.dim(-1)], Fill::UNIT, F32);
        y = draw.define(*y + *bias, format!("{y} + {bias}"));
    }
    finish(draw, y, y.rank() - 1, 0)
}

/// Each axis of `x` is summed, paired or left alone, and the other operand has its own in any order.
pub fn dot_general(draw: &mut Draw, x: Named) -> Named {
    let mut ours: Vec<usize> = (0..x.rank()).collect();
    draw.rng.shuffle(&mut ours);
    let summed = draw.rng.usize(1..=x.rank().min(2));
    ours.truncate(draw.rng.usize(summed..=x.rank()));
    let mut sizes: Vec<usize> = ours.iter().map(|&axis| x.dim(axis)).collect();
    let depth: usize = sizes[..summed].iter().product();
    let mut others = (x.shape().len() / depth).max(sizes.iter().product());
    let least = usize::from(summed == x.rank());
    for _ in 0..draw.rng.usize(least..=if x.rank() < 5 { 2 } else { 1 }) {
        let size = outputs(draw, others);
        sizes.push(size);
        others *= size;
    }
    let mut theirs: Vec<usize> = (0..sizes.len()).collect();
    draw.rng.shuffle(&mut theirs);
    let mut placed = sizes.clone();
    theirs.iter().zip(sizes).for_each(|(&axis, size)| placed[axis] = size);
    theirs.truncate(ours.len());

    let mut sides = [(x, ours), (partner(draw, &placed, depth), theirs)];
    draw.rng.shuffle(&mut sides);
    let [(a, left), (b, right)] = sides;
    let precision = if draw.one_in(6) { Precision::Highest } else { Precision::Default };
    let pairs: Vec<(usize, usize)> = left.into_iter().zip(right).collect();
    let (contracted, batch) = pairs.split_at(summed);
    let dot = contracted.iter().fold(Dot::new(), |dot, &(l, r)| dot.contract(l, r));
    let dot = batch.iter().fold(dot, |dot, &(l, r)| dot.batch(l, r)).precision(precision);
    let how =
        format!("{a}.dot_general({b}), summing {contracted:?}, pairing {batch:?}, {precision:?}");
    let y = draw.define(a.dot_general(*b, dot), how);
    finish(draw, y, y.rank() - 1, 0)
}
