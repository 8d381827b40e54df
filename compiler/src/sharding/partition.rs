//! Making the program of one device from that of the whole mesh.
//!
//! Splits flow forward from the parameters. An op is cut as its largest operand is, where it [can be](super::factors), and its other operands
//! are cut or gathered to suit. What comes out is an ordinary graph with collectives in it, and keeps its marks, so any target can lower it.

use std::collections::HashMap;

use zmlc_runtime::{Mesh, Shape, Signature};

use super::{collectives::Grid, factors};
use crate::{
    intern,
    ir::{Block, Composite, Deriving, Foreign, Function, Graph, Node, Op, Place, Region, ValueId},
    passes::{Builder, prune},
};

/// For each axis of a value, the axis of the mesh that it is split over.
type Split = Vec<Option<usize>>;

pub(crate) fn partition(graph: &Graph, signature: &Signature, mesh: &Mesh) -> Graph {
    let (grid, graph) = (Grid::of(mesh), &mut graph.clone());
    crate::passes::unmark_all(graph, |it| *it == Composite::Optional);
    let split = |shape: &Shape, names: &[Option<String>]| -> Split {
        let over =
            |axis: usize| mesh.position(names.get(axis)?.as_ref()?).filter(|&at| grid.0[at] > 1);
        (0..shape.rank()).map(over).collect()
    };
    let given = Vec::from_iter(signature.parameters().iter().map(|it| split(&it.shape, &it.split)));
    let outputs =
        signature.outputs().iter().map(|it| &it.split[..]).chain(std::iter::repeat(&[][..]));
    let wanted = Vec::from_iter(
        graph
            .main
            .shapes(&graph.main.results)
            .into_iter()
            .zip(outputs)
            .map(|(shape, names)| split(shape, names)),
    );
    let mut program = Program {
        grid: &grid,
        whole: &graph.functions,
        functions: Vec::new(),
        known: HashMap::new(),
    };
    let (main, _) = program.block(&graph.main, &given, Some(&wanted));
    Graph { main, functions: program.functions, deriving: Deriving::Nothing, ..graph.clone() }
}

struct Program<'a> {
    grid: &'a Grid,
    whole: &'a [Function],
    functions: Vec<Function>,
    /// For a function and the splits of its parameters: its index among the new ones, and the splits of its results.
    known: HashMap<(usize, Vec<Split>), (usize, Vec<Split>)>,
}

impl Program<'_> {
    /// `given` has the splits of its arguments and captures. Also gives those of its results, which are `wanted` if that says.
    fn block(
        &mut self,
        whole: &Block,
        given: &[Split],
        wanted: Option<&[Split]>,
    ) -> (Block, Vec<Split>) {
        let mut cutter = Cutter {
            grid: self.grid,
            whole,
            makers: whole.makers(),
            part: Block::default(),
            forms: vec![Vec::new(); whole.types.len()],
        };
        let parameters = whole.arguments.iter().chain(&whole.captures).zip(given);
        cutter.part.arguments =
            parameters.map(|(&id, split)| cutter.declare(id, split.clone())).collect();
        cutter.part.captures = cutter.part.arguments.split_off(whole.arguments.len());
        whole.nodes.iter().for_each(|node| self.node(&mut cutter, node));
        let splits = wanted.map_or_else(|| cutter.splits(&whole.results), <[_]>::to_vec);
        cutter.part.results = cutter.all(&whole.results, &splits, Place::Label("results"));
        prune(&mut cutter.part);
        (cutter.part, splits)
    }

    fn node(&mut self, cutter: &mut Cutter<'_>, node: &Node) {
        let (mut op, given) = (node.op.clone(), cutter.splits(&node.operands));
        let mut region = |at: usize, arguments: &[Split], wanted: Option<&[Split]>| {
            let Region { block, captured } = &node.regions[at];
            let (block, splits) =
                self.block(block, &[arguments, &cutter.splits(captured)].concat(), wanted);
            (
                Region {
                    block,
                    captured: captured.iter().map(|&id| cutter.forms[id][0].1).collect(),
                },
                splits,
            )
        };
        let (regions, results) = match &mut op {
            Op::Barrier => (Vec::new(), given.clone()),
            Op::While => {
                (vec![region(0, &given, None).0, region(1, &given, Some(&given)).0], given.clone())
            }
            Op::If | Op::Case => {
                let (first, splits) = region(0, &[], None);
                let later = (1..node.regions.len()).map(|at| region(at, &[], Some(&splits)).0);
                ([first].into_iter().chain(later).collect(), splits)
            }
            Op::Composite(Composite::Experts) => {
                let (inputs, result) = given.split_at(given.len() - 1);
                (vec![region(0, inputs, Some(result)).0], result.into())
            }
            Op::Call { function } => {
                let key = (*function, given.clone());
                if !self.known.contains_key(&key) {
                    let Function { name, body, apart } = &self.whole[key.0];
                    let (body, splits) = self.block(body, &given, None);
                    self.known.insert(key.clone(), (self.functions.len(), splits));
                    self.functions.push(Function {
                        name: format!("{name}_{}", self.functions.len()),
                        body,
                        apart: *apart,
                    });
                }
                *function = self.known[&key].0;
                (Vec::new(), self.known[&key].1.clone())
            }
            _ => return cutter.plain(node, given),
        };
        let operands = cutter.all(&node.operands, &given, node.location);
        let results = node
            .results
            .iter()
            .zip(results)
            .map(|(&id, split)| cutter.declare(id, split))
            .collect();
        cutter.part.nodes.push(Node { op, operands, results, regions, location: node.location });
    }
}

