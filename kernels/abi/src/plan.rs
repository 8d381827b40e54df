//! Derived weights: what a program has computed from its weights once, when they are bound. Since version 2.

use serde::{Deserialize, Serialize};

use crate::{Description, Float};

/// What a lowered program takes in the place of its signature's parameters.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Plan {
    /// Each uses only earlier ones.
    pub steps: Vec<Step>,
    /// All that the program takes, in order. Every input is at its own position.
    pub arguments: Vec<Argument>,
    /// Since version 6. The bytes of each call's [workspace](crate::Staging). Unless it is 0, it is encoded after the rest.
    #[serde(skip)]
    pub workspace: usize,
}

/// One array that a lowered program takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Argument {
    /// The signature's parameter at this position, as it is.
    Parameter(usize),
    /// The result of the step with this index.
    Derived(usize),
}

/// One dense, row-major array.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    /// How it is made.
    pub derivation: Derivation,
    /// The indices of the steps that it is made from.
    pub operands: Vec<usize>,
    /// The type of its elements. `None` is `u8`.
    pub float: Option<Float>,
    /// Its sizes.
    pub sizes: Vec<usize>,
}

/// What a [`Step`] does. Arithmetic is in f32, and its result is rounded to the step's type.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Derivation {
    /// The weight at this position among the signature's parameters.
    Weight(usize),
    /// These bytes.
    Constant(Vec<u8>),
    /// Elements of one operand of the same type: a reshape, transpose, slice, reversal or broadcast.
    View {
        /// Where the first is in the operand.
        start: usize,
        /// The elements between neighbours in the operand, along each of the step's axes.
        strides: Vec<i64>,
    },
    /// Of each element of one operand, which may be of another float type.
    Unary(UnaryStep),
    /// Of the elements of two operands with the step's sizes.
    Binary(BinaryStep),
    /// The sum of one operand over these axes of it.
    Sum(Vec<usize>),
    /// The operands side by side along this axis.
    Concat(usize),
    /// The operands' bytes in a row, each starting at a multiple of [`JOINED_ALIGNMENT`].
    Join,
    /// The only output of the kernel call with this encoded [`Description`]. The
    /// operands are the custom call's own, after the description.
    Kernel(Vec<u8>),
    /// For each row of a matrix, its largest magnitude over [`FP8_LARGEST`], or at least the least normal f32.
    Fp8Scales,
    /// The bytes of a matrix in fp8 (E4M3), each row over its element of the second operand.
    Fp8,
}

/// The largest fp8 number.
pub const FP8_LARGEST: f32 = 448.0;

/// See [`Derivation::Join`].
pub const JOINED_ALIGNMENT: usize = 64;

/// A function of one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum UnaryStep {
    Convert,
    Negate,
    Abs,
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Tanh,
}

/// A function of two numbers. The greater and the lesser are NaN if either is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum BinaryStep {
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
}

impl Plan {
    /// The version that brought plans.
    pub const VERSION: u32 = 2;

    /// The least version that serves it.
    pub fn version(&self) -> u32 {
        let needs = self.steps.iter().filter_map(|step| match &step.derivation {
            Derivation::Kernel(bytes) => Description::decode(bytes).map(|call| call.version()),
            Derivation::Fp8Scales | Derivation::Fp8 => Some(6),
            _ => None,
        });
        needs.fold(if self.workspace > 0 { 6 } else { Plan::VERSION }, u32::max)
    }

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let bytes = match self.workspace {
            0 => postcard::to_allocvec(self),
            workspace => postcard::to_allocvec(&(self, workspace)),
        };
        bytes.expect("a plan is plain data of known lengths")
    }

    /// `None` unless `bytes` are those of a plan. Nothing in it has been checked.
    pub fn decode(bytes: &[u8]) -> Option<Plan> {
        let (mut plan, mut rest) = postcard::take_from_bytes::<Plan>(bytes).ok()?;
        if !rest.is_empty() {
            (plan.workspace, rest) = postcard::take_from_bytes(rest).ok().filter(|it| it.0 > 0)?;
        }
        rest.is_empty().then_some(plan)
    }
}
