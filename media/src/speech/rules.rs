//! Which tokens Whisper starts from and may choose, as in transformers' generation for it.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use zmlc_text::internal::Rules;

use super::TranscribeOptions;
use crate::{Error, Result};

/// The asset `transcribe.json`.
#[derive(Deserialize)]
pub(super) struct Settings {
    pub rate: u32,
    /// The samples in a frame, and from one frame to the next.
    pub frame: usize,
    pub hop: usize,
    pub start: u32,
    /// The tokens after `start`, if neither a language nor a task is chosen. `None` is left to detection.
    forced: Vec<Option<u32>>,
    pub stop_ids: Vec<u32>,
    /// From a code to its token, and from a name to its code.
    pub languages: BTreeMap<String, u32>,
    language_names: BTreeMap<String, String>,
    language: Option<String>,
    tasks: BTreeMap<String, u32>,
    task: Option<String>,
    /// The timestamps are the tokens after it.
    pub no_timestamps: Option<u32>,
    pub timestamps: bool,
    max_initial_timestamp: Option<usize>,
    suppress_tokens: Vec<u32>,
    begin_suppress_tokens: Vec<u32>,
    pub max_new_tokens: Option<usize>,
}

impl Settings {
    pub fn first_timestamp(&self) -> u32 {
        self.no_timestamps.map_or(u32::MAX, |id| id.saturating_add(1))
    }

    /// The tokens that each window starts with. A `None` stands for the language, which is to be detected.
    pub fn prompt(
        &self,
        options: &TranscribeOptions,
        timestamps: bool,
    ) -> Result<Vec<Option<u32>>> {
        let language =
            options.language.as_ref().or(self.language.as_ref()).map(|it| self.token_of(it));
        let (language, mut prompt) = (language.transpose()?.flatten(), vec![Some(self.start)]);
        let task = if options.translates { Some("translate") } else { self.task.as_deref() };
        if language.is_none() && task.is_none() {
            prompt.extend(&self.forced);
        }
        if prompt.len() == 1 && !self.languages.is_empty() {
            prompt.push(language);
        }
        match task.map(|task| self.tasks.get(task).ok_or(task)) {
            Some(Err(task)) => return Err(Error::Invalid(format!("the model cannot {task}"))),
            Some(Ok(&id)) => prompt.push(Some(id)),
            None => prompt.extend(language.and(self.tasks.get("transcribe")).map(|&id| Some(id))),
        }
        prompt.retain(|&id| {
            id.is_none() && !self.languages.is_empty() || id.is_some() && id != self.no_timestamps
        });
        match self.no_timestamps {
            None if timestamps => {
                return Err(Error::Invalid(
                    "the model has no timestamps, which more than one window needs too".into(),
                ));
            }
            id => prompt.extend(id.filter(|_| !timestamps).map(Some)),
        }
        Ok(prompt)
    }

    /// That of a code or an English name. A model for English alone has none.
    fn token_of(&self, language: &str) -> Result<Option<u32>> {
        let name = language.trim().to_lowercase();
        match self.languages.get(self.language_names.get(&name).unwrap_or(&name)) {
            None if self.languages.is_empty() && ["en", "english"].contains(&name.as_str()) => {
                Ok(None)
            }
            None if self.languages.is_empty() => Err(Error::Invalid(format!(
                "the model knows only English, and not {language:.40?}"
            ))),
            None => {
                let known = Vec::from_iter(self.languages.keys().map(String::as_str)).join(", ");
                Err(Error::Invalid(format!(
                    "the model has no language {language:.40?}; it has {known}"
                )))
            }
            id => Ok(id.copied()),
        }
    }

    /// Rules out the tokens that may not follow `new`.
    fn restrict(&self, scores: &mut [f32], new: &[u32], timestamps: bool) {
        let at_first = self.begin_suppress_tokens.iter().filter(|_| new.is_empty());
        for &id in self
            .suppress_tokens
            .iter()
            .chain(at_first)
            .chain(self.no_timestamps.iter().filter(|_| timestamps))
        {
            scores.get_mut(id as usize).into_iter().for_each(|score| *score = f32::NEG_INFINITY);
        }
        if timestamps {
            let (text, times) =
                scores.split_at_mut(scores.len().min(self.first_timestamp() as usize));
            self.pair_timestamps(text, times, new);
        }
    }

    /// A text stands between two timestamps, which never go back.
    fn pair_timestamps(&self, text: &mut [f32], times: &mut [f32], new: &[u32]) {
        let ban = |scores: &mut [f32], count: usize| {
            scores.iter_mut().take(count).for_each(|it| *it = f32::NEG_INFINITY)
        };
        let time_of = |id: &u32| id.checked_sub(self.first_timestamp()).map(|time| time as usize);
        let latest = new.iter().rev().find_map(time_of);
        match new {
            [] => {
                ban(text, usize::MAX);
                let allowed =
                    self.max_initial_timestamp.map_or(usize::MAX, |it| it.saturating_add(1));
                ban(times.get_mut(allowed..).unwrap_or_default(), usize::MAX);
            }
            [.., before, last] if time_of(last).is_some() && time_of(before).is_none() => {
                ban(text, self.stop_ids.first().map_or(0, |&id| id as usize));
                ban(times, latest.unwrap_or(0));
            }
            [.., last] if time_of(last).is_some() => ban(times, usize::MAX),
            _ => ban(times, latest.map_or(0, |time| time + 1)),
        }
        // If the timestamps together are likelier than any one other token, it must be one of them.
        let most = text.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if times.iter().map(|score| (score - most).exp()).sum::<f32>() > 1.0 {
            ban(text, usize::MAX);
        }
    }
}

/// What the decoder is asked for.
pub(super) enum Goal {
    Language,
    /// The probability of this token.
    Token(u32),
    Text {
        timestamps: bool,
    },
}

pub(super) struct Demand(pub Arc<Settings>, pub Goal);

impl Rules for Demand {
    fn restrict(&self, scores: &mut [f32], new: &[u32]) {
        match self.1 {
            Goal::Text { timestamps } => self.0.restrict(scores, new, timestamps),
            Goal::Token(id) => {
                (0..).zip(scores).filter(|it| it.0 != id).for_each(|it| *it.1 = f32::NEG_INFINITY)
            }
            Goal::Language => {
                let own = |&id: &u32| Some((id as usize, *scores.get(id as usize)?));
                let kept = Vec::from_iter(self.0.languages.values().filter_map(own));
                scores.fill(f32::NEG_INFINITY);
                kept.into_iter().for_each(|(id, score)| scores[id] = score);
            }
        }
    }

    fn is_text(&self, id: u32) -> bool {
        id < self.0.first_timestamp() - 1
    }
}
