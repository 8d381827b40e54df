//! Which quantized weights stay quantized on a device.

use zmlc_shape::Quantization;

use crate::{Array, Result, Weights};

/// Whether programs read this format directly. Weights in any other are uploaded and stored as `f32`.
pub fn runs_as_blocks(quantization: Quantization) -> bool {
    matches!(quantization, Quantization::Q4_0 | Quantization::Q8_0)
}

/// The block format in which a device holds a weight, if it is one.
pub fn device_blocks(weights: &Weights, name: &str) -> Result<Option<Quantization>> {
    Ok(weights.quantization(name)?.filter(|&blocks| runs_as_blocks(blocks)))
}

/// A weight as a device holds it: floats as they are, and blocks interleaved.
pub fn device_array(weights: &Weights, name: &str) -> Result<Array> {
    Ok(match device_blocks(weights, name)? {
        Some(blocks) => {
            blocks.interleave(weights.shape(name)?, weights.read_stored(name)?.bytes())?
        }
        None => weights.read(name)?,
    })
}
