//! Rearranging tensors without reading them, as loading a checkpoint into another layout needs.

use std::{ops::Range, sync::Arc};

use zmlc_shape::{AlignedBytes, Array, Shape};

use crate::{
    Error, Storage,
    error::{Fault, fault},
    tensor::{Source, Tensor},
};

/// One tensor of some [`Weights`](crate::Weights). Nothing is read or copied until its values are needed.
///
/// ```
/// use zmlc_shape::{Array, shape};
/// use zmlc_weights::Weights;
///
/// let weights = Weights::from_arrays([("fused", Array::new(shape![2, 2; i32], &[1, 2, 3, 4])?)]);
/// let first = weights.lazy("fused")?.transposed()?.slice(0, 0..1)?;
/// assert_eq!(weights.with([("first", first)]).read("first")?.to_vec::<i32>()?, [1, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct LazyArray {
    pub(crate) tensor: Tensor,
    /// For messages.
    pub(crate) name: String,
    pub(crate) origin: Arc<str>,
}

/// How a tensor is made of others.
#[derive(Clone)]
pub(crate) enum Rearranged {
    Slice { whole: Tensor, axis: usize, start: usize },
    Stack(Vec<Tensor>),
    Transpose(Tensor),
    Computed(Vec<Tensor>, Arc<Compute>),
}

type Compute = dyn Fn(&[Array]) -> Result<Array, String> + Send + Sync + std::panic::RefUnwindSafe;

impl LazyArray {
    /// Its shape. A quantized tensor's dtype is f32.
    pub fn shape(&self) -> &Shape {
        &self.tensor.shape
    }

    /// A range of one axis, which for a quantized tensor cannot be the last.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<LazyArray, Error> {
        let mut sizes = Vec::from_iter(self.shape().sizes());
        let axes = sizes.len().saturating_sub(usize::from(self.tensor.quantization.is_some()));
        if axis >= axes || range.start > range.end || range.end > sizes[axis] {
            return Err(self.blame(fault!("{} has no part {range:?} of axis {axis}", self.shape())));
        }
        sizes[axis] = range.len();
        Ok(self.made(
            sizes,
            Rearranged::Slice { whole: self.tensor.clone(), axis, start: range.start },
        ))
    }

    /// Every other item of one axis from `start`, which is 0 or 1. Of a quantized tensor, that cannot be the last.
    pub fn every_other(&self, axis: usize, start: usize) -> Result<LazyArray, Error> {
        let mut sizes = Vec::from_iter(self.shape().sizes());
        let Some(&len) = sizes.get(axis).filter(|len| len.is_multiple_of(2)) else {
            return Err(self.blame(fault!("{} has no pairs along axis {axis}", self.shape())));
        };
        sizes.splice(axis..=axis, [len / 2, 2]);
        let half = self.reshaped(&sizes)?.slice(axis + 1, start..start + 1)?;
        sizes.remove(axis + 1);
        half.reshaped(&sizes)
    }

    /// The same elements with other sizes. A quantized tensor must keep its last.
    pub fn reshaped(&self, sizes: &[usize]) -> Result<LazyArray, Error> {
        let keeps_rows = self.tensor.quantization.is_none()
            || sizes.last().copied() == self.shape().sizes().next_back();
        if !keeps_rows
            || sizes.iter().try_fold(1usize, |all, &it| all.checked_mul(it))
                != Some(self.shape().len())
        {
            return Err(self.blame(fault!("{} cannot have the sizes {sizes:?}", self.shape())));
        }
        self.computed(&[], (sizes, self.storage(), "reshaped"), |arrays| Ok(arrays[0].clone()))
    }

    /// A matrix, or each of a stack, with its axes swapped. It cannot be quantized, or have elements of more than 4 bytes.
    pub fn transposed(&self) -> Result<LazyArray, Error> {
        let (shape, is_dense) = (self.shape(), self.tensor.quantization.is_none());
        if shape.rank() < 2 || !is_dense || shape.dtype().size() > 4 {
            return Err(self.blame(fault!("{shape} cannot be transposed as it is stored")));
        }
        let mut sizes = Vec::from_iter(shape.sizes());
        sizes[shape.rank() - 2..].reverse();
        Ok(self.made(sizes, Rearranged::Transpose(self.tensor.clone())))
    }

    /// This and the `others` along a new first axis. All must have one shape and one storage.
    pub fn stack(&self, others: &[LazyArray]) -> Result<LazyArray, Error> {
        let kind = |it: &LazyArray| (it.shape().unnamed(), it.tensor.quantization);
        if let Some(odd) = others.iter().find(|other| kind(other) != kind(self)) {
            let (name, shape) = (zmlc_shape::Escaped(&self.name), self.shape());
            return Err(odd.blame(fault!(
                "it is {}, or stored otherwise than `{name}`, {shape}",
                odd.shape()
            )));
        }
        let parts = Vec::from_iter([self].into_iter().chain(others).map(|it| it.tensor.clone()));
        let sizes = [parts.len()].into_iter().chain(self.shape().sizes()).collect();
        let stack = self.made(sizes, Rearranged::Stack(parts));
        stack.shape().validate().map_err(|error| self.blame(error.into()))?;
        Ok(stack)
    }

    /// A tensor of this shape and storage, which `compute` makes each time that it is read.
    ///
    /// That takes this array and the `others`, and gives the result, all as [`read_stored`](crate::Weights::read_stored) has them, or else the
    /// cause of a failure. `key` must tell it from any other function of the same arrays.
    pub fn computed(
        &self,
        others: &[LazyArray],
        (sizes, storage, key): (&[usize], Storage, impl std::hash::Hash),
        compute: impl Fn(&[Array]) -> Result<Array, String>
        + Send
        + Sync
        + std::panic::RefUnwindSafe
        + 'static,
    ) -> Result<LazyArray, Error> {
        let (dtype, quantization) = storage.parts();
        let (shape, inputs) = (
            Shape::new(dtype, sizes.iter().copied()),
            Vec::from_iter([self].into_iter().chain(others).map(|it| it.tensor.clone())),
        );
        quantization
            .map_or_else(|| shape.validate(), |it| it.storage_shape(&shape).map(drop))
            .map_err(|error| self.blame(error.into()))?;
        let id = self.tensor.id.derived((
            key,
            sizes,
            storage,
            Vec::from_iter(inputs.iter().map(|it| it.id)),
        ));
        let source = Source::Rearranged(Rearranged::Computed(inputs, Arc::new(compute)).into());
        Ok(LazyArray { tensor: Tensor { shape, quantization, source, id }, ..self.clone() })
    }

    /// How its elements are kept.
    pub fn storage(&self) -> Storage {
        self.tensor.quantization.map_or(Storage::Dense(self.shape().dtype()), Storage::Blocks)
    }

    /// The same values, converted as they are read.
    pub fn stored_as(&self, storage: Storage) -> Result<LazyArray, Error> {
        Ok(LazyArray {
            tensor: self.tensor.stored_as(storage).map_err(|fault| self.blame(fault))?,
            ..self.clone()
        })
    }

    fn made(&self, sizes: Vec<usize>, how: Rearranged) -> LazyArray {
        let (kind, own) = (std::mem::discriminant(&how), self.tensor.id);
        let id = match &how {
            Rearranged::Slice { axis, start, .. } => own.derived((kind, axis, start, &sizes)),
            Rearranged::Stack(parts) => {
                own.derived((kind, Vec::from_iter(parts.iter().map(|it| it.id))))
            }
            _ => own.derived(kind),
        };
        let (shape, source) =
            (Shape::new(self.shape().dtype(), sizes), Source::Rearranged(how.into()));
        LazyArray {
            tensor: Tensor { shape, quantization: self.tensor.quantization, source, id },
            ..self.clone()
        }
    }

    fn blame(&self, fault: Fault) -> Error {
        fault.in_tensor(&self.name).of(&self.origin)
    }
}

