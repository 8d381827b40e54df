//! Giving the layers of a decoder's step of a few tokens to the kernels that fuse them.

use std::collections::HashSet;

use zmlc_kernel_abi::{AffineCall, Encoding, Float, MatrixCall, RopeLayout};
use zmlc_runtime::DType;

use super::{
    LARGEST,
    attend::{self, Attend},
    launch, panel,
    project::{self, Project},
    ptx::{self, Kernel},
};
use crate::{
    Tensor,
    ir::{Block, Composite, Graph, Node, Op, Scoring, ValueId},
    nn::Step,
    passes::{
        fusing::{
            analysis::{Analysis, rewrite_blocks},
            branches::{self, Branch},
            matrices,
            operands::float,
            rewrite::{Patch, Rewrite},
        },
        simplify,
    },
    trace::graph_of,
};

/// The most tokens for the kernels. Past that, XLA's products are faster.
const MOST_KERNEL_TOKENS: usize = 32;

pub(super) fn select(graph: &mut Graph) {
    rewrite_blocks(graph, |analysis| matrices::find_rows(analysis, takes));
    simplify(graph);
    let own = own_buffers(graph);
    rewrite_blocks(graph, |analysis| {
        let mut rewrite = Rewrite::new(analysis.block);
        let (groups, apart) = branches::groups(analysis, &mut rewrite);
        for group in groups.into_iter().chain(apart.into_iter().map(|it| vec![it])) {
            let results = Vec::from_iter(group.iter().map(|&(result, _)| result));
            rewrite.patch_makers(analysis, &results, |it| project(analysis, it, &group, &results));
        }
        let is_own = |id: ValueId| own.contains(&(std::ptr::from_ref(analysis.block), id));
        for (index, node) in analysis.live() {
            rewrite.patch(index, node, |patch| attend(analysis, patch, node, is_own));
        }
        rewrite.finish()
    });
}

fn takes(matrix: &MatrixCall, tokens: usize) -> bool {
    let most = match matrix.encoding {
        Encoding::Dense(Float::F32)
        | Encoding::Packed(_)
        | Encoding::PackedBF16
        | Encoding::Paired => 0,
        Encoding::Dense(_) => project::TILE,
        _ => MOST_KERNEL_TOKENS,
    };
    tokens <= most
        && matrix.sizes[1].is_multiple_of(panel::RUN)
        && matrix.sizes.iter().all(|&size| size <= LARGEST)
}

/// The arguments of `main`, and of the functions that only it calls, whose memory no other value has.
///
/// Only those may be written in place. XLA can merge any other two values, and copies neither if one call takes both.
fn own_buffers(graph: &Graph) -> HashSet<(*const Block, ValueId)> {
    let arguments = |block: &Block| {
        let place = std::ptr::from_ref(block);
        Vec::from_iter(block.arguments.iter().map(|&id| (place, id)))
    };
    let mut own = HashSet::from_iter(graph.blocks().flat_map(arguments));
    let mut pending = Vec::from_iter(graph.blocks());
    while let Some(block) = pending.pop() {
        for node in &block.nodes {
            pending.extend(node.regions.iter().map(|region| &region.block));
            let Op::Call { function } = node.op else { continue };
            for (given, argument) in
                node.operands.iter().zip(arguments(&graph.functions[function].body))
            {
                let is_once = node.operands.iter().filter(|&it| it == given).count() == 1;
                if !(std::ptr::eq(block, &graph.main) && block.arguments.contains(given) && is_once)
                {
                    own.remove(&argument);
                }
            }
        }
    }
    own
}

fn launch(
    patch: &mut Patch<'_>,
    kernel: Kernel,
    [operands, results]: [&[ValueId]; 2],
    in_place: Vec<(usize, usize)>,
) {
    let (build, op) = (patch.build(), launch::op(kernel, in_place));
    build.nodes.push(Node::new(op, operands.into(), results.into(), build.location));
}

