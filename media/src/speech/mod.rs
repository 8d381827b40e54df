//! From speech to text.

mod audio;
mod resample;
mod rules;
mod spelling;
mod wav;
mod windows;
mod words;

use std::{fmt, sync::Arc};

use serde::Serialize;
use zmlc_runtime::LoadedArtifact;
use zmlc_text::{
    Constraint, EngineOptions, GenerateOptions, GenerateSettings, Generator, LogProbs,
    internal::{Task, decoder},
};

pub use self::audio::Audio;
use self::{
    rules::Settings,
    spelling::{Speller, Spelling},
    windows::Windows,
};
use crate::Result;

/// How to transcribe. By default the language is detected, and the text is in that language.
#[derive(Debug, Clone, Default)]
pub struct TranscribeOptions {
    language: Option<String>,
    translates: bool,
    timestamps: bool,
    words: bool,
    scores: bool,
    prompt: String,
    max_tokens: Option<usize>,
    decoding: GenerateOptions,
}

impl TranscribeOptions {
    /// The language that is spoken, as a code such as `de` or by its English name.
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Gives the text in English.
    pub fn translate(self, translates: bool) -> Self {
        Self { translates, ..self }
    }

    /// Divides a recording of one window into timed segments too, as a longer one always is. The text may then differ.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Times each [word](Segment::words) too.
    pub fn words(self, words: bool) -> Self {
        Self { words, ..self }
    }

    /// Gives each segment its [`Confidence`].
    pub fn confidence(self, scores: bool) -> Self {
        Self { scores, ..self }
    }

    /// Text that Whisper takes to have been said before the recording, such as names in their spelling. The last half of a context of it counts.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: text.into(), ..self }
    }

    /// Takes at most this many tokens from each window.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// How each window's tokens are chosen and reported, in the place of greedily. A stop string ends the whole transcript.
    /// Their number follows [`max_tokens`](Self::max_tokens) alone.
    pub fn decoding(self, decoding: GenerateOptions) -> Self {
        Self { decoding, ..self }
    }
}

/// What was said in a recording.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transcript {
    /// All of it, without white space at its ends.
    pub text: String,
    /// The code of the language that was given or detected.
    pub language: Option<String>,
    /// The recording's length in seconds.
    pub duration: f64,
    /// Its parts, in order.
    pub segments: Vec<Segment>,
}

/// A stretch of speech.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// The second at which it starts.
    pub start: f64,
    /// The second at which it ends.
    pub end: f64,
    /// Its text, which usually starts with a space.
    pub text: String,
    /// Its tokens, with any timestamps.
    pub ids: Vec<u32>,
    /// Those of each token, if they were [asked for](TranscribeOptions::decoding).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub log_probs: Vec<LogProbs>,
    /// Its words, if they were [asked for](TranscribeOptions::words).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub words: Vec<Word>,
    /// If it was [asked for](TranscribeOptions::confidence).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confidence: Option<Confidence>,
}

/// A word, with any punctuation around it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Word {
    /// The second at which it starts.
    pub start: f64,
    /// The second at which it ends.
    pub end: f64,
    /// Its text, without white space at its ends.
    pub text: String,
}

/// How sure the model is of a segment.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Confidence {
    /// The second at which its window starts.
    pub window: f64,
    /// The mean log-probability of its tokens.
    pub log_prob: f32,
    /// The probability that nobody speaks in its window. It is 0 for a model that has no token for that.
    pub no_speech: f32,
}

/// A speech recognizer. Clones share it, and transcriptions on several threads share the steps of its decoder.
#[derive(Clone)]
pub struct Transcriber(Kind);

#[derive(Clone)]
enum Kind {
    Whisper(Whisper),
    Speller(Arc<Speller>),
}

#[derive(Clone)]
struct Whisper(Arc<Shared>);

/// A transcript in the making. It iterates over the segments of each window in turn, and dropping it stops the work.
pub struct Transcription(Progress);

enum Progress {
    Windows(Box<Windows>),
    Spelling(Box<Spelling>),
}

impl Transcription {
    /// [`next`](Iterator::next), which asks before each call of the model whether to go on, and otherwise fails.
    pub fn next_while(&mut self, is_wanted: &dyn Fn() -> bool) -> Option<Result<Vec<Segment>>> {
        match &mut self.0 {
            Progress::Windows(it) => it.next_while(is_wanted),
            Progress::Spelling(it) => it.next_while(is_wanted),
        }
    }

    /// What has been heard so far.
    pub fn transcript(&self) -> Result<Transcript> {
        match &self.0 {
            Progress::Windows(it) => it.transcript(),
            Progress::Spelling(it) => Ok(it.transcript()),
        }
    }
}

impl Iterator for Transcription {
    type Item = Result<Vec<Segment>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_while(&|| true)
    }
}

impl fmt::Debug for Transcription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcription").finish_non_exhaustive()
    }
}

