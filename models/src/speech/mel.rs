//! Whisper's log-mel spectrogram.

use std::f64::consts::TAU;

use zmlc_compiler::{Result, prelude::*};

use crate::Json;

pub(super) struct Mel {
    pub rate: usize,
    /// The samples in a frame, and from one frame to the next.
    pub frame: usize,
    pub hop: usize,
    pub bands: usize,
    /// A row for each band.
    filters: Array,
}

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for each factor of 6.4.
fn hertz(mels: f64) -> f64 {
    if mels < 15.0 { mels * 200.0 / 3.0 } else { 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0) }
}

impl Mel {
    pub fn new(json: &Json, bands: usize) -> Result<Mel> {
        json.expect("feature_size", bands)?;
        json.expect("dither", 0)?;
        json.expect("padding_value", 0)?;
        let size = |key: &str, default: usize, most: usize| match json.size(key, Some(default))? {
            size if size <= most => Ok(size),
            _ => Err(json.unsupported(key, &format!("up to {most}"))),
        };
        let (rate, frame) = (size("sampling_rate", 16_000, 192_000)?, size("n_fft", 400, 4096)?);
        let bins = frame / 2 + 1;
        // Triangles of equal area, evenly spaced in mels up to 8 kHz.
        let corner =
            |index: usize| hertz((15.0 + 27.0 * 8f64.log(6.4)) * index as f64 / (bands + 1) as f64);
        let weight = |at: usize| {
            let [low, peak, high] = [0, 1, 2].map(|step| corner(at / bins + step));
            let frequency = (at % bins * (rate / 2)) as f64 / (bins - 1).max(1) as f64;
            ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak)).max(0.0)
                * 2.0
                / (high - low)
        };
        let filters =
            Array::from_scalars(shape![d = bands, f = bins; f32], (0..bands * bins).map(weight))?;
        Ok(Mel { rate, frame, hop: size("hop_length", 160, frame)?, bands, filters })
    }

    /// The logarithm of the power in each frame `s` and band `d`.
    pub fn forward(&self, samples: Tensor) -> Tensor {
        let hann =
            0.5 - 0.5 * (Tensor::arange(self.frame, DType::F32) * (TAU / self.frame as f64)).cos();
        let spectra = samples.stft(0, hann, self.hop).named(["s", "f"]);
        let power = spectra.real().square() + spectra.imag().square();
        power.dot(Tensor::constant(&self.filters), "f").maximum(1e-10).log10()
    }

    /// What the encoder takes, given the `peak` of the whole recording and how many `frames` are more than padding.
    pub fn features(logarithms: Tensor, peak: Tensor, frames: Tensor) -> Tensor {
        frames
            .length_mask(("s", logarithms.dim("s")))
            .select((logarithms.maximum(peak - 8) + 4) / 4, 0)
    }
}
