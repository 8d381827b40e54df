//! Finding the products of bytes: marked ones, integer dots, and float dots of dequantized operands.

use zmlc_kernel_abi::{Byte, Call, IntegerMatrices, QuantizeCall};
use zmlc_runtime::{Array, DType};

use super::scaling::{Channels, Dequantized, LONGEST_SUM, Quantized, views};
use crate::{
    ir::{Composite, Dot, Node, Op, Precision, ValueId, others},
    passes::{
        Builder,
        fusing::{
            analysis::{Analysis, inputs},
            operands::byte,
            rewrite::Patch,
        },
        permuted,
    },
};

/// The kernel pads sums and outputs to 64, so XLA's own loops do better where they have fewer
/// multiplications than this for each token.
const TINY: usize = 64;

/// One operand of a product.
struct Side {
    value: ValueId,
    /// The batch axes, those that the result keeps, and those that are summed.
    axes: [Vec<usize>; 3],
    sizes: Vec<usize>,
    /// What `value` is a view of, or the bytes that that is dequantized from.
    bytes: ValueId,
    byte: Byte,
    zero: Option<ValueId>,
}

impl Side {
    fn counts(&self) -> [usize; 3] {
        self.axes.each_ref().map(|axes| permuted(&self.sizes, axes).iter().product())
    }

    fn zero(&self, build: &mut Builder<'_>) -> ValueId {
        let zero = if self.byte == Byte::U8 { Array::scalar(0u8) } else { Array::scalar(0i8) };
        self.zero.unwrap_or_else(|| build.constant(zero))
    }
}

pub(super) struct Product {
    input: Side,
    matrix: Side,
    /// Whether the matrix is the left operand, so that its outputs come first in the result.
    pub is_swapped: bool,
    /// If the operands are dequantized, their scales.
    pub scales: Vec<ValueId>,
    pub reads: Vec<ValueId>,
}

impl Product {
    pub fn of(analysis: &Analysis<'_>, node: &Node) -> Option<Product> {
        let (values, Dot { batch, summed, .. }, zeros) = match (&node.op, inputs(node)) {
            (Op::Dot(dot), &[left, right]) => ([left, right], dot.clone(), [None; 2]),
            (Op::Composite(Composite::IntegerProduct), &[left, right, a, b]) => {
                let summed = [vec![analysis.shape(left).rank() - 1], vec![0]];
                let dot = Dot { batch: Default::default(), summed, precision: Precision::Default };
                ([left, right], dot, [Some(a), Some(b)])
            }
            _ => return None,
        };
        values.iter().all(|&id| !analysis.shape(id).is_empty()).then_some(())?;
        let is_swapped =
            zeros[0].is_none() && analysis.is_fixed(values[0]) && !analysis.is_fixed(values[1]);
        let [input, matrix] = if is_swapped { [1, 0] } else { [0, 1] };
        let axes = |at: usize| {
            let kept = others(analysis.shape(values[at]), &[&batch[at][..], &summed[at]].concat());
            [batch[at].clone(), kept, summed[at].clone()]
        };
        let view = analysis.view(values[matrix], false);
        let bases = [views(analysis, values[input]).0, view.base];
        let (stored, scales) = match analysis.shape(node.results[0]).dtype() {
            DType::I32 => ([(bases[0], zeros[0]), (bases[1], zeros[1])], Vec::new()),
            DType::F32 => {
                let [_, kept, _] = axes(matrix);
                let count = permuted(&view.sizes, &kept).iter().product();
                let channels =
                    view.stride(kept).map_or(Channels::ONE, |stride| Channels { count, stride });
                let sides = [
                    Dequantized::of(analysis, bases[0], Channels::ONE)?,
                    Dequantized::of(analysis, bases[1], channels)?,
                ];
                // Two activations are left to the float kernels, which need not pack either.
                analysis.is_fixed(sides[1].bytes).then_some(())?;
                (
                    sides.each_ref().map(|it| (it.bytes, it.zero)),
                    vec![sides[0].scale?, sides[1].scale?],
                )
            }
            _ => return None,
        };
        let side = |at: usize, (bytes, zero): (ValueId, Option<ValueId>)| {
            let (value, byte) = (values[at], byte(analysis.shape(bytes).dtype())?);
            Some(Side { value, axes: axes(at), sizes: analysis.sizes(value), bytes, byte, zero })
        };
        let (input, matrix) = (side(input, stored[0])?, side(matrix, stored[1])?);
        let [_, outputs, depth] = matrix.counts();
        let is_strided = matrix.axes.iter().all(|axes| view.stride(axes.iter().copied()).is_some());
        let suits = depth > 1
            && outputs * depth >= TINY
            && (is_strided && depth <= LONGEST_SUM || scales.is_empty());
        suits.then(|| Product { input, matrix, is_swapped, scales, reads: inputs(node).to_vec() })
    }

