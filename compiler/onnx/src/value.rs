//! What a name in a graph stands for while it is imported.

use std::rc::Rc;

use zmlc_compiler::Tensor;
use zmlc_runtime::{Array, DType, Shape};

use crate::fault::{Fault, Result, fault};

/// Results of up to this many elements are evaluated as soon as they follow from constants.
const FOLDED: usize = 64;

#[derive(Clone)]
pub(crate) enum Value {
    /// A small array. It becomes a constant wherever it is used, inside loops too.
    Known(Array),
    Traced(Tensor),
    /// Floats of 16 bits, and the f32 that they were rounded from, with which arithmetic goes on.
    Carried(Rc<[Value; 2]>),
    /// Its length is known now.
    Sequence(Rc<[Value]>),
    /// An input that was left out, or an empty optional. A full one is its element.
    Nothing,
}

impl Value {
    pub fn folded(tensor: Tensor) -> Value {
        let known = (!tensor.shape().varies() && tensor.shape().len() <= FOLDED)
            .then(|| tensor.constant_value())
            .flatten();
        known.map_or(Value::Traced(tensor), Value::Known)
    }

    /// What `wide` gives for a value whose type in the model is `dtype`.
    pub fn carried(wide: Tensor, dtype: DType) -> Value {
        match wide.dtype() == dtype {
            true => Value::folded(wide),
            false => Value::Carried([wide.convert(dtype), wide].map(Value::folded).into()),
        }
    }

    /// In the type that the model gives it.
    pub fn declared(&self) -> &Value {
        if let Value::Carried(both) = self { &both[0] } else { self }
    }

    /// As f32, if it is a narrower float.
    pub fn wide_tensor(&self) -> Result<Tensor> {
        let x = if let Value::Carried(both) = self { &both[1] } else { self }.tensor()?;
        Ok(if is_narrow(x.dtype()) { x.convert(DType::F32) } else { x })
    }

    pub fn tensor(&self) -> Result<Tensor> {
        match self.declared() {
            Value::Known(array) => Ok(constant(array)),
            Value::Traced(tensor) => Ok(*tensor),
            other => Err(other.not_a_tensor()),
        }
    }

    pub fn shape(&self) -> Result<&Shape> {
        match self.declared() {
            Value::Known(array) => Ok(array.shape()),
            Value::Traced(tensor) => Ok(tensor.shape()),
            other => Err(other.not_a_tensor()),
        }
    }

    fn not_a_tensor(&self) -> Fault {
        match self {
            Value::Nothing => fault!("it is missing"),
            _ => fault!("it is a sequence, where only tensors are supported"),
        }
    }
}

/// An array of one repeated value is recorded as that value, for passes to recognize.
fn constant(array: &Array) -> Tensor {
    let mut elements = array.bytes().chunks(array.dtype().size());
    match (elements.next(), array.scalars().next()) {
        (Some(first), Some(value)) if elements.all(|element| element == first) => {
            Tensor::full(array.shape().clone(), value)
        }
        _ => Tensor::constant(array),
    }
}

pub(crate) fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}
