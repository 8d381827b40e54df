//! One entry of an artifact, whose requests are joined along a batch: a range whose rows are independent, or a dimension that was declared so.

use std::ops::Range;

use prometheus::Histogram;
use serde::Serialize;
use zmlc_runtime::{
    Arg, Array, DType, LoadedArtifact, LoadedEntry, Shape,
    artifact::{Declaration, Dimension},
    shapes::Escaped,
};

use super::tensors;
use crate::{
    ServerOptions,
    batcher::{Batch, Batcher},
    failure::{Answer, Failure},
    models::Reason,
};

/// The most bytes of results for a request that takes several calls.
const RESULTS: usize = 256 << 20;

/// An input or an output, as the protocol describes it.
#[derive(Clone, Serialize)]
pub(super) struct Tensor {
    pub name: String,
    pub datatype: &'static str,
    /// -1 where it may vary.
    shape: Vec<i64>,
    #[serde(skip)]
    pub dtype: DType,
}

pub(crate) struct ServedProgram {
    pub(super) inputs: Vec<Tensor>,
    pub(super) outputs: Vec<Tensor>,
    pub batcher: Batcher<Program>,
}

/// It takes and gives arrays in the order of its signature.
pub(crate) struct Program {
    entry: LoadedEntry,
    names: [Vec<String>; 2],
    rows: Option<Rows>,
}

/// Where the batch dimension lies.
struct Rows {
    inputs: Vec<Option<usize>>,
    outputs: Vec<usize>,
    /// Its largest size.
    most: usize,
    /// A request with fewer is refused, which company must not change.
    least: usize,
}

/// The axis at which the array `name` has a dimension, if it has it once.
fn axis(places: &[(String, usize)], name: &str) -> Option<usize> {
    let mut axes = places.iter().filter(|place| place.0 == name).map(|place| place.1);
    axes.next().filter(|_| axes.next().is_none())
}

impl ServedProgram {
    pub fn new(
        model: &LoadedArtifact,
        name: &str,
        options: &ServerOptions,
        sizes: Histogram,
    ) -> Result<Self, Reason> {
        let entry = model.entry_point(name)?;
        let (buckets, dimensions) = (entry.entry().buckets(), entry.entry().dimensions());
        let inputs = buckets
            .clone()
            .map(|it| it.signature().inputs().map(|it| (&*it.name, &it.shape)).collect());
        let outputs = buckets
            .map(|it| it.signature().outputs().iter().map(|it| (&*it.name, &it.shape)).collect());
        let top = entry.entry().largest().signature();
        let names = [
            Vec::from_iter(top.inputs().map(|it| &it.name)),
            Vec::from_iter(top.outputs().iter().map(|it| &it.name)),
        ];
        // The places of some of the axes that vary, among the inputs and among the outputs.
        let places = |range: Option<usize>| {
            [0, 1].map(|side| {
                let own = top.varying().into_iter().flat_map(|all| {
                    [&all.inputs, &all.outputs][side]
                        .iter()
                        .filter(move |it| range.is_none() || all.range_of(it) == range)
                });
                Vec::from_iter(own.map(|it| (names[side][it.array].clone(), it.axis)))
            })
        };
        let varying = places(None);
        let inputs = described(
            inputs.collect(),
            dimensions.iter().flat_map(|it| flexible(it, &it.inputs)).chain(&varying[0]),
        )?;
        let outputs = described(
            outputs.collect(),
            dimensions.iter().flat_map(|it| flexible(it, &it.outputs)).chain(&varying[1]),
        )?;
        let declared = dimensions.iter().filter(|it| it.declared == Declaration::Batch);
        let declared = declared.filter_map(|it| {
            Some(([it.inputs.clone(), it.outputs.clone()], 0..=*it.sizes.last()?))
        });
        let proven = top.varying().and_then(|it| it.batch).map(|range| {
            (places(Some(range)), top.ranges()[range].least..=top.ranges()[range].most)
        });
        let rows = declared.chain(proven).find_map(|(places, sizes)| {
            let rows = Rows {
                inputs: inputs.iter().map(|input| axis(&places[0], &input.name)).collect(),
                outputs: outputs
                    .iter()
                    .map(|output| axis(&places[1], &output.name))
                    .collect::<Option<_>>()?,
                least: *sizes.start(),
                most: *sizes.end(),
            };
            (rows.inputs.iter().flatten().count() == places[0].len()).then_some(rows)
        });
        entry.preload()?;
        let names = [&inputs, &outputs].map(|side| side.iter().map(|it| it.name.clone()).collect());
        let batcher = Batcher::start(Program { entry, names, rows }, options.batching(), sizes)?;
        Ok(ServedProgram { inputs, outputs, batcher })
    }
}

