//! Tree ensembles, in the standard's three forms.

use std::collections::{BTreeMap, HashMap};

use zmlc_compiler::{Tensor, ops::Forest};
use zmlc_runtime::{Array, DType, shape};

use super::{Transform, floats, labels, rows, stored, vector};
use crate::{
    call::Call,
    fault::{Result, ensure, fault, refuse},
    ops::{Operator, many, one},
};

macro_rules! attributes {
    ($own:literal) => {
        concat!($own, " base_values base_values_as_tensor nodes_falsenodeids nodes_featureids nodes_hitrates nodes_hitrates_as_tensor \
            nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids nodes_truenodeids nodes_values nodes_values_as_tensor post_transform")
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "TreeEnsemble",
        "aggregate_function leaf_targetids leaf_weights membership_values n_targets nodes_falseleafs nodes_falsenodeids nodes_featureids \
         nodes_hitrates nodes_missing_value_tracks_true nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids post_transform tree_roots",
        general,
    ),
    many(
        "TreeEnsembleClassifier",
        attributes!(
            "class_ids class_nodeids class_treeids class_weights class_weights_as_tensor classlabels_int64s classlabels_strings"
        ),
        classify,
    ),
    one(
        "TreeEnsembleRegressor",
        attributes!(
            "aggregate_function n_targets target_ids target_nodeids target_treeids target_weights target_weights_as_tensor"
        ),
        |n| {
            let trees = Ensemble::listed(
                n,
                [
                    "target_treeids",
                    "target_nodeids",
                    "target_ids",
                    "target_weights",
                    "target_weights_as_tensor",
                ],
            )?;
            let scores = trees.scores(
                n,
                n.positive("n_targets", Some(1))?,
                n.choice("aggregate_function", &AGGREGATES)?,
            )?;
            Ok(Transform::of(n)?.apply(with_base(n, scores)?).convert(DType::F32))
        },
    ),
];

/// The most nodes, with a shared subtree counted at each of its places, and the most values in all of them.
const MAX_NODES: usize = 1 << 25;
const MAX_VALUES: usize = 1 << 28;

#[derive(Clone, Copy, PartialEq)]
enum Aggregate {
    Sum,
    Average,
    Min,
    Max,
}

const AGGREGATES: [(&str, Aggregate); 4] = [
    ("SUM", Aggregate::Sum),
    ("AVERAGE", Aggregate::Average),
    ("MIN", Aggregate::Min),
    ("MAX", Aggregate::Max),
];

/// In the order of their numbers.
const MODES: [&str; 7] = [
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
];

struct Split {
    mode: &'static str,
    feature: usize,
    /// One, but for a test of membership.
    values: Vec<f64>,
    nan_is_true: bool,
    /// If true, and if false.
    children: [usize; 2],
}

#[derive(Default)]
struct Ensemble {
    roots: Vec<usize>,
    /// A leaf has none.
    splits: Vec<Option<Split>>,
    /// Each with its node and its target.
    weights: Vec<(usize, usize, f64)>,
}

