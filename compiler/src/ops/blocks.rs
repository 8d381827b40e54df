//! The portable decoding of quantized weights.

use zmlc_runtime::{DType, Shape, shapes::Quantization};

use crate::{
    Tensor,
    error::{Fault, refuse},
    tensor::Origin,
    trace::state::op,
};

/// `tensors`, with the ops that decode each quantized weight recorded in its place.
pub(crate) fn decoded(tensors: &[Tensor]) -> Vec<Tensor> {
    let decode = |&tensor: &Tensor| match tensor.origin {
        Origin::Blocks(..) => {
            op("decode", &[tensor], || tensor.through_blocks(Ok)?.reshaped(tensor.shape.clone()))
        }
        _ => tensor,
    };
    tensors.iter().map(decode).collect()
}

impl Tensor {
    /// Applies `select`, which must leave the last axis alone. A quantized weight is decoded only
    /// afterwards, so rows that were not selected cost nothing.
    pub(crate) fn through_blocks(
        self,
        select: impl FnOnce(Tensor) -> Result<Tensor, Fault>,
    ) -> Result<Tensor, Fault> {
        let Origin::Blocks(name, format) = self.origin else { return select(self) };
        let blocks =
            select(Tensor::described(format.storage_shape(self.shape)?, Origin::Weight(name)))?;
        // Each block is an f16 scale, then 32 values.
        let (scale, values) =
            (blocks.slice(-1, ..2).bitcast(DType::F16).convert(DType::F32), blocks.slice(-1, 2..));
        let values = match format {
            Quantization::Q8_0 => values.bitcast(DType::I8).convert(DType::F32),
            Quantization::Q4_0 => {
                Tensor::concat([values & 15, values >> 4], -1).convert(DType::F32) - 8
            }
            other => refuse!("programs cannot read {other} blocks"),
        };
        let leading = &blocks.shape.dims()[..blocks.rank().saturating_sub(2)];
        (values * scale.unsqueeze(-1))
            .reshaped(Shape::new(DType::F32, leading.iter().chain(self.shape.dims().last())))
    }
}
