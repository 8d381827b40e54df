//! Choosing the few buckets that serve a program's ranges.
//!
//! The CPU's kernels work on the true sizes, so a bucket's size matters only to the ops that are left to XLA, and to other platforms.

use crate::{
    Error, Result,
    ir::{Graph, MAX_LIMIT, SizeOp, limit},
};
use std::collections::BTreeMap;
use zmlc_runtime::Size;

use zmlc_runtime::{
    Signature,
    shapes::{Escaped, Symbol},
};

use super::has;

pub(crate) const DEFAULT_LIMIT: usize = 1 << 14;

/// A program with a batch gets one more.
const MOST_BUCKETS: usize = 4;

/// From one bucket to the next, the product of the ranges' sizes grows about this much, and so does the limit.
const GROWTH: usize = 4;

/// No range is cut below this size.
const SHORTEST: usize = 16;

/// One bucket.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Bounds {
    /// The least and the greatest size of each range.
    pub ranges: BTreeMap<&'static str, [usize; 2]>,
    /// If the program has a size that needs one.
    pub limit: Option<usize>,
}

/// The buckets of an open program, smallest first. The last holds all its sizes.
pub(crate) fn ladder(graph: &Graph, signature: &Signature, most: usize) -> Result<Vec<Bounds>> {
    if !(1..=MAX_LIMIT).contains(&most) {
        return Err(Error::Invalid(format!("the limit must be from 1 to {MAX_LIMIT}, not {most}")));
    }
    let mut top = Bounds { ranges: BTreeMap::new(), limit: None };
    let sizes = || signature.inputs().flat_map(|it| it.shape.extents());
    for symbol @ Symbol { name, least, most, .. } in sizes().flat_map(|it| it.symbols()) {
        let ends = [least as usize, most.most() as usize];
        let problem = if *top.ranges.entry(name).or_insert(ends) != ends {
            "has two different ranges"
        } else if ends[0] > ends[1] || ends[1] >= 1 << 31 {
            "must have a range that is not empty, and ends below 2^31"
        } else if symbol.serial > 0 || sizes().all(|it| it.symbol() != Some(symbol)) {
            "must be the whole size of some input's axis"
        } else {
            continue;
        };
        return Err(Error::Invalid(format!("dimension `{}` {problem}", Escaped(name))));
    }
    top.limit =
        has(graph, |op, _| matches!(op, SizeOp::Define { symbol, .. } if symbol.most == limit()))
            .then_some(most);

    // A batch of one is common, and with it most axes are the outermost, so it gets buckets of its own.
    let is_batch = |name: &str| {
        let first = signature
            .inputs()
            .filter(|it| it.shape.rank() > 1)
            .filter_map(|it| it.shape.extents().next()?.symbol());
        first.take(1).any(|it| it.name == name && it.least == 1)
    };
    let batch = top.ranges.keys().copied().find(|name| is_batch(name));
    // A file may have several names for one size.
    let requires = |a: &str, b: &str| {
        let [a, b] =
            [a, b].map(|name| Size::range(name, top.ranges[name][0]..=top.ranges[name][1]));
        has(graph, |op, _| matches!(*op, SizeOp::Require { slack, .. } if slack == a - b))
    };
    let names = top.ranges.iter().filter(|it| it.1[0] <= 1).map(|it| *it.0);
    let batches = Vec::from_iter(names.filter(|&name| {
        batch.is_some_and(|batch| name == batch || requires(name, batch) && requires(batch, name))
    }));
    let shrunk = |from: &Bounds, count: usize| {
        let is_long = |name: &str, [low, high]: [usize; 2]| {
            (!batches.contains(&name) || from.ranges.len() == batches.len())
                && high > low.max(SHORTEST)
        };
        let long = from.ranges.iter().filter(|it| is_long(it.0, *it.1)).count();
        let factor = if long > 1 { GROWTH.isqrt() } else { GROWTH };
        let smaller = |bounds: &Bounds| {
            let mut next = Bounds {
                limit: bounds.limit.map(|it| (it / GROWTH).max(SHORTEST).min(it)),
                ..bounds.clone()
            };
            for (_, [low, high]) in next.ranges.iter_mut().filter(|it| is_long(it.0, *it.1)) {
                // Where the range is narrow, its middle is a better step than its start.
                *high = (*high / factor).max(SHORTEST).max(*low + (*high - *low) / GROWTH);
            }
            Some(next).filter(|it| it != bounds)
        };
        Vec::from_iter(std::iter::successors(Some(from.clone()), smaller).take(count))
    };
    let mut ladder = match batch {
        None => shrunk(&top, MOST_BUCKETS),
        Some(_) => {
            let mut lone = top.clone();
            lone.ranges.extend(batches.iter().map(|&name| (name, [1, 1])));
            let lone = shrunk(&lone, MOST_BUCKETS / 2 + 1);
            [shrunk(&top, MOST_BUCKETS + 1 - lone.len()), lone].concat()
        }
    };
    ladder.reverse();
    Ok(ladder)
}
