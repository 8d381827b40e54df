//! Branches and loops.

use std::cell::RefCell;

use zmlc_compiler::{Tensor, cond, scan, while_loop};
use zmlc_runtime::{Array, DType};

use super::{Operator, sizes::single, sliding::per_axis, values};
use crate::{
    call::{Call, axis},
    fault::{Fault, Result, ensure},
    proto::Graph,
    value::Value,
};

pub(super) const OPERATORS: &[Operator] = &[
    values("If", "else_branch then_branch", branch),
    values("Loop", "body", repeat),
    values(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        |n| if n.version() < 9 { scan_batch(n) } else { scan_once(n, &n.all()?).map(traced) },
    ),
];

/// Keeps the first failure inside a traced closure, which cannot return one.
#[derive(Default)]
struct Failure(RefCell<Option<Fault>>);

impl Failure {
    fn or<T>(&self, result: Result<T>, stand_in: T) -> T {
        result.map_err(|fault| _ = self.0.borrow_mut().get_or_insert(fault)).unwrap_or(stand_in)
    }

    fn check(self) -> Result<()> {
        self.0.into_inner().map_or(Ok(()), Err)
    }
}

fn tensors(values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().map(Value::tensor).collect()
}

fn traced(tensors: Vec<Tensor>) -> Vec<Value> {
    tensors.into_iter().map(Value::Traced).collect()
}

/// A condition's value, if it is known now. One that was left out holds.
fn truth(value: &Value) -> Option<bool> {
    match value {
        Value::Known(array) => array.item().ok(),
        Value::Nothing => Some(true),
        _ => None,
    }
}

fn same_shapes(a: &[Tensor], b: &[Tensor]) -> bool {
    a.iter().map(|it| it.shape()).eq(b.iter().map(|it| it.shape()))
}

fn branch(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    let (holds, [yes, no]) =
        (single(n.input(0)?), [n.graph("then_branch")?, n.graph("else_branch")?]);
    if let Some(holds) = truth(n.value(0)) {
        return n.scope.subgraph(if holds { yes } else { no }, Vec::new());
    }
    let (failure, first) = (Failure::default(), RefCell::new(Vec::new()));
    let varying = || n.depends_on_data(&n.node.inputs[0]);
    let run = |graph| tensors(&n.scope.subgraph(graph, Vec::new())?).map_err(|_| varying());
    let on_true = || {
        first.replace(failure.or(run(yes), Vec::new()));
        first.borrow().clone()
    };
    let on_false = || {
        let checked = run(no).and_then(|results| match same_shapes(&results, &first.borrow()) {
            true => Ok(results),
            false => Err(varying()),
        });
        failure.or(
            checked,
            first.borrow().iter().map(|it| Tensor::zeros(it.shape().clone())).collect(),
        )
    };
    let results = cond(holds, on_true, on_false);
    failure.check().map(|()| traced(results))
}

/// What one turn of a `Loop` gives.
struct Turn {
    goes_on: Value,
    state: Vec<Value>,
    outputs: Vec<Value>,
}

fn turn<'m>(n: &Call<'_, 'm>, body: &'m Graph, step: Value, state: &[Value]) -> Result<Turn> {
    // The body runs only while the condition holds.
    let arguments = [&[step, Value::Known(Array::scalar(true))], state].concat();
    let mut results = n.scope.subgraph(body, arguments)?;
    let (outputs, state) = (results.split_off(1 + state.len()), results.split_off(1));
    // Without a condition of its own, a loop ignores its body's.
    Ok(Turn {
        goes_on: if n.has(1) || !n.has(0) { results.remove(0) } else { Value::Nothing },
        state,
        outputs,
    })
}

fn repeat(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    let (body, state) = (n.graph("body")?, n.inputs.get(2..).unwrap_or_default());
    ensure!(body.outputs.len() > state.len(), "its body has too few outputs");
    let walk = n.scope.walk;
    let is_countable = truth(n.value(1)).is_some() && (!n.has(0) || n.constant(0).is_some());
    if state.iter().any(|value| value.shape().is_err()) || walk.unrolls && is_countable {
        return unrolled(n, body, state.to_vec());
    }
    let has_outputs = body.outputs.len() > 1 + state.len();
    let results = if has_outputs {
        counted(n, body, tensors(state)?)
    } else {
        conditional(n, body, tensors(state)?)
    };
    walk.wants_unrolling.update(|wants| wants || is_countable && results.is_err());
    results.map(traced)
}

fn next_state(turn: &Turn, before: &[Tensor]) -> Result<Vec<Tensor>> {
    let state = tensors(&turn.state)?;
    ensure!(
        same_shapes(&state, before),
        "its body changes the shapes of its state from {before:?} to {state:?}"
    );
    Ok(state)
}

/// A loop that gives only its last state may end whenever it likes.
fn conditional<'m>(n: &Call<'_, 'm>, body: &'m Graph, state: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let (limit, failure) =
        (n.optional(0)?.map_or(Tensor::new(i64::MAX), single), Failure::default());
    let holds = n.optional(1)?.map_or(Tensor::new(true), single);
    let advance = |(step, holds, state): (Tensor, Tensor, Vec<Tensor>)| {
        let next = turn(n, body, Value::Traced(step), &traced(state.clone())).and_then(|turn| {
            let holds = if truth(&turn.goes_on) == Some(true) {
                holds
            } else {
                single(turn.goes_on.tensor()?)
            };
            Ok((step + 1, holds, next_state(&turn, &state)?))
        });
        failure.or(next, (step, holds, state))
    };
    let last = while_loop(
        (Tensor::new(0i64), holds, state),
        |(step, holds, _)| holds & step.lt(limit),
        advance,
    );
    failure.check().map(|()| last.2)
}

