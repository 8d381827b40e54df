//! Generations that take turns on the entry `generate`, each with a whole cache.

use std::collections::VecDeque;

use super::{
    pages::common,
    scheduler::{Logits, Runner},
};
use crate::{Generator, Result, generator::State};

pub(super) struct Unbatched {
    generator: Generator,
    /// The most caches.
    limit: usize,
    /// Those that are free, with the tokens that they hold, the longest unused first.
    idle: VecDeque<(State, Vec<u32>)>,
}

impl Unbatched {
    pub fn new(generator: &Generator, limit: usize) -> Result<Unbatched> {
        generator.warm_up()?;
        Ok(Unbatched { generator: generator.clone(), limit, idle: VecDeque::new() })
    }
}

impl Runner for Unbatched {
    type Seat = State;

    fn filled(seat: &State) -> usize {
        seat.len
    }

    fn chunk(&self) -> usize {
        usize::MAX
    }

    fn admit(&mut self, ids: &[u32], others: usize) -> Option<State> {
        let known = |held: &[u32]| common(held, &ids[..ids.len() - 1]);
        // Another conversation's cache is not given up for the few tokens that all prompts start with.
        let continues =
            |(_, (_, held)): &(usize, &(State, Vec<u32>))| 2 * known(held) >= held.len();
        let best = self.idle.iter().enumerate().filter(continues).max_by_key(|it| known(&it.1.1));
        let index = best.map(|it| it.0).or((others + self.idle.len() >= self.limit).then_some(0));
        let (mut state, held) = index.and_then(|index| self.idle.remove(index)).unwrap_or_default();
        state.len = known(&held);
        Some(state)
    }

    fn grow(&mut self, _: &mut State, _: usize) -> bool {
        true
    }

    fn step(&mut self, work: &mut [(&mut State, &[u32])]) -> Result<Vec<Logits>> {
        let mut ready = Vec::new();
        for (index, (state, ids)) in work.iter_mut().enumerate() {
            let unread = &ids[state.len..];
            let logits = self.generator.feed_chunk(state, unread)?;
            ready.extend(logits.map(|value| Logits { value, rows: vec![(index, 0)] }));
        }
        Ok(ready)
    }

    fn release(&mut self, seat: State, ids: &[u32]) {
        // An encoder's tokens all depend on the whole prompt, so another can reuse none.
        if self.generator.settings().decoder_start.is_none() {
            let held = ids[..seat.len].to_vec();
            self.idle.push_back((seat, held));
        }
    }

    fn reset(&mut self) {
        self.idle.clear();
    }
}
