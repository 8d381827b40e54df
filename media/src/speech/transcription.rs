//! Going through a recording a window at a time. Each starts where the last one's final whole segment ended.

use std::{fmt, ops::Range};

use zmlc_runtime::{Array, Value, shape};
use zmlc_text::internal::best;

use super::{Audio, Segment, TranscribeOptions, Transcriber, Transcript};
use crate::{Error, Result};

/// The frames in one step of the timestamps.
const STRIDE: usize = 2;

/// A transcript in the making. It iterates over the segments of each window in turn, and dropping it stops the work.
pub struct Transcription {
    model: Transcriber,
    audio: Audio,
    prompt: Vec<Option<u32>>,
    timestamps: bool,
    max_tokens: usize,
    /// The logarithms of every frame's bands, once they have been computed, and the greatest.
    spectrogram: Option<(Vec<f32>, f32)>,
    /// The frames that are still to be heard.
    rest: Range<usize>,
    segments: Vec<Segment>,
}

/// What the decoder remembers within one window.
struct Decoding<'a> {
    model: &'a Transcriber,
    memory: Value,
    is_wanted: &'a dyn Fn() -> bool,
    cache: Option<Value>,
    len: usize,
}

fn check(is_wanted: &dyn Fn() -> bool) -> Result<()> {
    is_wanted()
        .then_some(())
        .ok_or_else(|| Error::Invalid("the transcription was abandoned".into()))
}

impl Decoding<'_> {
    /// The scores of the token after `id`.
    fn feed(&mut self, id: u32) -> Result<Vec<f32>> {
        check(self.is_wanted)?;
        let step = self.model.0.step.executable(0)?;
        let cache = self.cache.take().map_or_else(|| step.zeros("cache"), Ok)?;
        let ids = Array::new(shape![1; i32], &[id as i32])?;
        let [logits, cache] = step.call((ids, self.len as i32, &self.memory, cache))?.unpack()?;
        (self.cache, self.len) = (Some(cache), self.len + 1);
        Ok(logits.to_vec()?)
    }
}

impl Transcription {
    pub(super) fn new(
        model: &Transcriber,
        audio: &Audio,
        options: &TranscribeOptions,
    ) -> Result<Transcription> {
        let (settings, window) = (&model.0.settings, model.0.frames);
        let audio = audio.resampled(settings.rate)?;
        let frames = (audio.samples().len() / settings.hop).max(window);
        let timestamps = options.timestamps || settings.timestamps || frames > window;
        let prompt = settings.prompt(options, timestamps)?;
        let room = model.0.context.checked_sub(prompt.len()).filter(|&room| room > 0);
        let room =
            room.ok_or_else(|| Error::Invalid("the model's context has no room for text".into()))?;
        let max_tokens =
            options.max_tokens.or(settings.max_new_tokens).map_or(room, |most| most.min(room));
        let (model, segments) = (model.clone(), Vec::new());
        Ok(Transcription {
            model,
            audio,
            prompt,
            timestamps,
            max_tokens,
            spectrogram: None,
            rest: 0..frames,
            segments,
        })
    }

    /// [`next`](Iterator::next), which asks before each call of the model whether to go on, and otherwise fails.
    #[doc(hidden)]
    pub fn next_while(&mut self, is_wanted: &dyn Fn() -> bool) -> Option<Result<Vec<Segment>>> {
        (!self.rest.is_empty()).then(|| self.window(is_wanted).inspect_err(|_| self.rest = 0..0))
    }

    /// What has been heard so far.
    pub fn transcript(&self) -> Result<Transcript> {
        let languages = &self.model.0.settings.languages;
        let language = languages
            .iter()
            .find(|(_, id)| self.prompt.contains(&Some(**id)))
            .map(|it| it.0.clone());
        let ids =
            Vec::from_iter(self.segments.iter().flat_map(|segment| segment.ids.iter().copied()));
        Ok(Transcript {
            text: self.text_of(&ids)?.trim().to_owned(),
            language: language.or(languages.is_empty().then(|| "en".into())),
            duration: self.audio.duration().as_secs_f64(),
            segments: self.segments.clone(),
        })
    }

    fn text_of(&self, ids: &[u32]) -> Result<String> {
        let end = self.model.0.settings.first_timestamp() - 1;
        Ok(self
            .model
            .0
            .tokenizer
            .decode(&Vec::from_iter(ids.iter().copied().filter(|&id| id < end)))?)
    }

