//! zmlc's C API. `include/zmlc.h` is made from these items, and starts with the rules that they all keep.
//!
//! A pointer to one value is an `Option` of a reference or a box, so that NULL is a case to handle.
#![allow(non_camel_case_types, unsafe_code, clippy::missing_safety_doc)]

mod arrays;
mod artifact;
mod error;
mod model;
mod ops;
mod pointers;
mod text;
