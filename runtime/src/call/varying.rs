//! Calling a program whose sizes vary. Its arrays are padded to their bounds, and it takes the true sizes as a hidden input.

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering},
};

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

use super::arg::Given;
use crate::{Array, Buffer, Device, Error, Result, Shape, Signature, data::window, shape};

/// A named size that each call chooses by the shapes of its inputs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Range {
    /// Any text.
    pub name: String,
    /// Its smallest size.
    pub least: usize,
    /// Its largest.
    pub most: usize,
}

impl Range {
    #[doc(hidden)]
    pub fn new(name: String, least: usize, most: usize) -> Range {
        Range { name, least, most }
    }
}

/// What differs from call to call in a program, besides its inputs' values. docs/artifacts.md gives each field's meaning.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Varying {
    pub ranges: Vec<Range>,
    pub steps: Vec<(Function, [i64; 3])>,
    pub inputs: Vec<Extent>,
    pub outputs: Vec<Extent>,
    pub requirements: Vec<Requirement>,
    pub limit: Option<usize>,
    pub batch: Option<usize>,
}

/// What a step makes of its three numbers. But for the first two functions, they are earlier steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Function {
    Number,
    Range,
    Add,
    Multiply,
    Quotient,
    Least,
    Greatest,
    Choice,
}

/// An axis whose size varies.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Extent {
    pub array: usize,
    pub axis: usize,
    pub text: String,
    /// Without one, the program reports the size.
    pub step: Option<usize>,
}

/// A step that must not be negative.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Requirement {
    pub op: String,
    pub problem: String,
    pub step: usize,
}

/// Where the random numbers of a model's calls come from.
#[derive(Debug)]
pub(crate) struct Seeds {
    seed: u64,
    calls: AtomicU64,
}

impl Seeds {
    pub fn new(seed: Option<u64>) -> Seeds {
        Seeds {
            seed: seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            calls: AtomicU64::new(0),
        }
    }
}

/// The sizes of one call.
pub(crate) struct Sizes {
    ranges: Vec<i64>,
    steps: Vec<i64>,
}

impl Varying {
    /// The hidden input is the seed, the number of the call, and the size of each range.
    pub fn hidden_shape(&self) -> Shape {
        shape![2 + self.ranges.len(); i64]
    }

    /// How many sizes the program reports, in one result after its outputs.
    pub fn reported(&self) -> usize {
        self.outputs.iter().filter(|it| it.step.is_none()).count()
    }

    /// The index of the range that an axis has, if it is nothing else.
    pub fn range_of(&self, extent: &Extent) -> Option<usize> {
        let &(Function::Range, [range, ..]) = self.steps.get(extent.step?)? else { return None };
        Some(range as usize)
    }

    /// Whether all its indices lie within it and the signature.
    pub(super) fn is_sound(&self, signature: &Signature) -> bool {
        let is_step = |step: usize| step < self.steps.len();
        let within = |extents: &[Extent], shapes: Vec<&Shape>| {
            extents.iter().all(|it| {
                shapes.get(it.array).is_some_and(|shape| it.axis < shape.rank())
                    && it.step.is_none_or(is_step)
            })
        };
        let reads_earlier =
            |(&(function, numbers), at): (&(Function, [i64; 3]), i64)| match function {
                Function::Number => true,
                Function::Range => (0..self.ranges.len() as i64).contains(&numbers[0]),
                _ => numbers.iter().all(|it| (0..at).contains(it)),
            };
        self.steps.iter().zip(0..).all(reads_earlier)
            && within(&self.inputs, signature.inputs().map(|it| &it.shape).collect())
            && within(&self.outputs, signature.outputs().iter().map(|it| &it.shape).collect())
            && self.inputs.iter().all(|it| it.step.is_some())
            && self.requirements.iter().all(|it| is_step(it.step))
            && self.batch.is_none_or(|it| it < self.ranges.len())
    }

    /// The sizes of a call with inputs of these shapes, or why the program does not take those.
    pub(crate) fn sizes(&self, signature: &Signature, shapes: &[&Shape]) -> Result<Sizes> {
        for (at, (input, &given)) in signature.inputs().zip(shapes).enumerate() {
            let (mut dims, own) = (given.dims().to_vec(), input.shape.dims());
            for it in self.inputs.iter().filter(|it| it.array == at && given.rank() == own.len()) {
                dims[it.axis] = dims[it.axis].with_size(own[it.axis].size());
            }
            if !input.shape.accepts(&Shape::new(given.dtype(), dims)) {
                return Err(signature
                    .refusal(format!("input `{}` cannot be {given}", Escaped(&input.name))));
            }
        }
        let given = |it: &Extent| shapes[it.array].dims()[it.axis].size();
        let place = |it: &Extent| {
            let name = signature.inputs().nth(it.array).map_or("", |input| &input.name);
            format!("axis {} of input `{}`", it.axis, Escaped(name))
        };
        let mut ranges = Vec::with_capacity(self.ranges.len());
        for (at, Range { name, least, most }) in self.ranges.iter().enumerate() {
            let first = self.inputs.iter().find(|it| self.range_of(it) == Some(at));
            if let Some(first) = first.filter(|it| !(least..=most).contains(&&given(it))) {
                let (name, size, place) = (Escaped(name), given(first), place(first));
                return Err(signature.refusal(format!(
                    "`{name}` is {size} in {place}, which is outside its range {least}..{most}"
                )));
            }
            ranges.push(first.map_or(*least, given) as i64);
        }
        let mut steps: Vec<i64> = Vec::with_capacity(self.steps.len());
        for &(function, numbers) in &self.steps {
            let of = |at: usize| steps[numbers[at] as usize];
            steps.push(match function {
                Function::Number => numbers[0],
                Function::Range => ranges[numbers[0] as usize],
                Function::Add => of(0).saturating_add(of(1)),
                Function::Multiply => of(0).saturating_mul(of(1)),
                Function::Quotient => of(0)
                    .saturating_mul(of(1).signum())
                    .checked_div_euclid(of(1).saturating_abs())
                    .unwrap_or(0),
                Function::Least => of(0).min(of(1)),
                Function::Greatest => of(0).max(of(1)),
                Function::Choice => of(if of(0) > 0 { 1 } else { 2 }),
            });
        }
        let wanted = |it: &Extent| it.step.map_or(0, |step| steps[step]);
        if let Some(it) = self.inputs.iter().find(|it| wanted(it) != given(it) as i64) {
            let (place, text) = (place(it), Escaped(&it.text));
            return Err(signature.refusal(format!(
                "{place} is {}, but must be `{text}`, which is {}",
                given(it),
                wanted(it)
            )));
        }
        if let Some(Requirement { op, problem, .. }) =
            self.requirements.iter().find(|it| steps[it.step] < 0)
        {
            let each = self
                .ranges
                .iter()
                .zip(&ranges)
                .map(|(it, size)| format!("{} = {size}", Escaped(&it.name)));
            let problem =
                format!("{problem}\n  with the sizes {}", each.collect::<Vec<_>>().join(", "));
            return Err(Error::Check { op: op.clone(), problem });
        }
        Ok(Sizes { ranges, steps })
    }

