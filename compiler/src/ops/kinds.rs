//! The families of dtypes that ops accept.

use zmlc_runtime::DType;

use crate::{
    Tensor,
    error::{Fault, ensure},
};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Any,
    Bool,
    Integer,
    /// Bools and integers.
    Bits,
    Float,
    /// Floats and complex numbers.
    Inexact,
    /// Integers and floats.
    Real,
    /// All but complex numbers.
    Ordered,
    /// All but bools.
    Number,
}

impl Kind {
    pub fn check(self, dtype: DType) -> Result<(), Fault> {
        let (bool, int, float, complex) =
            (dtype == DType::Bool, dtype.is_integer(), dtype.is_float(), dtype.is_complex());
        let (accepted, wanted) = match self {
            Kind::Any => (true, ""),
            Kind::Bool => (bool, "bools"),
            Kind::Integer => (int, "integers"),
            Kind::Bits => (bool || int, "bools or integers"),
            Kind::Float => (float, "floats"),
            Kind::Inexact => (float || complex, "floats or complex numbers"),
            Kind::Real => (int || float, "integers or floats"),
            Kind::Ordered => (!complex, "values that have an order"),
            Kind::Number => (!bool, "numbers"),
        };
        ensure!(accepted, "it takes {wanted}, not {dtype}\nchange the dtype with `convert`");
        Ok(())
    }
}

pub(crate) fn same_dtype(tensors: &[Tensor]) -> Result<(), Fault> {
    for pair in tensors.windows(2) {
        let (a, b) = (pair[0].dtype(), pair[1].dtype());
        ensure!(
            a == b,
            "the dtypes {a} and {b} differ\ntensors are never promoted: change one with `convert`"
        );
    }
    Ok(())
}

impl Tensor {
    /// Whether devices hold two elements in a byte.
    pub(crate) fn is_packed(self) -> bool {
        self.dtype().is_integer() && self.dtype().bits() < 8
    }

    /// Runs `f` in f32 if this is a narrower float, whose sums would lose most of their digits.
    pub(crate) fn widened(
        self,
        f: impl FnOnce(Tensor) -> Result<Tensor, Fault>,
    ) -> Result<Tensor, Fault> {
        match self.dtype() {
            dtype if dtype.is_float() && dtype.bits() < 32 => {
                Ok(f(self.convert(DType::F32))?.convert(dtype))
            }
            _ => f(self),
        }
    }
}
