use std::{task::Poll, time::Duration};

use super::Reply;
use crate::{Finish, LogProbs, Result};

/// One continuation. It iterates over pieces of text as they are ready, and no piece splits a character.
/// Dropping it stops the work.
pub struct Generation {
    reply: Reply,
    log_probs: Vec<LogProbs>,
}

impl Generation {
    pub(super) fn new(reply: Reply) -> Generation {
        Generation { reply, log_probs: Vec::new() }
    }

    /// The new tokens so far, without a stop token.
    pub fn ids(&self) -> &[u32] {
        self.reply.ids()
    }

    /// Those of each of [`ids`](Self::ids), if they were [asked for](crate::GenerateOptions::log_probs).
    pub fn log_probs(&self) -> &[LogProbs] {
        &self.log_probs
    }

    /// Why it ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.reply.finish()
    }

    /// How many of the prompt's tokens were in the cache already. It is known from the first piece on.
    pub fn cached_tokens(&self) -> usize {
        self.reply.cached_tokens()
    }

    /// How many guessed tokens the model has checked.
    pub fn drafted_tokens(&self) -> usize {
        self.reply.usage.drafted
    }

    /// How many of those were right. Each saved a step.
    pub fn accepted_tokens(&self) -> usize {
        self.reply.usage.accepted
    }

    /// How fast the model read what the cache lacked of the prompt. Loading programs does not count.
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.reply.usage.prompt - self.cached_tokens(), self.reply.usage.prefill)
    }

    /// How fast the tokens after the first came, over the time of their steps. Loading programs does not count.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.reply.usage.decoded, self.reply.usage.decoding)
    }

    /// Like [`next`](Iterator::next), but it returns after at most one step of the model, so that a caller can
    /// stop within a long prompt. The text may be empty.
    pub fn advance(&mut self) -> Option<Result<String>> {
        let Poll::Ready(piece) = self.reply.advance() else { return Some(Ok(String::new())) };
        Some(piece?.map(|piece| {
            self.reply.look_ahead();
            self.log_probs.extend(piece.log_probs);
            piece.text
        }))
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if tokens == 0 { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        std::iter::from_fn(|| self.advance())
            .find(|piece| !piece.as_ref().is_ok_and(String::is_empty))
    }
}

impl std::fmt::Debug for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generation")
            .field("ids", &self.ids())
            .field("finish", &self.finish())
            .finish_non_exhaustive()
    }
}
