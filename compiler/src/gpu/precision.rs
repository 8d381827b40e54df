//! Products in fewer bits than their weights have, if the program asks for that. The weights are rounded once, as they are bound.

use zmlc_kernel_abi::FP8_LARGEST;
use zmlc_runtime::{DType, ProductType};

use super::{
    products::{Product, Stored, is_between_layers, narrow},
    replace::replace,
};
use crate::{
    Tensor,
    ir::{Composite, Graph},
    ops::Dot,
    trace::site::op,
};

/// A matrix with no more outputs than this stays as it is. That spares a router's scores.
const SMALL: usize = 256;
/// The vendors' libraries take fp8 matrices whose sizes are multiples of this.
const MULTIPLE: usize = 16;

pub(super) fn round(graph: &mut Graph) {
    let dtype = match graph.products {
        ProductType::BF16 => DType::BF16,
        ProductType::F16 => DType::F16,
        ProductType::Fp8 => DType::F8E4M3FN,
        _ => return,
    };
    replace(graph, |analysis, node| {
        let suits_fp8 = |it: &Product| {
            analysis.is_main
                && it.sizes[0] > SMALL
                && it.sizes.iter().all(|size| size % MULTIPLE == 0)
                && is_between_layers(analysis, node.results[0])
        };
        let product = Product::of(analysis, node, |it| {
            matches!(it.stored, Stored::Floats(own, _) if own.is_float() && own.bits() > dtype.bits())
                && analysis.is_fixed(it.parts[0])
                && (dtype.bits() > 8 || suits_fp8(it))
        })?;
        let (Stored::Floats(_, across), result) = (product.stored, product.dtypes[1]) else {
            return None;
        };
        product.by(move |tokens, parts| match dtype {
            DType::F8E4M3FN => in_fp8(tokens, parts[0].swap_axes(across, 1), result),
            _ => narrow(tokens.convert(DType::F32), parts[0].convert(dtype), across, result),
        })
    });
}

/// Each token and each of the matrix's rows has a scale. The libraries take only one for all, so those apply to the sums.
fn in_fp8(tokens: Tensor, matrix: Tensor, result: DType) -> Tensor {
    let scales_of = |rows: Tensor| {
        (rows.convert(DType::F32).abs().max(1) / FP8_LARGEST).maximum(f32::MIN_POSITIVE)
    };
    let rounded = |rows: Tensor, scales: Tensor| {
        (rows.convert(DType::F32) / scales.unsqueeze(1))
            .clamp(-FP8_LARGEST, FP8_LARGEST)
            .convert(DType::F8E4M3FN)
    };
    op("fp8", &[tokens, matrix], || {
        let (own, scales) =
            (scales_of(tokens), scales_of(matrix).stands_for(Composite::Fp8Scales, &[matrix])?);
        let bytes = rounded(matrix, scales)
            .bitcast(DType::U8)
            .stands_for(Composite::Fp8, &[matrix, scales])?;
        // Before their scales, the sums can pass f16's range.
        let dot = Dot::new().contract(1, 1).accumulate(if result == DType::BF16 {
            result
        } else {
            DType::F32
        });
        // For a lone token, XLA would widen the matrix.
        let count = tokens.dim(0);
        let padded =
            rounded(tokens, own).pad(0, 0, (count.next_multiple_of(MULTIPLE) - count) as isize, 0);
        let sums = Tensor::barrier(padded).dot_general(bytes.bitcast(DType::F8E4M3FN), dot);
        let sums = Tensor::barrier(sums).slice(0, ..count);
        Ok(sums.convert(DType::F32) * own.unsqueeze(1) * scales)
    })
}
