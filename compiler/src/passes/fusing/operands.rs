//! Finding an operand where it already lies, behind the ops that would copy it.

use zmlc_kernel_abi::{Activation, Byte, Encoding, Float, MatrixCall, NormCall, RopeLayout};
use zmlc_runtime::{DType, Shape, shapes::Quantization};

use super::analysis::Analysis;
use crate::{
    ir::{Binary, Composite, Node, Op, Unary, ValueId},
    passes::origins,
};

/// The most ops that a view looks through. In a canonical graph there are only a few in a row.
const DEEPEST: usize = 16;

pub(crate) fn float(dtype: DType) -> Option<Float> {
    match dtype {
        DType::F32 => Some(Float::F32),
        DType::F16 => Some(Float::F16),
        DType::BF16 => Some(Float::BF16),
        _ => None,
    }
}

pub(crate) fn dtype(float: Float) -> DType {
    match float {
        Float::F32 => DType::F32,
        Float::F16 => DType::F16,
        Float::BF16 => DType::BF16,
    }
}

pub(crate) fn byte(dtype: DType) -> Option<Byte> {
    match dtype {
        DType::U8 => Some(Byte::U8),
        DType::I8 => Some(Byte::I8),
        _ => None,
    }
}

pub(crate) fn encoding(dtype: DType, blocks: Option<Quantization>) -> Option<Encoding> {
    blocks.map_or(float(dtype).map(Encoding::Dense), Encoding::of)
}

/// A value's elements, as they lie in another.
pub(crate) struct View {
    pub base: ValueId,
    /// What the base's elements are to be read as.
    pub dtype: DType,
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
    /// The base's element at which it starts. Only a [`part`](Analysis::part) has any but the first.
    pub start: usize,
}

impl View {
    pub fn whole(base: ValueId, shape: &Shape) -> View {
        let sizes: Vec<usize> = shape.sizes().collect();
        let strides = (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product()).collect();
        View { base, dtype: shape.dtype(), sizes, strides, start: 0 }
    }

    /// The stride of these axes taken as one, if they can be. It is 0 if they hold one element.
    pub fn stride(&self, axes: impl IntoIterator<Item = usize>) -> Option<usize> {
        let long: Vec<usize> = axes.into_iter().filter(|&axis| self.sizes[axis] != 1).collect();
        let nested =
            |pair: &[usize]| self.strides[pair[0]] == self.strides[pair[1]] * self.sizes[pair[1]];
        long.windows(2).all(nested).then(|| long.last().map_or(0, |&axis| self.strides[axis]))
    }

    /// Whether the elements of the axes from `first` on are adjacent.
    pub fn is_dense_from(&self, first: usize) -> bool {
        self.sizes[first..].iter().all(|&size| size == 1)
            || self.stride(first..self.sizes.len()) == Some(1)
    }
}

