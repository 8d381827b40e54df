//! Imports ONNX models, as programs and weights that go into an artifact like traced ones.
//!
//! ```no_run
//! use zmlc_compiler::{Dims, prelude::*};
//! use zmlc_onnx::{ImportOptions, Model};
//!
//! let options = ImportOptions::default().dims(Dims::parse(["batch=1..8"])?);
//! let mut builder = Artifact::builder();
//! Model::open("model.onnx")?.import(&options)?.add_to(&mut builder, "main");
//! builder.write("model.zmlc")?;
//! # Ok::<(), zmlc_compiler::Error>(())
//! ```

#![forbid(unsafe_code)]

mod arrays;
mod call;
mod dtype;
mod fault;
mod import;
mod inputs;
mod model;
mod ops;
mod order;
mod positions;
mod proto;
mod setting;
mod source;
mod survey;
mod value;
mod walk;

pub use import::Imported;
pub use model::{ImportOptions, Model};
