//! Changes of dtype, and the parts of complex numbers.

use zmlc_runtime::{DType, Dim};

use super::{
    Operand,
    align::{tensors, unify},
    axes::spliced,
    kinds::Kind,
};
use crate::{
    Tensor,
    error::{ensure, refuse},
    ir::{Binary, Op, Unary},
    trace::{node::emit, site::op},
};

impl Tensor {
    /// The same values in another dtype. Floats become integers as with Rust's `as`, anything but
    /// zero is true, and a complex number becomes real by losing its imaginary part.
    #[doc = example!(Tensor::new([1.9, -1.9]).convert(DType::I8) => "[1, -1]")]
    #[track_caller]
    pub fn convert(self, dtype: DType) -> Tensor {
        op("convert", &[self], || match self.dtype() {
            same if same == dtype => Ok(self),
            _ if dtype == DType::Bool => Ok(self.ne(0)),
            from if from.is_complex() && !dtype.is_complex() => Ok(self.real().convert(dtype)),
            _ => emit(Op::Convert, &[self]).result(self.shape.with_dtype(dtype)),
        })
    }

    /// The same bits in another dtype. A narrower one adds a last axis for the pieces, lowest
    /// first; a wider one consumes such an axis.
    #[doc = example!(Tensor::new([0x0201u16]).bitcast(DType::U8) => "[[1, 2]]")]
    #[track_caller]
    pub fn bitcast(self, dtype: DType) -> Tensor {
        op("bitcast", &[self], || {
            Kind::Real.check(self.dtype()).and(Kind::Real.check(dtype))?;
            let (from, to, rank) = (self.dtype().bits(), dtype.bits(), self.rank());
            let shape = if from > to {
                spliced(self.shape, rank..rank, [Dim::from(from / to)])
            } else if from < to {
                let pieces = to / from;
                ensure!(
                    self.shape.extents().next_back() == Some(pieces.into()),
                    "the last axis must be {pieces} to make {dtype}"
                );
                spliced(self.shape, rank - 1..rank, [])
            } else {
                self.shape.clone()
            };
            emit(Op::Bitcast, &[self]).result(shape.with_dtype(dtype))
        })
    }

    /// Rounds floats to a format with these numbers of bits, keeping the dtype.
    #[doc = example!(Tensor::new([1.3f32]).reduce_precision(8, 2) => "[1.25]")]
    #[track_caller]
    pub fn reduce_precision(self, exponent_bits: u8, mantissa_bits: u8) -> Tensor {
        op("reduce_precision", &[self], || {
            Kind::Float.check(self.dtype())?;
            ensure!(exponent_bits > 0, "a float needs at least one exponent bit");
            emit(Op::ReducePrecision { exponent_bits, mantissa_bits }, &[self])
                .result(self.shape.clone())
        })
    }

    /// Complex numbers from `f32` or `f64` parts.
    #[doc = example!(Tensor::complex(Tensor::new([1.0, 2.0]), -1) => "[1-1i, 2-1i]")]
    #[track_caller]
    pub fn complex(real: impl Into<Operand>, imaginary: impl Into<Operand>) -> Tensor {
        let operands = [real.into(), imaginary.into()];
        op("complex", &tensors(&operands), || {
            let parts = unify(operands)?;
            let dtype = match parts[0].dtype() {
                DType::F32 => DType::Complex64,
                DType::F64 => DType::Complex128,
                other => refuse!("the parts must be f32 or f64, not {other}"),
            };
            emit(Op::Binary(Binary::Complex), &parts).result(parts[0].shape.with_dtype(dtype))
        })
    }

    /// The real part.
    #[doc = example!(Tensor::new([Complex::new(1.0, 2.0)]).real() => "[1]")]
    #[track_caller]
    pub fn real(self) -> Tensor {
        op("real", &[self], || match self.dtype() {
            dtype if dtype.is_complex() => {
                emit(Op::Unary(Unary::Real), &[self]).result(self.shape.with_dtype(dtype.real()))
            }
            _ => Ok(self),
        })
    }

    /// The imaginary part, which is zero for real numbers.
    #[doc = example!(Tensor::new([Complex::new(1.0, 2.0)]).imag() => "[2]")]
    #[track_caller]
    pub fn imag(self) -> Tensor {
        op("imag", &[self], || match self.dtype() {
            dtype if dtype.is_complex() => {
                emit(Op::Unary(Unary::Imag), &[self]).result(self.shape.with_dtype(dtype.real()))
            }
            _ => Ok(self.full_like(0)),
        })
    }

    /// The complex conjugate.
    #[doc = example!(Tensor::new([Complex::new(1.0, 2.0)]).conj() => "[1-2i]")]
    #[track_caller]
    pub fn conj(self) -> Tensor {
        op("conj", &[self], || {
            Ok(if self.dtype().is_complex() {
                Tensor::complex(self.real(), -self.imag())
            } else {
                self
            })
        })
    }
}
