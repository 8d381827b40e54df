//! The lowering step that swaps composite ops for calls of the CPU kernels, fusing neighbours.
//!
//! It looks only at the graph, so it serves any model. Whatever no kernel fits keeps its decomposition.

mod attention;
mod flatten;
mod operands;
mod product;
mod rewrite;

use zmlc_kernel_abi::{Call, MatrixCall};
use zmlc_runtime::DType;

use self::{
    attention::Write,
    flatten::{inline, prune},
    rewrite::{Analysis, Patch, Rewrite},
};
use crate::ir::{Block, Composite, Graph, Kind, Node};

/// The graph with kernels, or `None` if it has no use for any.
pub(crate) fn select(graph: &Graph) -> Option<Graph> {
    let mut main = inline(&graph.main, &graph.functions);
    select_in(&mut main).then(|| Graph {
        main,
        aliases: graph.aliases.clone(),
        functions: Vec::new(),
        location: graph.location,
    })
}

fn select_in(block: &mut Block) -> bool {
    let mut changed = false;
    for node in &mut block.nodes {
        // The regions of other ops are functions of scalars, which XLA cannot call out of.
        if let Kind::Op {
            name: "stablehlo.while" | "stablehlo.case" | "stablehlo.if",
            regions,
            ..
        } = &mut node.kind
        {
            regions.iter_mut().for_each(|region| changed |= select_in(&mut region.block));
        }
    }
    let analysis = Analysis::of(block);
    let mut rewrite = Rewrite::new(block);
    product::select(&analysis, &mut rewrite);
    for (index, node) in analysis.live() {
        if !rewrite.is_replaced(index) {
            rewrite.patch(index, node, |patch| alone(&analysis, patch, node));
        }
    }
    if let Some(rewritten) = rewrite.finish() {
        (*block, changed) = (prune(rewritten), true);
    }
    changed
}

/// The kernels that replace one composite each.
fn alone(analysis: &Analysis<'_>, patch: &mut Patch<'_>, node: &Node) -> Option<()> {
    let (composite, inputs) = node.composite()?;
    let result = node.results[0];
    match (composite, inputs) {
        (Composite::Norm { .. }, _) => {
            let (input, call, operands) = analysis.norm(result)?;
            patch.call(Call::Norm(call), &[&[input], &operands[..]].concat(), &[result]);
        }
        (&Composite::Rope(layout), _) => patch.call(Call::Rope(layout), inputs, &[result]),
        (&Composite::LookUp { sizes, blocks }, &[ids, table]) => {
            let encoding = operands::encoding(analysis.shape(table).dtype(), blocks)?;
            let call = Call::LookUp(MatrixCall { encoding, sizes, layer: Some(0) });
            let wide = patch.result_as(result, DType::F32);
            patch.call(call, &[ids, table], &[wide]);
        }
        (Composite::Attention { .. }, _) => attention::attend(analysis, patch, node)?,
        (Composite::Write { .. }, _) => {
            let Write { layout, start, new, cache } = Write::of(analysis, result)?;
            patch.fused((Vec::new(), Call::Write(layout)), &[start, new], &[result], &[(0, cache)]);
        }
        _ => return None,
    }
    Some(())
}
