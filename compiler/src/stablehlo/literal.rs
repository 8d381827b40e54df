//! HLO's types and constants.

use zmlc_runtime::{Array, DType, Shape, internal::ffi::dtype_from_xla};

use super::proto::{Literal, Type, list};
use crate::{
    error::{Fault, ensure, refuse},
    ir::{Op, ValueId},
    passes::Builder,
};

/// That of an array.
pub(super) fn shape(ty: &Type) -> Result<Shape, Fault> {
    let Some(dtype) = dtype_from_xla(ty.element) else {
        refuse!("zmlc has no dtype for XLA's type {}", ty.element);
    };
    ensure!(!ty.dynamic.contains(&true), "its shape is dynamic");
    let shape = Shape::new(dtype, list(&ty.sizes));
    shape.validate()?;
    Ok(shape)
}

fn array(literal: &Literal) -> Result<Array, Fault> {
    ensure!(literal.shape.is_row_major(), "it is not row-major");
    let shape = shape(&literal.shape)?;
    let bytes = match shape.dtype() {
        DType::I32 => return Ok(Array::new(shape, &literal.i32s)?),
        DType::I64 => return Ok(Array::new(shape, &literal.i64s)?),
        DType::U32 => return Ok(Array::new(shape, &literal.u32s)?),
        DType::U64 => return Ok(Array::new(shape, &literal.u64s)?),
        DType::Bool => &literal.bools,
        DType::I4 => &literal.i4s,
        DType::I8 => &literal.i8s,
        DType::I16 => &literal.i16s,
        DType::U4 => &literal.u4s,
        DType::U8 => &literal.u8s,
        DType::U16 => &literal.u16s,
        DType::F8E4M3FN => &literal.f8e4m3fns,
        DType::F8E5M2 => &literal.f8e5m2s,
        DType::F16 => &literal.f16s,
        DType::BF16 => &literal.bf16s,
        DType::F32 => &literal.f32s,
        DType::F64 => &literal.f64s,
        DType::Complex64 => &literal.c64s,
        DType::Complex128 => &literal.c128s,
        other => refuse!("zmlc cannot read a constant of {other}"),
    };
    Ok(Array::from_bytes(shape, bytes.clone())?)
}

/// It is spelled as a trace would spell it. Equal elements become a broadcast of one.
pub(super) fn constant(build: &mut Builder<'_>, literal: &Literal) -> Result<ValueId, Fault> {
    let array = array(literal)?;
    let (dtype, sizes) = (array.dtype(), Vec::from_iter(array.shape().sizes()));
    // MLIR's versions disagree on how elements narrower than a byte are packed in text.
    let stored = if dtype.bits() < 8 { DType::I8 } else { dtype };
    let (bytes, size) = (array.bytes(), dtype.size());
    let array = match bytes.len().checked_sub(size) {
        None => Array::zeros(Shape::scalar(stored)),
        Some(last) if bytes[size..] == bytes[..last] => {
            Array::from_bytes(Shape::scalar(stored), bytes[last..].to_vec())
        }
        Some(_) => Array::from_bytes(array.shape().with_dtype(stored), bytes.clone()),
    }?;
    // The plugin folds `maximum` and `minimum` of two constants as it imports them, and loses NaN.
    let may_fold_to_nan = dtype.is_float()
        && (array.shape().len() > 1 || array.scalars().any(|value| value.to_f64().is_nan()));
    let mut value = build.constant(array);
    if may_fold_to_nan {
        value = build.apply(Op::Barrier, &[value], &build.sizes(value));
    }
    let value = build.converted(value, dtype);
    Ok(build.broadcast(value, &sizes))
}
