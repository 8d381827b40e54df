//! Finding the convolutions whose input and filter are both made from bytes.

use zmlc_kernel_abi::{ByteWindow, BytesCall, Call, ConvLayout, IntegerMatrices};
use zmlc_runtime::{Array, DType};

use super::scaling::{Channels, Dequantized, Images, LONGEST_SUM};
use crate::{
    ir::{Conv, Node, ValueId},
    passes::fusing::{analysis::Analysis, operands::View, rewrite::Patch},
};

/// A group with fewer outputs than this leaves most of a vector empty, and is padded to many times its size.
const NARROWEST: usize = 8;

pub(in crate::cpu) struct IntegerConv<'a> {
    input: Images<'a>,
    filter: Dequantized,
}

impl<'a> IntegerConv<'a> {
    /// The node must have its channels innermost.
    pub fn of(analysis: &Analysis<'a>, node: &Node, conv: &Conv) -> Option<IntegerConv<'a>> {
        let each = analysis.sizes(node.operands[1])[conv.filter[0]] / conv.groups;
        let is_plain =
            (conv.groups == 1 || each >= NARROWEST) && conv.spread.iter().all(|&it| it == 1);
        let is_wide = analysis.shape(node.results[0]).dtype() == DType::F32;
        (is_plain && is_wide && conv.input == conv.output).then_some(())?;
        let (weights, axis) = (node.operands[1], conv.filter[0]);
        let dense = View::whole(weights, analysis.shape(weights));
        (analysis.shape(weights).len() / dense.sizes[axis] <= LONGEST_SUM).then_some(())?;
        let outputs = Channels { count: dense.sizes[axis], stride: dense.strides[axis] };
        Some(IntegerConv {
            input: Images::of(analysis, node.operands[0], true)?,
            filter: Dequantized::of(analysis, weights, outputs)?,
        })
    }

    /// The filter's, if it has any.
    pub fn scales(&self) -> Option<ValueId> {
        self.filter.scale
    }

    /// A call that applies these scales and this bias to the sums.
    pub fn call(
        &self,
        patch: &mut Patch<'_>,
        (conv, layout): (&Conv, ConvLayout),
        [scales, bias]: [Option<ValueId>; 2],
        result: ValueId,
    ) {
        let ([outputs, rest @ ..], byte) = (layout.filter.sizes, self.filter.byte);
        let (each, depth) = (outputs / conv.groups, rest.iter().product());
        let order = [&conv.filter[..1], &conv.filter[2..], &conv.filter[1..2]].concat();
        let rows = patch.build().transposed(self.filter.bytes, &order);
        let matrix = IntegerMatrices {
            byte,
            sizes: [conv.groups, each, depth],
            strides: [each * depth, depth, 1],
        };
        let packed = patch.room(IntegerMatrices::packed_len(matrix.sizes));
        patch.call(Call::PackIntegers(matrix), &[rows], &[packed]);

        let build = &mut patch.build();
        let mut operands = Vec::from(self.input.operands(build));
        operands.extend([packed, self.filter.operands(build)[1]]);
        let or = |(given, plain): (Option<ValueId>, f32)| {
            given.unwrap_or_else(|| build.constant(Array::scalar(plain)))
        };
        operands.extend([(scales, 1.0), (bias, 0.0)].map(or));
        let (window, steps) = (ByteWindow::Integers(layout, byte), Vec::new());
        let call =
            BytesCall { byte: self.input.byte(), window, steps, quantize: None, table: false };
        patch.call(Call::Bytes(Box::new(call)), &operands, &[result]);
    }
}
