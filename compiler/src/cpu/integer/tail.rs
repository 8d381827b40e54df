//! The ops after a product of bytes that its kernel takes over.

use zmlc_kernel_abi::{Activation, IntegerBranchCall, RescaleCall};
use zmlc_runtime::{Array, DType};

use super::{
    product::Product,
    scaling::{Channels, Quantized},
};
use crate::{
    ir::{Binary, Node, Op, ValueId},
    passes::{
        Builder,
        fusing::analysis::{Analysis, inputs},
        is_moderate,
    },
};

/// The most ops in a [`Quantized`].
const QUANTIZING: usize = 5;

/// Its steps come in the order of the fields.
#[derive(Default)]
pub(super) struct Tail {
    offsets: Option<ValueId>,
    /// Whether the sums have become f32.
    is_float: bool,
    scales: Vec<ValueId>,
    bias: Option<ValueId>,
    activation: Option<Activation>,
    residual: Option<ValueId>,
    quantized: Option<Quantized>,
    /// The index of the last node, and its result.
    pub end: usize,
    pub result: ValueId,
    /// What its nodes read, besides each other's results.
    pub reads: Vec<ValueId>,
}

impl Tail {
    /// Of the product at `index`. `taken` marks the nodes that belong to a tail.
    pub fn after(
        analysis: &Analysis<'_>,
        product: &Product,
        index: usize,
        taken: &mut [bool],
    ) -> Tail {
        let (scales, result) = (product.scales.clone(), analysis.block.nodes[index].results[0]);
        let mut tail =
            Tail { is_float: !scales.is_empty(), scales, end: index, result, ..Tail::default() };
        if product.is_swapped {
            return tail;
        }
        let channels = Channels { count: product.outputs(), stride: 1 };
        let next = |value: ValueId, taken: &[bool]| {
            analysis
                .only_user(value)
                .filter(|(index, user)| !taken[*index] && user.results.len() == 1)
        };
        while let Some(user) = next(tail.result, taken)
            && tail.take(analysis, user.1, channels).is_some()
        {
            tail.advance(user, taken);
        }

        let users =
            std::iter::successors(next(tail.result, taken), |it| next(it.1.results[0], taken));
        let users = Vec::from_iter(users.take(QUANTIZING));
        let quantizes = |(at, (_, user)): (usize, &(usize, &Node))| {
            Some((
                at,
                Quantized::of(analysis, user.results[0])
                    .filter(|it| it.floats == tail.result && it.is_uniform(analysis))?,
            ))
        };
        if let Some((last, quantized)) = users.iter().enumerate().find_map(quantizes) {
            tail.quantized = Some(quantized);
            users[..=last].iter().for_each(|&user| tail.advance(user, taken));
        }
        tail
    }

    fn advance(&mut self, (index, user): (usize, &Node), taken: &mut [bool]) {
        self.reads.extend(inputs(user).iter().filter(|&&id| id != self.result));
        (taken[index], self.end, self.result) = (true, index, user.results[0]);
    }

    fn take(&mut self, analysis: &Analysis<'_>, user: &Node, channels: Channels) -> Option<()> {
        let is_open = self.activation.is_none() && self.residual.is_none();
        if let Some((activation, input)) = analysis.activation(user) {
            (input == self.result && is_open).then_some(())?;
            self.activation = Some(activation);
            return Some(());
        }
        let (&Op::Binary(function), &[left, right]) = (&user.op, &user.operands[..]) else {
            let widens =
                user.op == Op::Convert && analysis.shape(user.results[0]).dtype() == DType::F32;
            self.is_float |= widens;
            return (widens || user.op == Op::Reshape).then_some(());
        };
        let other = if left == self.result { right } else { left };
        let is_bare = is_open && self.bias.is_none();
        match (function, channels.vector(analysis, other), self.is_float) {
            (Binary::Add, Some(vector), false) if self.offsets.is_none() => {
                self.offsets = Some(vector)
            }
            (Binary::Multiply, Some(vector), true)
                if is_bare
                    && (self.scales.is_empty() || analysis.may_all_be(vector, is_moderate)) =>
            {
                self.scales.push(vector)
            }
            (Binary::Add, Some(vector), true) if is_bare => self.bias = Some(vector),
            (Binary::Add, _, true) if self.residual.is_none() => self.residual = Some(other),
            _ => return None,
        }
        Some(())
    }

    /// The branch for it and its product. Its own operands are added to `operands`.
    pub fn call(
        &self,
        product: &Product,
        build: &mut Builder<'_>,
        operands: &mut Vec<ValueId>,
    ) -> IntegerBranchCall {
        operands.extend(self.offsets);
        let rescale = self.is_float.then(|| {
            let scale = self.scales.iter().copied().reduce(|a, b| multiplied(build, [a, b]));
            operands.push(scale.unwrap_or_else(|| build.constant(Array::scalar(1.0f32))));
            operands.extend(self.bias.into_iter().chain(self.residual));
            operands.extend(self.quantized.into_iter().flat_map(|it| it.operands(build)));
            RescaleCall {
                bias: self.bias.is_some(),
                activation: self.activation,
                residual: self.residual.is_some(),
                quantize: self.quantized.map(|it| it.limits),
            }
        });
        let (outputs, byte) = (product.outputs(), product.bytes()[1]);
        IntegerBranchCall { outputs, byte, offsets: self.offsets.is_some(), rescale }
    }
}

/// The product of two vectors, either of which may have one value for all.
fn multiplied(build: &mut Builder<'_>, vectors: [ValueId; 2]) -> ValueId {
    let lens = vectors.map(|vector| build.types[vector].len());
    let sizes = [lens[0].max(lens[1])];
    let vectors = [0, 1].map(|at| {
        let flat = build.reshaped(vectors[at], &[lens[at]]);
        build.broadcast(flat, &sizes)
    });
    build.apply(Op::Binary(Binary::Multiply), &vectors, &sizes)
}
