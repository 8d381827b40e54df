//! Choosing tokens from scores.

pub(crate) mod constraint;
mod cutoffs;
pub(crate) mod defaults;
pub(crate) mod device;
pub(crate) mod options;
mod schema;

use std::{collections::HashMap, fmt};

use self::cutoffs::{Cutoffs, TOP_H_CANDIDATES, keep_top_h, reaching, total};
use crate::{
    Constraint, Error, GenerateDefaults, GenerateOptions, Result,
    sampling::device::{Draw, GREEDY, MOST_CANDIDATES},
};

/// Chooses the tokens of one continuation from a model's scores.
///
/// Of the [options](GenerateOptions), it leaves out those that concern text: when to stop, and what to report.
pub struct Sampler {
    options: GenerateOptions,
    cutoffs: Cutoffs,
    random: fastrand::Rng,
    /// For each token of the prompt or the continuation, how often it was generated. Empty without penalties.
    seen: HashMap<u32, u32>,
    constraint: Option<Constraint>,
}

impl Sampler {
    /// Starts after `prompt`, which the repetition penalty counts.
    pub fn new(options: &GenerateOptions, prompt: &[u32]) -> Result<Sampler> {
        options.check()?;
        let counted = prompt.iter().filter(|_| options.repetition.is_some());
        Ok(Sampler {
            options: options.clone(),
            cutoffs: Cutoffs::default(),
            random: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            seen: counted.map(|&id| (id, 0)).collect(),
            constraint: options.constraint.as_ref().map(Constraint::apart),
        })
    }

    /// Also applies a model's `top_h`, `typical_p`, `epsilon_cutoff` and `eta_cutoff`, for which there are no options.
    pub fn with_cutoffs(self, defaults: &GenerateDefaults) -> Sampler {
        Sampler { cutoffs: Cutoffs::of(defaults), ..self }
    }

