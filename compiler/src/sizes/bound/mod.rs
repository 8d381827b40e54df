//! Making the bounded graph of one bucket from an open one, by tracing it again.

mod ops;

use std::{
    collections::{HashMap, HashSet},
    panic::Location,
};

use zmlc_runtime::{DType, Shape, Signature, Size, internal::Rule, shapes::Symbol};

use super::{
    Bounds, has,
    layout::{Held, Kind, Part, Symbols, padded},
    signature::{self, Needs},
};
use crate::{
    Error, Result, Tensor,
    error::{Fault, ensure, refuse},
    ir::{Block, Composite, Graph, LIMIT, Node, Op, Place, Region, SizeOp},
    labelled, passes,
    trace::{
        node::{emit, region},
        record,
        site::{as_user, op_at},
    },
};

pub(super) struct Bounder<'a> {
    bounds: &'a Bounds,
    substituted: HashMap<Size, Size>,
    symbols: Symbols,
    /// The sizes of the axes that a kernel takes with no padding in their midst, or whose positions are counted. Such an axis is closed up as soon as it is made.
    whole: HashSet<Size>,
    hidden: Option<Tensor>,
    /// How many loops and branches lie around the current block.
    depth: usize,
    /// Those that the host can check before the call.
    requirements: Vec<(Size, Place, &'static str)>,
}

/// The bounded graph, and its signature.
pub(crate) fn bound(
    open: &Graph,
    signature: &Signature,
    bounds: &Bounds,
) -> Result<(Graph, Signature)> {
    let mut open = open.clone();
    passes::inline(&mut open);
    let (substituted, symbols, requirements) = Default::default();
    let mut bounder = Bounder {
        bounds,
        substituted,
        symbols,
        whole: HashSet::new(),
        hidden: None,
        depth: 0,
        requirements,
    };
    let main = &open.main;
    let [mut parameters, outputs] =
        [&[&main.arguments[..], &main.captures].concat(), &main.results].map(|ids| {
            Vec::from_iter(
                ids.iter().map(|&id| (main.types[id].dtype(), bounder.sizes(main.types[id]))),
            )
        });
    let ranges = Vec::from_iter(
        bounds
            .ranges
            .iter()
            .filter(|it| it.1[0] < it.1[1])
            .map(|(name, it)| Size::range(name, it[0]..=it[1])),
    );
    let has_hidden = !ranges.is_empty()
        || has(&open, |op, _| matches!(op, SizeOp::Seed | SizeOp::Define { .. }));
    let (count, arguments) = (main.arguments.len(), parameters.clone());
    if has_hidden {
        parameters.insert(count, (DType::I64, vec![(2 + ranges.len()).into()]));
    }

    let mut body = |mut given: Vec<Tensor>| {
        bounder.hidden = has_hidden.then(|| given.remove(count));
        for (range, at) in ranges.iter().filter_map(|it| it.symbol()).zip(2..) {
            bounder.symbols.0.extend(bounder.hidden.map(|it| (range, it.at(0, at))));
        }
        let given = Vec::from_iter(
            given.into_iter().zip(&arguments).map(|(tensor, it)| as_given(tensor, &it.1)),
        );
        let build = || {
            let mut results = bounder.block(main, &given)?;
            let reported =
                outputs.iter().flat_map(|it| &it.1).filter(|&&size| signature::follows_data(size));
            let reported = reported
                .map(|&size| bounder.symbols.value(size, DType::I64))
                .collect::<Result<Vec<_>, _>>()?;
            results.extend((!reported.is_empty()).then(|| Tensor::stack(reported, 0, "_")));
            Ok(results)
        };
        at(open.location, build).unwrap_or_default()
    };
    let shapes = Vec::from_iter(parameters.iter().map(|(dtype, sizes)| plain_shape(*dtype, sizes)));
    shapes.iter().try_for_each(Shape::validate)?;
    let mut graph = Graph {
        aliases: open.aliases.clone(),
        location: open.location,
        ..record(&(), |(), given| body(given), shapes, None)?.0
    };
    graph.main.captures = graph.main.arguments.split_off(count + usize::from(has_hidden));
    graph.aliases.extend(has_hidden.then_some(None));
    let needs = Needs {
        count,
        parameters: arguments,
        outputs,
        requirements: bounder.requirements,
        limit: bounds.limit,
    };
    let batch = super::rows::independent(&open, signature).filter(|_| has_hidden);
    let signature = signature::bounded(signature, needs, has_hidden.then_some((&ranges, batch)))
        .map_err(Error::Runtime)?;
    Ok((graph, signature))
}

