//! Sequences and optionals inside a graph. Their lengths are known while importing.

use zmlc_compiler::Tensor;
use zmlc_runtime::Array;
use zmlc_runtime::Size;

use super::{Operator, one, slice::parts, values};
use crate::{
    call::{Call, axis},
    fault::{Result, ensure, refuse},
    value::Value,
};

/// The most tensors in a sequence. Each insertion copies it.
const MAX_LENGTH: usize = 1 << 14;

pub(super) const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", "axis new_axis", |n| {
        let parts = items(n, 0)?.iter().map(Value::tensor).collect::<Result<Vec<_>>>()?;
        let axis = n.need::<i64>("axis")? as isize;
        Ok(if n.flag("new_axis")? {
            Tensor::stack(parts, axis, "_")
        } else {
            Tensor::concat(parts, axis)
        })
    }),
    values("Optional", "type", |n| Ok(vec![n.value(0).clone()])),
    values("OptionalGetElement", "", |n| {
        ensure!(n.has(0), "its optional is empty");
        Ok(vec![n.value(0).clone()])
    }),
    values("OptionalHasElement", "", |n| Ok(vec![Value::Known(Array::scalar(n.has(0)))])),
    values("SequenceAt", "", |n| {
        Ok(vec![items(n, 0)?[axis(n.need(1)?, items(n, 0)?.len())?].clone()])
    }),
    values("SequenceConstruct", "", |n| sequence(n.inputs.clone())),
    values("SequenceEmpty", "dtype", |_| sequence(Vec::new())),
    values("SequenceErase", "", |n| {
        let mut items = items(n, 0)?.to_vec();
        items.remove(axis(n.or(1, -1)?, items.len())?);
        sequence(items)
    }),
    values("SequenceInsert", "", |n| {
        let mut items = items(n, 0)?.to_vec();
        let at = n.get::<i64>(2)?.filter(|&at| at != items.len() as i64);
        items.insert(at.map_or(Ok(items.len()), |at| axis(at, items.len()))?, n.value(1).clone());
        sequence(items)
    }),
    values("SequenceLength", "", |n| {
        Ok(vec![Value::Known(Array::scalar(items(n, 0)?.len() as i64))])
    }),
    values("SequenceMap", "body", map),
    values("SplitToSequence", "axis keepdims", split),
];

fn items<'n>(n: &'n Call<'_, '_>, index: usize) -> Result<&'n [Value]> {
    match n.value(index) {
        Value::Sequence(items) => Ok(items),
        _ => refuse!("input {index} must be a sequence"),
    }
}

fn check_length(length: usize) -> Result<()> {
    ensure!(length <= MAX_LENGTH, "a sequence may have {MAX_LENGTH} tensors, not {length}");
    Ok(())
}

fn sequence(items: Vec<Value>) -> Result<Vec<Value>> {
    check_length(items.len())?;
    items.iter().try_for_each(|item| item.shape().map(drop))?;
    Ok(vec![Value::Sequence(items.into())])
}

fn map(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    let (body, length) = (n.graph("body")?, items(n, 0)?.len());
    let mut outputs = vec![Vec::new(); body.outputs.len()];
    for step in 0..length {
        let item = |input: &Value| match input {
            Value::Sequence(items) if items.len() == length => Ok(items[step].clone()),
            Value::Sequence(_) => refuse!("its sequences differ in length"),
            shared => Ok(shared.clone()),
        };
        let results = n.scope.subgraph(body, n.inputs.iter().map(item).collect::<Result<_>>()?)?;
        outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
    }
    Ok(outputs.into_iter().map(sequence).collect::<Result<Vec<_>>>()?.concat())
}

fn split(n: &Call<'_, '_>) -> Result<Vec<Value>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let lengths = if n.shape(1).is_ok_and(|lengths| lengths.rank() > 0) {
        n.need::<Vec<Size>>(1)?
    } else {
        let (size, each) = (x.dim(axis), n.positive(1, Some(1))?);
        check_length(size.div_ceil(each))?;
        (0..size).step_by(each).map(|start| each.min(size - start).into()).collect::<Vec<_>>()
    };
    let drops_axis = !n.has(1) && !n.or("keepdims", true)?;
    let parts = parts(x, axis, &lengths)?
        .into_iter()
        .map(|part| if drops_axis { part.squeeze(axis) } else { part });
    sequence(parts.map(Value::folded).collect())
}
