//! From a model's scores to text: sampling, decoding, and knowing when to stop.

use std::{borrow::Cow, sync::Arc};

use zmlc_runtime::Value;

use super::{
    beams::Search,
    cache::Source,
    channels::{Channels, Passed},
    detokenize::{Detokenizer, Stops, Tidier},
    model::Model,
};
use crate::{
    Error, GenerateOptions, LogProbs, Prompt, Result, Sampler,
    images::Placed,
    sampling::{best, device::Draw},
};

/// Why a generation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a stop token, or the constraint allows nothing else.
    StopToken,
    /// It reached [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The prompt and the new tokens fill the context, or the cache if that is smaller.
    ContextFull,
    /// It gave an error.
    Failed,
    /// The text reached a [stop string](GenerateOptions::stop).
    StopString,
}

/// What one token adds to a continuation.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The text that has become certain. It may be empty, and never splits a character.
    pub text: String,
    /// The new token, unless it was a stop token.
    pub id: Option<u32>,
    /// That token's, if they were [asked for](GenerateOptions::log_probs).
    pub log_probs: Option<LogProbs>,
}

/// What a family demands of its tokens beside its settings.
pub trait Rules: Send + Sync {
    /// Changes the scores of the token after `new`.
    fn restrict(&self, scores: &mut [f32], new: &[u32]);

    /// Whether a token is a part of the text, and not a mark such as a timestamp.
    fn is_text(&self, id: u32) -> bool;
}

pub(super) struct Continuation {
    model: Arc<Model>,
    sampler: Sampler,
    rules: Option<Box<dyn Rules>>,
    detokenizer: Detokenizer,
    tidier: Option<Tidier>,
    stops: Stops,
    channels: Option<Channels>,
    /// If it has one, its tokens all come at the end.
    pub search: Option<Search>,
    pub images: Arc<[Placed]>,
    /// The lengths at which it has all the tokens that were asked for, and at which it fills the context or the cache.
    wanted: usize,
    longest: usize,
    log_probs: Option<usize>,
    pub speculates: Option<bool>,
    /// What the decoder reads: its prompt, then the new tokens.
    pub ids: Vec<u32>,
    pub prompt_len: usize,
    pub source: Source,
    /// For one that only asks for the scores after its prompt.
    pub scores: Option<Vec<f32>>,
    pub finish: Option<Finish>,
}

