//! Making one mask for the attention kernel out of what is done to the scores.

use zmlc_runtime::{Array, DType, Shape};

use super::{access::Access, reader::Reader};
use crate::{
    intern,
    ir::{Binary, Block, Compare, Node, Op, Region, Unary, ValueId},
    passes::Builder,
};

/// A score this low gets no weight beside any that a model computes.
const HIDING: f64 = -1e9;

/// Adding such a score to one this low leaves it as it is.
const ABSORBING: f64 = -1e15;

/// The least f16, below which no score of that dtype lies.
const LEAST_F16: f64 = -65504.0;

/// How many elementwise ops are searched for what a mask depends on.
const DEEPEST: usize = 5;

pub(super) enum Step {
    Scale(f64),
    Add(Access),
    Subtract(Access),
    /// Where `test` is not `keeps`, the score becomes `fill`.
    Replace {
        test: Access,
        keeps: bool,
        fill: f64,
    },
}

impl Step {
    pub fn access_mut(&mut self) -> Option<&mut Access> {
        match self {
            Step::Scale(_) => None,
            Step::Add(access) | Step::Subtract(access) | Step::Replace { test: access, .. } => {
                Some(access)
            }
        }
    }
}

/// Whether its elements may differ along an axis. Exporters broadcast a padding mask to all queries
/// before they convert it, and the kernel is much faster if it knows.
pub(super) fn depends_on(reader: &Reader<'_>, access: &Access, axis: usize) -> bool {
    fn search(reader: &Reader<'_>, access: &Access, axis: usize, depth: usize) -> bool {
        let deeper =
            |operands: Vec<Access>| operands.iter().any(|it| search(reader, it, axis, depth - 1));
        access.varies(axis)
            && reader.number(access.value).is_none()
            && (depth == 0 || reader.op(access).is_none_or(|(_, operands)| deeper(operands)))
    }
    search(reader, access, axis, DEEPEST)
}

/// Whether it is known to hold no minus infinity.
fn is_bounded(reader: &Reader<'_>, access: &Access) -> bool {
    let is_number = |it: &Access| reader.number(it.value).is_some_and(f64::is_finite);
    let choices = reader.operands::<3>(access, Op::Select);
    is_number(access) || choices.is_some_and(|[_, a, b]| is_number(&a) && is_number(&b))
}

/// Its values have 1 for each size along which they repeat.
pub(super) struct Mask {
    /// Bools or f32, as `[batch, heads, queries, keys]`.
    pub value: ValueId,
    /// Bools as `[batch, heads, queries]`: where the kernel will find no key, if that can happen.
    pub hidden: Option<ValueId>,
    /// Whether the plain ops then give each key the same weight, and not NaN.
    pub is_uniform: bool,
}

/// `steps` start with a mask, and their accesses have equal sizes. `scores` is the dtype that they work in.
pub(super) fn combine(
    reader: &Reader<'_>,
    build: &mut Builder<'_>,
    steps: &[Step],
    scores: DType,
) -> Option<Mask> {
    let mut scale = 1.0;
    for step in steps {
        if let Step::Scale(factor) = step {
            scale *= Some(factor).filter(|&&it| it > 0.0)?;
        }
    }
    let masks = steps.iter().filter(|step| !matches!(step, Step::Scale(_))).count();
    if let (1, Step::Replace { test, keeps, fill }) = (masks, steps.first()?) {
        let hides = fill * scale <= HIDING || (scores == DType::F16 && fill * scale <= LEAST_F16);
        hides.then_some(())?;
        let (mut value, sizes) =
            (test.materialize(build)?, Vec::from_iter((0..4).map(|it| test.size(it))));
        if !keeps {
            value = build.apply(Op::Unary(Unary::Not), &[value], &sizes);
        }
        let none = filled(build, DType::Bool, 0.0, &[])?;
        let any = over_keys(build, Binary::Or, value, none);
        let hidden = Some(build.apply(Op::Unary(Unary::Not), &[any], &sizes[..3]));
        return Some(Mask { value, hidden, is_uniform: ((fill * scale) as f32).is_finite() });
    }

    let mut sum = None;
    for step in steps {
        sum = Some(match step {
            &Step::Scale(factor) => {
                let sizes = build.sizes(sum?);
                let factor = filled(build, DType::F32, factor, &sizes)?;
                build.apply(Op::Binary(Binary::Multiply), &[sum?, factor], &sizes)
            }
            Step::Add(term) | Step::Subtract(term) => {
                let term = term.materialize(build)?;
                let (mut term, sizes) = (build.converted(term, DType::F32), build.sizes(term));
                if let Step::Subtract(_) = step {
                    term = build.apply(Op::Unary(Unary::Negate), &[term], &sizes);
                }
                sum.map_or(term, |sum| build.apply(Op::Binary(Binary::Add), &[sum, term], &sizes))
            }
            &Step::Replace { ref test, keeps, fill } => {
                let test = test.materialize(build).filter(|_| fill <= ABSORBING)?;
                let sizes = build.sizes(test);
                let kept = sum.or_else(|| filled(build, DType::F32, 0.0, &sizes))?;
                let fill = filled(build, DType::F32, fill, &sizes)?;
                let operands = if keeps { [test, kept, fill] } else { [test, fill, kept] };
                build.apply(Op::Select, &operands, &sizes)
            }
        });
    }
    let (value, mut hidden) = (sum?, None);
    if !matches!(steps, [Step::Add(term)] if is_bounded(reader, term)) {
        let least = filled(build, DType::F32, f64::NEG_INFINITY, &[])?;
        let peak = over_keys(build, Binary::Maximum, value, least);
        let sizes = build.sizes(peak);
        let least = build.broadcast(least, &sizes);
        hidden = Some(compared(build, Compare::Eq, [peak, least]));
    }
    Some(Mask { value, hidden, is_uniform: false })
}

pub(super) fn filled(
    build: &mut Builder<'_>,
    dtype: DType,
    number: f64,
    sizes: &[usize],
) -> Option<ValueId> {
    // As in a trace, bools are made of bytes.
    let scalar = match dtype {
        DType::Bool => Array::scalar(number as i8),
        _ => Array::from_scalars(Shape::scalar(dtype), [number]).ok()?,
    };
    let scalar = build.constant(scalar);
    let scalar = build.converted(scalar, dtype);
    Some(build.broadcast(scalar, sizes))
}

pub(super) fn compared(
    build: &mut Builder<'_>,
    direction: Compare,
    operands: [ValueId; 2],
) -> ValueId {
    let result = build.value(DType::Bool, &build.sizes(operands[0]));
    build.define(result, Op::Compare(direction), &operands);
    result
}

fn over_keys(
    build: &mut Builder<'_>,
    function: Binary,
    mask: ValueId,
    initial: ValueId,
) -> ValueId {
    let (dtype, location) = (build.types[mask].dtype(), build.location);
    let block = Block {
        types: vec![intern::shape(Shape::scalar(dtype)); 3],
        arguments: vec![0, 1],
        captures: Vec::new(),
        nodes: vec![Node::new(Op::Binary(function), vec![0, 1], vec![2], location)],
        results: vec![2],
    };
    let result = build.value(dtype, &build.sizes(mask)[..3]);
    let node = Node::new(Op::Reduce { axes: vec![3] }, vec![mask, initial], vec![result], location);
    build.nodes.push(Node { regions: vec![Region { block, captured: Vec::new() }], ..node });
    result
}
