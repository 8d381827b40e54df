//! Matrix products, each with its bias, activation, gate and residual. Those of one input are a group, which one call can make.

use std::{
    collections::BTreeMap,
    mem::{Discriminant, discriminant},
};

use zmlc_kernel_abi::{AffineCall, BRANCHES, BranchCall, Encoding, Float, NormCall};
use zmlc_runtime::DType;

use super::{analysis::Analysis, rewrite::Rewrite};
use crate::ir::{Binary, Composite, Node, Op, ValueId};

/// How many of the latest calls on its input a product tries to join.
const CANDIDATES: usize = 8;

/// One output of a call.
pub(crate) struct Branch {
    pub input: ValueId,
    pub call: BranchCall,
    pub operands: Vec<ValueId>,
}

impl Branch {
    fn is_affine(&self) -> bool {
        self.call.activation.is_none() && self.call.factor.is_none() && !self.call.residual
    }

    fn products(&self) -> usize {
        1 + usize::from(self.call.factor.is_some())
    }

    /// The matrices of one call are all of one kind: rows of floats, packed floats, or blocks.
    fn kind(&self) -> Discriminant<Encoding> {
        match self.call.affine.matrix.encoding {
            blocks if blocks.is_quantized() => discriminant(&Encoding::Q4),
            other => discriminant(&other),
        }
    }
}

/// Branches, each after the value that it makes.
pub(crate) type Group = Vec<(ValueId, Branch)>;

/// The groups in order, and the bare products that nothing can be fused with.
pub(crate) fn groups(analysis: &Analysis<'_>, rewrite: &mut Rewrite<'_>) -> (Vec<Group>, Group) {
    // By the value that each makes so far. A node that can extend one takes it over.
    let mut branches: BTreeMap<ValueId, Branch> = BTreeMap::new();
    let mut apart = Vec::new();
    for (_, node) in analysis.live() {
        let begun = begin(analysis, node);
        let is_wide = |value: ValueId| analysis.shape(value).dtype() == DType::F32;
        let is_turned = matches!(node.op, Op::Composite(Composite::Product { turned: true, .. }));
        let fuses = |it: &Branch| is_wide(it.input) && is_wide(node.results[0]) && !is_turned;
        match begun.or_else(|| extend(analysis, node, &mut branches)) {
            Some(branch) if !fuses(&branch) => apart.push((node.results[0], branch)),
            Some(branch) => drop(branches.insert(node.results[0], branch)),
            None => {}
        }
    }

    let mut ordered: Group = branches.into_iter().collect();
    ordered.sort_by_key(|&(result, _)| analysis.position(result));
    let mut calls: BTreeMap<ValueId, Vec<Group>> = BTreeMap::new();
    for (result, branch) in ordered {
        let siblings = calls.entry(branch.input).or_default();
        let joins = |call: &&mut Group| {
            let members =
                || call.iter().map(|(result, it)| (*result, it)).chain([(result, &branch)]);
            let made: Vec<_> = members().map(|(result, _)| result).collect();
            let read = members().flat_map(|(_, it)| it.operands.iter().copied());
            call.len() < BRANCHES
                && call[0].1.kind() == branch.kind()
                && rewrite.join(&made, &read.chain([branch.input]).collect::<Vec<_>>())
        };
        let oldest = siblings.len().saturating_sub(CANDIDATES);
        match siblings[oldest..].iter_mut().find(joins) {
            Some(call) => call.push((result, branch)),
            None => siblings.push(vec![(result, branch)]),
        }
    }
    let mut groups: Vec<_> = calls.into_values().flatten().collect();
    groups.sort_by_key(|group| analysis.position(group[0].0));
    (groups, apart)
}

