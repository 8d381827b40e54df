//! Generates, embeds and classifies text with an artifact, without the compiler.
//!
//! [`Generator`], [`Embedder`] and [`Classifier`] are `Clone + Send + Sync` and work through `&self`. Clones, and
//! any number of concurrent calls, share one copy of the weights. An [`Engine`] generates on a thread of its own.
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

mod chat;
mod encoders;
mod engine;
mod error;
mod images;
mod nesting;
mod sampling;
mod settings;
mod task;
mod tokens;

pub use chat::{ChatOptions, Message, ToolCall};
pub use encoders::{
    Encoded,
    classifier::{Classifier, Tagged},
    embedder::Embedder,
    labels::{Candidates, Label},
};
pub use engine::{
    Engine, EngineOptions, EngineStats, Generation, Generator, Reply,
    continuation::{Finish, Piece},
};
pub use error::{Error, Result};
pub use images::{ImageSettings, Picture, Prompt, Sizing};
pub use sampling::{
    LogProbs, Sampler, constraint::Constraint, defaults::GenerateDefaults, options::GenerateOptions,
};
pub use settings::{Beams, CacheGroup, CacheKind, GenerateSettings};
pub use tokens::Tokenizer;

/// What zmlc's other crates share with this one. Not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        chat::integers::{keep_long_integers, split_strings},
        encoders::labels::Classes,
        engine::{
            continuation::Rules,
            generator::{decode, decoder, grammar},
        },
        images::Tile,
        sampling::device::{MOST_CANDIDATES, SAMPLING_ENTRIES},
        task::Task,
    };
}
