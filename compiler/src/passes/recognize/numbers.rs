//! Which values are one known number throughout. Exporters compute some of them, such as a count less one.

use zmlc_runtime::{Array, DType, Shape};

use crate::ir::{Binary, Block, Compare, Node, Op, Unary};

/// Whether a factor may be merged with others or moved past a sum. Beyond this, that could decide whether ordinary values overflow.
pub(crate) fn is_moderate(factor: f64) -> bool {
    (1e-10..=1e10).contains(&factor.abs())
}

/// For each value, that number. True is 1.
pub(super) fn numbers(block: &Block) -> Vec<Option<f64>> {
    let mut numbers = vec![None; block.types.len()];
    for node in &block.nodes {
        let &[result] = &node.results[..] else { continue };
        let operands = node.operands.iter().map(|&id| numbers[id]).collect::<Option<Vec<f64>>>();
        let dtype = block.types[result].dtype();
        numbers[result] =
            operands.filter(|_| !dtype.is_complex()).and_then(|it| number(node, &it, dtype));
    }
    numbers
}

fn number(node: &Node, operands: &[f64], dtype: DType) -> Option<f64> {
    let exact = match (&node.op, operands) {
        (Op::Constant(array), []) => {
            let (bytes, size) = (array.bytes(), dtype.size());
            (bytes.get(size..)? == &bytes[..bytes.len() - size]).then_some(())?;
            array.scalars().next()?.to_f64()
        }
        (Op::Reshape | Op::Transpose { .. } | Op::Broadcast { .. }, &[x]) => return Some(x),
        (Op::Slice { .. } | Op::Barrier, &[x]) => return Some(x),
        (Op::Convert, &[x]) => x,
        (Op::Unary(Unary::Negate), &[x]) => -x,
        (Op::Unary(Unary::Sqrt), &[x]) => x.sqrt(),
        (Op::Unary(Unary::Rsqrt), &[x]) => x.sqrt().recip(),
        (Op::Binary(Binary::Add), &[a, b]) => a + b,
        (Op::Binary(Binary::Subtract), &[a, b]) => a - b,
        (Op::Binary(Binary::Multiply), &[a, b]) => a * b,
        (Op::Binary(Binary::Divide), &[a, b]) => a / b,
        (Op::Binary(Binary::Power), &[a, b]) => a.powf(b),
        (Op::Compare(Compare::Gt), &[a, b]) => f64::from(a > b),
        (Op::Compare(Compare::Ne), &[a, b]) => f64::from(a != b),
        _ => return None,
    };
    if dtype.is_float() {
        let rounded = Array::from_scalars(Shape::scalar(dtype), [exact]).ok()?;
        return rounded.scalars().next().map(|it| it.to_f64());
    }
    // Whatever would wrap or round stays unknown.
    let range = dtype.integer_range().unwrap_or(0..=1);
    let is_exact = exact.fract() == 0.0 && exact.abs() < f64::from(1 << 24);
    (is_exact && range.contains(&(exact as i128))).then_some(exact)
}
