//! Which elements of each value of a bounded graph count.

use zmlc_runtime::{Shape, Size};

use crate::ir::{Digit, Node, Op, SizeOp, WindowAxis, others};

/// The digits of an array or of one axis, outermost first. They do not overlap.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Frame(Vec<Digit>);

impl Frame {
    /// `None` if two digits overlap. Of two that end together, the first stays.
    pub fn new(digits: impl IntoIterator<Item = Digit>) -> Option<Frame> {
        // So that a digit has one form, however the axes around it are cut.
        let reduced = |mut digit: Digit| {
            let whole = digit.bound;
            let divisors = (1..=whole.isqrt())
                .filter(|&it| whole.is_multiple_of(it))
                .flat_map(|it| [it, whole / it]);
            for factor in divisors.filter(|&it| it > 1) {
                while digit.bound.is_multiple_of(factor)
                    && digit.bound > factor
                    && let Some(size) = digit.size.exactly_over(factor)
                {
                    digit =
                        Digit { stride: digit.stride * factor, bound: digit.bound / factor, size };
                }
            }
            digit
        };
        Frame::of(digits.into_iter().map(reduced))
    }

    fn of(digits: impl IntoIterator<Item = Digit>) -> Option<Frame> {
        let mut digits = Vec::from_iter(digits);
        digits.sort_by_key(|it| std::cmp::Reverse(it.span()));
        digits.dedup_by_key(|it| it.span());
        digits
            .windows(2)
            .all(|it| it[0].stride.is_multiple_of(it[1].span()))
            .then_some(Frame(digits))
    }

    pub fn digits(&self) -> &[Digit] {
        &self.0
    }

    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    /// That of an array whose elements count where they do in all of these.
    pub fn joined<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Option<Frame> {
        Frame::of(frames.into_iter().flat_map(|it| it.0.iter().copied()))
    }

    /// That of an axis of this size and stride. `None` if a digit lies only partly along it.
    pub fn along(&self, size: usize, stride: usize) -> Option<Frame> {
        let overlapping =
            self.0.iter().filter(|it| size > 1 && it.span() > stride && it.stride < size * stride);
        let own = |it: &Digit| {
            (it.stride.is_multiple_of(stride) && (size * stride).is_multiple_of(it.span()))
                .then(|| Digit { stride: it.stride / stride, ..*it })
        };
        overlapping.map(own).collect::<Option<_>>().map(Frame)
    }

    /// That of an array, given this of one of its axes.
    pub fn scaled(&self, stride: usize) -> Frame {
        Frame(self.0.iter().map(|it| Digit { stride: it.stride * stride, ..*it }).collect())
    }

    pub fn by_axis(&self, shape: &Shape) -> Option<Vec<Frame>> {
        shape.sizes().zip(strides(shape)).map(|(size, stride)| self.along(size, stride)).collect()
    }

    fn from_axes(axes: &[Frame], shape: &Shape) -> Option<Frame> {
        Frame::joined(&Vec::from_iter(
            axes.iter().zip(strides(shape)).map(|(it, stride)| it.scaled(stride)),
        ))
    }

    /// Whether the elements that count come before all others, of so many.
    pub fn is_prefix(&self, len: usize) -> bool {
        self.0.iter().all(|it| it.span() == len)
    }

    /// Where an offset lies once the padding is gone, with each digit's size as `size_of` has it. That of the length is the count of elements.
    pub fn closed_up(&self, offset: usize, size_of: &mut dyn FnMut(&Digit) -> Size) -> Size {
        let Some((digit, inner)) = self.0.split_first() else { return offset.into() };
        let inner = Frame(inner.into());
        let turns = if offset >= digit.span() {
            size_of(digit) * (offset / digit.span())
        } else {
            0.into()
        };
        (turns + offset % digit.span() / digit.stride) * inner.closed_up(digit.stride, size_of)
            + inner.closed_up(offset % digit.stride, size_of)
    }

    /// That of the outputs of a window, given this of its axis.
    pub fn slid(&self, [inputs, outputs]: [usize; 2], window: &WindowAxis) -> Option<Frame> {
        if self.is_whole() || *window == WindowAxis::STILL {
            return Some(self.clone());
        }
        (self.is_prefix(inputs) && outputs > 1).then_some(())?;
        Frame::new([Digit {
            stride: 1,
            bound: outputs,
            size: window.outputs(self.closed_up(inputs, &mut |it| it.size)),
        }])
    }
}

pub(crate) fn strides(shape: &Shape) -> Vec<usize> {
    (0..shape.rank()).map(|axis| shape.sizes().skip(axis + 1).product()).collect()
}

/// What an op that is no kernel does with its operands' frames.
pub(crate) struct Flow {
    /// That of each result.
    pub result: Frame,
    /// For some operands, the axes whose padding would reach elements that count, each with its frame.
    pub exposed: Vec<(usize, Vec<(usize, Frame)>)>,
}

