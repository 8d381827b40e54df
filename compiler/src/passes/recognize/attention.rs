//! Softmax attention, in a space of rows, keys and features. A row is one query of one head.
//!
//! Which parts of the rows are the batch, heads and positions follows from what the keys and values
//! repeat along, so it does not matter how a model splits, merges or repeats its heads.

use std::cmp::Reverse;

use zmlc_runtime::DType;

use super::{
    access::{Access, Mode, coalesced, dense_strides, refine},
    mask::{self, Mask, Step, compared, depends_on, filled},
    reader::{REDUCED as KEYS, Reader},
    softmax::{Guard, Rounding, Softmax},
};
use crate::{
    ir::{Binary, Compare, Composite, Dot, Node, Op, Precision, ValueId, others},
    passes::{Builder, inverse, permuted},
};

/// The most scales and masks between the product of queries and keys and the softmax.
const DEEPEST: usize = 6;

pub(super) fn mark(
    reader: &Reader<'_>,
    build: &mut Builder<'_>,
    node: &Node,
    plain: ValueId,
) -> Option<ValueId> {
    let Op::Dot(dot) = &node.op else { return None };
    let rounding = Rounding { reader, narrow: reader.dtype(node.operands[0]) };
    node.operands.iter().chain(&node.results).all(|&id| suits(reader, id)).then_some(())?;
    [0, 1].into_iter().find_map(|side| {
        let [ours, theirs] =
            [side, 1 - side].map(|side| (node.operands[side], free(reader, node, dot, side)));
        let rows = [&dot.batch[side][..], &ours.1].concat();
        let weights = reader.whole(ours.0).grouped(&[&rows, &dot.summed[side]]);
        let Softmax { scores, guard } = rounding.softmax(reader.resolved(weights))?;
        let Scores { product: [queries, keys], mut steps } =
            Scores::of(rounding, scores.clone(), DEEPEST)?;

        let (sizes, widths) =
            (permuted(&reader.sizes(ours.0), &rows), permuted(&reader.sizes(theirs.0), &theirs.1));
        let mut values = reader.whole(theirs.0).grouped(&[
            &dot.batch[1 - side],
            &dot.summed[1 - side],
            &theirs.1,
        ]);
        let repeats = Mode { size: sizes[dot.batch[0].len()..].iter().product(), stride: 0 };
        values.axes[0] = coalesced(values.axes[0].iter().copied().chain([repeats]));

        let [(queries, of_queries), (keys, of_keys)] =
            [queries, keys].map(|it| reader.unscaled(it));
        let factors = steps.iter().map(|step| if let Step::Scale(it) = step { *it } else { 1.0 });
        let scale = Some((factors.product::<f64>() * of_queries * of_keys) as f32)
            .filter(|it| it.is_normal())?;
        let unmasked = steps.iter().take_while(|step| matches!(step, Step::Scale(_))).count();
        steps.drain(..unmasked);
        let operands = [queries, keys, reader.resolved(values)];
        let attention =
            Attention { reader, operands, scale, steps, guard, scores: reader.dtype(scores.value) };

        // The result has the batch axes, then the other axes of the left operand, then those of the right.
        let (batch, mut order) =
            (dot.batch[0].len(), Vec::from_iter(0..sizes.len() + widths.len()));
        order[batch..].rotate_left(if side == 0 { 0 } else { widths.len() });
        let plain = build.transposed(plain, &order);
        let marked = attention.mark(build, plain, &sizes, &widths)?;
        Some(build.transposed(marked, &inverse(&order)))
    })
}

fn suits(reader: &Reader<'_>, value: ValueId) -> bool {
    [DType::F32, DType::F16, DType::BF16].contains(&reader.dtype(value))
        && !reader.block.types[value].is_empty()
}

/// The axes of an operand that are neither batched nor summed.
fn free(reader: &Reader<'_>, node: &Node, dot: &Dot, side: usize) -> Vec<usize> {
    others(
        reader.block.types[node.operands[side]],
        &[&dot.batch[side][..], &dot.summed[side]].concat(),
    )
}

struct Scores {
    /// The queries and the keys.
    product: [Access; 2],
    /// What is done to their product, in order.
    steps: Vec<Step>,
}

impl Scores {
    fn of(rounding: Rounding<'_>, access: Access, depth: usize) -> Option<Scores> {
        let (reader, access) = (rounding.reader, rounding.unconverted(access));
        if let Some(product) = product(reader, &access) {
            return Some(Scores { product, steps: Vec::new() });
        }
        let after = |earlier: &Access, step: Step| {
            let mut scores = Scores::of(rounding, earlier.clone(), depth.checked_sub(1)?)?;
            scores.steps.push(step);
            Some(scores)
        };
        if let Some((earlier, factor)) = reader.multiple(&access) {
            return after(&earlier, Step::Scale(factor));
        }
        match reader.op(&access)? {
            (Op::Binary(Binary::Add), terms) => [0, 1]
                .into_iter()
                .find_map(|at| after(&terms[at], Step::Add(terms[1 - at].clone()))),
            (Op::Binary(Binary::Subtract), terms) => {
                after(&terms[0], Step::Subtract(terms[1].clone()))
            }
            (Op::Select, operands) => [1, 2].into_iter().find_map(|at| {
                let (test, fill) = (operands[0].clone(), reader.number(operands[3 - at].value)?);
                after(&operands[at], Step::Replace { test, keeps: at == 1, fill })
            }),
            _ => None,
        }
    }
}

