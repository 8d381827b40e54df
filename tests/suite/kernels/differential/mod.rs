//! Random graphs with kernels and without, at each instruction set that this processor has.
//!
//! `ZMLC_TEST_SEEDS` picks the graphs, as `17` or `100..200`, and `ZMLC_KERNEL_ISA` one instruction set.

mod compare;
mod control;
mod draw;
mod pointwise;
mod products;
mod sequences;
mod spelled;
mod views;
mod windows;

use std::{
    env,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use zmlc::prelude::*;
use zmlc_kernels::{Cpu, Isa};

use self::draw::Graph;
use crate::support::*;

const LEVEL: &str = "ZMLC_KERNEL_ISA";
const CACHE: &str = "ZMLC_TEST_CACHE";

/// For each, some call's name must have all of these parts.
const KINDS: &[&[&str]] = &[
    &["matmul f32"],
    &["matmul f16"],
    &["matmul bf16"],
    &["matmul q4_0"],
    &["matmul q8_0"],
    &["matmul", "+ bias"],
    &["matmul", "+ residual"],
    &["matmul", " and "],
    &["matmul", " * "],
    &["norm, matmul"],
    &["rms_norm"],
    &["layer_norm"],
    &["embedding"],
    &["rope"],
    &["attention"],
    &["cache update, attention"],
    &["dot f32"],
    &["dot ", "f16["],
    &["dot ", "batch of"],
    &["pack "],
    &["conv", " groups"],
    &["depthwise conv"],
    &["winograd conv"],
    &["conv", "+ bias"],
    &["conv", "+ residual"],
    &["conv", " relu"],
    &["conv", " clamp"],
    &["conv", " leaky_relu"],
    &["conv", " hard_swish"],
    &["conv", " hard_sigmoid"],
    &["conv", " sigmoid"],
    &["conv", " silu"],
    &["conv", " gelu"],
    &["max pool"],
    &["sum pool"],
];

#[test]
fn random_graphs_give_the_same_results() {
    at_each_level("random_graphs_give_the_same_results", 0..48);
}

#[test]
#[ignore = "takes up to half an hour"]
fn many_more_graphs_give_the_same_results() {
    at_each_level("many_more_graphs_give_the_same_results", 1000..2000);
}

/// The instruction set is read from the environment, so `test` runs again in a process for each.
/// They share a compile cache, since XLA's code is the same for all.
fn at_each_level(test: &str, seeds: Range<u64>) {
    if env::var_os(LEVEL).is_some() {
        return at_this_level(seeds);
    }
    let sandbox = Sandbox::new();
    let args = format!("--include-ignored --nocapture --exact kernels::differential::{test}");
    for level in Isa::ALL.into_iter().rev().filter(|&level| Cpu::new(level, 1).isa() == level) {
        let mut child = sandbox.command(env::current_exe().unwrap(), &args);
        let printed = child.env(LEVEL, level.name()).env(CACHE, sandbox.path("cache")).succeeds();
        assert!(
            printed.out.contains(&format!("all agree at {}\n", level.name())),
            "{}",
            printed.out
        );
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("ZMLC_TEST_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("ZMLC_TEST_SEEDS must be N or FIRST..END");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn at_this_level(usual: Range<u64>) {
    let cached = env::var_os(CACHE).map(|folder| options().cache(true).cache_dir(folder));
    let platform = Platform::new(&cached.unwrap_or_else(options)).unwrap();
    let (level, chosen) = (platform.kernel_isa().unwrap(), chosen_seeds());
    let (mut calls, mut failed) = (Vec::new(), Vec::new());
    for seed in chosen.clone().unwrap_or(usual) {
        // Printed first, in case the process dies.
        println!("seed {seed}");
        let graph = Graph::draw(seed);
        match catch_unwind(AssertUnwindSafe(|| compare::both_ways(&platform, &graph, seed))) {
            Ok(names) => calls.extend(names),
            Err(_) => {
                eprintln!("ZMLC_TEST_SEEDS={seed} {LEVEL}={level} draws:\n{}", graph.listing);
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds fail at {level}: {failed:?}");
    let reached =
        |parts: &[&str]| calls.iter().any(|name| parts.iter().all(|it| name.contains(it)));
    let missed: Vec<_> = KINDS.iter().filter(|parts| !reached(parts)).collect();
    assert!(chosen.is_some() || missed.is_empty(), "no graph had a call with {missed:?}");
    println!("all agree at {level}");
}