/// `places`, if calls may give the dimension sizes that have no bucket.
fn flexible<'a>(dimension: &Dimension, places: &'a [(String, usize)]) -> &'a [(String, usize)] {
    if dimension.declared == Declaration::Exact { &[] } else { places }
}

/// Describes the inputs or the outputs, given those of each bucket.
fn described<'a>(
    buckets: Vec<Vec<(&str, &Shape)>>,
    flexible: impl Iterator<Item = &'a (String, usize)> + Clone,
) -> Result<Vec<Tensor>, Reason> {
    let kinds = |arrays: &[(&str, &Shape)]| {
        arrays
            .iter()
            .map(|(name, it)| (name.to_string(), it.dtype(), it.rank()))
            .collect::<Vec<_>>()
    };
    if buckets.iter().any(|bucket| kinds(bucket) != kinds(&buckets[0])) {
        return Err("its buckets differ in more than their sizes".into());
    }
    let describe = |(index, &(name, shape)): (usize, &(&str, &Shape))| {
        let dtype = shape.dtype();
        let unknown =
            || format!("`{}` is {dtype}, which the protocol has no name for", Escaped(name));
        let size = |(axis, size): (usize, usize)| {
            let differs = buckets.iter().any(|bucket| bucket[index].1.dims()[axis].size() != size);
            if differs || flexible.clone().any(|it| (&*it.0, it.1) == (name, axis)) {
                -1
            } else {
                size as i64
            }
        };
        let (datatype, shape) = (
            tensors::name_of(dtype).ok_or_else(unknown)?,
            shape.sizes().enumerate().map(size).collect(),
        );
        Ok(Tensor { name: name.into(), datatype, shape, dtype })
    };
    buckets[0].iter().enumerate().map(describe).collect()
}

impl Rows {
    /// The rows of a request, if its inputs agree on them.
    fn count(&self, inputs: &[Array]) -> Option<usize> {
        let mut counts = inputs
            .iter()
            .zip(&self.inputs)
            .filter_map(|(it, axis)| Some(it.shape().sizes().nth((*axis)?)));
        let first = counts.next()??;
        counts.all(|count| count == Some(first)).then_some(first)
    }
}

impl Program {
    fn call(&self, inputs: &[Array]) -> Answer<Vec<Array>> {
        self.check_results(inputs)?;
        let results = self.entry.call(Arg::named(self.names[0].iter().zip(inputs)))?;
        Ok(self.names[1]
            .iter()
            .map(|name| results.get(name)?.to_array())
            .collect::<Result<_, _>>()?)
    }

    /// A small request can ask for very many rows.
    fn check_results(&self, inputs: &[Array]) -> Answer<()> {
        let entry = self.entry.entry();
        let calls =
            entry.dimensions().iter().filter(|it| it.declared == Declaration::Batch).filter_map(
                |it| {
                    let (name, axis) = it.inputs.first()?;
                    let input = &inputs[self.names[0].iter().position(|known| known == name)?];
                    Some(input.shape().sizes().nth(*axis)?.div_ceil((*it.sizes.last()?).max(1)))
                },
            );
        let calls = calls.fold(1, usize::saturating_mul);
        let bytes = entry
            .buckets()
            .map(|it| it.signature().outputs().iter().map(|it| it.shape.byte_size()).sum());
        match calls > 1 && calls.saturating_mul(bytes.max().unwrap_or(0)) > RESULTS {
            true => Err(Failure::invalid(format!(
                "the results could pass {RESULTS} bytes; send fewer rows at a time"
            ))),
            false => Ok(()),
        }
    }
}

