//! Weights of a few bits, with a scale for each block.

use zmlc_compiler::{Tensor, nn};
use zmlc_runtime::DType;

use crate::{
    call::{Call, axis},
    fault::{Result, ensure},
    ops::{
        Operator, one,
        quantize::{Scaling, by_blocks},
        sizes::{divided, product, regrouped, sizes},
    },
};

pub(super) const OPERATORS: &[Operator] = &[
    one("GatherBlockQuantized", "bits block_size gather_axis quantize_axis", gather),
    // `accuracy_level` only allows less precision.
    one("MatMulNBits", "K N accuracy_level bits block_size", multiply),
];

fn bits(n: &Call<'_, '_>) -> Result<usize> {
    let bits = n.or("bits", 4)?;
    ensure!([2, 4, 8].contains(&bits), "codes of {bits} bits are not supported");
    Ok(bits)
}

/// The first `count` codes in the bytes along the last axis, each byte's lowest first.
fn unpacked(bytes: Tensor, bits: usize, count: usize) -> Tensor {
    let codes =
        (bytes.unsqueeze(-1) >> (Tensor::arange(8 / bits, DType::U8) * bits)) & ((1 << bits) - 1);
    let all =
        regrouped(codes, bytes.rank().saturating_sub(1), 2, &[product(&[bytes.dim(-1), 8 / bits])]);
    if all.dim(-1) == count { all } else { all.slice(-1, ..count) }
}

fn multiply(n: &Call<'_, '_>) -> Result<Tensor> {
    n.without(&[(4, "g_idx")])?;
    let ([x, packed, scales], bits) = (n.first()?, bits(n)?);
    let (depth, rows, block) =
        (n.positive("K", None)?, n.positive("N", None)?, n.positive("block_size", None)?);
    let blocks = depth.div_ceil(block);
    let codes =
        packed.reshape([rows, blocks, divided(product(&[block, bits]), 8, "bits of a byte")?]);
    let zeros = n.optional(3)?.map(|zeros| match zeros.dtype() {
        DType::U8 => zeros.reshape([rows, (blocks * bits).div_ceil(8)]),
        _ => zeros.reshape([rows, blocks]),
    });
    let matrix = codes.dequantize_blocks(bits, scales.reshape([rows, blocks]), zeros);
    let matrix = if blocks * block == depth { matrix } else { matrix.slice(1, ..depth) };
    Ok(nn::Linear::new(matrix, n.optional(5)?).forward(x))
}

/// Only the rows that are asked for are decoded.
fn gather(n: &Call<'_, '_>) -> Result<Tensor> {
    let ([table, ids, scales], bits, block) =
        (n.first()?, bits(n)?, n.positive("block_size", Some(128))?);
    let [axis, blocked] = [("gather_axis", 0), ("quantize_axis", 1)]
        .map(|(name, default)| axis(n.or(name, default)?, table.rank()));
    let (axis, blocked, is_packed) = (axis?, blocked?, table.dtype() == DType::U8);
    ensure!(
        axis < blocked && (!is_packed || blocked + 1 == table.rank()),
        "its `quantize_axis` must come after its `gather_axis`, and be the last for bytes"
    );
    let rows =
        |x: Tensor| if x.dtype().bits() == 4 { x.convert(DType::I8) } else { x }.take(axis, ids);
    let (codes, scale, zero) = (rows(table), rows(scales), n.optional(3)?.map(rows));
    let (codes, zero) = match is_packed {
        true => {
            let zero = zero.map_or(scale.full_like(1 << (bits - 1)), |zero| {
                unpacked(zero, bits, scale.dim(-1))
            });
            (unpacked(codes, bits, product(&[codes.dim(-1), 8 / bits])), Some(zero))
        }
        false => (codes, zero),
    };
    let blocked = blocked + ids.rank() - 1;
    let values = Scaling { scale, zero }
        .map(|values| by_blocks(values, blocked, block, codes.dim(blocked)))
        .dequantize(codes);
    // An index outside the table gives zeros.
    let (size, after) = (table.dim(axis) as i64, vec![1.into(); table.rank() - axis - 1]);
    let is_inside = (ids.convert(DType::I64).ge(-size) & ids.convert(DType::I64).lt(size))
        .reshape([sizes(ids), after].concat());
    Ok(is_inside.select(values, 0).convert(scales.dtype()))
}
