//! Running a model's Rust code once, to record a [`Program`].

pub(crate) mod call;
mod fold;
pub(crate) mod node;
pub(crate) mod site;
pub(crate) mod state;
pub(crate) mod symbolic;
pub(crate) mod taps;
pub(crate) mod turns;
pub(crate) mod weights;

use std::{panic::Location, sync::OnceLock};

use zmlc_runtime::{Array, Output, Parameter, Platform, Role, Shape, Signature, shapes::Escaped};

pub use self::site::labelled;
use self::{state::Trace, taps::TapState};
use crate::{
    Program, Result, Spec, Tensor, Tree,
    error::{Fault, refuse},
    ir::{Graph, Place},
    passes,
    tensor::Origin,
    tree::rebuild,
};

/// Records what `forward` does with `model` and inputs of the given shapes. It needs no plugin.
///
/// Several inputs are one tuple or struct; see [`Spec`]. In the program's signature, a tuple's items
/// are `arg0`, `arg1`, ... and `result0`, `result1`, ..., and a struct's fields keep their names.
/// The weights that `forward` uses become parameters too, never constants.
///
/// ```
/// use zmlc_compiler::prelude::*;
///
/// #[derive(Module)]
/// struct Scale { #[axes(d)] weight: Tensor }
///
/// let weights = Weights::from_arrays([("weight", Array::new(shape![2; f32], &[2.0f32, 3.0])?)]);
/// let model = Scale::from_weights(&weights)?;
/// let program = trace(&model, |model, (x, y)| x * model.weight + y, (shape![d = 2; f32], shape![; f32]))?;
///
/// let platform = Platform::auto()?;
/// let run = program.compile(&platform)?.bind(&platform.upload(&weights)?)?;
/// let x = Array::new(shape![2; f32], &[10.0f32, 100.0])?;
/// assert_eq!(run.call((&x, 1.0f32))?.to_vec::<f32>()?, [21.0, 301.0]);
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
#[track_caller]
pub fn trace<M: Tree, S: Spec, R: Tree>(
    model: &M,
    forward: impl FnOnce(&M, S::Traced) -> R,
    inputs: S,
) -> Result<Program> {
    record(model, forward, inputs, None)
}

/// [`trace`] with [`Tensor::tap`] switched on. The program needs a [`Taps`](zmlc_runtime::custom::Taps) bound to it.
#[track_caller]
pub fn trace_with_taps<M: Tree, S: Spec, R: Tree>(
    model: &M,
    forward: impl FnOnce(&M, S::Traced) -> R,
    inputs: S,
) -> Result<Program> {
    record(model, forward, inputs, Some(TapState::new(model)))
}

#[track_caller]
fn record<M: Tree, S: Spec, R: Tree>(
    model: &M,
    forward: impl FnOnce(&M, S::Traced) -> R,
    inputs: S,
    taps: Option<TapState>,
) -> Result<Program> {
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
    Ok(Program::traced(
        Graph {
            main,
            aliases,
            functions: trace.functions,
            plan: None,
            products: Default::default(),
            ranges: Default::default(),
            location: Place::Line(location),
        }
        .into(),
        signature,
    ))
}

/// [`trace`] for a function that has no model.
#[track_caller]
pub fn trace_fn<S: Spec, R: Tree>(
    function: impl FnOnce(S::Traced) -> R,
    inputs: S,
) -> Result<Program> {
    trace(&(), |(), inputs| function(inputs), inputs)
}

/// The ops of `body`, all at `place`, for a pass to put into another graph.
pub(crate) fn graph_of(
    inputs: Vec<Shape>,
    place: Place,
    body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
) -> Result<Graph> {
    let mut graph = trace_fn(|given| body(&given), inputs)?.graph().clone();
    graph.main.nodes.iter_mut().for_each(|node| node.location = place);
    Ok(graph)
}

/// Traces, compiles and runs a function of no inputs on the CPU: a quick way to try an op.
///
/// ```
/// use zmlc_compiler::prelude::*;
///
/// assert_eq!(eval(|| Tensor::new([1, 2, 3]) * 2)?.to_vec::<i32>()?, [2, 4, 6]);
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
#[track_caller]
pub fn eval(function: impl FnOnce() -> Tensor) -> Result<Array> {
    static CPU: OnceLock<Platform> = OnceLock::new();

    let program = trace_fn(|()| function(), ())?;
    let platform = CPU.get().cloned().map_or_else(Platform::cpu, Ok)?;
    Ok(program.compile(CPU.get_or_init(|| platform))?.call(())?.to_array()?)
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
