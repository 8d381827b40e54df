//! The attributes that convolutions and pooling share.

use super::sizes::number;
use zmlc_compiler::Tensor;
use zmlc_compiler::ops::Operand;
use zmlc_compiler::ops::{Convolution, Window};
use zmlc_runtime::Size;

use crate::{
    call::Call,
    fault::{Result, ensure},
};

/// Longer axes are refused, so that the arithmetic on their sizes cannot overflow.
const MAX_SIZE: usize = 1 << 31;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Explicit,
    Valid,
    /// With any odd position at the end.
    SameUpper,
    SameLower,
}

/// How a window moves along each spatial axis.
pub(super) struct Sliding {
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub before: Vec<usize>,
    pub after: Vec<usize>,
    pub padding: Padding,
    /// The axes whose padding follows their size, with all of it. `before` and `after` lack that.
    varying: Vec<(usize, Size)>,
}

impl Sliding {
    /// With the padding that `auto_pad` gives a window over `input`.
    pub fn over(n: &Call<'_, '_>, input: &[Size], kernel: Vec<usize>) -> Result<Sliding> {
        let mut sliding = Sliding::explicit(n, input, kernel)?;
        if matches!(sliding.padding, Padding::SameUpper | Padding::SameLower) {
            for (axis, &size) in input.iter().enumerate() {
                let last = (size - 1).maximum(0) / sliding.strides[axis] * sliding.strides[axis];
                let total = (last + sliding.reach(axis) - size).maximum(0);
                match number(total) {
                    Ok(total) => sliding.share(axis, total),
                    Err(_) => sliding.varying.push((axis, total)),
                }
            }
        }
        Ok(sliding)
    }

    /// With only the padding that `pads` gives.
    pub fn explicit(n: &Call<'_, '_>, input: &[Size], kernel: Vec<usize>) -> Result<Sliding> {
        use Padding::*;
        let count = input.len();
        ensure!(
            count > 0 && kernel.len() == count,
            "its kernel has {} spatial axes, and its input {count}",
            kernel.len()
        );
        ensure!(
            input
                .iter()
                .map(|it| it.least().max(0) as usize)
                .chain(kernel.iter().copied())
                .all(|size| size < MAX_SIZE),
            "an axis is 2^31 or longer"
        );
        let modes = [
            ("NOTSET", Explicit),
            ("", Explicit),
            ("VALID", Valid),
            ("SAME_UPPER", SameUpper),
            ("SAME_LOWER", SameLower),
        ];
        let (padding, mut before) =
            (n.choice("auto_pad", &modes)?, per_axis(n, "pads", 2 * count, 0)?);
        if padding != Explicit {
            before.fill(0);
        }
        let (strides, dilations) =
            (per_axis(n, "strides", count, 1)?, per_axis(n, "dilations", count, 1)?);
        ensure!(
            ![&kernel, &strides, &dilations].iter().any(|it| it.contains(&0)),
            "its kernel, strides and dilations must be at least 1"
        );
        Ok(Sliding {
            kernel,
            strides,
            dilations,
            after: before.split_off(count),
            before,
            padding,
            varying: Vec::new(),
        })
    }

    /// Pads an axis by `total` in all.
    pub fn share(&mut self, axis: usize, total: usize) {
        let before = if self.padding == Padding::SameUpper { total / 2 } else { total.div_ceil(2) };
        (self.before[axis], self.after[axis]) = (before, total - before);
    }

    /// How many positions one window spans.
    pub fn reach(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    /// How many windows fit along each axis.
    pub fn counts(&self, input: &[Size]) -> Vec<Size> {
        let count = |axis: usize| {
            ((input[axis] + self.before[axis] + self.after[axis] - self.reach(axis))
                / self.strides[axis]
                + 1)
            .maximum(0)
        };
        (0..input.len()).map(count).collect()
    }

    /// Whether [`padded`](Self::padded) adds anything.
    pub fn varies(&self) -> bool {
        !self.varying.is_empty()
    }

    /// An image with the padding that its windows cannot state.
    pub fn padded(&self, x: Tensor, fill: impl Into<Operand> + Copy) -> Tensor {
        self.varying.iter().fold(x, |x, &(axis, total)| {
            let before =
                if self.padding == Padding::SameUpper { total / 2 } else { total.div_ceil(2) };
            x.pad(2 + axis, before, total - before, fill)
        })
    }

    pub fn convolution(&self, groups: usize) -> Convolution<'static> {
        let moving = Convolution::new().stride(&self.strides[..]).dilation(&self.dilations[..]);
        moving.pad_unevenly(&self.before[..], &self.after[..]).groups(groups)
    }

    pub fn windows(&self) -> impl Iterator<Item = Window> {
        self.kernel.iter().enumerate().map(|(axis, &size)| {
            let window =
                Window::new(size).stride(self.strides[axis]).dilation(self.dilations[axis]);
            window.pad(self.before[axis], self.after[axis])
        })
    }
}

pub(super) fn per_axis(
    n: &Call<'_, '_>,
    name: &'static str,
    count: usize,
    default: usize,
) -> Result<Vec<usize>> {
    let given = n.get::<Vec<usize>>(name)?.filter(|given| !given.is_empty());
    let values = given.unwrap_or_else(|| vec![default; count]);
    ensure!(values.len() == count, "`{name}` must have {count} values, not {}", values.len());
    Ok(values)
}
