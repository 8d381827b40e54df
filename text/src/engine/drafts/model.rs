//! Guessing with a smaller model that has the same tokens.

use std::{collections::HashMap, time::Instant};

use super::{Guess, Odds, Sequence, costs::Timer};
use crate::{
    Result,
    engine::{
        cache::{Scope, Text, common},
        runners::{Key, Part, Runner},
    },
    sampling::best,
};

/// Its guesses are told apart by their probability, in this many ranges.
const RANGES: usize = 5;
/// How often a guess is right at first.
const PRIOR: f64 = 0.6;

pub(in crate::engine) struct DraftModel {
    pub runner: Box<dyn Runner>,
    /// How many tokens both models have scores for.
    vocabulary: usize,
    places: HashMap<Key, Place>,
    /// For a round with one token of each sequence.
    pub(super) timer: Timer,
}

struct Place {
    /// The tokens that are final in its cache.
    filled: usize,
    /// The latest guesses, each with its range. They follow the first `start` tokens, and all but the last are written.
    guessed: Vec<(u32, usize)>,
    start: usize,
    odds: [Odds; RANGES],
    overall: Odds,
}

impl DraftModel {
    pub fn new(runner: Box<dyn Runner>, vocabulary: usize) -> DraftModel {
        DraftModel { runner, vocabulary, places: HashMap::new(), timer: Timer::default() }
    }

    pub fn release(&mut self, key: Key) {
        self.places.remove(&key);
        self.runner.release(key);
    }

    pub fn reset(&mut self) {
        self.places.clear();
        self.runner.reset();
    }

    /// Scores the last guesses for a sequence, keeps those that were right, and gives the chance of its next one.
    pub(super) fn settle(&mut self, Sequence { key, text, .. }: &Sequence<'_>) -> f64 {
        let Some(place) = self.places.get_mut(key) else { return PRIOR };
        let (guessed, actual) = (std::mem::take(&mut place.guessed), &text.ids[place.start..]);
        let right = common(&Vec::from_iter(guessed.iter().map(|it| it.0)), actual);
        for (&(id, range), &chosen) in guessed.iter().zip(actual).take(right + 1) {
            place.odds[range].note(id == chosen);
            place.overall.note(id == chosen);
        }
        for id in actual
            .chunks(1)
            .take(right.min(guessed.len().saturating_sub(1)).min(actual.len().saturating_sub(1)))
        {
            self.runner.commit(*key, id);
            place.filled += 1;
        }
        self.runner.rewind(*key);
        if guessed.is_empty() {
            place.overall.forget();
        }
        place.overall.chance()
    }

    /// Whether the sequence has a place with room for `len` tokens.
    fn prepare(&mut self, &Sequence { key, text, .. }: &Sequence<'_>, len: usize) -> bool {
        let (others, limits) = (self.places.len(), self.runner.limits());
        let unread = &text.ids[self.places.get(&key).map_or(0, |it| it.filled)..];
        if len > limits.longest || unread.iter().any(|&id| id as usize >= self.vocabulary) {
            return false;
        }
        if !self.places.contains_key(&key) {
            let scope = &Scope { long: false, ..text.scope.clone() };
            let has_room = others < limits.parallel;
            let Some(filled) = has_room
                .then(|| self.runner.admit(key, Text { scope, images: None, ..text }, others))
                .flatten()
            else {
                return false;
            };
            let odds = std::array::from_fn(|range| {
                Odds::new((range as f64 + 1.0) / (RANGES as f64 + 0.5))
            });
            self.places.insert(
                key,
                Place { filled, guessed: Vec::new(), start: 0, odds, overall: Odds::new(PRIOR) },
            );
        }
        self.runner.grow(key, len, 1)
    }

    /// Adds a guess to the draft of each of these sequences, and gives the indices of those that got one.
    pub(super) fn extend(
        &mut self,
        all: &[Sequence<'_>],
        mut waiting: Vec<usize>,
        drafts: &mut [Vec<Guess>],
    ) -> Result<Vec<usize>> {
        let mut done = Vec::new();
        loop {
            waiting.retain(|&at| self.prepare(&all[at], all[at].text.ids.len() + drafts[at].len()));
            if waiting.is_empty() {
                return Ok(done);
            }
            let lasts = Vec::from_iter(waiting.iter().map(|&at| drafts[at].last().map(|it| it.id)));
            let parts = Vec::from_iter(waiting.iter().zip(&lasts).map(|(&at, last)| {
                let Sequence { key, text, .. } = all[at];
                Part {
                    key,
                    ids: if last.is_some() {
                        last.as_slice()
                    } else {
                        &text.ids[self.places[&key].filled..]
                    },
                }
            }));
            let (start, loading, mut unfinished) =
                (Instant::now(), self.runner.loading(), Vec::new());
            for call in self.runner.run(&parts)? {
                let logits = call.logits.to_array()?;
                let rows = logits.as_slice::<f32>()?.chunks(logits.shape().dim(-1)?);
                for (&(part, count), scores) in call.rows.iter().zip(rows) {
                    let (at, Part { key, ids }) = (waiting[part], parts[part]);
                    let place = self.places.get_mut(&key).expect("it was prepared");
                    if lasts[part].is_none() {
                        self.runner.commit(key, &ids[..count]);
                        place.filled += count;
                        place.start = place.filled;
                    }
                    if count < ids.len() {
                        unfinished.push(at);
                    } else if let Some((id, probability)) = likeliest(&scores[..self.vocabulary]) {
                        let range = ((probability * RANGES as f32) as usize).min(RANGES - 1);
                        let chance = drafts[at].last().map_or(1.0, |it| it.chance)
                            * place.odds[range].chance();
                        place.guessed.push((id, range));
                        drafts[at].push(Guess { id, chance });
                        done.push(at);
                    } else {
                        self.release(key);
                    }
                }
            }
            if parts.iter().all(|it| it.ids.len() == 1) {
                self.timer.note(start.elapsed().saturating_sub(self.runner.loading() - loading));
            }
            waiting = unfinished;
        }
    }
}

/// The best token and its probability, unless the scores are not finite.
fn likeliest(scores: &[f32]) -> Option<(u32, f32)> {
    let id = best(scores)?;
    let near = scores.iter().map(|it| it - scores[id]).filter(|&it| it > -7.0);
    Some((id as u32, near.map(f32::exp).sum::<f32>().recip()))
}
