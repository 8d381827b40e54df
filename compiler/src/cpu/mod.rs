//! Lowering for the CPU, where zmlc's kernels take the place of ops.
//!
//! It looks only at the graph, so it serves any model. Whatever no kernel fits keeps its decomposition.

mod attention;
mod batches;
mod conv;
mod dot;
mod integer;
mod join;
mod layout;
mod link;
mod look_ups;
mod map;
mod method;
mod pool;
mod product;
mod quantize;
mod recurrent;
mod select;
mod sequence;
mod sized;
mod strips;
mod sums;
mod volumes;
mod workspace;

use crate::{
    Result,
    ir::{Block, Composite, Graph, Op},
    passes::{
        self, Pass, each_block,
        fusing::{analysis::rewrite_blocks, matrices},
        inline, isolate, outline, simplify, unmark_all,
    },
    sizes::is_bounded,
};
use zmlc_kernel_abi::Plan;
use zmlc_runtime::{DType, ProductType, custom::CustomOp, internal::IsBound};

pub(crate) use self::quantize::observe;

const PIPELINE: &[Pass] = &[
    ("inline", inline),
    ("offer ops", |graph| rewrite_blocks(graph, select::offer_ops)),
    ("unmark layers", |graph| unmark_all(graph, has_no_kernel)),
    ("simplify", simplify),
    ("select recurrent layers", recurrent::select),
    ("quantize", quantize::quantize),
    ("separate pooling", |graph| rewrite_blocks(graph, volumes::separate_pooling)),
    ("lay out", |graph| rewrite_blocks(graph, layout::lay_out)),
    ("flatten convolutions", |graph| rewrite_blocks(graph, volumes::flatten_convolutions)),
    ("simplify", simplify),
    passes::COLLAPSE_ERF,
    passes::RECOGNIZE,
    ("simplify", simplify),
    ("select convolutions", conv::select),
    ("select pooling", |graph| rewrite_blocks(graph, pool::select)),
    ("select bytes", |graph| rewrite_blocks(graph, integer::select_windows)),
    ("select integers", |graph| rewrite_blocks(graph, integer::select)),
    ("find matrices", matrices::find),
    ("simplify", simplify),
    ("select composites", select::select),
    ("select dots", dot::select),
    // A map has an instruction for each activation.
    ("unmark", |graph| unmark_all(graph, |it| !matches!(it, Composite::Activation(_)))),
    ("order sums", sums::order),
    ("split batches", |graph| {
        if !is_bounded(graph) {
            each_block(&mut graph.main, batches::split)
        }
    }),
    ("chain convolutions", |graph| rewrite_blocks(graph, strips::chain)),
    ("derive weights", passes::derive),
    ("sink transposes", |graph| rewrite_blocks(graph, layout::sink_transposes)),
    ("simplify", simplify),
    ("select maps", map::select),
    ("link convolutions", |graph| rewrite_blocks(graph, link::link)),
    ("join weights", join::join),
    ("pass sizes", sized::pass_sizes),
    ("isolate", isolate),
    ("sequence", sequence::sequence),
    ("stage", workspace::stage),
    ("outline", outline),
];

/// Such a mark would keep the kernels from the ops behind it.
fn has_no_kernel(mark: &Composite) -> bool {
    matches!(
        mark,
        Composite::Attention { cap: Some(_), .. }
            | Composite::Experts
            | Composite::Optional
            | Composite::Step { cache: DType::F8E4M3FN, .. }
    )
}

/// The graph with kernels and the least version that serves it, or `None` if it has no use for any.
pub(crate) fn lower(mut graph: Graph) -> Result<Option<(Graph, u32)>> {
    if graph.products == ProductType::Fp8 {
        graph.products = ProductType::Auto;
    }
    let graph = passes::run(graph, PIPELINE)?;
    let least = graph.plan.as_ref().map_or(0, Plan::version);
    let version = graph.blocks().map(version).fold(least, u32::max);
    Ok((version > 0).then_some((graph, version)))
}

fn version(block: &Block) -> u32 {
    let needed = block.nodes.iter().map(|node| match &node.op {
        Op::Kernel(call) => call.description.version(),
        Op::Custom(call) if call.name == IsBound::NAME => 6,
        _ => node.regions.iter().map(|region| version(&region.block)).fold(0, u32::max),
    });
    needed.fold(0, u32::max)
}
