//! Running texts through an encoder's entry, in the buckets that waste least.

pub(crate) mod classifier;
mod conversation;
pub(crate) mod embedder;
pub(crate) mod labels;

use std::{cmp::Reverse, fmt::Display, ops::Range};

use zmlc_runtime::{Array, LoadedArtifact, shape};

use crate::{Error, Result, Tokenizer, task::Task, tokens::bounded::Start};

/// What a call costs beside its tokens, in tokens.
const OVERHEAD: usize = 12;

/// A bucket's index, with its batch size and its length.
type Bucket = (usize, [usize; 2]);

/// A text's tokens, and how many of them are its first part.
pub(crate) type Text<'a> = (&'a [u32], usize);

/// A text or a pair of texts, as a [`Classifier`](crate::Classifier) or an [`Embedder`](crate::Embedder) reads it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Encoded {
    pub(crate) ids: Vec<u32>,
    /// How many belong to a pair's first text.
    pub(crate) first: usize,
    /// For each, its bytes in the text, unless the tokenizer added it.
    pub(crate) spans: Vec<Option<Range<usize>>>,
    is_cut: bool,
}

impl Encoded {
    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Whether it was too long, so that the model sees only a part.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Logs a warning that calls it `name`, if it is cut.
    #[doc(hidden)]
    pub fn warn_if_cut(&self, name: impl Display) {
        if self.is_cut {
            tracing::warn!("the model sees only the first {} tokens of {name}", self.ids.len());
        }
    }
}

impl AsRef<[u32]> for Encoded {
    fn as_ref(&self) -> &[u32] {
        &self.ids
    }
}

pub(crate) struct Encoder {
    pub task: Task,
    /// It cuts texts at `max_length`.
    pub tokenizer: Tokenizer,
    pub max_length: usize,
    vocabulary: usize,
}

impl Encoder {
    pub fn new(model: &LoadedArtifact, task: Task, vocabulary: usize) -> Result<Encoder> {
        let max_length = task.id_sizes().map(|sizes| sizes[1]).max().unwrap_or_default();
        let tokenizer = Tokenizer::from_artifact(model.artifact())?.truncating(max_length)?;
        Ok(Encoder { task, tokenizer, max_length, vocabulary })
    }

    pub fn encode(&self, text: &str) -> Result<Encoded> {
        self.join(self.start(text)?, None)
    }

    pub fn start(&self, text: &str) -> Result<Start> {
        self.tokenizer.start(text, self.max_length)
    }

    /// What the model sees of one text or two.
    pub fn join(&self, first: Start, mut second: Option<Start>) -> Result<Encoded> {
        // Of two texts that each fill the model, the longer gets the odd token.
        if let Some(second) = second.as_mut().filter(|it| it.total < first.total) {
            second.truncate(self.max_length);
        }
        let encoding = self.tokenizer.framed(first.tokens, second.map(|it| it.tokens))?;
        let spans = encoding.get_offsets().iter().zip(encoding.get_special_tokens_mask());
        Ok(Encoded {
            ids: encoding.get_ids().to_vec(),
            first: encoding.get_type_ids().iter().take_while(|&&kind| kind == 0).count(),
            spans: spans
                .map(|(&(start, end), &added)| (added == 0).then_some(start..end))
                .collect(),
            is_cut: !encoding.get_overflowing().is_empty(),
        })
    }

    pub fn warm_up(&self) -> Result<()> {
        self.buckets().try_for_each(|bucket| self.call(bucket, &[(&[0], 0)]).map(drop))
    }

    pub fn check(&self, ids: &[u32]) -> Result<()> {
        let (vocabulary, context) = (self.vocabulary, self.max_length);
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary }),
            None if ids.len() > context => Err(Error::PromptTooLong { tokens: ids.len(), context }),
            None => Ok(()),
        }
    }

    /// The row of the result for each text, in order. One with a value for each token includes the padding's.
    pub fn run<'a>(&self, texts: impl Iterator<Item = Text<'a>>) -> Result<Vec<Vec<f32>>> {
        let mut texts: Vec<(Text<'_>, usize)> = texts.zip(0..).collect();
        texts.iter().try_for_each(|((ids, _), _)| self.check(ids))?;
        texts.sort_by_key(|((ids, _), _)| Reverse(ids.len()));
        let (texts, places): (Vec<_>, Vec<_>) = texts.into_iter().unzip();

        let (mut rows, mut done) = (vec![Vec::new(); texts.len()], 0);
        while let rest @ [(longest, _), ..] = &texts[done..] {
            // Of the buckets that hold the longest text, the one whose work is least wasted.
            let yield_of = |&(_, [batch, length]): &Bucket| {
                let tokens: usize = rest.iter().take(batch).map(|text| text.0.len()).sum();
                tokens as f64 / (batch * length + OVERHEAD) as f64
            };
            let fitting = self.buckets().filter(|(_, [_, length])| *length >= longest.len());
            let bucket = fitting.max_by(|a, b| yield_of(a).total_cmp(&yield_of(b)));
            let bucket @ (_, [batch, _]) = bucket.expect("the lengths were checked");
            let now = &rest[..batch.min(rest.len())];
            let result = self.call(bucket, now)?;
            for row in
                result.as_slice::<f32>()?.chunks(result.shape().len() / batch).take(now.len())
            {
                rows[places[done]] = row.to_vec();
                done += 1;
            }
        }
        Ok(rows)
    }

    fn buckets(&self) -> impl Iterator<Item = Bucket> {
        self.task.id_sizes().map(|sizes| [sizes[0], sizes[1]]).enumerate()
    }

    fn call(&self, (index, [batch, length]): Bucket, texts: &[Text<'_>]) -> Result<Array> {
        let (mut ids, mut lengths, mut firsts) =
            (vec![0u32; batch * length], vec![1; batch], vec![0; batch]);
        for (at, &(text, first)) in texts.iter().enumerate() {
            ids[at * length..][..text.len()].copy_from_slice(text);
            (lengths[at], firsts[at]) = (text.len(), first);
        }
        let mut inputs = vec![Array::from_scalars(shape![batch, length; i32], ids)?];
        for each in
            [lengths, firsts].into_iter().take(self.task.signatures[index].inputs().count() - 1)
        {
            inputs.push(Array::from_scalars(shape![batch; i32], each)?);
        }
        Ok(self.task.executable(index)?.call(inputs)?.to_array()?)
    }
}
