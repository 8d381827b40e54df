//! Which nodes of 16-bit floats compute in f32.
//!
//! ONNX Runtime's CPU has few kernels for them. It widens the inputs of any other node, and does not round between two such
//! nodes. Models rely on that: the squares in a norm, say, need not fit an f16.

use crate::{
    call::Call,
    fault::Result,
    value::{Value, is_narrow},
};
use zmlc_compiler::Tensor;

const ALL: usize = usize::MAX;

/// They move values, so they gain nothing by widening what was never wide, such as a table or a cache.
const MOVING: &str = "CenterCropPad Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND \
     Pad Reshape ReverseSequence Scatter ScatterElements ScatterND Slice SpaceToDepth Split Squeeze TensorScatter Tile \
     Transpose Trilu Unsqueeze";

/// The outputs of a node whose operator is `f`.
pub(super) fn translate(
    call: Call<'_, '_>,
    f: impl Fn(&Call<'_, '_>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Value>> {
    let (declared, widened) = (f(&call)?, widened(&call));
    if widened == 0 {
        return Ok(declared.into_iter().map(Value::folded).collect());
    }
    // The first translation has checked the inputs' types and found the outputs'. Its ops go unused.
    let wide = f(&Call { widened, ..call })?.into_iter();
    Ok(wide.zip(declared).map(|(wide, it)| Value::carried(wide, it.dtype())).collect())
}

/// How many of the node's first inputs it takes in f32, if they are narrower.
fn widened(n: &Call<'_, '_>) -> usize {
    let mut narrow = n.inputs.iter().filter(|it| it.shape().is_ok_and(|it| is_narrow(it.dtype())));
    let is_carried = |value: &Value| matches!(value, Value::Carried(_));
    match &*n.node.operator {
        _ if narrow.clone().next().is_none() => 0,
        // These ask what the declared type holds.
        "BitCast" | "IsInf" => 0,
        "Cast" | "CastLike" => usize::from(is_carried(n.value(0))),
        // These read tables and caches where they lie, and sum in f32 as it is.
        "EmbedLayerNormalization" | "GatherBlockQuantized" | "GroupQueryAttention" => 0,
        "Attention" if n.has(4) => 0,
        "MultiHeadAttention" if n.has(6) => 0,
        "MatMulNBits" => 1,
        "ScatterElements" | "ScatterND" if n.or("reduction", "none").ok() != Some("none") => ALL,
        name if MOVING.split(' ').any(|it| it == name) => {
            let is_wide =
                narrow.clone().any(is_carried) && narrow.all(|it| !matches!(it, Value::Traced(_)));
            if is_wide { ALL } else { 0 }
        }
        _ => ALL,
    }
}
