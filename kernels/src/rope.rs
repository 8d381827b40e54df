use std::mem::MaybeUninit;

use crate::{
    Cpu, Misfit, Out, RopeLayout, fits,
    simd::{Simd, dispatch_floats, vectorized},
};

impl Cpu {
    /// Rotary position embedding, from tables of cosines and sines.
    pub fn rotate<'a>(
        &self,
        layout: &RopeLayout,
        input: &[f32],
        [cos, sin]: [&[f32]; 2],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let out = out.into().slots();
        let &RopeLayout { width, pairs, interleaved, run } = layout;
        fits(run > 0 && (1..=width / 2).contains(&pairs), "layout")?;
        fits(input.len().is_multiple_of(width) && input.len() == out.len(), "input")?;
        fits(
            !cos.is_empty() && cos.len().is_multiple_of(pairs) && cos.len() == sin.len(),
            "table",
        )?;
        let (rows, positions) = (4096usize.div_ceil(width), cos.len() / pairs);
        self.pool.for_chunks(out, rows * width, 8 * input.len(), |index, out| {
            dispatch_floats!(self.level, |s| vectorized!(s, {
                for (row, out) in (index * rows..).zip(out.chunks_exact_mut(width)) {
                    let (x, at) = (&input[row * width..][..width], row / run % positions * pairs);
                    let angles = [&cos[at..][..pairs], &sin[at..][..pairs]];
                    match interleaved {
                        true => neighbours(x, angles, out),
                        false => halves(s, x, angles, out),
                    }
                    if 2 * pairs < width {
                        out[2 * pairs..].write_copy_of_slice(&x[2 * pairs..]);
                    }
                }
            }));
        });
        Ok(())
    }
}

#[inline(always)]
fn neighbours(x: &[f32], [cos, sin]: [&[f32]; 2], out: &mut [MaybeUninit<f32>]) {
    let pairs = x.as_chunks().0.iter().zip(out.as_chunks_mut().0);
    for (([a, b], out), (cos, sin)) in pairs.zip(cos.iter().zip(sin)) {
        *out = [a * cos - b * sin, b * cos + a * sin].map(MaybeUninit::new);
    }
}

#[inline(always)]
fn halves<S: Simd>(s: S, x: &[f32], [cos, sin]: [&[f32]; 2], out: &mut [MaybeUninit<f32>]) {
    let pairs = cos.len();
    let (first, second) = out[..2 * pairs].split_at_mut(pairs);
    for at in (0..pairs).step_by(S::LANES) {
        let (a, b) = (s.read(&x[at..]), s.read(&x[pairs + at..]));
        let (cos, sin) = (s.read(&cos[at..]), s.read(&sin[at..]));
        s.write(&mut first[at..], s.sub(s.mul(a, cos), s.mul(b, sin)));
        s.write(&mut second[at..], s.add(s.mul(b, cos), s.mul(a, sin)));
    }
}
