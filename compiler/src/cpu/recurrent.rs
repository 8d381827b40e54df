//! One call for all steps of a recurrent layer.

use zmlc_kernel_abi::{Call, Float, Method, RecurrentCall};
use zmlc_runtime::ProductType;

use crate::{
    ir::{Composite, Graph},
    passes::fusing::{analysis::rewrite_blocks, rewrite::Rewrite},
};

pub(super) fn select(graph: &mut Graph) {
    let narrows = graph.products == ProductType::BF16;
    rewrite_blocks(graph, |analysis| {
        let mut rewrite = Rewrite::new(analysis.block);
        for (index, node) in analysis.live() {
            let Some((&Composite::Recurrent(cell), &[inputs, matrix, ref rest @ ..])) =
                node.composite()
            else {
                continue;
            };
            let (sizes, width) = (analysis.sizes(inputs), analysis.sizes(matrix)[1]);
            let method = if narrows && width % 2 == 0 { Method::BF16 } else { Method::Direct };
            let call = RecurrentCall { cell, sizes: [sizes[0], sizes[1], width], method };
            rewrite.patch(index, node, |patch| {
                let packed =
                    patch.packed(call.filter(), (matrix, Float::F32, [width, 1, 0, 0]), None);
                patch.call(
                    Call::Recurrent(call),
                    &[&[inputs, packed], rest].concat(),
                    &node.results,
                );
                Some(())
            });
        }
        rewrite.finish()
    });
}
