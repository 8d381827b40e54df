//! Rewrites of the graph that serve any target, and running a list of them.
//!
//! A pass loops over nodes and recurses only into regions, so no chain is too long for it.

mod build;
mod canonicalize;
mod derive;
mod erf;
mod fence;
pub(crate) mod fusing;
mod inline;
mod isolate;
mod outline;
mod prune;
mod recognize;
mod sort;
#[cfg(test)]
pub(crate) mod testing;
mod unmark;
mod verify;

pub(crate) use self::{
    build::{Builder, inverse, permuted},
    canonicalize::{canonicalize, origins},
    derive::derive,
    fence::Contraction,
    inline::{append, inline},
    isolate::isolate,
    outline::outline,
    prune::{liveness, prune},
    recognize::is_moderate,
    sort::sort,
    unmark::unmark_all,
    verify::verify,
};
use crate::{
    Error, Result,
    error::Fault,
    ir::{Block, Graph},
};

/// Its name, and what it does.
pub(crate) type Pass = (&'static str, fn(&mut Graph));

pub(crate) const COLLAPSE_ERF: Pass =
    ("collapse erf", |graph| each_block(&mut graph.main, recognize::collapse_erf));

pub(crate) const RECOGNIZE: Pass = ("recognize", |graph| {
    fusing::analysis::rewrite_blocks(graph, |it| {
        recognize::recognize(it.block, |id| it.is_fixed(id))
    })
});

pub(crate) fn simplify(graph: &mut Graph) {
    for block in graph.blocks_mut() {
        each_block(block, canonicalize);
        each_block(block, prune);
    }
}

/// The last pass must leave what is overwritten isolated.
pub(crate) fn run(mut graph: Graph, pipeline: &[Pass]) -> Result<Graph> {
    for (name, pass) in pipeline {
        pass(&mut graph);
        check(name, || verify::verify_values(&graph))?;
    }
    check("the last pass", || verify::verify_writes(&graph.main, true))?;
    Ok(graph)
}

/// The graph in a spelling whose float arithmetic XLA computes as it is written. No pass may follow, since none would know that spelling.
pub(crate) fn as_written(mut graph: Graph, contraction: Contraction) -> Result<Graph> {
    graph.blocks_mut().for_each(|block| each_block(block, erf::saturate));
    fence::fence(&mut graph, contraction);
    check("fencing", || verify::verify_values(&graph)).map(|()| graph)
}

/// In a debug build, checks the graph that `step` left.
pub(crate) fn verified<'a>(graph: &'a Graph, step: &str) -> Result<&'a Graph> {
    check(step, || verify(graph)).map(|()| graph)
}

fn check(step: &str, verify: impl FnOnce() -> Result<(), Fault>) -> Result<()> {
    match cfg!(debug_assertions) {
        true => verify().map_err(|fault| Error::Mlir(format!("after {step}: {}", fault.0))),
        false => Ok(()),
    }
}

/// Applies `pass` to the bodies of the block's loops and branches at any depth, then to the block.
pub(crate) fn each_block(block: &mut Block, pass: fn(&mut Block)) {
    block.bodies_mut().for_each(|body| each_block(body, pass));
    pass(block);
}
