//! Floats times a matrix of codes in blocks, which is never expanded.

use zmlc_kernel_abi::{BLOCK_STEP, BlockCall, Call, ZeroPoints};
use zmlc_runtime::DType;

use crate::{
    ir::{Composite, Dot, Node, Op, others},
    passes::fusing::{
        analysis::Analysis,
        operands::float,
        rewrite::{Patch, Rewrite},
    },
};

pub(super) fn select(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) {
    for (index, node) in analysis.live() {
        if let Op::Dot(dot) = &node.op {
            rewrite.patch(index, node, |patch| multiply(analysis, patch, node, dot));
        }
    }
}

fn multiply(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    node: &Node,
    Dot { batch, summed, .. }: &Dot,
) -> Option<()> {
    let (input, mut matrix, result) = (node.operands[0], node.operands[1], node.results[0]);
    let is_floats =
        |id| float(analysis.shape(id).dtype()).is_some() && !analysis.shape(id).is_empty();
    (batch[0].is_empty() && is_floats(input) && is_floats(result)).then_some(())?;
    let mut sizes: [usize; 2] = analysis.sizes(matrix).try_into().ok()?;
    let mut terms = *summed[1].first().filter(|_| summed[1].len() == 1)?;
    // Rounding the values to a narrower float only adds to their own error.
    matrix = analysis.made_by(matrix, &Op::Convert).map_or(matrix, |it| it.operands[0]);
    if let Some(turn) = analysis.made_by(matrix, &Op::Transpose { order: vec![1, 0] }) {
        (matrix, sizes, terms) = (turn.operands[0], [sizes[1], sizes[0]], 1 - terms);
    }
    // The last block of a row may be short.
    let start = Op::Slice { starts: vec![0; 2], limits: sizes.into(), steps: vec![1; 2] };
    matrix = analysis.made_by(matrix, &start).map_or(matrix, |it| it.operands[0]);
    let (&Composite::Blocks { bits }, operands @ &[codes, scales, ref zeros @ ..]) =
        analysis.maker(matrix)?.composite()?
    else {
        return None;
    };
    let [rows, blocks, bytes] = analysis.sizes(codes).try_into().ok()?;
    let (block, dtype) = (bytes * usize::from(8 / bits), analysis.shape(scales).dtype());
    let is_whole = [rows, blocks] == [sizes[0], sizes[1].div_ceil(block)];
    (terms == 1 && is_whole && block.is_multiple_of(BLOCK_STEP)).then_some(())?;
    let zeros = match zeros.first().map(|&id| analysis.shape(id).dtype()) {
        None => ZeroPoints::Middle,
        Some(DType::U8) => ZeroPoints::Codes,
        Some(other) => (other == dtype).then_some(ZeroPoints::Floats)?,
    };
    let call = BlockCall { sizes, bits, block, scales: float(dtype)?, zeros };

    let order = [others(analysis.shape(input), &summed[0]), summed[0].clone()].concat();
    let input = patch.build().transposed(input, &order);
    let (input, result) =
        (patch.operand_as(input, DType::F32), patch.result_as(result, DType::F32));
    patch.call(Call::Blocks(call), &[&[input], operands].concat(), &[result]);
    Some(())
}
