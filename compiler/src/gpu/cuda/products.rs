//! Giving products of many tokens with packed matrices, and those of experts, to the tiled kernel.

use zmlc_kernel_abi::{Encoding, Float};
use zmlc_runtime::{DType, Shape, shapes::Quantization};

use super::{
    LARGEST,
    codes::Codes,
    launch::launch,
    panel::RUN,
    tiled::{Matrix, Tiled},
    trial::Variant,
};
use crate::{
    Tensor,
    gpu::{
        products::{Product, Stored},
        ragged::Tiles,
        replace::Replacement,
    },
    ir::{Block, Composite, Graph, Node, Op},
    passes::fusing::{
        analysis::{Analysis, rewrite_blocks},
        operands::{dtype, encoding, float},
        rewrite::Rewrite,
    },
};

/// Has each layer of experts take its grouped form, if the kernel can compute all its products.
pub(super) fn group_experts(graph: &mut Graph) {
    rewrite_blocks(graph, |analysis| {
        let mut rewrite = Rewrite::new(analysis.block);
        for (index, node) in analysis.block.nodes.iter().enumerate() {
            let Some((Composite::Experts, inputs)) = node.composite() else { continue };
            let (body, captured) = (&node.regions[0].block, &node.regions[0].captured);
            let is_taken =
                |it: &Node| !matches!(it.op, Op::Grouped(_)) || grouped(body, it).is_some();
            rewrite.patch(index, node, |patch| {
                body.nodes.iter().all(is_taken).then_some(())?;
                let made = patch.append(body, &[inputs, captured].concat());
                patch.build().define(node.results[0], Op::Reshape, &made);
                Some(())
            });
        }
        rewrite.finish()
    });
}

fn grouped(block: &Block, node: &Node) -> Option<(Tiled, Variant)> {
    let (&Op::Grouped(format), &[tokens, stack, _]) = (&node.op, &block.shapes(&node.operands)[..])
    else {
        return None;
    };
    let (encoding, result) = (encoding(stack.dtype(), format)?, block.types[node.results[0]]);
    let tiled = Tiled {
        tokens: tokens.dim(0).ok()?,
        matrix: Matrix::Rows(encoding),
        sizes: [result.dim(1).ok()?, tokens.dim(1).ok()?],
        stack: stack.dim(0).ok(),
        result: float(result.dtype())?,
    };
    let variant = Variant::Grouped(stack.dtype(), format);
    (encoding != Encoding::Dense(Float::F32) && fits(&tiled)).then_some((tiled, variant))
}

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    if let Some((tiled, variant)) = grouped(analysis.block, node) {
        return Replacement::new(node.operands.clone(), move |given| {
            let tiles = Tiles::of(given[2], tiled.tile(), tiled.tiles());
            run((tiled, variant), given[0], &[given[1], tiles.table(tiles.group)])
        });
    }
    let product = Product::of(analysis, node, |it| packed(analysis, it).is_some())?;
    let call = packed(analysis, &product)?;
    product.by(move |tokens, parts| run(call, tokens, parts))
}

fn packed(analysis: &Analysis<'_>, product: &Product) -> Option<(Tiled, Variant)> {
    let dtype = |at: usize| product.parts.get(at).map(|&id| analysis.shape(id).dtype());
    let (matrix, variant) = match product.stored {
        Stored::Blocks(format) => (Matrix::Rows(Encoding::of(format)?), Variant::Blocks(format)),
        Stored::Codes(bits) => {
            let block =
                Some(analysis.sizes(product.parts[0])[2] * 8 / bits).filter(|it| it % 8 == 0)?;
            let zeros = match dtype(2) {
                Some(DType::U8) => Some(None),
                Some(other) => Some(Some(float(other)?)),
                None => None,
            };
            (
                Matrix::Codes(Codes { bits, block, scales: float(dtype(1)?)?, zeros }),
                Variant::Codes(bits),
            )
        }
        Stored::Floats(..) => return None,
    };
    let (tokens, sizes, result) = (product.tokens, product.sizes, float(product.dtypes[1])?);
    Some((Tiled { tokens, matrix, sizes, stack: None, result }, variant)).filter(|it| fits(&it.0))
}

fn fits(&Tiled { tokens, sizes: [rows, columns], stack, .. }: &Tiled) -> bool {
    let groups = rows.div_ceil(Quantization::INTERLEAVED_ROWS);
    let counts = [tokens, rows * stack.unwrap_or(1), columns, tokens.saturating_mul(groups) / 8];
    columns.is_multiple_of(RUN) && counts.iter().all(|&it| it <= LARGEST)
}

fn run((tiled, variant): (Tiled, Variant), tokens: Tensor, more: &[Tensor]) -> Tensor {
    let (parts, operands) = (tiled.parts(), [&[tokens.convert(DType::BF16)], more].concat());
    let dtype = if parts > 1 { DType::F32 } else { dtype(tiled.result) };
    let made = launch(
        tiled.kernel(&variant.name()),
        &operands,
        Shape::new(dtype, [parts, tiled.tokens, tiled.sizes[0]]),
    );
    if parts > 1 { made.sum(0) } else { made.squeeze(0) }
}
