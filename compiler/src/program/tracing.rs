//! Making a [`Program`] of Rust code.

use std::sync::OnceLock;

use zmlc_runtime::{Array, Platform, Signature};

use super::Program;
use crate::{
    Result, Spec, Tensor, Tree,
    ir::Graph,
    trace::{record, taps::TapState},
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
    record(model, forward, inputs, None).map(traced)
}

/// [`trace`] with [`Tensor::tap`] switched on. The program needs a [`Taps`](zmlc_runtime::custom::Taps) bound to it.
#[track_caller]
pub fn trace_with_taps<M: Tree, S: Spec, R: Tree>(
    model: &M,
    forward: impl FnOnce(&M, S::Traced) -> R,
    inputs: S,
) -> Result<Program> {
    record(model, forward, inputs, Some(TapState::new(model))).map(traced)
}

/// [`trace`] for a function that has no model.
#[track_caller]
pub fn trace_fn<S: Spec, R: Tree>(
    function: impl FnOnce(S::Traced) -> R,
    inputs: S,
) -> Result<Program> {
    trace(&(), |(), inputs| function(inputs), inputs)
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

fn traced((graph, signature): (Graph, Signature)) -> Program {
    Program::traced(graph.into(), signature)
}
