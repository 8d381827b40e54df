//! Products with a matrix that is stored in fewer bits than f32.

use zmlc_runtime::DType;

use super::{Reader, Replacement, blocks};
use crate::{
    Tensor,
    ir::{self, Composite, Node, Op, Precision, ValueId},
    ops::Dot,
};

/// Up to this many tokens, decoding a matrix for each costs about as much as writing it out once.
const MOST_FUSED_TOKENS: usize = 8;

pub(super) fn find(reader: &Reader<'_>, node: &Node) -> Option<Replacement> {
    let Op::Dot(ir::Dot { batch, summed, precision: Precision::Default }) = &node.op else {
        return None;
    };
    let is_wide =
        |&id: &ValueId| reader.shape(id).dtype() == DType::F32 && !reader.shape(id).is_empty();
    let &[[left], [right]] = &summed.each_ref().map(Vec::as_slice) else { return None };
    (batch[0].is_empty() && node.operands.iter().all(is_wide)).then_some(())?;
    [1, 0].into_iter().find_map(|side| {
        let (matrix, input) = (node.operands[side], node.operands[1 - side]);
        let [mut across, along] = [side, 1 - side].map(|at| [*left, *right][at]);
        let rows = reader.shape(matrix).dim(1 - across as isize).ok()?;
        let mut maker = reader.maker(matrix).filter(|_| reader.shape(matrix).rank() == 2)?;
        if let Op::Transpose { order } = &maker.op {
            (maker, across) = (reader.maker(maker.operands[0])?, order[across]);
        }
        let stored = *maker.operands.first()?;
        let format = match maker.op {
            Op::Composite(Composite::Decode(format)) if across == 1 => Some(format),
            Op::Convert if [DType::BF16, DType::F16].contains(&reader.shape(stored).dtype()) => {
                None
            }
            _ => return None,
        };
        let body = move |given: &[Tensor]| {
            let (x, stored) = (given[0].move_axis(along, -1), given[1]);
            let flat = x.reshape([x.shape().len() / x.dim(-1), x.dim(-1)]);
            let product = match format {
                None => narrow(flat, stored, across),
                Some(format) if flat.dim(0) <= MOST_FUSED_TOKENS => {
                    blocks::times(flat, stored, format)
                }
                Some(format) => {
                    // Tied to its input, a matrix cannot be expanded long before its turn.
                    let (flat, stored) = Tensor::barrier((flat.convert(DType::BF16), stored));
                    narrow(flat, blocks::expanded(stored, format), 1)
                }
            };
            let product = product.slice(1, ..rows);
            if side == 0 { product.swap_axes(0, 1) } else { product }
        };
        Some(Replacement { inputs: vec![input, stored], body: Box::new(body) })
    })
}

/// In the matrix's 16 bits, with sums in f32. `across` is the matrix's axis that is summed.
fn narrow(tokens: Tensor, matrix: Tensor, across: usize) -> Tensor {
    let dot = Dot::new().contract(1, across).accumulate(DType::F32);
    if matrix.dtype() == DType::BF16 {
        return tokens.convert(DType::BF16).dot_general(matrix, dot);
    }
    // A power of two for each token brings its largest value to between 1 and 2, so that none overflows.
    let exponents = tokens.abs().max(1).unsqueeze(1).bitcast(DType::U32) & 0x7f80_0000;
    let scales = exponents.bitcast(DType::F32).clamp(2f64.powi(-126), 2f64.powi(126));
    (tokens * scales.recip()).convert(DType::F16).dot_general(matrix, dot) * scales
}
