//! Tracing user code as a function, and sharing one function among identical ones.

use std::cell::Cell;

use zmlc_runtime::Shape;

use super::{
    node::{emit, region},
    site::{as_user, op_or},
    state::{self, Trace},
    taps,
};
use crate::{
    Tensor, Tree,
    error::Fault,
    ir::{Block, Function, Op},
    tree::rebuild,
};

/// A user's closure whose result an op must return. Only the closure can make an `R`, so it runs
/// exactly once, even if the trace has already failed.
pub(crate) struct Once<F, R> {
    closure: Cell<Option<F>>,
    result: Cell<Option<R>>,
}

impl<F, R: Tree> Once<F, R> {
    pub fn new(closure: F) -> Self {
        Once { closure: Cell::new(Some(closure)), result: Cell::new(None) }
    }

    /// Keeps the result, and gives its tensors.
    pub fn run(&self, invoke: impl FnOnce(F) -> R) -> Vec<Tensor> {
        let result = self.closure.take().map(|closure| as_user(|| invoke(closure)));
        let tensors = result.tensors();
        self.result.set(result);
        tensors
    }

    /// The kept result, with its tensors replaced by `tensors` as far as they go.
    pub fn finish(self, invoke: impl FnOnce(F) -> R, tensors: Vec<Tensor>) -> R {
        let result = self.result.take().or_else(|| self.closure.take().map(invoke));
        rebuild(&result.expect("the closure either ran or is still here"), tensors)
    }
}

/// A recorded function, with the outer values that it uses.
pub(crate) struct Callee {
    function: usize,
    captured: Vec<Tensor>,
    pub arguments: usize,
    pub results: Vec<Shape>,
}

impl Callee {
    /// `name` is a type's path, of which the function gets the last segment.
    pub fn record(
        name: &str,
        arguments: Vec<Shape>,
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>, Fault>,
    ) -> Result<Callee, Fault> {
        let (region, results) = region(arguments, |arguments| {
            let tensors = body(arguments)?;
            let shapes = shapes(&tensors);
            Ok((tensors, shapes))
        })?;
        state::with(|trace| {
            Ok(Callee {
                captured: trace.captured(&region)?,
                arguments: region.block.arguments.len(),
                function: trace.share(name, region.block),
                results,
            })
        })
    }

    pub fn call(&self, arguments: &[Tensor]) -> Result<Vec<Tensor>, Fault> {
        let operands = [arguments, &self.captured].concat();
        emit(Op::Call { function: self.function }, &operands).results(self.results.clone())
    }
}

pub(crate) fn shapes(tensors: &[Tensor]) -> Vec<Shape> {
    tensors.iter().map(|tensor| tensor.shape.clone()).collect()
}

#[track_caller]
pub(crate) fn call<M, A: Tree, R: Tree>(
    module: &M,
    forward: impl FnOnce(&M, A) -> R,
    args: A,
) -> R {
    let (forward, inputs, _scope) = (Once::new(forward), args.tensors(), taps::enter(module));
    let body = |arguments| Ok(forward.run(|forward| forward(module, rebuild(&args, arguments))));
    let record =
        || Callee::record(std::any::type_name::<M>(), shapes(&inputs), body)?.call(&inputs);
    let outputs = op_or("call", &inputs, |_| Vec::new(), record);
    forward.finish(|forward| forward(module, args), outputs)
}

impl Trace {
    fn share(&mut self, type_name: &str, body: Block) -> usize {
        if let Some(&known) = self.function_index.get(&body) {
            return known;
        }
        let plain = type_name
            .split('<')
            .next()
            .and_then(|path| path.rsplit("::").next())
            .unwrap_or_default();
        let plain: String = plain.chars().filter(char::is_ascii_alphanumeric).collect();
        let index = self.functions.len();
        self.functions.push(Function {
            name: format!("{plain}_{index}"),
            body: body.clone(),
            apart: false,
        });
        self.function_index.insert(body, index);
        index
    }
}
