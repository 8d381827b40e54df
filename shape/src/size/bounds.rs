//! Two numbers that a sum of terms lies between.

use std::collections::BTreeMap;

use super::{Size, Term, Unknown};

type Bounds = [i128; 2];

/// Floats hold numbers below this with room to spare for their fractions.
const EXACT: f64 = (1u64 << 40) as f64;

pub(super) fn of(terms: &[Term]) -> Bounds {
    let each =
        terms.iter().map(|(unknowns, factor)| times(of_product(unknowns), [(*factor).into(); 2]));
    let plain = each.fold([0i128; 2], |a, b| [0, 1].map(|end| a[end].saturating_add(b[end])));
    linear(terms).map_or(plain, |[low, high]| [low.max(plain[0]), high.min(plain[1])])
}

fn corners(a: Bounds, b: Bounds, function: impl Fn(i128, i128) -> i128) -> Bounds {
    let all = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[i, j]| function(a[i], b[j]));
    [all.into_iter().fold(i128::MAX, i128::min), all.into_iter().fold(i128::MIN, i128::max)]
}

fn times(a: Bounds, b: Bounds) -> Bounds {
    corners(a, b, i128::saturating_mul)
}

fn of_product(unknowns: &[Unknown]) -> Bounds {
    let of_one = |unknown: &Unknown| match *unknown {
        Unknown::Symbol(symbol) => [symbol.least.into(), symbol.most.bounds()[1]],
        Unknown::Quotient([a, b]) if b.least() > 0 => {
            corners(a.bounds(), b.bounds(), i128::div_euclid)
        }
        Unknown::Quotient([a, b]) if a.least().min(b.least()) >= 0 => [0, a.bounds()[1]],
        Unknown::Quotient([a, _]) => times(a.bounds(), [-1, 1]),
        Unknown::Least([a, b]) => corners(a.bounds(), b.bounds(), i128::min),
        Unknown::Greatest([a, b]) => corners(a.bounds(), b.bounds(), i128::max),
        Unknown::Choice([_, a, b]) => {
            [a.bounds()[0].min(b.bounds()[0]), a.bounds()[1].max(b.bounds()[1])]
        }
    };
    unknowns.iter().map(of_one).fold([1; 2], times)
}

/// With each quotient by a number as a fraction less its rounding, so that the two parts of a remainder cancel.
fn linear(terms: &[Term]) -> Option<Bounds> {
    let (mut factors, mut ends) = (BTreeMap::<&[Unknown], f64>::new(), [0.0; 2]);
    let mut add = |[a, b]: [f64; 2]| ends = [ends[0] + a.min(b), ends[1] + a.max(b)];
    // Equal quotients must meet before either is taken apart, or their roundings would add up.
    let mut pending = BTreeMap::from_iter(terms.iter().map(|it| (&it.0[..], it.1 as f64)));
    while let Some((unknowns, factor)) =
        pending.keys().copied().max_by_key(|it| depth(it)).and_then(|it| pending.remove_entry(it))
    {
        let &[Unknown::Quotient([inner, Size { sum: None, constant: by }])] = unknowns else {
            *factors.entry(unknowns).or_default() += factor;
            continue;
        };
        let share = factor / by as f64;
        add([inner.constant, inner.constant - by + 1].map(|it| it as f64 * share));
        inner
            .terms()
            .iter()
            .for_each(|it| *pending.entry(&it.0).or_default() += it.1 as f64 * share);
    }
    for (unknowns, factor) in factors {
        let own = of_product(unknowns).map(|it| it as f64);
        own.iter().all(|it| it.abs() < EXACT).then_some(())?;
        add(own.map(|it| it * factor));
    }
    ends.iter()
        .all(|it| it.abs() < EXACT)
        .then(|| [(ends[0] - 1e-3).ceil() as i128, (ends[1] + 1e-3).floor() as i128])
}

/// How deeply quotients by numbers are nested in it, as far as that is cheap to tell.
fn depth(unknowns: &[Unknown]) -> usize {
    let is_quotient = |it: &[Unknown]| matches!(it, [Unknown::Quotient(_)]);
    let [Unknown::Quotient([inner, _])] = unknowns else { return 0 };
    1 + usize::from(inner.terms().iter().any(|it| is_quotient(&it.0)))
}
