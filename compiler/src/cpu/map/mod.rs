//! Giving the map kernel all that lies between the other kernels: views, elementwise ops and reductions.
//!
//! Only some values are stored. Each of those gets one call, which reads the nearest stored ones through all the ops between.

mod forms;
mod index;
mod nests;
mod order;

use zmlc_kernel_abi::{Call, MapCall};
use zmlc_runtime::DType;

pub(super) use self::{
    forms::is_sized_gather,
    order::{change_walks, reorder},
};
use self::{
    forms::{Form, form},
    nests::Writer,
};
use crate::{
    ir::{Block, Graph, Node, Op, ValueId},
    passes::fusing::{
        analysis::{Analysis, inputs, rewrite_blocks},
        rewrite::Rewrite,
    },
};

/// XLA's own loop is faster for fewer elements than this.
pub(super) const FEWEST_ELEMENTS: usize = 2048;

/// In a decoder's step it goes by each token's elements, since a map rounds otherwise than XLA does.
pub(super) const FEWEST_FOR_A_TOKEN: usize = 512;

/// PJRT hands a program to another thread if XLA's ops add up to this many operations. Beside busy workers, waking that takes as
/// long as dozens of maps. So where a few small ops would, they become maps too, down to this many elements.
const HANDED_OVER: usize = 1000;
const FEWEST_TO_STAY: usize = 8;
const MOST_TO_STAY: usize = 128;
/// A program with no value of this many elements keeps no worker busy.
const SHARED: usize = 16 << 10;

/// What reading a stored value costs, in additions, and the most that a value may cost if each of its readers computes it again.
const READ: usize = 2;
const CHEAP: usize = 4;

pub(super) fn select(graph: &mut Graph) {
    // With no kernel in the program, XLA has the cores to itself.
    if !graph.main.any(&|node| matches!(node.op, Op::Kernel(_))) {
        return;
    }
    let (aliases, main, tokens) =
        (graph.aliases.clone(), graph.main.results.clone(), graph.step_tokens);
    rewrite_blocks(graph, |analysis| {
        // XLA can write these over their inputs.
        let donated = aliases.iter().flatten().filter(|_| analysis.block.results == main);
        let stays = analysis.block.results == main
            && aliases.iter().all(Option::is_none)
            && is_handed_over(analysis);
        let fewest = |root| match tokens {
            Some(tokens) if analysis.block.results == main => FEWEST_FOR_A_TOKEN * tokens,
            // A loop takes some of the tokens, as rows.
            Some(_) => FEWEST_FOR_A_TOKEN * analysis.shape(root).sizes().next().unwrap_or(1),
            None if stays => FEWEST_TO_STAY,
            None => FEWEST_ELEMENTS,
        };
        select_in(analysis, &Vec::from_iter(donated.map(|&at| main[at])), fewest)
    });
}

fn is_handed_over(analysis: &Analysis<'_>) -> bool {
    let results = analysis
        .live()
        .filter(|it| it.1.op.is_elementwise() || it.1.composite().is_some())
        .map(|it| it.1.results[0]);
    let floats =
        results.filter(|&id| analysis.shape(id).dtype() == DType::F32 && !analysis.is_fixed(id));
    let lens = Vec::from_iter(
        floats.map(|id| analysis.shape(id).len()).filter(|&it| it < FEWEST_ELEMENTS),
    );
    lens.len() <= MOST_TO_STAY
        && lens.iter().sum::<usize>() >= HANDED_OVER
        && analysis.block.types.iter().any(|it| it.len() >= SHARED)
}

fn select_in(
    analysis: &Analysis<'_>,
    donated: &[ValueId],
    fewest: impl Fn(ValueId) -> usize,
) -> Option<Block> {
    let block = analysis.block;
    let mut forms = Vec::from_iter(block.types.iter().map(|_| None));
    for (_, node) in analysis.live().filter(|it| !it.1.results.is_empty()) {
        forms[node.results[0]] = form(analysis, node);
    }
    let (mut stored, mut needed) = (stored(analysis, &forms), vec![false; forms.len()]);
    block.results.iter().for_each(|&id| needed[id] = true);
    let mut rewrite = Rewrite::new(block);
    for (index, node) in block.nodes.iter().enumerate().rev() {
        let root = node.results.first().copied().filter(|&it| forms[it].is_some());
        if root.is_some_and(|root| !needed[root]) {
            continue;
        }
        let call = root.filter(|&it| stored[it] && !donated.contains(&it)).and_then(|root| {
            if node.op == Op::Reshape {
                stored[node.operands[0]] = true;
                return None;
            }
            call(analysis, &forms, &mut stored, (root, fewest(root)))
        });
        let Some((call, operands)) = call else {
            node.reads().for_each(|id| needed[id] = true);
            continue;
        };
        operands.iter().for_each(|&id| needed[id] = true);
        rewrite.patch(index, node, |patch| {
            let is_wide = analysis.shape(node.results[0]).dtype() == DType::F32;
            let kind = if is_wide { Call::Map } else { Call::MapToBytes };
            patch.call(kind(Box::new(call)), &operands, &node.results);
            Some(())
        });
    }
    rewrite.finish()
}