/// One that stacks outputs must have a length that is known now.
fn counted<'m>(n: &Call<'_, 'm>, body: &'m Graph, state: Vec<Tensor>) -> Result<Vec<Tensor>> {
    ensure!(n.has(0), "its outputs' length depends on the data, since it has no trip count");
    let (count, failure) =
        (if n.or(1, true)? { n.need::<i64>(0)?.max(0) } else { 0 }, Failure::default());
    let advance = |state: Vec<Tensor>, &step: &Tensor| {
        let next = turn(n, body, Value::Traced(step), &traced(state.clone())).and_then(|turn| {
            ensure!(
                truth(&turn.goes_on) == Some(true),
                "its outputs' length depends on the data, since its body may end it"
            );
            Ok((next_state(&turn, &state)?, tensors(&turn.outputs)?))
        });
        failure.or(next, (state, Vec::new()))
    };
    let (last, outputs) = scan(state, &Tensor::arange(count as usize, DType::I64), 0, advance);
    failure.check().map(|()| [last, outputs].concat())
}

/// Traces the body once for each step, whose number it may then compute shapes from.
fn unrolled<'m>(n: &Call<'_, 'm>, body: &'m Graph, mut state: Vec<Value>) -> Result<Vec<Value>> {
    let (mut holds, mut stacks) =
        (n.or(1, true)?, vec![Vec::new(); body.outputs.len() - 1 - state.len()]);
    for step in 0..n.or(0, i64::MAX)? {
        if !holds {
            break;
        }
        let turn = turn(n, body, Value::Known(Array::scalar(step)), &state)?;
        ensure!(
            truth(&turn.goes_on).is_some(),
            "its shapes depend on the data, since its body may end it"
        );
        stacks
            .iter_mut()
            .zip(tensors(&turn.outputs)?)
            .for_each(|(stack, output)| stack.push(output));
        (holds, state) = (truth(&turn.goes_on) == Some(true), turn.state);
    }
    state.extend(stacks.into_iter().map(|stack| Value::folded(Tensor::stack(stack, 0, "_"))));
    Ok(state)
}

fn scan_once(n: &Call<'_, '_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (body, count) = (n.graph("body")?, n.positive("num_scan_inputs", None)?);
    ensure!(
        count <= inputs.len() && inputs.len() - count <= body.outputs.len(),
        "it has too few inputs, or its body too few outputs"
    );
    let (state, items) = inputs.split_at(inputs.len() - count);
    // Each tensor with its axis, and whether that runs backwards.
    let arranged = |tensors: &[Tensor], axes, directions| {
        let (axes, directions) =
            (n.or(axes, vec![0i64; tensors.len()])?, per_axis(n, directions, tensors.len(), 0)?);
        ensure!(
            axes.len() == tensors.len(),
            "it lists {} axes for {} tensors",
            axes.len(),
            tensors.len()
        );
        let all = tensors.iter().zip(axes).zip(directions);
        all.map(|((&x, at), direction)| Ok((x, axis(at, x.rank())?, direction == 1)))
            .collect::<Result<Vec<_>>>()
    };
    let turned = |x: Tensor, is_backwards| if is_backwards { x.reverse(0) } else { x };
    let items = arranged(
        items,
        "scan_input_axes",
        if n.version() < 9 { "directions" } else { "scan_input_directions" },
    )?;
    let items = Vec::from_iter(
        items.into_iter().map(|(x, axis, is_backwards)| turned(x.move_axis(axis, 0), is_backwards)),
    );
    let failure = Failure::default();
    let advance = |state: Vec<Tensor>, slices: &Vec<Tensor>| {
        let next = n.scope.subgraph(body, traced([&state[..], slices].concat())).and_then(
            |mut results| {
                let turn = Turn {
                    goes_on: Value::Nothing,
                    outputs: results.split_off(state.len()),
                    state: results,
                };
                Ok((next_state(&turn, &state)?, tensors(&turn.outputs)?))
            },
        );
        failure.or(next, (state, Vec::new()))
    };
    let (mut results, stacks) = scan(state.to_vec(), &items, 0, advance);
    failure.check()?;
    let stacks = arranged(&stacks, "scan_output_axes", "scan_output_directions")?.into_iter();
    results
        .extend(stacks.map(|(x, axis, is_backwards)| turned(x, is_backwards).move_axis(0, axis)));
    Ok(results)
}

/// In opset 8 everything has a batch axis.
fn scan_batch(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    n.without(&[(0, "sequence_lens")])?;
    let (inputs, failure) = (tensors(n.inputs.get(1..).unwrap_or_default())?, Failure::default());
    let ((), results) =
        scan((), &inputs, 0, |(), rows| ((), failure.or(scan_once(n, rows), Vec::new())));
    failure.check().map(|()| traced(results))
}
