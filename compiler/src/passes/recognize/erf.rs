//! Putting `erf` and `erfc` together again where an exporter expanded them into polynomials, as JAX
//! does within its exact GELU. Coefficients differ between exporters, so the ops are run and compared.

use std::{collections::HashMap, f64::consts::FRAC_2_SQRT_PI};

use zmlc_runtime::DType;

use super::reader::Reader;
use crate::ir::{Binary, Block, Compare, Node, Op, Unary, ValueId};

/// The ops in an expansion.
const SHORTEST: usize = 16;
const LONGEST: usize = 80;

/// A few units in the last place of an f32 near 1.
const TOLERANCE: f64 = 5e-7;

/// The ops that it bypasses are left for `prune`.
pub(crate) fn collapse_erf(block: &mut Block) {
    // Each expansion ends by picking one of its ranges, or by limiting its result.
    let is_end = |node: &Node| {
        matches!(node.op, Op::Select | Op::Clamp)
            && block.types[node.results[0]].dtype() == DType::F32
    };
    if !block.nodes.iter().any(is_end) {
        return;
    }
    let reader = Reader::of(block);
    let ends = block.nodes.iter().enumerate().filter(|(_, node)| is_end(node));
    let found: Vec<_> =
        ends.filter_map(|(index, node)| Some((index, expanded(&reader, node)?))).collect();
    for (index, (function, input)) in found {
        (block.nodes[index].op, block.nodes[index].operands) = (Op::Unary(function), vec![input]);
    }
}

/// The function that the ops up to `end` compute, and of what.
fn expanded(reader: &Reader<'_>, end: &Node) -> Option<(Unary, ValueId)> {
    let (nodes, inputs) = reader.cone(end.results[0], LONGEST, |op| apply(op, &[0.0; 3]).is_some());
    // The input may be clamped first.
    inputs.into_iter().filter(|&(_, count)| count >= SHORTEST).take(2).find_map(|(input, count)| {
        let nodes = &nodes[..count];
        let agrees = |x: f64, exact: f64| {
            let found = evaluate(reader, nodes, (input, x));
            found.is_some_and(|it| (it - exact).abs() <= TOLERANCE || (it.is_nan() && x.is_nan()))
        };
        let function = match reader.dtype(input) {
            DType::F32 if probes(reader, nodes).all(|x| agrees(x, erf(x))) => Unary::Erf,
            DType::F32 if probes(reader, nodes).all(|x| agrees(x, 1.0 - erf(x))) => Unary::Erfc,
            _ => return None,
        };
        Some((function, input))
    })
}

/// A fine grid where the functions bend, the extremes, and both sides of each bound between ranges.
fn probes<'a>(reader: &'a Reader<'_>, nodes: &'a [&Node]) -> impl Iterator<Item = f64> + 'a {
    let tests = nodes.iter().filter(|node| matches!(node.op, Op::Compare(_) | Op::Clamp));
    let bounds = tests.flat_map(|node| &node.operands).filter_map(|&id| reader.number(id));
    let beside = bounds.flat_map(|bound| [1.0 - 1e-7, 1.0, 1.0 + 1e-7].map(|it| it * bound));
    let (grid, extremes) =
        ((1..=160).map(|at| f64::from(at) / 16.0), [1e2, 1e6, 1e18, f64::INFINITY, f64::NAN]);
    grid.chain(extremes).chain(beside).flat_map(|x| [x, -x])
}

/// `nodes` are in reverse order.
fn evaluate(reader: &Reader<'_>, nodes: &[&Node], input: (ValueId, f64)) -> Option<f64> {
    let mut values = HashMap::from([input]);
    for node in nodes.iter().rev() {
        let mut operands = [0.0; 3];
        for (operand, &id) in operands.iter_mut().zip(&node.operands) {
            *operand = reader.number(id).or_else(|| values.get(&id).copied())?;
        }
        values.insert(node.results[0], apply(&node.op, &operands)?);
    }
    values.remove(&nodes.first()?.results[0])
}

fn apply(op: &Op, &[a, b, c]: &[f64; 3]) -> Option<f64> {
    Some(match op {
        Op::Unary(Unary::Negate) => -a,
        Op::Unary(Unary::Abs) => a.abs(),
        Op::Unary(Unary::Exp) => a.exp(),
        Op::Binary(Binary::Add) => a + b,
        Op::Binary(Binary::Subtract) => a - b,
        Op::Binary(Binary::Multiply) => a * b,
        Op::Binary(Binary::Divide) => a / b,
        Op::Compare(Compare::Lt) => f64::from(a < b),
        Op::Select if a == 0.0 => c,
        Op::Select => b,
        Op::Clamp if a <= c => b.clamp(a, c),
        _ => return None,
    })
}

/// By the series whose terms are all of one sign. From 6 on it is 1 to the last place.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..200).scan(x, |term, n| {
        Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1)))
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()
}

#[test]
fn only_a_faithful_expansion_is_collapsed() {
    use crate::{
        Tensor,
        passes::testing::{ops, traced},
    };

    // The series, cut short, and 1 where that is near enough.
    let collapsed = |terms: usize, bound: f64| {
        let expansion = |x: Tensor| {
            let (square, factors) = (x * x, (1..terms).map(|n| 2.0 / (2 * n + 1) as f64));
            let coefficients: Vec<f64> =
                factors.scan(1.0, |all, it| Some(*all * it).inspect(|it| *all = *it)).collect();
            let series =
                coefficients.iter().rev().fold(x.full_like(0), |sum, &it| (sum + it) * square) + 1;
            let near = series * x * FRAC_2_SQRT_PI * (-square).exp();
            (x.lt(-bound)).select(-1, (-x).lt(-bound).select(1, near))
        };
        let mut graph = traced([zmlc_runtime::shape![3; f32]], |x| vec![expansion(x[0])]);
        collapse_erf(&mut graph.main);
        ops(&graph).contains(&Op::Unary(Unary::Erf))
    };
    assert!((erf(0.5) - 0.520_499_877_813).abs() < 1e-11);
    assert_eq!([collapsed(35, 3.6), collapsed(20, 3.6), collapsed(35, 3.0)], [true, false, false]);
}