/// Makes one block's part.
struct Cutter<'a> {
    grid: &'a Grid,
    whole: &'a Block,
    makers: Vec<Option<usize>>,
    part: Block,
    /// For each value, the ways in which it is split so far, each with its part. The first is how it was made.
    forms: Vec<Vec<(Split, ValueId)>>,
}

impl Cutter<'_> {
    fn splits(&self, values: &[ValueId]) -> Vec<Split> {
        values.iter().map(|&id| self.forms[id][0].0.clone()).collect()
    }

    fn build(&mut self, location: Place) -> Builder<'_> {
        Builder { types: &mut self.part.types, nodes: &mut self.part.nodes, location }
    }

    /// A part of `value` that no node makes yet.
    fn declare(&mut self, value: ValueId, split: Split) -> ValueId {
        let shape = self.whole.types[value];
        let dims =
            shape.dims().iter().zip(&split).map(|(dim, over)| {
                dim.with_size(dim.size() / over.map_or(1, |at| self.grid.0[at]))
            });
        let part = self.part.value(intern::shape(Shape::new(shape.dtype(), dims)));
        self.forms[value].push((split, part));
        part
    }

    fn all(&mut self, values: &[ValueId], splits: &[Split], user: Place) -> Vec<ValueId> {
        values.iter().zip(splits).map(|(&id, split)| self.get(id, split, user)).collect()
    }

    /// The part of `value` under this split.
    fn get(&mut self, value: ValueId, wanted: &Split, user: Place) -> ValueId {
        if let Some(&(_, part)) = self.forms[value].iter().find(|it| it.0 == *wanted) {
            return part;
        }
        // A broadcast stays one, so that later passes still see what it repeats.
        if let Some(node @ Node { op: Op::Broadcast { places }, .. }) =
            self.makers[value].map(|at| &self.whole.nodes[at])
        {
            let sizes = self.whole.types[node.operands[0]].sizes();
            let split = sizes
                .zip(places)
                .map(|(size, &place)| wanted[place].filter(|_| size > 1))
                .collect();
            let (source, part) =
                (self.get(node.operands[0], &split, user), self.declare(value, wanted.clone()));
            self.build(node.location).define(part, node.op.clone(), &[source]);
            return part;
        }
        let ((had, mut part), grid) = (self.forms[value][0].clone(), self.grid);
        let changed = |split: &Split| {
            Vec::from_iter(
                (0..had.len())
                    .filter(|&axis| had[axis] != wanted[axis])
                    .filter_map(|axis| Some((axis, split[axis]?))),
            )
        };
        let mut build = self.build(user);
        changed(&had)
            .into_iter()
            .for_each(|(axis, over)| part = grid.gather(&mut build, part, axis, over));
        changed(wanted)
            .into_iter()
            .for_each(|(axis, over)| part = grid.cut(&mut build, part, axis, over));
        self.forms[value].push((wanted.clone(), part));
        part
    }

    /// A node that is neither a call nor control flow.
    fn plain(&mut self, node: &Node, given: Vec<Split>) {
        let (whole, count) = (self.whole, node.operands.len());
        let is_zero = |at: usize| {
            let maker = self.makers[node.operands[at]].map(|index| &whole.nodes[index].op);
            matches!(maker, Some(Op::Constant(it)) if it.bytes().iter().all(|&byte| byte == 0))
        };
        let (factors, values) =
            (factors::of(whole, node, is_zero), [&node.operands[..], &node.results].concat());
        // A mark follows its decomposition, and any other op its largest operand.
        let is_mark = node.composite().is_some();
        let mut leaders = Vec::from_iter(if is_mark { count - 1..count } else { 0..count });
        leaders.sort_by_key(|&at| std::cmp::Reverse(whole.types[values[at]].byte_size()));
        let mut chosen: Vec<(usize, usize)> = Vec::new();
        for (&factor, &over) in
            leaders.into_iter().flat_map(|at| factors[at].iter().zip(&given[at]))
        {
            let Some((factor, over)) = factor.zip(over) else { continue };
            let mut axes =
                values.iter().zip(&factors).flat_map(|(&id, own)| whole.types[id].sizes().zip(own));
            let divides = axes
                .all(|(size, &own)| own != Some(factor) || size.is_multiple_of(self.grid.0[over]));
            chosen.extend(
                (divides && chosen.iter().all(|it| it.0 != factor && it.1 != over))
                    .then_some((factor, over)),
            );
        }
        let over =
            |factor: &Option<usize>| chosen.iter().find(|it| Some(it.0) == *factor).map(|it| it.1);
        let splits: Vec<Split> = factors.iter().map(|own| own.iter().map(over).collect()).collect();
        let gathers = || {
            given
                .iter()
                .flatten()
                .zip(splits.iter().flatten())
                .any(|(had, wanted)| had.is_some() && had != wanted)
        };
        if is_mark && gathers() {
            self.forms[node.results[0]] = vec![self.forms[node.operands[count - 1]][0].clone()];
            return;
        }

        let mut operands = self.all(&node.operands, &splits, node.location);
        let results = Vec::from_iter(
            node.results
                .iter()
                .zip(&splits[count..])
                .map(|(&id, split)| self.declare(id, split.clone())),
        );
        let summed = chosen
            .iter()
            .filter(|it| !factors[count..].iter().flatten().any(|&own| own == Some(it.0)));
        let (summed, grid) = (Vec::from_iter(summed.map(|it| it.1)), self.grid);
        let op = resized(
            &node.op,
            whole.shapes(&values),
            self.part.shapes(&[&operands[..], &results].concat()),
        );
        // Its regions are functions of scalars.
        let regions = node.regions.iter().map(|it| {
            let captured = it
                .captured
                .iter()
                .map(|&id| self.get(id, &vec![None; whole.types[id].rank()], node.location));
            Region { block: it.block.clone(), captured: captured.collect() }
        });
        let (regions, mut build, mut is_own) = (regions.collect(), self.build(node.location), None);
        if let (Op::Gather(addressing), &[over]) = (&op, &summed[..]) {
            let len = build.sizes(operands[0])[addressing.addressed[0]];
            let [indices, flags] = grid.own_indices(&mut build, operands[1], over, len);
            (operands[1], is_own) = (indices, Some(flags));
        }
        let made =
            Node { op, operands, results: results.clone(), regions, location: node.location };
        let mut made = if runs_once(&node.op) {
            grid.once(&mut build, made)
        } else {
            build.nodes.push(made);
            results
        };
        if let Some(is_own) = is_own {
            let (sizes, listed) = (build.sizes(made[0]), build.types[is_own].rank() - 1);
            let flags = build.reshaped(is_own, &sizes[..listed]);
            let flags =
                build.apply(Op::Broadcast { places: (0..listed).collect() }, &[flags], &sizes);
            let zeros = build.zeros(build.types[made[0]].dtype(), &sizes);
            made[0] = build.apply(Op::Select, &[flags, made[0], zeros], &sizes);
        }
        summed.into_iter().for_each(|over| made[0] = grid.sum(&mut build, made[0], over));
        node.results.iter().zip(made).for_each(|(&id, part)| self.forms[id][0].1 = part);
    }
}

/// Whether two devices could get different results of it, or would repeat its effects.
fn runs_once(op: &Op) -> bool {
    match op {
        Op::Foreign(op) => matches!(**op, Foreign::Call { .. } | Foreign::Random { .. }),
        other => matches!(other, Op::Custom(_)),
    }
}

/// The same op for parts of its operands and results, which have these shapes.
fn resized(op: &Op, whole: Vec<&Shape>, parts: Vec<&Shape>) -> Op {
    let mut op = op.clone();
    let shrink = |sizes: &mut [usize]| {
        sizes.iter_mut().zip(parts[0].sizes()).for_each(|(size, part)| *size = part.min(*size));
    };
    match &mut op {
        Op::Slice { limits, .. } => shrink(limits),
        Op::Gather(addressing) | Op::Scatter(addressing) => shrink(&mut addressing.extents),
        Op::Composite(Composite::Rope(layout)) => layout.run /= whole[0].len() / parts[0].len(),
        Op::Composite(Composite::Step { layout, .. }) => {
            layout.heads = layout.heads.map(|it| it / (whole[0].len() / parts[0].len()))
        }
        _ => {}
    }
    op
}
