//! Generates text and embeddings from an artifact, without the compiler.
//!
//! [`Generator`] and [`Embedder`] are `Clone + Send + Sync` and work through `&self`. Clones, and
//! any number of concurrent calls, share one copy of the weights.
//!
//! ```no_run
//! use zmlc_runtime::{Artifact, Platform};
//! use zmlc_text::{GenerateOptions, Generator, Message};
//!
//! let generator = Generator::new(&Artifact::open("smol.zmlc")?.load(&Platform::auto()?))?;
//! let prompt = generator.encode_chat(&[Message::user("Why is the sky blue?")])?;
//! for piece in generator.generate(&prompt, &GenerateOptions::default().max_tokens(64))? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), zmlc_text::Error>(())
//! ```

#![forbid(unsafe_code)]

mod buckets;
mod chat;
mod embedder;
mod error;
mod generation;
mod generator;
mod sampling;
mod tokenizer;

pub use chat::Message;
pub use embedder::Embedder;
pub use error::{Error, Result};
pub use generation::{Finish, Generation};
pub use generator::Generator;
pub use sampling::GenerateOptions;
