//! ONNX's numbers for element types.

use zmlc_runtime::DType;

use crate::fault::{Result, fault};

/// By number, each type's name in the standard, and its dtype if there is one.
const TYPES: [(&str, Option<DType>); 29] = [
    ("UNDEFINED", None),
    ("FLOAT", Some(DType::F32)),
    ("UINT8", Some(DType::U8)),
    ("INT8", Some(DType::I8)),
    ("UINT16", Some(DType::U16)),
    ("INT16", Some(DType::I16)),
    ("INT32", Some(DType::I32)),
    ("INT64", Some(DType::I64)),
    ("STRING", None),
    ("BOOL", Some(DType::Bool)),
    ("FLOAT16", Some(DType::F16)),
    ("DOUBLE", Some(DType::F64)),
    ("UINT32", Some(DType::U32)),
    ("UINT64", Some(DType::U64)),
    ("COMPLEX64", Some(DType::Complex64)),
    ("COMPLEX128", Some(DType::Complex128)),
    ("BFLOAT16", Some(DType::BF16)),
    ("FLOAT8E4M3FN", Some(DType::F8E4M3FN)),
    ("FLOAT8E4M3FNUZ", None),
    ("FLOAT8E5M2", Some(DType::F8E5M2)),
    ("FLOAT8E5M2FNUZ", None),
    ("UINT4", Some(DType::U4)),
    ("INT4", Some(DType::I4)),
    ("FLOAT4E2M1", None),
    ("FLOAT8E8M0", None),
    ("UINT2", None),
    ("INT2", None),
    ("FLOAT6E2M3", None),
    ("FLOAT6E3M2", None),
];

pub(crate) fn dtype(number: impl Into<i64>) -> Result<DType> {
    let number = number.into();
    match usize::try_from(number).ok().and_then(|index| TYPES.get(index)) {
        Some((name, dtype)) => dtype.ok_or_else(|| fault!("the type {name} is not supported")),
        None => Err(fault!("the type number {number} is not supported")),
    }
}
