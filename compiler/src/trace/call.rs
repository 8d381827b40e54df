//! Sub-module calls, and the sharing of one function among identical ones.

use std::cell::Cell;

use super::state::{self, Trace};
use crate::{
    Tree,
    graph::{Block, Function, Kind},
    tree::rebuild,
};

#[track_caller]
pub(crate) fn call<M, A: Tree, R: Tree>(
    module: &M,
    forward: impl FnOnce(&M, A) -> R,
    args: A,
) -> R {
    // Only `forward` can make an `R`, so it runs exactly once even if the trace has failed.
    let (forward, returned) = (Cell::new(Some(forward)), Cell::new(None));
    let run = |args: A| forward.take().map(|forward| forward(module, args));
    let inputs = args.tensors();
    let record = || {
        let (region, shapes) =
            state::region(inputs.iter().map(|input| input.shape.clone()), |arguments| {
                let result = state::as_user(|| run(rebuild(&args, arguments)));
                let tensors = result.tensors();
                returned.set(result);
                let shapes = tensors.iter().map(|tensor| tensor.shape.clone()).collect();
                Ok((tensors, shapes))
            })?;
        state::with(|trace| {
            let mut operands = trace.resolve_all(&inputs)?;
            operands.extend(region.captured);
            let function = trace.share(std::any::type_name::<M>(), region.block);
            trace.push(Kind::Call { function }, operands, shapes)
        })
    };
    let outputs = state::op_or("call", &inputs, |_| Vec::new(), record);
    let result =
        returned.take().or_else(|| run(args)).expect("`forward` ran in one of the two places");
    rebuild(&result, outputs)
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
        self.functions.push(Function { name: format!("{plain}_{index}"), body: body.clone() });
        self.function_index.insert(body, index);
        index
    }
}
