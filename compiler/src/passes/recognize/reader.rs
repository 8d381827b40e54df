//! Following an access back through the ops that make its value.

use std::collections::BTreeSet;

use zmlc_runtime::{Array, DType};

use super::{
    access::{Access, Mode, coalesced, dense_strides},
    numbers::{is_moderate, numbers},
};
use crate::{
    ir::{Binary, Block, Node, Op, ValueId},
    passes::{liveness, permuted},
};

/// The most ops of one kind that are followed in a row.
pub(super) const CHAIN: usize = 12;

/// The axis of a pattern's space that its reductions run along. The one before it is the rows.
pub(super) const REDUCED: usize = 1;

/// Whether a constant is `wanted`, but for the roundings of an exporter's f32 arithmetic.
pub(super) fn is_near(found: f64, wanted: f64) -> bool {
    found == wanted || (wanted.is_finite() && (found - wanted).abs() <= 4e-7 * wanted.abs())
}

/// The accesses that it gives are [resolved](Reader::resolved).
pub(super) struct Reader<'a> {
    pub block: &'a Block,
    makers: Vec<Option<usize>>,
    uses: Vec<usize>,
    numbers: Vec<Option<f64>>,
}

impl<'a> Reader<'a> {
    pub fn of(block: &'a Block) -> Reader<'a> {
        let uses = liveness(block, |node| &node.operands).1;
        Reader { block, makers: block.makers(), uses, numbers: numbers(block) }
    }

    pub fn sizes(&self, value: ValueId) -> Vec<usize> {
        self.block.types[value].sizes().collect()
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.block.types[value].dtype()
    }

    pub fn uses(&self, value: ValueId) -> usize {
        self.uses[value]
    }

    /// Up to `most` of the nodes that make `value`, from the last, as long as their ops are `allowed`.
    /// Also gives each value from which the first so many of them compute it with numbers alone.
    pub fn cone(
        &self,
        value: ValueId,
        most: usize,
        allowed: fn(&Op) -> bool,
    ) -> (Vec<&'a Node>, Vec<(ValueId, usize)>) {
        let (mut open, mut nodes, mut inputs) =
            (BTreeSet::from([(self.makers[value], value)]), Vec::new(), Vec::new());
        while nodes.len() < most
            && let Some((_, latest)) = open.pop_last()
            && let Some(node) = self.maker(latest).filter(|it| allowed(&it.op))
        {
            nodes.push(node);
            let variables = node.operands.iter().filter(|&&id| self.number(id).is_none());
            open.extend(variables.map(|&id| (self.makers[id], id)));
            inputs.extend(open.first().filter(|_| open.len() == 1).map(|it| (it.1, nodes.len())));
        }
        (nodes, inputs)
    }

    pub fn maker(&self, value: ValueId) -> Option<&'a Node> {
        Some(&self.block.nodes[self.makers[value]?])
    }

    pub fn number(&self, value: ValueId) -> Option<f64> {
        self.numbers[value]
    }

    pub fn whole(&self, value: ValueId) -> Access {
        Access::whole(value, &self.sizes(value))
    }

    /// The same elements, behind all reshapes, transposes and broadcasts.
    pub fn resolved(&self, access: Access) -> Access {
        self.behind(access, false)
    }

    /// Likewise, and behind slices, and concatenations of which they lie in one part.
    pub fn located(&self, access: Access) -> Access {
        self.behind(access, true)
    }

    fn behind(&self, mut access: Access, parts: bool) -> Access {
        for _ in 0..CHAIN {
            let Some(earlier) = self.step(&access, parts) else { break };
            access = earlier;
        }
        access
    }

    fn step(&self, access: &Access, parts: bool) -> Option<Access> {
        let node = self.maker(access.value)?;
        let source = *node.operands.first()?;
        let (sizes, from) = (|| self.sizes(access.value), || self.sizes(source));
        match &node.op {
            Op::Reshape => Some(access.of(source)),
            Op::Select => {
                Some(access.of(node.operands[if self.number(source)? == 0.0 { 2 } else { 1 }]))
            }
            Op::Transpose { order } => Some(
                access
                    .coordinates(&sizes())?
                    .within(source, &permuted(&dense_strides(&from()), order)),
            ),
            Op::Broadcast { places } => {
                let (sizes, from) = (sizes(), from());
                let mut strides = vec![0; sizes.len()];
                for (axis, stride) in dense_strides(&from).into_iter().enumerate() {
                    strides[places[axis]] = if from[axis] == 1 { 0 } else { stride };
                }
                Some(access.coordinates(&sizes)?.within(source, &strides))
            }
            Op::Slice { starts, steps, .. } if parts => {
                let dense = dense_strides(&from());
                let strides =
                    dense.iter().zip(steps).map(|(stride, step)| stride.checked_mul(*step));
                let mut moved = access
                    .coordinates(&sizes())?
                    .within(source, &strides.collect::<Option<Vec<_>>>()?);
                moved.offset +=
                    starts.iter().zip(&dense).map(|(start, stride)| start * stride).sum::<usize>();
                Some(moved)
            }
            &Op::Concat { axis } if parts => {
                let mut at = access.coordinates(&sizes())?;
                for &part in node.operands.iter().take(CHAIN) {
                    let sizes = self.sizes(part);
                    if at.last[axis] < sizes[axis] {
                        return Some(at.within(part, &dense_strides(&sizes)));
                    }
                    at.first[axis] = at.first[axis].checked_sub(sizes[axis])?;
                    at.last[axis] -= sizes[axis];
                }
                None
            }
            _ => None,
        }
    }