/// The queries and the keys, if a dot gives these elements.
fn product(reader: &Reader<'_>, access: &Access) -> Option<[Access; 2]> {
    let node = reader.maker(access.value)?;
    let Op::Dot(dot) = &node.op else { return None };
    node.operands.iter().all(|&id| suits(reader, id)).then_some(())?;
    let coordinates = access.coordinates(&reader.sizes(access.value))?;
    let free = [0, 1].map(|side| free(reader, node, dot, side));
    let mut factors = [0, 1].map(|side| {
        let value = node.operands[side];
        let dense = dense_strides(&reader.sizes(value));
        let mut strides = [vec![0; free[0].len()], vec![0; free[1].len()]];
        strides[side] = permuted(&dense, &free[side]);
        let mut factor = coordinates
            .within(value, &[permuted(&dense, &dot.batch[side]), strides.concat()].concat());
        factor.axes.extend(reader.whole(value).grouped(&[&dot.summed[side]]).axes);
        factor
    });
    if factors[0].varies(KEYS) {
        factors.reverse();
    }
    (!factors[0].varies(KEYS)).then(|| factors.map(|it| reader.resolved(it)))
}

/// The parts that the rows were cut into, by their roles. Each list is nested from its first.
struct Roles {
    batch: Vec<usize>,
    /// The heads of the keys, and for each of them those of the queries.
    shared: Vec<usize>,
    group: Vec<usize>,
    positions: Vec<usize>,
}

impl Roles {
    /// Any choice gives the right result. This one lets the kernel read its operands where they lie.
    fn choose(
        [queries, keys, values]: &[Access; 3],
        masks: &[&mut Access],
        sizes: &[usize],
    ) -> Roles {
        let mut parts = Vec::from_iter(0..sizes.len());
        parts.sort_by_key(|&part| Reverse(queries.stride(part)));
        let (mut batch, mut group): (Vec<usize>, Vec<usize>) =
            parts.into_iter().partition(|&part| keys.varies(part) || values.varies(part));
        let merit =
            |&at: &usize| (masks.iter().any(|mask| mask.varies(group[at])), sizes[group[at]]);
        let positions =
            Vec::from_iter((0..group.len()).max_by_key(merit).map(|at| group.remove(at)));
        let nests = |&mut part: &mut usize| {
            group
                .first()
                .is_none_or(|&inner| queries.stride(part) == queries.stride(inner) * sizes[inner])
        };
        Roles { shared: Vec::from_iter(batch.pop_if(nests)), batch, group, positions }
    }
}

struct Attention<'a> {
    reader: &'a Reader<'a>,
    /// The queries, the keys and the values.
    operands: [Access; 3],
    scale: f32,
    /// From the first mask on.
    steps: Vec<Step>,
    guard: Guard,
    scores: DType,
}

