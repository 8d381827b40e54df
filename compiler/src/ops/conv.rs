//! Convolutions, with PyTorch's kernel layouts.

use super::{
    Axes, Precision,
    axes::{label, pick, volume},
    dot::accumulator,
    integer_conv,
    kinds::same_dtype,
    sizes::{agreed, at_least, at_most},
};
use zmlc_runtime::Size;
use zmlc_runtime::{Axis, DType, Dim, Shape};

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::others,
    ir::{Conv, Op},
    trace::{node::emit, site::op},
};

/// One number for all spatial axes, or an array or a slice with one for each.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PerAxis(Vec<usize>);

impl From<usize> for PerAxis {
    fn from(value: usize) -> PerAxis {
        PerAxis(vec![value])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(values: [usize; N]) -> PerAxis {
        PerAxis(values.into())
    }
}

impl From<&[usize]> for PerAxis {
    fn from(values: &[usize]) -> PerAxis {
        PerAxis(values.into())
    }
}

impl PerAxis {
    fn expand(&self, what: &str, least: usize, count: usize) -> Result<Vec<i64>, Fault> {
        ensure!(
            self.0.len() == 1 || self.0.len() == count,
            "{} values of the {what} were given for {count} spatial axes",
            self.0.len()
        );
        ensure!(
            self.0.iter().all(|value| (least..1 << 31).contains(value)),
            "the {what} must be at least {least}, and below 2^31"
        );
        Ok(self.0.iter().cycle().take(count).map(|&value| value as i64).collect())
    }
}

/// The options of [`Tensor::conv`]. The defaults are PyTorch's.
#[derive(Debug, Clone)]
pub struct Convolution<'a> {
    axes: Option<(Axis<'a>, Axes<'a>)>,
    stride: PerAxis,
    /// `None` is "same".
    pad: Option<(PerAxis, PerAxis)>,
    dilation: PerAxis,
    groups: usize,
    /// The output padding, if it is transposed.
    transposed: Option<PerAxis>,
    precision: Precision,
    accumulate: Option<DType>,
}

impl Default for Convolution<'_> {
    fn default() -> Self {
        let (stride, dilation, pad) = (1.into(), 1.into(), Some((0.into(), 0.into())));
        Convolution {
            axes: None,
            stride,
            pad,
            dilation,
            groups: 1,
            transposed: None,
            precision: Precision::Default,
            accumulate: None,
        }
    }
}