impl std::fmt::Debug for LazyArray {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LazyArray").field("name", &self.name).field("shape", self.shape()).finish()
    }
}

impl Rearranged {
    /// `stored` is the shape of the result's elements or blocks.
    pub fn read(&self, stored: Shape) -> Result<Array, Fault> {
        if let Rearranged::Computed(inputs, compute) = self {
            let made =
                compute(&inputs.iter().map(Tensor::read_stored).collect::<Result<Vec<_>, _>>()?)
                    .map_err(Fault)?;
            return Ok(Array::from_bytes(stored, made.bytes().clone())?);
        }
        let mut out = AlignedBytes::zeroed(stored.byte_size())?;
        let sizes = Vec::from_iter(stored.sizes());
        match self {
            _ if stored.is_empty() => {}
            &Rearranged::Slice { ref whole, axis, start } => {
                let (whole, runs) = (whole.read_stored()?, sizes[..axis].iter().product::<usize>());
                let (len, from) = (out.len() / runs, whole.bytes());
                for (to, from) in
                    out.chunks_exact_mut(len).zip(from.chunks_exact(from.len() / runs))
                {
                    to.copy_from_slice(&from[start * (len / sizes[axis])..][..len]);
                }
            }
            Rearranged::Stack(parts) => {
                let len = out.len() / parts.len();
                for (to, part) in out.chunks_exact_mut(len).zip(parts) {
                    to.copy_from_slice(part.read_stored()?.bytes());
                }
            }
            Rearranged::Computed(..) => unreachable!("it has its own memory"),
            Rearranged::Transpose(matrix) => {
                let [.., rows, columns] = sizes[..] else { unreachable!("it has matrices") };
                let (sizes, strides) = (
                    [stored.len() / (rows * columns), rows, columns],
                    [rows * columns, 1, rows].map(|it| it as i64),
                );
                let matrix = matrix.read_stored()?;
                zmlc_loops::view(
                    stored.dtype().size(),
                    matrix.bytes(),
                    0,
                    &sizes,
                    &strides,
                    &mut out,
                );
            }
        }
        Ok(Array::from_bytes(stored, out)?)
    }
}

#[test]
fn blocks_are_sliced_and_stacked_as_they_are_stored() {
    use zmlc_shape::{Quantization, shape};

    let values = Array::from_scalars(shape![2, 3, 32; f32], 0..192).unwrap();
    let dense = crate::Weights::from_arrays([("all", values)]);
    let weights =
        dense.stored_as(|_, _, _| Some(crate::Storage::Blocks(Quantization::Q8_0))).unwrap();
    let all = weights.lazy("all").unwrap();
    let [middle, last] = [1..2, 2..3].map(|rows| all.slice(1, rows).unwrap());
    let made = weights.with([("made", last.stack(&[middle]).unwrap())]);
    let rows = weights.read("all").unwrap().to_vec::<f32>().unwrap();
    assert_eq!(made.quantization("made").unwrap(), Some(Quantization::Q8_0));
    assert_eq!(
        made.read("made").unwrap().to_vec::<f32>().unwrap(),
        [2, 5, 1, 4].map(|row| &rows[32 * row..][..32]).concat()
    );
    let refusals = [
        all.slice(2, 0..32),
        all.slice(0, 1..3),
        all.transposed(),
        all.stack(&[dense.lazy("all").unwrap()]),
    ];
    assert!(
        refusals
            .iter()
            .all(|it| it.as_ref().is_err_and(|error| error.to_string().contains("`all`")))
    );
}