/// The norm that a group's call can take over, and all of that call's operands. Also gives how often it uses the first as its input.
pub(crate) fn operands(
    analysis: &Analysis<'_>,
    group: &[(ValueId, Branch)],
    takes: fn(&NormCall) -> bool,
) -> (Option<NormCall>, Vec<ValueId>, usize) {
    let (input, branches) = (group[0].1.input, || group.iter().map(|(_, branch)| branch));
    let products = branches().map(Branch::products).sum::<usize>();
    // The tokens may have been merged into one axis after the norm.
    let width = |value: ValueId| analysis.shape(value).sizes().next_back();
    let unmerged = analysis.made_by(input, &Op::Reshape).map(|node| node.operands[0]);
    let normed = unmerged.filter(|&it| analysis.uses(it) == 1 && width(it) == width(input));
    let (norm, mut operands, reads) = match analysis
        .norm(normed.unwrap_or(input))
        .filter(|(_, norm, _)| takes(norm) && analysis.uses(input) == products)
    {
        Some((input, norm, operands)) => (Some(norm), [vec![input], operands].concat(), 1),
        None => (None, vec![input], products),
    };
    operands.extend(branches().flat_map(|branch| &branch.operands));
    (norm, operands, reads)
}

/// A bare product.
fn begin(analysis: &Analysis<'_>, node: &Node) -> Option<Branch> {
    let (&Composite::Product { paired, .. }, &[input, matrix]) = node.composite()? else {
        return None;
    };
    let (mut matrix, operands) = analysis.matrix(matrix)?;
    if paired && matrix.encoding == Encoding::Dense(Float::BF16) {
        matrix.encoding = Encoding::Paired;
    }
    let affine = AffineCall { matrix, bias: None };
    let call = BranchCall { affine, activation: None, factor: None, residual: false };
    Some(Branch { input, call, operands })
}

/// The branch that makes one of the node's operands, with the node added to it.
fn extend(
    analysis: &Analysis<'_>,
    node: &Node,
    branches: &mut BTreeMap<ValueId, Branch>,
) -> Option<Branch> {
    let open = |value: ValueId| branches.get(&value).filter(|_| analysis.uses(value) == 1);
    if let Some((activation, input)) = analysis.activation(node) {
        open(input).filter(|branch| branch.is_affine())?;
        let mut branch = branches.remove(&input)?;
        branch.call.activation = Some(activation);
        return Some(branch);
    }
    match (&node.op, &node.operands[..]) {
        (Op::Reshape, &[input]) => open(input).map(drop).and_then(|()| branches.remove(&input)),
        (Op::Binary(Binary::Multiply), &[a, b]) => {
            let gates = |&(main, factor): &(ValueId, ValueId)| {
                open(main).zip(open(factor)).is_some_and(|(main, factor)| {
                    let kind = |it: &Branch| (it.input, it.kind(), it.call.affine.matrix.sizes);
                    let unfinished = main.call.factor.is_none() && !main.call.residual;
                    unfinished && factor.is_affine() && kind(main) == kind(factor)
                })
            };
            let (main, factor) = [(a, b), (b, a)].into_iter().find(gates)?;
            let (mut main, factor) = (branches.remove(&main)?, branches.remove(&factor)?);
            main.call.factor = Some(factor.call.affine);
            main.operands.extend(factor.operands);
            Some(main)
        }
        (Op::Binary(Binary::Add), &[a, b]) => {
            let takes =
                |&(own, _): &(ValueId, ValueId)| open(own).is_some_and(|it| !it.call.residual);
            let (own, other) = [(b, a), (a, b)].into_iter().find(takes)?;
            let mut branch = branches.remove(&own)?;
            let rows = branch.call.affine.matrix.sizes[0];
            let unbiased = branch.is_affine() && branch.call.affine.bias.is_none();
            // For a single token either would do. A weight, or a layer's part of one, is called a bias.
            let repeated = |&(vector, _): &(ValueId, _)| {
                analysis.shape(own).len() > rows
                    || analysis.is_captured(vector)
                    || analysis.made_by(vector, &Op::Reshape).is_some()
            };
            match analysis.vector(other, rows).filter(|_| unbiased).filter(repeated) {
                Some((bias, float)) => {
                    branch.call.affine.bias = Some(float);
                    branch.operands.push(bias);
                }
                None => {
                    branch.call.residual = true;
                    branch.operands.push(other);
                }
            }
            Some(branch)
        }
        _ => None,
    }
}
