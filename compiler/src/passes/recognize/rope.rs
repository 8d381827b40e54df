//! Rotary embeddings, in a space of rows by pairs.
//!
//! The result's first elements of each pair are followed back apart from its second. Whether a model
//! concatenates two halves, or adds `x * cos` to `rotate_half(x) * sin`, they are `a * cos - b * sin`
//! and `b * cos + a * sin`.

use std::cmp::Reverse;

use zmlc_kernel_abi::RopeLayout;
use zmlc_runtime::DType;

use super::{
    access::{Access, Mode, coalesced, refine},
    reader::Reader,
};
use crate::{
    ir::{Binary, Composite, Node, Op, Unary, ValueId},
    passes::{Builder, inverse, permuted},
};

pub(super) fn mark(
    reader: &Reader<'_>,
    build: &mut Builder<'_>,
    node: &Node,
    plain: ValueId,
) -> Option<ValueId> {
    let (result, sizes) = (node.results[0], reader.sizes(node.results[0]));
    (reader.dtype(result) == DType::F32).then_some(())?;
    // How many last axes hold the features: two halves may have been stacked.
    let inner = match node.op {
        Op::Concat { axis } if sizes[axis] == 2 && sizes.len() > 1 => 2,
        Op::Concat { .. } | Op::Binary(Binary::Add | Binary::Subtract) => 1,
        _ => return None,
    };
    let (rows, features) = sizes.split_at(sizes.len().checked_sub(inner)?);
    let width = Some(features.iter().product::<usize>()).filter(|it| it.is_multiple_of(2))?;
    [false, true].into_iter().find_map(|interleaved| {
        let (pairs, (stride, distance)) =
            (width / 2, if interleaved { (2, 1) } else { (1, width / 2) });
        let modes =
            [Mode { size: rows.iter().product(), stride: width }, Mode { size: pairs, stride }];
        let half =
            |offset| Access { value: result, offset, axes: modes.map(|it| coalesced([it])).into() };
        let rotation =
            Rotation::of(reader, [terms(reader, half(0))?, terms(reader, half(distance))?])?;
        let marked =
            rotation.mark(build, plain, rows, RopeLayout { width, pairs, interleaved, run: 1 })?;
        Some(build.reshaped(marked, &sizes))
    })
}

/// A product of two values, or its negative.
#[derive(Clone)]
struct Term {
    is_negative: bool,
    factors: [Access; 2],
}

/// What it is or is the negative of, and whether it is that.
fn unsigned(reader: &Reader<'_>, access: Access) -> (Access, bool) {
    let access = reader.located(access);
    match reader.operands(&access, Op::Unary(Unary::Negate)) {
        Some([inner]) => (reader.located(inner), true),
        None => (access, false),
    }
}

/// The two products that it is the sum of.
fn terms(reader: &Reader<'_>, access: Access) -> Option<[Term; 2]> {
    let (&Op::Binary(function @ (Binary::Add | Binary::Subtract)), terms) =
        reader.op(&reader.located(access))?
    else {
        return None;
    };
    let term = |at: usize| {
        let (product, is_negated) = unsigned(reader, terms[at].clone());
        let [(a, first), (b, second)] =
            reader.binary(&product, Binary::Multiply)?.map(|it| unsigned(reader, it));
        let is_subtracted = at == 1 && function == Binary::Subtract;
        Some(Term { is_negative: is_subtracted ^ is_negated ^ first ^ second, factors: [a, b] })
    };
    Some([term(0)?, term(1)?])
}

struct Rotation {
    /// The first of each pair, and how far behind it the second lies.
    input: Access,
    distance: usize,
    /// The cosines and the sines, each with whether it is to be negated.
    tables: [(Access, bool); 2],
}

impl Rotation {
    /// Tries each order of the terms and of their factors.
    fn of(reader: &Reader<'_>, [first, second]: [[Term; 2]; 2]) -> Option<Rotation> {
        let orders = (0..64).filter_map(|order: usize| {
            let bit = |at: usize| order >> at & 1;
            let terms = [&first[bit(0)], &first[1 - bit(0)], &second[bit(1)], &second[1 - bit(1)]];
            let [(a, cos), (b, sin), (b_again, cos_again), (a_again, sin_again)] = [0, 1, 2, 3]
                .map(|at| (&terms[at].factors[bit(2 + at)], &terms[at].factors[1 - bit(2 + at)]));
            let signs = terms.map(|term| term.is_negative);
            let fits = (a, b) == (a_again, b_again)
                && (a.value, &a.axes) == (b.value, &b.axes)
                && a.offset < b.offset
                && (signs[0], !signs[1]) == (signs[2], signs[3])
                && reader.same(cos, cos_again)
                && reader.same(sin, sin_again);
            let tables = || [(cos.clone(), signs[0]), (sin.clone(), signs[3])];
            fits.then(|| Rotation {
                input: a.clone(),
                distance: b.offset - a.offset,
                tables: tables(),
            })
        });
        // The tables may be halves of one array too, but they repeat for each head.
        orders.min_by_key(|it| it.input.axes[0].iter().any(|mode| mode.stride == 0))
    }

    /// `plain` and what this gives have the axes `rows`, then the features.
    fn mark(
        self,
        build: &mut Builder<'_>,
        plain: ValueId,
        rows: &[usize],
        mut layout: RopeLayout,
    ) -> Option<ValueId> {
        let Rotation { mut input, distance, tables: [(mut cos, flips_cos), (mut sin, flips_sin)] } =
            self;
        let parts = refine(&mut [&mut input, &mut cos, &mut sin], rows)?;
        // The rows are taken in the order in which they lie.
        let (mut order, pairs) = (Vec::from_iter(0..parts.len()), parts.len());
        order.sort_by_key(|&part| Reverse(input.stride(part)));
        input.axes.push(vec![Mode { size: 2, stride: distance }]);
        let features = if layout.interleaved { [pairs, pairs + 1] } else { [pairs + 1, pairs] };
        let input = input.grouped(&[&order, &features]).materialize(build)?;

        let varies = |&part: &usize| cos.varies(part) || sin.varies(part);
        let end = order.iter().rposition(varies).map_or(0, |last| last + 1);
        let positions = &order[order.iter().position(varies).unwrap_or(0)..end];
        layout.run = permuted(&parts, &order[end..]).iter().product();
        let sizes = [permuted(&parts, &order), vec![layout.width]].concat();
        let mut operands = vec![build.reshaped(input, &sizes)];
        for (table, is_negated) in [(&cos, flips_cos), (&sin, flips_sin)] {
            let table = table.grouped(&[positions, &[pairs]]).materialize(build)?;
            let negated = || build.apply(Op::Unary(Unary::Negate), &[table], &build.sizes(table));
            operands.push(is_negated.then(negated).unwrap_or(table));
        }
        order.push(pairs);
        let plain = build.reshaped(plain, &[&parts[..], &[layout.width]].concat());
        operands.push(build.transposed(plain, &order));
        let marked = build.apply(Op::Composite(Composite::Rope(layout)), &operands, &sizes);
        Some(build.transposed(marked, &inverse(&order)))
    }
}
