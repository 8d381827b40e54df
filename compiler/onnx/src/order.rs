//! Which nodes of a graph are needed, and an order in which they can run.

use std::collections::{HashMap, HashSet};

use zmlc_runtime::shapes::Escaped;

use crate::{
    fault::{Result, ensure, refuse},
    proto::{Counted, Graph, Node},
};

/// The number of f32 among the element types.
const FLOAT: i64 = 1;

/// How messages and XLA name a node. One without a name goes by its first output.
pub(crate) fn label(node: &Node) -> String {
    let operator = Escaped(&node.operator);
    match (&*node.name, node.outputs.iter().find(|name| !name.is_empty())) {
        ("", Some(output)) => format!("the {operator} node that makes `{}`", Escaped(output)),
        (name, _) => format!("the {operator} node `{}`", Escaped(name)),
    }
}

pub(crate) fn subgraphs(node: &Node) -> impl Iterator<Item = &Graph> {
    node.attributes.iter().filter_map(|attribute| Some(&***attribute.graph.as_ref()?))
}

pub(crate) fn output_names(graph: &Graph) -> Vec<&str> {
    graph.outputs.iter().map(|output| &*output.name).collect()
}

/// The names that a node reads: its inputs, and what its subgraphs take from outside.
fn reads(node: &Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
    for graph in subgraphs(node) {
        let own: HashSet<&str> = (graph.inputs.iter().map(|input| &input.name))
            .chain(graph.initializers.iter().map(|tensor| &tensor.name))
            .chain(graph.sparse_initializers.iter().map(|sparse| &sparse.values.name))
            .chain(graph.nodes.iter().flat_map(|node| &node.outputs))
            .map(String::as_str)
            .collect();
        let used = graph.nodes.iter().flat_map(|node| reads(node)).chain(output_names(graph));
        names.extend(used.filter(|name| !own.contains(name)));
    }
    names
}

/// The nodes that `outputs` need, each after those that it reads. A sorted graph keeps its order.
pub(crate) fn needed<'m>(nodes: &'m [Counted<Node>], outputs: &[&str]) -> Result<Vec<&'m Node>> {
    let mut makers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            ensure!(makers.insert(&**name, index).is_none(), "two nodes make `{}`", Escaped(name));
        }
    }
    let made =
        |names: &[&str]| Vec::from_iter(names.iter().filter_map(|name| makers.get(name).copied()));
    let mut sources: Vec<Option<Vec<usize>>> = vec![None; nodes.len()];
    let mut pending = made(outputs);
    while let Some(index) = pending.pop() {
        if sources[index].is_none() {
            pending.extend(&*sources[index].insert(made(&reads(&nodes[index]))));
        }
    }

    let (mut order, mut is_open, mut is_done) =
        (Vec::new(), vec![false; nodes.len()], vec![false; nodes.len()]);
    for root in 0..nodes.len() {
        let mut path = vec![root];
        while let Some(&index) = path.last() {
            let Some(unvisited) = sources[index].as_mut().filter(|_| !is_done[index]) else {
                path.pop();
                continue;
            };
            is_open[index] = true;
            match unvisited.pop() {
                Some(source) if is_open[source] => {
                    refuse!("the graph has a cycle through {}", label(&nodes[source]))
                }
                Some(source) => path.push(source),
                None => {
                    (is_open[index], is_done[index]) = (false, true);
                    order.push(&*nodes[index]);
                }
            }
        }
    }
    Ok(order)
}

/// The results of `ConvInteger` nodes that nothing reads but casts to f32.
pub(crate) fn widened_sums<'m>(nodes: &[&'m Node], outputs: &[&str]) -> HashSet<&'m str> {
    let convolutions = nodes.iter().filter(|node| node.operator == "ConvInteger");
    let mut sums: HashSet<&str> =
        convolutions.flat_map(|it| &it.outputs).map(String::as_str).collect();
    let widens = |node: &Node| {
        node.operator == "Cast"
            && node.attributes.iter().any(|it| it.name == "to" && it.int == Some(FLOAT))
    };
    if !sums.is_empty() {
        let others = nodes.iter().filter(|node| !widens(node)).flat_map(|node| reads(node));
        others.chain(outputs.iter().copied()).for_each(|name| _ = sums.remove(name));
    }
    sums
}
