//! Packs one block. The order of the float operations is GGML's, so the bits match.

use crate::f16;

/// Fills a block, or gives back the value that it cannot hold.
pub(super) type Encoder = fn(&[f32; 32], &mut [u8]) -> Result<(), f32>;

pub(super) fn q4_0(values: &[f32; 32], block: &mut [u8]) -> Result<(), f32> {
    let inverse = write_scale(values, block, |extreme| extreme / -8.0)?;
    let level = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in block[2..].iter_mut().enumerate() {
        *byte = level(values[i]) | level(values[i + 16]) << 4;
    }
    Ok(())
}

pub(super) fn q8_0(values: &[f32; 32], block: &mut [u8]) -> Result<(), f32> {
    let inverse = write_scale(values, block, |extreme| extreme.abs() / 127.0)?;
    for (byte, value) in block[2..].iter_mut().zip(values) {
        *byte = ((value * inverse).round() as i8).cast_unsigned();
    }
    Ok(())
}

/// Derives the scale from the first value of greatest magnitude, and returns its reciprocal.
fn write_scale(values: &[f32], block: &mut [u8], scale: fn(f32) -> f32) -> Result<f32, f32> {
    let mut extreme = 0.0f32;
    for &value in values {
        if !value.is_finite() {
            return Err(value);
        } else if value.abs() > extreme.abs() {
            extreme = value;
        }
    }
    let scale = scale(extreme);
    let stored = f16::from_f32(scale);
    if !stored.is_finite() {
        return Err(extreme);
    }
    block[..2].copy_from_slice(&stored.to_le_bytes());
    Ok(if scale == 0.0 { 0.0 } else { scale.recip() })
}
