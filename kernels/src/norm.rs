use crate::{
    Cpu, Floats, Misfit, Out, fits,
    output::Slot,
    simd::{Simd, dispatch_floats, vectorized},
};

/// Layer or RMS normalization of rows as long as `weight`.
#[derive(Debug, Clone, Copy)]
pub struct Norm<'a> {
    /// Whether the mean is subtracted first.
    pub centered: bool,
    /// Added to the mean square.
    pub eps: f32,
    /// The scale.
    pub weight: Floats<'a>,
    /// The shift.
    pub bias: Option<Floats<'a>>,
}

impl Norm<'_> {
    pub(crate) fn check(&self, width: usize) -> Result<(), Misfit> {
        let bias = self.bias.is_none_or(|bias| bias.len() == width);
        fits(width > 0 && self.weight.len() == width && bias, "norm")
    }

    /// Normalizes whole rows.
    pub(crate) fn apply<S: Simd, T: Slot>(&self, s: S, rows: &[f32], out: &mut [T]) {
        let width = self.weight.len();
        vectorized!(s, {
            for (row, out) in rows.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                let mean =
                    if self.centered { total::<S, false>(s, row, 0.0) / width as f32 } else { 0.0 };
                let scale =
                    (total::<S, true>(s, row, mean) / width as f32 + self.eps).sqrt().recip();
                for at in (0..width).step_by(S::LANES) {
                    let x = s.mul(s.sub(s.read(&row[at..]), s.splat(mean)), s.splat(scale));
                    let y = s.mul(x, self.weight.read(s, at));
                    let y = if let Some(bias) = self.bias { s.add(y, bias.read(s, at)) } else { y };
                    s.write(&mut out[at..], y);
                }
            }
        })
    }
}

/// The sum of the distances from `mean`, or of their squares.
#[inline(always)]
fn total<S: Simd, const SQUARED: bool>(s: S, row: &[f32], mean: f32) -> f32 {
    let (mut sums, chunks) = ([s.zero(); 2], row.chunks_exact(2 * S::LANES));
    let rest = chunks.remainder().iter().map(|x| x - mean);
    for chunk in chunks {
        for i in 0..2 {
            let x = s.sub(s.read(&chunk[i * S::LANES..]), s.splat(mean));
            sums[i] = if SQUARED { s.fma(x, x, sums[i]) } else { s.add(x, sums[i]) };
        }
    }
    rest.fold(s.sum(s.add(sums[0], sums[1])), |sum, x| sum + if SQUARED { x * x } else { x })
}

impl Cpu {
    /// Normalizes each row of `input`.
    pub fn normalize<'a>(
        &self,
        norm: &Norm<'_>,
        input: &[f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (width, out) = (norm.weight.len(), out.into());
        norm.check(width)?;
        fits(input.len().is_multiple_of(width) && input.len() == out.len(), "input")?;
        self.normalize_rows(norm, input, out.slots());
        Ok(())
    }

    /// The sizes must have been checked.
    pub(crate) fn normalize_rows<T: Slot>(&self, norm: &Norm<'_>, input: &[f32], out: &mut [T]) {
        let chunk = 4096usize.next_multiple_of(norm.weight.len());
        self.pool.for_chunks(out, chunk, 8 * input.len(), |index, out| {
            dispatch_floats!(self.level, |s| norm.apply(s, &input[index * chunk..], out));
        });
    }
}
