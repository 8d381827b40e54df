//! Reductions over sliding windows: pooling and running totals.

use super::{axes::resized, sizes::at_least};
use zmlc_runtime::Size;
use zmlc_runtime::{Array, Axis, DType, Dim, Scalar, Shape, shape};

use super::{
    Axes,
    axes::{label, spliced},
    kinds::{Kind, same_dtype},
    reduce::{combiner, extremes, scalar_region, with_initial},
};
use crate::{
    Tensor, Tree,
    error::{Fault, ensure},
    ir::{Op, WindowAxis},
    trace::{
        node::emit,
        site::{as_user, op, op_or},
    },
    tree::rebuild,
};

/// A window that slides along one axis. Ops take one for all their axes, or an array with one for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    size: usize,
    stride: usize,
    pad: (usize, usize),
    dilation: usize,
    input_dilation: usize,
    ceil: bool,
    count_pad: bool,
}

impl Window {
    /// `size` positions, with a stride of `size`, as pooling usually has.
    pub fn new(size: usize) -> Window {
        Window {
            size,
            stride: size,
            pad: (0, 0),
            dilation: 1,
            input_dilation: 1,
            ceil: false,
            count_pad: true,
        }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: usize) -> Window {
        Window { stride, ..self }
    }

    /// Pads both ends of the axis with the reduction's initial value.
    pub fn pad(self, before: usize, after: usize) -> Window {
        Window { pad: (before, after), ..self }
    }

    /// Sets the distance between the positions of one window.
    pub fn dilation(self, dilation: usize) -> Window {
        Window { dilation, ..self }
    }

    /// Spreads the input's elements this far apart first.
    pub fn input_dilation(self, input_dilation: usize) -> Window {
        Window { input_dilation, ..self }
    }

    /// Keeps a last window that reaches past the end, as PyTorch's `ceil_mode` does.
    pub fn ceil(self) -> Window {
        Window { ceil: true, ..self }
    }

    /// Makes [`Tensor::avg_pool`] divide by the number of real elements, and not count padding.
    pub fn exclude_pad(self) -> Window {
        Window { count_pad: false, ..self }
    }

    /// The number of windows along an axis, and the padding after it that they need.
    pub(crate) fn fit(self, size: usize) -> Result<(usize, usize), Fault> {
        let Window { stride, pad: (before, after), .. } = self;
        let numbers = [self.size, stride, self.dilation, self.input_dilation];
        ensure!(!numbers.contains(&0), "a window's size, stride and dilations must be at least 1");
        ensure!(
            numbers.into_iter().chain([before, after]).all(|n| n < 1 << 31),
            "a window's numbers must be below 2^31"
        );
        let spread = size
            .saturating_sub(1)
            .saturating_mul(self.input_dilation)
            .saturating_add(size.min(1) + before);
        let (span, reach) = (spread.saturating_add(after), (self.size - 1) * self.dilation + 1);
        let mut count = span.checked_sub(reach).map_or(0, |room| room / stride + 1);
        // The extra window must start before the padding at the end.
        if self.ceil
            && (count.max(1) - 1) * stride + reach != span
            && count * stride < spread
            && (count > 0 || reach - span < stride)
        {
            count += 1;
        }
        Ok((
            count,
            after.max(
                (count.saturating_sub(1) * stride + reach * count.min(1)).saturating_sub(spread),
            ),
        ))
    }
}

impl Window {
    /// What divides `sums` to make means, along an axis of this size, which varies.
    fn counts(self, sums: Tensor, axis: usize, size: Size) -> Result<Tensor, Fault> {
        if !self.ceil && (self.count_pad || self.pad == (0, 0)) {
            return Ok(Tensor::scalar(self.size, sums.dtype()));
        }
        let [start, end] = if self.count_pad {
            [0.into(), size + self.pad.0 + self.pad.1]
        } else {
            [self.pad.0.into(), size + self.pad.0]
        };
        let at = Tensor::arange(sums.size(axis), DType::I32).unsqueeze(1) * self.stride
            + Tensor::arange(self.size, DType::I32) * self.dilation;
        sums.along_axis(axis, (at.ge(start) & at.lt(end)).convert(sums.dtype()).sum(1))
    }

