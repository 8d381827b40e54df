//! Laying out a filter or a matrix for the kernels that read it.

use zmlc_kernel_abi::{Filter, Method, PACKED_CHANNELS, PackCall};

use crate::{
    Cpu, Floats, Misfit, Out,
    conv::{check_filter, winograd},
    fits,
    gather::Strided,
    panel::{Panels, narrow::Lines},
    reach,
    simd::{Simd, dispatch_floats},
};

impl Cpu {
    /// Packs a filter, each of whose outputs is first multiplied by its factor in `scale`. Only a `Cpu`
    /// with the same instruction set can use the result.
    pub fn pack<'a>(
        &self,
        call: &PackCall,
        values: Floats<'_>,
        scale: Option<&[f32]>,
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (&PackCall { filter, strides, .. }, out) = (call, out.into());
        check_filter(&filter)?;
        fits(reach(filter.sizes, strides, 1) <= values.len(), "filter")?;
        fits(scale.is_none_or(|scale| scale.len() == filter.sizes[0]), "scale")?;
        fits(out.len() == filter.packed_len(), "output")?;
        let (packing, out) = (Packing { filter, strides, values, scale }, out.zeroed());
        dispatch_floats!(self.level, |s| packing.run(s, self, out));
        Ok(())
    }
}

struct Packing<'a> {
    filter: Filter,
    strides: [usize; 4],
    values: Floats<'a>,
    scale: Option<&'a [f32]>,
}

impl Packing<'_> {
    fn run<S: Simd>(&self, s: S, cpu: &Cpu, out: &mut [f32]) {
        let Filter { sizes: [outputs, inputs, down, across], groups, method } = self.filter;
        if matches!(method, Method::Depthwise | Method::Grouped) {
            return self.taps(s, 0..outputs, out, outputs.next_multiple_of(PACKED_CHANNELS));
        }
        let (columns, size) = (outputs / groups, out.len() / groups);
        let lines = size / columns.next_multiple_of(PACKED_CHANNELS);
        let panels = Panels { values: &[], lines, columns, stored: Lines::Wide };
        for (group, out) in out.chunks_mut(size).enumerate() {
            cpu.pool.for_chunks(out, lines * S::PANEL, 8 * size, |index, out| {
                let (_, own, stride) = panels.panel::<S>(index);
                let own = group * columns + own.start..group * columns + own.end;
                if method == Method::Direct {
                    return self.taps(s, own, out, stride);
                }
                let mut taps = vec![0.0; down * across * inputs * stride];
                self.taps(s, own, &mut taps, stride);
                match method {
                    Method::BF16 => Lines::new(s, true).narrow(&taps, stride, out),
                    _ => winograd::transform_filter(method, &taps, out),
                }
            });
        }
    }

    /// Fills a line for each tap and input with these outputs' weights.
    fn taps<S: Simd>(&self, s: S, outputs: std::ops::Range<usize>, out: &mut [f32], stride: usize) {
        let ([_, inputs, _, across], [output, input, y, x]) = (self.filter.sizes, self.strides);
        for (tap, out) in out.chunks_mut(inputs * stride).enumerate() {
            let start = outputs.start * output + tap / across * y + tap % across * x;
            let source = Strided { values: self.values, start, strides: [input, output] };
            source.gather(s, [inputs, outputs.len()], out, stride);
            let Some(scale) = self.scale else { continue };
            for line in out.chunks_mut(stride) {
                line.iter_mut().zip(&scale[outputs.clone()]).for_each(|(weight, by)| *weight *= by);
            }
        }
    }
}
