//! Generations that take turns on the entry `generate`, each with a whole cache.

use std::collections::VecDeque;

use super::{
    Scope,
    pages::common,
    scheduler::{Logits, Request, Runner},
};
use crate::{Generator, Result, generator::State};

pub(super) struct Unbatched {
    generator: Generator,
    /// The most caches.
    limit: usize,
    /// Those that are free, with the tokens that they hold, the longest unused first.
    idle: VecDeque<(Slot, Vec<u32>)>,
}

/// One whole cache.
pub(super) struct Slot {
    state: State,
    scope: Scope,
    prompt_len: usize,
}

impl Unbatched {
    pub fn new(generator: &Generator, limit: usize) -> Result<Unbatched> {
        generator.warm_up()?;
        Ok(Unbatched { generator: generator.clone(), limit, idle: VecDeque::new() })
    }

    fn has_encoder(&self) -> bool {
        self.generator.settings().decoder_start.is_some()
    }
}

impl Runner for Unbatched {
    type Seat = Slot;

    fn filled(seat: &Slot) -> usize {
        seat.state.len
    }

    fn chunk(&self) -> usize {
        usize::MAX
    }

    fn admit(&mut self, request: &Request, others: usize) -> Option<Slot> {
        let Request { continuation, scope, .. } = request;
        let wanted = &continuation.ids[..continuation.ids.len() - 1];
        let known = |(slot, held): &(Slot, Vec<u32>)| {
            if slot.scope == *scope { common(held, wanted) } else { 0 }
        };
        // Another conversation's cache is not given up for the few tokens that all prompts start with.
        let continuing = self.idle.iter().enumerate().filter(|(_, it)| 2 * known(it) >= it.1.len());
        let best = continuing.max_by_key(|(_, it)| known(it));
        let index = best.map(|it| it.0).or((others + self.idle.len() >= self.limit).then_some(0));
        let reused = index.and_then(|index| self.idle.remove(index));
        let len = reused.as_ref().map_or(0, known);
        let mut state = reused.map(|(slot, _)| slot.state).unwrap_or_default();
        (state.len, state.long) = (len, scope.long);
        Some(Slot { state, scope: scope.clone(), prompt_len: continuation.prompt_len })
    }

    fn grow(&mut self, _: &mut Slot, _: usize) -> bool {
        true
    }

    fn step(&mut self, work: &mut [(&mut Slot, &[u32])]) -> Result<Vec<Logits>> {
        let mut ready = Vec::new();
        for (index, (Slot { state, prompt_len, .. }, ids)) in work.iter_mut().enumerate() {
            // An encoder reads only the prompt, also of a generation that starts again after a pause.
            let end = if self.has_encoder() && state.len == 0 { *prompt_len } else { ids.len() };
            let unread = &ids[state.len..end];
            let logits = self.generator.feed_chunk(state, unread)?.filter(|_| end == ids.len());
            ready.extend(logits.map(|value| Logits { value, rows: vec![(index, 0)] }));
        }
        Ok(ready)
    }

    fn release(&mut self, seat: Slot, ids: &[u32]) {
        // An encoder's tokens all depend on the whole prompt, so another can reuse none.
        if !self.has_encoder() {
            let held = ids[..seat.state.len].to_vec();
            self.idle.push_back((seat, held));
        }
    }

    fn reset(&mut self) {
        self.idle.clear();
    }
}
