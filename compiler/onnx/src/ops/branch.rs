//! `If`.

use zmlc_compiler::{Tensor, cond, ops::rules};
use zmlc_runtime::Size;

use super::{
    Operator,
    carrier::{Carrier, Failure, rehearse, room_for, tensors, traced, truth},
    sizes::single,
    values,
};
use crate::{
    call::Call,
    fault::{Result, fault},
    value::Value,
};

pub(super) const OPERATORS: &[Operator] = &[values("If", "else_branch then_branch", branch)];

fn branch(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    let (holds, graphs) = (single(n.input(0)?), [n.graph("then_branch")?, n.graph("else_branch")?]);
    let run = |side: usize| n.scope.subgraph(graphs[side], Vec::new());
    if let Some(holds) = truth(n.value(0)) {
        return run(usize::from(!holds));
    }
    let walk = n.scope.walk;
    let (yes, no) = match [0, 1].map(|side| rehearse(n, || run(side).map(|it| tensors(&it)))) {
        [Ok(yes), Ok(no)] => (yes, no),
        [Err(fault), Err(_)] => return Err(fault),
        [Err(fault), _] | [_, Err(fault)] if walk.wants_unrolling.get() && !walk.unrolls => {
            return Err(fault);
        }
        // A branch may fit only the sizes for which it is taken. A call that takes it with others fails.
        [Ok(_), Err(fault)] => return only(holds, &fault.message, || run(0)),
        [Err(fault), Ok(_)] => return only(!holds, &fault.message, || run(1)),
    };
    let varying = |_| n.depends_on_data(&n.node.inputs[0]);
    let (yes, no, mut carrier) = (yes.map_err(varying)?, no.map_err(varying)?, Carrier::default());
    let room = |a: Size, b: Size| {
        let [a, b] = [a, b].map(room_for);
        if [a, b].contains(&rules::limit()) { rules::limit() } else { a.maximum(b) }
    };
    carrier.admit(&yes, &no, room).map_err(|fault| {
        let help = match holds.to_sizes()[0].symbols().iter().any(|it| it.serial > 0) {
 true => n.depends_on_data(&n.node.inputs[0]).message,
 false => "which branch it takes varies with the sizes\n  help: choose ranges that always take the same one".into() };
 fault!("its branches' results {}, and {help}", fault.message)
    })?;
    if walk.rehearses.get() {
        return Ok(traced(carrier.imagined(&yes)));
    }
    let failure = Failure::default();
    let side = |side: usize| {
        failure.or(run(side).and_then(|it| tensors(&it)).map(|it| carrier.packed(it)), Vec::new())
    };
    let results = cond(holds, || side(0), || side(1));
    failure.check().map(|()| traced(carrier.unpacked(results)))
}

/// Runs one branch, and makes the call fail unless this holds.
fn only(
    holds: Tensor,
    problem: &str,
    run: impl FnOnce() -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    rules::at_most(1, holds.to_sizes()[0], || {
        format!("it takes a branch that does not fit: {}", problem.replace('\n', " "))
    });
    run()
}
