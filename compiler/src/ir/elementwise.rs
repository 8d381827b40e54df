//! The functions that apply to each element alone.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Exp,
    Expm1,
    Log,
    Log1P,
    Sqrt,
    Rsqrt,
    Cbrt,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Sigmoid,
    Erf,
    Erfc,
    ErfInv,
    Lgamma,
    Digamma,
    Floor,
    Ceil,
    Round,
    RoundAway,
    CountOnes,
    LeadingZeros,
    Negate,
    Not,
    Abs,
    Sign,
    IsFinite,
    Real,
    Imag,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Maximum,
    Minimum,
    Power,
    Atan2,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRightLogical,
    ShiftRightArithmetic,
    Complex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Unary {
    /// Whether XLA has no instruction for it, and expands it into an approximation.
    pub fn is_expanded(self) -> bool {
        use Unary::*;
        matches!(
            self,
            Asin | Acos
                | Atan
                | Sinh
                | Cosh
                | Asinh
                | Acosh
                | Atanh
                | Erf
                | Erfc
                | ErfInv
                | Lgamma
                | Digamma
        )
    }
}
