//! Keeping images as bytes from layer to layer. A window's call reads them, and takes over what follows it, up to the next bytes.

use zmlc_kernel_abi::{ByteStep, ByteWindow, BytesCall, Call, Slide};

use super::{
    scaling::{Channels, Dequantized, Images, Quantized},
    table::Table,
};
use crate::{
    ir::{Binary, Block, Node, Op, ValueId},
    passes::{
        Builder,
        fusing::{analysis::Analysis, rewrite::Rewrite},
    },
};

/// The most ops in one step, and the most steps in one call.
const LONGEST_STEP: usize = 9;
const MOST_STEPS: usize = 6;

/// Threads share a float window by its rows, so it needs this many, each of which reads at most so many values.
const ROWS: usize = 4;
const ROW: usize = 128 << 10;

pub(in crate::cpu) fn select(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    let mut taken = vec![false; analysis.block.nodes.len()];
    // Of two that are added, the later takes the sum.
    for (index, node) in analysis.live().rev() {
        let Some((kernel, mut operands)) = node.kernel() else { continue };
        let (mut call, input) = match (kernel, float_window(kernel)) {
            (Call::Bytes(call), _) => ((**call).clone(), None),
            (_, Some(window)) if let Some(input) = Images::of(analysis, operands[0], false) => {
                let call = BytesCall {
                    byte: input.byte(),
                    window,
                    steps: Vec::new(),
                    quantize: None,
                    table: false,
                };
                (call, Some(input))
            }
            _ => continue,
        };
        let mut tail = Tail::after(analysis, index, &taken);
        let table = tail.quantized.and_then(|_| Table::after(analysis, tail.result, &taken));
        if let Some(table) = &table {
            tail.nodes.extend(&table.nodes);
            tail.result = table.result;
        }
        tail.nodes.iter().for_each(|&at| taken[at] = true);
        let end = tail.nodes.last().copied().unwrap_or(index);
        rewrite.patch(end, node, |patch| {
            let build = &mut patch.build();
            if let Some(input) = input {
                operands.splice(..1, input.operands(build));
            }
            call.steps.extend(tail.steps.iter().map(|step| step.call(build, &mut operands)));
            operands.extend(tail.quantized.into_iter().flat_map(|it| it.operands(build)));
            (call.quantize, call.table) = (tail.quantized.map(|it| it.limits), table.is_some());
            operands.extend(table.map(|it| build.constant(it.values)));
            patch.call(Call::Bytes(Box::new(call)), &operands, &[tail.result]);
            Some(())
        });
    }
    rewrite.finish()
}

fn float_window(call: &Call) -> Option<ByteWindow> {
    let has_strips = |images: usize, [down, across]: [Slide; 2], channels: usize| {
        let reach = down.inputs.min(down.taps * down.dilation);
        images * down.outputs >= ROWS && reach * across.inputs * channels <= ROW
    };
    match call {
        Call::Conv(call) if call.residual.is_none() && call.layout.filter.groups > 1 => {
            let layout = call.layout;
            let suits = layout.runs_in_strips() && layout.is_dense();
            (suits && has_strips(layout.images, layout.slides, layout.input_sizes()[3]))
                .then_some(ByteWindow::Floats(**call))
        }
        Call::Pool(it) => {
            has_strips(it.images, it.slides, it.channels).then_some(ByteWindow::Pool(**it))
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum Step {
    Activate(zmlc_kernel_abi::Activation),
    Round(Quantized, Dequantized),
    Add(ValueId),
    AddBytes(Dequantized),
}

impl Step {
    /// Its own operands are added to `operands`.
    fn call(self, build: &mut Builder<'_>, operands: &mut Vec<ValueId>) -> ByteStep {
        match self {
            Step::Activate(activation) => ByteStep::Activate(activation),
            Step::Round(there, back) => {
                operands.extend(there.operands(build));
                operands.extend(&back.operands(build)[1..]);
                ByteStep::Round(there.limits, back.byte)
            }
            Step::Add(added) => {
                operands.push(added);
                ByteStep::Add
            }
            Step::AddBytes(added) => {
                operands.extend(added.operands(build));
                ByteStep::AddBytes(added.byte)
            }
        }
    }
}

/// The ops after a window that its call takes over.
#[derive(Clone)]
struct Tail {
    steps: Vec<Step>,
    /// If its result is bytes, how it gets those.
    quantized: Option<Quantized>,
    /// The indices of its nodes, and the last one's result.
    nodes: Vec<usize>,
    result: ValueId,
}

impl Tail {
    /// `taken` marks the nodes that belong to a tail. One that has reached bytes goes on only to other bytes.
    fn after(analysis: &Analysis<'_>, index: usize, taken: &[bool]) -> Tail {
        let result = analysis.block.nodes[index].results[0];
        let mut tail = Tail { steps: Vec::new(), quantized: None, nodes: Vec::new(), result };
        let mut best = tail.clone();
        let next = |value: ValueId| {
            analysis.only_user(value).filter(|(at, user)| !taken[*at] && user.results.len() == 1)
        };
        while tail.steps.len() < MOST_STEPS {
            let users = std::iter::successors(next(tail.result), |it| next(it.1.results[0]));
            let users = Vec::from_iter(users.take(LONGEST_STEP));
            // The longest reading of the next ops is the right one: a quantizer's last op is a dequantizer's first.
            let Some(last) =
                (0..users.len()).rfind(|&at| tail.take(analysis, users[at].1).is_some())
            else {
                break;
            };
            tail.nodes.extend(users[..=last].iter().map(|it| it.0));
            tail.result = users[last].1.results[0];
            if tail.quantized.is_some() || best.quantized.is_none() {
                best = tail.clone();
            }
        }
        best
    }

    /// Adds the step that ends with `last`, if one starts at its result.
    fn take(&mut self, analysis: &Analysis<'_>, last: &Node) -> Option<()> {
        let (made, own) = (last.results[0], self.result);
        let scalar = |value| Dequantized::of(analysis, value, Channels::ONE);
        if let Some(there) = self.quantized {
            self.steps.push(Step::Round(there, scalar(made).filter(|it| it.bytes == own)?));
            self.quantized = None;
            return Some(());
        }
        if let Some(there) = Quantized::of(analysis, made).filter(|it| it.floats == own) {
            self.quantized =
                Some((there.is_whole(analysis) && there.is_uniform(analysis)).then_some(there)?);
            return Some(());
        }
        self.steps.push(match (analysis.activation(last), &last.op, &last.operands[..]) {
            (Some((activation, input)), ..) if input == own => Step::Activate(activation),
            (_, Op::Binary(Binary::Add), &[a, b]) if a == own || b == own => {
                let other = if a == own { b } else { a };
                // A repeated value would have to be written out.
                (analysis.shape(analysis.view(other, false).base).len()
                    == analysis.shape(own).len())
                .then_some(())?;
                scalar(other).map_or(Step::Add(other), Step::AddBytes)
            }
            (_, Op::Reshape, &[input]) => return (input == own).then_some(()),
            _ => return None,
        });
        Some(())
    }
}