pub(super) fn plain_shape(dtype: DType, sizes: &[Size]) -> Shape {
    Shape::new(dtype, sizes.iter().map(|&size| Part::of(size, Kind::Free).bound))
}

fn as_given(tensor: Tensor, sizes: &[Size]) -> Held {
    Held { tensor, axes: sizes.iter().map(|&size| vec![Part::of(size, Kind::Free)]).collect() }
}

/// Records ops at a place of the source. `None` if the trace has failed.
fn at<R>(place: Place, build: impl FnOnce() -> Result<R, Fault>) -> Option<R> {
    let run = |line| as_user(|| op_at(line, "sizes", &[], |_| None, || build().map(Some)));
    match place {
        Place::Line(line) => run(line),
        Place::Label(label) => labelled(label, || run(Location::caller())).ok()?,
    }
}

impl Bounder<'_> {
    /// As it is in this bucket.
    fn size(&mut self, size: Size) -> Size {
        fn narrowed(size: Size, bounds: &Bounds, known: &mut HashMap<Size, Size>) -> Size {
            // A symbol's most has only earlier symbols.
            for symbol in size.symbols() {
                if !known.contains_key(&symbol.into()) {
                    let own = match (symbol.serial, bounds.ranges.get(symbol.name), bounds.limit) {
                        (0, _, Some(limit)) if symbol.name == LIMIT => limit.into(),
                        (0, Some(&[low, high]), _) => Size::range(symbol.name, low..=high),
                        _ => Symbol {
                            most: narrowed(symbol.most, bounds, known).maximum(symbol.least),
                            ..symbol
                        }
                        .into(),
                    };
                    known.insert(symbol.into(), own);
                }
            }
            size.substituted(known, &mut Size::from)
        }
        match size.fixed() {
            Some(_) => size,
            None => self
                .substituted
                .get(&size)
                .copied()
                .unwrap_or_else(|| narrowed(size, self.bounds, &mut self.substituted)),
        }
    }

    fn sizes(&mut self, shape: &Shape) -> Vec<Size> {
        shape.extents().map(|size| self.size(size)).collect()
    }

    /// Records a block, given its arguments and its captures. Those and its results have nothing declared.
    fn block(&mut self, block: &Block, given: &[Held]) -> Result<Vec<Tensor>, Fault> {
        for node in block.nodes.iter().filter(|it| {
            matches!(
                it.op,
                Op::Composite(
                    Composite::Attention { .. }
                        | Composite::Recurrent(_)
                        | Composite::Positions
                        | Composite::Largest
                        | Composite::Suppression
                        | Composite::Trees(_)
                )
            )
        }) {
            let sizes =
                Vec::from_iter(node.operands.iter().flat_map(|&id| self.sizes(block.types[id])));
            self.whole.extend(sizes);
        }
        for node in &block.nodes {
            if let Op::Iota { axis } = node.op {
                let size = self.size(block.types[node.results[0]].dims()[axis].extent());
                self.whole.insert(size);
            }
        }
        let mut values: Vec<Option<Held>> = vec![None; block.types.len()];
        for (&id, held) in block.arguments.iter().chain(&block.captures).zip(given) {
            values[id] = Some(self.symbols.declared(held)?);
        }
        let failed = || Fault("an earlier op failed".into());
        let mut pieced = vec![false; block.types.len()];
        for node in &block.nodes {
            let mut operands = node
                .reads()
                .map(|id| values[id].clone())
                .collect::<Option<Vec<_>>>()
                .ok_or_else(failed)?;
            let build = || {
                for shape in block.shapes(&node.results).into_iter().filter(|it| it.varies()) {
                    let len = plain_shape(shape.dtype(), &self.sizes(shape)).len();
                    ensure!(
                        len < 1 << 31,
                        "at the bounds of its sizes, {shape} has {len} elements, and the most is 2^31 - 1\nnarrow the ranges, lower the limit, or fix the inputs that give sizes"
                    );
                }
                let stays_pieced = self.restate(node, &mut operands, &pieced)?;
                let results = self.node(block, node, operands)?;
                node.results.iter().for_each(|&id| pieced[id] = stays_pieced);
                results
                    .iter()
                    .zip(&node.results)
                    .map(|(held, &id)| self.settled(held, block.types[id]))
                    .collect::<Result<Vec<_>, _>>()
            };
            for (held, &id) in
                at(node.location, build).ok_or_else(failed)?.into_iter().zip(&node.results)
            {
                values[id] = Some(held);
            }
        }
        let result =
            |&id: &usize| self.plain(values[id].as_ref().ok_or_else(failed)?, block.types[id]);
        block.results.iter().map(result).collect()
    }

    /// A value is pieced if some of its elements come from nothing whose sizes are declared, as a pad's constant does.
    /// A pass that follows just those would lose the sizes, so an op that picks or sums elements gets them stated again.
    /// Gives whether the node's results are pieced.
    fn restate(&self, node: &Node, operands: &mut [Held], pieced: &[bool]) -> Result<bool, Fault> {
        let declared = |held: &Held| {
            Vec::from_iter(held.axes.iter().map(|it| it.iter().any(Part::is_declared)))
        };
        let is_pieced = |at: usize| pieced[node.operands[at]];
        let mut all = 0..node.operands.len();
        let picks = match &node.op {
            Op::Pad { .. } => return Ok(declared(&operands[0]).contains(&true)),
            Op::Concat { .. } => {
                return Ok(all
                    .any(|at| is_pieced(at) || declared(&operands[at]) != declared(&operands[0])));
            }
            Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } | Op::Reverse { .. } => {
                return Ok(is_pieced(0));
            }
            Op::Composite(_) => return Ok(is_pieced(all.end - 1)),
            op if op.is_elementwise() => {
                let covers = |whole: usize, at: usize| {
                    let mut pairs =
                        declared(&operands[whole]).into_iter().zip(declared(&operands[at]));
                    !is_pieced(whole) && pairs.all(|(whole, own)| whole || !own)
                };
                return Ok(all.clone().any(|at| !all.clone().any(|whole| covers(whole, at))));
            }
            Op::Reduce { axes } => axes.iter().any(|&axis| declared(&operands[0])[axis]),
            Op::Slice { .. } | Op::Gather(_) => true,
            _ => return Ok(false),
        };
        if picks && is_pieced(0) {
            operands[0] = self.symbols.stating(&operands[0], |_| true)?;
        }
        Ok(!picks && is_pieced(0))
    }

    fn plain(&mut self, held: &Held, shape: &Shape) -> Result<Tensor, Fault> {
        let sizes = self.sizes(shape);
        Ok(self.symbols.plain(held, &sizes)?.tensor)
    }

    /// A requirement may have made two sizes equal. A value goes on with those of its type.
    fn settled(&mut self, held: &Held, shape: &Shape) -> Result<Held, Fault> {
        let mut held = held.clone();
        for (axis, size) in self.sizes(shape).into_iter().enumerate() {
            match &mut held.axes[axis][..] {
                [part] if part.size == size => {}
                [part] if part.is_open() && size.fixed().is_none() => part.size = size,
                [_, _, ..] if size.fixed().is_none() && !self.whole.contains(&size) => {}
                [_, _, ..] if size.fixed().is_none() => {
                    held = self.symbols.closed_up(&held, axis, size)?;
                }
                _ => held = self.symbols.laid(&held, axis, &[Part::of(size, Kind::Free)])?,
            }
        }
        Ok(held)
    }

    fn check(&mut self, value: Tensor, op: &'static str, rule: Rule) -> Result<(), Fault> {
        emit(Op::Composite(Composite::Check { op, rule }), &[value])
            .result(value.shape.clone())
            .map(drop)
    }

    fn size_op(
        &mut self,
        op: &SizeOp,
        operands: &[Held],
        place: Place,
    ) -> Result<Option<Tensor>, Fault> {
        match *op {
            SizeOp::Value(size) => {
                let size = self.size(size);
                return self.symbols.value(size, DType::I64).map(Some);
            }
            SizeOp::Seed => return Ok(self.hidden.map(|it| it.slice(0, ..2))),
            SizeOp::Require { slack, problem } => match self.size(slack) {
                slack if Size::from(0).is_at_most(slack) => {}
                slack if self.depth > 0 || signature::follows_data(slack) => {
                    self.check(self.symbols.value(slack, DType::I64)?, problem, Rule::Requirement)?;
                }
                slack => {
                    ensure!(slack.most() >= 0, "{problem}");
                    self.requirements.push((slack, place, problem));
                }
            },
            SizeOp::Define { symbol, is_limited } => {
                let (value, most) = (operands[0].tensor, self.size(symbol.most));
                if is_limited {
                    self.check(value, "size", Rule::Limit(most.most() as u64))?;
                }
                // After a fault, the least size makes what is left of the call cheap.
                let most = self.symbols.value(most, DType::I64)?;
                let own = if is_limited {
                    value.le(most).select(value, symbol.least)
                } else {
                    value.minimum(most)
                };
                let symbol = self
                    .size(symbol.into())
                    .symbol()
                    .filter(|it| it.serial == symbol.serial)
                    .map(|it| (it, own.maximum(symbol.least)));
                self.symbols.0.extend(symbol);
            }
            SizeOp::Within(_) => refuse!("the graph is bounded already"),
        }
        Ok(None)
    }

    /// A loop or a branch passes only static values to its blocks, and from them.
    fn control(
        &mut self,
        node: &Node,
        operands: &[Tensor],
        captured: &[Held],
        results: Vec<Shape>,
    ) -> Result<Vec<Tensor>, Fault> {
        let (mut made, mut captured) = (emit(node.op.clone(), operands), captured.iter());
        for Region { block, .. } in &node.regions {
            let own = captured
                .by_ref()
                .take(block.captures.len())
                .map(|it| self.symbols.undeclared(it))
                .collect::<Result<Vec<_>, _>>()?;
            let sizes =
                Vec::from_iter(block.arguments.iter().map(|&id| self.sizes(block.types[id])));
            let shapes = block
                .arguments
                .iter()
                .zip(&sizes)
                .map(|(&id, sizes)| plain_shape(block.types[id].dtype(), sizes));
            let body = |arguments: Vec<Tensor>| {
                let arguments = arguments
                    .into_iter()
                    .zip(&sizes)
                    .map(|(tensor, sizes)| as_given(tensor, sizes));
                self.depth += 1;
                let results = self.block(block, &Vec::from_iter(arguments.chain(own)));
                self.depth -= 1;
                Ok((results?, ()))
            };
            made = made.region(region(shapes, body)?.0);
        }
        made.results(results)
    }

    /// An op that works along axes that do not vary, and so may see the padding of all others.
    fn as_static(
        &mut self,
        block: &Block,
        node: &Node,
        operands: &[Held],
    ) -> Result<Vec<Held>, Fault> {
        let (own, captured) = operands.split_at(node.operands.len());
        let own = own
            .iter()
            .zip(&node.operands)
            .map(|(held, &id)| self.plain(held, block.types[id]))
            .collect::<Result<Vec<_>, _>>()?;
        self.with_plain_results(block, node, |bounder, shapes| match node.op.is_control_flow() {
            true => bounder.control(node, &own, captured, shapes),
            false => again(node, node.op.clone(), &own, shapes),
        })
    }

    fn with_plain_results(
        &mut self,
        block: &Block,
        node: &Node,
        make: impl FnOnce(&mut Self, Vec<Shape>) -> Result<Vec<Tensor>, Fault>,
    ) -> Result<Vec<Held>, Fault> {
        let sizes = Vec::from_iter(node.results.iter().map(|&id| self.sizes(block.types[id])));
        let shapes = node
            .results
            .iter()
            .zip(&sizes)
            .map(|(&id, sizes)| plain_shape(block.types[id].dtype(), sizes));
        let made = make(self, shapes.collect())?;
        made.into_iter()
            .zip(&sizes)
            .map(|(tensor, sizes)| self.symbols.declared(&as_given(tensor, sizes)))
            .collect()
    }
}

/// Records an op with the regions of `node`, which are functions of scalars.
fn again(
    node: &Node,
    op: Op,
    operands: &[Tensor],
    shapes: Vec<Shape>,
) -> Result<Vec<Tensor>, Fault> {
    node.regions
        .iter()
        .cloned()
        .fold(emit(op, operands), |made, it| made.region(it))
        .results(shapes)
}

/// Likewise, for results that all have these axes.
fn laid_out(
    block: &Block,
    node: &Node,
    op: Op,
    operands: &[Held],
    axes: Vec<Vec<Part>>,
) -> Result<Vec<Held>, Fault> {
    let shapes = node.results.iter().map(|&id| padded(block.types[id].dtype(), &axes));
    let made =
        again(node, op, &Vec::from_iter(operands.iter().map(|it| it.tensor)), shapes.collect())?;
    Ok(made.into_iter().map(|tensor| Held { tensor, axes: axes.clone() }).collect())
}
