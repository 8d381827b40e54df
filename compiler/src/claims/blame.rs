//! Finding the node at which a failed probe's two programs part.

use std::collections::HashMap;

use super::{
    probe::{Mismatch, Runner, call},
    subject::Subject,
};
use crate::{
    ir::{Block, Op, Place, ValueId},
    passes::Builder,
};

/// The most positions that are compared along an axis that both values have in full.
const SAMPLE: usize = 16;

/// A value that leaves the nodes of one place: the place, how often that came before, and which result it is.
type Landmark = (Place, usize, usize);

fn landmarks(block: &Block) -> Vec<(Landmark, ValueId)> {
    let (mut visits, mut found) = (HashMap::<Place, usize>::new(), Vec::new());
    for last in block.nodes.chunk_by(|a, b| a.location == b.location).filter_map(<[_]>::last) {
        let visit = *visits.entry(last.location).and_modify(|it| *it += 1).or_default();
        found.extend((0..).zip(&last.results).map(|(at, &id)| ((last.location, visit, at), id)));
    }
    found
}

/// Runs both again with a corner of each landmark as an output, and gives the first place on the way to the
/// wrong output whose operands agree and whose result does not. `sizes` are those of the dimension.
pub(super) fn culprit(
    runner: &mut Runner<'_>,
    subjects: [&Subject; 2],
    sizes: [usize; 2],
    mismatch: &Mismatch,
) -> Option<Place> {
    let mut graphs = [subjects[0].graph()?.clone(), subjects[1].graph()?.clone()];
    let wrong = graphs[1].main.results[mismatch.output];
    let counterparts = HashMap::<_, _>::from_iter(landmarks(&graphs[0].main));
    let mut compared = Vec::new();
    graphs.iter_mut().for_each(|graph| graph.main.results.clear());
    for (landmark, id) in landmarks(&graphs[1].main) {
        let Some(ids) = counterparts.get(&landmark).map(|&other| [other, id]) else { continue };
        let [small, large] = [0, 1].map(|at| graphs[at].main.types[ids[at]]);
        let extent = |pair: (usize, usize)| match pair {
            (a, b) if a == b => Some(a.min(SAMPLE)),
            (a, b) => ([a, b] == sizes).then_some(a),
        };
        let limits: Option<Vec<usize>> = small.sizes().zip(large.sizes()).map(extent).collect();
        let is_alike = (small.dtype(), small.rank()) == (large.dtype(), large.rank());
        let Some(limits) = limits.filter(|_| is_alike && !small.is_empty()) else { continue };
        for (Block { types, nodes, results, .. }, id) in
            graphs.iter_mut().map(|it| &mut it.main).zip(ids)
        {
            let (starts, steps) = (vec![0; limits.len()], vec![1; limits.len()]);
            let corner = Op::Slice { starts, limits: limits.clone(), steps };
            results.push(Builder { types, nodes, location: landmark.0 }.apply(
                corner,
                &[id],
                &limits,
            ));
        }
        compared.push(id);
    }

    let mut corners = Vec::new();
    for ((subject, graph), inputs) in subjects.iter().zip(&graphs).zip(&mismatch.inputs) {
        let executable = runner.load(&subject.runnable(graph.clone()).ok()?).ok()?;
        corners.push(call(&executable, inputs).ok()?);
    }
    let differs = |at: usize| mismatch.tolerance.difference(&corners[0][at], &corners[1][at]);
    let verdicts: HashMap<ValueId, bool> =
        compared.into_iter().enumerate().map(|(at, id)| (id, differs(at).is_some())).collect();

    let mut blamed: Vec<Option<Place>> = vec![None; graphs[1].main.types.len()];
    for node in &graphs[1].main.nodes {
        let earlier = node.reads().find_map(|id| blamed[id]);
        for &id in &node.results {
            blamed[id] = match verdicts.get(&id) {
                Some(&differs) => differs.then(|| earlier.unwrap_or(node.location)),
                None => earlier,
            };
        }
    }
    blamed[wrong]
}
