//! Models that give a letter, or a blank, for each frame of a recording. A run of one letter counts once.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use serde::Deserialize;
use zmlc_runtime::{Array, LoadedArtifact, shape};
use zmlc_text::internal::Task;

use super::{Audio, Confidence, Segment, TranscribeOptions, Transcript, Word, windows::check};
use crate::{Error, Result};

pub(super) struct Speller {
    model: LoadedArtifact,
    settings: Settings,
    classes: usize,
}

/// The asset `spell.json`.
#[derive(Deserialize)]
struct Settings {
    rate: u32,
    /// The samples between two frames.
    hop: std::num::NonZeroUsize,
    /// The fewest and the most of a call.
    samples: [usize; 2],
    normalizes: bool,
    letters: BTreeMap<u32, String>,
}

impl Speller {
    pub fn new(model: &LoadedArtifact, expected: &'static str) -> Result<Speller> {
        let task = Task::open(model, "spell", expected, [1, 2])?;
        Ok(Speller { model: model.clone(), settings: task.settings()?, classes: task.width() })
    }

    pub fn rate(&self) -> u32 {
        self.settings.rate
    }

    /// The likeliest letter of each frame.
    fn hear(&self, samples: &[f32]) -> Result<Vec<(u32, f32)>> {
        let mean_of = |term: &dyn Fn(f64) -> f64| {
            samples.iter().map(|&it| term(it.into())).sum::<f64>() / samples.len().max(1) as f64
        };
        let mean = mean_of(&|it| it);
        let spread = (mean_of(&|it| (it - mean).powi(2)) + 1e-7).sqrt();
        let mut values = Vec::from_iter(samples.iter().map(|&it| {
            if self.settings.normalizes { ((f64::from(it) - mean) / spread) as f32 } else { it }
        }));
        values.resize(values.len().max(self.settings.samples[0]), 0.0);
        let logits = self
            .model
            .entry_point("spell")?
            .call(Array::new(shape![values.len(); f32], &values)?)?
            .to_vec::<f32>()?;
        if !logits.iter().all(|it| it.is_finite()) {
            return Err(zmlc_text::Error::NotFinite.into());
        }
        let best = |row: &[f32]| {
            let (id, &most) = (0..).zip(row).min_by(|a, b| b.1.total_cmp(a.1)).unwrap_or((0, &0.0));
            (id, -row.iter().map(|it| (it - most).exp()).sum::<f32>().ln())
        };
        Ok(logits.chunks(self.classes).map(best).collect())
    }

    fn letter(&self, id: u32) -> &str {
        self.settings.letters.get(&id).map_or("", String::as_str)
    }
}

pub(super) struct Spelling {
    model: Arc<Speller>,
    audio: Audio,
    /// With timestamps, each word is a segment.
    options: TranscribeOptions,
    /// The letter of each frame so far, and how many of them are in `segments`.
    frames: Vec<u32>,
    log_probs: Vec<f32>,
    given: usize,
    segments: Vec<Segment>,
    is_done: bool,
}

impl Spelling {
    pub fn new(
        model: &Arc<Speller>,
        audio: &Audio,
        options: &TranscribeOptions,
    ) -> Result<Spelling> {
        if options.translates {
            return Err(Error::Invalid(
                "the model spells what it hears, and cannot translate".into(),
            ));
        }
        if !options.prompt.trim().is_empty() {
            return Err(Error::Invalid(
                "the model spells what it hears, and takes no prompt".into(),
            ));
        }
        let audio = audio.resampled(model.rate())?;
        Ok(Spelling {
            model: model.clone(),
            audio,
            options: options.clone(),
            frames: Vec::new(),
            log_probs: Vec::new(),
            given: 0,
            segments: Vec::new(),
            is_done: false,
        })
    }

    pub fn next_while(&mut self, is_wanted: &dyn Fn() -> bool) -> Option<Result<Vec<Segment>>> {
        (!self.is_done).then(|| {
            check(is_wanted).and_then(|()| self.window()).inspect_err(|_| self.is_done = true)
        })
    }

    /// Windows overlap, and a sixth at each inner end is only heard for what lies beside it.
    fn window(&mut self) -> Result<Vec<Segment>> {
        let (hop, longest, samples) =
            (self.model.settings.hop.get(), self.model.settings.samples[1], self.audio.samples());
        let (margin, done) = (longest / hop / 6, self.frames.len());
        let first = done.saturating_sub(margin);
        let end = samples.len().min(first * hop + longest);
        let heard = self.model.hear(&samples[(first * hop).min(end)..end])?;
        self.is_done = end == samples.len();
        let mut both = (std::mem::take(&mut self.frames), std::mem::take(&mut self.log_probs));
        both.extend(
            heard[..heard.len() - if self.is_done { 0 } else { margin.min(heard.len() / 4) }]
                .iter()
                .skip(done - first)
                .copied(),
        );
        (self.frames, self.log_probs) = both;

        // A word that may go on waits for the next window.
        let is_space = |at: &usize| self.model.letter(self.frames[*at]) == " ";
        let starts =
            (self.given + 1..self.frames.len()).filter(|at| is_space(at) && !is_space(&(at - 1)));
        let mut ends = Vec::from_iter(starts.chain(self.is_done.then_some(self.frames.len())));
        ends.drain(
            ..if self.options.timestamps || self.options.words {
                0
            } else {
                ends.len().saturating_sub(1)
            },
        );
        let before = self.segments.len();
        for end in ends {
            let frames = std::mem::replace(&mut self.given, end)..end;
            self.segments.extend(self.segment(frames));
        }
        Ok(self.segments[before..].to_vec())
    }

    /// There is none if the frames have no letter.
    fn segment(&self, frames: Range<usize>) -> Option<Segment> {
        let mut spoken =
            frames.clone().filter(|&at| !self.model.letter(self.frames[at]).trim().is_empty());
        let (first, last) = (spoken.clone().next()?, spoken.next_back()?);
        let seconds = |frame: usize| {
            ((frame * self.model.settings.hop.get()) as f64 / f64::from(self.model.rate()))
                .min(self.audio.duration().as_secs_f64())
        };
        let ((ids, text), [start, end]) = (self.spelled(frames), [first, last + 1].map(seconds));
        let log_prob = self.log_probs[first..=last].iter().sum::<f32>() / (last + 1 - first) as f32;
        Some(Segment {
            start,
            end,
            words: Vec::from_iter(self.options.words.then(|| Word {
                start,
                end,
                text: text.trim().into(),
            })),
            confidence: self.options.scores.then_some(Confidence {
                window: start,
                log_prob,
                no_speech: 0.0,
            }),
            text,
            ids,
            log_probs: Vec::new(),
        })
    }

    fn spelled(&self, frames: Range<usize>) -> (Vec<u32>, String) {
        let ids = Vec::from_iter(
            self.frames[frames]
                .chunk_by(PartialEq::eq)
                .map(|run| run[0])
                .filter(|&id| !self.model.letter(id).is_empty()),
        );
        let text = ids.iter().map(|&id| self.model.letter(id)).collect();
        (ids, text)
    }

    pub fn transcript(&self) -> Transcript {
        let text = self.spelled(0..self.given).1.trim().to_owned();
        Transcript {
            text,
            language: None,
            duration: self.audio.duration().as_secs_f64(),
            segments: self.segments.clone(),
        }
    }
}
