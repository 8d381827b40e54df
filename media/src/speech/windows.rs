//! Going through a recording a window at a time. Each starts where the last one's final whole segment ended.

use std::{ops::Range, sync::Arc};

use zmlc_runtime::{Arg, Array, Value, shape};
use zmlc_text::{Finish, GenerateOptions, Generation, internal::decode};

use super::{
    Audio, Confidence, Segment, TranscribeOptions, Transcript, Whisper, Word,
    rules::{Demand, Goal},
    words,
};
use crate::{Error, Result};

/// The frames in one step of the timestamps.
const STRIDE: usize = 2;

/// The languages that are written without spaces.
const UNSPACED: [&str; 6] = ["zh", "ja", "th", "lo", "my", "yue"];

/// What the decoder made of a window.
struct Heard {
    generation: Generation,
    /// Those of its text.
    bytes: usize,
    memory: Arc<Value>,
    no_speech: f32,
}

/// Whisper's transcript in the making.
pub(super) struct Windows {
    model: Whisper,
    audio: Audio,
    prompt: Vec<Option<u32>>,
    /// The tokens before that in the first window.
    earlier: Vec<u32>,
    options: TranscribeOptions,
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

/// The tokens that tell of `text` as said before.
fn earlier(model: &Whisper, text: &str) -> Result<Vec<u32>> {
    let (tokenizer, text, most) = (
        model.0.decoder.tokenizer(),
        text.trim(),
        (model.0.decoder.context() / 2).saturating_sub(1),
    );
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let start = tokenizer
        .id_of("<|startofprev|>")
        .ok_or_else(|| Error::Invalid("the model takes no prompt".into()))?;
    // No token is that long. In parts, the text cannot spell a special token or a timestamp.
    let end = &text[text.floor_char_boundary(text.len().saturating_sub(64 * most))..];
    let mut ids = Vec::new();
    for part in format!(" {end}").split_inclusive('<') {
        ids.extend(tokenizer.encode_bare(part)?);
    }
    Ok([&[start], &ids[ids.len().saturating_sub(most)..]].concat())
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
        if options.words && model.0.align.is_none() {
            return Err(Error::Invalid("this artifact cannot time words: an earlier release compiled it, or its model has no timestamps".into()));
        }
        let (model, segments) = (model.clone(), Vec::new());
        let reports = options.scores && !options.decoding.reports_log_probs();
        let decoding = options.decoding.clone().max_tokens(max_tokens);
        Ok(Windows {
            earlier: earlier(&model, &options.prompt)?,
            options: options.clone(),
            model,
            audio,
            prompt,
            timestamps,
            decoding: if reports { decoding.log_probs(0) } else { decoding },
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
        let ids =
            Vec::from_iter(self.segments.iter().flat_map(|segment| segment.ids.iter().copied()));
        let text = if self.is_cut {
            self.segments.iter().map(|it| &*it.text).collect()
        } else {
            self.text_of(&ids)?
        };
        Ok(Transcript {
            text: text.trim().to_owned(),
            language: self.language(),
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

    /// Decodes the next `frames`.
    fn listen(&mut self, frames: usize, is_wanted: &dyn Fn() -> bool) -> Result<Heard> {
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
        let earlier = Vec::from_iter(std::mem::take(&mut self.earlier).into_iter().map(Some));
        let (prompt, mut no_speech) = ([&earlier[..], &self.prompt].concat(), 0.0);
        let silence = ["<|nospeech|>", "<|nocaptions|>"]
            .into_iter()
            .find_map(|it| shared.decoder.tokenizer().id_of(it));
        if let Some(id) = silence.filter(|_| self.options.scores) {
            let (asked, _) = run(
                &prompt[..=earlier.len()],
                &GenerateOptions::default().max_tokens(1).log_probs(0),
                Goal::Token(id),
            )?;
            no_speech = asked.log_probs().first().map_or(0.0, |it| it.log_prob.exp());
        }
        let (generation, bytes) =
            run(&prompt, &self.decoding, Goal::Text { timestamps: self.timestamps })?;
        Ok(Heard { generation, bytes, memory, no_speech })
    }

    /// Gives the segments of a window their words. The decoder reads their text again, without timestamps.
    fn time_words(&self, segments: &mut [Segment], memory: &Value, frames: usize) -> Result<()> {
        let (shared, settings) = (&self.model.0, &self.model.0.settings);
        let Some(align) = shared.align.as_ref().filter(|_| self.options.words) else {
            return Ok(());
        };
        let is_text = |id: &u32| *id < settings.first_timestamp() - 1;
        let start =
            self.prompt.iter().flatten().copied().filter(is_text).chain(settings.no_timestamps);
        let mut ids = Vec::from_iter(start.map(|it| it as i32));
        let first = ids.len() - 1;
        ids.extend(
            segments
                .iter()
                .flat_map(|it| it.ids.iter().copied().filter(is_text))
                .map(|it| it as i32),
        );
        let sizes = Vec::from_iter(align.id_sizes().map(|it| it[0]));
        let bucket = sizes.iter().position(|&it| it >= ids.len()).unwrap_or(sizes.len() - 1);
        let (rows, end) = (sizes[bucket], ids.len().min(sizes[bucket]));
        ids.resize(rows, 0);
        let arguments = (Array::new(shape![rows; i32], &ids)?, Arg::from(memory));
        let weights = align.executable(bucket)?.call(arguments)?.to_vec::<f32>()?;
        let spoken =
            (self.audio.samples().len() / settings.hop).saturating_sub(self.rest.start).min(frames);
        // The row before a token is the one that chooses it, so the last row is the text's end.
        let starts = words::starts(
            &weights,
            [rows, shared.frames / STRIDE],
            first..end,
            (spoken / STRIDE).max(1),
        );
        let seconds = |token: usize| self.seconds(starts[token.min(starts.len() - 1)] * STRIDE);
        let has_spaces = self.options.translates
            || self.language().is_none_or(|it| !UNSPACED.contains(&it.as_str()));
        let mut before = 0;
        for segment in segments {
            let spell = |id| shared.decoder.tokenizer().bytes_of(id).unwrap_or_default();
            let tokens = Vec::from_iter(segment.ids.iter().copied().filter(is_text).map(spell));
            for (own, text) in words::group(&tokens, has_spaces) {
                segment.words.push(Word {
                    start: seconds(before + own.start),
                    end: seconds(before + own.end),
                    text: text.trim().into(),
                });
            }
            before += tokens.len();
        }
        Ok(())
    }

    /// The time of a frame of the window that is being heard.
    fn seconds(&self, frame: usize) -> f64 {
        let settings = &self.model.0.settings;
        self.audio
            .duration()
            .as_secs_f64()
            .min(((self.rest.start + frame) * settings.hop) as f64 / f64::from(settings.rate))
    }

    /// The code of the one that was given or detected.
    fn language(&self) -> Option<String> {
        let languages = &self.model.0.settings.languages;
        let found = languages.iter().find(|(_, id)| self.prompt.contains(&Some(**id)));
        found.map(|it| it.0.clone()).or(languages.is_empty().then(|| "en".into()))
    }

    fn window(&mut self, is_wanted: &dyn Fn() -> bool) -> Result<Vec<Segment>> {
        let frames = self.rest.len().min(self.model.0.frames);
        let (Heard { generation, mut bytes, memory, no_speech }, settings) =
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
            let mut log_probs = Vec::from_iter(log_probs.by_ref().take(run.len()));
            let log_prob = log_probs.iter().map(|it| it.log_prob).sum::<f32>() / run.len() as f32;
            log_probs.retain(|_| self.options.decoding.reports_log_probs());
            Ok(Segment {
                start: self.seconds(start),
                end: self.seconds(end),
                text,
                ids: run.to_vec(),
                log_probs,
                words: Vec::new(),
                confidence: self.options.scores.then(|| Confidence {
                    window: self.seconds(0),
                    log_prob,
                    no_speech,
                }),
            })
        };
        let mut segments: Vec<Segment> = runs.iter().map(segment).collect::<Result<_>>()?;
        self.time_words(&mut segments, &memory, heard)?;
        (self.rest.start, self.is_cut) =
            (if is_cut { self.rest.end } else { self.rest.start + heard }, is_cut);
        self.segments.extend_from_slice(&segments);
        Ok(segments)
    }
}
