//! Branches and loops, whose bodies use weights and values from outside.

use std::cell::RefCell;

use zmlc::{ops::Convolution, prelude::*, runtime::weights::Storage};

use super::{
    draw::{Draw, Fill, Named},
    products,
    views::fitted,
};

const DEEPEST: usize = 2;

/// A layer or two on `x`, with a result of these sizes.
fn body(draw: &mut Draw, x: Named, sizes: &[usize]) -> Tensor {
    let y = (0..draw.rng.usize(1..3)).fold(x, |x, _| draw.layer(x));
    let y = fitted(draw, y, sizes);
    draw.note(format!("yield {y}"));
    *y
}

pub fn branch(draw: &mut Draw, x: Named) -> Named {
    if draw.depth == DEEPEST {
        return products::linear(draw, x);
    }
    let flag = draw.rng.usize(..2);
    let flag = draw.integer(flag);
    let shared = RefCell::new(&mut *draw);
    let arm = |heading| shared.borrow_mut().scoped(heading, |draw| body(draw, x, &x.sizes()));
    let y = cond(flag.gt(0), || arm(format!("if {flag} > 0")), || arm("else".into()));
    draw.define(y, "the branch's result".into())
}

pub fn repeat(draw: &mut Draw, x: Named) -> Named {
    if draw.depth == DEEPEST {
        return products::matmul(draw, x);
    }
    // XLA removes a loop that it knows to have one step or none.
    let count = draw.one_of(&[0, 1, 2, 2, 3]);
    let (limit, heading) = match draw.rng.bool() {
        true => (Tensor::new(count as i32), format!("{count} times")),
        false => (*draw.integer(count), "as many times as that input says".into()),
    };
    let step = |(index, state): (Tensor, Tensor)| {
        let next = draw.scoped(heading, |draw| {
            let state = draw.define(state, format!("the state, at first {x}"));
            body(draw, state, &x.sizes())
        });
        (index + 1, next.tanh())
    };
    let (_, y) = while_loop((Tensor::new(0), *x), |(index, _)| index.lt(limit), step);
    draw.define(y, "the last state, each being the tanh of what was yielded".into())
}

/// Scans over a stack of filters or of matrices.
pub fn stacked(draw: &mut Draw, x: Named) -> Named {
    if draw.depth == DEEPEST {
        return products::dot_general(draw, x);
    }
    let convolves = x.rank() == 4 && x.dim(1) <= 64;
    let layer = if convolves { vec![x.dim(1), x.dim(1), 3, 3] } else { vec![x.dim(-1); 2] };
    let fill = Fill::summing(layer[1..].iter().product());
    let sizes = [vec![draw.rng.usize(1..4)], layer].concat();
    let storage = Storage::Dense(draw.one_of(&[DType::F32, DType::F32, DType::BF16]));
    let stack = draw.stored(&sizes, fill, storage);
    let (last, all) = scan(*x, &*stack, 0, |state, &weight| {
        draw.scoped(format!("for each layer of {stack}"), |draw| {
            let state = draw.define(state, format!("the state, at first {x}"));
            let w = draw.name(weight.convert(DType::F32), "the layer".into());
            let y = if convolves {
                let y = state.conv(*w, &Convolution::new().pad(1));
                draw.define(y, format!("conv({state}, {w}), padded by 1"))
            } else if draw.rng.bool() {
                draw.define(state.matmul(*w), format!("{state}.matmul({w})"))
            } else {
                products::apply(draw, state, x.rank() - 1, w)
            };
            (body(draw, y, &x.sizes()).tanh(), *y)
        })
    });
    let how =
        "the last state, each being the tanh of what was yielded, plus the layers' mean result";
    draw.define(last + all.mean(0), how.into())
}
