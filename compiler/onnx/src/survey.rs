//! Finding, before anything is traced, every node of a model that cannot be imported.

use std::collections::{BTreeMap, HashMap, HashSet};

use zmlc_runtime::shapes::Escaped;

use crate::{
    fault::{Result, ensure},
    ops::{self, NEWEST_OPSET},
    order::{label, needed, output_names, subgraphs},
    proto::{Counted, Function, Model, Node, Opset},
};

/// The most subgraphs and function calls that may enclose a node.
pub(crate) const MAX_DEPTH: usize = 30;

/// A model's own functions.
pub(crate) struct Functions<'m>(HashMap<[&'m str; 3], &'m Function>);

impl<'m> Functions<'m> {
    pub fn of(model: &'m Model) -> Functions<'m> {
        let key = |it: &'m Function| [domain(&it.domain), &*it.name, &*it.overload];
        Functions(model.functions.iter().map(|function| (key(function), &**function)).collect())
    }

    pub fn called_by(&self, node: &'m Node) -> Option<&'m Function> {
        self.0.get(&[domain(&node.domain), &node.operator, &node.overload]).copied()
    }
}

/// The default domain has two spellings.
pub(crate) fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

/// The version of the default domain.
pub(crate) fn version(opsets: &[Opset]) -> Option<i64> {
    opsets.iter().find(|opset| domain(&opset.domain).is_empty()).map(|opset| opset.version)
}

/// A line for each kind of thing that is not supported, with the first node that has it.
pub(crate) fn unsupported<'m>(
    model: &'m Model,
    functions: &Functions<'m>,
    nodes: &'m [Counted<Node>],

    outputs: &[&str],
) -> Result<Vec<String>> {
    let mut survey = Survey { functions, visited: HashSet::new(), found: BTreeMap::new() };
    survey.visit(nodes, outputs, 0)?;

    let mut lines = Vec::new();
    let opsets = model.functions.iter().map(|function| &function.opsets).chain([&model.opsets]);
    if let Some(newest) =
        opsets.filter_map(|opsets| version(opsets)).max().filter(|&it| it > NEWEST_OPSET)
    {
        lines.push(format!(
            "opset {newest} is not supported: export the model with opset {NEWEST_OPSET} or lower"
        ));
    }
    lines.extend(survey.found.into_iter().map(|(problem, (first, count))| match count {
        1 => format!("{problem}: {first}"),
        _ => format!("{problem}: {first}, and {} more", count - 1),
    }));
    Ok(lines)
}

struct Survey<'s, 'm> {
    functions: &'s Functions<'m>,
    visited: HashSet<*const Function>,
    /// For each problem, its first node and how many have it.
    found: BTreeMap<String, (String, usize)>,
}

impl<'m> Survey<'_, 'm> {
    fn visit(&mut self, nodes: &'m [Counted<Node>], outputs: &[&str], depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            "its graphs and functions are nested more than {MAX_DEPTH} deep"
        );
        for node in needed(nodes, outputs)? {
            match self.functions.called_by(node) {
                Some(function) if self.visited.insert(function) => {
                    let outputs = Vec::from_iter(function.outputs.iter().map(String::as_str));
                    self.visit(&function.nodes, &outputs, depth + 1)?;
                }
                Some(_) => {}
                None => problem(node).into_iter().for_each(|problem| self.report(problem, node)),
            }
            subgraphs(node)
                .try_for_each(|it| self.visit(&it.nodes, &output_names(it), depth + 1))?;
        }
        Ok(())
    }

    fn report(&mut self, problem: String, node: &Node) {
        self.found.entry(problem).or_insert_with(|| (label(node), 0)).1 += 1;
    }
}

fn problem(node: &Node) -> Option<String> {
    let (domain, name) = (domain(&node.domain), Escaped(&node.operator));
    let Some(operator) = ops::find(domain, &node.operator) else {
        return Some(match (domain, ops::why_missing(&node.operator)) {
            ("" | ops::ML, Some(reason)) => {
                format!("the operator {name} is not supported, since {reason}")
            }
            ("", None) => format!("the operator {name} is not supported"),
            _ => format!("the operator {}.{name} is not supported", Escaped(domain)),
        });
    };
    let unknown = node.attributes.iter().find(|attribute| !operator.takes(&attribute.name))?;
    let prefix = if domain.is_empty() { String::new() } else { format!("{domain}.") };
    Some(format!("the attribute `{}` of {prefix}{name} is not supported", Escaped(&unknown.name)))
}
