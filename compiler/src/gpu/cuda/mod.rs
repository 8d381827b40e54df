//! zmlc's own kernels for NVIDIA's GPUs.
//!
//! Each is written for its sizes, and is part of the program, as PTX that XLA hands to the driver.

mod activate;
mod attend;
mod attention;
mod codes;
mod flash;
mod launch;
mod panel;
mod parts;
mod products;
mod project;
mod ptx;
mod steps;
mod tiled;
pub(crate) mod trial;

use super::replace::replace;
use crate::{ir::Graph, passes::Pass};

/// Offsets within a buffer's rows, and counts of rows, are computed in 32 bits.
const LARGEST: usize = 1 << 26;

pub(super) const SELECT: &[Pass] = &[
    ("group experts", products::group_experts),
    super::UNMARK,
    ("select steps", steps::select),
    ("select packed products", |graph| replace(graph, products::find)),
    super::NARROW_PRODUCTS,
    ("select attention", |graph| replace(graph, attention::find)),
    ("select activations", |graph| replace(graph, activate::find)),
];

pub(super) const SHARE: Pass = ("share kernels", launch::share);

pub(super) fn has_kernels(graph: &Graph) -> bool {
    graph.blocks().any(|block| block.any(&|node| launch::launched(node).is_some()))
}
