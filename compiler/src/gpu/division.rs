//! Quotients that are rounded to whole numbers.
//!
//! XLA's f32 division for a GPU may be off in its last two bits, so that an exact multiple of 47 over 47 is rounded down.

use zmlc_runtime::DType;

use super::replace::Replacement;
use crate::{
    Tensor,
    ir::{Binary, Node, Op, Unary},
    passes::fusing::analysis::Analysis,
};

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    let dtype = analysis.shape(*node.results.first()?).dtype();
    let whole: fn(Tensor) -> Tensor = match node.op {
        Op::Unary(Unary::Floor) => Tensor::floor,
        Op::Unary(Unary::Ceil) => Tensor::ceil,
        Op::Convert if dtype.is_integer() => |x| x,
        _ => return None,
    };
    let division =
        analysis.maker(node.operands[0]).filter(|it| it.op == Op::Binary(Binary::Divide))?;
    (analysis.shape(node.operands[0]).dtype() == DType::F32).then_some(())?;
    // A quotient in f64 rounds to the nearest f32. The hidden 1 keeps LLVM from narrowing the division again.
    let body = move |given: &[Tensor]| {
        let one = Tensor::barrier(Tensor::scalar(1, DType::F64));
        let quotient = given[0].convert(DType::F64) / (given[1].convert(DType::F64) * one);
        whole(quotient.convert(DType::F32))
    };
    Replacement::new(division.operands.clone(), body)
}
