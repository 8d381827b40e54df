//! Which generations run, and which wait. The oldest always advances, unless its caller has stopped reading.

mod step;

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use self::step::Flight;
use super::{
    EngineStats,
    beams::Search,
    cache::{Scope, Text},
    continuation::Continuation,
    drafts::{Drafter, Lookup},
    mailbox::{Outlet, Usage},
    model::Model,
    runners::{Key, Runner},
};
use crate::{Error, Result};

/// A caller that wakes takes a core from the model, so it is woken about this often at most.
pub(super) const PAUSE: Duration = Duration::from_millis(40);

#[derive(Clone, Default)]
pub(super) struct Stats(Arc<Mutex<EngineStats>>);

impl Stats {
    pub fn lock(&self) -> MutexGuard<'_, EngineStats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Request {
    continuation: Continuation,
    scope: Scope,
    outlet: Outlet,
    /// 0 until it first runs. It gets a new one each time.
    key: Key,
    /// How many of its tokens are final in the cache.
    filled: usize,
    lookup: Lookup,
    usage: Usage,
    /// Its scores were not finite, which another's keys and values may have caused. It is to get its next ones alone.
    is_suspect: bool,
}

impl Request {
    pub fn new(continuation: Continuation, salts: Arc<[String]>, outlet: Outlet) -> Request {
        let scope = Scope {
            salts,
            long: continuation.is_long_after(0),
            source: continuation.source.clone(),
            tiles: continuation.images.iter().map(|it| (it.tokens.start, it.digest)).collect(),
        };
        let (lookup, usage) = Default::default();
        Request { continuation, scope, outlet, key: 0, filled: 0, lookup, usage, is_suspect: false }
    }

    fn unread(&self) -> &[u32] {
        &self.continuation.ids[self.filled..]
    }
}

pub(super) struct Scheduler {
    model: Arc<Model>,
    runner: Box<dyn Runner>,
    drafter: Drafter,
    stats: Stats,
    /// Both by age.
    running: Vec<Request>,
    waiting: VecDeque<Request>,
    /// The next step, if the device is working on it already.
    ahead: Option<Flight>,
    last_key: Key,
    woken: Instant,
}

impl Scheduler {
    pub fn new(
        model: Arc<Model>,
        runner: Box<dyn Runner>,
        drafter: Drafter,
        stats: Stats,
    ) -> Scheduler {
        let (running, waiting, ahead, woken) = (Vec::new(), VecDeque::new(), None, Instant::now());
        Scheduler { model, runner, drafter, stats, running, waiting, ahead, last_key: 0, woken }
    }

    pub fn warm_up(&mut self) -> Result<()> {
        let outcome = guarded(|| {
            self.drafter.model.iter_mut().try_for_each(|it| it.runner.warm_up().map(drop))?;
            let (all, chooser) = (self.runner.warm_up()?, self.model.chooser.as_ref());
            chooser
                .into_iter()
                .try_for_each(|it| all.iter().try_for_each(|logits| it.warm_up(logits)))
        });
        outcome.inspect_err(|error| self.fail_all(Error::Engine(error.to_string())))
    }

    pub fn receive(&mut self, arrivals: Vec<Request>) {
        self.waiting.extend(arrivals);
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.ahead.is_none()
    }

    /// Whether all that it has waits for callers to read on.
    pub fn is_stalled(&self) -> bool {
        self.running.is_empty()
            && self.ahead.is_none()
            && self.waiting.iter().all(|it| it.outlet.is_stalled())
    }

    /// Advances every running generation. It never panics.
    pub fn step(&mut self) {
        let outcome = guarded(|| {
            if self.ahead.is_none() {
                self.drop_abandoned();
                self.pause_stalled();
                self.isolate_suspect();
                self.make_room();
                self.admit();
            }
            self.wake();
            self.advance()
        });
        outcome.unwrap_or_else(|error| self.fail_all(error));
    }

    fn fail_all(&mut self, error: Error) {
        let message = error.to_string();
        let errors =
            [error].into_iter().chain(std::iter::repeat_with(|| Error::Engine(message.clone())));
        self.stats.lock().running = 0;
        self.running
            .drain(..)
            .zip(errors)
            .for_each(|(request, error)| request.outlet.end(Err(error)));
        self.reset();
    }

    fn reset(&mut self) {
        self.ahead = None;
        self.runner.reset();
        self.drafter.model.iter_mut().for_each(|it| it.reset());
    }