struct Shared {
    spectrogram: Task,
    encode: Task,
    /// Earlier releases' artifacts lack it.
    align: Option<Task>,
    decoder: Generator,
    settings: Arc<Settings>,
    /// The frames in a window, and the bands of each.
    frames: usize,
    bands: usize,
}

impl Transcriber {
    /// Reads the tokenizer and the settings. Programs load meanwhile, or else when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Transcriber> {
        Transcriber::with_options(model, &EngineOptions::default())
    }

    /// Like [`new`](Self::new), with limits for its decoder.
    pub fn with_options(model: &LoadedArtifact, options: &EngineOptions) -> Result<Transcriber> {
        let expected = "a speech recognizer";
        if model.artifact().entry("spell").is_ok() {
            return Ok(Transcriber(Kind::Speller(Speller::new(model, expected)?.into())));
        }
        let step = Task::open(model, "transcribe", expected, [1, 1])?;
        let spectrogram = Task::open(model, "spectrogram", expected, [1, 2])?;
        let (encode, settings) =
            (Task::open(model, "encode", expected, [2, 3])?, step.settings::<Settings>()?);
        let (samples, window) = (
            spectrogram.id_sizes().next().unwrap_or_default(),
            encode.id_sizes().next().unwrap_or_default(),
        );
        let (frames, bands) = (window[0], window[1]);
        let context = step.signatures[0].inputs().last().and_then(|cache| cache.shape.dim(1).ok());
        let len = (frames - 1).saturating_mul(settings.hop).saturating_add(settings.frame);
        let fits = settings.hop > 0
            && samples == [len]
            && spectrogram.signatures[0].outputs()[0].shape.sizes().eq(window);
        let Some(context) = context.filter(|_| fits) else {
            return Err(crate::Error::Invalid(
                "the artifact's entries do not fit its transcribe.json".into(),
            ));
        };
        let mut text = GenerateSettings::default();
        (text.context, text.stop_ids, text.passes_eos) = (context, settings.stop_ids.clone(), true);
        let decoder = decoder(model, (&step, text), options, encode.loader())?;
        Ok(Transcriber(Kind::Whisper(Whisper(Arc::new(Shared {
            spectrogram,
            encode,
            align: model
                .artifact()
                .entry("align")
                .is_ok()
                .then(|| Task::open(model, "align", expected, [1, 3]))
                .transpose()?,
            decoder,
            settings: settings.into(),
            frames,
            bands,
        })))))
    }

    fn whisper(&self) -> Option<&Shared> {
        if let Kind::Whisper(it) = &self.0 { Some(&it.0) } else { None }
    }

    /// The most transcriptions whose decoders run at once.
    pub fn parallel(&self) -> usize {
        self.whisper().map_or(1, |it| it.decoder.parallel())
    }

    /// Holds a transcript to JSON that fits `schema`, as [`Generator::json_schema`] does. That leaves no place for timestamps.
    pub fn json_schema(&self, schema: &serde_json::Value) -> Result<Constraint> {
        let whisper = self.whisper().ok_or_else(|| {
            crate::Error::Invalid(
                "a schema does not apply to a model that spells what it hears".into(),
            )
        })?;
        Ok(whisper.decoder.json_schema(schema)?)
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.whisper().into_iter().try_for_each(|it| it.decoder.warm_up())?;
        let silence = Audio::from_samples(&[0.0], self.sample_rate())?;
        self.transcribe(&silence, &TranscribeOptions::default().max_tokens(1)).map(drop)
    }

    /// The samples in a second of what it hears. Audio at another rate is resampled.
    pub fn sample_rate(&self) -> u32 {
        match &self.0 {
            Kind::Whisper(it) => it.0.settings.rate,
            Kind::Speller(it) => it.rate(),
        }
    }

    /// The codes of the languages that it knows. There are none if that is only one.
    pub fn languages(&self) -> impl Iterator<Item = &str> {
        self.whisper().into_iter().flat_map(|it| it.settings.languages.keys()).map(String::as_str)
    }

    /// Starts on a recording. The work happens as the result is iterated.
    pub fn start(&self, audio: &Audio, options: &TranscribeOptions) -> Result<Transcription> {
        Ok(Transcription(match &self.0 {
            Kind::Whisper(it) => Progress::Windows(Windows::new(it, audio, options)?.into()),
            Kind::Speller(it) => Progress::Spelling(Spelling::new(it, audio, options)?.into()),
        }))
    }

    /// Transcribes all of a recording.
    pub fn transcribe(&self, audio: &Audio, options: &TranscribeOptions) -> Result<Transcript> {
        let mut transcription = self.start(audio, options)?;
        transcription.by_ref().try_for_each(|window| window.map(drop))?;
        transcription.transcript()
    }
}

impl fmt::Debug for Transcriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcriber")
            .field("sample_rate", &self.sample_rate())
            .finish_non_exhaustive()
    }
}
