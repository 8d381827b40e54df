//! XLA's numbers for dtypes.

use zmlc_shape::DType;

/// The dtype with this number in XLA's `PrimitiveType`, as protos and FFI call frames use it.
pub const fn dtype_from_xla(code: u32) -> Option<DType> {
    Some(match code {
        1 => DType::Bool,
        2 => DType::I8,
        3 => DType::I16,
        4 => DType::I32,
        5 => DType::I64,
        6 => DType::U8,
        7 => DType::U16,
        8 => DType::U32,
        9 => DType::U64,
        10 => DType::F16,
        11 => DType::F32,
        12 => DType::F64,
        15 => DType::Complex64,
        16 => DType::BF16,
        18 => DType::Complex128,
        19 => DType::F8E5M2,
        20 => DType::F8E4M3FN,
        21 => DType::I4,
        22 => DType::U4,
        _ => return None,
    })
}
