//! Convolutions whose input or result is never stored in f32.

use std::ops::Range;

use half::bf16;
use zmlc_kernel_abi::{MapCall, Method};

use super::{Convolution, Stage, direct};
use crate::{
    Cpu, Elements, Floats, Misfit, Out, fits, map,
    simd::{Integers, dispatch_floats, vectorized},
    volume,
};

/// The dense input of [`Cpu::convolve_linked`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Image<'a> {
    Wide(&'a [f32]),
    /// Pairs of bf16, for a filter in bf16.
    Narrow(&'a [f32]),
    /// The result of a map that [makes pixels](MapCall::makes_rows), each of which is computed as it is needed.
    Mapped(&'a MapCall, &'a [Elements<'a>]),
}

/// Where a convolution's values come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Floats,
    /// The input is paired already.
    Pairs,
    /// This fills in those of some pixels.
    Made(&'a (dyn Fn(Range<usize>, &mut [f32]) + Sync)),
}

impl Cpu {
    /// A convolution as a product. If it `narrows`, it stores pairs of bf16, and may add no array.
    pub fn convolve_linked<'a>(
        &self,
        stage: &Stage<'_>,
        image: Image<'_>,
        narrows: bool,
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (Stage { layout, finish, .. }, out) = (stage, &out.into());
        let (sizes @ [.., channels], method) = (layout.input_sizes(), layout.filter.method);
        let len = match image {
            Image::Wide(values) => values.len(),
            Image::Narrow(pairs) => {
                fits(method == Method::BF16, "input").map(|()| 2 * pairs.len())?
            }
            Image::Mapped(call, operands) => {
                map::check_all(call, operands, volume(sizes))?;
                fits(call.makes_rows(channels), "input").map(|()| volume(sizes))?
            }
        };
        stage.check(len, out.len() << usize::from(narrows))?;
        fits(matches!(method, Method::Direct | Method::BF16) && layout.is_dense(), "layout")?;
        let is_even = (layout.filter.sizes[0] / layout.filter.groups).is_multiple_of(2);
        fits(!narrows || is_even && finish.before.or(finish.after).is_none(), "output")?;
        dispatch_floats!(self.level, |s| run(s, self, stage, image, (out, narrows)));
        Ok(())
    }
}

fn run<S: Integers>(
    s: S,
    cpu: &Cpu,
    stage: &Stage<'_>,
    image: Image<'_>,
    (out, narrows): (&Out<'_>, bool),
) {
    let (&Stage { ref layout, weights, finish }, channels) = (stage, stage.layout.input_sizes()[3]);
    let convolve = |input, source: Source<'_>| {
        direct::convolve(
            s,
            cpu,
            &Convolution { layout, input, weights, finish, out },
            (source, narrows),
        );
    };
    match image {
        Image::Wide(values) => convolve(values, Source::Floats),
        Image::Narrow(pairs) if s.multiplies_pairs() => convolve(pairs, Source::Pairs),
        Image::Narrow(pairs) => {
            let values = Floats::BF16(bytemuck::cast_slice::<_, bf16>(pairs));
            let widen = |pixels: Range<usize>, to: &mut [f32]| {
                vectorized!(s, values.widen(s, pixels.start * channels, to))
            };
            convolve(&[], Source::Made(&widen));
        }
        Image::Mapped(call, operands) => {
            let rows = map::RowMaker::new(call, operands, channels);
            // SAFETY: the map was checked.
            convolve(&[], Source::Made(&|pixels, to| unsafe { rows.make(s, pixels, to) }));
        }
    }
}
