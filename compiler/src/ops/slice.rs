//! Taking and replacing parts of an axis, padding and reversing.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo};

use zmlc_runtime::{Array, Axis, DType, Shape, shape};

use super::{
    Axes, Operand,
    align::{line_up, typed},
    axes::{label, resized},
    kinds::same_dtype,
};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::Op,
    trace::{node::emit, site::op},
};

/// Positions along an axis, from any Rust range. Negative ends count from the back.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    start: i128,
    end: Option<i128>,
    step: usize,
}

impl Span {
    /// Every `step`th position of `range`.
    pub fn stepped(range: impl Into<Span>, step: usize) -> Span {
        Span { step, ..range.into() }
    }
}

impl From<RangeFull> for Span {
    fn from(_: RangeFull) -> Span {
        Span { start: 0, end: None, step: 1 }
    }
}

macro_rules! spans {
    ($($int:ty),*) => {$(
        impl From<Range<$int>> for Span {
            fn from(range: Range<$int>) -> Span {
                Span { start: range.start as i128, end: Some(range.end as i128), step: 1 }
            }
        }

        impl From<RangeInclusive<$int>> for Span {
            fn from(range: RangeInclusive<$int>) -> Span {
                Span { start: *range.start() as i128, end: Some(*range.end() as i128 + 1).filter(|&end| end != 0), step: 1 }
            }
        }

        impl From<RangeFrom<$int>> for Span {
            fn from(range: RangeFrom<$int>) -> Span {
                Span { start: range.start as i128, end: None, step: 1 }
            }
        }

        impl From<RangeTo<$int>> for Span {
            fn from(range: RangeTo<$int>) -> Span {
                (0..range.end).into()
            }
        }
    )*};
}
spans!(i32, i64, isize, usize);

/// What [`Tensor::pad_with`] puts beyond the ends of `[1, 2, 3]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// `1, 1 | 1, 2, 3 | 3, 3`
    Edge,
    /// `3, 2 | 1, 2, 3 | 2, 1`
    Reflect,
    /// `2, 3 | 1, 2, 3 | 1, 2`
    Wrap,
}

