//! The ops are methods of [`Tensor`]. This module holds the types that they take.
//!
//! # Rules that all ops share
//!
//! - An axis is a name or a position; negative positions count from the end. Axes that an op does
//!   not mention are left alone, so they act as batch axes.
//! - Two tensors must have the same dtype: nothing is promoted. A Rust scalar takes the tensor's
//!   dtype, and must fit it exactly if that is an integer type. A float is refused where an integer
//!   result would not be the float's: in a division, a power, and arithmetic on integers that are
//!   unsigned or have fewer than 32 bits. To the left of an operator it is an
//!   `f64` or an `i64`; to the right, any number.
//! - Elementwise ops line up their operands by name first, then the remaining axes by position from
//!   the right, as NumPy does. Missing axes and axes of size 1 broadcast. The result has the axis
//!   order of the operand with the most axes, or of the leftmost such operand.
//! - Two different names never line up, so `x[rows] + y[cols]` is an error and not a silent outer
//!   sum. Ask for one with [`Tensor::expand`].

/// A doctest that evaluates an expression and compares it, to four decimals, with the text.
macro_rules! example {
    ($($expression:expr => $expected:literal),+ $(,)?) => {
        concat!(
            "\n```\n# use zmlc_compiler::{ops::*, prelude::*};\n",
            $(
                "let result = eval(|| ", stringify!($expression), ")?;\n",
                "assert_eq!(format!(\"{result:.4}\"), ", stringify!($expected), ");\n",
            )+
            "# Ok::<(), zmlc_compiler::Error>(())\n```"
        )
    };
}

pub(crate) use example;

mod activation;
pub(crate) mod align;
pub(crate) mod axes;
mod batch_norm;
mod binary;
pub(crate) mod blocks;
mod check;
mod control;
mod conv;
mod convert;
mod create;
mod custom;
mod dot;
mod einsum;
mod fft;
mod gather;
mod integer_conv;
mod join;
pub(crate) mod kinds;
mod layout;
mod linalg;
mod mask;
mod quantized;
mod random;
mod reduce;
mod resize;
pub(crate) mod sizes;
mod slice;
mod sort;
mod statistics;
mod suppression;
mod trees;
mod unary;
mod window;

pub use align::Operand;
pub use axes::Axes;
pub use control::{cond, scan, switch, while_loop};
pub use conv::{Convolution, PerAxis};
pub use create::Literal;
pub use custom::Apply;
pub use dot::{Dot, Precision};
pub use einsum::einsum;
pub use gather::Indexing;
pub use linalg::Triangle;
pub use random::Rng;
pub use resize::Interpolation;
pub use slice::{PadMode, Span};
pub use window::Window;
pub use zmlc_runtime::{Axis, Complex, Dim, Size};
#[doc(hidden)]
pub use {sizes::rules, trees::Forest};

#[cfg(doc)]
use crate::Tensor;
