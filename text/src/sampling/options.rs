use std::collections::BTreeMap;

use crate::{Constraint, Error, GenerateDefaults, Result};

/// How to choose tokens, and when to stop. The default is greedy, until a stop token or the context's end.
/// What is not set here follows the model's [`GenerateDefaults`].
///
/// Scores pass through the bias, the penalties, the constraint, the temperature, top-k, top-p and min-p, in that order.
#[derive(Debug, Clone, Default)]
pub struct GenerateOptions {
    pub(crate) max_tokens: Option<usize>,
    pub(crate) temperature: Option<f64>,
    pub(crate) samples: bool,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repetition: Option<f64>,
    pub(crate) frequency: f64,
    pub(crate) presence: f64,
    pub(crate) bias: BTreeMap<u32, f64>,
    pub(crate) seed: Option<u64>,
    pub(crate) stops: Vec<String>,
    pub(crate) log_probs: Option<usize>,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) special_tokens: bool,
    pub(crate) speculates: Option<bool>,
}

impl GenerateOptions {
    /// Stops after this many tokens.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Divides the scores by this before sampling. 0 always takes the best token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples at the model's own temperature, or else at 1, unless a [`temperature`](Self::temperature) is set.
    pub fn sample(self) -> Self {
        Self { samples: true, ..self }
    }

    /// Samples among only the best `count` tokens. 0 means all.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Samples among the fewest best tokens whose probabilities reach `share`, after `top_k`.
    pub fn top_p(self, share: f64) -> Self {
        Self { top_p: Some(share), ..self }
    }

    /// Samples among the tokens that have at least `share` of the best one's probability.
    pub fn min_p(self, share: f64) -> Self {
        Self { min_p: Some(share), ..self }
    }

    /// For each token of the prompt or the continuation, divides a positive score by `factor` and
    /// multiplies a negative one, as transformers does. 1 changes nothing.
    pub fn repetition_penalty(self, factor: f64) -> Self {
        Self { repetition: Some(factor), ..self }
    }

    /// Lowers a token's score by this for each time that it has been generated.
    pub fn frequency_penalty(self, penalty: f64) -> Self {
        Self { frequency: penalty, ..self }
    }

    /// Lowers a token's score by this once it has been generated.
    pub fn presence_penalty(self, penalty: f64) -> Self {
        Self { presence: penalty, ..self }
    }

    /// Adds `bias` to one token's score. Minus infinity bans it. May be repeated for other tokens.
    pub fn logit_bias(mut self, id: u32, bias: f64) -> Self {
        self.bias.insert(id, bias);
        self
    }

    /// Makes sampling repeatable. Without it, each generation differs.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Ends the text just before the first place where it has `text`. There may be 64, of up to 1,024 bytes each.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    /// Reports each token's [`LogProbs`](crate::LogProbs), with those of the `top` likeliest tokens in its place.
    pub fn log_probs(self, top: usize) -> Self {
        Self { log_probs: Some(top), ..self }
    }

    /// Whether [`log_probs`](Self::log_probs) was set.
    pub fn reports_log_probs(&self) -> bool {
        self.log_probs.is_some()
    }

    /// Allows only the tokens that keep the text within `constraint`, and ends once nothing can be added.
    pub fn constraint(self, constraint: &Constraint) -> Self {
        Self { constraint: Some(constraint.clone()), ..self }
    }

    /// Keeps the names of special tokens in the text, but for a stop token's.
    pub fn special_tokens(self, kept: bool) -> Self {
        Self { special_tokens: kept, ..self }
    }

    /// Whether steps also check guesses of the later tokens, which changes the speed and not the text. True checks them
    /// whatever that costs. By default they are checked while it pays, on the CPU's kernels or with a [draft model](crate::EngineOptions::draft).
    pub fn speculate(self, speculates: bool) -> Self {
        Self { speculates: Some(speculates), ..self }
    }

    /// These, with `defaults` wherever they say nothing, after a prompt of `len` tokens.
    pub(crate) fn or(&self, defaults: &GenerateDefaults, len: usize) -> GenerateOptions {
        // A longer prompt shows that the limit was not meant for this use.
        let rest = defaults.max_length.and_then(|most| most.checked_sub(len)).filter(|&it| it > 0);
        GenerateOptions {
            max_tokens: self.max_tokens.or(defaults.max_new_tokens).or(rest),
            temperature: self.temperature.or(defaults.temperature.filter(|_| self.samples)),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition: self.repetition.or(defaults.repetition_penalty).filter(|&it| it != 1.0),
            stops: if self.stops.is_empty() { &defaults.stop_strings } else { &self.stops }.clone(),
            ..self.clone()
        }
    }

    /// The temperature that applies.
    pub(crate) fn effective_temperature(&self) -> f64 {
        self.temperature.unwrap_or(f64::from(self.samples))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (temperature, min_p) = (self.effective_temperature(), self.min_p.unwrap_or(0.0));
        let (top_p, repetition) = (self.top_p.unwrap_or(1.0), self.repetition.unwrap_or(1.0));
        // Within these, no score overflows.
        let is_small = |value: f64| value.abs() <= 1e6;
        let small = "from -1e6 to 1e6";
        let biases = self.bias.values().map(|&bias| {
            ("a logit bias", bias, is_small(bias) || bias == f64::NEG_INFINITY, small)
        });
        let limits = [
            (
                "the temperature",
                temperature,
                (0.0..f64::INFINITY).contains(&temperature),
                "0 or more",
            ),
            ("top-p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1"),
            ("min-p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1"),
            (
                "the repetition penalty",
                repetition,
                (1e-6..=1e6).contains(&repetition),
                "from 1e-6 to 1e6",
            ),
            ("the frequency penalty", self.frequency, is_small(self.frequency), small),
            ("the presence penalty", self.presence, is_small(self.presence), small),
            (
                "the number of stop strings",
                self.stops.len() as f64,
                self.stops.len() <= 64,
                "at most 64",
            ),
        ];
        let stops = self.stops.iter().map(String::len).map(|len| {
            (
                "the length of a stop string",
                len as f64,
                (1..=1024).contains(&len),
                "from 1 to 1024 bytes",
            )
        });
        match limits.into_iter().chain(biases).chain(stops).find(|limit| !limit.2) {
            Some((name, value, _, expected)) => Err(Error::Option { name, value, expected }),
            None => Ok(()),
        }
    }
}
