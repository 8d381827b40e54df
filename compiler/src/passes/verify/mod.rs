//! Checking a graph, since nothing else does before XLA: this MLIR does not know the ops.

#[cfg(test)]
mod tests;
mod types;

use zmlc_runtime::Shape;

use super::isolate::{Buffers, in_place};
use crate::{
    error::{Fault, ensure},
    ir::{Block, Function, Graph, Node, Op, ValueId},
};

pub(crate) fn verify(graph: &Graph) -> Result<(), Fault> {
    verify_values(graph)?;
    verify_writes(&graph.main, true)
}

/// Every value has the type that its op gives, and is defined once, before it is used.
pub(super) fn verify_values(graph: &Graph) -> Result<(), Fault> {
    for (index, function) in graph.functions.iter().enumerate() {
        check_block(&function.body, &graph.functions[..index])?;
    }
    let main = &graph.main;
    check_block(main, &graph.functions)?;
    let mut taken = vec![false; main.results.len()];
    for (input, output) in graph.aliases.iter().enumerate() {
        let Some(output) = *output else { continue };
        let pair = main.arguments.get(input).zip(main.results.get(output));
        ensure!(
            pair.is_some_and(|(&old, &new)| main.types[old].same_type(main.types[new]))
                && !std::mem::replace(&mut taken[output], true),
            "result {output} cannot reuse input {input}"
        );
    }
    Ok(())
}

/// `functions` are those that it may call.
fn check_block(block: &Block, functions: &[Function]) -> Result<(), Fault> {
    let mut defined = Defined(vec![false; block.types.len()]);
    block.arguments.iter().chain(&block.captures).try_for_each(|&id| defined.add(id))?;
    for node in &block.nodes {
        let mut check = || {
            node.reads().try_for_each(|id| defined.check(id))?;
            node.results.iter().try_for_each(|&id| defined.add(id))?;
            for region in &node.regions {
                check_block(&region.block, functions)?;
                let (outer, inner) =
                    (block.shapes(&region.captured), region.block.shapes(&region.block.captures));
                ensure!(same_types(&outer, &inner), "a region captures {outer:?} as {inner:?}");
            }
            types::check(block, node, functions)?;
            check_pairs(block, node)
        };
        check().map_err(|fault| blame(node, fault))?;
    }
    block.results.iter().try_for_each(|&id| defined.check(id))
}

/// No kernel can see its own write through another operand.
pub(super) fn verify_writes(block: &Block, is_main: bool) -> Result<(), Fault> {
    let buffers = Buffers::of(block, is_main);
    for node in &block.nodes {
        node.regions.iter().try_for_each(|region| verify_writes(&region.block, false))?;
        if let Some((_, place)) =
            in_place(node).iter().find(|(_, place)| buffers.is_shared(&node.operands, *place))
        {
            let fault =
                format!("operand {place} is overwritten, but may share its buffer with another");
            return Err(blame(node, Fault(fault)));
        }
    }
    Ok(())
}

fn blame(node: &Node, Fault(problem): Fault) -> Fault {
    let op =
        if let Op::Constant(_) = node.op { "Constant".into() } else { format!("{:?}", node.op) };
    Fault(format!("{problem}\n  in {op} at {}", node.location))
}

fn same_types(a: &[&Shape], b: &[&Shape]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.same_type(b))
}

struct Defined(Vec<bool>);

impl Defined {
    fn add(&mut self, id: ValueId) -> Result<(), Fault> {
        ensure!(id < self.0.len(), "value {id} has no type");
        ensure!(!std::mem::replace(&mut self.0[id], true), "value {id} is defined twice");
        Ok(())
    }

    fn check(&self, id: ValueId) -> Result<(), Fault> {
        ensure!(self.0.get(id) == Some(&true), "value {id} is used before it is defined");
        Ok(())
    }
}

/// Each result that is written in place has one operand, of its type and to itself.
fn check_pairs(block: &Block, node: &Node) -> Result<(), Fault> {
    let pairs = if let Op::Custom(call) = &node.op { &call.in_place } else { in_place(node) };
    for (index, &(result, operand)) in pairs.iter().enumerate() {
        let values = node.results.get(result).zip(node.operands.get(operand));
        ensure!(
            values.is_some_and(|(&new, &old)| block.types[new].same_type(block.types[old])),
            "result {result} cannot overwrite operand {operand}"
        );
        ensure!(
            pairs[..index].iter().all(|earlier| earlier.0 != result && earlier.1 != operand),
            "result {result} or operand {operand} is in two in-place pairs"
        );
    }
    if let Op::Kernel(call) = &node.op {
        for place in call.description.buffers.iter().map(|&place| usize::from(place)) {
            let staged = call.description.staging.as_ref().map(|it| it.inputs.len());
            ensure!(
                (1..=staged.unwrap_or(node.operands.len())).contains(&place),
                "there is no buffer {place}"
            );
            ensure!(
                pairs.iter().all(|pair| pair.1 + 1 != place),
                "buffer {place} is read while it is overwritten"
            );
        }
    }
    Ok(())
}
