//! A program in the form in which its claims are tested.

use std::cell::OnceCell;

use zmlc_runtime::{Output, Parameter, Role, Shape, Signature, artifact::Dimension};

use super::flow::{Flow, Walk};
use crate::{
    Program, Result,
    ir::{Block, Composite, Graph, Node, Op, Place},
    passes,
};

pub(crate) struct Subject {
    pub program: Program,
    graph: OnceCell<Option<Graph>>,
}

/// The axes at which the array `name` has a dimension.
pub(super) fn axes<'a>(
    places: &'a [(String, usize)],
    name: &'a str,
) -> impl Iterator<Item = usize> + 'a {
    places.iter().filter(move |place| place.0 == name).map(|place| place.1)
}

impl Subject {
    pub fn new(program: Program) -> Subject {
        Subject { program, graph: OnceCell::new() }
    }

    pub fn signature(&self) -> &Signature {
        self.program.signature()
    }

    pub fn size(&self, dimension: &Dimension) -> usize {
        let (name, axis) = &dimension.inputs[0];
        let input = self.signature().inputs().find(|input| input.name == *name);
        input.and_then(|input| input.shape.sizes().nth(*axis)).unwrap_or(0)
    }

    /// It has no calls, and only what its results need. Its arguments are the inputs, and its captures
    /// the weights. An imported module that could not be lifted has none.
    pub fn graph(&self) -> Option<&Graph> {
        let prepare = || {
            let mut graph = self.program.lifted().ok()?.graph().clone();
            passes::inline(&mut graph);
            let (main, parameters) = (&mut graph.main, self.signature().parameters());
            let all = [&main.arguments[..], &main.captures].concat();
            let (weights, inputs): (Vec<usize>, Vec<usize>) =
                (0..all.len()).partition(|&at| parameters[at].role == Role::Weight);
            graph.aliases = inputs.iter().map(|&at| graph.aliases[at]).collect();
            [main.arguments, main.captures] =
                [inputs, weights].map(|it| passes::permuted(&all, &it));
            // A stored module may end with the flag of its checks.
            main.results.truncate(self.signature().outputs().len());
            passes::each_block(main, |block| {
                block.nodes.retain(|node| !node.results.is_empty());
                passes::prune(block);
            });
            Some(graph)
        };
        self.graph.get_or_init(prepare).as_ref()
    }

    /// What all its outputs' flows have in common. The dimension's size must be 2 or more.
    pub(super) fn follow(&self, dimension: &Dimension) -> Option<Flow> {
        let (graph, signature) = (self.graph()?, self.signature());
        let along =
            |input: &Parameter| Flow::along(&input.shape, axes(&dimension.inputs, &input.name));
        let inputs = Vec::from_iter(signature.inputs().map(along));
        let (walk, mut all) =
            (Walk::new(&graph.main, self.size(dimension), &inputs), Flow::default());
        for (output, &id) in signature.outputs().iter().zip(&graph.main.results) {
            let meant = Flow::along(&output.shape, axes(&dimension.outputs, &output.name));
            all.inherit(&walk.expecting(id, &meant.strides, graph.location));
        }
        Some(all)
    }

    /// The places of the custom ops whose results are used.
    pub fn custom_ops(&self) -> Vec<Place> {
        fn find(block: &Block) -> Vec<Place> {
            let within = |node: &Node| match node.op {
                Op::Custom(_) => vec![node.location],
                _ => node.regions.iter().flat_map(|region| find(&region.block)).collect(),
            };
            block.nodes.iter().flat_map(within).collect()
        }
        self.graph().map(|graph| find(&graph.main)).unwrap_or_default()
    }

    /// A program for one device that donates nothing and checks no index, and has these results of `graph`, which is its own or
    /// has more nodes.
    pub fn runnable(&self, mut graph: Graph) -> Result<Program> {
        graph.aliases.fill(None);
        passes::each_block(&mut graph.main, |block| {
            let is_check = |op: &Op| matches!(op, Op::Composite(Composite::Check { .. }));
            block.nodes.iter_mut().filter(|it| is_check(&it.op)).for_each(|it| it.op = Op::Reshape);
        });
        let own = self.signature();
        let inputs = own.inputs().map(|it| Parameter::new(&it.name, it.shape.clone(), Role::Input));
        let weights = own.weights().map(|it| {
            let mut plain = Parameter::new(&it.name, it.shape.clone(), it.role);
            plain.blocks.clone_from(&it.blocks);
            plain
        });
        let output =
            |(at, shape): (usize, &Shape)| Output::new(format!("result{at}"), shape.clone());
        let outputs = graph.main.shapes(&graph.main.results).into_iter().enumerate().map(output);
        let ops = own.custom_ops().iter().filter(|op| {
            graph.main.any(&|node| match &node.op {
                Op::Custom(call) => call.name == op.name,
                other => matches!(other, Op::Foreign(_)),
            })
        });
        let signature = Signature::new(inputs.chain(weights).collect(), outputs.collect())?
            .with_custom_ops(ops.cloned().collect());
        Ok(Program::traced(graph.into(), signature))
    }
}
