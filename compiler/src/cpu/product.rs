//! Calls of the product kernels. Each makes a group, and takes over the norm before it and the products that feed only it.

use std::collections::BTreeMap;

use zmlc_kernel_abi::{BranchCall, Call, Feeder, NormCall};
use zmlc_runtime::DType;

use crate::{
    ir::ValueId,
    passes::fusing::{
        analysis::Analysis,
        branches::{self, Branch},
        rewrite::{OPERANDS, Patch, Rewrite},
    },
};

pub(super) fn select(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) {
    let (groups, apart) = branches::groups(analysis, rewrite);
    for (result, branch) in apart {
        rewrite.patch_makers(analysis, &[result], |patch| alone(patch, result, &branch));
    }
    // By their first result so far.
    let mut chains: BTreeMap<ValueId, Chain> = BTreeMap::new();
    for group in groups {
        let (mut chain, reads) = Chain::new(analysis, &group);
        let input = chain.operands[0];
        let feeds = |earlier: &Chain| {
            let operands = earlier.operands.len() + chain.operands.len();
            earlier.results.len() == 1 && analysis.uses(input) == reads && operands <= OPERANDS
        };
        if chains.get(&input).is_some_and(feeds)
            && let Some(earlier) = chains.remove(&input)
        {
            chain.feeders = earlier.feeders;
            chain.feeders.push(Feeder { norm: earlier.norm, branch: earlier.branches[0] });
            chain.operands.splice(..1, earlier.operands);
            chain.room = earlier.room.max(analysis.shape(input).len());
        }
        chains.insert(chain.results[0], chain);
    }
    chains.into_values().for_each(|chain| chain.emit(analysis, rewrite));
}

/// The products of one custom call, each of which feeds the next.
struct Chain {
    feeders: Vec<Feeder>,
    norm: Option<NormCall>,
    branches: Vec<BranchCall>,
    operands: Vec<ValueId>,
    results: Vec<ValueId>,
    /// The floats in the largest result that stays inside.
    room: usize,
}

impl Chain {
    /// Of one call, for branches that share their input. Also gives how often it uses its first operand as that.
    fn new(analysis: &Analysis<'_>, group: &[(ValueId, Branch)]) -> (Chain, usize) {
        let (norm, operands, reads) = branches::operands(analysis, group, |_| true);
        let branches = group.iter().map(|(_, branch)| branch.call).collect();
        let results = group.iter().map(|&(result, _)| result).collect();
        (Chain { feeders: Vec::new(), norm, branches, operands, results, room: 0 }, reads)
    }

    fn emit(mut self, analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) {
        rewrite.patch_makers(analysis, &self.results.clone(), |patch| {
            // Each half starts on a cache line.
            self.results
                .extend((self.room > 0).then(|| patch.room(2 * self.room.next_multiple_of(16))));
            let call = Call::Project { norm: self.norm, branches: self.branches };
            patch.fused((self.feeders, call), &self.operands, &self.results, &[]);
            Some(())
        });
    }
}

/// A product in a call of its own, between the conversions that it needs.
fn alone(patch: &mut Patch<'_>, result: ValueId, branch: &Branch) -> Option<()> {
    let input = patch.operand_as(branch.input, DType::F32);
    let result = patch.result_as(result, DType::F32);
    let call = Call::Project { norm: None, branches: vec![branch.call] };
    patch.call(call, &[&[input], &branch.operands[..]].concat(), &[result]);
    Some(())
}