    /// As [`fit`](Self::fit). Along an axis that varies, there must be at least one.
    fn fit_any(self, size: Size) -> Result<(Size, i64), Fault> {
        let (count, after) = self.fit(size.fixed().unwrap_or(1) as usize)?;
        if size.fixed().is_some() {
            return Ok((count.into(), after as i64));
        }
        // Rounding up is as much more padding as lets the last window still start before that.
        let (reach, [before, after]) = (
            ((self.size - 1) * self.dilation + 1) as i64,
            [self.pad.0, self.pad.1].map(|it| it as i64),
        );
        let after = if self.ceil {
            (after + self.stride as i64 - 1).min(after.max(reach - 1))
        } else {
            after
        };
        let window = WindowAxis {
            size: self.size,
            stride: self.stride,
            padding: [before, after],
            dilation: self.dilation,
            spread: self.input_dilation,
        };
        let count = window.outputs(size);
        Ok((
            if window == WindowAxis::STILL {
                size
            } else {
                at_least(count, 1, || format!("an axis of {size} is shorter than its window"))?
            },
            after,
        ))
    }
}

impl AsRef<[Window]> for Window {
    fn as_ref(&self) -> &[Window] {
        std::slice::from_ref(self)
    }
}

/// A window for every axis of a shape.
struct Windows {
    all: Vec<WindowAxis>,
    result: Vec<Dim>,
}

impl Windows {
    fn new(shape: &Shape, axes: &Axes<'_>, given: &[Window]) -> Result<Windows, Fault> {
        let (axes, mut all) = (axes.resolve(shape)?, vec![Window::new(1); shape.rank()]);
        ensure!(
            given.len() == 1 || given.len() == axes.len(),
            "{} windows were given for {} axes",
            given.len(),
            axes.len()
        );
        axes.iter().zip(given.iter().cycle()).for_each(|(&axis, &window)| all[axis] = window);
        let (mut result, mut fitted) = (Vec::new(), Vec::new());
        for (dim, window) in shape.dims().iter().zip(&all) {
            let (count, after) = window.fit_any(dim.extent())?;
            result.push(dim.with_extent(count));
            let &Window { size, stride, dilation, input_dilation: spread, .. } = window;
            let padding = [window.pad.0 as i64, after];
            fitted.push(WindowAxis { size, stride, padding, dilation, spread });
        }
        Ok(Windows { all: fitted, result })
    }
}

fn reduce_window<T: Tree>(
    inputs: &T,
    initial: &T,
    axes: &Axes<'_>,
    given: &[Window],
    combine: impl FnOnce(T, T) -> T,
) -> Result<T, Fault> {
    let operands = with_initial(inputs, initial)?;
    ensure!(operands[0].rank() > 0, "a single value has no windows");
    let windows = Windows::new(operands[0].shape, axes, given)?;
    let results =
        emit(Op::ReduceWindow(windows.all), &operands).region(combiner(inputs, combine)?).results(
            inputs.tensors().into_iter().map(|input| Shape::new(input.dtype(), &windows.result)),
        )?;
    Ok(rebuild(inputs, results))
}

type Combine = fn(Tensor, Tensor) -> Tensor;

