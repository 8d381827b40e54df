//! Ordering a nest's loops, and choosing the two that make its tiles.

use zmlc_kernel_abi::{Access, Nest, Walk};

use super::index::table;

/// The lanes of the widest vector, and the floats in a tile.
const LANES: usize = 16;
const TILE: usize = 1024;

/// What moving an element costs when it is transposed and when it goes alone, and what starting an instruction does.
/// The unit is one operation on a vector.
const TRANSPOSED: f64 = 0.3;
const ALONE: f64 = 1.2;
const DISPATCH: f64 = 20.0;

/// Only arrays that are all `wide`, of f32, can be transposed in vectors.
pub(super) fn arranged(mut nest: Nest, is_fold: bool, wide: bool) -> Nest {
    // The loops follow the largest array: the output, or a fold's input.
    let largest = nest.accesses().skip(usize::from(is_fold)).max_by_key(|it| reach(&nest, it));
    let leader = if is_fold { largest.unwrap_or(&nest.out) } else { &nest.out };
    let mut order = Vec::from_iter((0..nest.sizes.len()).filter(|&at| nest.sizes[at] > 1));
    order.sort_by_key(|&at| {
        let [low, high] = leader.walks[at].span(nest.sizes[at]);
        -((high - low - 1).rem_euclid(i64::MAX) / (nest.sizes[at] as i64 - 1))
    });
    reorder(&mut nest, &order);
    for inner in (1..nest.sizes.len()).rev() {
        let nests = |it: &Access| continues(it, inner, nest.sizes[inner]);
        if nest.accesses().all(nests) {
            merge(&mut nest, inner);
        }
    }
    // A short loop can join the next if only small arrays then need a table, as a group norm's statistics do.
    let mut candidates = vec![nest.clone()];
    if let [_, .., outer, inner] = nest.sizes[..]
        && outer * inner <= TILE
        && !(is_fold && hides_fold(&nest))
    {
        let last = nest.sizes.len() - 1;
        merge(&mut nest, last);
        candidates.push(nest);
    }
    let tiled = candidates.into_iter().map(|it| tiled(it, wide));
    tiled.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a candidate").1
}

/// Whether merging its last two loops would leave most of a fold to be done value by value, after the tiles.
fn hides_fold(nest: &Nest) -> bool {
    let (rest, two) = nest.out.walks.split_at(nest.sizes.len() - 2);
    let folded = rest.iter().zip(&nest.sizes).filter(|it| *it.0 == Walk::STILL).map(|it| it.1);
    (two[0] == Walk::STILL) != (two[1] == Walk::STILL) && folded.product::<usize>() < 2 * LANES
}

/// How many turns take different elements, at most.
fn reach(nest: &Nest, access: &Access) -> usize {
    access.walks.iter().zip(&nest.sizes).filter(|it| *it.0 != Walk::STILL).map(|it| it.1).product()
}

pub(in crate::cpu) fn change_walks(nest: &mut Nest, change: impl Fn(&mut Vec<Walk>)) {
    nest.accesses_mut().for_each(|access| change(&mut access.walks));
}

/// Those that `order` lacks must have one turn.
pub(in crate::cpu) fn reorder(nest: &mut Nest, order: &[usize]) {
    change_walks(nest, |walks| *walks = order.iter().map(|&at| walks[at].clone()).collect());
    nest.sizes = order.iter().map(|&at| nest.sizes[at]).collect();
}

/// Whether the loop before `inner` goes on where that one ends.
fn continues(access: &Access, inner: usize, turns: usize) -> bool {
    matches!(access.walks[inner - 1..=inner], [Walk::Stride(a), Walk::Stride(b)] if a == b * turns as i64)
}

/// Makes one loop of `inner` and the one before it.
fn merge(nest: &mut Nest, inner: usize) {
    let turns = nest.sizes.remove(inner);
    nest.sizes[inner - 1] *= turns;
    let all = nest.sizes[inner - 1];
    change_walks(nest, |walks| {
        let within = walks.remove(inner);
        walks[inner - 1] = match (&walks[inner - 1], &within) {
            (&Walk::Stride(a), &Walk::Stride(b)) if a == b * turns as i64 => within,
            (outer, _) => table((0..all).map(|it| outer.at(it / turns) + within.at(it % turns))),
        };
    });
}

/// The nest with its best rows and columns last, and what each of its turns then costs.
fn tiled(mut nest: Nest, wide: bool) -> (f64, Nest) {
    while nest.sizes.len() < 2 {
        nest.sizes.insert(0, 1);
        change_walks(&mut nest, |walks| walks.insert(0, Walk::STILL));
    }
    let loops = (0..nest.sizes.len()).rev();
    let pairs = loops.clone().flat_map(|across| loops.clone().map(move |down| [down, across]));
    let costed = pairs.filter(|it| it[0] != it[1]).map(|pair| {
        // Inner loops keep closer to the order of memory.
        let distance = 2 * nest.sizes.len() - pair[0] - pair[1];
        (cost(&nest, pair, wide) * (1.0 + 0.05 * distance as f64), pair)
    });
    let (cost, pair) = costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are two loops");
    let order = Vec::from_iter(loops.rev().filter(|at| !pair.contains(at)).chain(pair));
    reorder(&mut nest, &order);
    (cost, nest)
}

fn cost(nest: &Nest, [down, across]: [usize; 2], wide: bool) -> f64 {
    let (rows, columns) = (nest.sizes[down], nest.sizes[across]);
    let sweep = (columns.div_ceil(LANES) + 1) as f64 / columns as f64;
    let moves = nest.accesses().map(|access| match (&access.walks[down], &access.walks[across]) {
        (Walk::Stride(_), &Walk::UNIT) | (&Walk::STILL, &Walk::STILL) => 0.0,
        (_, &Walk::UNIT | &Walk::STILL) => sweep,
        (&Walk::STILL, _) if columns <= TILE => ALONE / rows.min(8 * TILE / columns) as f64,
        (&Walk::UNIT, Walk::Stride(2..)) if wide && rows.min(columns) >= 8 => TRANSPOSED,
        _ => ALONE,
    });
    let tile = rows.min((TILE / columns.next_multiple_of(LANES)).max(1)) * columns.min(TILE);
    let computed = nest.code.iter().filter(|it| !it.operands().is_empty()).count().max(1);
    moves.sum::<f64>() + computed as f64 * sweep + nest.code.len() as f64 * DISPATCH / tile as f64
}
