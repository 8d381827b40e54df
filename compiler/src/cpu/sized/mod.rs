//! Giving the kernels of a bounded graph their true sizes.
//!
//! A kernel's result is *closed up*: it has the elements that count from its start on, as a program for just those sizes would store
//! them. So kernels do no work on padding, and need no masks. XLA's values have their padding, and a copy lies between the two kinds where they differ.

mod axes;
mod kernels;
mod maps;

use std::collections::{HashMap, HashSet};

use zmlc_kernel_abi::{COMPUTED, Call, CopyCall, Description, SizeStep, SizedCall};
use zmlc_runtime::{
    Size,
    shapes::{Step, Symbol},
};

use crate::{
    ir::{Block, Digit, Graph, KernelCall, Node, Op, ValueId},
    passes::{Builder, each_block, fusing::rewrite::OPERANDS, prune},
    sizes::{frames::Frame, is_bounded, mask::Masker},
};

/// If some call cannot take its sizes, the graph stays bounded.
pub(super) fn pass_sizes(graph: &mut Graph) {
    fn visit(block: &mut Block) -> Option<()> {
        block.bodies_mut().try_for_each(visit)?;
        let mut sizer = Sizer::default();
        for node in std::mem::take(&mut block.nodes) {
            let (location, name) = (node.location, node.kernel().map(|it| it.0.to_string()));
            if sizer
                .node(
                    &mut Builder { types: &mut block.types, nodes: &mut block.nodes, location },
                    node,
                )
                .is_none()
            {
                tracing::warn!(
                    "the CPU's kernels will work on padding too, because of {} at {location}",
                    name.unwrap_or("an op".into())
                );
                return None;
            }
        }
        Some(())
    }
    if is_bounded(graph) {
        let mut main = graph.main.clone();
        if visit(&mut main).is_some() {
            each_block(&mut main, prune);
            graph.main = main;
        }
    }
}

/// How a value's elements lie in its buffer.
#[derive(Clone, Default, PartialEq)]
struct Storage {
    frame: Frame,
    is_closed_up: bool,
}

#[derive(Default)]
struct Sizer {
    masker: Masker,
    /// The values that are closed up, and would differ with their padding.
    closed_up: HashSet<ValueId>,
    /// For a value, its copies in other storages.
    copies: HashMap<ValueId, Vec<(Storage, ValueId)>>,
}

/// The numbers of one call that follow from sizes.
#[derive(Default)]
struct Formulas {
    /// Those whose sizes it takes. A formula has a symbol for each.
    digits: Vec<Digit>,
    steps: Vec<Step<usize>>,
    known: HashMap<Size, usize>,
}

impl Formulas {
    fn size(&mut self, digit: &Digit) -> Size {
        let known =
            self.digits.iter().position(|it| (it.size, it.bound) == (digit.size, digit.bound));
        let serial = known.unwrap_or(self.digits.len());
        self.digits.extend(known.is_none().then_some(digit));
        Symbol { name: "", serial, least: 0, most: digit.bound.into() }.into()
    }

    /// Where an offset lies in a storage.
    fn offset(&mut self, storage: &Storage, offset: i64) -> Size {
        match storage.is_closed_up {
            true => self.count(&storage.frame, offset.unsigned_abs() as usize) * offset.signum(),
            false => offset.into(),
        }
    }

    /// How many of so many elements count.
    fn count(&mut self, frame: &Frame, len: usize) -> Size {
        frame.closed_up(len, &mut |digit| self.size(digit))
    }

    /// What stands for a number in the call.
    fn code(&mut self, size: Size) -> usize {
        let mut push = |step| {
            self.steps.push(step);
            self.steps.len() - 1
        };
        size.fixed().map_or_else(
            || COMPUTED + size.compute(&mut self.known, &mut push),
            |number| number as usize,
        )
    }
}

impl Sizer {
    fn storage(&self, value: ValueId) -> Storage {
        Storage { frame: self.masker.frame(value), is_closed_up: self.closed_up.contains(&value) }
    }

    fn set_storage(&mut self, build: &Builder<'_>, value: ValueId, storage: Storage) {
        if storage.is_closed_up && !storage.frame.is_prefix(build.types[value].len()) {
            self.closed_up.insert(value);
        }
        self.masker.set_frame(value, storage.frame);
    }

    fn node(&mut self, build: &mut Builder<'_>, mut node: Node) -> Option<()> {
        if let Some((Call::Copy(_), values)) = node.kernel() {
            return self.relay(build, node.clone(), values.try_into().ok()?);
        } else if let Op::Kernel(_) = node.op {
            return self.kernel(build, node);
        } else if node.op == Op::Reshape {
            self.set_storage(build, node.results[0], self.storage(node.operands[0]));
            build.nodes.push(node);
            return Some(());
        }
        for id in node.reads_mut() {
            *id = self.stored(build, *id, &Storage { is_closed_up: false, ..self.storage(*id) })?;
        }
        self.masker.node(build, node)
    }