impl Tensor {
    /// A range of positions along an axis. One that reaches outside the axis is an error.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).slice(0, -3..) => "[2, 3, 4]", Tensor::new([1, 2, 3, 4]).slice(0, Span::stepped(.., 2)) => "[1, 3]")]
    #[track_caller]
    pub fn slice<'a>(self, axis: impl Into<Axis<'a>>, span: impl Into<Span>) -> Tensor {
        op("slice", &[self], || {
            let (axis, Span { start, end, step }) = (self.shape.axis(axis)?, span.into());
            let size = self.dim(axis) as i128;
            let end = end.unwrap_or(size);
            let [from, to] = [start, end].map(|at| if at < 0 { at + size } else { at });
            ensure!(
                0 <= from && from <= to && to <= size,
                "{start}..{end} is not a range of axis {}, which is {size}",
                label(self.shape, axis)
            );
            ensure!(step > 0, "the step must be at least 1");
            let (from, to) = (from as usize, to as usize);
            let only = |value: usize, elsewhere: &dyn Fn(usize) -> usize| {
                let sizes = self.shape.sizes().enumerate();
                sizes.map(|(i, size)| if i == axis { value } else { elsewhere(size) }).collect()
            };
            let (starts, limits) = (only(from, &|_| 0), only(to, &|size| size));
            emit(Op::Slice { starts, limits, steps: only(step.min(to.max(1)), &|_| 1) }, &[self])
                .result(resized(self.shape, axis, (to - from).div_ceil(step)))
        })
    }

    /// One position along an axis, which goes away. A negative one counts from the back.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).at(0, -1) => "[3, 4]")]
    #[track_caller]
    pub fn at<'a>(self, axis: impl Into<Axis<'a>>, index: isize) -> Tensor {
        op("at", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.dim(axis) as isize;
            ensure!(
                (-size..size).contains(&index),
                "{index} is not a position of axis {}, which is {size}",
                label(self.shape, axis)
            );
            Ok(self.slice(axis, index..=index).squeeze(axis))
        })
    }

    /// `len` positions from a run-time `start`, an integer scalar. A start that would not fit is moved to where it does.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).dynamic_slice(0, Tensor::new(1), 2) => "[2, 3]")]
    #[track_caller]
    pub fn dynamic_slice<'a>(self, axis: impl Into<Axis<'a>>, start: Tensor, len: usize) -> Tensor {
        op("dynamic_slice", &[self, start], || {
            let axis = self.shape.axis(axis)?;
            ensure!(
                len <= self.dim(axis),
                "axis {} is shorter than {len}",
                label(self.shape, axis)
            );
            let shape = resized(self.shape, axis, len);
            emit(Op::DynamicSlice, &[vec![self], self.corner(vec![(axis.into(), start)])?].concat())
                .result(shape)
        })
    }

    /// A copy with `update` written at run-time `starts`, each an axis and an integer scalar; other
    /// axes start at 0. A start that would not fit is moved to where it does.
    #[doc = example!(Tensor::new([1, 2, 3]).dynamic_update(Tensor::new([9]), [(0, Tensor::new(1))]) => "[1, 9, 3]")]
    #[track_caller]
    pub fn dynamic_update<'a>(
        self,
        update: Tensor,
        starts: impl IntoIterator<Item = (impl Into<Axis<'a>>, Tensor)>,
    ) -> Tensor {
        let starts = starts.into_iter().map(|(axis, start)| (axis.into(), start)).collect();
        op("dynamic_update", &[self, update], || {
            same_dtype(&[self, update])?;
            ensure!(update.rank() == self.rank(), "the update must have the same number of axes");
            let update = update.permuted(&line_up(self.shape, update.shape)?)?;
            ensure!(
                update.shape.sizes().zip(self.shape.sizes()).all(|(part, whole)| part <= whole),
                "the update is larger than the tensor"
            );
            emit(Op::DynamicUpdate, &[vec![self, update], self.corner(starts)?].concat())
                .result(self.shape.clone())
        })
    }

    /// One start for each axis, all of one dtype.
    fn corner(self, starts: Vec<(Axis<'_>, Tensor)>) -> Result<Vec<Tensor>, Fault> {
        let (axes, starts): (Vec<_>, Vec<_>) = starts.into_iter().unzip();
        let dtype = if starts.iter().all(|start| start.dtype() == DType::I32) {
            DType::I32
        } else {
            DType::I64
        };
        let mut corner = vec![Tensor::scalar(0, dtype); self.rank()];
        for (axis, start) in Axes::from(axes).resolve(self.shape)?.into_iter().zip(starts) {
            ensure!(
                start.rank() == 0 && start.dtype().is_integer(),
                "a start must be an integer scalar, not {start}"
            );
            corner[axis] = start.signed_index()?.convert(dtype);
        }
        Ok(corner)
    }

    /// Adds `value` before and after an axis. A negative amount removes positions instead.
    #[doc = example!(Tensor::new([1, 2, 3]).pad(0, 2, -1, 0) => "[0, 0, 1, 2]")]
    #[track_caller]
    pub fn pad<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        before: isize,
        after: isize,
        value: impl Into<Operand>,
    ) -> Tensor {
        op("pad", &[self], || {
            self.padded(axis.into(), [before as i128, after as i128, 0], value.into())
        })
    }

    /// Puts `count` of `value` between each two neighbours along an axis.
    #[doc = example!(Tensor::new([1, 2, 3]).pad_between(0, 1, 0) => "[1, 0, 2, 0, 3]")]
    #[track_caller]
    pub fn pad_between<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        count: usize,
        value: impl Into<Operand>,
    ) -> Tensor {
        op("pad_between", &[self], || self.padded(axis.into(), [0, 0, count as i128], value.into()))
    }

    fn padded(
        self,
        axis: Axis<'_>,
        [before, after, between]: [i128; 3],
        value: Operand,
    ) -> Result<Tensor, Fault> {
        let (axis, [_, value]) = (self.shape.axis(axis)?, typed([self.into(), value])?);
        ensure!(value.rank() == 0, "the padding must be a single value, not {value}");
        // On a GPU, XLA aborts when it has to cut packed elements off.
        if self.is_packed() {
            let [wide, value] = [self, value].map(|it| it.convert(DType::I8));
            let padded = wide.padded(axis.into(), [before, after, between], value.into())?;
            return Ok(Tensor::barrier(padded).convert(self.dtype()));
        }
        let size = self.dim(axis) as i128;
        let padded = usize::try_from(before + size + after + between * (size - 1).max(0));
        let padded = padded.map_err(|_| {
            Fault(format!(
                "axis {} is {size}, which cannot be padded by {before} and {after}",
                label(self.shape, axis)
            ))
        })?;
        let only = |amount: i128| (0..self.rank()).map(move |i| if i == axis { amount } else { 0 });
        let [low, high] = [before, after].map(|edge| only(edge).map(|it| it as i64).collect());
        let interior = only(between).map(|it| it as usize).collect();
        emit(Op::Pad { low, high, interior }, &[self, value])
            .result(resized(self.shape, axis, padded))
    }

    /// Extends an axis with its own elements.
    #[doc = example!(Tensor::new([1, 2, 3]).pad_with(0, 2, 1, PadMode::Reflect) => "[3, 2, 1, 2, 3, 2]")]
    #[track_caller]
    pub fn pad_with<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        before: usize,
        after: usize,
        mode: PadMode,
    ) -> Tensor {
        op("pad_with", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.dim(axis) as i64;
            ensure!(size > 0, "axis {} is empty", label(self.shape, axis));
            let source = |at: i64| match mode {
                PadMode::Edge => at.clamp(0, size - 1),
                PadMode::Wrap => at.rem_euclid(size),
                PadMode::Reflect => {
                    size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs()
                }
            };
            let border = |start: i64, len: usize| self.reordered(axis, len, (start..).map(source));
            Ok(Tensor::concat(
                [border(-(before as i64), before)?, self, border(size, after)?],
                axis,
            ))
        })
    }

    /// Takes the first `len` of `positions`, which are known now, along an axis that keeps its name.
    pub(crate) fn reordered(
        self,
        axis: usize,
        len: usize,
        positions: impl Iterator<Item = i64>,
    ) -> Result<Tensor, Fault> {
        let shape: Shape = shape![len; i32];
        let indices = Tensor::constant(&Array::from_scalars(shape, positions.take(len))?);
        self.take(axis, indices).reshaped(resized(self.shape, axis, len))
    }

    /// Reverses the order along some axes.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).reverse(-1) => "[[2, 1], [4, 3]]")]
    #[track_caller]
    pub fn reverse<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("reverse", &[self], || {
            let axes = axes.into().resolve(self.shape)?;
            emit(Op::Reverse { axes }, &[self]).result(self.shape.clone())
        })
    }

    /// Moves elements `shift` positions towards the back; those that fall off come in at the front.
    #[doc = example!(Tensor::new([1, 2, 3]).roll(0, 1) => "[3, 1, 2]")]
    #[track_caller]
    pub fn roll<'a>(self, axis: impl Into<Axis<'a>>, shift: isize) -> Tensor {
        op("roll", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.dim(axis) as isize;
            let cut = size - shift.rem_euclid(size.max(1));
            Ok(Tensor::concat([self.slice(axis, cut..), self.slice(axis, ..cut)], axis))
        })
    }
}
