//! Turning the marks of checks into what carries them out.
//!
//! A check that cannot fail is dropped, and one of an input is left to the runtime. Any other sets
//! the flag, which is carried out of functions, branches and loops, and is the program's last result.

use std::collections::HashMap;

use zmlc_runtime::{
    Array, DType, Scalar, Signature,
    internal::{Check, Rule},
};

use crate::{
    emit::stable_path,
    ir::{
        Binary, Block, Compare, Composite, Function, Graph, Node, Op, Place, Region, SizeOp, Unary,
        ValueId,
    },
    passes::{Builder, append},
};

/// Two i64 scalars: the number of the first check that failed or else 0, and the value that failed it.
type Flag = [ValueId; 2];

/// How many ops are looked through for the bounds of a value.
const BOUNDS_DEPTH: usize = 6;

/// The graph without marks, and its checks. `None` if it has no marks.
pub(super) fn lower(graph: &Graph, signature: &Signature) -> Option<(Graph, Vec<Check>)> {
    let mut blocks = graph.functions.iter().map(|function| &function.body).chain([&graph.main]);
    if !blocks.any(|block| block.any(&|node| mark(node).is_some())) {
        return None;
    }
    let (mut graph, mut lowering) = (graph.clone(), Lowering::default());
    for mut function in std::mem::take(&mut graph.functions) {
        let flag = lowering.block(&mut function.body, &HashMap::new());
        function.body.results.extend(flag.into_iter().flatten());
        lowering.functions.push(function);
    }
    let parameters =
        graph.main.arguments.iter().copied().zip(signature.parameters().iter().zip(0..));
    let inputs = parameters.filter(|(_, (it, _))| it.role.is_input()).map(|(id, (_, at))| (id, at));
    let inputs = inputs.collect();
    if let Some(flag) = lowering.block(&mut graph.main, &inputs) {
        let mut new = builder(&mut graph.main, graph.location);
        let parts = flag.map(|it| new.reshaped(it, &[1]));
        let joined = new.apply(Op::Concat { axis: 0 }, &parts, &[2]);
        graph.main.results.push(joined);
    }
    graph.functions = lowering.functions;
    Some((graph, lowering.checks))
}

fn mark(node: &Node) -> Option<(&'static str, Rule)> {
    let Op::Composite(Composite::Check { op, rule }) = node.op else { return None };
    Some((op, rule))
}

fn builder(block: &mut Block, location: Place) -> Builder<'_> {
    Builder { types: &mut block.types, nodes: &mut block.nodes, location }
}

#[derive(Default)]
struct Lowering {
    /// Those that are done. One that has a flag gives it after its results.
    functions: Vec<Function>,
    checks: Vec<Check>,
    numbers: HashMap<Check, i64>,
}

impl Lowering {
    /// Gives the block's flag, if anything in it can set one. `inputs` has the position among the
    /// parameters of each value that is one of the program's inputs.
    fn block(&mut self, block: &mut Block, inputs: &HashMap<ValueId, usize>) -> Option<Flag> {
        let (mut marked, mut makers, mut flag) = (HashMap::new(), HashMap::new(), None);
        for mut node in std::mem::take(&mut block.nodes) {
            node.reads_mut().for_each(|id| *id = *marked.get(id).unwrap_or(id));
            let location = node.location;
            let raised = if let Some((op, rule)) = mark(&node) {
                let value = node.operands[0];
                marked.insert(node.results[0], value);
                let known = Known { block, makers: &makers };
                if known.keeps(value, rule) {
                    continue;
                }
                // The runtime pads with zeros, which only the flag can tell from a fault.
                let (whole, part) = known.sliced(value);
                let input = inputs.get(&whole).filter(|_| admits(rule, [0, 0]));
                let op = match location {
                    Place::Line(at) if rule == Rule::Requirement => {
                        format!("{}:{}\n{op}", stable_path(at.file()), at.line())
                    }
                    Place::Label(label) if rule == Rule::Requirement => format!("{label}\n{op}"),
                    Place::Label(label) => label.to_owned(),
                    Place::Line(at) => format!("{op} at {}:{}", stable_path(at.file()), at.line()),
                };
                let number =
                    self.number(Check { op, rule, input: input.copied(), part: input.and(part) });
                input.is_none().then(|| builder(block, location).checked(value, rule, number))
            } else {
                makers.extend(node.results.iter().map(|&id| (id, block.nodes.len())));
                self.node(block, node)
            };
            flag = builder(block, location).first(flag, raised);
        }
        block.results.iter_mut().for_each(|id| *id = *marked.get(id).unwrap_or(id));
        flag
    }

    fn number(&mut self, check: Check) -> i64 {
        *self.numbers.entry(check).or_insert_with_key(|check| {
            self.checks.push(check.clone());
            self.checks.len() as i64
        })
    }