impl Batch for Program {
    type Input = Vec<Array>;
    type Output = Vec<Array>;

    fn joins(&self, batch: &[Vec<Array>], next: &Vec<Array>) -> bool {
        let Some(rows) = &self.rows else { return false };
        let alike = |((a, b), axis): ((&Array, &Array), &Option<usize>)| match *axis {
            Some(axis) => resized(a.shape(), axis, 0) == resized(b.shape(), axis, 0),
            None => a.shape() == b.shape() && a.bytes() == b.bytes(),
        };
        let fits = |it: &Vec<Array>| {
            rows.count(it).filter(|count| (rows.least..=rows.most).contains(count))
        };
        let total: Option<usize> = batch.iter().chain([next]).map(fits).sum();
        total.is_some_and(|total| total <= rows.most)
            && batch[0].iter().zip(next).zip(&rows.inputs).all(alike)
    }

    fn run(&self, batch: &[Vec<Array>]) -> Answer<Vec<Vec<Array>>> {
        let (Some(rows), [_, _, ..]) = (&self.rows, batch) else {
            return Ok(vec![self.call(&batch[0])?]);
        };
        let counts: Vec<usize> = batch.iter().filter_map(|inputs| rows.count(inputs)).collect();
        let join = |(index, axis): (usize, &Option<usize>)| match *axis {
            Some(axis) => joined(
                batch
                    .iter()
                    .map(|inputs| &inputs[index])
                    .zip(counts.iter().map(|&it| 0..it))
                    .collect(),
                axis,
            ),
            None => Ok(batch[0][index].clone()),
        };
        let outputs =
            self.call(&rows.inputs.iter().enumerate().map(join).collect::<Answer<Vec<_>>>()?)?;
        let mut end = 0;
        let own = counts.iter().map(|count| {
            end += count;
            outputs
                .iter()
                .zip(&rows.outputs)
                .map(|(all, &axis)| joined(vec![(all, end - count..end)], axis))
                .collect()
        });
        own.collect()
    }
}

fn resized(shape: &Shape, axis: usize, size: usize) -> Shape {
    Shape::new(
        shape.dtype(),
        shape.sizes().enumerate().map(|(at, own)| if at == axis { size } else { own }),
    )
}

/// Some positions along `axis` of each of these arrays, one after another.
fn joined(parts: Vec<(&Array, Range<usize>)>, axis: usize) -> Answer<Array> {
    let shape = resized(parts[0].0.shape(), axis, parts.iter().map(|part| part.1.len()).sum());
    let outer = if shape.is_empty() { 0 } else { shape.sizes().take(axis).product() };
    let row = shape.sizes().skip(axis + 1).fold(shape.dtype().size(), usize::saturating_mul);
    let mut bytes = Vec::with_capacity(shape.byte_size());
    for (index, (array, rows)) in
        (0..outer).flat_map(|index| parts.iter().map(move |part| (index, part)))
    {
        let first = index * array.shape().dims()[axis].size() + rows.start;
        bytes.extend_from_slice(&array.bytes()[first * row..][..rows.len() * row]);
    }
    Array::from_bytes(shape, bytes).map_err(Failure::internal)
}

#[test]
fn rows_are_joined_and_cut_along_any_axis() {
    use zmlc_runtime::shape;
    let [a, b] = [(1, 0..2), (2, 2..6)]
        .map(|(rows, all)| Array::from_scalars(shape![2, rows; i16], all).unwrap());
    let both = joined(vec![(&a, 0..1), (&b, 0..2)], 1).unwrap();
    assert_eq!(
        (both.shape(), both.to_vec::<i16>().unwrap()),
        (&shape![2, 3; i16], vec![0, 2, 3, 1, 4, 5])
    );
    assert_eq!(joined(vec![(&both, 1..3)], 1).unwrap().bytes(), b.bytes());
}
