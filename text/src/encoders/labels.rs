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