    /// Chooses the next token, given a score for each of the vocabulary, and remembers it.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let (bias, raw) = (&self.options.bias, best(logits).ok_or(Error::NotFinite)?);
        let id = match bias.is_empty() && self.seen.is_empty() && self.constraint.is_none() {
            true => self.draw(logits, raw),
            false => {
                let scores = self.adjusted(logits)?;
                let banned = || {
                    Error::Invalid(
                        "the logit bias and the constraint leave no token to choose".into(),
                    )
                };
                self.draw(&scores, best(&scores).ok_or_else(banned)?)
            }
        };
        self.remember(id)
    }

    fn remember(&mut self, id: u32) -> Result<u32> {
        if self.penalizes() {
            *self.seen.entry(id).or_default() += 1;
        }
        self.constraint.iter_mut().try_for_each(|constraint| constraint.advance(id))?;
        Ok(id)
    }

    /// Does what [`sample`](Self::sample) would, if that is the same for all scores.
    pub(crate) fn take_forced(&mut self) -> Result<Option<u32>> {
        let forced = self.constraint.as_mut().and_then(Constraint::forced);
        let Some(id) = forced.filter(|id| self.options.bias.get(id) != Some(&f64::NEG_INFINITY))
        else {
            return Ok(None);
        };
        self.take_drawn(id).map(Some)
    }

    /// Whether a token's choice depends on no earlier one's.
    pub(crate) fn is_memoryless(&self) -> bool {
        !self.penalizes() && self.constraint.is_none()
    }

    fn penalizes(&self) -> bool {
        let GenerateOptions { repetition, frequency, presence, .. } = self.options;
        (repetition, frequency, presence) != (None, 0.0, 0.0)
    }

    /// How a device chooses the token that comes `later` after the next one, if it can among `vocabulary` tokens.
    /// It takes the same random numbers as [`sample`](Self::sample).
    pub(crate) fn draw_after(&mut self, later: usize, vocabulary: usize) -> Option<Draw> {
        let GenerateOptions { top_k, top_p, min_p, .. } = self.options;
        let (temperature, mut random) = (self.options.effective_temperature(), self.random.clone());
        (later == 0 || self.is_memoryless()).then_some(())?;
        let mut settings = GREEDY;
        if temperature != 0.0 {
            let is_few = |top_k: &usize| (1..vocabulary.min(MOST_CANDIDATES + 1)).contains(top_k);
            let top_k = top_k.filter(|it| is_few(it) && self.cutoffs == Cutoffs::default())? as f64;
            let random = (0..=later).fold(0.0, |_, _| random.f64());
            settings = [
                temperature.clamp(1e-30, 1e30),
                top_k,
                top_p.unwrap_or(1.0),
                min_p.unwrap_or(0.0),
                random,
            ]
            .map(|it| it as f32);
        }
        // The host finds any fault again, and reports it.
        let allowed =
            self.constraint.as_mut().map(|it| it.allowed(vocabulary, |_| true)).transpose().ok()?;
        Some(Draw { settings, changes: self.changes().collect(), allowed })
    }

    /// Each token whose score changes, with its bias, the factor of its repetition, and what is then taken from it.
    fn changes(&self) -> impl Iterator<Item = (u32, [f32; 3])> {
        let GenerateOptions { repetition, frequency, presence, ref bias, .. } = self.options;
        let seen = self.seen.iter().map(move |(id, &count)| {
            let penalty = f64::from(count) * frequency + f64::from(count > 0) * presence;
            (*id, [bias.get(id).copied().unwrap_or(0.0), repetition.unwrap_or(1.0), penalty])
        });
        let others = bias
            .iter()
            .filter(|it| !self.seen.contains_key(it.0))
            .map(|(&id, &bias)| (id, [bias, 1.0, 0.0]));
        seen.chain(others).map(|(id, change)| (id, change.map(|it| it as f32)))
    }

    /// Remembers a token that was chosen elsewhere, and uses up its random number.
    pub(crate) fn take_drawn(&mut self, id: u32) -> Result<u32> {
        self.random.f64();
        self.remember(id)
    }

    /// Whether there is a constraint, and it allows no more text.
    pub fn is_done(&self) -> bool {
        self.constraint.as_ref().is_some_and(Constraint::is_done)
    }

    fn adjusted(&mut self, logits: &[f32]) -> Result<Vec<f32>> {
        let mut scores = logits.to_vec();
        for (id, [bias, repetition, penalty]) in self.changes() {
            let unknown = Error::UnknownToken { id, vocabulary: logits.len() };
            let score = scores.get_mut(id as usize).ok_or(unknown)?;
            let biased = *score + bias;
            *score = if biased < 0.0 { biased * repetition } else { biased / repetition } - penalty;
        }
        if let Some(constraint) = &mut self.constraint {
            let allowed = constraint.allowed(scores.len(), |id| scores[id] > f32::NEG_INFINITY)?;
            let banned = scores
                .iter_mut()
                .enumerate()
                .filter(|(id, _)| allowed[id / 32] >> (id % 32) & 1 == 0);
            banned.for_each(|(_, score)| *score = f32::NEG_INFINITY);
        }
        Ok(scores)
    }

    fn draw(&mut self, scores: &[f32], best: usize) -> u32 {
        let GenerateOptions { top_k, top_p, min_p, .. } = self.options;
        let (temperature, top_k, min_p) =
            (self.options.effective_temperature(), top_k.unwrap_or(0), min_p.unwrap_or(0.0));
        if temperature == 0.0 {
            return best as u32;
        }
        let cut = (1..scores.len()).contains(&top_k).then_some(top_k);
        let ids = match self.cutoffs.top_h.map(|_| TOP_H_CANDIDATES).or(cut) {
            Some(count) => ranked(scores, count),
            None => (0..scores.len() as u32).collect(),
        };
        // Relative to the best.
        let weigh = |id: u32| {
            let below = f64::from(scores[id as usize] - scores[best]) / temperature;
            (id, f64::from((below as f32).exp()))
        };
        let mut weights: Vec<(u32, f64)> = ids.into_iter().map(weigh).collect();
        if let Some(share) = self.cutoffs.top_h {
            keep_top_h(&mut weights, share);
            weights.truncate(cut.unwrap_or(usize::MAX));
        }
        if let Some(share) = top_p.filter(|&share| share < 1.0) {
            let total = total(&weights);
            // Tokens below this cannot fill the rest together, and need not be sorted.
            let least = ((1.0 - share) * total / weights.len() as f64).min(1.0);
            weights.retain(|it| it.1 >= least);
            weights.sort_unstable_by(|a, b| better(scores, a.0, b.0));
            weights.truncate(reaching(&weights, share * total) + 1);
        }
        weights.retain(|it| it.1 >= min_p && it.1 > 0.0);
        self.cutoffs.apply(&mut weights);
        weights[reaching(&weights, self.random.f64() * total(&weights))].0
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler").field("options", &self.options).finish_non_exhaustive()
    }
}

