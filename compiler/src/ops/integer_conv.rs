//! Convolutions of integers, which cuDNN refuses, as one product for each tap of the filter.

use zmlc_runtime::{DType, Shape};

use super::{Dot, Span};
use crate::{Tensor, ir::Conv, while_loop};

/// `conv` has the axes of its input, its filter and its result in order, and `result` is that result's shape.
pub(super) fn convolve(input: Tensor, filter: Tensor, conv: &Conv, result: &Shape) -> Tensor {
    let (sizes, groups) = (Vec::from_iter(result.sizes()), conv.groups);
    let (mut x, taps) = (input.unnamed(), Vec::from_iter(filter.shape.sizes().skip(2)));
    for (at, (&[before, after], spread)) in conv.padding.iter().zip(&conv.spread).enumerate() {
        x = x.pad_between(2 + at, spread - 1, 0).pad(2 + at, before as isize, after as isize, 0);
    }
    let ([images, outputs], [channels, positions]) =
        ([sizes[0], sizes[1] / groups], [filter.dim(1), sizes[2..].iter().product()]);
    let filter = filter.reshape([groups, outputs, channels, taps.iter().product()]);
    let add_tap = |(tap, sums): (Tensor, Tensor)| {
        let (mut seen, mut rest) = (x, tap);
        for at in (0..taps.len()).rev() {
            let (start, stride) = (rest % taps[at] * conv.dilation[at], conv.strides[at]);
            seen = seen.dynamic_slice(2 + at, start, (sizes[2 + at] - 1) * stride + 1);
            (seen, rest) = (seen.slice(2 + at, Span::stepped(.., stride)), rest / taps[at]);
        }
        let dot = Dot::new().batch(0, 1).contract(2, 2).accumulate(result.dtype());
        let seen = seen.reshape([images, groups, channels, positions]);
        (tap + 1, sums + filter.dynamic_slice(3, tap, 1).squeeze(3).dot_general(seen, dot))
    };
    let zeros = Tensor::zeros(Shape::new(result.dtype(), [groups, outputs, images, positions]));
    let start = (Tensor::scalar(0, DType::I32), zeros);
    let (_, sums) = while_loop(start, |(tap, _)| tap.lt(filter.dim(3)), add_tap);
    sums.move_axis(2, 0).reshape(sizes)
}
