//! `Loop` and `Scan`.

use zmlc_compiler::{Tensor, ops::rules, scan, while_loop};
use zmlc_runtime::{Array, DType, Size};

use super::{
    Operator,
    carrier::{Carrier, Failure, opaque, rehearse, tensors, traced, truth},
    sizes::single,
    sliding::per_axis,
    values,
};
use crate::{
    call::{Call, axis},
    fault::{Result, ensure, fault},
    proto::Graph,
    value::Value,
};

pub(super) const OPERATORS: &[Operator] = &[
    values("Loop", "body", repeat),
    values(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        |n| if n.version() < 9 { scan_batch(n) } else { scan_once(n, &n.all()?).map(traced) },
    ),
];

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
    let unroll = || unrolled(n, body, state.to_vec());
    if state.iter().any(|value| value.shape().is_err())
        || walk.unrolls && is_countable && rehearse(n, unroll).is_ok()
    {
        return unroll();
    }
    // Unrolling may keep the shapes fixed, so it is tried before they are let vary.
    let may_vary = walk.unrolls || !is_countable;
    let results = rolled(n, body, tensors(state)?, may_vary);
    walk.wants_unrolling.update(|wants| wants || is_countable && results.is_err());
    results.map(traced)
}

fn rolled<'m>(
    n: &Call<'_, 'm>,
    body: &'m Graph,
    first: Vec<Tensor>,
    may_vary: bool,
) -> Result<Vec<Tensor>> {
    let mut carrier = Carrier::default();
    // The state before and after one turn, whether that may end the loop, and its outputs.
    let sample = |carrier: &Carrier| {
        rehearse(n, || {
            let before = carrier.imagined(&first);
            let turn = turn(
                n,
                body,
                Value::Traced(opaque(DType::I64, Vec::new())),
                &traced(before.clone()),
            )?;
            Ok((
                before,
                tensors(&turn.state)?,
                truth(&turn.goes_on) != Some(true),
                tensors(&turn.outputs)?,
            ))
        })
    };
    let (ends_early, items) = loop {
        let (before, next, ends_early, items) = sample(&carrier)?;
        if !carrier
            .admit(&before, &next, |_, _| rules::limit())
            .map_err(|it| fault!("before and after a turn, its states {}", it.message))?
        {
            break (ends_early, items);
        }
    };
    ensure!(may_vary || carrier.is_empty() && (items.is_empty() || !ends_early), "its shapes vary");
    let holds = n.optional(1)?.map_or(Tensor::new(true), single);
    let most = n.optional(0)?.map_or(Tensor::new(i64::MAX), single);
    let is_counted = !ends_early && truth(n.value(1)).is_some() && n.has(0);
    let room = match items.is_empty() {
        true => Size::from(0),
        false if truth(n.value(1)) == Some(false) => 0.into(),
        false if is_counted => rules::extent(n.need::<Size>(0)?.maximum(0)),
        false => n.or(0, rules::limit())?.maximum(0),
    };
    let room =
        if is_counted || room.most() < rules::limit().most() { room } else { rules::limit() };
    // One turn past the limit shows that it is too low.
    let most = if room == rules::limit() { most.minimum(room + 1) } else { most };
    // A size that the body computes is a new one each time that it is traced.
    let is_steady = items.iter().all(|it| !it.shape().varies())
        || sample(&carrier)?.3.iter().zip(&items).all(|(a, b)| a.shape() == b.shape());
    ensure!(
        is_steady,
        "the size of its outputs {items:?} varies from turn to turn, which is not supported"
    );
    if n.scope.walk.rehearses.get() {
        let count = if is_counted || items.is_empty() {
            room
        } else {
            opaque(DType::I64, Vec::new()).counted(room)
        };
        let stacks = items.iter().map(|it| {
            opaque(it.dtype(), [count].into_iter().chain(it.shape().extents()).collect())
        });
        return Ok(carrier.imagined(&first).into_iter().chain(stacks).collect());
    }
    let stacks = items
        .iter()
        .map(|it| Tensor::zeros(it.shape().clone()).expand(0, room.maximum(1)))
        .collect();
    let failure = Failure::default();
    let advance = |(step, holds, state, stacks): (Tensor, Tensor, Vec<Tensor>, Vec<Tensor>)| {
        let next = turn(n, body, Value::Traced(step), &traced(carrier.unpacked(state.clone())))
            .and_then(|turn| {
                let holds = if truth(&turn.goes_on) == Some(true) {
                    holds
                } else {
                    single(turn.goes_on.tensor()?)
                };
                let written = stacks
                    .iter()
                    .zip(tensors(&turn.outputs)?)
                    .map(|(stack, item)| stack.dynamic_update(item.unsqueeze(0), [(0, step)]));
                Ok((step + 1, holds, carrier.packed(tensors(&turn.state)?), written.collect()))
            });
        failure.or(next, (step, holds, state, stacks))
    };
    let start = (Tensor::new(0i64), holds, carrier.packed(first), stacks);
    let (steps, _, last, stacks) =
        while_loop(start, |(step, holds, ..)| holds & step.lt(most), advance);
    failure.check()?;
    let count = if is_counted || stacks.is_empty() { room } else { steps.counted(room) };
    Ok(carrier
        .unpacked(last)
        .into_iter()
        .chain(stacks.into_iter().map(|it| it.slice(0, ..count)))
        .collect())
}

fn next_state(turn: &Turn, before: &[Tensor]) -> Result<Vec<Tensor>> {
    let state = tensors(&turn.state)?;
    ensure!(
        state
            .iter()
            .zip(before)
            .all(|(a, b)| a.shape() == b.shape() || a.shape().varies() || b.shape().varies()),
        "its body changes the shapes of its state from {before:?} to {state:?}"
    );
    Ok(state)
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
