//! Elementwise functions of two or three operands: arithmetic, comparison and selection.

use std::ops;

use zmlc_runtime::DType;

use super::{
    Operand,
    align::{broadcast_together, tensors, typed, unify},
    kinds::Kind,
};
use crate::{
    Tensor,
    error::ensure,
    ir::{Binary, Compare, Op},
    trace::{node::emit, site::op},
};

#[track_caller]
fn binary(name: &'static str, function: Binary, kind: Kind, operands: [Operand; 2]) -> Tensor {
    op(name, &tensors(&operands), || {
        let [a, b] = unify(operands)?;
        kind.check(a.dtype())?;
        ensure!(
            !operands.iter().any(|it| it.is_float_scalar()) || acts_as_floats(function, a.dtype()),
            "a float is given, but the result would be {}, since dtypes are never promoted\n\
             `convert` the tensor to floats first, or write an integer",
            a.dtype()
        );
        let signed_shift = name == "shr" && a.dtype().is_signed_integer();
        let function = if signed_shift { Binary::ShiftRightArithmetic } else { function };
        emit(Op::Binary(function), &[a, b]).result(a.shape.clone())
    })
}

/// Whether whole numbers of this dtype give what floats would, as far as can be expected: nothing is
/// rounded, and ordinary values do not wrap.
fn acts_as_floats(function: Binary, dtype: DType) -> bool {
    match function {
        _ if !dtype.is_integer() => true,
        Binary::Divide | Binary::Power => false,
        Binary::Add | Binary::Subtract | Binary::Multiply => {
            matches!(dtype, DType::I32 | DType::I64)
        }
        _ => true,
    }
}

macro_rules! operators {
    ($($(#[$doc:meta])* $trait:ident::$method:ident, $assign:ident::$assign_method:ident, $kind:ident = $function:ident, $expression:expr => $expected:literal;)*) => {$(
        $(#[$doc])*
        #[doc = example!($expression => $expected)]
        impl<R: Into<Operand>> ops::$trait<R> for Tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: R) -> Tensor {
                binary(stringify!($method), Binary::$function, Kind::$kind, [self.into(), right.into()])
            }
        }

        impl<R: Into<Operand>> ops::$assign<R> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, right: R) {
                *self = ops::$trait::$method(*self, right);
            }
        }

        // One float and one integer type only: with more, Rust could not infer `(1.0 - x).exp()`.
        operators!(@left $trait::$method, $kind = $function, f64);
        operators!(@left $trait::$method, $kind = $function, i64);
    )*};
    (@left $trait:ident::$method:ident, $kind:ident = $function:ident, $scalar:ty) => {
        impl ops::$trait<Tensor> for $scalar {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: Tensor) -> Tensor {
                binary(stringify!($method), Binary::$function, Kind::$kind, [self.into(), right.into()])
            }
        }
    };
}

operators! {
    /// Addition. Integers wrap.
    Add::add, AddAssign::add_assign, Number = Add, Tensor::new([[1], [2]]) + Tensor::new([10, 20]) => "[[11, 21], [12, 22]]";
    /// Subtraction. Integers wrap.
    Sub::sub, SubAssign::sub_assign, Number = Subtract, 1 - Tensor::new([1, 2]) => "[0, -1]";
    /// Multiplication. Integers wrap.
    Mul::mul, MulAssign::mul_assign, Number = Multiply, Tensor::new([1.0, 2.0]) * 0.5 => "[0.5, 1]";
    /// Division. Integers round towards zero, as in Rust; dividing one by zero sets all its bits.
    Div::div, DivAssign::div_assign, Number = Divide, Tensor::new([7, -7]) / 2 => "[3, -3]";
    /// The remainder, with the sign of the left side, as in Rust.
    Rem::rem, RemAssign::rem_assign, Real = Remainder, Tensor::new([7, -7]) % 3 => "[1, -1]";
    /// Logical or bitwise and.
    BitAnd::bitand, BitAndAssign::bitand_assign, Bits = And, Tensor::new([6u8]) & 3 => "[2]";
    /// Logical or bitwise or.
    BitOr::bitor, BitOrAssign::bitor_assign, Bits = Or, Tensor::new([6u8]) | 3 => "[7]";
    /// Logical or bitwise exclusive or.
    BitXor::bitxor, BitXorAssign::bitxor_assign, Bits = Xor, Tensor::new([6u8]) ^ 3 => "[5]";
    /// A left shift. Shifting by the width or more gives zero.
    Shl::shl, ShlAssign::shl_assign, Integer = ShiftLeft, Tensor::new([3]) << 2 => "[12]";
    /// A right shift that keeps the sign of signed integers, as in Rust.
    Shr::shr, ShrAssign::shr_assign, Integer = ShiftRightLogical, Tensor::new([-8]) >> 1 => "[-4]";
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($kind:ident) = $function:ident, $expression:expr => $expected:literal;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[doc = example!($expression => $expected)]
            #[track_caller]
            pub fn $name(self, right: impl Into<Operand>) -> Tensor {
                binary(stringify!($name), Binary::$function, Kind::$kind, [self.into(), right.into()])
            }
        )*}
    };
}