impl<'a> Convolution<'a> {
    /// Stride 1 and no padding, on an input whose last axes are the channels and then the spatial ones.
    ///
    /// Names come first: an axis `c`, `channels` or `d` that has as many as the kernel takes is the
    /// channels wherever it is, and the last of the others are the spatial ones.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says where the input has its channels and its spatial axes. All others are batch axes.
    pub fn axes(self, channels: impl Into<Axis<'a>>, spatial: impl Into<Axes<'a>>) -> Self {
        Self { axes: Some((channels.into(), spatial.into())), ..self }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// Pads both ends of each spatial axis with zeros.
    pub fn pad(self, amount: impl Into<PerAxis>) -> Self {
        let amount = amount.into();
        self.pad_unevenly(amount.clone(), amount)
    }

    /// Pads the two ends differently, as a causal convolution needs.
    pub fn pad_unevenly(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { pad: Some((before.into(), after.into())), ..self }
    }

    /// Pads so that each output size is the input's divided by the stride, rounded up. An odd one goes at the end.
    pub fn pad_same(self) -> Self {
        Self { pad: None, ..self }
    }

    /// Sets the distance between the kernel's taps.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Splits the channels into groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes it a transposed convolution, whose output is `output_pad` longer at the end. The kernel
    /// is then `[in, out / groups, spatial...]`, and padding shortens the output.
    pub fn transposed(self, output_pad: impl Into<PerAxis>) -> Self {
        Self { transposed: Some(output_pad.into()), ..self }
    }

    /// Sets the precision.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Accumulates in this dtype, which the result then has.
    pub fn accumulate(self, dtype: DType) -> Self {
        Self { accumulate: Some(dtype), ..self }
    }

    /// The positions of the channel axis and then the spatial ones.
    pub(crate) fn resolve(&self, input: &Shape, kernel: &Shape) -> Result<Vec<usize>, Fault> {
        ensure!(
            (3..=5).contains(&kernel.rank()),
            "the kernel must be [out, in, spatial...], with one to three spatial axes"
        );
        let spatial = kernel.rank() - 2;
        ensure!(
            input.rank() > spatial,
            "the input needs a channel axis and {spatial} spatial axes"
        );
        let Some((channels, given)) = &self.axes else {
            let channels = self.channels(input, kernel)?;
            let rest = others(input, &[channels]);
            return Ok([&[channels], &rest[rest.len() - spatial..]].concat());
        };
        let given = given.resolve(input)?;
        ensure!(
            given.len() == spatial,
            "the kernel has {spatial} spatial axes, but {} were given",
            given.len()
        );
        Axes::from([vec![input.axis(*channels)?], given].concat()).resolve(input)
    }

    /// Where the input has its channels, if that was not said.
    fn channels(&self, input: &Shape, kernel: &Shape) -> Result<usize, Fault> {
        let (inputs, groups) = if self.transposed.is_some() { (0, 1) } else { (1, self.groups) };
        let (own, usual) = (&kernel.dims()[inputs], input.rank() + 1 - kernel.rank());
        // Among three spatial axes, `d` is the depth.
        let features = (kernel.rank() < 5).then_some("d");
        let names = own.name().into_iter().chain(["c", "channels", "channel"]).chain(features);
        let fits = |&at: &usize| input.dims()[at].extent() == own.extent() * groups;
        if let Some(named) = names.filter_map(|name| input.position(name)).find(fits) {
            return Ok(named);
        }
        ensure!(
            !matches!(input.dims()[usual].name(), Some("t" | "time" | "s" | "seq"))
                || !fits(&usual),
            "axis {} would be taken for the channels\nsay which they are, with `Convolution::axes`",
            label(input, usual)
        );
        Ok(usual)
    }

    /// Along each spatial axis: the padding that XLA is to apply at both ends, and the output's size.
    fn geometry(
        &self,
        input: &Shape,
        spatial: &[usize],
        kernel: &Shape,
    ) -> Result<(Vec<[Size; 2]>, Vec<Dim>), Fault> {
        let count = spatial.len();
        let (strides, dilations) =
            (self.stride.expand("stride", 1, count)?, self.dilation.expand("dilation", 1, count)?);
        let pad = |(before, after): &(PerAxis, PerAxis)| {
            Ok::<_, Fault>((
                before.expand("padding", 0, count)?,
                after.expand("padding", 0, count)?,
            ))
        };
        let (pad, extra) = (
            self.pad.as_ref().map(pad).transpose()?,
            self.transposed
                .as_ref()
                .map(|extra| extra.expand("output padding", 0, count))
                .transpose()?,
        );
        ensure!(
            pad.is_some() || extra.is_none(),
            "a transposed convolution needs explicit padding"
        );
        let (mut padding, mut dims) = (Vec::new(), Vec::new());
        for (i, (&axis, taps)) in spatial.iter().zip(kernel.sizes().skip(2)).enumerate() {
            let (size, stride) = (input.dims()[axis].extent(), strides[i]);
            at_most(1, size.minimum(taps), || {
                format!("axis {} is empty in the input or in the kernel", label(input, axis))
            })?;
            let reach = Size::from((taps as i64 - 1) * dilations[i] + 1);
            let same = ((size - 1) / stride * stride + reach - size).maximum(0);
            let (before, after) =
                pad.as_ref().map_or((same / 2, same - same / 2), |(before, after)| {
                    (before[i].into(), after[i].into())
                });
            let (before, after, spread, step) = match &extra {
                Some(extra) => {
                    (reach - 1 - before, reach - 1 - after + extra[i], (size - 1) * stride + 1, 1)
                }
                None => (before, after, size, stride),
            };
            let count = if pad.is_some() {
                (before + spread + after - reach) / step + 1
            } else {
                size.div_ceil(stride)
            };
            padding.push([before, after]);
            dims.push(input.dims()[axis].with_extent(at_least(count, 1, || {
                format!("axis {} is {size}, which leaves no output", label(input, axis))
            })?));
        }
        Ok((padding, dims))
    }
}

impl Tensor {
    /// Cross-correlates with a kernel `[out, in / groups, spatial...]` of one to three spatial axes.
    /// The result keeps the input's axes, names and order.
    #[doc = example!(
        Tensor::new([[1, 2, 3]]).conv(Tensor::new([[[1, 10]]]), &Convolution::new()) => "[[21, 32]]",
        Tensor::new([[1, 2]]).conv(Tensor::new([[[1, 10]]]), &Convolution::new().stride(2).transposed(0)) => "[[1, 10, 2, 20]]"
    )]
    #[track_caller]
    pub fn conv(self, kernel: Tensor, options: &Convolution<'_>) -> Tensor {
        op("conv", &[self, kernel], || {
            same_dtype(&[self, kernel])?;
            let dtype = accumulator(self.dtype(), options.accumulate)?;
            let axes = options.resolve(self.shape, kernel.shape)?;
            let (count, groups) = (kernel.rank() - 2, options.groups);
            ensure!(
                groups > 0 && kernel.dim(0).is_multiple_of(groups),
                "the kernel's first axis does not divide into {groups} groups"
            );
            let kernel = if options.transposed.is_some() {
                flipped(kernel.unnamed(), groups)
            } else {
                kernel
            };
            let (channels, taken) = (self.size(axes[0]), kernel.dim(1) * groups);
            agreed(taken, channels, || {
                format!(
                    "the input has {channels} channels in axis {}, but the kernel takes {taken}",
                    label(self.shape, axes[0])
                )
            })?;

            let (padding, mut dims) = options.geometry(self.shape, &axes[1..], kernel.shape)?;
            dims.insert(0, self.shape.dims()[axes[0]].with_size(kernel.dim(0)));
            let batch = others(self.shape, &axes);
            let (order, result) = (
                [&batch[..], &axes].concat(),
                Shape::new(dtype, [pick(self.shape, &batch), dims.clone()].concat()),
            );
            if self.shape.is_empty() || result.is_empty() {
                return Tensor::splat(result, 0)?.unpermuted(&order);
            }
            let images = Dim::from(volume(&pick(self.shape, &batch)));
            let mut input = self.permuted(&order)?.reshape(
                [vec![images.clone(), taken.into()], pick(self.shape, &axes[1..])].concat(),
            );
            // Padding that follows a size is added first.
            let added = |(at, [before, after]): (usize, [Size; 2])| match [before, after]
                .map(Size::fixed)
            {
                [Some(before), Some(after)] => [before, after],
                _ => {
                    input = input.pad(2 + at, before, after, 0);
                    [0; 2]
                }
            };
            let padding = padding.into_iter().enumerate().map(added).collect();

            let per_axis =
                |values: &PerAxis| values.0.iter().copied().cycle().take(count).collect();
            let (strides, ones) = (per_axis(&options.stride), vec![1; count]);
            let (strides, spread) =
                if options.transposed.is_some() { (ones, strides) } else { (strides, ones) };
            let in_order: Vec<usize> = (0..count + 2).collect();
            let conv = Conv {
                input: in_order.clone(),
                filter: in_order.clone(),
                output: in_order,
                strides,
                padding,
                spread,
                dilation: per_axis(&options.dilation),
                groups,
                precision: options.precision.recorded(),
            };
            let shape = Shape::new(dtype, [vec![images], dims].concat());
            let output = match dtype.is_integer() {
                true => integer_conv::convolve(input, kernel, &conv, &shape),
                false => emit(Op::Conv(conv), &[input, kernel]).result(shape)?,
            };
            output.reshaped(result)?.unpermuted(&order)
        })
    }
}

/// Turns a transposed convolution's kernel into that of the plain convolution which computes it.
fn flipped(kernel: Tensor, groups: usize) -> Tensor {
    let (inputs, outputs, taps) =
        (kernel.dim(0) / groups, kernel.dim(1), kernel.shape.sizes().skip(2));
    let grouped =
        kernel.reshape([groups, inputs, outputs].into_iter().chain(taps.clone())).swap_axes(1, 2);
    grouped
        .reshape([groups * outputs, inputs].into_iter().chain(taps))
        .reverse((2..kernel.rank()).collect::<Vec<_>>())
}