    /// Appends `node`, and gives the flag that comes out of its function or its regions.
    fn node(&mut self, block: &mut Block, mut node: Node) -> Option<Flag> {
        let regions = node.regions.iter_mut().filter(|_| node.op.is_control_flow());
        let flags = Vec::from_iter(regions.map(|it| self.block(&mut it.block, &HashMap::new())));
        let has_flag = match node.op {
            Op::Call { function } => {
                self.functions[function].body.results.len() > node.results.len()
            }
            _ => flags.iter().any(Option::is_some),
        };
        if !has_flag {
            block.nodes.push(node);
            return None;
        }
        if node.op == Op::While {
            return self.repeat(block, node, [flags[0], flags[1]]);
        }
        for (Region { block, .. }, flag) in node.regions.iter_mut().zip(flags) {
            let flag = flag.unwrap_or_else(|| builder(block, node.location).clear());
            block.results.extend(flag);
        }
        let flag = builder(block, node.location).unmade();
        node.results.extend(flag);
        block.nodes.push(node);
        Some(flag)
    }

    /// A loop ends at its first fault, since what follows that may never end.
    fn repeat(
        &self,
        block: &mut Block,
        mut node: Node,
        [of_test, of_body]: [Option<Flag>; 2],
    ) -> Option<Flag> {
        let location = node.location;
        let [Region { block: test, captured }, Region { block: body, .. }] = &mut node.regions[..]
        else {
            unreachable!("a loop has a condition and a body")
        };
        // A condition cannot give its flag out, so it is evaluated once more after the loop.
        let last_test = of_test.map(|flag| {
            let given = [&node.results[..], &captured[..]].concat();
            (Block { results: flag.into(), ..test.clone() }, given)
        });

        let holds = test.results[0];
        let mut new = builder(test, location);
        let carried = new.unmade();
        let flag = new.first(Some(carried), of_test)?;
        let is_clear = new.compared(Compare::Eq, flag[0], 0);
        test.results = vec![new.apply(Op::Binary(Binary::And), &[holds, is_clear], &[])];
        test.arguments.extend(carried);

        let carried = builder(body, location).unmade();
        body.arguments.extend(carried);
        body.results.extend(of_body.unwrap_or(carried));

        let flag = builder(block, location).unmade();
        node.results.extend(flag);
        node.operands.extend(builder(block, location).clear());
        block.nodes.push(node);
        let of_test = last_test.map(|(test, given)| {
            let made = append(block, &test, &given, &self.functions);
            [made[0], made[1]]
        });
        builder(block, location).first(Some(flag), of_test)
    }
}

impl Builder<'_> {
    /// A flag that no node makes yet.
    fn unmade(&mut self) -> Flag {
        [(); 2].map(|()| self.value(DType::I64, &[]))
    }

    fn clear(&mut self) -> Flag {
        [(); 2].map(|()| self.constant(Array::scalar(0i64)))
    }

    /// `before` if it is set, and else `after`.
    fn first(&mut self, before: Option<Flag>, after: Option<Flag>) -> Option<Flag> {
        let (Some(before), Some(after)) = (before, after) else { return before.or(after) };
        let is_clear = self.compared(Compare::Eq, before[0], 0);
        Some([0, 1].map(|at| self.apply(Op::Select, &[is_clear, after[at], before[at]], &[])))
    }

    /// Compares an i64 scalar with a number.
    fn compared(&mut self, how: Compare, value: ValueId, number: i128) -> ValueId {
        let number = number.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let (number, result) = (self.constant(Array::scalar(number)), self.value(DType::Bool, &[]));
        self.define(result, Op::Compare(how), &[value, number]);
        result
    }

    /// The least or the greatest of some i64 values.
    fn extreme(&mut self, function: Binary, values: ValueId) -> ValueId {
        let start = if function == Binary::Minimum { i64::MAX } else { i64::MIN };
        self.reduced(
            function,
            values,
            Array::scalar(start),
            (0..self.types[values].rank()).collect(),
        )
    }

    /// The flag of one check.
    fn checked(&mut self, mut values: ValueId, rule: Rule, number: i64) -> Flag {
        let sizes = self.sizes(values);
        if self.types[values].dtype() == DType::U64 {
            let most = self.constant(Array::scalar(i64::MAX.cast_unsigned()));
            let most = self.broadcast(most, &sizes);
            values = self.apply(Op::Binary(Binary::Minimum), &[values, most], &sizes);
        }
        let values = self.converted(values, DType::I64);
        let (fails, value) = match rule.range() {
            Some(range) => {
                let [least, most] =
                    [Binary::Minimum, Binary::Maximum].map(|it| self.extreme(it, values));
                let below = self.compared(Compare::Lt, least, *range.start());
                let above = self.compared(Compare::Gt, most, *range.end());
                let fails = self.apply(Op::Binary(Binary::Or), &[below, above], &[]);
                (fails, self.apply(Op::Select, &[below, least, most], &[]))
            }
            None => {
                let signs = self.apply(Op::Unary(Unary::Sign), &[values], &sizes);
                let signs = self.apply(Op::Unary(Unary::Abs), &[signs], &sizes);
                let least = self.extreme(Binary::Minimum, signs);
                (self.compared(Compare::Eq, least, 0), least)
            }
        };
        let [number, none] = [number, 0].map(|it| self.constant(Array::scalar(it)));
        [self.apply(Op::Select, &[fails, number, none], &[]), value]
    }
}

