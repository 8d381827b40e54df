use std::time::Duration;

use crate::{
    GenerateOptions, Generator, Result, generator::State, sampling::Sampler, tokenizer::Detokenizer,
};

/// Why a generation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model chose a stop token.
    StopToken,
    /// It reached [`GenerateOptions::max_tokens`].
    MaxTokens,
    /// The prompt and the new tokens fill the context.
    ContextFull,
    /// It gave an error.
    Failed,
}

/// One continuation, with a cache of its own. It iterates over pieces of text as they are ready, and
/// no piece splits a character. Dropping it stops the work.
pub struct Generation {
    generator: Generator,
    sampler: Sampler,
    detokenizer: Detokenizer,
    state: State,
    /// The prompt, then the new tokens.
    ids: Vec<u32>,
    prompt_len: usize,
    max_tokens: Option<usize>,
    finish: Option<Finish>,
    prefill: Duration,
}

impl Generation {
    pub(crate) fn new(
        generator: Generator,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation> {
        Ok(Generation {
            generator,
            sampler: Sampler::new(options)?,
            detokenizer: Detokenizer::after(prompt),
            state: State::default(),
            ids: prompt.to_vec(),
            prompt_len: prompt.len(),
            max_tokens: options.max_tokens,
            finish: None,
            prefill: Duration::ZERO,
        })
    }

    /// The new tokens so far, without a stop token.
    pub fn ids(&self) -> &[u32] {
        &self.ids[self.prompt_len..]
    }

    /// Why it ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// How fast the model read the prompt. Loading programs does not count.
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.state.len.min(self.prompt_len), self.prefill)
    }

    /// How fast it ran for the tokens after the first.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.state.len.saturating_sub(self.prompt_len), self.state.busy - self.prefill)
    }

    /// Adds one token, or finishes.
    fn step(&mut self) -> Result<String> {
        let shared = &*self.generator.0;
        self.finish = if self.max_tokens == Some(self.ids().len()) {
            Some(Finish::MaxTokens)
        } else if self.ids.len() >= self.generator.context() {
            Some(Finish::ContextFull)
        } else {
            let unseen = &self.ids[self.state.len..];
            let id =
                self.sampler.sample(self.generator.feed(&mut self.state, unseen)?.as_slice()?)?;
            if self.state.len == self.prompt_len {
                self.prefill = self.state.busy;
            }
            if !shared.settings.stop_ids.contains(&id) {
                self.ids.push(id);
                return self.detokenizer.push(&shared.tokenizer, id);
            }
            Some(Finish::StopToken)
        };
        self.detokenizer.held(&shared.tokenizer)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if tokens == 0 { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        while self.finish.is_none() {
            match self.step() {
                Ok(piece) if piece.is_empty() => {}
                Ok(piece) => return Some(Ok(piece)),
                Err(error) => {
                    self.finish = Some(Finish::Failed);
                    return Some(Err(error));
                }
            }
        }
        None
    }
}

impl std::fmt::Debug for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generation")
            .field("ids", &self.ids())
            .field("finish", &self.finish)
            .finish_non_exhaustive()
    }
}
