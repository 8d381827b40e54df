//! Constants, shapes and ranges.

use zmlc_compiler::Tensor;
use zmlc_compiler::ops::rules;
use zmlc_runtime::Size;
use zmlc_runtime::{Array, DType, Scalar, Shape, shape};

use super::{
    Operator, one,
    sizes::{dims, shape_of, single, sizes, volume, wide},
    values,
};
use crate::{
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
        let shape = shape_of(value.dtype(), &n.need::<Vec<Size>>(0)?)?;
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
        let sizes = Vec::from_iter(n.shape(0)?.extents());
        let rank = sizes.len() as i64;
        let place = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
        let part =
            sizes.get(place(n.or("start", 0)?)..place(n.or("end", rank)?)).unwrap_or_default();
        Ok(vec![listed(part, shape![part.len(); i64])?])
    }),
    values("Size", "", |n| Ok(vec![listed(&[volume(&sizes(n.input(0)?))], shape![; i64])?])),
];

fn listed(sizes: &[Size], shape: Shape) -> Result<Value> {
    Ok(match sizes.iter().map(|it| it.fixed()).collect::<Option<Vec<_>>>() {
        Some(numbers) => Value::Known(Array::from_scalars(shape, numbers)?),
        None => {
            let each = sizes.iter().map(|&size| Tensor::from_size(size, DType::I64));
            Value::Traced(Tensor::stack(each, 0, "_").reshape(shape.dims()))
        }
    })
}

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
    let [start, end, step] = n.first()?.map(single);
    let dtype = start.dtype();
    let known = |index| n.constant(index).is_some().then(|| n.need::<Scalar>(index)).transpose();
    let count = match [known(0)?, known(1)?, known(2)?] {
        [_, _, Some(step)] if step.to_f64() == 0.0 => refuse!("it has no end"),
        [Some(Scalar::Int(start)), Some(Scalar::Int(end)), Some(Scalar::Int(step))] => Size::from(
            ((end - start + step - step.signum()) / step).clamp(0, i64::MAX.into()) as i64,
        ),
        [Some(start), Some(end), Some(step)] => {
            let count = ((end.to_f64() - start.to_f64()) / step.to_f64()).ceil();
            ensure!(count.is_finite(), "it has no end");
            Size::from(count as usize)
        }
        _ if dtype.is_float() => {
            let count = ((end - start).convert(DType::F64) / step.convert(DType::F64)).ceil();
            rules::extent(count.convert(DType::I64).to_sizes()[0].maximum(0))
        }
        _ => {
            let (span, step) = (n.need::<Size>(1)? - n.need::<Size>(0)?, n.need::<Size>(2)?);
            rules::at_most(1, step.maximum(-step), || "its step is 0".into());
            rules::extent(
                step.choose(span, -span).div_ceil(step.maximum(-step).maximum(1)).maximum(0),
            )
        }
    };
    let (start, step) = if dtype.is_float() { (wide(start), wide(step)) } else { (start, step) };
    Ok((start + Tensor::arange(count, start.dtype()) * step).convert(dtype))
}
