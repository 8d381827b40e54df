//! Checking how a window moves over its images.

use zmlc_kernel_abi::Slide;

use crate::{Misfit, fits, volume};

/// No size, step or reach along one axis passes this, which keeps all arithmetic on them in range.
const LONGEST: usize = 1 << 31;

pub(crate) fn check_slides(
    images: usize,
    slides: &[Slide; 2],
    channels: usize,
    out: usize,
) -> Result<(), Misfit> {
    for &Slide { inputs, outputs, taps, stride, dilation, spread, pad, .. } in slides {
        let spans = [[inputs, spread], [outputs, stride], [taps, dilation]];
        let bounded = spans.iter().all(|&span| (1..=LONGEST).contains(&volume(span)));
        fits(bounded && pad.unsigned_abs() <= LONGEST as u64 && stride.min(spread) == 1, "layout")?;
    }
    let len = volume([images, slides[0].outputs, slides[1].outputs, channels]);
    fits(len > 0 && out == len, "output")
}
