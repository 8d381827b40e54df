//! The operators that ONNX Runtime's optimizer and quantizers write.

mod attention;
mod blocks;
mod fused;
mod grouped_query;
mod norm;
mod quantized;

use super::Operator;

pub(super) const TABLES: &[&[Operator]] = &[
    attention::OPERATORS,
    blocks::OPERATORS,
    fused::OPERATORS,
    grouped_query::OPERATORS,
    norm::OPERATORS,
    quantized::OPERATORS,
];
