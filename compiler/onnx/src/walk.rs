//! Tracing a graph, node by node.

use crate::ops::Noise;
use crate::positions::Positions;
use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet, hash_map::Entry},
    rc::Rc,
};

use zmlc_compiler::labelled;
use zmlc_runtime::shapes::Escaped;

use crate::{
    arrays::Arrays,
    call::Call,
    fault::{Fault, Result, ensure, fault, refuse},
    ops,
    order::{label, needed, output_names, widened_sums},
    proto::{self, Attribute, Counted, Function, Graph, Node},
    survey::{self, Functions, MAX_DEPTH, domain},
    value::Value,
};

/// The most nodes in one bucket, once functions are inlined and loops unrolled.
pub(crate) const MAX_NODES: usize = 1 << 20;

/// Which of the model's inputs a value is computed from, a bit for each. The last bit stands for all later ones.
type Sources = u64;

/// What all the scopes of one trace share.
pub(crate) struct Walk<'w, 'm> {
    pub arrays: &'w RefCell<Arrays<'m>>,
    pub functions: &'w Functions<'m>,
    /// The names of the model's inputs.
    pub inputs: &'w [&'m str],
    /// Whether loops are unrolled, so that their bodies may compute shapes from the step.
    pub unrolls: bool,
    /// Whether a loop has failed to trace as a loop.
    pub wants_unrolling: Cell<bool>,
    /// Whether only the shapes of what is traced now matter.
    pub rehearses: Cell<bool>,
    pub nodes: Cell<usize>,
    /// By the address of a graph's nodes, since a loop may run it many times.
    pub orders: RefCell<HashMap<*const Counted<Node>, Rc<[&'m Node]>>>,
    /// The sources of all that the current node has read.
    pub read: Cell<Sources>,
    pub noise: RefCell<Noise>,
}

impl<'m> Walk<'_, 'm> {
    fn order(&self, nodes: &'m [Counted<Node>], outputs: &[&str]) -> Result<Rc<[&'m Node]>> {
        Ok(match self.orders.borrow_mut().entry(nodes.as_ptr()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => place.insert(needed(nodes, outputs)?.into()).clone(),
        })
    }

    fn count(&self, more: usize) -> Result<()> {
        self.nodes.update(|nodes| nodes + more);
        ensure!(self.nodes.get() <= MAX_NODES, "the model expands to more than {MAX_NODES} nodes");
        Ok(())
    }
}

/// The names of one graph or function.
pub(crate) struct Scope<'s, 'm> {
    pub walk: &'s Walk<'s, 'm>,
    /// Of the default domain.
    pub version: i64,
    outer: Option<&'s Scope<'s, 'm>>,
    /// Those of the node that called the function.
    attributes: &'s [(&'m str, &'m Attribute)],
    depth: usize,
    bindings: HashMap<&'m str, Binding<'m>>,
    /// Integers that may be given as f32.
    pub widened: HashSet<&'m str>,
    pub positions: Positions<'m>,
}

