//! Finding the ranges that products' inputs take, by running a model in floats on examples.

use std::collections::HashMap;

use zmlc_runtime::{
    Array, Parameter, Params, PlatformKind, ProductType, Signature, Weights, internal::WeightFiles,
    shapes::Escaped,
};

use super::ArtifactBuilder;
use crate::{
    Error, Program, Result,
    claims::{Runner, Subject, call},
    cpu,
    ir::Calibrated,
};

impl ArtifactBuilder {
    /// Gives examples of the inputs, from which [`ProductType::Int8`] takes its ranges. It may be called for several sets.
    ///
    /// Each array has an input's name, unless there is only one of both. It has that input's shape in
    /// some bucket, or more items along its first axis, or one more axis before that.
    pub fn calibrate(&mut self, examples: &Weights) -> &mut Self {
        self.examples.push(examples.clone());
        self
    }

    /// Gives the programs of each entry the ranges that it has on the examples that fit it.
    pub(super) fn find_ranges(&mut self) -> Result<()> {
        let mut found: Vec<Vec<Calibrated>> = vec![Vec::new(); self.entries.len()];
        for examples in &self.examples {
            let mut is_used = false;
            for ((_, programs), ranges) in self.entries.iter().zip(&mut found) {
                let programs = programs
                    .iter()
                    .map(|it| it.for_examples(examples, self.limit))
                    .collect::<Result<Vec<_>>>()?;
                let fitting =
                    programs.iter().filter_map(|it| Some((it, calls(it.signature(), examples)?)));
                let Some((program, calls)) = fitting.min_by_key(|it| it.1.count) else { continue };
                if self.precision.unwrap_or(program.precision()) != ProductType::Int8 {
                    return Err(Error::Invalid("calibration needs the precision int8".into()));
                }
                self.observe(program, (examples, &calls), ranges)?;
                is_used = true;
            }
            if !is_used {
                return Err(self.misfit(examples));
            }
        }
        for ((_, programs), ranges) in
            self.entries.iter_mut().zip(found).filter(|it| !it.1.is_empty())
        {
            programs.iter_mut().for_each(|program| program.ranges = ranges.clone().into());
        }
        Ok(())
    }

    fn misfit(&self, examples: &Weights) -> Error {
        let held = examples.iter().map(|(name, shape)| format!("{}: {shape}", Escaped(name)));
        let programs = self.entries.iter().flat_map(|(_, programs)| programs);
        let taken = programs.map(|it| format!("\n  a program takes: {}", it.signature()));
        Error::Invalid(format!(
            "{} holds no examples of a program's inputs\n  it holds:        ({}){}",
            examples.origin(),
            Vec::from_iter(held.take(12)).join(", "),
            String::from_iter(taken.take(4)),
        ))
    }

    /// Widens `ranges`, which may be empty, to those of these calls.
    fn observe(
        &self,
        program: &Program,
        (examples, calls): (&Weights, &Calls),
        ranges: &mut Vec<Calibrated>,
    ) -> Result<()> {
        let subject = Subject::new(program.clone());
        let Some(mut graph) = subject.graph().cloned() else { return Ok(()) };
        let sites = cpu::observe(&mut graph);
        if sites.is_empty() {
            return Ok(());
        } else if ranges.is_empty() {
            *ranges = sites;
        } else if !ranges
            .iter()
            .map(|it| (it.location, &it.weights))
            .eq(sites.iter().map(|it| (it.location, &it.weights)))
        {
            let origin = examples.origin();
            return Err(Error::Invalid(format!(
                "at the sizes of {origin}, the model has other layers than at those of the earlier examples"
            )));
        }
        let weights = || program.signature().weights();
        let files = WeightFiles::of(weights());
        let found =
            weights().map(|it| Ok((&*it.name, self.find_weight(it, &self.given(it, &files)?)?.2)));
        let stored: HashMap<&str, Array> = found.collect::<Result<_>>()?;
        let (stored, ops) = (&|name: &str| stored.get(name).cloned(), &self.probing.ops);
        let platform = self.platform.clone().filter(|it| it.kind() == PlatformKind::Cpu);
        let mut runner = Runner { platform, ops, stored, params: Params::default() };
        let executable = runner.load(&subject.runnable(graph)?)?;

        tracing::info!("calibrating on {}, in {} call(s)", examples.origin(), calls.count);
        let arrays = calls.names.iter().map(|name| examples.read(name));
        let arrays = arrays.collect::<Result<Vec<_>, _>>()?;
        for index in 0..calls.count {
            // The last call overlaps the one before it, if too few items are left.
            let part = |(input, array): (&Parameter, &Array)| {
                let (all, len) = (array.bytes(), input.shape.byte_size());
                let start = (index * len).min(all.len() - len);
                Array::from_bytes(input.shape.clone(), all.slice(start..start + len))
            };
            let inputs = program.signature().inputs().zip(&arrays).map(part);
            let ends = call(&executable, &inputs.collect::<Result<Vec<_>, _>>()?)?;
            for (site, ends) in ranges.iter_mut().zip(ends.chunks(2)) {
                let ([least, most], low, high) = (
                    site.range.map(f32::from_bits),
                    ends[0].item::<f32>()?,
                    ends[1].item::<f32>()?,
                );
                if !(low.is_finite() && high.is_finite()) {
                    let (origin, place) = (examples.origin(), site.location);
                    return Err(Error::Invalid(format!(
                        "with the examples of {origin}, the input of {place} is not finite"
                    )));
                }
                site.range = [least.min(low), most.max(high)].map(f32::to_bits);
            }
        }
        Ok(())
    }
}

/// How examples serve a program.
struct Calls {
    /// That of each input's array.
    names: Vec<String>,
    count: usize,
}

fn calls(signature: &Signature, examples: &Weights) -> Option<Calls> {
    let only =
        examples.iter().next().filter(|_| examples.len() == 1 && signature.inputs().count() == 1);
    let (mut names, mut shares) = (Vec::new(), Vec::new());
    for Parameter { name, shape: taken, .. } in signature.inputs() {
        let (name, shape) = only.or_else(|| Some((name, examples.shape(name).ok()?)))?;
        let (given, own) = (Vec::from_iter(shape.sizes()), Vec::from_iter(taken.sizes()));
        let fits = given == own
            || given.get(1..).is_some_and(|rest| rest == own || Some(rest) == own.get(1..));
        (fits && shape.dtype() == taken.dtype() && shape.len() >= taken.len() && !taken.is_empty())
            .then_some(())?;
        names.push(name.to_owned());
        shares.extend(
            (shape.len() > taken.len()).then_some([shape.len(), taken.len()].map(|it| it as u128)),
        );
    }
    // An input is the same in all calls, or has as many items as the others.
    let [all, each] = shares.first().copied().unwrap_or([1; 2]);
    let agree = shares.iter().all(|it| it[0] * each == it[1] * all);
    (agree && !names.is_empty()).then_some(Calls { names, count: all.div_ceil(each) as usize })
}
