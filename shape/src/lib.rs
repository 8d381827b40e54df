//! Dtypes, named axes, shapes and host arrays: the vocabulary that every zmlc crate shares.
//!
//! ```
//! use zmlc_shape::{Array, shape};
//!
//! let shape = shape![row = 2, col = 3; f32];
//! assert_eq!(shape.to_string(), "f32[row=2, col=3]");
//! let array = Array::new(shape, &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! assert_eq!(array.to_string(), "[[1, 2, 3], [4, 5, 6]]");
//! # Ok::<(), zmlc_shape::Error>(())
//! ```

#![forbid(unsafe_code)]

mod aligned;
mod array;
mod convert;
mod dtype;
mod element;
mod error;
mod print;
mod quantization;
mod scalar;
mod shape;
mod size;

pub use aligned::{ALIGNMENT, AlignedBytes};
pub use array::Array;
pub use bytes::Bytes;
pub use dtype::DType;
pub use element::{Element, F8E4M3FN, F8E5M2, I4, U4};
pub use error::Error;
pub use half::{bf16, f16};
pub use num_complex::Complex;
pub use print::Escaped;
pub use quantization::Quantization;
#[doc(hidden)]
pub use quantization::{Codes, Field, Plane, Planes, Steps};
pub use scalar::Scalar;
pub use shape::{Axis, Dim, Shape};
pub use size::Size;
#[doc(hidden)]
pub use {
    shape::take_misread,
    size::{Step, Symbol},
};
