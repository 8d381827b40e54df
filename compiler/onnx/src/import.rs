//! Turning a model into one program for each bucket.

use crate::ops::Noise;
use std::collections::BTreeSet;
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    sync::Arc,
};
use zmlc_runtime::Size;

use zmlc_compiler::{ArtifactBuilder, Program, Retrace, Tensor, labelled, trace, trace_with_taps};
use zmlc_runtime::{Weights, shapes::Escaped};

use crate::{
    ImportOptions,
    arrays::Arrays,
    fault::{Fault, Result, ensure, fault, refuse},
    inputs::{self, Input},
    model::Parsed,
    ops::NEWEST_OPSET,
    order::output_names,
    proto::Graph,
    survey::{self, Functions},
    value::Value,
    walk::{Scope, Walk},
};

/// A model's programs, and the weights that they share.
#[derive(Debug, Clone)]
pub struct Imported {
    programs: Vec<Program>,
    weights: Weights,
    dimensions: Vec<Dimension>,
    retrace: Retrace,
}

/// With the axes of the inputs and of the outputs that have it.
#[derive(Debug, Clone)]
struct Dimension {
    name: String,
    places: [Vec<(String, usize)>; 2],
}

impl Imported {
    /// One for each combination of sizes, in the order of [`Dims::combinations`](zmlc_compiler::Dims::combinations).
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// The initializers that the programs take. Small ones are compiled in instead.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Adds the programs as the buckets of an entry, with their weights and dimensions.
    pub fn add_to(&self, builder: &mut ArtifactBuilder, entry: &str) {
        builder
            .buckets(entry, &self.programs)
            .weights(&self.weights)
            .retrace(entry, self.retrace.clone());
        for Dimension { name, places } in &self.dimensions {
            let [inputs, outputs] = places
                .each_ref()
                .map(|it| Vec::from_iter(it.iter().map(|(array, axis)| (&**array, *axis))));
            builder.dimension(entry, name, &inputs, &outputs);
        }
    }
}

struct Importer<'m> {
    graph: &'m Graph,
    version: i64,
    functions: Functions<'m>,
    arrays: RefCell<Arrays<'m>>,
    inputs: Vec<Input<'m>>,
    fixed: Vec<(&'m str, Value)>,
    outputs: Vec<&'m str>,
    taps: bool,
    seeds: BTreeSet<Option<u32>>,
    ranges: Vec<(&'m str, Size)>,
}

pub(crate) fn import(model: &Arc<Parsed>, options: &ImportOptions) -> Result<Imported> {
    let importer = Importer::new(model, options)?;
    let mut programs = Vec::new();
    for sizes in options.dims.combinations() {
        let flags = sizes.iter().map(|(name, size)| format!(" {}={size}", Escaped(name)));
        programs.push(importer.program(&sizes).map_err(|fault| match sizes.is_empty() {
            true => fault,
            false => fault!("{}\n  with the sizes{}", fault.message, String::from_iter(flags)),
        })?);
    }
    let smallest = options.dims.combinations().next().unwrap_or_default();
    let dimension = |(name, sizes): (&str, &[usize])| {
        let of_input = |input: &Input<'_>| {
            Vec::from_iter(
                input.open().filter(|it| it.0 == name).map(|(_, axis)| (input.name.into(), axis)),
            )
        };
        // With several sizes the buckets themselves show which axes follow.
        let outputs = if sizes.len() == 1 {
            importer.following(name, &smallest, &programs[0])
        } else {
            Vec::new()
        };
        Dimension {
            name: name.into(),
            places: [importer.inputs.iter().flat_map(of_input).collect(), outputs],
        }
    };
    let dimensions = options.dims.iter().map(dimension).collect();
    let used: HashSet<&str> =
        programs.iter().flat_map(|it| it.signature().weights()).map(|it| &*it.name).collect();
    let weights =
        importer.arrays.into_inner().weights.into_iter().filter(|(name, _)| used.contains(&**name));
    let (weights, retrace) =
        (Weights::from_arrays(weights), retrace(model.clone(), options.clone()));
    Ok(Imported { weights, programs, dimensions, retrace })
}

fn retrace(model: Arc<Parsed>, options: ImportOptions) -> Retrace {
    Retrace(Arc::new(move |sizes| {
        let importer = Importer::new(&model, &options).ok()?;
        options.dims.iter().all(|(name, _)| sizes.contains_key(name)).then_some(())?;
        importer.program(sizes).ok()
    }))
}

