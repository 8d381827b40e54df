//! Having `erf` reach 1. XLA's stops a little short in f32, which gives a GELU of -1e6 as -0.09.

use zmlc_runtime::{Array, DType};

use super::Builder;
use crate::ir::{Block, Compare, Op, Unary};

/// Past this, the nearest f32 to `erf` is 1.
const LIMIT: f32 = 3.92;

pub(super) fn saturate(Block { types, nodes, .. }: &mut Block) {
    for node in std::mem::take(nodes) {
        if node.op != Op::Unary(Unary::Erf) || types[node.operands[0]].dtype() != DType::F32 {
            nodes.push(node);
            continue;
        }
        let mut build = Builder { types, nodes, location: node.location };
        let (x, sizes) = (node.operands[0], build.sizes(node.operands[0]));
        let [size, sign, near] = [Unary::Abs, Unary::Sign, Unary::Erf]
            .map(|it| build.apply(Op::Unary(it), &[x], &sizes));
        let limit = build.constant(Array::scalar(LIMIT));
        let (limit, is_far) = (build.broadcast(limit, &sizes), build.value(DType::Bool, &sizes));
        build.define(is_far, Op::Compare(Compare::Gt), &[size, limit]);
        build.define(node.results[0], Op::Select, &[is_far, sign, near]);
    }
}