    fn drop_abandoned(&mut self) {
        let before = self.waiting.len();
        self.waiting.retain(|request| !request.outlet.is_abandoned());
        self.stats.lock().waiting -= before - self.waiting.len();
        while let Some(index) = self.running.iter().position(|it| it.outlet.is_abandoned()) {
            self.release(index, false);
        }
    }

    /// A generation that nobody reads waits, and its tokens stay in the cache until the room is needed.
    fn pause_stalled(&mut self) {
        while let Some(index) = self.running.iter().position(|it| it.outlet.is_stalled()) {
            self.requeue(index);
        }
    }

    /// Attention may give hidden cells a weight of 0, so a NaN in any cell can reach every sequence. A suspect
    /// therefore runs alone in an empty cache, and the others wait.
    fn isolate_suspect(&mut self) {
        let is_due = |request: &Request| request.is_suspect && !request.outlet.is_stalled();
        if !self.is_isolating()
            && let Some(at) = self.waiting.iter().position(is_due)
        {
            let others = self.running.len();
            (0..others).rev().for_each(|index| self.requeue(index));
            self.reset();
            self.start(others + at);
        }
    }

    fn is_isolating(&self) -> bool {
        self.running.first().is_some_and(|request| request.is_suspect)
    }

    fn requeue(&mut self, index: usize) {
        let mut request = self.release(index, true);
        request.scope.long = request.continuation.is_long_after(0);
        request.outlet.wake();
        self.waiting.push_front(request);
    }

    fn next_waiting(&self) -> Option<usize> {
        self.waiting.iter().position(|request| !request.is_suspect && !request.outlet.is_stalled())
    }

    /// The caller decides what becomes of the request, and says whether it `waits`.
    fn release(&mut self, index: usize, waits: bool) -> Request {
        let request = self.running.remove(index);
        self.runner.release(request.key);
        self.drafter.model.iter_mut().for_each(|it| it.release(request.key));
        let mut stats = self.stats.lock();
        stats.running -= 1;
        stats.waiting += usize::from(waits);
        request
    }

    /// Where the cache is full, the youngest go back to waiting. So does one that has become long, to be read again.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(request) = self.running.get(index) {
            if request.scope.long != request.continuation.is_long_after(0) {
                self.requeue(index);
            } else if self.runner.grow(request.key, request.continuation.ids.len(), 1) {
                index += 1;
            } else {
                self.requeue(self.running.len() - 1);
                self.stats.lock().preemptions += 1;
            }
        }
    }

    /// A prompt is admitted only when its turn to be read is near, so that it finds the ones before it in the cache.
    fn admit(&mut self) {
        while self.running.len() < self.runner.limits().parallel
            && !self.is_isolating()
            && self.running.iter().map(|it| it.unread().len() - 1).sum::<usize>()
                < self.runner.limits().chunk
            && let Some(next) = self.next_waiting()
            && self.start(next)
        {}
    }

    /// Moves a waiting request to the running ones, if the cache has room for it.
    fn start(&mut self, index: usize) -> bool {
        let Request { continuation: Continuation { ids, prompt_len, images, .. }, scope, .. } =
            &self.waiting[index];
        let (key, text) =
            (self.last_key + 1, Text { ids, prompt_len: *prompt_len, scope, images: Some(images) });
        let Some(filled) = self.runner.admit(key, text, self.running.len()) else { return false };
        let Some(mut request) = self.waiting.remove(index) else { return false };
        let mut stats = self.stats.lock();
        (stats.waiting, stats.running) = (stats.waiting - 1, stats.running + 1);
        if request.key == 0 {
            (request.usage.prompt, request.usage.cached) =
                (request.continuation.prompt_tokens(), filled);
            stats.prompt_tokens += request.usage.prompt as u64;
            stats.cached_tokens += filled as u64;
        }
        self.last_key = key;
        request.continuation.search.iter_mut().for_each(Search::restart);
        self.running.push(Request { key, filled, ..request });
        true
    }

    /// All together, so that a thread which serves them wakes once. No first token waits, and nothing waits for a prompt.
    fn wake(&mut self) {
        let is_urgent = |it: &Request| it.usage.decoded == 0 || it.unread().len() > 1;
        if self.woken.elapsed() >= PAUSE || self.running.iter().any(is_urgent) {
            self.running.iter().for_each(|request| request.outlet.wake());
            self.woken = Instant::now();
        }
    }
}

/// A panic fails the generations that it concerns, and no others.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Engine("it panicked".into())))
}
