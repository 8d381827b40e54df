//! Constants, shapes and ranges.

use zmlc_compiler::Tensor;
use zmlc_runtime::{Array, DType, Scalar, Shape, shape};

use super::{
    Operator, one,
    sizes::{dims, single, wide},
    values,
};
use crate::{
    arrays,
    call::Call,
    fault::{Result, ensure, refuse},
    value::Value,
};

pub(super) const OPERATORS: &[Operator] = &[
    values("Constant", "value sparse_value value_float value_floats value_int value_ints", |n| {
        Ok(vec![constant(n)?])
    }),
    one("ConstantOfShape", "value", |n| {
        let value = match n.attribute("value").and_then(|attribute| attribute.tensor.as_ref()) {
            Some(tensor) => n.scope.walk.arrays.borrow_mut().dense(tensor)?,
            None => Array::scalar(0f32),
        };
        let shape = arrays::shape(&n.need::<Vec<i64>>(0)?, value.dtype())?;
        Ok(single(Tensor::constant(&value)).broadcast_to(&shape))
    }),
    one("EyeLike", "dtype k", |n| {
        let x = n.input(0)?;
        let shape = Shape::new(DType::I64, dims::<2>(x)?);
        let offset = Tensor::iota(shape.clone(), 1) - Tensor::iota(shape, 0);
        Ok(offset.eq(n.or("k", 0i64)?).convert(n.or("dtype", x.dtype())?))
    }),
    one("Range", "stash_type", range),
    values("Shape", "start end", |n| {
        let sizes = Vec::from_iter(n.shape(0)?.sizes());
        let rank = sizes.len() as i64;
        let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
        let part =
            sizes.get(place(n.or("start", 0)?)..place(n.or("end", rank)?)).unwrap_or_default();
        Ok(vec![Value::Known(Array::from_scalars(shape![part.len(); i64], part.iter().copied())?)])
    }),
    values("Size", "", |n| Ok(vec![Value::Known(Array::scalar(n.shape(0)?.len() as i64))])),
];

fn constant(n: &Call<'_, '_>) -> Result<Value> {
    let (&[(key, attribute)], [name]) = (&n.attributes[..], &n.node.outputs[..]) else {
        refuse!("it must have one value and one output")
    };
    let list = |shape: Shape, name| Ok(Array::from_scalars(shape, n.need::<Vec<Scalar>>(name)?)?);
    n.scope.walk.arrays.borrow_mut().value(attribute, name, |arrays| {
        match (key, &attribute.tensor, &attribute.sparse_tensor) {
            (_, Some(tensor), _) => arrays.dense(tensor),
            (_, _, Some(sparse)) => arrays.sparse(sparse),
            ("value_float", ..) => list(shape![; f32], "value_float"),
            ("value_int", ..) => list(shape![; i64], "value_int"),
            ("value_floats", ..) => list(shape![attribute.floats.len(); f32], "value_floats"),
            ("value_ints", ..) => list(shape![attribute.ints.len(); i64], "value_ints"),
            _ => refuse!("it has no value"),
        }
    })
}

fn range(n: &Call<'_, '_>) -> Result<Tensor> {
    let ([start, _, step], bounds): ([Tensor; 3], [Scalar; 3]) =
        (n.first()?, [n.need(0)?, n.need(1)?, n.need(2)?]);
    let (start, step, dtype) = (single(start), single(step), start.dtype());
    let count = match bounds {
        [Scalar::Int(start), Scalar::Int(end), Scalar::Int(step)] if step != 0 => {
            (end - start + step - step.signum()) as f64 / step as f64
        }
        [start, end, step] => ((end.to_f64() - start.to_f64()) / step.to_f64()).ceil(),
    };
    ensure!(count.is_finite(), "it has no end");
    let (start, step) = if dtype.is_float() { (wide(start), wide(step)) } else { (start, step) };
    Ok((start + Tensor::arange(count as usize, start.dtype()) * step).convert(dtype))
}