fn project(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    group: &[(ValueId, Branch)],
    results: &[ValueId],
) -> Option<()> {
    let (norm, operands, _) =
        branches::operands(analysis, group, |it| !it.centered && it.bias.is_none());
    let described = group.iter().map(|(_, Branch { call, operands, .. })| {
        let AffineCall { matrix, bias } = call.affine;
        let factor = 1 + usize::from(matrix.layer.is_none()) + usize::from(bias.is_some());
        let stacked = |at: usize| analysis.sizes(operands[at])[0];
        (*call, [stacked(0), call.factor.map_or(0, |_| stacked(factor))])
    });
    let tokens = analysis.shape(operands[0]).len() / group[0].1.call.affine.matrix.sizes[1];
    let kernel = Project { tokens, norm, branches: described.collect() }.kernel();
    launch(patch, kernel, [&operands, results], Vec::new());
    Some(())
}

fn attend(
    analysis: &Analysis<'_>,
    patch: &mut Patch<'_>,
    node: &Node,
    is_own: impl Fn(ValueId) -> bool,
) -> Option<()> {
    let (&Composite::Step { layout, cache, scoring }, &[queries, keys, values, ref places @ ..]) =
        node.composite()?
    else {
        return None;
    };
    let Scoring { scale, cap, window, stores: 2, has_sinks: false, is_mutual: false } = scoring
    else {
        return None;
    };
    let ((new_keys, old_keys), (new_values, old_values)) =
        (analysis.stored(keys)?, analysis.stored(values)?);
    let pages_per_row = places.get(2).map_or(0, |&pages| analysis.sizes(pages)[1]);
    // The tensor cores take more tokens, unless they would have to round the cache.
    let fits = layout.tokens <= if cache == DType::F32 { MOST_KERNEL_TOKENS } else { 1 }
        && float(cache).is_some()
        && layout.width.is_multiple_of(attend::FEATURES)
        && layout.width <= attend::FEATURES * ptx::LANES
        && analysis.sizes(keys) == analysis.sizes(values)
        && (layout.cells * layout.heads[1]).max(pages_per_row * layout.page.unwrap_or(0))
            <= LARGEST;
    fits.then_some(())?;

    let shapes = places.iter().map(|&id| analysis.shape(id).unnamed()).collect();
    let placing = graph_of(shapes, node.location, |given: &[Tensor]| match layout.page {
        Some(page) => Step::paged(layout.tokens, given[0], given[1], given[2], page).places(),
        None => Step::single(layout.tokens, given[0], given[0]).places(),
    });
    let mut operands = patch.append(&placing.ok()?.main, places);
    let mut rotated = |rows: ValueId| {
        let (rope, given) = analysis.unrotated(rows);
        let rope = rope.map(|it: RopeLayout| (it, analysis.shape(given[1]).len() / it.pairs));
        operands.extend(given);
        rope
    };
    let (rope, old) = (rotated(queries), [old_keys, old_values]);
    let read = [&[queries, new_keys, new_values], &old[..], places].concat();
    let stores = layout.tokens == 1
        && old.iter().all(|&id| is_own(id) && analysis.uses(id) == 1)
        && patch.join(&[node.results[0], keys, values], &read);
    let call = Attend {
        layout,
        cache: float(cache)?,
        scale: f32::from_bits(scale),
        cap: cap.map(f32::from_bits),
        window: (window as usize).clamp(1, LARGEST),
        pages_per_row,
        rope,
        stores: stores.then(|| rotated(new_keys)),
    };

    let parts = call.parts();
    let room = [layout.tokens * layout.heads[0] * parts * call.output_row()];
    let mixed = if parts > 1 { patch.build().value(DType::F32, &room) } else { node.results[0] };
    if stores {
        operands.extend([new_values, old_keys, old_values]);
        let in_place = vec![(1, operands.len() - 2), (2, operands.len() - 1)];
        launch(patch, call.kernel(), [&operands, &[mixed, keys, values]], in_place);
        [keys, values].into_iter().for_each(|cache| patch.absorb(analysis.position(cache)));
    } else {
        operands.extend([keys, values]);
        launch(patch, call.kernel(), [&operands, &[mixed]], Vec::new());
    }
    if parts > 1 {
        launch(patch, call.join(), [&[mixed], &node.results], Vec::new());
    }
    Some(())
}
