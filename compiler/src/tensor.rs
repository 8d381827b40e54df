use std::fmt;

use zmlc_runtime::{
    Axis, DType, Shape,
    shapes::{Escaped, Quantization, take_misread},
    weights::internal::WeightId,
};

use crate::{error::Fault, intern, ir::ValueId, trace::site};

/// A value in a traced program, or a weight that such a program can use.
///
/// It is a small `Copy` handle that holds a shape and no data. Ops record themselves in the
/// current [`trace`](crate::trace()) and never fail on the spot: the first mistake becomes the
/// trace's error, with the line that made it. The [`ops`](crate::ops) module gives the rules that
/// all ops share.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub(crate) shape: &'static Shape,
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Frames are numbered across the whole process, so a tensor that outlives its own is recognized.
    Value {
        frame: u64,
        id: ValueId,
    },
    /// Valid in every trace, on every thread.
    Weight(Weight),
    /// A weight that the program takes as blocks of bytes, and decodes wherever it is used.
    Blocks(Weight, Quantization),
    Placeholder {
        donated: bool,
    },
    /// Stands in for the result of an op that failed, with the reason to give if it is used elsewhere.
    Failed(&'static str),
}

/// A weight's full name, and which tensor that was if it was loaded from some weights.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Weight {
    pub name: &'static str,
    pub id: Option<WeightId>,
    /// The axis along which its module would have it sharded.
    pub split: Option<u8>,
    /// The format, if it is the bytes of a quantized one.
    pub blocks: Option<Quantization>,
}

impl Weight {
    /// Of two that have one name: whether nothing tells them apart.
    pub fn may_be(self, other: Weight) -> bool {
        self.id.zip(other.id).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl Tensor {
    /// A weight that the program will take by this name. Modules usually get theirs from the derive.
    pub fn weight(name: impl Into<String>, shape: Shape) -> Tensor {
        Tensor::described(
            shape,
            Origin::Weight(Weight {
                name: intern::text(name.into()),
                id: None,
                split: None,
                blocks: None,
            }),
        )
    }

    /// Describes one field of a struct that is given to [`trace`](crate::trace()) as its input.
    pub fn placeholder(shape: Shape) -> Tensor {
        Tensor::described(shape, Origin::Placeholder { donated: false })
    }

    pub(crate) fn described(shape: Shape, origin: Origin) -> Tensor {
        Tensor { shape: intern::shape(shape), origin }
    }

    pub(crate) fn failed(reason: &'static str) -> Tensor {
        Tensor::described(Shape::scalar(DType::F32), Origin::Failed(reason))
    }

    /// The same value under other axis names.
    pub(crate) fn relabelled(self, shape: Shape) -> Tensor {
        Tensor::described(shape, self.origin)
    }

    /// The dtype and axes.
    pub fn shape(self) -> &'static Shape {
        self.shape
    }

    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.shape.dtype()
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.shape.rank()
    }

    /// The size of an axis. If there is no such axis, this gives 1 and the trace fails; outside a
    /// trace, the thread's next one does. `shape().dim(axis)` returns a `Result` instead.
    ///
    /// The trace also fails if the size varies. [`size`](Self::size) reads any.
    #[track_caller]
    pub fn dim<'a>(self, axis: impl Into<Axis<'a>>) -> usize {
        let axis = axis.into();
        match self.shape.dim(axis) {
            Ok(size)
                if self.shape.varies() && site::is_between_ops() && take_misread().is_some() =>
            {
                let Fault(problem) = site::misread(self.size(axis));
                site::report("dim", self, Fault(format!("axis `{axis}`: {problem}")));
                size
            }
            Ok(size) => size,
            Err(error) => {
                site::report("dim", self, error.into());
                1
            }
        }
    }

    /// The full name of the weight, if this is one.
    pub fn weight_name(self) -> Option<&'static str> {
        self.as_weight().map(|weight| weight.name)
    }

    pub(crate) fn as_weight(self) -> Option<Weight> {
        match self.origin {
            Origin::Weight(weight) | Origin::Blocks(weight, _) => Some(weight),
            _ => None,
        }
    }
}

/// The shape, and a weight's name: `f32[out=500, d=784] (fc1.weight)`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin {
            Origin::Weight(Weight { name, .. }) => write!(f, "{} ({})", self.shape, Escaped(name)),
            Origin::Blocks(Weight { name, .. }, blocks) => {
                write!(f, "{} ({}, as {blocks})", self.shape, Escaped(name))
            }
            Origin::Failed(_) => f.write_str("(the result of a failed op)"),
            _ => write!(f, "{}", self.shape),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
