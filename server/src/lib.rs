//! Serves artifacts over HTTP, without the compiler.
//!
//! A model that generates, embeds, reranks or transcribes text answers OpenAI's API under `/v1`, and any other artifact
//! the Open Inference Protocol under `/v2`.
//!
//! ```no_run
//! use zmlc_runtime::{Artifact, Platform};
//! use zmlc_server::{Server, ServerOptions};
//!
//! let mut server = Server::bind("127.0.0.1:8080", ServerOptions::default().stop_on_signals(true))?;
//! server.add("smol", &Artifact::open("smol.zmlc")?.load(&Platform::auto()?))?;
//! server.run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod app;
mod batcher;
mod error;
mod failure;
mod inference;
mod metrics;
mod models;
mod openai;
mod options;
mod report;
mod repository;
mod routes;
mod server;

pub use error::{Error, Result};
pub use options::ServerOptions;
pub use repository::{Cause, Repository};
pub use server::{Server, Stopper};