impl Analysis<'_> {
    /// Looks through transposes and broadcasts, and through exact widening to f32 if `widening`.
    pub fn view(&self, value: ValueId, widening: bool) -> View {
        self.through(value, widening, false)
    }

    /// Likewise, and through slices too.
    pub fn part(&self, value: ValueId, widening: bool) -> View {
        self.through(value, widening, true)
    }

    fn through(&self, value: ValueId, widening: bool, slicing: bool) -> View {
        let (mut base, mut steps) = (value, Vec::new());
        while let Some(node) = self.maker(base).filter(|_| steps.len() < DEEPEST)
            && let [source] = node.operands[..]
        {
            let (from, to) = (self.shape(source), self.shape(base));
            let origins = match (&node.op, from.dtype(), to.dtype()) {
                (Op::Convert, DType::F16 | DType::BF16, DType::F32) if widening => None,
                (Op::Slice { .. }, ..) if slicing => None,
                (Op::Bitcast, DType::U16, DType::BF16) => None,
                (op, ..) => match origins(op, from, to) {
                    None => break,
                    found => found,
                },
            };
            steps.push((&node.op, to, origins));
            base = source;
        }
        let mut view = View::whole(base, self.shape(base));
        for (op, shape, origins) in steps.into_iter().rev() {
            if let Some(origins) = origins {
                view.strides =
                    origins.iter().map(|origin| origin.map_or(0, |at| view.strides[at])).collect();
                view.sizes = shape.sizes().collect();
            } else if let Op::Slice { starts, steps, .. } = op {
                view.sizes = shape.sizes().collect();
                for (axis, stride) in view.strides.iter_mut().enumerate() {
                    view.start += starts[axis] * *stride;
                    *stride = stride.saturating_mul(steps[axis]);
                }
            } else if *op == Op::Bitcast {
                view.dtype = shape.dtype();
            }
        }
        view
    }

    /// The `len` elements that fill the last axes of `value`, and that it repeats along the others.
    pub fn vector(&self, value: ValueId, len: usize) -> Option<(ValueId, Float)> {
        let view = self.view(value, true);
        let holds = |&first: &usize| view.sizes[first..].iter().product::<usize>() == len;
        let first = (0..view.sizes.len()).rfind(holds)?;
        let repeated = view.stride(0..first) == Some(0) && view.is_dense_from(first);
        (repeated && self.shape(view.base).len() == len).then_some((view.base, float(view.dtype)?))
    }

    /// The number that fills `value`, if it is a constant.
    pub fn splat(&self, value: ValueId) -> Option<f32> {
        let view = self.view(value, true);
        let Op::Constant(array) = &self.maker(view.base)?.op else { return None };
        let is_one_float = array.shape().len() == 1 && float(array.dtype()).is_some();
        Some(array.scalars().next().filter(|_| is_one_float)?.to_f64() as f32)
    }

    /// The activation that `node` applies, and the f32 value that it applies it to.
    pub fn activation(&self, node: &Node) -> Option<(Activation, ValueId)> {
        let clamp = |low: f32, high: f32| {
            (low <= high).then_some(Activation::Clamp(low.to_bits(), high.to_bits()))
        };
        let bounded =
            |a, b| [(a, b), (b, a)].into_iter().find_map(|it| self.splat(it.1).zip(Some(it.0)));
        let (activation, input) = match (&node.op, &node.operands[..]) {
            (&Op::Composite(Composite::Activation(activation)), &[input, _]) => (activation, input),
            (Op::Unary(Unary::Sigmoid), &[input]) => (Activation::Sigmoid, input),
            (Op::Clamp, &[low, input, high]) => {
                (clamp(self.splat(low)?, self.splat(high)?)?, input)
            }
            (Op::Binary(Binary::Maximum), &[a, b]) => {
                let (low, input) = bounded(a, b)?;
                (clamp(low, f32::INFINITY)?, input)
            }
            (Op::Binary(Binary::Minimum), &[a, b]) => {
                let (high, input) = bounded(a, b)?;
                (clamp(f32::NEG_INFINITY, high)?, input)
            }
            _ => return None,
        };
        (self.shape(input).dtype() == DType::F32).then_some((activation, input))
    }

    /// The input of the norm that makes `value`, and the norm's own call and operands.
    pub fn norm(&self, value: ValueId) -> Option<(ValueId, NormCall, Vec<ValueId>)> {
        let (&Composite::Norm { centered, eps }, &[input, ref vectors @ ..]) =
            self.maker(value)?.composite()?
        else {
            return None;
        };
        let width = self.shape(input).sizes().next_back()?;
        let vectors = vectors.iter().map(|&vector| self.vector(vector, width));
        let (operands, floats): (Vec<_>, Vec<_>) = vectors.collect::<Option<_>>()?;
        let (weight, bias) = (*floats.first()?, floats.get(1).copied());
        Some((input, NormCall { centered, eps: f32::from_bits(eps), weight, bias }, operands))
    }

    /// The rotation that makes `rows` for one user, and its operands; or else `rows` alone.
    pub fn unrotated(&self, rows: ValueId) -> (Option<RopeLayout>, Vec<ValueId>) {
        match self.maker(rows).and_then(Node::composite) {
            Some((&Composite::Rope(layout), inputs)) if self.uses(rows) == 1 => {
                (Some(layout), inputs.to_vec())
            }
            _ => (None, vec![rows]),
        }
    }

    /// Of the [store](Composite::Store) that makes a cache: the new rows and the old cache.
    pub fn stored(&self, cache: ValueId) -> Option<(ValueId, ValueId)> {
        match self.maker(cache)?.composite()? {
            (Composite::Store, &[new, old, ..]) => Some((new, old)),
            _ => None,
        }
    }

    /// A matrix as it is stored: in blocks or narrower floats, and perhaps as one layer of a stack.
    pub fn matrix(&self, value: ValueId) -> Option<(MatrixCall, Vec<ValueId>)> {
        let [rows, columns] = self.shape(value).sizes().collect::<Vec<_>>()[..] else {
            return None;
        };
        if let Some((&Composite::Packed(encoding), &[packed])) =
            self.maker(value).and_then(Node::composite)
        {
            return Some((
                MatrixCall { encoding, sizes: [rows, columns], layer: Some(0) },
                vec![packed],
            ));
        }
        let (mut stored, mut blocks) = self.unconverted(value);
        let (mut layer, mut index) = (Some(0), None);
        if let Some(slice) = self.layer_of_stack(stored) {
            let first =
                if let Op::Slice { starts, .. } = &slice.op { Some(starts[0]) } else { None };
            let start = slice.operands.get(1).copied();
            if start.is_none_or(|start| self.shape(start).dtype() == DType::I32) {
                (layer, index) = (first, start);
                (stored, blocks) = match blocks {
                    Some(_) => (slice.operands[0], blocks),
                    None => self.unconverted(slice.operands[0]),
                };
            }
        }
        let encoding = encoding(self.shape(stored).dtype(), blocks)?;
        Some((
            MatrixCall { encoding, sizes: [rows, columns], layer },
            [stored].into_iter().chain(index).collect(),
        ))
    }

    /// What `value` was widened or decoded from.
    pub fn unconverted(&self, value: ValueId) -> (ValueId, Option<Quantization>) {
        let source = self.made_by(value, &Op::Convert).map(|convert| convert.operands[0]);
        let dtype = |value| self.shape(value).dtype();
        // Rounding decoded blocks to a narrower float only adds to their own error.
        let blocks = [Some(value), source.filter(|_| float(dtype(value)).is_some())];
        match blocks.into_iter().flatten().find_map(|value| self.maker(value)?.composite()) {
            Some((&Composite::Decode(format), &[bytes])) => (bytes, Some(format)),
            _ => {
                let widened =
                    |&from: &ValueId| dtype(value) == DType::F32 && float(dtype(from)).is_some();
                (source.filter(widened).unwrap_or(value), None)
            }
        }
    }

    /// The slice that takes `matrix` whole from the first axis of a stack.
    fn layer_of_stack(&self, matrix: ValueId) -> Option<&Node> {
        let layer = self.made_by(matrix, &Op::Reshape)?.operands[0];
        let slice =
            self.maker(layer).filter(|it| matches!(it.op, Op::Slice { .. } | Op::DynamicSlice))?;
        let holds_matrices =
            |value| self.shape(value).sizes().skip(1).eq(self.shape(matrix).sizes());
        (holds_matrices(layer) && holds_matrices(slice.operands[0])).then_some(slice)
    }
}
