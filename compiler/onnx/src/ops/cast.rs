//! Changes of type.

use crate::{
    call::Call,
    fault::{Result, ensure},
    value::is_narrow,
};
use zmlc_compiler::Tensor;
use zmlc_runtime::DType;

use super::{Operator, one, sizes::wide};

pub(super) const OPERATORS: &[Operator] = &[
    one("BitCast", "to", |n| {
        let (x, to) = (n.input(0)?, n.need::<DType>("to")?);
        let x = if x.dtype() == DType::Bool { x.convert(DType::U8) } else { x };
        let bits = if to == DType::Bool { DType::U8 } else { to };
        ensure!(x.dtype().bits() == bits.bits(), "{} and {to} differ in width", x.dtype());
        Ok(x.bitcast(bits).convert(to))
    }),
    // `round_mode` is only for FLOAT8E8M0.
    one("Cast", "to saturate round_mode", |n| converted(n, n.need("to")?)),
    one("CastLike", "saturate round_mode", |n| converted(n, n.shape(1)?.dtype())),
];

/// A cast to the type that the input has already does not round what is carried in f32.
fn converted(n: &Call<'_, '_>, to: DType) -> Result<Tensor> {
    let (x, saturates) = (n.input(0)?, n.or("saturate", true)?);
    Ok(if n.shape(0)?.dtype() == to && is_narrow(to) { x } else { cast(x, to, saturates) })
}

/// `saturates` makes what is too large for an 8-bit float its largest value.
pub(super) fn cast(x: Tensor, to: DType, saturates: bool) -> Tensor {
    match to {
        DType::F8E4M3FN if saturates => wide(x).clamp(-448, 448),
        DType::F8E5M2 if saturates => wide(x).clamp(-57344, 57344),
        // Values that do not fit wrap around.
        DType::I4 | DType::U4 => x.convert(DType::I32),
        _ => x,
    }
    .convert(to)
}
