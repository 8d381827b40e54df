//! Classifies and embeds images, and transcribes audio, with an artifact and without the compiler.
//!
//! [`ImageClassifier`], [`ImageEmbedder`] and [`Transcriber`] are `Clone + Send + Sync`, and clones share the weights.
//!
//! ```no_run
//! use zmlc_media::{Audio, Image, ImageClassifier, TranscribeOptions, Transcriber};
//! use zmlc_runtime::{Artifact, Platform};
//!
//! let platform = Platform::auto()?;
//! let vit = ImageClassifier::new(&Artifact::open("vit.zmlc")?.load(&platform))?;
//! println!("{}", vit.classify([&Image::open("cat.jpg")?])?[0][0].label);
//!
//! let whisper = Transcriber::new(&Artifact::open("whisper.zmlc")?.load(&platform))?;
//! let audio = Audio::open("talk.mp3", whisper.sample_rate())?;
//! println!("{}", whisper.transcribe(&audio, &TranscribeOptions::default())?.text);
//! # Ok::<(), zmlc_media::Error>(())
//! ```

#![forbid(unsafe_code)]

mod error;
mod images;
mod source;
mod speech;

pub use error::{Error, Result};
pub use images::{Detection, Detector, Image, ImageClassifier, ImageEmbedder, ZeroShotClassifier};
pub use speech::{
    Audio, Confidence, Segment, TranscribeOptions, Transcriber, Transcript, Transcription, Word,
};
pub use zmlc_text::{Candidates, Label};