/// Lists that must each have `count` integers.
fn columns<const N: usize>(
    n: &Call<'_, '_>,
    names: [&'static str; N],
    count: usize,
) -> Result<[Vec<i64>; N]> {
    let mut lists = [const { Vec::new() }; N];
    for (list, name) in lists.iter_mut().zip(names) {
        *list = if name == "nodes_missing_value_tracks_true" {
            n.or(name, vec![0; count])?
        } else {
            n.or(name, Vec::new())?
        };
        ensure!(list.len() == count, "`{name}` must have {count} values, not {}", list.len());
    }
    Ok(lists)
}

fn index(number: i64, count: usize, what: &str) -> Result<usize> {
    usize::try_from(number)
        .ok()
        .filter(|&it| it < count)
        .ok_or_else(|| fault!("there is no {what} {number}"))
}

impl Ensemble {
    /// From nodes that are numbered within their trees. `names` are the attributes of the leaves.
    fn listed(n: &Call<'_, '_>, names: [&'static str; 5]) -> Result<Ensemble> {
        let (modes, values) = (
            n.need::<Vec<&str>>("nodes_modes")?,
            floats(n, &["nodes_values_as_tensor", "nodes_values"])?,
        );
        ensure!(modes.len() == values.len(), "its nodes' modes and values differ in number");
        let [trees, nodes, features, yes, no, nans] = columns(
            n,
            [
                "nodes_treeids",
                "nodes_nodeids",
                "nodes_featureids",
                "nodes_truenodeids",
                "nodes_falsenodeids",
                "nodes_missing_value_tracks_true",
            ],
            modes.len(),
        )?;
        let places: HashMap<(i64, i64), usize> =
            (0..modes.len()).map(|at| ((trees[at], nodes[at]), at)).collect();
        let find = |tree: i64, node: i64| {
            places
                .get(&(tree, node))
                .copied()
                .ok_or_else(|| fault!("tree {tree} has no node {node}"))
        };
        let (mut ensemble, mut roots) = (Ensemble::default(), BTreeMap::new());
        for (at, &mode) in modes.iter().enumerate() {
            roots.entry(trees[at]).or_insert(at);
            ensemble.splits.push(match MODES[..6].iter().find(|it| **it == mode) {
                Some(mode) => Some(Split {
                    mode,
                    feature: index(features[at], 1 << 29, "feature")?,
                    values: vec![values[at]],
                    nan_is_true: nans[at] != 0,
                    children: [find(trees[at], yes[at])?, find(trees[at], no[at])?],
                }),
                None if mode == "LEAF" => None,
                None => refuse!("the mode `{}` is not supported", mode.escape_debug()),
            });
        }
        let weights = floats(n, &[names[4], names[3]])?;
        let [trees, nodes, targets] = columns(n, [names[0], names[1], names[2]], weights.len())?;
        for (at, weight) in weights.into_iter().enumerate() {
            ensemble.weights.push((
                find(trees[at], nodes[at])?,
                index(targets[at], MAX_VALUES, "target")?,
                weight,
            ));
        }
        Ok(Ensemble { roots: roots.into_values().collect(), ..ensemble })
    }

    /// Every test becomes "is above". One for equality reads a further column, which holds its outcome.
    fn forest(&self, n: &Call<'_, '_>) -> Result<(Forest, Tensor)> {
        let x = rows(n)?;
        let x = if x.dtype() == DType::F64 { x } else { x.convert(DType::F32) };
        let (width, mut forest, mut sets) =
            (x.dim(1), Forest::default(), HashMap::<(usize, Vec<u64>), usize>::new());
        self.splits
            .iter()
            .flatten()
            .try_for_each(|it| index(it.feature as i64, width, "feature").map(drop))?;
        // Programs take subnormal numbers for 0.
        let tiny =
            if x.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let below = |value: f64| if value == 0.0 { -tiny } else { value.next_down() };
        let mut split = |node: usize| {
            let &Split { mode, feature, ref values, nan_is_true, children: [yes, no] } =
                self.splits[node].as_ref()?;
            let mut column = || {
                let next = width + sets.len();
                *sets
                    .entry((feature, values.iter().map(|it| it.to_bits()).collect()))
                    .or_insert(next)
            };
            Some(match mode {
                "BRANCH_LEQ" => (feature, values[0], !nan_is_true, [yes, no]),
                "BRANCH_LT" => (feature, below(values[0]), !nan_is_true, [yes, no]),
                "BRANCH_GTE" => (feature, below(values[0]), nan_is_true, [no, yes]),
                "BRANCH_GT" => (feature, values[0], nan_is_true, [no, yes]),
                "BRANCH_NEQ" => (column(), 0.5, false, [yes, no]),
                _ => (column(), 0.5, nan_is_true, [no, yes]),
            })
        };
        for &root in &self.roots {
            forest
                .add(root, MAX_NODES.min(64 * self.splits.len()), &mut split)
                .ok_or_else(|| fault!("its trees have a cycle, or too many nodes"))?;
        }
        let mut sets = Vec::from_iter(sets);
        sets.sort_unstable_by_key(|it| it.1);
        let Some(longest) = sets.iter().map(|it| it.0.1.len().max(1)).max() else {
            return Ok((forest, x));
        };
        let members = sets.iter().flat_map(|it| {
            it.0.1
                .iter()
                .map(|&it| f64::from_bits(it))
                .chain(std::iter::repeat(f64::NAN))
                .take(longest)
        });
        let members = stored(
            n,
            "members",
            Array::from_scalars(shape![sets.len(), longest; x.dtype()], members)?,
        )?;
        let tested = x.take(
            1,
            vector(n, "tested", DType::I32, &Vec::from_iter(sets.iter().map(|it| it.0.0)))?,
        );
        let outcomes = tested
            .is_nan()
            .select(tested, tested.unsqueeze(2).eq(members).any(2).convert(x.dtype()));
        Ok((forest, Tensor::concat([x, outcomes], 1)))
    }

    /// `[rows, targets]`, in f64 for such an input and otherwise in f32.
    fn scores(&self, n: &Call<'_, '_>, targets: usize, aggregate: Aggregate) -> Result<Tensor> {
        ensure!(!self.roots.is_empty(), "it has no trees");
        let ((forest, x), mut own) = (self.forest(n)?, vec![Vec::new(); self.splits.len()]);
        for &(node, target, weight) in &self.weights {
            own[node].push((index(target as i64, targets, "target")?, weight));
        }
        let (neutral, combine): (f64, fn(f64, f64) -> f64) = match aggregate {
            Aggregate::Min => (f64::INFINITY, f64::min),
            Aggregate::Max => (f64::NEG_INFINITY, f64::max),
            _ => (0.0, |a, b| a + b),
        };
        // A booster has one tree for each target in turn, so that a leaf needs only one value.
        let mut tree_of = forest.origins.iter().zip(forest.trees_by_node());
        let takes_turns = neutral == 0.0
            && self.roots.len().is_multiple_of(targets)
            && tree_of.all(|(&node, tree)| own[node].iter().all(|it| it.0 == tree % targets));
        let (width, count) = (if takes_turns { 1 } else { targets }, forest.origins.len());
        ensure!(
            count.saturating_mul(width) <= MAX_VALUES,
            "its {count} nodes have more than {MAX_VALUES} values"
        );
        let mut values = vec![neutral; count * width];
        for (row, &node) in values.chunks_mut(width).zip(&forest.origins) {
            own[node].iter().for_each(|&(target, weight)| {
                row[target % width] = combine(row[target % width], weight)
            });
        }
        let values =
            stored(n, "values", Array::from_scalars(shape![count, width; x.dtype()], values)?)?;
        let [trees, links, thresholds] =
            forest.arrays(x.dtype()).map_err(|error| fault!("{error}"))?;
        let tables = [
            stored(n, "trees", trees)?,
            stored(n, "links", links)?,
            stored(n, "thresholds", thresholds)?,
        ];
        let (sums, each) = (
            || forest.sums(x, tables, values, targets / width),
            || values.take(0, forest.leaves(x, tables)),
        );
        let extreme = match aggregate {
            Aggregate::Sum => return Ok(sums()),
            Aggregate::Average => return Ok(sums() / self.roots.len()),
            Aggregate::Min => each().min(1),
            Aggregate::Max => each().max(1),
        };
        Ok(extreme.eq(neutral).select(0, extreme))
    }
}

fn base(n: &Call<'_, '_>) -> Result<Vec<f64>> {
    floats(n, &["base_values_as_tensor", "base_values"])
}

fn with_base(n: &Call<'_, '_>, scores: Tensor) -> Result<Tensor> {
    let base = base(n)?;
    ensure!(
        base.is_empty() || scores.size(1) == base.len(),
        "it has {} base values for {} scores",
        base.len(),
        scores.size(1)
    );
    Ok(if base.is_empty() { scores } else { scores + vector(n, "base", scores.dtype(), &base)? })
}

fn classify(n: &Call<'_, '_>) -> Result<Vec<Tensor>> {
    let mut trees = Ensemble::listed(
        n,
        ["class_treeids", "class_nodeids", "class_ids", "class_weights", "class_weights_as_tensor"],
    )?;
    let (labels, transform) = (labels(n, "classlabels_int64s")?, Transform::of(n)?);
    let table = vector(n, "labels", DType::I64, &labels)?;
    if labels.len() != 2 || trees.weights.iter().any(|it| it.1 != trees.weights[0].1) {
        ensure!(!labels.is_empty(), "it has no labels");
        let scores = with_base(n, trees.scores(n, labels.len(), Aggregate::Sum)?)?;
        return Ok(vec![
            table.take(0, scores.argmax(1)),
            transform.apply(scores).convert(DType::F32),
        ]);
    }
    // The trees of two classes give the second's score: a probability if none is negative, and else a margin.
    trees.weights.iter_mut().for_each(|it| it.1 = 0);
    let score = trees.scores(n, 1, Aggregate::Sum)? + base(n)?.last().copied().unwrap_or(0.0);
    let is_probability = transform == Transform::None && trees.weights.iter().all(|it| it.2 >= 0.0);
    let (even, first) = if is_probability { (0.5, 1.0 - score) } else { (0.0, -score) };
    let is_second = score.squeeze(1).gt(even).convert(DType::I32);
    Ok(vec![
        table.take(0, is_second),
        transform.apply(Tensor::concat([first, score], 1)).convert(DType::F32),
    ])
}

/// The form of opset 5, whose leaves are listed apart.
fn general(n: &Call<'_, '_>) -> Result<Tensor> {
    let (modes, values, weights) = (
        floats(n, &["nodes_modes"])?,
        floats(n, &["nodes_splits"])?,
        floats(n, &["leaf_weights"])?,
    );
    let (count, members) = (modes.len(), floats(n, &["membership_values"])?);
    ensure!(count == values.len(), "its nodes' modes and splits differ in number");
    let [features, yes, no, yes_leaves, no_leaves, nans] = columns(
        n,
        [
            "nodes_featureids",
            "nodes_truenodeids",
            "nodes_falsenodeids",
            "nodes_trueleafs",
            "nodes_falseleafs",
            "nodes_missing_value_tracks_true",
        ],
        count,
    )?;
    let child = |number: i64, is_leaf: i64| {
        if is_leaf == 0 {
            index(number, count, "node")
        } else {
            Ok(count + index(number, weights.len(), "leaf")?)
        }
    };
    let (mut trees, mut sets) = (Ensemble::default(), members.split(|it| it.is_nan()));
    for at in 0..count {
        let mode = MODES[index(modes[at] as i64, MODES.len(), "mode")?];
        let values = if mode == "BRANCH_MEMBER" {
            sets.next().ok_or_else(|| fault!("`membership_values` has too few sets"))?
        } else {
            &values[at..=at]
        };
        let children = [child(yes[at], yes_leaves[at])?, child(no[at], no_leaves[at])?];
        trees.splits.push(Some(Split {
            mode,
            feature: index(features[at], 1 << 29, "feature")?,
            values: values.into(),
            nan_is_true: nans[at] != 0,
            children,
        }));
    }
    let [targets] = columns(n, ["leaf_targetids"], weights.len())?;
    for (&target, &weight) in targets.iter().zip(&weights) {
        trees.weights.push((trees.splits.len(), index(target, MAX_VALUES, "target")?, weight));
        trees.splits.push(None);
    }
    trees.roots = n
        .need::<Vec<i64>>("tree_roots")?
        .into_iter()
        .map(|it| index(it, count, "node"))
        .collect::<Result<_>>()?;
    let aggregate = [Aggregate::Average, Aggregate::Sum, Aggregate::Min, Aggregate::Max]
        [index(n.or("aggregate_function", 1)?, 4, "aggregate function")?];
    let transform =
        Transform::ALL[index(n.or("post_transform", 0)?, Transform::ALL.len(), "transform")?].1;
    Ok(transform
        .apply(trees.scores(n, n.positive("n_targets", None)?, aggregate)?)
        .convert(n.shape(0)?.dtype()))
}
