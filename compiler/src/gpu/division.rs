//! Quotients that are rounded to whole numbers.
//!
//! XLA's f32 division for a GPU may be off in its last two bits, so that an exact multiple of 47 over 47 is rounded down.

use zmlc_runtime::DType;

use super::{Reader, Replacement};
use crate::{
    Tensor,
    ir::{Binary, Node, Op, Unary},
};

pub(super) fn find(reader: &Reader<'_>, node: &Node) -> Option<Replacement> {
    let dtype = reader.shape(*node.results.first()?).dtype();
    let whole: fn(Tensor) -> Tensor = match node.op {
        Op::Unary(Unary::Floor) => Tensor::floor,
        Op::Unary(Unary::Ceil) => Tensor::ceil,
        Op::Convert if dtype.is_integer() => |x| x,
        _ => return None,
    };
    let division =
        reader.maker(node.operands[0]).filter(|it| it.op == Op::Binary(Binary::Divide))?;
    (reader.shape(node.operands[0]).dtype() == DType::F32).then_some(())?;
    // A quotient in f64 rounds to the nearest f32. The hidden 1 keeps LLVM from narrowing the division again.
    let body = move |given: &[Tensor]| {
        let one = Tensor::barrier(Tensor::scalar(1, DType::F64));
        let quotient = given[0].convert(DType::F64) / (given[1].convert(DType::F64) * one);
        whole(quotient.convert(DType::F32)).convert(dtype)
    };
    Some(Replacement { inputs: division.operands.clone(), body: Box::new(body) })
}