impl<'m> Importer<'m> {
    fn new(model: &'m Parsed, options: &'m ImportOptions) -> Result<Importer<'m>> {
        let graph = model.proto.graph.as_ref().ok_or_else(|| fault!("it has no graph"))?;
        let (mut outputs, mut seen) = (output_names(graph), HashSet::new());
        outputs.extend(options.outputs.iter().map(String::as_str));
        outputs.retain(|&name| seen.insert(name));
        ensure!(!outputs.is_empty(), "it has no outputs");
        let (inputs, of_inputs) = inputs::read(graph, &options.dims, options.fixed.as_ref());
        let functions = Functions::of(&model.proto);
        let of_nodes = survey::unsupported(&model.proto, &functions, &graph.nodes, &outputs)?;
        match &[of_nodes, of_inputs].concat()[..] {
            [] => {}
            [only] => refuse!("{only}"),
            all => refuse!("it has {} problems\n  {}", all.len(), all.join("\n  ")),
        }
        let (mut arrays, mut fixed) = (Arrays::new(&model.content, &model.folder), Vec::new());
        for given in options.fixed.iter() {
            for (name, shape) in given.iter() {
                fixed.push((
                    name,
                    arrays.keep(name, given.read(name)?.reshape(shape.sizes())?, true),
                ));
            }
        }
        Ok(Importer {
            graph,
            version: survey::version(&model.proto.opsets).unwrap_or(NEWEST_OPSET),
            functions,
            arrays: arrays.into(),
            inputs,
            fixed,
            outputs,
            taps: options.taps,
            ranges: options.dims.ranges().collect(),
            seeds: Noise::seeds(&model.proto),
        })
    }

    /// Loops stay loops, unless one of them cannot.
    fn program(&self, sizes: &BTreeMap<&str, usize>) -> Result<Program> {
        let inputs = Vec::from_iter(self.inputs.iter().map(|input| input.name));
        let walk = |unrolls| Walk {
            arrays: &self.arrays,
            functions: &self.functions,
            inputs: &inputs,
            unrolls,
            wants_unrolling: Cell::new(false),
            rehearses: Cell::new(false),
            nodes: Cell::new(0),
            orders: RefCell::default(),
            read: Cell::new(0),
            noise: RefCell::default(),
        };
        let rolled = walk(false);
        let program =
            self.trace(&rolled, sizes).or_else(|fault| match rolled.wants_unrolling.get() {
                true => self.trace(&walk(true), sizes),
                false => Err(fault),
            })?;
        program
            .with_input_names(&inputs)
            .and_then(|it| it.with_output_names(&self.outputs))
            .map_err(Fault::new)
    }

    fn trace(&self, walk: &Walk<'_, 'm>, sizes: &BTreeMap<&str, usize>) -> Result<Program> {
        let mut failure = None;
        let forward = |(): &(), inputs| {
            self.forward(walk, inputs).map_err(|it| failure = Some(it)).unwrap_or_default()
        };
        let sizes = sizes
            .iter()
            .map(|(&name, &size)| (name, size.into()))
            .chain(self.ranges.iter().copied())
            .collect();
        let shapes = Vec::from_iter(self.inputs.iter().map(|input| input.shape(&sizes)));
        shapes.iter().try_for_each(|shape| shape.validate())?;
        let program = if self.taps {
            trace_with_taps(&(), forward, shapes)
        } else {
            trace(&(), forward, shapes)
        };
        failure.map_or(program.map_err(Fault::new), Err)
    }

    fn forward(&self, walk: &Walk<'_, 'm>, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        walk.noise.replace(Noise::new(&self.seeds));
        let mut scope = Scope::root(walk, self.version);
        scope.bind_initializers(self.graph);
        self.fixed.iter().for_each(|(name, value)| scope.bind(name, value.clone(), None));
        for (index, (input, tensor)) in self.inputs.iter().zip(inputs).enumerate() {
            scope.bind(input.name, Value::Traced(tensor), Some(index));
        }
        let output = |(name, value): (&&str, Value)| {
            let label = format!("output `{}`", Escaped(name));
            let tensor = labelled(&label, || value.tensor()).map_err(Fault::new)?;
            tensor.map_err(|fault| fault!("{label}: {}", fault.message))
        };
        self.outputs.iter().zip(scope.run(&self.graph.nodes, &self.outputs)?).map(output).collect()
    }

    /// The axes of the outputs of `program`, which has these sizes, that change with one dimension.
    /// A file's own word on that is often wrong, so the model is traced at another size.
    fn following(
        &self,
        name: &str,
        sizes: &BTreeMap<&str, usize>,
        program: &Program,
    ) -> Vec<(String, usize)> {
        let with = |size: usize| {
            sizes.iter().map(|(&it, &own)| (it, if it == name { size } else { own })).collect()
        };
        let others = [sizes[name].saturating_add(1), sizes[name].saturating_mul(2)];
        let Some(other) = others.into_iter().find_map(|size| self.program(&with(size)).ok()) else {
            return Vec::new();
        };
        let mut places = Vec::new();
        for (own, other) in program.signature().outputs().iter().zip(other.signature().outputs()) {
            let pairs = own.shape.extents().zip(other.shape.extents()).enumerate();
            places.extend(
                pairs
                    .filter(|(_, (a, b))| a != b && a.fixed().is_some())
                    .map(|(axis, _)| (own.name.clone(), axis)),
            );
        }
        places
    }
}