#[derive(Clone)]
enum Binding<'m> {
    Value(Value, Sources),
    /// Read when it is first used.
    Dense(&'m proto::Tensor),
    Sparse(&'m proto::SparseTensor),
}

impl<'s, 'm> Scope<'s, 'm> {
    pub fn root(walk: &'s Walk<'s, 'm>, version: i64) -> Self {
        Scope {
            walk,
            version,
            outer: None,
            attributes: &[],
            depth: 0,
            bindings: HashMap::new(),
            widened: HashSet::new(),
            positions: Positions::default(),
        }
    }

    fn inner(&'s self) -> Result<Scope<'s, 'm>> {
        let depth = self.depth + 1;
        ensure!(depth <= MAX_DEPTH, "graphs and functions are nested more than {MAX_DEPTH} deep");
        self.walk.count(1)?;
        Ok(Scope {
            outer: Some(self),
            depth,
            bindings: HashMap::new(),
            widened: HashSet::new(),
            positions: Positions::default(),
            ..*self
        })
    }

    pub fn bind_initializers(&mut self, graph: &'m Graph) {
        self.bindings.extend(graph.initializers.iter().map(|it| (&*it.name, Binding::Dense(it))));
        let sparse = graph.sparse_initializers.iter();
        self.bindings.extend(sparse.map(|it| (&*it.values.name, Binding::Sparse(it))));
    }

    /// `input` is its place among the model's inputs, if it is one.
    pub fn bind(&mut self, name: &'m str, value: Value, input: Option<usize>) {
        let sources = input.map_or(0, |index| 1 << index.min(Sources::BITS as usize - 1));
        self.bindings.insert(name, Binding::Value(value, sources));
    }

    fn binding(&self, name: &str) -> Option<&Binding<'m>> {
        std::iter::successors(Some(self), |scope| scope.outer).find_map(|it| it.bindings.get(name))
    }

    pub fn get(&self, name: &str) -> Result<Value> {
        let mut arrays = self.walk.arrays.borrow_mut();
        match self.binding(name) {
            _ if name.is_empty() => Ok(Value::Nothing),
            Some(Binding::Value(value, sources)) => {
                self.walk.read.update(|read| read | sources);
                Ok(value.clone())
            }
            Some(&Binding::Dense(tensor)) => arrays.value(tensor, name, |it| it.dense(tensor)),
            Some(&Binding::Sparse(sparse)) => arrays.value(sparse, name, |it| it.sparse(sparse)),
            None => refuse!(
                "`{}` is neither an input, an initializer nor a node's output",
                Escaped(name)
            ),
        }
    }

    /// The model's inputs that the value of this name is computed from.
    pub fn sources(&self, name: &str) -> Vec<&'m str> {
        let Some(&Binding::Value(_, sources)) = self.binding(name) else { return Vec::new() };
        let has = |index: usize| sources >> index.min(Sources::BITS as usize - 1) & 1 == 1;
        let inputs = self.walk.inputs.iter().enumerate();
        inputs.filter(|&(index, _)| has(index)).map(|(_, &name)| name).collect()
    }

    /// Traces a subgraph of one of this scope's nodes.
    pub fn subgraph(&self, graph: &'m Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let (taken, given) = (graph.inputs.len(), arguments.len());
        ensure!(taken == given, "its subgraph takes {taken} inputs, but gets {given}");
        let mut inner = self.inner()?;
        self.walk.count(taken + graph.initializers.len() + graph.sparse_initializers.len())?;
        inner.bind_initializers(graph);
        inner.bind_arguments(graph.inputs.iter().map(|input| &*input.name), arguments);
        inner.run(&graph.nodes, &output_names(graph))
    }

    fn bind_arguments(&mut self, names: impl Iterator<Item = &'m str>, values: Vec<Value>) {
        let values = values.into_iter().chain(std::iter::repeat(Value::Nothing));
        for (name, value) in names.zip(values) {
            self.bindings.insert(name, self.binding_for(value));
        }
    }

    /// For something that the current node has computed.
    fn binding_for(&self, value: Value) -> Binding<'m> {
        let sources = if matches!(value, Value::Known(_)) { 0 } else { self.walk.read.get() };
        Binding::Value(value, sources)
    }

    pub fn run(&mut self, nodes: &'m [Counted<Node>], outputs: &[&str]) -> Result<Vec<Value>> {
        let (read_outside, order) = (self.walk.read.get(), self.walk.order(nodes, outputs)?);
        self.widened = widened_sums(&order, outputs);
        for &node in order.iter() {
            self.walk.read.set(0);
            let label = label(node);
            // An op's own failure comes first, since what follows it sees meaningless shapes.
            let values = labelled(&label, || self.apply(node))
                .map_err(|error| Fault { is_placed: true, ..Fault::new(error) })?
                .map_err(|fault| match fault.is_placed {
                    true => fault,
                    false => {
                        Fault { message: format!("{label}: {}", fault.message), is_placed: true }
                    }
                })?;
            if let (Some(input), Some(result), None) =
                (node.inputs.first(), values.first(), self.walk.functions.called_by(node))
            {
                let input = self.get(input)?;
                self.positions.note(node, &input, result);
            }
            for (name, value) in node.outputs.iter().zip(values) {
                self.bindings.insert(name, self.binding_for(value));
            }
        }
        self.walk.read.set(read_outside);
        outputs.iter().map(|name| self.get(name)).collect()
    }

    fn apply(&self, node: &'m Node) -> Result<Vec<Value>> {
        self.walk.count(1)?;
        let inputs = node.inputs.iter().map(|name| self.get(name)).collect::<Result<_>>()?;
        let attributes = node.attributes.iter().filter_map(|own| match &*own.reference {
            "" => Some((&*own.name, &**own)),
            outer => self.attributes.iter().find(|it| it.0 == outer).map(|it| (&*own.name, it.1)),
        });
        let values = match self.walk.functions.called_by(node) {
            Some(function) => self.inline(function, attributes.collect(), inputs)?,
            None if let Some(known) = self.positions.repeated(node) => vec![known],
            None => ops::find(domain(&node.domain), &node.operator)
                .ok_or_else(|| fault!("its operator is not supported"))?
                .apply(Call {
                    scope: self,
                    node,
                    inputs,
                    attributes: attributes.collect(),
                    widened: 0,
                })?,
        };
        if let Some(index) =
            (values.len()..node.outputs.len()).find(|&at| !node.outputs[at].is_empty())
        {
            refuse!("its output {index} is not supported");
        }
        for (name, value) in node.outputs.iter().zip(&values).filter(|(name, _)| !name.is_empty()) {
            if let Value::Traced(tensor) = value.declared() {
                tensor.tap(name);
            }
        }
        Ok(values)
    }

    fn inline(
        &self,
        function: &'m Function,
        mut attributes: Vec<(&'m str, &'m Attribute)>,
        inputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let (taken, given) = (function.inputs.len(), inputs.len());
        ensure!(given <= taken, "its function takes {taken} inputs, but gets {given}");
        attributes.extend(function.defaults.iter().map(|default| (&*default.name, &**default)));
        let version = survey::version(&function.opsets).unwrap_or(self.version);
        let mut inner = Scope { version, outer: None, attributes: &attributes, ..self.inner()? };
        inner.bind_arguments(function.inputs.iter().map(String::as_str), inputs);
        inner.run(&function.nodes, &Vec::from_iter(function.outputs.iter().map(String::as_str)))
    }
}