/// How likely the model itself finds a token, before any bias, penalty, constraint or temperature.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct LogProbs {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub log_prob: f32,
    /// The likeliest tokens in its place, with theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl LogProbs {
    /// `logits` have passed [`Sampler::sample`], which chose `id`.
    pub(crate) fn of(logits: &[f32], id: u32, top: usize) -> LogProbs {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
        let of = |id: u32| logits[id as usize] - most - total.ln() as f32;
        let top = ranked(logits, top).into_iter().map(|id| (id, of(id))).collect();
        LogProbs { id, log_prob: of(id), top }
    }
}

/// Better first; of equals, the lower id.
fn better(scores: &[f32], a: u32, b: u32) -> std::cmp::Ordering {
    scores[b as usize].total_cmp(&scores[a as usize]).then(a.cmp(&b))
}

/// The best `count` tokens, in order.
fn ranked(scores: &[f32], count: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..scores.len() as u32).collect();
    if count < ids.len() {
        ids.select_nth_unstable_by(count, |&a, &b| better(scores, a, b));
        ids.truncate(count);
    }
    ids.sort_unstable_by(|&a, &b| better(scores, a, b));
    ids
}

/// The first of the greatest, unless that is not finite or any is NaN.
pub fn best(logits: &[f32]) -> Option<usize> {
    // Lanes that are independent and have no branch, which the compiler makes into vectors.
    let (mut tops, mut nans) = ([f32::NEG_INFINITY; 16], [0u32; 16]);
    let (rows, rest) = logits.as_chunks::<16>();
    let mut last = tops;
    last[..rest.len()].copy_from_slice(rest);
    let mut take = |row: &[f32; 16]| {
        tops = std::array::from_fn(|at| if tops[at] > row[at] { tops[at] } else { row[at] });
        nans = std::array::from_fn(|at| nans[at] | if row[at].is_nan() { u32::MAX } else { 0 });
    };
    rows.iter().for_each(&mut take);
    take(&last);
    let top = tops.into_iter().fold(f32::NEG_INFINITY, f32::max);
    if !top.is_finite() || nans != [0; 16] {
        return None;
    }
    let has_top = |row: &[f32; 16]| row.iter().fold(false, |has, &logit| has | (logit == top));
    let start = 16 * rows.iter().position(has_top).unwrap_or(rows.len());
    Some(start + logits[start..].iter().position(|&logit| logit == top)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_is_the_first_of_the_greatest() {
        let with = |changes: &[(usize, f32)]| {
            let mut logits = vec![-3.0; 1000];
            changes.iter().for_each(|&(at, logit)| logits[at] = logit);
            best(&logits)
        };
        assert_eq!(
            with(&[(5, f32::NEG_INFINITY), (700, -1.0), (999, -1.0), (300, -2.0)]),
            Some(700)
        );
        assert_eq!([with(&[]), with(&[(999, 0.5)])], [Some(0), Some(999)]);
        for odd in [f32::NAN, -f32::NAN, f32::INFINITY] {
            assert_eq!(with(&[(3, 9.0), (600, odd)]), None);
        }
        assert_eq!([best(&[]), best(&[f32::NEG_INFINITY; 2])], [None; 2]);
    }

    #[test]
    fn frequencies_follow_the_options() {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let hot = GenerateOptions::default().seed(1).temperature(1.0);
        let cases = [
            (GenerateOptions::default(), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (hot.clone(), [0.1, 0.4, 0.0, 0.2, 0.3]),
            (hot.clone().temperature(0.5), [1.0 / 30.0, 16.0 / 30.0, 0.0, 4.0 / 30.0, 9.0 / 30.0]),
            (hot.clone().top_k(2), [0.0, 4.0 / 7.0, 0.0, 0.0, 3.0 / 7.0]),
            (hot.clone().top_p(0.75), [0.0, 4.0 / 9.0, 0.0, 2.0 / 9.0, 3.0 / 9.0]),
            (hot.clone().min_p(0.6), [0.0, 4.0 / 7.0, 0.0, 0.0, 3.0 / 7.0]),
            (hot.clone().temperature(0.5).min_p(0.6), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (hot.clone().temperature(1e-320), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (
                hot.clone().logit_bias(1, f64::NEG_INFINITY).logit_bias(0, 5f64.ln()),
                [0.5, 0.0, 0.0, 0.2, 0.3],
            ),
            (hot.top_k(99).top_p(0.01), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        for (options, expected) in cases {
            let (mut sampler, mut shares) = (Sampler::new(&options, &[]).unwrap(), [0.0f64; 5]);
            (0..20_000)
                .for_each(|_| shares[sampler.sample(&logits).unwrap() as usize] += 1.0 / 20_000.0);
            let close = shares
                .iter()
                .zip(expected)
                .all(|(got, want)| (got - want).abs() < 0.012 && (*got == 0.0) == (want == 0.0));
            assert!(close, "{options:?} gave {shares:?}");
        }
        let mut greedy = Sampler::new(&GenerateOptions::default(), &[]).unwrap();
        assert!(greedy.sample(&[1.0, -f32::NAN]).is_err());
    }

    #[test]
    fn each_penalty_counts_its_own_tokens() {
        let chosen = |options: GenerateOptions, logits: [f32; 3]| {
            let mut sampler = Sampler::new(&options, &[0]).unwrap();
            [(); 5].map(|()| sampler.sample(&logits).unwrap())
        };
        let plain = GenerateOptions::default;
        assert_eq!(chosen(plain().presence_penalty(1.5), [3.0, 2.0, 1.0]), [0, 1, 0, 0, 0]);
        assert_eq!(chosen(plain().frequency_penalty(0.8), [3.0, 2.0, 1.0]), [0, 0, 1, 0, 1]);
        assert_eq!(chosen(plain().repetition_penalty(2.0), [3.0, 2.0, 1.0]), [1, 0, 0, 0, 0]);
        assert_eq!(chosen(plain().repetition_penalty(4.0), [-1.0, -2.0, -3.0]), [1, 2, 0, 0, 0]);
    }

    #[test]
    fn options_out_of_range_are_named() {
        let plain = GenerateOptions::default;
        let banned = plain().logit_bias(0, f64::NEG_INFINITY);
        for (options, cause) in [
            (plain().min_p(1.5), "min-p"),
            (plain().repetition_penalty(0.0), "repetition"),
            (plain().frequency_penalty(f64::NAN), "frequency"),
            (plain().presence_penalty(f64::INFINITY), "presence"),
            (plain().logit_bias(0, f64::INFINITY), "logit bias"),
            (plain().logit_bias(1, 1.0), "token 1 is outside"),
            (plain().stop(""), "stop string"),
            (banned, "no token to choose"),
        ] {
            let error =
                Sampler::new(&options, &[]).and_then(|mut it| it.sample(&[0.0])).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn log_probabilities_are_those_of_the_softmax() {
        let LogProbs { log_prob, top, .. } =
            LogProbs::of(&[1f32, 4.0, 3.0].map(|it| it.ln() + 90.0), 0, 2);
        let shares = [log_prob, top[0].1, top[1].1].map(|it| (it.exp() * 8000.0).round());
        assert_eq!(
            (shares, [top[0].0, top[1].0], top.len()),
            ([1000.0, 4000.0, 3000.0], [1, 2], 2)
        );
    }
}
