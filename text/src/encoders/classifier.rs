use std::{fmt, ops::Range, sync::Arc};

use serde::Deserialize;
use zmlc_runtime::LoadedArtifact;

use crate::{
    Candidates, Error, Label, Result,
    encoders::{
        Encoded, Encoder,
        conversation::Conversation,
        labels::{Classes, Scores},
    },
    task::Task,
};

/// A model that labels texts or their tokens, or that scores a text for a query. Clones share it.
///
/// ```no_run
/// use zmlc_runtime::{Artifact, Platform};
/// use zmlc_text::Classifier;
///
/// let sentiment = Classifier::new(&Artifact::open("sst2.zmlc")?.load(&Platform::auto()?))?;
/// let labels = sentiment.classify(&[sentiment.encode("A fine film.")?])?;
/// println!("{}", labels[0][0].label);
/// # Ok::<(), zmlc_text::Error>(())
/// ```
#[derive(Clone)]
pub struct Classifier(Arc<(Encoder, Settings)>);

/// The asset `classify.json`.
#[derive(Deserialize)]
struct Settings {
    vocabulary: usize,
    #[serde(flatten)]
    classes: Classes,
    relevance: Scores,
    conversation: Option<Conversation>,
}

/// A stretch of a text with its label.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Tagged {
    /// Its bytes in the text.
    pub span: Range<usize>,
    /// The likeliest label.
    pub label: String,
    /// That label's probability.
    pub score: f32,
}

impl Tagged {
    /// Joins tokens into entities, as transformers' `simple` aggregation does: `B-PER` and any `I-PER` after it
    /// become one `PER`, with their mean score. What is labelled `O` is left out.
    pub fn entities(tokens: &[Tagged]) -> Vec<Tagged> {
        fn kind(token: &Tagged) -> &str {
            ["B-", "I-"].iter().find_map(|it| token.label.strip_prefix(it)).unwrap_or(&token.label)
        }
        let joined = |run: &[Tagged]| Tagged {
            span: run[0].span.start..run[run.len() - 1].span.end,
            label: kind(&run[0]).to_owned(),
            score: run.iter().map(|token| token.score).sum::<f32>() / run.len() as f32,
        };
        let runs =
            tokens.chunk_by(|last, next| kind(last) == kind(next) && !next.label.starts_with("B-"));
        runs.map(joined).filter(|entity| entity.label != "O").collect()
    }
}