impl Attention<'_> {
    /// `plain` and what this gives have the axes `rows`, then `widths`.
    fn mark(
        mut self,
        build: &mut Builder<'_>,
        plain: ValueId,
        rows: &[usize],
        widths: &[usize],
    ) -> Option<ValueId> {
        let mut masks: Vec<&mut Access> =
            self.steps.iter_mut().filter_map(Step::access_mut).collect();
        let mut all =
            Vec::from_iter(self.operands.iter_mut().chain(masks.iter_mut().map(|it| &mut **it)));
        let parts = refine(&mut all, rows)?;
        let (span, features) = ([parts.len()], [parts.len() + 1]);
        for mask in &mut masks {
            let repeated =
                Vec::from_iter((0..=parts.len()).filter(|&at| !depends_on(self.reader, mask, at)));
            for axis in repeated {
                mask.axes[axis] = coalesced([Mode { size: mask.size(axis), stride: 0 }]);
            }
        }
        let Roles { batch, shared, group, positions } =
            Roles::choose(&self.operands, &masks, &parts);
        let heads = [&shared[..], &group].concat();

        let [queries, keys, values] = &self.operands;
        let queries =
            queries.grouped(&[&batch, &heads, &positions, &features]).materialize(build)?;
        let [keys, values] = [keys, values]
            .map(|it| it.grouped(&[&batch, &shared, &span, &features]).materialize(build));
        let (mut operands, values) = (vec![queries, keys?, values?], values?);
        let mut sizes = build.sizes(queries);
        sizes[3] = build.sizes(values)[2];

        masks
            .iter_mut()
            .for_each(|mask| **mask = mask.grouped(&[&batch, &heads, &positions, &span]));
        for axis in 0..4 {
            if !masks.iter().any(|mask| mask.varies(axis)) {
                masks.iter_mut().for_each(|mask| mask.axes[axis].clear());
            }
        }
        let mask = match self.steps.is_empty() {
            true => None,
            false => Some(mask::combine(self.reader, build, &self.steps, self.scores)?),
        };
        operands.extend(mask.as_ref().map(|mask| build.broadcast(mask.value, &sizes)));

        // Heads go inside the positions, as the next layer wants them.
        let (cut, count) = ([&parts[..], widths].concat(), parts.len());
        let order =
            Vec::from_iter([batch, positions, heads].into_iter().flatten().chain(count..cut.len()));
        let sizes = [sizes[0], sizes[2], sizes[1], widths.iter().product()];
        let plain = build.reshaped(plain, &cut);
        let plain = build.transposed(plain, &order);
        operands.push(build.reshaped(plain, &sizes));
        let composite = Composite::Attention {
            scale: self.scale.to_bits(),
            cap: None,
            window: None,
            heads_inside: true,
        };
        let marked = build.apply(Op::Composite(composite), &operands, &sizes);
        let mended = self.mend(build, marked, values, mask)?;
        // With no more axes than need be, the transpose back cancels that of the model.
        let (mut places, mut axes) = (inverse(&order).into_iter().zip(&cut).peekable(), Vec::new());
        for mut rest in [rows, widths].concat() {
            let fitting = std::iter::from_fn(|| {
                places.next_if(|&(_, &size)| size <= rest).inspect(|it| rest /= it.1)
            });
            axes.push(Vec::from_iter(fitting.map(|(place, _)| place)));
        }
        let axes = Vec::from_iter(axes.iter().map(Vec::as_slice));
        Access::whole(mended, &permuted(&cut, &order)).grouped(&axes).materialize(build)
    }

    /// The kernel gives zeros where a query sees no key, and NaN where a score is NaN. This puts there
    /// what the plain ops give, all of whose weights in such a row are equal.
    fn mend(
        &self,
        build: &mut Builder<'_>,
        mut result: ValueId,
        values: ValueId,
        mask: Option<Mask>,
    ) -> Option<ValueId> {
        let (sizes, dtype) = (build.sizes(result), build.types[result].dtype());
        let mut zeros = None;
        if self.guard == Guard::Nan {
            let weighed = *zeros.insert(mixed(build, result, values, 0.0)?);
            let is_nan = compared(build, Compare::Ne, [result; 2]);
            result = build.apply(Op::Select, &[is_nan, weighed, result], &sizes);
        }
        let Some(Mask { hidden: Some(hidden), is_uniform, .. }) = mask else { return Some(result) };
        let instead = match (is_uniform, self.guard) {
            (true, _) => self.mean(build, result, values)?,
            (false, Guard::None) => filled(build, dtype, f64::NAN, &sizes)?,
            (false, _) => zeros.or_else(|| mixed(build, result, values, 0.0))?,
        };
        let hidden = build.apply(Op::Broadcast { places: vec![0, 2, 1] }, &[hidden], &sizes);
        Some(build.apply(Op::Select, &[hidden, instead, result], &sizes))
    }

    /// What `result` would be if all keys had one weight.
    fn mean(&self, build: &mut Builder<'_>, result: ValueId, values: ValueId) -> Option<ValueId> {
        let (sizes, dtype) = (build.sizes(values), build.types[values].dtype());
        let weight = (sizes[2] as f64).recip();
        let sums = mixed(build, result, values, weight)?;
        if !self.reader.block.nodes.iter().any(|it| matches!(it.op, Op::Size(_))) {
            return Some(sums);
        }
        // Where sizes vary, only some keys count. Ones that are made of the values have the same padding.
        let (either, one) =
            (compared(build, Compare::Ne, [values; 2]), filled(build, dtype, 1.0, &sizes)?);
        let ones = build.apply(Op::Select, &[either, one, one], &sizes);
        let share = mixed(build, result, ones, weight)?;
        Some(build.combined(Binary::Divide, sums, share))
    }
}

/// What `result` would be if every key had this weight. Even 0 keeps the NaN in a value.
fn mixed(
    build: &mut Builder<'_>,
    result: ValueId,
    values: ValueId,
    weight: f64,
) -> Option<ValueId> {
    let [batch, shared, span, width] = build.sizes(values)[..] else { return None };
    let weights = filled(build, build.types[values].dtype(), weight, &[batch, shared, span])?;
    let dot = Dot {
        batch: [vec![0, 1], vec![0, 1]],
        summed: [vec![2], vec![2]],
        precision: Precision::Default,
    };
    let sums = build.value(build.types[result].dtype(), &[batch, shared, width]);
    build.define(sums, Op::Dot(dot), &[weights, values]);
    let sizes = build.sizes(result);
    let spread = [batch, sizes[1], shared, sizes[2] / shared, width];
    let spread = build.apply(Op::Broadcast { places: vec![0, 2, 4] }, &[sums], &spread);
    Some(build.reshaped(spread, &sizes))
}
