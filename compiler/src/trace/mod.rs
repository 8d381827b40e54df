//! Running a model's Rust code once, to record its graph.

pub(crate) mod call;
mod fold;
pub(crate) mod node;
pub(crate) mod site;
pub(crate) mod state;
pub(crate) mod symbolic;
pub(crate) mod taps;
pub(crate) mod turns;
pub(crate) mod weights;

use std::panic::Location;

use zmlc_runtime::{Output, Parameter, Role, Shape, Signature, shapes::Escaped};

pub use self::site::labelled;
use self::{state::Trace, taps::TapState};
use crate::{
    Result, Spec, Tensor, Tree,
    error::{Fault, refuse},
    ir::{Graph, Place},
    passes,
    tensor::Origin,
    tree::rebuild,
};

#[track_caller]
pub(crate) fn record<M: Tree, S: Spec, R: Tree>(
    model: &M,
    forward: impl FnOnce(&M, S::Traced) -> R,
    inputs: S,
    taps: Option<TapState>,
) -> Result<(Graph, Signature)> {
    let location = Location::caller();
    let placeholders = inputs.placeholders();
    let inputs = named(&placeholders, "arg");
    let body = || {
        let (main, outputs) =
            node::region(inputs.iter().map(|(_, input)| input.shape.clone()), |arguments| {
                let outputs = named(
                    &site::as_user(|| forward(model, rebuild(&placeholders, arguments))),
                    "result",
                );
                Ok((outputs.iter().map(|&(_, tensor)| tensor).collect(), outputs))
            })?;
        Ok(Some((main.block, pair_donations(&inputs, &outputs)?, outputs)))
    };
    let ((mut main, aliases, outputs), mut trace) =
        site::record(Trace::new(taps, Tensor::decoded), || {
            site::op_at(location, "trace", &[], |_| None, body)
        })?;
    if trace.has_folded {
        let bodies = trace.functions.iter_mut().map(|function| &mut function.body);
        bodies.chain([&mut main]).for_each(|block| passes::each_block(block, passes::prune));
    }

    let role = |input: Tensor| if is_donated(input) { Role::Donated } else { Role::Input };
    let inputs = inputs
        .into_iter()
        .map(|(name, input)| Parameter::new(name, input.shape.clone(), role(input)));
    let weights = trace.weights.parameters(&model.tensors());
    let outputs = outputs.into_iter().map(|(name, output)| Output::new(name, output.shape.clone()));
    let signature = Signature::new(inputs.chain(weights).collect(), outputs.collect())?
        .with_custom_ops(trace.custom_ops);
    Ok((
        Graph {
            step_tokens: None,
            main,
            aliases,
            functions: trace.functions,
            plan: None,
            deriving: Default::default(),
            products: Default::default(),
            ranges: Default::default(),
            location: Place::Line(location),
        },
        signature,
    ))
}

/// The ops of `body`, all at `place`, for a pass to put into another graph.
pub(crate) fn graph_of(
    inputs: Vec<Shape>,
    place: Place,
    body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
) -> Result<Graph> {
    let (mut graph, _) = record(&(), |(), given| body(&given), inputs, None)?;
    graph.main.nodes.iter_mut().for_each(|node| node.location = place);
    Ok(graph)
}

/// Gives names to the tensors that have only a position at the top of the tree.
fn named(tree: &impl Tree, stem: &str) -> Vec<(String, Tensor)> {
    let name = |path: String| match path.chars().next() {
        None => format!("{stem}0"),
        Some('0'..='9') => format!("{stem}{path}"),
        Some(_) => path,
    };
    tree.named_tensors().into_iter().map(|(path, tensor)| (name(path), tensor)).collect()
}

fn is_donated(input: Tensor) -> bool {
    matches!(input.origin, Origin::Placeholder { donated: true })
}

/// For each input, the output that reuses its memory. A cache comes back under the names that it
/// went in with, so the longest shared ending of the paths decides; then order does.
fn pair_donations(
    inputs: &[(String, Tensor)],
    outputs: &[(String, Tensor)],
) -> Result<Vec<Option<usize>>, Fault> {
    let mut candidates = Vec::new();
    for (i, (input_name, input)) in
        inputs.iter().enumerate().filter(|(_, (_, input))| is_donated(*input))
    {
        for (o, (name, _)) in outputs
            .iter()
            .enumerate()
            .filter(|(_, (_, output))| output.shape.same_type(input.shape))
        {
            let shared =
                input_name.rsplit('.').zip(name.rsplit('.')).take_while(|(a, b)| a == b).count();
            candidates.push((std::cmp::Reverse(shared), i, o));
        }
    }
    candidates.sort_unstable();
    let (mut pairs, mut taken) = (vec![None; inputs.len()], vec![false; outputs.len()]);
    for (_, i, o) in candidates {
        if pairs[i].is_none() && !std::mem::replace(&mut taken[o], true) {
            pairs[i] = Some(o);
        }
    }
    if let Some(((name, input), _)) =
        inputs.iter().zip(&pairs).find(|((_, input), pair)| is_donated(*input) && pair.is_none())
    {
        refuse!(
            "`{}` is donated, but no result of type {input} is left to reuse it\nreturn its new value, or do not donate it",
            Escaped(name)
        );
    }
    Ok(pairs)
}