    /// Closed up, the same elements are the same bytes, whatever their axes.
    fn relay(
        &mut self,
        build: &mut Builder<'_>,
        mut node: Node,
        [value, places]: [ValueId; 2],
    ) -> Option<()> {
        let [from, to] =
            [value, places].map(|id| Storage { frame: self.masker.frame(id), is_closed_up: true });
        let (shape, mut formulas) = (build.types[node.results[0]], Formulas::default());
        let bytes = formulas.count(&to.frame, shape.len()) * shape.dtype().size();
        let call = Call::Copy(CopyCall { loops: Vec::new(), run: formulas.code(bytes) });
        node.op = Op::Kernel(
            KernelCall {
                description: Description::new(vec![1], Vec::new(), call),
                in_place: Vec::new(),
            }
            .into(),
        );
        node.operands = vec![self.stored(build, value, &from)?];
        self.set_storage(build, node.results[0], to);
        self.emit(build, node, formulas, vec![shape.byte_size()])
    }

    /// The same elements in a storage whose frame has at least the value's digits.
    fn stored(
        &mut self,
        build: &mut Builder<'_>,
        value: ValueId,
        wanted: &Storage,
    ) -> Option<ValueId> {
        let (own, shape) = (self.storage(value), build.types[value]);
        let has_gaps = |it: &Storage| !it.is_closed_up || it.frame.is_prefix(shape.len());
        let spans = |it: &Storage| {
            Vec::from_iter(
                it.frame.digits().iter().map(Digit::span).filter(|&span| span < shape.len()),
            )
        };
        if has_gaps(&own) == has_gaps(wanted) && (has_gaps(&own) || spans(&own) == spans(wanted)) {
            return Some(value);
        } else if let Some(known) =
            self.copies.get(&value).and_then(|it| it.iter().find(|it| it.0 == *wanted))
        {
            return Some(known.1);
        }
        (shape.dtype().bits() >= 8).then_some(())?;
        // The innermost digit and all within it are one run.
        let (mut formulas, mut loops, mut end) = (Formulas::default(), Vec::new(), shape.len());
        for digit in wanted.frame.digits() {
            loops.extend([
                (Size::from(end / digit.span()), digit.span()),
                (formulas.size(digit), digit.stride),
            ]);
            end = digit.stride;
        }
        let (width, (turns, stride)) = (shape.dtype().size(), loops.pop()?);
        let each = |(turns, stride): (Size, usize)| {
            let [from, to] = [&own, wanted].map(|it| formulas.offset(it, stride as i64) * width);
            [turns, from, to].map(|it| formulas.code(it))
        };
        let loops = loops.into_iter().filter(|it| it.0 != 1).map(each).collect();
        let call = Call::Copy(CopyCall { loops, run: formulas.code(turns * stride * width) });
        let kernel = KernelCall {
            description: Description::new(vec![1], Vec::new(), call),
            in_place: Vec::new(),
        };
        let copy = build.value(shape.dtype(), &build.sizes(value));
        let node = Node::new(Op::Kernel(kernel.into()), vec![value], vec![copy], build.location);
        self.emit(build, node, formulas, vec![shape.byte_size()])?;
        self.set_storage(build, copy, wanted.clone());
        self.copies.entry(value).or_default().push((wanted.clone(), copy));
        Some(copy)
    }

    /// Appends a call with the sizes that its formulas take. `outputs` are the bytes that it fills.
    fn emit(
        &mut self,
        build: &mut Builder<'_>,
        mut node: Node,
        formulas: Formulas,
        outputs: Vec<usize>,
    ) -> Option<()> {
        let Op::Kernel(kernel) = &mut node.op else { return None };
        let step = |step: Step<usize>| {
            Some(match step {
                Step::Number(number) => SizeStep::Number(number),
                Step::Symbol(symbol) => {
                    let digit = &formulas.digits[symbol.serial];
                    let size = self.masker.size(build, digit);
                    SizeStep::Given(place(&mut node.operands, size)?, digit.bound)
                }
                Step::Add(pair) => SizeStep::Add(pair),
                Step::Multiply(pair) => SizeStep::Multiply(pair),
                _ => return None,
            })
        };
        let steps = formulas.steps.iter().copied().map(step).collect::<Option<_>>()?;
        let call = std::mem::replace(&mut kernel.description.call, Call::Range);
        kernel.description.call = Call::Sized(SizedCall { call, steps, outputs }.into());
        build.nodes.push(node);
        Some(())
    }
}

/// That of a value among a custom call's buffers, which get it if they lack it.
fn place(operands: &mut Vec<ValueId>, value: ValueId) -> Option<u8> {
    let at = operands.iter().position(|&it| it == value).unwrap_or(operands.len());
    operands.extend((at == operands.len()).then_some(value));
    (at < OPERANDS).then(|| at as u8 + 1)
}