    /// Those of the inputs with each range so far from its end, if the program takes them.
    pub(super) fn shapes(&self, signature: &Signature, less: usize) -> Option<Vec<Shape>> {
        let mut dims = Vec::from_iter(signature.inputs().map(|it| it.shape.dims().to_vec()));
        for it in &self.inputs {
            let (Range { least, most, .. }, dim) =
                (&self.ranges[self.range_of(it)?], &mut dims[it.array][it.axis]);
            *dim = dim.with_size(most.saturating_sub(less).max(*least));
        }
        let shapes = Vec::from_iter(
            signature.inputs().zip(dims).map(|(it, dims)| Shape::new(it.shape.dtype(), dims)),
        );
        self.sizes(signature, &Vec::from_iter(&shapes)).is_ok().then_some(shapes)
    }

    /// Pads the inputs, which must all be there, and fills the hidden one after them.
    pub(super) fn pad(
        &self,
        signature: &Signature,
        slots: &mut [Option<Given<'_>>],
        seeds: &Seeds,
    ) -> Result<Sizes> {
        let sizes =
            self.sizes(signature, &Vec::from_iter(slots.iter().flatten().map(Given::shape)))?;
        for (input, given) in signature.inputs().zip(slots.iter_mut().flatten()) {
            if !input.shape.same_type(given.shape()) {
                let whole = Vec::from_iter(given.shape().sizes().map(|size| (0, size)));
                let pad = |bytes: &[u8]| {
                    window::extract_from(bytes, given.shape(), &whole, input.shape.clone())
                };
                *given = Given::Host(Cow::Owned(match &*given {
                    Given::Host(array) => pad(array.bytes())?,
                    Given::Lent(buffer) => buffer.with_bytes(pad)??,
                    Given::Moved(buffer) => buffer.with_bytes(pad)??,
                }));
            }
        }
        let first = [seeds.seed, seeds.calls.fetch_add(1, Ordering::Relaxed)].map(u64::cast_signed);
        let hidden = Array::new(self.hidden_shape(), &[&first[..], &sizes.ranges].concat())?;
        slots
            .last_mut()
            .into_iter()
            .for_each(|slot| *slot = Some(Given::Host(Cow::Owned(hidden.clone()))));
        Ok(sizes)
    }

    /// The output at this position, without its padding.
    pub(super) fn cut(
        &self,
        (at, padded): (usize, Buffer),
        sizes: &Sizes,
        reported: &[i64],
        device: &Device,
    ) -> Result<Buffer> {
        let (mut dims, mut reported) = (padded.shape().dims().to_vec(), reported.iter().copied());
        for it in &self.outputs {
            let size =
                it.step.map_or_else(|| reported.next().unwrap_or(0), |step| sizes.steps[step]);
            if it.array == at {
                dims[it.axis] =
                    dims[it.axis].with_size((size.max(0) as usize).min(dims[it.axis].size()));
            }
        }
        let shape = Shape::new(padded.shape().dtype(), dims);
        if shape.same_type(padded.shape()) {
            return Ok(padded);
        }
        let whole = Vec::from_iter(shape.sizes().map(|size| (0, size)));
        device.upload(
            &padded
                .with_bytes(|bytes| window::extract_from(bytes, padded.shape(), &whole, shape))??,
        )
    }
}

/// A shape as messages show it, with what each of these axes follows in the place of its bound.
pub(super) fn shown(shape: &Shape, array: usize, extents: &[Extent]) -> String {
    let each = shape.dims().iter().enumerate().map(|(axis, dim)| {
        match extents
            .iter()
            .find(|it| (it.array, it.axis) == (array, axis))
            .map(|it| Escaped(&it.text).to_string())
        {
            Some(text) => dim
                .name()
                .filter(|&name| name != text)
                .map_or(text.clone(), |name| format!("{}={text}", Escaped(name))),
            None => dim.to_string(),
        }
    });
    format!("{}[{}]", shape.dtype(), each.collect::<Vec<_>>().join(", "))
}