impl Continuation {
    /// `longest` is the most tokens that the cache holds for it.
    pub fn new(
        model: &Arc<Model>,
        longest: usize,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Self> {
        model.check(prompt)?;
        let Some(start) = model.settings.decoder_start else {
            let (mut prompt, is_rewritten) =
                (prompt.to_vec(), model.settings.has_channels() && !options.special_tokens);
            let channels = is_rewritten
                .then(|| {
                    Channels::after(
                        &model.tokenizer,
                        &mut prompt,
                        options.constraint.as_ref().is_some_and(|it| it.is_json),
                    )
                })
                .transpose()?
                .flatten();
            return Ok(Continuation {
                channels,
                ..Self::after(model, longest, (&prompt, Source::None), options)?
            });
        };
        let plain =
            Self::after(model, longest, (&[start], Source::Tokens(prompt.into())), options)?;
        let search = model.settings.beams.and_then(|it| {
            Search::new(
                it,
                &options.or(&model.settings.defaults, 1),
                start,
                plain.wanted.min(longest),
            )
        });
        Ok(Continuation { search, ..plain })
    }

    /// One whose prompt may have images.
    pub fn seeing(
        model: &Arc<Model>,
        longest: usize,
        prompt: &Prompt,
        options: &GenerateOptions,
    ) -> Result<Self> {
        let fits = |it: &Placed| {
            let (own, settings) =
                (prompt.ids.get(it.tokens.clone()), model.settings.images.as_ref());
            own.zip(settings).is_some_and(|(own, settings)| {
                own.iter().all(|&id| id == settings.token) && settings.fits(it)
            })
        };
        if !prompt.images.iter().all(fits) {
            return Err(Error::Invalid(
                "the prompt's images were made for another model, or its tokens have been changed"
                    .into(),
            ));
        }
        Ok(Continuation {
            images: prompt.images.clone(),
            ..Self::new(model, longest, &prompt.ids, options)?
        })
    }

    /// One whose decoder attends to `memory`.
    pub fn attending(
        model: &Arc<Model>,
        longest: usize,
        (prompt, memory): (&[u32], Arc<Value>),
        (options, rules): (&GenerateOptions, Box<dyn Rules>),
    ) -> Result<Self> {
        model.check(prompt)?;
        let plain = Self::after(model, longest, (prompt, Source::Encoded(memory)), options)?;
        Ok(Continuation { rules: Some(rules), ..plain })
    }

    fn after(
        model: &Arc<Model>,
        longest: usize,
        (prompt, source): (&[u32], Source),
        options: &GenerateOptions,
    ) -> Result<Self> {
        let Model { vocabulary, ref settings, .. } = **model;
        if let Some(&id) = options.bias.keys().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::UnknownToken { id, vocabulary });
        } else if prompt.len() > longest {
            return Err(Error::CacheTooSmall { tokens: prompt.len(), capacity: longest });
        }
        let options = &options.or(&settings.defaults, prompt.len());
        let mut continuation = Continuation {
            model: model.clone(),
            sampler: Sampler::new(options, prompt)?.with_cutoffs(&settings.defaults),
            rules: None,
            detokenizer: Detokenizer::after(
                if source == Source::None { prompt } else { &[] },
                options.special_tokens,
            ),
            tidier: settings.tidies_spaces.then(Tidier::default),
            stops: Stops::new(options.stops.clone()),
            channels: None,
            search: None,
            images: Arc::default(),
            wanted: prompt.len().saturating_add(options.max_tokens.unwrap_or(usize::MAX)),
            longest,
            log_probs: options.log_probs,
            speculates: options.speculates,
            ids: prompt.to_vec(),
            prompt_len: prompt.len(),
            source,
            scores: None,
            finish: None,
        };
        continuation.finish = continuation.limit();
        Ok(continuation)
    }

    /// The same, which ends with the scores after its prompt in the place of a token.
    pub fn for_scores(self) -> Self {
        Continuation {
            scores: Some(Vec::new()),
            speculates: Some(false),
            search: None,
            finish: None,
            ..self
        }
    }

    /// The tokens of the prompt that its caller gave.
    pub fn prompt_tokens(&self) -> usize {
        if let Source::Tokens(ids) = &self.source { ids.len() } else { self.prompt_len }
    }

    fn limit(&self) -> Option<Finish> {
        let limits = [
            (self.sampler.is_done(), Finish::StopToken),
            (self.ids.len() >= self.wanted, Finish::MaxTokens),
            (self.ids.len() >= self.longest, Finish::ContextFull),
        ];
        limits.into_iter().find(|it| it.0).map(|it| it.1)
    }

    /// How many tokens may follow the next one, before it must end or be read again as a long text.
    pub fn steps_after_next(&self) -> usize {
        let settings = &self.model.settings;
        let short =
            settings.original_context.filter(|_| settings.rereads && !self.is_long_after(0));
        self.wanted
            .min(self.longest)
            .min(short.map_or(usize::MAX, |it| it + 1))
            .saturating_sub(self.ids.len() + 1)
    }

    /// Whether all its tokens are to be read as those of a long text, once it has so many more.
    pub fn is_long_after(&self, more: usize) -> bool {
        let settings = &self.model.settings;
        settings.is_long(if settings.rereads { self.ids.len() + more } else { self.prompt_len })
    }

    /// Whether anything but the sampler looks at the scores.
    fn reads_scores(&self) -> bool {
        self.log_probs.is_some()
            || self.scores.is_some()
            || self.rules.is_some()
            || self.model.settings.defaults.has_rules()
    }

    /// How a device is to choose the token that comes `later` after the next one, unless that needs the host.
    pub fn draw_after(&mut self, later: usize) -> Option<Draw> {
        let adjusts = self.model.chooser.as_ref().filter(|_| !self.reads_scores())?.adjusts;
        self.sampler
            .draw_after(later, self.model.vocabulary)
            .filter(|it| adjusts || it.changes.is_empty() && it.allowed.is_none())
    }

    /// Whether a token can be chosen before the host knows the one before it.
    pub fn draws_ahead(&self) -> bool {
        self.sampler.is_memoryless()
    }

    /// Adds a token that a device has chosen so.
    pub fn accept_drawn(&mut self, id: u32) -> Result<Piece> {
        self.sampler.take_drawn(id)?;
        self.accept(id)
    }

    /// Adds one token, given the scores after all of `ids`, and may finish.
    pub fn choose(&mut self, logits: &[f32]) -> Result<Piece> {
        if let Some(scores) = &mut self.scores {
            best(logits).ok_or(Error::NotFinite)?;
            (*scores, self.finish) = (logits.to_vec(), Some(Finish::MaxTokens));
            return Ok(Piece::default());
        }
        let (settings, mut scores) = (&self.model.settings, Cow::Borrowed(logits));
        if settings.defaults.has_rules() {
            let so_far = (
                &self.ids[..],
                self.ids.len() - self.prompt_len,
                self.ids.len() + 1 == self.wanted,
            );
            settings.defaults.apply(scores.to_mut(), so_far, &settings.stop_ids);
        }
        self.rules.iter().for_each(|it| it.restrict(scores.to_mut(), &self.ids[self.prompt_len..]));
        let id = self.sampler.sample(&scores)?;
        let piece = self.accept(id)?;
        let log_probs = piece.id.zip(self.log_probs).map(|(id, top)| LogProbs::of(logits, id, top));
        Ok(Piece { log_probs, ..piece })
    }

    /// Takes the logits of a step of its search. Once that has ended, it gives the pieces of the best text.
    pub fn search_on(&mut self, logits: &[f32]) -> Result<Vec<Piece>> {
        let best = self
            .search
            .as_mut()
            .map(|it| it.advance(logits, &self.model.settings))
            .transpose()?
            .flatten()
            .unwrap_or_default();
        let (mut pieces, mut log_probs) = (Vec::new(), best.log_probs.into_iter());
        for &id in best.ids.iter().skip(1) {
            if self.finish.is_none() {
                let piece = self.accept(id)?;
                pieces.push(Piece { log_probs: piece.id.and(log_probs.next()), ..piece });
            }
        }
        Ok(pieces)
    }

    /// Adds the next token without its scores, if the constraint leaves no choice.
    pub fn take_forced(&mut self) -> Result<Option<Piece>> {
        if self.finish.is_some() || self.reads_scores() {
            return Ok(None);
        }
        self.sampler.take_forced()?.map(|id| self.accept(id)).transpose()
    }

    fn accept(&mut self, id: u32) -> Result<Piece> {
        let Model { settings, tokenizer, .. } = &*self.model;
        let mut piece = Piece::default();
        if settings.stop_ids.contains(&id) {
            self.finish = Some(Finish::StopToken);
        } else {
            self.ids.push(id);
            match self.channels.as_mut().map(|it| it.push(tokenizer, id)).transpose()? {
                Some(Passed::Tag(tag)) => {
                    piece.text =
                        std::mem::replace(&mut self.detokenizer, Detokenizer::after(&[], false))
                            .held(tokenizer)?
                            + &tag;
                }
                Some(Passed::Tokens(ids)) => {
                    piece.text = ids
                        .into_iter()
                        .map(|id| self.detokenizer.push(tokenizer, id))
                        .collect::<Result<_>>()?
                }
                None if self.rules.as_ref().is_none_or(|it| it.is_text(id)) => {
                    piece.text = self.detokenizer.push(tokenizer, id)?
                }
                None => {}
            }
            (piece.id, self.finish) = (Some(id), self.limit());
        }
        if self.finish.is_some() {
            piece.text += &self.detokenizer.held(tokenizer)?;
            piece.text.extend(
                self.channels
                    .as_mut()
                    .filter(|_| self.finish == Some(Finish::StopToken))
                    .map(Channels::close),
            );
        }
        if let Some(tidier) = &mut self.tidier {
            tidier.pass(&mut piece.text, self.finish.is_some());
        }
        if self.stops.pass(&mut piece.text, self.finish.is_some()) {
            self.finish = Some(Finish::StopString);
        }
        Ok(piece)
    }
}