impl Classifier {
    /// Reads the tokenizer and the settings. Programs load when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Classifier> {
        let open = |rank| Task::open(model, "classify", "a text classifier", [2, rank]);
        let task = open(3).or_else(|_| open(2))?;
        let settings: Settings = task.settings()?;
        Ok(Classifier(Arc::new((Encoder::new(model, task, settings.vocabulary)?, settings))))
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.0.0.warm_up()
    }

    /// Whether it labels each token, and so is for [`tag`](Self::tag).
    pub fn labels_tokens(&self) -> bool {
        self.0.0.task.signatures[0].outputs()[0].shape.rank() == 3
    }

    /// Whether it gives a text one score, and so can [`rerank`](Self::rerank).
    pub fn ranks(&self) -> bool {
        !self.labels_tokens() && self.0.0.task.width() == 1
    }

    /// The number of tokens, special ones included, at which a text or a pair is cut off.
    pub fn max_length(&self) -> usize {
        self.0.0.max_length
    }

    /// What the model sees of `text`. A long text is not read to its end.
    pub fn encode(&self, text: &str) -> Result<Encoded> {
        self.0.0.encode(text)
    }

    /// Likewise for two texts, such as a query and a document. The longer is cut first.
    pub fn encode_pair(&self, first: &str, second: &str) -> Result<Encoded> {
        self.pairs_with(first)?(second)
    }

    /// [`encode_pair`](Self::encode_pair) for many texts after the same `first`, which is read only once.
    pub fn pairs_with(&self, first: &str) -> Result<impl Fn(&str) -> Result<Encoded> + use<'_>> {
        let encoder = &self.0.0;
        let (start, conversation) = (
            encoder.start(first)?,
            self.0.1.conversation.as_ref().map(|it| (it, first.to_owned())),
        );
        Ok(move |second: &str| match &conversation {
            Some((conversation, first)) => conversation.encode(encoder, [first, second]),
            None => encoder.join(start.clone(), Some(encoder.start(second)?)),
        })
    }

    /// Every one of the `candidates`, the best first, by whether `text` entails a sentence about it. The model must have been trained on entailment.
    pub fn zero_shot(&self, text: &str, candidates: &Candidates) -> Result<Vec<Label>> {
        let (expected, classes) = ("a classifier of entailment", self.0.0.task.width());
        let entails = self.0.1.classes.entailment().filter(|&it| it < classes && classes > 1);
        let entails = entails.ok_or_else(|| Error::WrongModel {
            expected,
            reason: "none of its labels starts with `entail`".into(),
        })?;
        let pair = self.pairs_with(text)?;
        let pairs = candidates
            .sentences("This example is {}.")?
            .iter()
            .map(|it| pair(it))
            .collect::<Result<Vec<_>>>()?;
        pairs
            .iter()
            .find(|it| it.is_cut())
            .into_iter()
            .for_each(|it| it.warn_if_cut("the text and a label"));
        let (are_independent, contradicts) = (
            candidates.are_independent() || pairs.len() == 1,
            if entails == 0 { classes - 1 } else { 0 },
        );
        let rows = self.run(&pairs, !self.labels_tokens(), expected)?;
        candidates.ranked(
            &Vec::from_iter(
                rows.iter()
                    .map(|it| it[entails] - if are_independent { it[contradicts] } else { 0.0 }),
            ),
            are_independent,
        )
    }

    /// For each input, every label, the best first.
    pub fn classify(&self, inputs: &[Encoded]) -> Result<Vec<Vec<Label>>> {
        let rows = self.run(inputs, !self.labels_tokens(), "a classifier of whole texts")?;
        rows.iter().map(|logits| self.0.1.classes.ranked(logits)).collect()
    }

    /// For each input, the best label of each of its tokens.
    pub fn tag(&self, inputs: &[Encoded]) -> Result<Vec<Vec<Tagged>>> {
        let tag = |(span, logits): (&Range<usize>, &[f32])| {
            let Label { label, score, .. } = self.0.1.classes.ranked(logits)?.swap_remove(0);
            Ok(Tagged { span: span.clone(), label, score })
        };
        let rows = self.run(inputs, self.labels_tokens(), "a classifier of tokens")?;
        let each = inputs.iter().zip(&rows).map(|(input, row)| {
            let tokens = input.spans.iter().zip(row.chunks(self.0.0.task.width()));
            tokens.filter_map(|(span, logits)| Some((span.as_ref()?, logits))).map(tag).collect()
        });
        each.collect()
    }

    /// For each [pair](Self::encode_pair), how well its texts match, as sentence-transformers' `CrossEncoder` scores it.
    pub fn relevance(&self, pairs: &[Encoded]) -> Result<Vec<f32>> {
        self.0.1.relevance.of(&self.run(pairs, self.ranks(), "a reranker")?.concat())
    }

    /// The place of each text and its [`relevance`](Self::relevance) to `query`, the best first.
    /// Each pair that is cut gets a warning.
    pub fn rerank(
        &self,
        query: &str,
        texts: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<(usize, f32)>> {
        let pair = self.pairs_with(query)?;
        let pairs = texts.into_iter().enumerate().map(|(index, text)| {
            pair(text.as_ref())
                .inspect(|it| it.warn_if_cut(format_args!("the query and texts[{index}]")))
        });
        let mut ranked = Vec::from_iter(
            self.relevance(&pairs.collect::<Result<Vec<_>>>()?)?.into_iter().enumerate(),
        );
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        Ok(ranked)
    }

    fn run(
        &self,
        inputs: &[Encoded],
        is_suited: bool,
        expected: &'static str,
    ) -> Result<Vec<Vec<f32>>> {
        let (classes, each) =
            (self.0.0.task.width(), if self.labels_tokens() { "token" } else { "text" });
        if !is_suited {
            return Err(Error::WrongModel {
                expected,
                reason: format!("it scores {classes} classes for each {each}"),
            });
        }
        self.0.0.run(inputs.iter().map(|input| (&input.ids[..], input.first)))
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier")
            .field("labels_tokens", &self.labels_tokens())
            .finish_non_exhaustive()
    }
}