    /// The matrices, the tokens that meet each, and the terms in a sum.
    pub fn sizes(&self) -> [usize; 3] {
        self.input.counts()
    }

    pub fn outputs(&self) -> usize {
        self.matrix.counts()[1]
    }

    /// The types of the input and of the matrix.
    pub fn bytes(&self) -> [Byte; 2] {
        [self.input.byte, self.matrix.byte]
    }

    /// It is equal for products that can share a call.
    pub fn input_key(&self) -> (ValueId, Option<ValueId>, [Vec<usize>; 3]) {
        (self.input.value, self.input.zero, self.input.axes.clone())
    }

    /// The first operands of its call. The kernel quantizes the input, unless a node that is `taken` does.
    pub fn input(
        &self,
        analysis: &Analysis<'_>,
        build: &mut Builder<'_>,
        taken: &[bool],
    ) -> (Option<QuantizeCall>, Vec<ValueId>) {
        let (root, inner) = views(analysis, self.input.bytes);
        let is_free = analysis.position(root).is_some_and(|index| !taken[index]);
        let quantized =
            Quantized::of(analysis, root).filter(|it| is_free && it.is_uniform(analysis));
        let mut value = quantized.map_or(root, |it| it.floats);
        for node in inner.into_iter().chain(views(analysis, self.input.value).1) {
            value = build.apply(node.op.clone(), &[value], &analysis.sizes(node.results[0]));
        }
        let mut operands = vec![build.transposed(value, &self.input.axes.concat())];
        operands.extend(quantized.into_iter().flat_map(|it| it.operands(build)));
        operands.push(self.input.zero(build));
        (quantized.map(|it| it.limits), operands)
    }

    /// The packed matrices, and their zero points.
    pub fn matrix(&self, analysis: &Analysis<'_>, patch: &mut Patch<'_>) -> [ValueId; 2] {
        let (matrix, sizes) = (&self.matrix, self.matrix.counts());
        let view = analysis.view(matrix.value, false);
        let (bytes, strides) = match matrix.axes.clone().map(|axes| view.stride(axes)) {
            [Some(batch), Some(outputs), Some(depth)] => (matrix.bytes, [batch, outputs, depth]),
            _ => (
                patch.build().transposed(matrix.value, &matrix.axes.concat()),
                [sizes[1] * sizes[2], sizes[2], 1],
            ),
        };
        let packed = patch.room(IntegerMatrices::packed_len(sizes));
        patch.call(
            Call::PackIntegers(IntegerMatrices { byte: matrix.byte, sizes, strides }),
            &[bytes],
            &[packed],
        );
        [packed, matrix.zero(&mut patch.build())]
    }

    /// The value for the call to make, from which `result` then follows.
    pub fn result_for(&self, result: ValueId, build: &mut Builder<'_>) -> ValueId {
        if !self.is_swapped {
            return result;
        }
        let [batch, tokens] =
            [0, 1].map(|part| permuted(&self.input.sizes, &self.input.axes[part]));
        let sizes =
            [&batch[..], &tokens, &permuted(&self.matrix.sizes, &self.matrix.axes[1])].concat();
        let (made, mut order) =
            (build.value(build.types[result].dtype(), &sizes), Vec::from_iter(0..sizes.len()));
        order[batch.len()..].rotate_left(tokens.len());
        build.define(result, Op::Transpose { order }, &[made]);
        made
    }
}
