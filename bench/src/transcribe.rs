//! A speech recognizer's artifact, from samples in memory to text.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use zmlc::{
    Artifact, Platform,
    media::{Audio, TranscribeOptions, Transcriber},
};

use crate::protocol;

/// A case's name is the language that is spoken.
pub fn serve(artifact: &str, audio: &str) -> Result<()> {
    let transcriber = Transcriber::new(&Artifact::open(artifact)?.load(&Platform::cpu()?))?;
    let audio = Audio::open(audio, transcriber.sample_rate())?;
    protocol::serve(|language, _| {
        let (options, start) = (TranscribeOptions::default().language(language), Instant::now());
        let text = transcriber.transcribe(&audio, &options)?.text;
        Ok(json!({ "seconds": start.elapsed().as_secs_f64(), "result": text }))
    })
}
