//! Going through a recording a window at a time. Each starts where the last one's final whole segment ended.

use std::{ops::Range, sync::Arc};

use zmlc_runtime::{Array, shape};
use zmlc_text::{Finish, GenerateOptions, Generation, internal::decode};

use super::{
    Audio, Segment, TranscribeOptions, Transcript, Whisper,
    rules::{Demand, Goal},
};
use crate::{Error, Result};

/// The frames in one step of the timestamps.
const STRIDE: usize = 2;

/// Whisper's transcript in the making.
pub(super) struct Windows {
    model: Whisper,
    audio: Audio,
    prompt: Vec<Option<u32>>,
    timestamps: bool,
    decoding: GenerateOptions,
    /// The logarithms of every frame's bands, once they have been computed, and the greatest.
    spectrogram: Option<(Vec<f32>, f32)>,
    /// The frames that are still to be heard.
    rest: Range<usize>,
    segments: Vec<Segment>,
    /// Whether a stop string has ended it.
    is_cut: bool,
}

pub(super) fn check(is_wanted: &dyn Fn() -> bool) -> Result<()> {
    is_wanted()
        .then_some(())
        .ok_or_else(|| Error::Invalid("the transcription was abandoned".into()))
}

impl Windows {
    pub(super) fn new(
        model: &Whisper,
        audio: &Audio,
        options: &TranscribeOptions,
    ) -> Result<Windows> {
        let (settings, window) = (&model.0.settings, model.0.frames);
        let audio = audio.resampled(settings.rate)?;
        let frames = (audio.samples().len() / settings.hop).max(window);
        let timestamps = options.timestamps || settings.timestamps || frames > window;
        let prompt = settings.prompt(options, timestamps)?;
        let room = model.0.decoder.context().checked_sub(prompt.len()).filter(|&room| room > 0);
        let room =
            room.ok_or_else(|| Error::Invalid("the model's context has no room for text".into()))?;
        let max_tokens =
            options.max_tokens.or(settings.max_new_tokens).map_or(room, |most| most.min(room));
        let (model, segments) = (model.clone(), Vec::new());
        Ok(Windows {
            model,
            audio,
            prompt,
            timestamps,
            decoding: options.decoding.clone().max_tokens(max_tokens),
            is_cut: false,
            spectrogram: None,
            rest: 0..frames,
            segments,
        })
    }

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
        let text = if self.is_cut {
            self.segments.iter().map(|it| &*it.text).collect()
        } else {
            self.text_of(&ids)?
        };
        Ok(Transcript {
            text: text.trim().to_owned(),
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
            .decoder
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

    /// What the decoder makes of the next `frames`, and the bytes of its text.
    fn listen(
        &mut self,
        frames: usize,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<(Generation, usize)> {
        let known = self.spectrogram.take().map_or_else(|| self.spectrogram(is_wanted), Ok)?;
        check(is_wanted)?;
        let ((all, peak), shared) = (self.spectrogram.insert(known), &self.model.0);
        let mut window = all[self.rest.start * shared.bands..][..frames * shared.bands].to_vec();
        window.resize(shared.frames * shared.bands, 0.0);
        let window = Array::new(shape![shared.frames, shared.bands; f32], &window)?;
        let memory = Arc::new(shared.encode.executable(0)?.call((window, *peak, frames as i32))?);

        let run = |prompt: &[Option<u32>], options: &GenerateOptions, goal: Goal| {
            let (prompt, demand) = (
                Vec::from_iter(prompt.iter().flatten().copied()),
                Demand(shared.settings.clone(), goal),
            );
            let (mut generation, mut bytes) =
                (decode(&shared.decoder, (&prompt, &memory), options, demand)?, 0);
            while let Some(piece) = check(is_wanted).map(|()| generation.advance())? {
                bytes += piece?.len();
            }
            Ok::<_, Error>((generation, bytes))
        };
        while let Some(at) = self.prompt.iter().position(Option::is_none) {
            let (detected, _) =
                run(&self.prompt[..at], &GenerateOptions::default().max_tokens(1), Goal::Language)?;
            self.prompt[at] = Some(detected.ids().first().copied().unwrap_or_default());
        }
        run(&self.prompt, &self.decoding, Goal::Text { timestamps: self.timestamps })
    }

    fn window(&mut self, is_wanted: &dyn Fn() -> bool) -> Result<Vec<Segment>> {
        let frames = self.rest.len().min(self.model.0.frames);
        let ((generation, mut bytes), settings) =
            (self.listen(frames, is_wanted)?, &self.model.0.settings);
        let (ids, is_cut) = (generation.ids(), generation.finish() == Some(Finish::StopString));
        let frame_of = |id: &u32| {
            id.checked_sub(settings.first_timestamp()).map(|time| time as usize * STRIDE)
        };
        // Two timestamps in a row end one segment and start the next.
        let mut runs =
            Vec::from_iter(ids.chunk_by(|a, b| frame_of(a).is_none() || frame_of(b).is_none()));
        let is_closed = is_cut
            || matches!(ids, [.., before, last] if frame_of(before).is_none() && frame_of(last).is_some());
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
        let mut log_probs = generation.log_probs().iter().cloned();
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
            let mut text = self.text_of(run)?;
            if is_cut {
                text.truncate(text.floor_char_boundary(bytes));
                bytes -= text.len();
            }
            let log_probs = log_probs.by_ref().take(run.len()).collect();
            Ok(Segment {
                start: seconds(start),
                end: seconds(end),
                text,
                ids: run.to_vec(),
                log_probs,
            })
        };
        let segments: Vec<Segment> = runs.iter().map(segment).collect::<Result<_>>()?;
        (self.rest.start, self.is_cut) =
            (if is_cut { self.rest.end } else { self.rest.start + heard }, is_cut);
        self.segments.extend_from_slice(&segments);
        Ok(segments)
    }
}