functions! {
    /// The larger of each pair. A NaN on either side gives NaN.
    maximum(Ordered) = Maximum, Tensor::new([1.0, 5.0, f64::NAN]).maximum(2) => "[2, 5, NaN]";
    /// The smaller of each pair. A NaN on either side gives NaN.
    minimum(Ordered) = Minimum, Tensor::new([1, 5]).minimum(2) => "[1, 2]";
    /// Each element to a power.
    pow(Number) = Power, Tensor::new([2.0, 3.0]).pow(3) => "[8, 27]";
    /// The angle of the point whose y is `self` and whose x is `right`.
    atan2(Float) = Atan2, Tensor::new([1.0]).atan2(-1) => "[2.3562]";
    /// A right shift that fills with zeros, even for signed integers.
    shr_logical(Integer) = ShiftRightLogical, Tensor::new([-1i8]).shr_logical(1) => "[127]";
}

macro_rules! comparisons {
    ($($(#[$doc:meta])* $name:ident($kind:ident) = $direction:ident, $expression:expr => $expected:literal;)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[doc = example!($expression => $expected)]
            #[track_caller]
            pub fn $name(self, right: impl Into<Operand>) -> Tensor {
                compare(stringify!($name), Compare::$direction, Kind::$kind, [self.into(), right.into()])
            }
        )*}
    };
}

comparisons! {
    /// Whether elements are equal. NaN equals nothing.
    eq(Any) = Eq, Tensor::new([1, 2]).eq(2) => "[false, true]";
    /// Whether elements differ.
    ne(Any) = Ne, Tensor::new([1, 2]).ne(2) => "[true, false]";
    /// Whether each element is less than the other.
    lt(Ordered) = Lt, Tensor::new([1, 2]).lt(2) => "[true, false]";
    /// Whether each element is at most the other.
    le(Ordered) = Le, Tensor::new([2, 3]).le(2) => "[true, false]";
    /// Whether each element is greater than the other.
    gt(Ordered) = Gt, Tensor::new([2, 3]).gt(2) => "[false, true]";
    /// Whether each element is at least the other.
    ge(Ordered) = Ge, Tensor::new([1, 2]).ge(2) => "[false, true]";
}

#[track_caller]
fn compare(name: &'static str, direction: Compare, kind: Kind, operands: [Operand; 2]) -> Tensor {
    op(name, &tensors(&operands), || {
        let [a, b] = unify(operands)?;
        kind.check(a.dtype())?;
        emit(Op::Compare(direction), &[a, b]).result(a.shape.with_dtype(DType::Bool))
    })
}

impl Tensor {
    /// `on_true` where this bool tensor is true, and `on_false` elsewhere. One of them must be a tensor.
    #[doc = example!(Tensor::new([true, false]).select(Tensor::new([1, 2]), 0) => "[1, 0]")]
    #[track_caller]
    pub fn select(self, on_true: impl Into<Operand>, on_false: impl Into<Operand>) -> Tensor {
        let operands = [self.into(), on_true.into(), on_false.into()];
        op("select", &tensors(&operands), || {
            Kind::Bool.check(self.dtype())?;
            let [_, on_true, on_false] = operands;
            let [on_true, on_false] = typed([on_true, on_false])?;
            // The values come first, so that the result has their order of axes.
            let mut all = [on_true, on_false, self];
            broadcast_together(&mut all)?;
            emit(Op::Select, &[all[2], all[0], all[1]]).result(all[0].shape.clone())
        })
    }

    /// Limits each element to a range. NaN stays NaN.
    #[doc = example!(Tensor::new([-5, 1, 5]).clamp(0, 2) => "[0, 1, 2]")]
    #[track_caller]
    pub fn clamp(self, low: impl Into<Operand>, high: impl Into<Operand>) -> Tensor {
        let operands = [self.into(), low.into(), high.into()];
        op("clamp", &tensors(&operands), || {
            Kind::Real.check(self.dtype())?;
            let [x, low, high] = unify(operands)?;
            emit(Op::Clamp, &[low, x, high]).result(x.shape.clone())
        })
    }

    /// The remainder with the sign of the right side, as Python's `%` gives it.
    #[doc = example!(Tensor::new([7, -7]).rem_floor(3) => "[1, 2]")]
    #[track_caller]
    pub fn rem_floor(self, right: impl Into<Operand>) -> Tensor {
        let operands = [self.into(), right.into()];
        op("rem_floor", &tensors(&operands), || {
            let [a, b] = unify(operands)?;
            let rest = a % b;
            Ok(opposed(rest, b).select(rest + b, rest))
        })
    }

    /// The quotient rounded down, as Python's `//` gives it.
    #[doc = example!(Tensor::new([7, -7]).div_floor(2) => "[3, -4]")]
    #[track_caller]
    pub fn div_floor(self, right: impl Into<Operand>) -> Tensor {
        let operands = [self.into(), right.into()];
        op("div_floor", &tensors(&operands), || {
            let [a, b] = unify(operands)?;
            let rest = a % b;
            let whole = if a.dtype().is_float() {
                b.eq(0).select(a / b, ((a - rest) / b).round())
            } else {
                a / b
            };
            Ok(opposed(rest, b).select(whole - 1, whole))
        })
    }
}

/// Where a remainder and its divisor have opposite signs.
fn opposed(rest: Tensor, divisor: Tensor) -> Tensor {
    rest.ne(0) & rest.lt(0).ne(divisor.lt(0))
}