    /// The elementwise op that makes these elements, and its operands.
    pub fn op(&self, access: &Access) -> Option<(&'a Op, Vec<Access>)> {
        let node =
            self.maker(access.value).filter(|it| it.op.is_elementwise() && it.op != Op::Map)?;
        Some((&node.op, node.operands.iter().map(|&id| self.resolved(access.of(id))).collect()))
    }

    /// The operands, if that op is `wanted`.
    pub fn operands<const N: usize>(&self, access: &Access, wanted: Op) -> Option<[Access; N]> {
        self.maker(access.value).filter(|node| node.op == wanted)?;
        self.op(access)?.1.try_into().ok()
    }

    pub fn binary(&self, access: &Access, function: Binary) -> Option<[Access; 2]> {
        self.operands(access, Op::Binary(function))
    }

    /// The operands of a commutative function of which one is a number.
    pub fn with_number(&self, access: &Access, function: Binary) -> Option<(Access, f64)> {
        let [a, b] = self.binary(access, function)?;
        match self.number(b.value) {
            Some(number) => Some((a, number)),
            None => Some((b, self.number(a.value)?)),
        }
    }

    /// What `access` is a multiple of, if one op multiplies or divides by a number.
    pub fn multiple(&self, access: &Access) -> Option<(Access, f64)> {
        let divided = || {
            let [a, b] = self.binary(access, Binary::Divide)?;
            Some((a, self.number(b.value)?.recip()))
        };
        self.with_number(access, Binary::Multiply).or_else(divided).filter(|it| is_moderate(it.1))
    }

    /// Likewise behind any number of such ops, or none.
    pub fn unscaled(&self, mut access: Access) -> (Access, f64) {
        let mut scale = 1.0;
        for _ in 0..CHAIN {
            let Some((inner, factor)) = self.multiple(&access) else { break };
            (access, scale) = (inner, scale * factor);
        }
        (access, scale)
    }

    /// What `function` combines along the [`REDUCED`] axis to give these elements, starting from `initial`.
    pub fn reduced(&self, access: &Access, function: Binary, initial: f64) -> Option<Access> {
        let node = self.maker(access.value).filter(|it| it.combiner() == Some(function))?;
        let (Op::Reduce { axes }, &[input, start]) = (&node.op, &node.operands[..]) else {
            return None;
        };
        (self.number(start)? == initial && !access.varies(REDUCED)).then_some(())?;
        let sizes = self.sizes(input);
        let dense = dense_strides(&sizes);
        let (summed, kept): (Vec<usize>, Vec<usize>) =
            (0..sizes.len()).partition(|it| axes.contains(it));
        let mut inner =
            access.coordinates(&permuted(&sizes, &kept))?.within(input, &permuted(&dense, &kept));
        inner.axes[REDUCED] =
            coalesced(summed.iter().map(|&at| Mode { size: sizes[at], stride: dense[at] }));
        (inner.size(REDUCED) == access.size(REDUCED)).then(|| self.resolved(inner))
    }

    /// Whether both are known to be equal at every position, even if an exporter computed them twice.
    pub fn same(&self, a: &Access, b: &Access) -> bool {
        self.same_within(a, b, 5)
    }

    fn same_within(&self, a: &Access, b: &Access, depth: usize) -> bool {
        let [a, b] = [a, b].map(|it| self.located(it.clone()));
        let (left, right) = (self.number(a.value), self.number(b.value));
        if a == b || (left.is_some() && left == right && self.dtype(a.value) == self.dtype(b.value))
        {
            return true;
        }
        let (Some((ours, left)), Some((theirs, right))) = (self.op(&a), self.op(&b)) else {
            return self
                .same_constants(&a, &b)
                .or_else(|| self.same_reductions(&a, &b, depth))
                .is_some();
        };
        depth > 0
            && (ours, self.dtype(a.value)) == (theirs, self.dtype(b.value))
            && left.iter().zip(&right).all(|(a, b)| self.same_within(a, b, depth - 1))
    }

    /// Whether they are the same parts of two equal reductions.
    fn same_reductions(&self, a: &Access, b: &Access, depth: usize) -> Option<()> {
        let (ours, theirs) = (self.maker(a.value)?, self.maker(b.value)?);
        let same = |(&a, &b): (&ValueId, &ValueId)| {
            self.sizes(a) == self.sizes(b)
                && self.same_within(&self.whole(a), &self.whole(b), depth - 1)
        };
        let is_same = matches!(ours.op, Op::Reduce { .. })
            && (&ours.op, ours.combiner()?) == (&theirs.op, theirs.combiner()?)
            && a.of(b.value) == *b
            && depth > 0
            && ours.operands.iter().zip(&theirs.operands).all(same);
        is_same.then_some(())
    }

    fn constant(&self, value: ValueId) -> Option<&'a Array> {
        let mut node = self.maker(value)?;
        if let (Op::Barrier, &[inner]) = (&node.op, &node.operands[..]) {
            node = self.maker(inner)?;
        }
        if let Op::Constant(array) = &node.op { Some(array) } else { None }
    }

    /// Whether they are equal parts of constants.
    fn same_constants(&self, a: &Access, b: &Access) -> Option<()> {
        let (ours, theirs) = (self.constant(a.value)?, self.constant(b.value)?);
        ((ours.dtype(), &a.axes) == (theirs.dtype(), &b.axes)).then_some(())?;
        let mut places = vec![0];
        for Mode { size, stride } in a.axes.concat().into_iter().filter(|mode| mode.stride > 0) {
            places =
                places.iter().flat_map(|at| (0..size).map(move |it| at + it * stride)).collect();
        }
        let size = ours.dtype().size();
        let (ours, theirs) = (&ours.bytes()[a.offset * size..], &theirs.bytes()[b.offset * size..]);
        places
            .iter()
            .all(|at| ours[at * size..][..size] == theirs[at * size..][..size])
            .then_some(())
    }
}
