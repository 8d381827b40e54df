//! Embeddings. Those that can share a call do, and read their ids where they lie.
//!
//! A recommender has dozens. XLA would hand so many small calls to its own threads, which must first be woken.

use zmlc_kernel_abi::{Call, LookUpCall, MatrixCall};
use zmlc_runtime::DType;

use crate::{
    ir::{Composite, Node, ValueId},
    passes::fusing::{analysis::Analysis, operands, rewrite::Rewrite},
};

/// The most in one call, and the most floats in a result that is made sooner than it is needed.
const MOST: usize = 96;
const SMALL: usize = 256 << 10;

struct LookUp {
    call: LookUpCall,
    /// The ids and the table.
    operands: [ValueId; 2],
    result: ValueId,
}

impl LookUp {
    fn of(analysis: &Analysis<'_>, node: &Node) -> Option<LookUp> {
        let (&Composite::LookUp { sizes, blocks }, &[ids, table]) = node.composite()? else {
            return None;
        };
        let encoding = operands::encoding(analysis.shape(table).dtype(), blocks)?;
        let (view, shape) = (analysis.part(ids, false), analysis.shape(ids));
        let (ids, start, stride) = match view.stride(0..shape.rank()) {
            Some(stride) => (view.base, view.start, if shape.len() == 1 { 1 } else { stride }),
            None => (ids, 0, 1),
        };
        let (matrix, is_wide) =
            (MatrixCall { encoding, sizes, layer: Some(0) }, shape.dtype() == DType::I64);
        let call = LookUpCall { table: matrix, is_wide, ids: [start, shape.len(), stride] };
        Some(LookUp { call, operands: [ids, table], result: node.results[0] })
    }
}

pub(super) fn select(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) {
    let mut calls: Vec<Vec<LookUp>> = Vec::new();
    for next in analysis.live().filter_map(|it| LookUp::of(analysis, it.1)) {
        let joins = |call: &&mut Vec<LookUp>| {
            let members = || call.iter().chain([&next]);
            let made = Vec::from_iter(members().map(|it| it.result));
            call.len() < MOST
                && made.iter().all(|&id| analysis.shape(id).len() <= SMALL)
                && rewrite.join(&made, &Vec::from_iter(members().flat_map(|it| it.operands)))
        };
        match calls.last_mut().filter(joins) {
            Some(call) => call.push(next),
            None => calls.push(vec![next]),
        }
    }
    for members in calls {
        let results = Vec::from_iter(members.iter().map(|it| it.result));
        rewrite.patch_makers(analysis, &results, |patch| {
            let wide = Vec::from_iter(results.iter().map(|&id| patch.result_as(id, DType::F32)));
            let call = match &members[..] {
                [LookUp { call, operands, .. }]
                    if !call.is_wide && call.ids == [0, analysis.shape(operands[0]).len(), 1] =>
                {
                    Call::LookUp(call.table)
                }
                _ => Call::LookUps(members.iter().map(|it| it.call).collect()),
            };
            patch.call(call, &Vec::from_iter(members.iter().flat_map(|it| it.operands)), &wide);
            Some(())
        });
    }
}