    /// A short recording is padded with silence to one window. Past its ends, it is mirrored.
    fn spectrogram(&self, is_wanted: &dyn Fn() -> bool) -> Result<(Vec<f32>, f32)> {
        let (shared, samples) = (&self.model.0, self.audio.samples());
        let (frame, hop, program) =
            (shared.settings.frame, shared.settings.hop, shared.spectrogram.executable(0)?);
        let (last, len) =
            (samples.len().max(shared.frames * hop) - 1, (shared.frames - 1) * hop + frame);
        let sample = |at: usize| {
            samples
                .get(last.abs_diff(last.abs_diff(at.abs_diff(frame / 2))))
                .copied()
                .unwrap_or(0.0)
        };
        let mut all = Vec::new();
        for first in self.rest.clone().step_by(shared.frames) {
            check(is_wanted)?;
            let part = Vec::from_iter((first * hop..).take(len).map(sample));
            all.extend(program.call(Array::new(shape![len; f32], &part)?)?.to_vec::<f32>()?);
        }
        all.truncate(self.rest.end * shared.bands);
        let peak = all.iter().copied().fold(f32::MIN, f32::max);
        Ok((all, peak))
    }

    /// The tokens for the next `frames`, without the one that ends them.
    fn listen(&mut self, frames: usize, is_wanted: &dyn Fn() -> bool) -> Result<Vec<u32>> {
        let known = self.spectrogram.take().map_or_else(|| self.spectrogram(is_wanted), Ok)?;
        check(is_wanted)?;
        let ((all, peak), shared) = (self.spectrogram.insert(known), &self.model.0);
        let mut window = all[self.rest.start * shared.bands..][..frames * shared.bands].to_vec();
        window.resize(shared.frames * shared.bands, 0.0);
        let window = Array::new(shape![shared.frames, shared.bands; f32], &window)?;
        let memory = shared.encode.executable(0)?.call((window, *peak, frames as i32))?;

        let (mut decoding, mut scores) =
            (Decoding { model: &self.model, memory, is_wanted, cache: None, len: 0 }, Vec::new());
        for slot in &mut self.prompt {
            let score = |&&id: &&u32| scores.get(id as usize).copied().unwrap_or(f32::MIN);
            let likeliest =
                shared.settings.languages.values().max_by(|a, b| score(a).total_cmp(&score(b)));
            scores = decoding.feed(*slot.get_or_insert(likeliest.copied().unwrap_or_default()))?;
        }
        let mut new = Vec::new();
        while new.len() < self.max_tokens {
            if let Some(&last) = new.last() {
                scores = decoding.feed(last)?;
            }
            shared.settings.restrict(&mut scores, &new, self.timestamps);
            match best(&scores).ok_or(zmlc_text::Error::NotFinite)? as u32 {
                id if shared.settings.stop_ids.contains(&id) => break,
                id => new.push(id),
            }
        }
        Ok(new)
    }

    fn window(&mut self, is_wanted: &dyn Fn() -> bool) -> Result<Vec<Segment>> {
        let frames = self.rest.len().min(self.model.0.frames);
        let (ids, settings) = (self.listen(frames, is_wanted)?, &self.model.0.settings);
        let frame_of = |id: &u32| {
            id.checked_sub(settings.first_timestamp()).map(|time| time as usize * STRIDE)
        };
        // Two timestamps in a row end one segment and start the next.
        let mut runs =
            Vec::from_iter(ids.chunk_by(|a, b| frame_of(a).is_none() || frame_of(b).is_none()));
        let is_closed = matches!(&ids[..], [.., before, last] if frame_of(before).is_none() && frame_of(last).is_some());
        let mut heard = frames;
        if let [.., whole, _] = runs[..]
            && !is_closed
        {
            // The last one runs past the window, and is heard again in the next.
            heard = whole.last().and_then(frame_of).filter(|&end| end > 0).unwrap_or(frames);
            runs.pop();
        }
        let duration = self.audio.duration().as_secs_f64();
        let seconds = |frame: usize| {
            duration
                .min(((self.rest.start + frame) * settings.hop) as f64 / f64::from(settings.rate))
        };
        let segment = |run: &&[u32]| {
            let (start, end) = match runs.len() == 1 && heard == frames {
                true => (
                    0,
                    run.iter().rev().find_map(frame_of).filter(|&end| end > 0).unwrap_or(frames),
                ),
                false => (
                    run.first().and_then(frame_of).unwrap_or(0),
                    run.last().and_then(frame_of).unwrap_or(frames),
                ),
            };
            Ok(Segment {
                start: seconds(start),
                end: seconds(end),
                text: self.text_of(run)?,
                ids: run.to_vec(),
            })
        };
        let segments: Vec<Segment> = runs.iter().map(segment).collect::<Result<_>>()?;
        self.rest.start += heard;
        self.segments.extend_from_slice(&segments);
        Ok(segments)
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
        f.debug_struct("Transcription").field("segments", &self.segments).finish_non_exhaustive()
    }
}
