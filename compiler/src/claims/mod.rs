//! Testing what a user declares of a dimension: that its rows are independent, or that zeros at its end change nothing.
//!
//! The dimension is followed through each bucket's graph. That proves most batches, and refutes those whose rows
//! are combined. Where only the data decides, as under an attention mask, seeded probes are run at two sizes.

mod axes;
mod blame;
mod constants;
mod flow;
mod probe;
mod rows;
mod subject;
mod tokens;
mod values;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    rc::Rc,
    sync::Arc,
};

use zmlc_runtime::{
    artifact::{Declaration, Dimension},
    internal::same_names,
    shapes::Escaped,
};

use self::{flow::Flow, probe::Prober, subject::axes};
pub(crate) use self::{
    probe::{Runner, call},
    subject::Subject,
};
use crate::{Error, Program, Result, ir::Place};

/// Traces an imported model again, with these sizes for its dimensions.
#[doc(hidden)]
#[derive(Clone)]
pub struct Retrace(pub Arc<RetraceFn>);

type RetraceFn = dyn Fn(&BTreeMap<&str, usize>) -> Option<Program> + Send + Sync;

impl fmt::Debug for Retrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Retrace")
    }
}

/// One declared dimension of an entry.
pub(crate) struct Claim<'a> {
    pub entry: &'a str,
    pub dimension: &'a Dimension,
    /// All of the entry's.
    pub dimensions: &'a [Dimension],
    pub retrace: Option<&'a Retrace>,
}

/// The programs that differ only in the claim's dimension, by its size.
type Series = BTreeMap<usize, Rc<Subject>>;