/// Whether a rule admits all the integers from the one to the other.
fn admits(rule: Rule, [low, high]: [i128; 2]) -> bool {
    rule.range().map_or(low > 0 || high < 0, |it| it.contains(&low) && it.contains(&high))
}

/// What the nodes so far tell of a block's integers.
struct Known<'a> {
    block: &'a Block,
    makers: &'a HashMap<ValueId, usize>,
}

impl Known<'_> {
    fn maker(&self, value: ValueId) -> Option<&Node> {
        let node = &self.block.nodes[*self.makers.get(&value)?];
        (node.results == [value]).then_some(node)
    }

    fn keeps(&self, value: ValueId, rule: Rule) -> bool {
        match self.maker(self.viewed(value)).map(|node| &node.op) {
            Some(Op::Constant(array)) => rule.violation(array.dtype(), array.bytes()).is_none(),
            _ => self.bounds(value, BOUNDS_DEPTH).is_some_and(|bounds| admits(rule, bounds)),
        }
    }

    /// The first value that holds the very same integers as this one, which is not empty.
    fn viewed(&self, mut value: ValueId) -> ValueId {
        while let Some(node) = self.maker(value) {
            let is_view = match node.op {
                Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. } => true,
                // An input is padded with zeros.
                Op::Size(SizeOp::Within(_)) => self.block.arguments.contains(&node.operands[0]),
                Op::Convert => {
                    let [from, to] = [node.operands[0], value].map(|it| self.of_dtype(it));
                    from.zip(to).is_some_and(|(from, to)| to[0] <= from[0] && from[1] <= to[1])
                }
                _ => false,
            };
            if !is_view {
                break;
            }
            value = node.operands[0];
        }
        value
    }

    /// The first value that holds these integers, and if it holds more, an axis and the positions along it that these have.
    fn sliced(&self, value: ValueId) -> (ValueId, Option<[usize; 3]>) {
        let value = self.viewed(value);
        let Some(Node { op: Op::Slice { starts, limits, steps }, operands, .. }) =
            self.maker(value)
        else {
            return (value, None);
        };
        let [from, to] = [operands[0], value].map(|id| self.block.types[id].dims());
        let cut =
            Vec::from_iter((0..from.len()).filter(|&axis| from[axis].size() != to[axis].size()));
        let padded = self.maker(operands[0]).filter(|it| {
            matches!(it.op, Op::Size(SizeOp::Within(_)))
                && self.block.arguments.contains(&it.operands[0])
        });
        match cut[..] {
            [axis] if steps[axis] == 1 => (
                padded.map_or(operands[0], |it| it.operands[0]),
                Some([axis, starts[axis], limits[axis]]),
            ),
            _ => (value, None),
        }
    }

    fn of_dtype(&self, value: ValueId) -> Option<[i128; 2]> {
        self.block.types[value].dtype().integer_range().map(|all| [*all.start(), *all.end()])
    }

    /// Two integers that a value lies between.
    fn bounds(&self, value: ValueId, depth: usize) -> Option<[i128; 2]> {
        let value = self.viewed(value);
        let (all, maker) = (self.of_dtype(value)?, self.maker(value).filter(|_| depth > 0));
        let narrower = maker.and_then(|node| self.bounds_of(node, depth - 1));
        // What does not fit the dtype wraps.
        Some(narrower.filter(|it| all[0] <= it[0] && it[1] <= all[1]).unwrap_or(all))
    }

    fn bounds_of(&self, node: &Node, depth: usize) -> Option<[i128; 2]> {
        let of = |at: usize| self.bounds(node.operands[at], depth);
        let each = |f: fn(i128, i128) -> i128, a: [i128; 2], b: [i128; 2]| {
            [0, 1].map(|at| f(a[at], b[at]))
        };
        let union = |a: [i128; 2], b: [i128; 2]| [a[0].min(b[0]), a[1].max(b[1])];
        let shape = self.block.types[node.results[0]];
        Some(match &node.op {
            Op::Constant(array) => {
                let point = |it| if let Scalar::Int(value) = it { Some([value; 2]) } else { None };
                array.scalars().filter_map(point).reduce(union)?
            }
            &Op::Iota { axis } => [0, shape.dims()[axis].size() as i128 - 1],
            Op::Convert | Op::Slice { .. } | Op::DynamicSlice | Op::Gather(_) => of(0)?,
            Op::Binary(Binary::Add) => each(|a, b| a + b, of(0)?, of(1)?),
            Op::Binary(Binary::Minimum) => each(i128::min, of(0)?, of(1)?),
            Op::Binary(Binary::Maximum) => each(i128::max, of(0)?, of(1)?),
            Op::Clamp => each(i128::min, each(i128::max, of(0)?, of(1)?), of(2)?),
            Op::Select => union(of(1)?, of(2)?),
            _ => return None,
        })
    }
}
