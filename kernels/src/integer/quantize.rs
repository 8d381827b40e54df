//! Between floats and bytes.

use zmlc_kernel_abi::{Byte, QuantizeCall};

use crate::{
    Cpu, Misfit, Out,
    activation::clamp,
    fits,
    simd::{Integers, Simd, dispatch_floats, vectorized},
};

/// The values in one task.
const CHUNK: usize = 16 << 10;

/// A [`QuantizeCall`] with its operands.
#[derive(Debug, Clone, Copy)]
pub struct Quantize {
    limits: [f32; 2],
    /// The scale, or else its reciprocal.
    factor: f32,
    divides: bool,
    zero: f32,
}

impl Quantize {
    /// One that rounds as the plain ops do.
    pub fn new(QuantizeCall { low, high }: QuantizeCall, scale: f32, zero: f32) -> Quantize {
        Quantize { limits: [low.into(), high.into()], factor: scale, divides: true, zero }
    }

    /// A faster one, which may round the other way next to a tie.
    pub fn inverted(self) -> Quantize {
        match self.divides && self.factor.is_normal() && self.factor.recip().is_normal() {
            true => Quantize { factor: self.factor.recip(), divides: false, ..self },
            false => self,
        }
    }

    /// One that gives the same for values that were not first kept within these bounds.
    pub(super) fn after_clamping(self, bounds: [f32; 2]) -> Option<Quantize> {
        let limits = bounds.map(|x| {
            let steps = if self.divides { x / self.factor } else { x * self.factor };
            (steps.round_ties_even() + self.zero).max(self.limits[0]).min(self.limits[1])
        });
        let ascends = self.factor.is_normal() && self.factor > 0.0 && bounds[0] <= bounds[1];
        (ascends && self.zero.is_finite()).then_some(Quantize { limits, ..self })
    }

    /// The bytes as floats, or NaN.
    #[inline(always)]
    pub(super) fn steps<S: Integers>(&self, s: S, x: S::F) -> S::F {
        let factor = s.splat(self.factor);
        let steps = if self.divides { s.div(x, factor) } else { s.mul(x, factor) };
        clamp(s, s.add(s.round_ties_even(steps), s.splat(self.zero)), self.limits)
    }
}

impl Cpu {
    /// The least and the greatest of some values. Both are NaN if any is.
    pub fn range(&self, values: &[f32]) -> [f32; 2] {
        let mut parts = vec![[0.0; 2]; values.len().div_ceil(CHUNK)];
        self.pool.for_chunks(&mut parts, 1, 8 * values.len(), |index, part| {
            let values = &values[index * CHUNK..values.len().min((index + 1) * CHUNK)];
            part[0] = dispatch_floats!(self.level, |s| vectorized!(s, range(s, values)));
        });
        parts.into_iter().fold([f32::INFINITY, f32::NEG_INFINITY], joined)
    }

    /// The value of each byte.
    pub fn widen(&self, byte: Byte, bytes: &[u8], out: Out<'_>) -> Result<(), Misfit> {
        let out = out.slots();
        fits(out.len() == bytes.len(), "output")?;
        self.pool.for_chunks(out, CHUNK, 8 * bytes.len(), |index, out| {
            for (slot, &bits) in out.iter_mut().zip(&bytes[index * CHUNK..]) {
                slot.write(if byte == Byte::U8 { bits.into() } else { bits.cast_signed().into() });
            }
        });
        Ok(())
    }
}

#[inline(always)]
fn joined([least, most]: [f32; 2], [low, high]: [f32; 2]) -> [f32; 2] {
    match least.is_nan() || low.is_nan() {
        true => [f32::NAN; 2],
        false => [least.min(low), most.max(high)],
    }
}

#[inline(always)]
fn range<S: Simd>(s: S, values: &[f32]) -> [f32; 2] {
    let (mut least, mut most) = ([s.splat(f32::INFINITY); 4], [s.splat(f32::NEG_INFINITY); 4]);
    let (mut nans, chunks) = (s.zero(), values.chunks_exact(4 * S::LANES));
    let mut range = [f32::INFINITY, f32::NEG_INFINITY];
    for &value in chunks.remainder() {
        range = joined(range, [value; 2]);
    }
    for chunk in chunks {
        for i in 0..4 {
            let x = s.read(&chunk[i * S::LANES..]);
            (least[i], most[i]) = (s.min(x, least[i]), s.max(x, most[i]));
            // Zero, unless `x` is NaN.
            nans = s.or(nans, s.min(s.zero(), s.max(s.zero(), x)));
        }
    }
    let least = s.lanes(s.min(s.min(least[0], least[1]), s.min(least[2], least[3])));
    let most = s.lanes(s.max(s.max(most[0], most[1]), s.max(most[2], most[3])));
    let nans = s.lanes(nans);
    for lane in 0..S::LANES {
        range =
            joined(range, [if nans[lane].is_nan() { f32::NAN } else { least[lane] }, most[lane]]);
    }
    range
}
