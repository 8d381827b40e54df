//! Which quantized weights stay quantized on a device.

use zmlc_shape::{ALIGNMENT, AlignedBytes, Quantization};
use zmlc_weights::internal::file;

use crate::{Array, Buffer, DType, Device, Error, Parameter, PlatformKind, Result, Shape, Weights};

/// The formats that programs of earlier releases take as `f32`.
const ONCE_WIDENED: [Quantization; 6] = {
    use Quantization::*;
    [Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K]
};

/// Refuses blocks that have the size of those which a program takes, and another meaning.
pub fn check_format(weight: &Parameter, given: Option<Quantization>) -> Result<()> {
    use Quantization::*;
    let Some(given) = given else { return Ok(()) };
    // Programs that name no format had only these, whose sizes tell them apart.
    let is_unnamed = [Q4_0, Q8_0].contains(&given) || ONCE_WIDENED.contains(&given);
    match weight.blocks.as_deref().map_or(is_unnamed, |taken| taken == given.name()) {
        true => Ok(()),
        false => Err(Error::Arguments {
            problem: format!(
                "weight `{}` is given as {given} blocks",
                zmlc_shape::Escaped(&weight.name)
            ),
            expected: weight.blocks.as_ref().map_or_else(
                || weight.shape.to_string(),
                |it| format!("{} blocks", zmlc_shape::Escaped(it)),
            ),
        }),
    }
}

/// The block format in which a device holds a weight, if it is one. `taken` is the shape that a program gives it.
pub fn device_blocks(
    weights: &Weights,
    name: &str,
    taken: Option<&Shape>,
) -> Result<Option<Quantization>> {
    let is_wide = taken.is_some_and(|shape| shape.dtype() == DType::F32);
    let stays = |blocks: &Quantization| !(is_wide && ONCE_WIDENED.contains(blocks));
    Ok(weights.quantization(name)?.filter(stays))
}

/// A weight as a device holds it: floats as they are, and blocks interleaved.
pub fn device_array(weights: &Weights, name: &str, taken: Option<&Shape>) -> Result<Array> {
    Ok(match device_blocks(weights, name, taken)? {
        Some(blocks) => {
            blocks.interleave(weights.shape(name)?, weights.read_stored(name)?.bytes())?
        }
        None => weights.read(name)?,
    })
}

/// A [`device_array`] for `device`. The CPU would go on using an aligned one where it lies, so that is copied out of its file, which may be overwritten.
pub(crate) fn array_to_upload(
    weights: &Weights,
    name: &str,
    taken: Option<&Shape>,
    device: &Device,
) -> Result<Array> {
    let array = device_array(weights, name, taken)?;
    let bytes = array.bytes();
    let is_used_in_place = device.platform_kind() == PlatformKind::Cpu
        && bytes.as_ptr().addr().is_multiple_of(ALIGNMENT);
    Ok(match is_used_in_place && file::is_mapped(bytes) {
        true => Array::from_bytes(array.shape().clone(), AlignedBytes::copy_of(bytes)?)?,
        false => array,
    })
}

/// The values of blocks that were uploaded before it was known that a program takes them as `f32`.
pub(crate) fn widened(uploaded: &Buffer, taken: &Shape) -> Result<Option<Array>> {
    let holds = |blocks: &Quantization| {
        blocks.interleaved_shape(taken).is_ok_and(|shape| shape.same_type(uploaded.shape()))
    };
    let is_candidate = (uploaded.shape().dtype(), taken.dtype()) == (DType::U8, DType::F32);
    let blocks = is_candidate.then(|| ONCE_WIDENED.into_iter().find(holds)).flatten();
    blocks.map(|it| Ok(it.decode_interleaved(taken, uploaded.to_array()?.bytes())?)).transpose()
}
