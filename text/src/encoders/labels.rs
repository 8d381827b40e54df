//! From a classifier's logits to labels with scores.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// One class, as a model judges an input.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Label {
    /// Its name.
    pub label: String,
    /// Its number.
    pub index: usize,
    /// Its probability, as transformers' pipelines give it. For a regression, it is the logit.
    pub score: f32,
    /// The model's own output.
    pub logit: f32,
}

/// Labels that a model was not trained on, for zero-shot classification.
#[derive(Debug, Clone)]
pub struct Candidates {
    labels: Vec<String>,
    template: Option<String>,
    are_independent: bool,
}

impl Candidates {
    /// Of which one applies.
    pub fn new(labels: impl IntoIterator<Item = impl Into<String>>) -> Candidates {
        Candidates {
            labels: labels.into_iter().map(Into::into).collect(),
            template: None,
            are_independent: false,
        }
    }

    /// The sentence that each is put into, in the place of `{}`. The default is that of transformers' pipeline.
    pub fn template(self, template: impl Into<String>) -> Candidates {
        Candidates { template: Some(template.into()), ..self }
    }

    /// Scores each for a text on its own, so that several or none may apply.
    pub fn independent(self, are_independent: bool) -> Candidates {
        Candidates { are_independent, ..self }
    }

    /// Each in its template, or else in the `usual` one.
    #[doc(hidden)]
    pub fn sentences(&self, usual: &str) -> Result<Vec<String>> {
        match self.template.as_deref().unwrap_or(usual).split_once("{}") {
            _ if self.labels.is_empty() => {
                Err(Error::Invalid("there are no labels to choose from".into()))
            }
            Some((before, after)) => {
                Ok(self.labels.iter().map(|it| [before, it, after].concat()).collect())
            }
            None => Err(Error::Invalid("the template has no `{}` for the label".into())),
        }
    }

    /// All of them, the best first, given a logit for each.
    #[doc(hidden)]
    pub fn ranked(&self, logits: &[f32], are_independent: bool) -> Result<Vec<Label>> {
        let labels =
            self.labels.iter().enumerate().map(|(at, it)| (at.to_string(), it.clone())).collect();
        Classes {
            labels: Some(labels),
            scores: if are_independent { Scores::Sigmoid } else { Scores::Softmax },
        }
        .ranked(logits)
    }

    /// Whether each is to be scored on its own.
    #[doc(hidden)]
    pub fn are_independent(&self) -> bool {
        self.are_independent
    }
}

/// What a logit becomes.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Scores {
    #[default]
    Softmax,
    Sigmoid,
    Logits,
}

impl Scores {
    pub fn of(self, logits: &[f32]) -> Result<Vec<f32>> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = logits.iter().map(|logit| (logit - most).exp()).sum();
        let score = |&logit: &f32| match self {
            Scores::Softmax => (logit - most).exp() / total,
            Scores::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
            Scores::Logits => logit,
        };
        Ok(logits.iter().map(score).collect())
    }
}

/// The keys of `classify.json` that all classifiers have.
#[derive(Debug, Deserialize)]
pub struct Classes {
    labels: Option<BTreeMap<String, String>>,
    #[serde(default)]
    scores: Scores,
}

impl Classes {
    /// The class of a pair whose first text entails its second.
    pub(crate) fn entailment(&self) -> Option<usize> {
        self.labels
            .iter()
            .flatten()
            .find(|it| it.1.to_lowercase().starts_with("entail"))?
            .0
            .parse()
            .ok()
    }

    /// Every class, the best first.
    pub fn ranked(&self, logits: &[f32]) -> Result<Vec<Label>> {
        let label = |(index, (&logit, score)): (usize, (&f32, f32))| {
            let name = self.labels.as_ref().and_then(|labels| labels.get(&index.to_string()));
            Label {
                label: name.cloned().unwrap_or_else(|| format!("LABEL_{index}")),
                index,
                score,
                logit,
            }
        };
        let mut labels =
            Vec::from_iter(logits.iter().zip(self.scores.of(logits)?).enumerate().map(label));
        labels.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok(labels)
    }
}
