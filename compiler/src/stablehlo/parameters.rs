//! An imported module takes its weights and inputs in any order, and passes want the weights last.

use zmlc_kernel_abi::{Argument, Derivation, Step};
use zmlc_runtime::{Role, Signature, shape};

use crate::{intern, ir::Graph};

/// The positions of the inputs, and those of the weights.
fn positions(signature: &Signature) -> (Vec<usize>, Vec<usize>) {
    let parameters = signature.parameters();
    (0..parameters.len()).partition(|&at| parameters[at].role != Role::Weight)
}

/// The lifted graph with the signature's weights as its captures, as if it had been traced.
pub(crate) fn with_weights_last(graph: &Graph, signature: &Signature) -> Graph {
    let ((inputs, weights), mut moved) = (positions(signature), graph.clone());
    moved.aliases = inputs.iter().map(|&at| graph.aliases[at]).collect();
    [moved.main.arguments, moved.main.captures] =
        [inputs, weights].map(|part| part.iter().map(|&at| graph.main.arguments[at]).collect());
    moved
}

/// Gives each input its position in the signature again, where the runtime puts it.
pub(crate) fn restore_order(graph: &mut Graph, signature: &Signature) {
    let ((inputs, weights), main) = (positions(signature), &mut graph.main);
    let mut others = std::mem::take(&mut main.captures);
    let count = inputs.last().map_or(0, |last| last + 1).max(inputs.len() + others.len());
    let free: Vec<usize> = (0..count).filter(|at| inputs.binary_search(at).is_err()).collect();

    if let Some(plan) = &mut graph.plan {
        let parameter = |at: usize| weights[at - inputs.len()];
        for step in &mut plan.steps {
            if let Derivation::Weight(at) = &mut step.derivation {
                *at = parameter(*at);
            }
        }
        let mut taken = plan.arguments.split_off(inputs.len());
        for argument in &mut taken {
            if let Argument::Parameter(at) = argument {
                *at = parameter(*at);
            }
        }
        // Where the plan leaves too few weights to stand before an input, one byte fills the gaps.
        if taken.len() < free.len() {
            taken.resize(free.len(), Argument::Derived(plan.steps.len()));
            others.resize_with(free.len(), || main.value(intern::shape(shape![1; u8])));
            let derivation = Derivation::Constant(vec![0]);
            plan.steps.push(Step { derivation, operands: Vec::new(), float: None, sizes: vec![1] });
        }
        plan.arguments = (0..count).map(Argument::Parameter).collect();
        free.iter().zip(taken).for_each(|(&at, argument)| plan.arguments[at] = argument);
    }

    let (mut arguments, mut aliases) = (vec![0; count], vec![None; count]);
    for (index, &at) in inputs.iter().enumerate() {
        (arguments[at], aliases[at]) = (main.arguments[index], graph.aliases[index]);
    }
    free.iter().zip(others).for_each(|(&at, value)| arguments[at] = value);
    (main.arguments, graph.aliases) = (arguments, aliases);
}
