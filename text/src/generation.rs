use std::time::{Duration, Instant};

use zmlc_runtime::Value;

use crate::{
    Finish, GenerateOptions, Generator, LogProbs, Result,
    chooser::{Chooser, token},
    continuation::Continuation,
    generator::State,
};

/// One continuation, with a cache of its own. It iterates over pieces of text as they are ready, and
/// no piece splits a character. Dropping it stops the work.
pub struct Generation {
    generator: Generator,
    continuation: Continuation,
    state: State,
    log_probs: Vec<LogProbs>,
    prefill: Duration,
    /// The next token, which the device has or is working on, and when it started on the one before.
    ahead: Option<(Value, Instant)>,
}

impl Generation {
    pub(crate) fn new(
        generator: &Generator,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation> {
        Ok(Generation {
            generator: generator.clone(),
            continuation: Continuation::new(generator, prompt, options)?,
            state: State::default(),
            log_probs: Vec::new(),
            prefill: Duration::ZERO,
            ahead: None,
        })
    }

    /// The new tokens so far, without a stop token.
    pub fn ids(&self) -> &[u32] {
        &self.continuation.ids[self.continuation.prompt_len..]
    }

    /// Those of each of [`ids`](Self::ids), if they were [asked for](GenerateOptions::log_probs).
    pub fn log_probs(&self) -> &[LogProbs] {
        &self.log_probs
    }

    /// Why it ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.continuation.finish
    }

    /// How fast the model read the prompt. Loading programs does not count.
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.state.len.min(self.continuation.prompt_len), self.prefill)
    }

    /// How fast it ran for the tokens after the first. An accelerator works ahead, so there the time between tokens counts too.
    pub fn decode_tokens_per_s(&self) -> f64 {
        let done = self.state.len - usize::from(self.ahead.is_some());
        rate(done.saturating_sub(self.continuation.prompt_len), self.state.busy - self.prefill)
    }

    /// One call of the model, so that a caller can stop within a long prompt. The text may be empty.
    #[doc(hidden)]
    pub fn advance(&mut self) -> Option<Result<String>> {
        let outcome = self.finish().is_none().then(|| self.step())?;
        Some(outcome.inspect_err(|_| self.continuation.finish = Some(Finish::Failed)))
    }

    /// Reads a part of the prompt, adds one token, or finishes.
    fn step(&mut self) -> Result<String> {
        let generator = self.generator.clone();
        if let Some(chooser) = generator.chooser().filter(|_| self.continuation.can_delegate()) {
            return self.step_on_device(chooser);
        }
        let Some(logits) = self.feed()? else { return Ok(String::new()) };
        let piece = self.continuation.push(logits.to_array()?.as_slice()?)?;
        self.log_probs.extend(piece.log_probs);
        Ok(piece.text)
    }

    fn feed(&mut self) -> Result<Option<Value>> {
        self.state.set_long(self.continuation.is_long_after(0));
        let unseen = &self.continuation.ids[self.state.len..];
        let logits = self.generator.feed_chunk(&mut self.state, unseen)?;
        if self.ids().is_empty() && logits.is_some() {
            self.prefill = self.state.busy;
        }
        Ok(logits)
    }

    /// The next step is queued before this one's token is read, so that the device need not wait for the host.
    fn step_on_device(&mut self, chooser: &Chooser) -> Result<String> {
        let choose = |this: &mut Self, logits: Value| {
            chooser.launch(&logits, [(0, this.continuation.sampler.delegate())])
        };
        let (chosen, since) = match self.ahead.take() {
            Some(ahead) => ahead,
            None => {
                let Some(logits) = self.feed()? else { return Ok(String::new()) };
                let chosen = choose(self, logits)?;
                // Loading a program must not count as decoding.
                self.continuation
                    .may_go_on()
                    .then(|| self.generator.for_one_token())
                    .transpose()?;
                (chosen, Instant::now())
            }
        };
        let download = chosen.buffer()?.start_download()?;
        let keeps_cache = self.continuation.is_long_after(1) == self.state.long;
        let next = (keeps_cache && self.continuation.may_go_on()).then(|| {
            self.generator.launch(&mut self.state, &chosen).and_then(|logits| choose(self, logits))
        });
        let (next, id, now) = (next.transpose()?, download.wait()?.item()?, Instant::now());
        self.state.busy += now - since;
        self.ahead = next.map(|next| (next, now));
        Ok(self.continuation.accept(token(id)?)?.text)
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
