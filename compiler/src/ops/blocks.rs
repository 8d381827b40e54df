//! The portable decoding of quantized weights, whose blocks are interleaved.

use zmlc_runtime::{DType, Dim, Shape, shapes::Quantization};

use crate::{
    Tensor,
    error::{Fault, refuse},
    ir::Composite,
    tensor::Origin,
    trace::{site::op, state},
};

const ROWS: usize = Quantization::INTERLEAVED_ROWS;

impl Tensor {
    /// The bytes of a quantized weight, and their format.
    pub(crate) fn blocks(self) -> Result<Option<(Tensor, Quantization)>, Fault> {
        let Origin::Blocks(name, format) = self.origin else { return Ok(None) };
        // Groups of rows and blocks of columns keep the names of the rows and the columns.
        let stored = format.interleaved_shape(self.shape)?;
        let names =
            [None].into_iter().chain(self.shape.dims().iter().rev().map(Dim::name)).chain([None]);
        let mut dims: Vec<Dim> =
            stored.dims().iter().rev().zip(names).map(|(dim, name)| dim.with_name(name)).collect();
        dims.reverse();
        Ok(Some((Tensor::described(Shape::new(DType::U8, dims), Origin::Weight(name)), format)))
    }

    /// The same values, with the ops that decode a quantized weight recorded.
    pub(crate) fn decoded(self) -> Tensor {
        let Origin::Blocks(name, _) = self.origin else { return self };
        op("decode", &[self], || {
            if let Some(known) = state::with(|trace| Ok(trace.decoded()?.get(name).copied()))?
                && known.shape.same_type(self.shape)
            {
                return Ok(known.relabelled(self.shape.clone()));
            }
            let Some((bytes, format)) = self.blocks()? else { return Ok(self) };
            let sizes: Vec<usize> = bytes.shape.sizes().collect();
            let (matrices, groups) =
                (sizes[..sizes.len() - 3].iter().product::<usize>(), bytes.dim(-3));
            let rows = decode(
                format,
                unweave(bytes.reshape([matrices * groups, bytes.dim(-2), bytes.dim(-1)])),
            )?;
            let padded = rows.reshape([matrices, groups * ROWS, self.dim(-1)]);
            let values =
                padded.slice(1, ..self.shape.dim(-2).unwrap_or(1)).reshaped(self.shape.clone())?;
            let values = values.stands_for(Composite::Decode(format), &[bytes])?;
            state::with(|trace| Ok(trace.decoded()?.insert(name, values))).map(|_| values)
        })
    }

    /// [`take`](Tensor::take) of a quantized matrix's rows, which decodes only those. `ids` must lie within it.
    pub(crate) fn take_rows(
        self,
        bytes: Tensor,
        format: Quantization,
        ids: Tensor,
    ) -> Result<Tensor, Fault> {
        let (flat, bytes) = (ids.flatten(), bytes.unnamed());
        let parts = unweave(bytes.take(0, flat / ROWS)).map(|part| {
            let lanes = (flat % ROWS)
                .spread(&[0], &[part.dim(0), 1, part.dim(2), part.dim(3)].map(Into::into))?;
            Ok::<_, Fault>(part.take_along(1, lanes))
        });
        let [scales, values] = parts;
        let dims = ids.shape.dims().iter().chain(self.shape.dims().last());
        decode(format, [scales?, values?])?.reshaped(Shape::new(DType::F32, dims))
    }
}

/// From `[group, block, byte]` to the scales' and the values' bytes, each as `[group, row, block, byte]`.
fn unweave(woven: Tensor) -> [Tensor; 2] {
    let [groups, blocks, size] = [0, 1, 2].map(|axis| woven.dim(axis));
    let lines = (size / ROWS - 2) / 4;
    let scales = woven.slice(2, ..2 * ROWS).reshape([groups, blocks, ROWS, 2]).swap_axes(1, 2);
    let values =
        woven.slice(2, 2 * ROWS..).reshape([groups, blocks, lines, ROWS, 4]).move_axis(3, 1);
    [scales, values.reshape([groups, ROWS, blocks, 4 * lines])]
}

/// A block is an f16 scale and 32 values.
fn decode(format: Quantization, [scales, values]: [Tensor; 2]) -> Result<Tensor, Fault> {
    let values = match format {
        Quantization::Q8_0 => values.bitcast(DType::I8).convert(DType::F32),
        Quantization::Q4_0 => {
            Tensor::concat([values & 15, values >> 4], -1).convert(DType::F32) - 8
        }
        other => refuse!("programs cannot read {other} blocks"),
    };
    Ok(values * scales.bitcast(DType::F16).convert(DType::F32).unsqueeze(-1))
}
