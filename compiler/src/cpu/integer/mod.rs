//! Products of 8-bit integers, each fused with the quantization before it and with what follows it.
//! Those of one input share a call.

mod blocks;
mod conv;
mod product;
mod range;
mod scaling;
mod table;
mod tail;
mod windows;

use std::collections::HashMap;

use zmlc_kernel_abi::{BRANCHES, Call, IntegerCall};

pub(super) use self::{
    conv::IntegerConv,
    scaling::{Images, Quantized},
    windows::select as select_windows,
};
use self::{product::Product, tail::Tail};
use crate::{
    ir::Block,
    passes::fusing::{analysis::Analysis, rewrite::Rewrite},
};

type Branch = (Product, Tail);

pub(super) fn select(analysis: &Analysis<'_>) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    range::select(analysis, &mut rewrite);
    blocks::select(analysis, &mut rewrite);

    let (mut taken, mut branches) = (vec![false; analysis.block.nodes.len()], Vec::new());
    // Of two that are added, the later takes the sum.
    for (index, node) in analysis.live().rev() {
        if let Some(product) = Product::of(analysis, node) {
            let tail = Tail::after(analysis, &product, index, &mut taken);
            branches.push((product, tail));
        }
    }

    let (mut calls, mut latest) = (Vec::<Vec<Branch>>::new(), HashMap::new());
    for branch in branches.into_iter().rev() {
        let key = branch.0.input_key();
        let joins = |&at: &usize| {
            let call: &Vec<Branch> = &calls[at];
            let members = || call.iter().chain([&branch]);
            let made = Vec::from_iter(members().map(|(_, tail)| tail.result));
            let read =
                members().flat_map(|(product, tail)| product.reads.iter().chain(&tail.reads));
            call.len() < BRANCHES && rewrite.join(&made, &Vec::from_iter(read.copied()))
        };
        match latest.get(&key).copied().filter(joins) {
            Some(at) => calls[at].push(branch),
            None => {
                latest.insert(key, calls.len());
                calls.push(vec![branch]);
            }
        }
    }
    calls.iter().for_each(|call| emit(analysis, &mut rewrite, call, &taken));
    rewrite.finish()
}

/// `taken` marks the nodes that belong to a tail.
fn emit(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>, branches: &[Branch], taken: &[bool]) {
    let (first, Tail { end, .. }) = &branches[0];
    rewrite.patch(*end, &analysis.block.nodes[*end], |patch| {
        let (quantize, mut operands) = first.input(analysis, &mut patch.build(), taken);
        let (mut calls, mut results) = (Vec::new(), Vec::new());
        for (product, tail) in branches {
            operands.extend(product.matrix(analysis, patch));
            calls.push(tail.call(product, &mut patch.build(), &mut operands));
            results.push(product.result_for(tail.result, &mut patch.build()));
            patch.absorb(Some(tail.end));
        }
        let call =
            IntegerCall { sizes: first.sizes(), byte: first.bytes()[0], quantize, branches: calls };
        patch.call(Call::Integer(Box::new(call)), &operands, &results);
        Some(())
    });
}