/// `None` if padding would reach elements that count in a way that no mask can stop.
pub(crate) fn flow(node: &Node, types: &[&'static Shape], frames: &[Frame]) -> Option<Flow> {
    let plainly = |result: Frame| Some(Flow { result, exposed: Vec::new() });
    let own = |at: usize| &frames[node.operands[at]];
    match &node.op {
        Op::Size(SizeOp::Within(digits)) => return plainly(Frame::new(digits.iter().copied())?),
        _ if node.reads().all(|id| frames[id].is_whole()) => return plainly(Frame::default()),
        _ if node.results.iter().all(|&id| types[id].is_empty()) => {
            return plainly(Frame::default());
        }
        Op::Reshape | Op::Composite(_) => return plainly(own(node.operands.len() - 1).clone()),
        op if op.is_elementwise() => {
            return plainly(Frame::joined((0..node.operands.len()).map(own))?);
        }
        _ => {}
    }
    let (from, to, count) = (
        Vec::from_iter(node.operands.iter().map(|&id| types[id])),
        types[node.results[0]],
        node.results.len(),
    );
    let operands =
        (0..from.len()).map(|at| own(at).by_axis(from[at])).collect::<Option<Vec<_>>>()?;
    let together = |count: usize| {
        (0..from[0].rank())
            .map(|axis| Frame::joined(operands[..count].iter().map(|it| &it[axis])))
            .collect::<Option<Vec<_>>>()
    };
    let pick = |frames: &[Frame], axes: &[usize]| {
        Vec::from_iter(axes.iter().map(|&axis| frames[axis].clone()))
    };
    let expose = |count: usize, frames: &[Frame], axes: &[usize]| {
        Vec::from_iter(
            (0..count).map(|at| (at, axes.iter().copied().zip(pick(frames, axes)).collect())),
        )
    };
    let untouched = |is_moved: &dyn Fn(usize) -> bool| {
        (0..from[0].rank())
            .all(|axis| !is_moved(axis) || operands[0][axis].is_whole())
            .then(|| operands[0].clone())
    };

    let (mut axes, mut exposed) = (vec![Frame::default(); to.rank()], Vec::new());
    match &node.op {
        Op::Transpose { order } => axes = pick(&operands[0], order),
        Op::Broadcast { places } => {
            places.iter().zip(&operands[0]).for_each(|(&place, it)| axes[place] = it.clone())
        }
        Op::Slice { starts, limits, steps } => {
            // A slice may take whole turns of an axis's digits.
            let cuts = |axis: usize| {
                operands[0][axis].digits().iter().any(|it| {
                    steps[axis] > 1
                        || [starts[axis], limits[axis]]
                            .iter()
                            .any(|end| !end.is_multiple_of(it.span()))
                })
            };
            axes = untouched(&cuts)?;
        }
        Op::Pad { low, high, interior } => {
            axes = untouched(&|axis| (low[axis], high[axis], interior[axis]) != (0, 0, 0))?
        }
        Op::Reverse { axes: reversed } => axes = untouched(&|axis| reversed.contains(&axis))?,
        &Op::Concat { axis } => axes = together(from.len()).filter(|it| it[axis].is_whole())?,
        Op::Reduce { axes: reduced } => {
            let all = together(count)?;
            (axes, exposed) = (pick(&all, &others(from[0], reduced)), expose(count, &all, reduced));
        }
        Op::ReduceWindow(windows) => {
            let all = together(count)?;
            for (axis, window) in windows.iter().enumerate() {
                axes[axis] =
                    all[axis].slid([from[0], to].map(|it| it.dims()[axis].size()), window)?;
            }
            exposed = expose(
                count,
                &all,
                &Vec::from_iter((0..windows.len()).filter(|&it| windows[it] != WindowAxis::STILL)),
            );
        }
        Op::Conv(conv) => {
            (own(1).is_whole() && operands[0][conv.input[1]].is_whole()).then_some(())?;
            axes[conv.output[0]] = operands[0][conv.input[0]].clone();
            for (at, (&input, &output)) in conv.input[2..].iter().zip(&conv.output[2..]).enumerate()
            {
                let window = conv.window(at, from[1].dims()[conv.filter[2 + at]].size());
                axes[output] = operands[0][input]
                    .slid([from[0].dims()[input].size(), to.dims()[output].size()], &window)?;
            }
            exposed = expose(1, &operands[0], &conv.input[2..]);
        }
        Op::Dot(dot) => {
            let paired = |pairs: &[Vec<usize>; 2]| {
                pairs[0]
                    .iter()
                    .zip(&pairs[1])
                    .map(|(&a, &b)| Frame::joined([&operands[0][a], &operands[1][b]]))
                    .collect::<Option<Vec<_>>>()
            };
            let summed = paired(&dot.summed)?;
            axes = paired(&dot.batch)?;
            for side in 0..2 {
                axes.extend(pick(
                    &operands[side],
                    &others(from[side], &[&dot.batch[side][..], &dot.summed[side]].concat()),
                ));
                exposed
                    .push((side, dot.summed[side].iter().copied().zip(summed.clone()).collect()));
            }
        }
        Op::Gather(it) => {
            axes = operands[1][..from[1].rank() - 1].to_vec();
            for (&ours, &theirs) in it.batch[0].iter().zip(&it.batch[1]) {
                axes[theirs] = Frame::joined([&axes[theirs], &operands[0][ours]])?;
            }
            for axis in others(from[0], &[&it.collapsed[..], &it.batch[0]].concat()) {
                axes.push(Some(operands[0][axis].clone()).filter(|own| {
                    own.is_whole() || it.extents[axis] == from[0].dims()[axis].size()
                })?);
            }
        }
        _ => return None,
    }
    Some(Flow { result: Frame::from_axes(&axes, to)?, exposed })
}
