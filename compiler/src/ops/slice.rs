//! Taking and replacing parts of an axis, padding and reversing.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo};

use zmlc_runtime::{Array, Axis, DType, Shape, Size, shape};

use super::{
    Axes, Operand,
    align::{line_up, typed},
    axes::{label, resized},
    kinds::same_dtype,
    sizes::{at_least, at_most},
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
    start: Size,
    end: Option<Size>,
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
        Span { start: 0.into(), end: None, step: 1 }
    }
}

macro_rules! spans {
    ($($int:ty),*) => {$(
        impl From<Range<$int>> for Span {
            fn from(range: Range<$int>) -> Span {
                Span { start: range.start.into(), end: Some(range.end.into()), step: 1 }
            }
        }

        impl From<RangeInclusive<$int>> for Span {
            fn from(range: RangeInclusive<$int>) -> Span {
                Span { start: (*range.start()).into(), end: Some(Size::from(*range.end()) + 1).filter(|&end| end != 0), step: 1 }
            }
        }

        impl From<RangeFrom<$int>> for Span {
            fn from(range: RangeFrom<$int>) -> Span {
                Span { start: range.start.into(), end: None, step: 1 }
            }
        }

        impl From<RangeTo<$int>> for Span {
            fn from(range: RangeTo<$int>) -> Span {
                Span { start: 0.into(), end: Some(range.end.into()), step: 1 }
            }
        }
    )*};
}
spans!(i32, i64, isize, usize, Size);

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
            let size = self.size(axis);
            let end = end.unwrap_or(size);
            let [from, to] = [start, end].map(|at| if at.most() < 0 { at + size } else { at });
            let problem = || {
                format!(
                    "{start}..{end} is not a range of axis {}, which is {size}",
                    label(self.shape, axis)
                )
            };
            [[0.into(), from], [from, to], [to, size]]
                .into_iter()
                .try_for_each(|[low, high]| at_most(low, high, problem))?;
            ensure!(step > 0, "the step must be at least 1");
            let (step, len) = (
                step.min(to.most().max(1) as usize),
                (to - from).div_ceil(step.min(to.most().max(1) as usize)),
            );
            // From an axis that does not vary, a fixed start lets it take as much as the end may reach.
            let reach = if step == 1 && from.fixed().is_some() && to.most() > from.most() {
                to.most().min(size.most()).into()
            } else {
                to
            };
            let [Some(from), Some(to), Some(_)] =
                [from, reach, size].map(|it| it.fixed().map(|it| it as usize))
            else {
                return if len == size && step == 1 {
                    Ok(self)
                } else {
                    self.taken_at(axis, len, |at| at * step + from)
                };
            };
            let only = |value: usize, elsewhere: &dyn Fn(usize) -> usize| {
                let sizes = self.shape.extents().enumerate();
                sizes
                    .map(
                        |(i, size)| if i == axis { value } else { elsewhere(size.most() as usize) },
                    )
                    .collect()
            };
            let (starts, limits) = (only(from, &|_| 0), only(to, &|size| size));
            emit(Op::Slice { starts, limits, steps: only(step, &|_| 1) }, &[self])
                .result(resized(self.shape, axis, len))
        })
    }

    /// One position along an axis, which goes away. A negative one counts from the back.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).at(0, -1) => "[3, 4]")]
    #[track_caller]
    pub fn at<'a>(self, axis: impl Into<Axis<'a>>, index: isize) -> Tensor {
        op("at", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.size(axis);
            let problem = || {
                format!(
                    "{index} is not a position of axis {}, which is {size}",
                    label(self.shape, axis)
                )
            };
            at_most(
                if index < 0 { -Size::from(index) } else { Size::from(index) + 1 },
                size,
                problem,
            )?;
            Ok(self.slice(axis, index..=index).squeeze(axis))
        })
    }

    /// `len` positions from a run-time `start`, an integer scalar. A start that would not fit is moved to where it does.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).dynamic_slice(0, Tensor::new(1), 2) => "[2, 3]")]
    #[track_caller]
    pub fn dynamic_slice<'a>(self, axis: impl Into<Axis<'a>>, start: Tensor, len: usize) -> Tensor {
        op("dynamic_slice", &[self, start], || {
            let axis = self.shape.axis(axis)?;
            at_most(len, self.size(axis), || {
                format!("axis {} is shorter than {len}", label(self.shape, axis))
            })?;
            let start = self.start_within(axis, start, len.into())?;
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
        let starts = Vec::from_iter(starts.into_iter().map(|(axis, start)| (axis.into(), start)));
        op("dynamic_update", &[self, update], || {
            same_dtype(&[self, update])?;
            ensure!(update.rank() == self.rank(), "the update must have the same number of axes");
            let update = update.permuted(&line_up(self.shape, update.shape)?)?;
            for (part, whole) in update.shape.extents().zip(self.shape.extents()) {
                at_most(part, whole, || "the update is larger than the tensor".into())?;
                ensure!(
                    part == whole || part.fixed().is_some(),
                    "the update's size can vary only along an axis that it fills"
                );
            }
            let within = |(axis, start): (Axis<'a>, Tensor)| {
                let at = self.shape.axis(axis)?;
                Ok((axis, self.start_within(at, start, update.size(at))?))
            };
            let starts = starts.into_iter().map(within).collect::<Result<_, Fault>>()?;
            emit(Op::DynamicUpdate, &[vec![self, update], self.corner(starts)?].concat())
                .result(self.shape.clone())
        })
    }

    /// XLA moves a part back within the axis, but knows only the bound of one that varies.
    fn start_within(self, axis: usize, start: Tensor, len: Size) -> Result<Tensor, Fault> {
        let size = self.size(axis);
        Ok(if size.fixed().is_some() { start } else { start.signed_index()?.minimum(size - len) })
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
        before: impl Into<Size>,
        after: impl Into<Size>,
        value: impl Into<Operand>,
    ) -> Tensor {
        op("pad", &[self], || {
            self.padded(axis.into(), [before.into(), after.into(), 0.into()], value.into())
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
        op("pad_between", &[self], || {
            self.padded(axis.into(), [0, 0, count].map(Size::from), value.into())
        })
    }

    fn padded(
        self,
        axis: Axis<'_>,
        [before, after, between]: [Size; 3],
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
        let size = self.size(axis);
        let spread = size + between * (size - 1).maximum(0);
        let padded = at_least(before + spread + after, 0, || {
            format!(
                "axis {} is {size}, which cannot be padded by {before} and {after}",
                label(self.shape, axis)
            )
        })?;
        let [Some(before), Some(after), Some(between), Some(_)] =
            [before, after, between, size].map(Size::fixed)
        else {
            let source =
                |at: Tensor| if between == 0 { at - before } else { (at - before) / (between + 1) };
            let (taken, at) =
                (self.taken_at(axis, padded, source)?, Tensor::arange(padded, DType::I32) - before);
            let is_own = at.ge(0) & at.lt(spread) & (at % (between + 1)).eq(0);
            return Ok(taken.along_axis(axis, is_own)?.select(taken, value));
        };
        let only = |amount: i64| (0..self.rank()).map(move |i| if i == axis { amount } else { 0 });
        let [low, high] = [before, after].map(|edge| only(edge).collect());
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
        before: impl Into<Size>,
        after: impl Into<Size>,
        mode: PadMode,
    ) -> Tensor {
        op("pad_with", &[self], || {
            let axis = self.shape.axis(axis)?;
            let (size, before, after) = (self.size(axis), before.into(), after.into());
            at_most(1, size, || format!("axis {} is empty", label(self.shape, axis)))?;
            at_most(0, before.minimum(after), || "the padding must not be negative".into())?;
            let [Some(size), Some(before), Some(after)] = [size, before, after].map(Size::fixed)
            else {
                let source = |at: Tensor| match mode {
                    PadMode::Edge => at - before,
                    PadMode::Wrap => (at - before).rem_floor(size),
                    PadMode::Reflect => {
                        -((at - before).rem_floor((size * 2 - 2).maximum(1)) - (size - 1)).abs()
                            + (size - 1)
                    }
                };
                return self.taken_at(
                    axis,
                    at_least(before + size + after, 0, String::new)?,
                    source,
                );
            };
            let source = |at: i64| match mode {
                PadMode::Edge => at.clamp(0, size - 1),
                PadMode::Wrap => at.rem_euclid(size),
                PadMode::Reflect => {
                    size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs()
                }
            };
            let border = |start: i64, len: usize| self.reordered(axis, len, (start..).map(source));
            Ok(Tensor::concat(
                [border(-before, before as usize)?, self, border(size, after as usize)?],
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
            let (axes, varying): (Vec<_>, Vec<_>) =
                axes.into_iter().partition(|&axis| self.size(axis).fixed().is_some());
            let reversed = emit(Op::Reverse { axes }, &[self]).result(self.shape.clone())?;
            varying.into_iter().try_fold(reversed, |x, axis| {
                x.taken_at(axis, x.size(axis), |at| -at + (x.size(axis) - 1))
            })
        })
    }

    /// Moves elements `shift` positions towards the back; those that fall off come in at the front.
    #[doc = example!(Tensor::new([1, 2, 3]).roll(0, 1) => "[3, 1, 2]")]
    #[track_caller]
    pub fn roll<'a>(self, axis: impl Into<Axis<'a>>, shift: isize) -> Tensor {
        op("roll", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.size(axis);
            if size.fixed().is_none() {
                return self.taken_at(axis, size, |at| (at - shift).rem_floor(size.maximum(1)));
            }
            let cut = size - Size::from(shift) % size.maximum(1);
            Ok(Tensor::concat([self.slice(axis, cut..), self.slice(axis, ..cut)], axis))
        })
    }
}