impl Tensor {
    /// [`reduce`](Tensor::reduce) over each window. An axis that is shorter than its window gives none.
    #[doc = example!(Tensor::reduce_window(Tensor::new([1, 2, 3]), Tensor::new(1), 0, Window::new(2).stride(1), |a, b| a * b) => "[2, 6]")]
    #[track_caller]
    pub fn reduce_window<'a, T: Tree>(
        inputs: T,
        initial: T,
        axes: impl Into<Axes<'a>>,
        windows: impl AsRef<[Window]>,
        combine: impl FnOnce(T, T) -> T,
    ) -> T {
        let build = || {
            reduce_window(&inputs, &initial, &axes.into(), windows.as_ref(), |a, b| {
                as_user(|| combine(a, b))
            })
        };
        op_or("reduce_window", &inputs.tensors(), |failed| inputs.map_each(|_| failed), build)
    }

    fn pool(
        self,
        axes: &Axes<'_>,
        windows: &[Window],
        initial: impl Into<Scalar>,
        combine: Combine,
    ) -> Result<Tensor, Fault> {
        let pooled =
            reduce_window(&self, &Tensor::scalar(initial, self.dtype()), axes, windows, combine)?;
        for (axis, (before, after)) in self.shape.extents().zip(pooled.shape.extents()).enumerate()
        {
            ensure!(
                after != 0 || before == 0,
                "axis {} is {before}, which is shorter than its window",
                label(self.shape, axis)
            );
        }
        Ok(pooled)
    }

    /// The largest element of each window, or NaN if there is one.
    #[doc = example!(Tensor::new([[1, 2, 5, 3], [4, 0, 1, 1]]).max_pool([0, 1], Window::new(2)) => "[[4, 5]]")]
    #[track_caller]
    pub fn max_pool<'a>(self, axes: impl Into<Axes<'a>>, windows: impl AsRef<[Window]>) -> Tensor {
        op("max_pool", &[self], || {
            Kind::Ordered.check(self.dtype())?;
            self.pool(&axes.into(), windows.as_ref(), extremes(self.dtype()).0, |a, b| a.maximum(b))
        })
    }

    /// The mean of each window. Padding counts as zeros, unless the window has [`Window::exclude_pad`].
    #[doc = example!(Tensor::new([2.0, 4.0, 6.0]).avg_pool(0, Window::new(2).pad(1, 0)) => "[1, 5]")]
    #[track_caller]
    pub fn avg_pool<'a>(self, axes: impl Into<Axes<'a>>, windows: impl AsRef<[Window]>) -> Tensor {
        op("avg_pool", &[self], || {
            Kind::Float.check(self.dtype())?;
            let (axes, windows) = (axes.into(), windows.as_ref());
            self.widened(|x| {
                let mut mean = x.pool(&axes, windows, 0, |a, b| a + b)?;
                for (axis, window) in axes.resolve(x.shape)?.into_iter().zip(windows.iter().cycle())
                {
                    ensure!(window.input_dilation == 1, "it does not take an input dilation");
                    if x.size(axis).fixed().is_none() {
                        mean /= window.counts(mean, axis, x.size(axis))?;
                        continue;
                    }
                    let (start, end) = (window.pad.0, window.pad.0 + x.dim(axis));
                    let counted = if window.count_pad { 0..end + window.pad.1 } else { start..end };
                    let count = |at| {
                        (0..window.size)
                            .filter(|tap| {
                                counted.contains(&(at * window.stride + tap * window.dilation))
                            })
                            .count()
                    };
                    mean /= mean.along(axis, (0..mean.dim(axis)).map(count))?;
                }
                Ok(mean)
            })
        })
    }

    /// A constant of this tensor's shape that takes `values` along one axis.
    pub(crate) fn along(
        self,
        axis: usize,
        values: impl Iterator<Item = impl Into<Scalar>>,
    ) -> Result<Tensor, Fault> {
        Tensor::constant(&Array::from_scalars(shape![self.dim(axis); self.dtype()], values)?)
            .spread(&[axis], self.shape.dims())
    }

    /// Averages each axis down to a given size, over the ranges that PyTorch's `adaptive_avg_pool` uses.
    #[doc = example!(Tensor::new([1.0, 2.0, 6.0]).adaptive_avg_pool([(0, 2)]) => "[1.5, 4]")]
    #[track_caller]
    pub fn adaptive_avg_pool<'a>(
        self,
        sizes: impl IntoIterator<Item = (impl Into<Axis<'a>>, usize)>,
    ) -> Tensor {
        let pool = |x: Tensor, (axis, count): (Axis<'_>, usize)| {
            let axis = x.shape.axis(axis)?;
            if x.size(axis).fixed().is_none() && count > 0 {
                let (size, one) = (x.size(axis), resized(x.shape, axis, 1));
                let part = |i: usize| {
                    x.slice(axis, size * i / count..(size * (i + 1)).div_ceil(count))
                        .mean(axis)
                        .reshape(one.dims())
                };
                return Ok(Tensor::concat((0..count).map(part), axis));
            }
            let (size, kept) = (x.dim(axis), x.shape.dims()[axis].with_size(1));
            ensure!(
                size > 0 && count > 0,
                "axis {} cannot go from {size} to {count}",
                label(x.shape, axis)
            );
            if size.is_multiple_of(count) {
                return Ok(x.avg_pool(axis, Window::new(size / count)));
            }
            let one = spliced(x.shape, axis..axis + 1, [kept]);
            let part = |i: usize| {
                x.slice(axis, i * size / count..((i + 1) * size).div_ceil(count))
                    .mean(axis)
                    .reshape(one.dims())
            };
            Ok(Tensor::concat((0..count).map(part), axis))
        };
        op("adaptive_avg_pool", &[self], || {
            self.widened(|x| {
                sizes.into_iter().map(|(axis, size)| (axis.into(), size)).try_fold(x, pool)
            })
        })
    }

    /// Picks one element of each window, and adds that window's element of `source` at its place in
    /// a tensor of zeros. `keeps(a, b)` says whether `a` stays picked over the later `b`.
    #[doc = example!(Tensor::new([1, 5, 7, 2]).select_and_scatter(Tensor::new([10, 20]), 0, Window::new(2), |a, b| a.ge(b)) => "[0, 10, 20, 0]")]
    #[track_caller]
    pub fn select_and_scatter<'a>(
        self,
        source: Tensor,
        axes: impl Into<Axes<'a>>,
        windows: impl AsRef<[Window]>,
        keeps: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        op("select_and_scatter", &[self, source], || {
            same_dtype(&[self, source]).and(Kind::Real.check(self.dtype()))?;
            ensure!(self.rank() > 0, "a single value has no windows");
            ensure!(!self.shape.varies(), "its sizes must not vary");
            let windows = Windows::new(self.shape, &axes.into(), windows.as_ref())?;
            ensure!(
                windows.all.iter().all(|window| (window.dilation, window.spread) == (1, 1)),
                "it does not take dilations"
            );
            let operands = [
                self,
                source.fit(&Shape::new(self.dtype(), &windows.result))?,
                Tensor::scalar(0, self.dtype()),
            ];
            let (select, _) = scalar_region([self.dtype(); 2], Some(&[DType::Bool]), |pair| {
                vec![as_user(|| keeps(pair[0], pair[1]))]
            })?;
            emit(Op::SelectAndScatter(windows.all), &operands)
                .region(select)
                .region(combiner(&self, |a, b| a + b)?)
                .result(self.shape.clone())
        })
    }

    #[track_caller]
    fn running(
        self,
        name: &'static str,
        axis: Axis<'_>,
        kind: Kind,
        initial: fn(Tensor) -> Scalar,
        combine: Combine,
    ) -> Tensor {
        op(name, &[self], || {
            kind.check(self.dtype())?;
            let at = self.shape.axis(axis)?;
            match self.size(at).fixed().map(|size| size as usize) {
                Some(0) => Ok(self),
                None => self.widened(|x| {
                    let windows = (0..x.rank())
                        .map(|it| if it == at { WindowAxis::RUNNING } else { WindowAxis::STILL });
                    let operands = [x, Tensor::scalar(initial(x), x.dtype())];
                    emit(Op::ReduceWindow(windows.collect()), &operands)
                        .region(combiner(&x, combine)?)
                        .result(x.shape.clone())
                }),
                Some(size) => self.widened(|x| {
                    x.pool(
                        &axis.into(),
                        &[Window::new(size).stride(1).pad(size - 1, 0)],
                        initial(x),
                        combine,
                    )
                }),
            }
        })
    }

    /// The sum of each element and those before it.
    #[doc = example!(Tensor::new([1, 2, 3]).cumsum(0) => "[1, 3, 6]")]
    #[track_caller]
    pub fn cumsum<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        self.running("cumsum", axis.into(), Kind::Number, |_| 0.into(), |a, b| a + b)
    }

    /// The product of each element and those before it.
    #[doc = example!(Tensor::new([2, 3, 4]).cumprod(0) => "[2, 6, 24]")]
    #[track_caller]
    pub fn cumprod<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        self.running("cumprod", axis.into(), Kind::Number, |_| 1.into(), |a, b| a * b)
    }

    /// The largest of each element and those before it.
    #[doc = example!(Tensor::new([1, 3, 2]).cummax(0) => "[1, 3, 3]")]
    #[track_caller]
    pub fn cummax<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        self.running(
            "cummax",
            axis.into(),
            Kind::Ordered,
            |x| extremes(x.dtype()).0,
            |a, b| a.maximum(b),
        )
    }

    /// The smallest of each element and those before it.
    #[doc = example!(Tensor::new([2, 3, 1]).cummin(0) => "[2, 2, 1]")]
    #[track_caller]
    pub fn cummin<'a>(self, axis: impl Into<Axis<'a>>) -> Tensor {
        self.running(
            "cummin",
            axis.into(),
            Kind::Ordered,
            |x| extremes(x.dtype()).1,
            |a, b| a.minimum(b),
        )
    }
}
