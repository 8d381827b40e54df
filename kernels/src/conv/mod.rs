//! Convolutions and pooling, of images whose channels lie innermost.

mod bytes;
mod chain;
mod channelwise;
mod direct;
mod grouped;
mod linked;
mod phase;
mod sliding;
pub(crate) mod winograd;

use crate::{
    Cpu, Misfit, Out, finish::Finish, fits, reach, simd::dispatch_floats, slides::check_slides,
    volume,
};
use zmlc_kernel_abi::{ConvLayout, Filter, Method, PoolLayout, Slide};

pub use self::{bytes::FloatWindow, linked::Image};
use self::{
    channelwise::{Channelwise, Combine},
    linked::Source,
};

impl Cpu {
    /// Cross-correlates `input` with a filter from [`Cpu::pack`].
    pub fn convolve<'a>(
        &self,
        layout: &ConvLayout,
        input: &[f32],
        weights: &[f32],
        finish: Finish<'_>,
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (stage, out) = (Stage { layout: *layout, weights, finish }, &out.into());
        stage.check(input.len(), out.len())?;
        stage.run(self, input, out);
        Ok(())
    }

    /// The greatest value or the sum of each window. The greatest is NaN if any is.
    pub fn pool<'a>(
        &self,
        layout: &PoolLayout,
        input: &[f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (&PoolLayout { images, slides, channels, .. }, out) = (layout, &out.into());
        check_slides(images, &slides, channels, out.len())?;
        let len = volume([images, slides[0].inputs, slides[1].inputs, channels]);
        fits(input.len() == len, "input")?;
        self.run_pool(layout, input, out);
        Ok(())
    }

    /// The operands must fit.
    fn run_pool(&self, layout: &PoolLayout, input: &[f32], out: &Out<'_>) {
        let &PoolLayout { images, slides, channels, pooling } = layout;
        let (combine, finish) = (Combine::Pool(pooling), Finish::default());
        let job = Channelwise { images, slides, channels, input, combine, finish, out };
        dispatch_floats!(self.level, |s| job.run(s, self));
    }
}

/// One convolution of a [chain](Cpu::convolve_chain).
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Stage<'a> {
    pub layout: ConvLayout,
    /// From [`Cpu::pack`].
    pub weights: &'a [f32],
    pub finish: Finish<'a>,
}

impl Stage<'_> {
    /// Whether it fits an input and an output of these lengths.
    fn check(&self, input: usize, out: usize) -> Result<(), Misfit> {
        let ConvLayout { images, slides, filter, strides } = self.layout;
        let Filter { sizes: [outputs, _, down, across], method, .. } = filter;
        check_filter(&filter)?;
        check_slides(images, &slides, outputs, out)?;
        fits(slides.map(|slide| slide.taps) == [down, across], "layout")?;
        fits(self.weights.len() == filter.packed_len(), "filter")?;
        fits(reach(self.layout.input_sizes(), strides, 1) <= input, "input")?;
        fits(method == Method::Direct || self.layout.is_dense(), "input")?;
        self.finish.check(outputs, out)?;
        let plain = |it: &Slide| [it.stride, it.dilation, it.spread] == [1; 3];
        let is_winograd = matches!(method, Method::Winograd2 | Method::Winograd4);
        fits(!is_winograd || slides.iter().all(plain), "layout")
    }

    /// It must fit them.
    fn run(&self, cpu: &Cpu, input: &[f32], out: &Out<'_>) {
        let Stage { ref layout, weights, finish } = *self;
        let &ConvLayout { images, slides, filter, .. } = layout;
        let convolution = Convolution { layout, input, weights, finish, out };
        dispatch_floats!(cpu.level, |s| match filter.method {
            Method::Direct | Method::BF16 =>
                direct::convolve(s, cpu, &convolution, (Source::Floats, false)),
            Method::Depthwise | Method::Grouped => {
                let (channels, is_depthwise) =
                    (filter.sizes[0], filter.method == Method::Depthwise);
                let combine = if is_depthwise {
                    Combine::Weigh(weights)
                } else {
                    Combine::Mix(&filter, weights)
                };
                Channelwise { images, slides, channels, input, combine, finish, out }.run(s, cpu);
            }
            Method::Winograd2 | Method::Winograd4 => winograd::convolve(s, cpu, &convolution),
        })
    }
}

/// Operands that fit each other.
struct Convolution<'a> {
    layout: &'a ConvLayout,
    input: &'a [f32],
    weights: &'a [f32],
    finish: Finish<'a>,
    out: &'a Out<'a>,
}

pub(crate) fn check_filter(
    filter @ &Filter { sizes, groups, method }: &Filter,
) -> Result<(), Misfit> {
    let suits = match method {
        Method::Direct => true,
        Method::BF16 => sizes[1].is_multiple_of(2),
        Method::Grouped => filter.has_narrow_groups(),
        Method::Depthwise => sizes[..2] == [groups, 1],
        Method::Winograd2 | Method::Winograd4 => sizes[2..] == [3, 3],
    };
    fits(suits && volume(sizes) > 0 && groups > 0 && sizes[0].is_multiple_of(groups), "filter")
}
