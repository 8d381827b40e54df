//! Products with a matrix that is stored in fewer bits than f32.

use std::collections::HashSet;

use zmlc_runtime::{DType, shapes::Quantization};

use super::{blocks, replace::Replacement};
use crate::{
    Tensor,
    ir::{self, Composite, Node, Op, Precision, ValueId},
    ops::Dot,
    passes::fusing::{analysis::Analysis, operands::float},
};

/// Up to this many tokens, decoding a matrix for each costs about as much as writing it out once.
const MOST_FUSED_TOKENS: usize = 8;
/// A result is kept in f32 unless it has this many tokens and features. That spares a router's scores.
const LEAST_NARROWED: [usize; 2] = [33, 512];

/// How a matrix is stored.
#[derive(Clone, Copy)]
pub(super) enum Stored {
    /// With the axis that is summed.
    Floats(DType, usize),
    Blocks(Quantization),
    /// As ONNX has them, of so many bits.
    Codes(usize),
}

/// Tokens times a matrix, on either side of a dot.
pub(super) struct Product {
    pub stored: Stored,
    /// The values that hold the matrix.
    pub parts: Vec<ValueId>,
    pub tokens: usize,
    /// The matrix's outputs and inputs.
    pub sizes: [usize; 2],
    /// The dtypes of the dot's operands, and of the result that its users need.
    pub dtypes: [DType; 2],
    input: ValueId,
    /// The input's axis that is summed.
    along: usize,
    is_matrix_first: bool,
}

impl Product {
    /// The first way to read `node` as one that it `suits`.
    pub fn of(
        analysis: &Analysis<'_>,
        node: &Node,
        suits: impl Fn(&Product) -> bool,
    ) -> Option<Product> {
        let Op::Dot(ir::Dot { batch, summed, precision: Precision::Default }) = &node.op else {
            return None;
        };
        let is_floats = |&id: &ValueId| {
            float(analysis.shape(id).dtype()).is_some() && !analysis.shape(id).is_empty()
        };
        let &[&[left], &[right]] = &summed.each_ref().map(Vec::as_slice) else { return None };
        (batch[0].is_empty() && node.operands.iter().chain(&node.results).all(is_floats))
            .then_some(())?;
        [1, 0].into_iter().find_map(|side| {
            let (mut matrix, input) = (node.operands[side], node.operands[1 - side]);
            let [mut across, along] = [side, 1 - side].map(|at| [left, right][at]);
            let all: [usize; 2] = analysis.sizes(matrix).try_into().ok()?;
            let sizes = [all[1 - across], all[across]];
            if let Some(Node { op: Op::Transpose { order }, operands, .. }) = analysis.maker(matrix)
            {
                (matrix, across) = (operands[0], order[across]);
            }
            let source = analysis.made_by(matrix, &Op::Convert).map_or(matrix, |it| it.operands[0]);
            let (stored, parts) = match analysis.maker(source).and_then(Node::composite) {
                Some((&Composite::Decode(format), parts)) if across == 1 => {
                    (Stored::Blocks(format), parts.into())
                }
                Some((&Composite::Blocks { bits }, parts)) if across == 1 => {
                    (Stored::Codes(bits.into()), parts.into())
                }
                _ => (Stored::Floats(analysis.shape(source).dtype(), across), vec![source]),
            };
            let (tokens, result) = (analysis.shape(input).len() / sizes[1], node.results[0]);
            let narrows = analysis.shape(result).dtype() == DType::F32
                && tokens >= LEAST_NARROWED[0]
                && sizes[0] >= LEAST_NARROWED[1]
                && is_between_layers(analysis, result);
            let dtypes = [
                analysis.shape(input).dtype(),
                if narrows { DType::BF16 } else { analysis.shape(result).dtype() },
            ];
            Some(Product {
                stored,
                parts,
                tokens,
                sizes,
                dtypes,
                input,
                along,
                is_matrix_first: side == 0,
            })
            .filter(&suits)
        })
    }

    /// `multiply` takes a row for each token, and the [parts](Self::parts). It may give more columns than there are outputs.
    pub fn by(
        self,
        multiply: impl FnOnce(Tensor, &[Tensor]) -> Tensor + 'static,
    ) -> Option<Replacement> {
        Replacement::new([&[self.input], &self.parts[..]].concat(), move |given| {
            let flat = given[0].move_axis(self.along, -1).reshape([self.tokens, self.sizes[1]]);
            let product = multiply(flat, &given[1..]).slice(1, ..self.sizes[0]);
            if self.is_matrix_first { product.swap_axes(0, 1) } else { product }
        })
    }
}

/// Whether another layer reads what is made of it. A model's last scores keep all their bits.
pub(super) fn is_between_layers(analysis: &Analysis<'_>, value: ValueId) -> bool {
    let (mut pending, mut seen) = (vec![value], HashSet::new());
    while let Some(value) = pending.pop().filter(|_| analysis.is_main) {
        for node in analysis
            .users(value)
            .iter()
            .filter(|&&at| seen.insert(at))
            .map(|&at| &analysis.block.nodes[at])
        {
            if matches!(
                node.op,
                Op::Dot(_)
                    | Op::Call { .. }
                    | Op::Foreign(_)
                    | Op::Composite(Composite::Step { .. } | Composite::Attention { .. })
            ) {
                return true;
            }
            pending.extend(&node.results);
        }
    }
    !analysis.is_main
}

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    let product = Product::of(analysis, node, |it| match it.stored {
        Stored::Floats(DType::BF16 | DType::F16, _) => it.dtypes[0] == DType::F32,
        Stored::Blocks(_) => true,
        _ => false,
    })?;
    let (stored, result) = (product.stored, product.dtypes[1]);
    product.by(move |tokens, parts| match stored {
        Stored::Blocks(format) if tokens.dim(0) <= MOST_FUSED_TOKENS => {
            blocks::times(tokens.convert(DType::F32), parts[0], format)
        }
        Stored::Blocks(format) => {
            // Tied to its input, a matrix cannot be expanded long before its turn.
            let (tokens, bytes) = Tensor::barrier((tokens.convert(DType::BF16), parts[0]));
            narrow(tokens, blocks::expanded(bytes, format), 1, result)
        }
        Stored::Floats(_, across) => narrow(tokens, parts[0], across, result),
        Stored::Codes(_) => unreachable!("it was not taken"),
    })
}

/// In the matrix's 16 bits, with sums in f32. `across` is the matrix's axis that is summed.
pub(super) fn narrow(tokens: Tensor, matrix: Tensor, across: usize, result: DType) -> Tensor {
    let dot = Dot::new().contract(1, across);
    if matrix.dtype() == DType::BF16 {
        let dot = if result == DType::BF16 { dot } else { dot.accumulate(DType::F32) };
        return tokens.convert(DType::BF16).dot_general(matrix, dot);
    }
    // A power of two for each token brings its largest value to between 1 and 2, so that none overflows.
    let exponents = tokens.abs().max(1).unsqueeze(1).bitcast(DType::U32) & 0x7f80_0000;
    let scales = exponents.bitcast(DType::F32).clamp(2f64.powi(-126), 2f64.powi(126));
    (tokens * scales.recip()).convert(DType::F16).dot_general(matrix, dot.accumulate(DType::F32))
        * scales
}