impl Claim<'_> {
    /// Fails if the claim does not hold for these buckets. Gives other programs if it holds only for those.
    pub fn test(
        &self,
        programs: &[Program],
        runner: &mut Runner<'_>,
    ) -> Result<Option<Vec<Program>>> {
        let buckets = Vec::from_iter(programs.iter().map(|it| Rc::new(Subject::new(it.clone()))));
        let mut all: BTreeMap<Vec<usize>, Series> = BTreeMap::new();
        for bucket in buckets.iter().filter(|it| it.size(self.dimension) > 0) {
            let series = all.entry(self.other_sizes(bucket)).or_default();
            series.insert(bucket.size(self.dimension), bucket.clone());
        }
        let (mut doubtful, mut quantized) = (Vec::new(), None);
        for (others, series) in &mut all {
            if series.len() == 1 {
                self.add_witness(series)?;
            }
            let flow = self.follow(series)?;
            quantized = quantized.or(flow.quantized);
            let is_opaque = series.values().any(|it| it.graph().is_none());
            let doubt = flow.doubt().or_else(|| size_dependence(series));
            doubtful.extend((is_opaque || doubt.is_some()).then(|| (others.clone(), doubt)));
        }
        // A size of 1 in another dimension would leave little to compare.
        let cost = |sizes: &[usize]| (sizes.contains(&1), sizes.iter().product::<usize>());
        if let Some((others, doubt)) = doubtful.into_iter().min_by_key(|it| cost(&it.0)) {
            let mut series = all[&others].clone();
            if !self.is_batch() {
                self.add_witness(&mut series)?;
            }
            let pairs = self.pairs(&series, &buckets, doubt)?;
            self.probe(&pairs, doubt, quantized.is_some(), runner)?;
        }
        let row_by_row =
            |place| buckets.iter().map(|it| self.row_by_row(it, &all, place)).collect();
        quantized.map(row_by_row).transpose()
    }

    fn is_batch(&self) -> bool {
        self.dimension.declared == Declaration::Batch
    }

    fn other_sizes(&self, subject: &Subject) -> Vec<usize> {
        let others = self.dimensions.iter().filter(|it| it.name != self.dimension.name);
        others.map(|it| subject.size(it)).collect()
    }

    fn refusal(&self, problem: impl fmt::Display, place: Option<Place>, help: &str) -> Error {
        let (entry, name) = (Escaped(self.entry), Escaped(&self.dimension.name));
        let claim = if self.is_batch() { "be a batch" } else { "be padded" };
        let place = place.map(|place| format!("\n  at {place}")).unwrap_or_default();
        Error::Invalid(format!(
            "entry `{entry}`: `{name}` cannot {claim}: {problem}{place}\n  help: {help}"
        ))
    }

    fn false_claim(&self, problem: impl fmt::Display, place: Option<Place>) -> Error {
        let help = match self.is_batch() {
            true => {
                "name the dimension whose rows are independent, or declare none and compile for each size"
            }
            false => {
                "give the model a mask in which zero means padding, or declare nothing and compile for each size"
            }
        };
        self.refusal(problem, place, help)
    }

    /// The source's program for another size of the dimension, if it can be traced again.
    fn resized(&self, like: &Subject, size: usize) -> Option<Rc<Subject>> {
        let sizes = self.dimensions.iter().map(|it| {
            (&*it.name, if it.name == self.dimension.name { size } else { like.size(it) })
        });
        let program = self.retrace?.0(&sizes.collect())?;
        let known = HashSet::<_>::from_iter(like.signature().weights().map(|it| &it.name));
        let is_alike = same_names(program.signature(), like.signature())
            && program.signature().weights().all(|it| known.contains(&it.name));
        is_alike.then(|| Rc::new(Subject::new(program)))
    }

    /// Adds a size that has no bucket. An odd one is best, since strides may have hidden something at the others.
    fn add_witness(&self, series: &mut Series) -> Result<()> {
        let (Some((&least, like)), Some(&most)) = (series.first_key_value(), series.keys().last())
        else {
            return Ok(());
        };
        let end = if self.is_batch() && most == 1 { 3 } else { most };
        let sizes = [(least * 2 / 3) | 1, least / 2, 3, 2, 1].into_iter();
        let mut sizes = sizes.filter(|size| (1..end).contains(size) && !series.contains_key(size));
        let Some(witness) = sizes.find_map(|size| self.resized(like, size)) else { return Ok(()) };
        let size = witness.size(self.dimension);
        for (own, other) in witness.signature().outputs().iter().zip(like.signature().outputs()) {
            let mut meant = Vec::from_iter(other.shape.sizes());
            axes(&self.dimension.outputs, &own.name).for_each(|axis| meant[axis] = size);
            if !own.shape.sizes().eq(meant.iter().copied()) {
                let (name, shape) = (Escaped(&own.name), &own.shape);
                let problem =
                    format!("at size {size}, output `{name}` is {shape} and not {meant:?}");
                return Err(self.false_claim(problem, None));
            }
        }
        series.insert(size, witness);
        Ok(())
    }

    /// Refuses what the graphs alone refute.
    fn follow(&self, series: &Series) -> Result<Flow> {
        let mut all = Flow::default();
        let flows = series.range(2..).filter_map(|(_, subject)| subject.follow(self.dimension));
        flows.for_each(|flow| all.inherit(&flow));
        match (self.is_batch(), all.combined, all.quantized) {
            (true, place @ Some(_), _) => Err(self.false_claim("its rows are combined", place)),
            (false, _, place @ Some(_)) => Err(self.refusal(
                "the padding would change the range in which values are quantized",
                place,
                "declare nothing and compile for each size, or use a model that is not quantized dynamically",
            )),
            _ => Ok(all),
        }
    }

    /// What to [compare](Prober::compare).
    fn pairs(
        &self,
        series: &Series,
        buckets: &[Rc<Subject>],
        doubt: Option<Place>,
    ) -> Result<Vec<[Rc<Subject>; 2]>> {
        let subjects = Vec::from_iter(series.values().cloned());
        let mut pairs = Vec::from_iter(subjects.array_windows().cloned());
        if self.is_batch() {
            pairs.extend(series.range(2..).next().map(|(_, it)| [it.clone(), it.clone()]));
        } else if pairs.is_empty() && !series.contains_key(&1) {
            // Buckets that are no grid may differ in other declared dimensions too.
            let serves = |[small, large]: &[Rc<Subject>; 2]| {
                small.size(self.dimension) < large.size(self.dimension)
                    && self.dimensions.iter().all(|it| match it.declared {
                        Declaration::Exact => small.size(it) == large.size(it),
                        _ => (1..=large.size(it)).contains(&small.size(it)),
                    })
            };
            let any = buckets.iter().flat_map(|a| buckets.iter().map(|b| [a.clone(), b.clone()]));
            pairs.extend(any.into_iter().find(serves));
            if pairs.is_empty() {
                let problem = "its positions meet, and one size cannot show that zeros do no harm";
                return Err(self.refusal(
                    problem,
                    doubt,
                    "add a bucket in which it has another size",
                ));
            }
        }
        Ok(pairs)
    }

    fn probe(
        &self,
        pairs: &[[Rc<Subject>; 2]],
        doubt: Option<Place>,
        is_quantized: bool,
        runner: &mut Runner<'_>,
    ) -> Result<()> {
        let Claim { dimension, dimensions, .. } = *self;
        tracing::info!("probing `{}` of `{}`", Escaped(&dimension.name), Escaped(self.entry));
        let mut prober =
            Prober { runner, dimension, dimensions, is_quantized, loaded: Default::default() };
        for pair in pairs {
            let pair = pair.each_ref().map(|it| &**it);
            let outcome = prober.compare(pair).map_err(|error| {
                let (place, help) = match pair[1].custom_ops().first().copied() {
                    None => (doubt, "declare nothing, and compile for each size"),
                    op => (op, "give its custom ops to `ArtifactBuilder::bind_op`"),
                };
                self.refusal(
                    format!("it must be run to be sure, and that failed: {error}"),
                    place,
                    help,
                )
            })?;
            let Some(mismatch) = outcome else { continue };
            let sizes @ [small, large] = pair.map(|it| it.size(dimension));
            let output = Escaped(&pair[0].signature().outputs()[mismatch.output].name);
            let (before, after) = mismatch.values;
            let (change, place) = match small == large {
                true => ("in another row".to_owned(), None),
                false => (
                    format!("when a size of {small} is padded to {large}"),
                    blame::culprit(prober.runner, pair, sizes, &mismatch),
                ),
            };
            let problem =
                format!("a value of output `{output}` goes from {before} to {after} {change}");
            return Err(self.false_claim(problem, place.or(doubt)));
        }
        Ok(())
    }

    /// A bucket in which each row is quantized by its own range.
    fn row_by_row(
        &self,
        bucket: &Subject,
        all: &BTreeMap<Vec<usize>, Series>,
        place: Place,
    ) -> Result<Program> {
        if bucket.size(self.dimension) < 2 {
            return Ok(bucket.program.clone());
        }
        let row =
            all[&self.other_sizes(bucket)].get(&1).cloned().or_else(|| self.resized(bucket, 1));
        let is_whole = bucket.graph().is_some() && bucket.signature().device_count() == 1;
        let row = row.filter(|row| is_whole && row.graph().is_some()).ok_or_else(|| {
            let problem = "all its rows would be quantized by one range";
            self.refusal(problem, Some(place), "add a bucket of one row, and do not shard it")
        })?;
        rows::looped(bucket, &row, self.dimension)
    }
}

/// The first place that computes something else at one size than at the next.
fn size_dependence(series: &Series) -> Option<Place> {
    let blocks = Vec::from_iter(series.values().filter_map(|it| Some(&it.graph()?.main)));
    blocks.array_windows().copied().find_map(constants::first_difference)
}
