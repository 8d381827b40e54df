//! Layers that only move elements.

use zmlc::{ops::Span, prelude::*};

use super::draw::{Draw, Named};

/// The elements of `x`, repeated or cut short to fill `sizes`.
pub fn fitted(draw: &mut Draw, x: Named, sizes: &[usize]) -> Named {
    if x.sizes() == sizes {
        return x;
    }
    let (have, wanted) = (x.shape().len(), sizes.iter().product::<usize>());
    let flat = match have == wanted {
        true => *x,
        false => x.flatten().repeat(0, wanted.div_ceil(have)).slice(0, ..wanted),
    };
    draw.define(flat.reshape(sizes.iter().copied()), format!("{x}, cycled"))
}

pub fn view(draw: &mut Draw, x: Named) -> Named {
    let (mut sizes, axis) = (x.sizes(), draw.rng.usize(..x.rank()));
    let size = sizes[axis];
    let (y, how) = match draw.rng.usize(..10) {
        0..3 => {
            let mut order: Vec<usize> = (0..x.rank()).collect();
            draw.rng.shuffle(&mut order);
            (x.transpose(&order[..]), format!("transpose({order:?})"))
        }
        3 if axis > 0 => {
            sizes[axis - 1] *= sizes.remove(axis);
            (x.reshape(sizes), "reshape()".into())
        }
        3 | 4 if x.rank() < 5 => {
            let part = draw
                .rng
                .choice((1..=size).filter(|&it| size.is_multiple_of(it)).collect::<Vec<_>>());
            sizes.splice(axis..=axis, part.into_iter().flat_map(|part| [part, size / part]));
            (x.reshape(sizes), "reshape()".into())
        }
        5 => {
            let (start, step) = (draw.rng.usize(..=size / 2), draw.rng.usize(1..3));
            let how = format!("slice({axis}, {start}.. by {step})");
            (x.slice(axis, Span::stepped(start.., step)), how)
        }
        6 => {
            let other = draw.operand(&sizes);
            (Tensor::concat([*x, *other], axis), format!("concat({other}, {axis})"))
        }
        7 => {
            let ([before, after], value) =
                ([(); 2].map(|()| draw.rng.isize(0..3)), draw.rng.u8(..2));
            (x.pad(axis, before, after, value), format!("pad({axis}, {before}, {after}, {value})"))
        }
        8 if x.rank() < 5 => (x.expand(axis as isize, 2), format!("expand({axis}, 2)")),
        _ => (x.reverse(axis), format!("reverse({axis})")),
    };
    draw.define(y, format!("{x}.{how}"))
}
