//! Lining up the operands of elementwise ops.

use zmlc_runtime::{Complex, DType, Dim, Scalar, Shape, Size, bf16, f16};

use super::{axes::label, kinds::same_dtype, sizes::agreed};
use crate::{
    Tensor,
    error::{Fault, refuse},
    ir::Op,
    trace::node::emit,
};

/// A tensor, or a Rust scalar that takes the dtype of the tensor beside it.
#[derive(Debug, Clone, Copy)]
pub struct Operand(Given);

#[derive(Debug, Clone, Copy)]
enum Given {
    Tensor(Tensor),
    Scalar(Scalar),
    Size(Size),
}

impl From<Size> for Operand {
    fn from(size: Size) -> Operand {
        Operand(Given::Size(size))
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Operand {
        Operand(Given::Tensor(tensor))
    }
}

macro_rules! from_scalars {
    ($($type:ty),*) => {$(
        impl From<$type> for Operand {
            fn from(value: $type) -> Operand {
                Operand(Given::Scalar(value.into()))
            }
        }
    )*};
}
from_scalars!(
    Scalar,
    bool,
    i8,
    i16,
    i32,
    i64,
    isize,
    u8,
    u16,
    u32,
    u64,
    usize,
    f16,
    bf16,
    f32,
    f64,
    Complex<f32>,
    Complex<f64>
);

impl Operand {
    pub(crate) fn tensor(self) -> Option<Tensor> {
        if let Given::Tensor(tensor) = self.0 { Some(tensor) } else { None }
    }

    pub(crate) fn is_float_scalar(self) -> bool {
        matches!(self.0, Given::Scalar(Scalar::Float(_)))
    }

    /// The tensor as it is, or the scalar as a constant of `dtype`.
    pub(crate) fn or_constant(self, dtype: DType) -> Result<Tensor, Fault> {
        match self.0 {
            Given::Tensor(tensor) => Ok(tensor),
            Given::Scalar(scalar) => Tensor::splat(Shape::scalar(dtype), scalar),
            Given::Size(size) => Ok(Tensor::from_size(size, dtype)),
        }
    }
}

/// The operands that are tensors, for error messages.
pub(crate) fn tensors(operands: &[Operand]) -> Vec<Tensor> {
    operands.iter().filter_map(|operand| operand.tensor()).collect()
}

/// Gives every operand the same dtype and the same axes.
pub(crate) fn unify<const N: usize>(operands: [Operand; N]) -> Result<[Tensor; N], Fault> {
    let mut all = typed(operands)?;
    broadcast_together(&mut all)?;
    Ok(all)
}

/// Gives every operand the same dtype.
pub(crate) fn typed<const N: usize>(operands: [Operand; N]) -> Result<[Tensor; N], Fault> {
    let known = tensors(&operands);
    same_dtype(&known)?;
    let Some(&first) = known.first() else {
        refuse!(
            "the dtype is unknown, as every value is a Rust scalar\nmake one a tensor with `Tensor::scalar`"
        );
    };
    let mut all = [first; N];
    for (slot, operand) in all.iter_mut().zip(operands) {
        *slot = operand.or_constant(first.dtype())?;
    }
    Ok(all)
}

/// Gives every tensor the same axes, whatever their dtypes.
pub(crate) fn broadcast_together(tensors: &mut [Tensor]) -> Result<(), Fault> {
    let (dims, mappings) =
        common_axes(&tensors.iter().map(|tensor| tensor.shape).collect::<Vec<_>>())?;
    for (tensor, mapping) in tensors.iter_mut().zip(mappings) {
        *tensor = tensor.spread(&mapping, &dims)?;
    }
    Ok(())
}

/// The axes that all `shapes` broadcast to, and where each shape's own axes lie among them.
pub(crate) fn common_axes(shapes: &[&Shape]) -> Result<(Vec<Dim>, Vec<Vec<usize>>), Fault> {
    let Some(&widest) = shapes.iter().rev().max_by_key(|shape| shape.rank()) else {
        return Ok(Default::default());
    };
    let (mut common, mut mappings) = (widest.clone(), Vec::new());
    for &shape in shapes {
        let mapping = line_up(shape, &common)?;
        if shape.rank() > 0 && shape.dims() != common.dims() {
            let mut dims = common.dims().to_vec();
            for (dim, &at) in shape.dims().iter().zip(&mapping) {
                let size = match (dim.extent(), dims[at].extent()) {
                    (one, other) | (other, one) if one == 1 => other,
                    (mine, theirs) => agreed(theirs, mine, || {
                        format!("axis {} has the sizes {theirs} and {mine}", label(&common, at))
                    })?,
                };
                let named = if dims[at].name().is_some() { &dims[at] } else { dim };
                dims[at] = named.with_extent(size);
            }
            common = Shape::new(common.dtype(), dims);
        }
        mappings.push(mapping);
    }
    Ok((common.dims().to_vec(), mappings))
}

/// For each axis of `shape`, the axis of `target` that it lines up with.
pub(crate) fn line_up(shape: &Shape, target: &Shape) -> Result<Vec<usize>, Fault> {
    let by_name: Vec<Option<usize>> =
        shape.dims().iter().map(|dim| target.position(dim.name()?)).collect();
    let mut free = (0..target.rank()).rev().filter(|&axis| !by_name.contains(&Some(axis)));
    let mut mapping = vec![0; shape.rank()];
    for axis in (0..shape.rank()).rev() {
        let named =
            |at: usize| target.dims()[at].name().is_some() && shape.dims()[axis].name().is_some();
        mapping[axis] = match by_name[axis].or_else(|| free.next().filter(|&at| !named(at))) {
            Some(at) => at,
            None => refuse!(
                "axis {} of {shape} has no counterpart in {target}\nuse `rename` if two axes are the same, or `expand` to add one",
                label(shape, axis)
            ),
        };
    }
    Ok(mapping)
}

impl Tensor {
    /// Broadcasts to `dims`, sending axis `i` to `mapping[i]`. The sizes must already agree.
    pub(crate) fn spread(self, mapping: &[usize], dims: &[Dim]) -> Result<Tensor, Fault> {
        let shape = Shape::new(self.dtype(), dims);
        if self.shape.same_type(&shape) && mapping.is_sorted() {
            shape.validate()?;
            return Ok(self.relabelled(shape));
        }
        emit(Op::Broadcast { places: mapping.to_vec() }, &[self]).result(shape)
    }

    /// Broadcasts to the axes of `target` by the rules of elementwise ops, without enlarging `target`.
    pub(crate) fn fit(self, target: &Shape) -> Result<Tensor, Fault> {
        let mapping = line_up(self.shape, target)?;
        for (size, &at) in self.shape.extents().zip(&mapping).filter(|it| it.0 != 1) {
            let wanted = target.dims()[at].extent();
            agreed(wanted, size, || {
                format!("axis {} is {size} and cannot become {wanted}", label(target, at))
            })?;
        }
        self.spread(&mapping, target.dims())
    }
}
