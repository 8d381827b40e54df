//! Convolutions and pooling, of images whose channels lie innermost.

mod channelwise;
mod direct;
mod phase;
pub(crate) mod winograd;

use zmlc_kernel_abi::{ConvLayout, Filter, Method, PoolLayout, Slide};

use self::channelwise::{Channelwise, Combine};
use crate::{Cpu, Misfit, Out, finish::Finish, fits, reach, simd::dispatch_floats, volume};

/// No size, step or reach along one axis passes this, which keeps all arithmetic on them in range.
const LONGEST: usize = 1 << 31;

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
        let (&ConvLayout { images, slides, filter, strides }, out) = (layout, &out.into());
        let Filter { sizes: [outputs, inputs, down, across], groups, method } = filter;
        check_filter(&filter)?;
        check_slides(images, &slides, outputs, out)?;
        fits(slides.map(|slide| slide.taps) == [down, across], "layout")?;
        fits(weights.len() == filter.packed_len(), "filter")?;
        let sizes = [images, slides[0].inputs, slides[1].inputs, volume([inputs, groups])];
        fits(reach(sizes, strides, 1) <= input.len(), "input")?;
        fits(method == Method::Direct || is_dense(sizes, strides), "input")?;
        finish.check(outputs, out.len())?;
        let convolution = Convolution { layout, input, weights, finish, out };
        match method {
            Method::Direct => {
                dispatch_floats!(self.level, |s| direct::convolve(s, self, &convolution))
            }
            Method::Depthwise => {
                let (channels, combine) = (outputs, Combine::Weigh(weights));
                let job = Channelwise { images, slides, channels, input, combine, finish, out };
                dispatch_floats!(self.level, |s| job.run(s, self));
            }
            Method::Winograd2 | Method::Winograd4 => {
                let plain = |it: &Slide| [it.stride, it.dilation, it.spread] == [1; 3];
                fits(slides.iter().all(plain), "layout")?;
                dispatch_floats!(self.level, |s| winograd::convolve(s, self, &convolution));
            }
        }
        Ok(())
    }

    /// The greatest value or the sum of each window. The greatest is NaN if any is.
    pub fn pool<'a>(
        &self,
        layout: &PoolLayout,
        input: &[f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (&PoolLayout { images, slides, channels, pooling }, out) = (layout, &out.into());
        check_slides(images, &slides, channels, out)?;
        let len = volume([images, slides[0].inputs, slides[1].inputs, channels]);
        fits(input.len() == len, "input")?;
        let (combine, finish) = (Combine::Pool(pooling), Finish::default());
        let job = Channelwise { images, slides, channels, input, combine, finish, out };
        dispatch_floats!(self.level, |s| job.run(s, self));
        Ok(())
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

pub(crate) fn check_filter(&Filter { sizes, groups, method }: &Filter) -> Result<(), Misfit> {
    let suits = match method {
        Method::Direct => true,
        Method::Depthwise => sizes[..2] == [groups, 1],
        Method::Winograd2 | Method::Winograd4 => groups == 1 && sizes[2..] == [3, 3],
    };
    fits(suits && volume(sizes) > 0 && groups > 0 && sizes[0].is_multiple_of(groups), "filter")
}

fn check_slides(
    images: usize,
    slides: &[Slide; 2],
    channels: usize,
    out: &Out<'_>,
) -> Result<(), Misfit> {
    for &Slide { inputs, outputs, taps, stride, dilation, spread, pad } in slides {
        let spans = [[inputs, spread], [outputs, stride], [taps, dilation]];
        let bounded = spans.iter().all(|&span| (1..=LONGEST).contains(&volume(span)));
        fits(bounded && pad.unsigned_abs() <= LONGEST as u64 && stride.min(spread) == 1, "layout")?;
    }
    let len = volume([images, slides[0].outputs, slides[1].outputs, channels]);
    fits(len > 0 && out.len() == len, "output")
}

fn is_dense(sizes: [usize; 4], strides: [usize; 4]) -> bool {
    let dense = |axis: usize| sizes[axis + 1..].iter().copied().fold(1, usize::saturating_mul);
    (0..4).all(|axis| sizes[axis] == 1 || strides[axis] == dense(axis))
}
