//! Changing the rate of samples as they are decoded, so that only the result is ever held.

use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, WindowFunction,
    audioadapter_buffers::direct::InterleavedSlice,
};

use crate::source::Reason;

const RATES: std::ops::RangeInclusive<u32> = 1000..=768_000;
const CHUNK: usize = 4096;

pub(super) struct Resampler {
    /// `None` if the rate stays.
    filter: Option<Async<f32>>,
    rates: [u64; 2],
    pushed: u64,
    pending: Vec<f32>,
    done: Vec<f32>,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Result<Resampler, Reason> {
        if let Some(rate) = [from, to].into_iter().find(|rate| !RATES.contains(rate)) {
            return Err(format!(
                "a rate of {rate} Hz is outside {} to {}",
                RATES.start(),
                RATES.end()
            )
            .into());
        }
        // A filter as long in time at any rate is equally sharp.
        let taps = 128 * from.div_ceil(to).min(48) as usize;
        let (ratio, sinc) = (
            f64::from(to) / f64::from(from),
            SincInterpolationParameters::new(taps, WindowFunction::Blackman),
        );
        let filter = (from != to)
            .then(|| Async::new_sinc(ratio, 1.0, &sinc, CHUNK, 1, FixedAsync::Input))
            .transpose()?;
        Ok(Resampler {
            filter,
            rates: [from, to].map(u64::from),
            pushed: 0,
            pending: Vec::new(),
            done: Vec::new(),
        })
    }

    pub fn push(&mut self, samples: impl Iterator<Item = f32>) -> Result<(), Reason> {
        let Some(filter) = &mut self.filter else {
            self.done.extend(samples);
            return Ok(());
        };
        for sample in samples {
            self.pending.push(sample);
            self.pushed += 1;
            if self.pending.len() == CHUNK {
                self.done.extend(
                    filter
                        .process(&InterleavedSlice::new(&self.pending, 1, CHUNK)?, None)?
                        .take_data(),
                );
                self.pending.clear();
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<f32>, Reason> {
        let Some(delay) = self.filter.as_ref().map(|filter| filter.output_delay()) else {
            return Ok(self.done);
        };
        let len = (self.pushed * self.rates[1]).div_ceil(self.rates[0]) as usize;
        while self.done.len() < delay + len {
            self.push(std::iter::repeat_n(0.0, CHUNK))?;
        }
        self.done.truncate(delay + len);
        self.done.drain(..delay);
        Ok(self.done)
    }
}
