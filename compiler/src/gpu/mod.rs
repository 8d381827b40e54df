//! Lowering for accelerators: the passes that serve any target, then CUDA's kernels, and then plain StableHLO in forms that XLA makes few passes over memory of.

mod attention;
mod blocks;
pub(crate) mod cuda;
mod division;
mod filters;
mod precision;
mod products;
mod ragged;
mod replace;

use zmlc_kernel_abi::Plan;
use zmlc_runtime::ProductType;

use self::replace::replace;
use crate::{
    Result,
    ir::{Composite, Deriving, Graph, Op},
    passes::{self, Pass, derive, inline, simplify, unmark_all},
    sizes::{is_bounded, mask::masked},
};

/// The devices that have a form of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Devices {
    /// Those of NVIDIA's that can run zmlc's kernels.
    Ptx,
    Gpus,
    Tpus,
}

const SHARED: &[Pass] = &[
    ("inline", |graph| {
        if is_inlined(graph) {
            inline(graph)
        }
    }),
    ("simplify", simplify),
    passes::COLLAPSE_ERF,
    passes::RECOGNIZE,
    ("simplify", simplify),
];

const WEIGHTS: &[Pass] = &[
    ("round weights", precision::round),
    ("lay out filters", |graph| replace(graph, filters::find)),
];

const UNMARK: Pass = ("unmark layers", |graph| unmark_all(graph, hides_products));
const NARROW_PRODUCTS: Pass = ("narrow products", |graph| replace(graph, products::find));
const IN_BLOCKS: Pass = ("attend in blocks", |graph| replace(graph, attention::find));

const PLAIN: &[Pass] = &[
    UNMARK,
    IN_BLOCKS,
    NARROW_PRODUCTS,
    ("divide exactly", |graph| replace(graph, division::find)),
    ("derive weights", |graph| {
        if graph.functions.is_empty() && is_inlined(graph) {
            derive(graph)
        }
    }),
];

/// A decoder's layers stay calls of one function, which holds their kernels once, unless their weights are to be derived.
fn is_inlined(graph: &Graph) -> bool {
    let is_decoder = graph
        .blocks()
        .any(|block| block.any(&|node| matches!(node.op, Op::Composite(Composite::Step { .. }))));
    !is_decoder || graph.products == ProductType::Fp8
}

/// Whether no pass here reads this mark, so that it would only keep them from the ops behind it.
fn hides_products(mark: &Composite) -> bool {
    use Composite::*;
    matches!(mark, Experts | Rowwise | Recurrence | Recurrent(_) | Stateful(_) | States | Optional)
}

/// The graph for these devices and the least version that serves it, or `None` if the next best form would be no different.
pub(crate) fn lower(mut graph: Graph, devices: Devices) -> Result<Option<(Graph, u32)>> {
    graph.deriving = graph.deriving.min(Deriving::WithoutKernels);
    let graph = passes::run(graph, SHARED)?;
    let mut shared = if is_bounded(&graph) { masked(&graph)? } else { graph };
    let lists: &[&[Pass]] = match devices {
        Devices::Ptx => &[WEIGHTS, cuda::SELECT, PLAIN, &[cuda::SHARE]],
        Devices::Gpus => &[WEIGHTS, PLAIN],
        Devices::Tpus => &[&[UNMARK, IN_BLOCKS]],
    };
    let graph = passes::run(shared.clone(), &lists.concat())?;
    unmark_all(&mut shared, hides_products);
    let is_new = match devices {
        Devices::Ptx => cuda::has_kernels(&graph),
        _ => !graph.blocks().eq(shared.blocks()),
    };
    let version = graph.plan.as_ref().map_or(0, Plan::version);
    Ok(is_new.then_some((graph, version)))
}