/// The call that makes `root`, if one is worth it. Whatever is in its way gets stored too.
fn call(
    analysis: &Analysis<'_>,
    forms: &[Option<Form>],
    stored: &mut [bool],
    (root, fewest): (ValueId, usize),
) -> Option<(MapCall, Vec<ValueId>)> {
    let is_fold = matches!(forms[root], Some(Form::Folded(..)));
    let turns =
        analysis.shape(if is_fold { analysis.maker(root)?.operands[0] } else { root }).len();
    (matches!(analysis.shape(root).dtype(), DType::F32 | DType::U8 | DType::I8) && turns >= fewest)
        .then_some(())?;
    loop {
        match (Writer { analysis, forms, stored, root }).call() {
            Err(value) if !stored[value] => stored[value] = true,
            Err(_) => return None,
            Ok((call, operands)) => {
                // XLA would compute only the part that is read.
                let is_wasted = |&id: &ValueId| {
                    let is_fusable = |it: &Node| it.op.is_elementwise() || it.operands.is_empty();
                    let node = analysis.maker(id).filter(|it| !matches!(it.op, Op::Constant(_)));
                    !stored[id]
                        && node.is_some_and(is_fusable)
                        && analysis.shape(id).len() > 8 * turns
                };
                let is_worthwhile = !operands.is_empty() && !operands.iter().any(is_wasted);
                return is_worthwhile.then_some((call, operands));
            }
        }
    }
}

/// Which stored value a value is computed for.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    None,
    One(ValueId),
    Several,
}

/// For each value, whether it should lie in memory: because a kernel or the caller reads it, or because it would be computed too often.
fn stored(analysis: &Analysis<'_>, forms: &[Option<Form>]) -> Vec<bool> {
    let (mut stored, mut readers) = (vec![false; forms.len()], vec![Reader::None; forms.len()]);
    let mut sliced = vec![0usize; forms.len()];
    analysis.block.results.iter().for_each(|&id| stored[id] = true);
    for (_, node) in analysis.live().rev() {
        let Some(&result) = node.results.first() else { continue };
        stored[result] |= matches!(forms[result], Some(Form::Folded(..)));
        let is_memory = matches!(node.op, Op::Kernel(_))
            || node.op.is_control_flow()
            || matches!(node.op, Op::Size(_))
            || node.op == Op::Reshape && stored[result];
        // Slices that take no more than all of it have each element computed about once.
        if sliced[result] <= analysis.shape(result).len() {
            readers[result] = Reader::One(result);
        }
        let reader = match (&forms[result], readers[result]) {
            (None, _) | (Some(Form::Computed(_)), Reader::Several) => Reader::One(result),
            _ if stored[result] => Reader::One(result),
            (_, reader) => reader,
        };
        for id in inputs(node).iter().copied().chain(node.captured()) {
            stored[id] |= is_memory;
            let taken = if let Op::Slice { .. } = node.op {
                analysis.shape(result).len()
            } else {
                usize::MAX
            };
            sliced[id] = sliced[id].saturating_add(taken);
            let is_only = [Reader::None, reader].contains(&readers[id]);
            readers[id] = if is_only { reader } else { Reader::Several };
        }
    }
    let mut costs = vec![READ; forms.len()];
    for (_, node) in analysis.live() {
        let Some((&result, Some(form))) = node.results.first().map(|it| (it, &forms[*it])) else {
            continue;
        };
        let (first, each) = (node.operands[0], inputs(node).iter().map(|&id| costs[id]));
        let grows = analysis.shape(result).len() > analysis.shape(first).len();
        costs[result] = match form {
            Form::Computed(formula) => each.fold(formula.cost(), usize::saturating_add),
            Form::Taken(..) => {
                // Where few of its elements are read, computing just those is cheaper than storing all.
                let is_sparse = 2 * analysis.shape(result).len() <= analysis.shape(first).len()
                    && costs[first] <= CHEAP;
                stored[first] |= forms[first].is_some()
                    && !(is_sparse && is_pointwise(analysis, forms, first, CHEAP * 2));
                2 * READ
            }
            Form::Strided(..) | Form::Listed(..) if grows => {
                stored[first] |= costs[first] > READ;
                if matches!(form, Form::Listed(..)) { READ } else { 0 }
            }
            _ => each.fold(0, usize::max),
        };
        let is_shared = readers[result] == Reader::Several && matches!(form, Form::Computed(_));
        stored[result] |= is_shared && costs[result] > CHEAP;
        costs[result] = if stored[result] { READ } else { costs[result] };
    }
    stored
}

/// Whether each of its elements is computed from those in the same place of larger values, with no view between.
fn is_pointwise(
    analysis: &Analysis<'_>,
    forms: &[Option<Form>],
    value: ValueId,
    depth: usize,
) -> bool {
    let Some((form, node)) = forms[value].as_ref().zip(analysis.maker(value)) else { return true };
    match form {
        Form::Same | Form::Computed(_) => {
            inputs(node).iter().all(|&id| depth > 0 && is_pointwise(analysis, forms, id, depth - 1))
        }
        _ => {
            matches!(node.op, Op::Broadcast { .. })
                && forms[node.operands[0]].as_ref().is_none_or(|it| matches!(it, Form::Same))
        }
    }
}
