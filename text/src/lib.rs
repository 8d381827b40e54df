//! Generates, embeds and classifies text with an artifact, without the compiler.
//!
//! [`Generator`], [`Embedder`] and [`Classifier`] are `Clone + Send + Sync` and work through `&self`. Clones, and
//! any number of concurrent calls, share one copy of the weights. An [`Engine`] batches generations.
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

mod bounded;
mod buckets;
mod chat;
mod chooser;
mod classifier;
mod constraint;
mod continuation;
mod defaults;
mod embedder;
mod encoder;
mod engine;
mod error;
mod generation;
mod generator;
mod integers;
mod labels;
mod literal;
mod nesting;
mod options;
mod sampling;
mod schema;
mod settings;
mod template;
mod tokenizer;

pub use chat::{ChatOptions, Message, ToolCall};
pub use classifier::{Classifier, Tagged};
pub use constraint::Constraint;
pub use continuation::{Finish, Piece};
pub use defaults::GenerateDefaults;
pub use embedder::Embedder;
pub use encoder::Encoded;
pub use engine::{Engine, EngineOptions, EngineStats, Reply};
pub use error::{Error, Result};
pub use generation::Generation;
pub use generator::Generator;
pub use labels::Label;
pub use options::GenerateOptions;
pub use sampling::{LogProbs, Sampler};
pub use settings::GenerateSettings;
pub use tokenizer::Tokenizer;

/// What zmlc's other crates share with this one. Not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        buckets::Task,
        chooser::MOST_CANDIDATES,
        integers::{keep_long_integers, split_strings},
        labels::Classes,
        sampling::best,
    };
}
