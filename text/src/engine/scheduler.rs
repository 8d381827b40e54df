//! Which generations run, and which wait. The oldest always advances, unless its caller has stopped reading.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc,
    time::{Duration, Instant},
};

use zmlc_runtime::Value;

use super::{Scope, Stats, reply::Outlet};
use crate::{Error, Finish, Generator, Piece, Result, chooser::token, continuation::Continuation};

/// A caller that wakes takes a core from the model, so it is woken about this often at most.
const PAUSE: Duration = Duration::from_millis(40);

/// A model and its cache. Each method takes all the tokens of a sequence so far.
pub(super) trait Runner: Send + 'static {
    /// A sequence's place in the cache.
    type Seat: Send;

    /// How many of its tokens are in the cache.
    fn filled(seat: &Self::Seat) -> usize;

    /// The unread tokens that keep one step busy.
    fn chunk(&self) -> usize;

    /// A seat that has all that the cache knows of the request's tokens, but for the last. It is `None` if that
    /// would leave `others` running sequences no room to grow, which it cannot be without others.
    fn admit(&mut self, request: &Request, others: usize) -> Option<Self::Seat>;

    /// Makes room for `len` tokens, if there is any.
    fn grow(&mut self, seat: &mut Self::Seat, len: usize) -> bool;

    /// Reads some of the unread tokens, and gives logits for each sequence that has none left.
    fn step(&mut self, work: &mut [(&mut Self::Seat, &[u32])]) -> Result<Vec<Logits>>;

    /// Frees a seat. What it has read stays in the cache until the room is needed.
    fn release(&mut self, seat: Self::Seat, ids: &[u32]);

    /// Forgets everything, once no seat is in use.
    fn reset(&mut self);
}

/// The scores that one call gave.
pub(super) struct Logits {
    pub value: Value,
    /// The index in the step of each sequence that is ready for a token, and its row.
    pub rows: Vec<(usize, usize)>,
}

pub(super) struct Request {
    pub continuation: Continuation,
    pub scope: Scope,
    outlet: Outlet,
    is_new: bool,
    /// Its scores were not finite, which another's keys and values may have caused. It is to get its next ones alone.
    is_suspect: bool,
}

impl Request {
    pub fn new(continuation: Continuation, scope: Scope, outlet: Outlet) -> Request {
        let scope = Scope { long: continuation.is_long_after(0), ..scope };
        Request { continuation, scope, outlet, is_new: true, is_suspect: false }
    }
}

pub(super) struct Scheduler<R: Runner> {
    generator: Generator,
    runner: R,
    parallel: usize,
    stats: Stats,
    /// Both by age.
    running: Vec<(Request, R::Seat)>,
    waiting: VecDeque<Request>,
    woken: Instant,
}

impl<R: Runner> Scheduler<R> {
    pub fn new(generator: Generator, runner: R, parallel: usize, stats: Stats) -> Self {
        let (running, waiting) = (Vec::new(), VecDeque::new());
        Scheduler { generator, runner, parallel, stats, running, waiting, woken: Instant::now() }
    }

    /// Returns once nothing is left to do and nothing more can arrive.
    pub fn run(mut self, arrivals: &mpsc::Receiver<Request>) {
        loop {
            if self.running.is_empty() && self.waiting.is_empty() {
                let Ok(request) = arrivals.recv() else { return };
                self.waiting.push_back(request);
            } else if self.running.is_empty() && self.next_waiting().is_none() {
                self.waiting.extend(arrivals.recv_timeout(PAUSE));
            }
            self.waiting.extend(arrivals.try_iter());
            let outcome = guarded(|| {
                self.drop_abandoned();
                self.pause_stalled();
                self.isolate_suspect();
                self.make_room();
                self.admit();
                self.wake();
                self.step()
            });
            if let Err(error) = outcome {
                self.stats.lock().running = 0;
                for (request, _) in self.running.drain(..) {
                    request.outlet.end(Err(Error::Engine(error.to_string())));
                }
                self.runner.reset();
            }
        }
    }

    fn drop_abandoned(&mut self) {
        let before = self.waiting.len();
        self.waiting.retain(|request| !request.outlet.is_abandoned());
        self.stats.lock().waiting -= before - self.waiting.len();
        while let Some(index) = self.running.iter().position(|it| it.0.outlet.is_abandoned()) {
            self.unseat(index, false);
        }
    }

    /// A generation that nobody reads waits, and its tokens stay in the cache until the room is needed.
    fn pause_stalled(&mut self) {
        while let Some(index) = self.running.iter().position(|it| it.0.outlet.is_stalled()) {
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
            self.runner.reset();
            self.start(others + at);
        }
    }

    fn is_isolating(&self) -> bool {
        self.running.first().is_some_and(|(request, _)| request.is_suspect)
    }

    fn requeue(&mut self, index: usize) {
        let mut request = self.unseat(index, true);
        request.scope.long = request.continuation.is_long_after(0);
        request.outlet.wake();
        self.waiting.push_front(request);
    }

    fn next_waiting(&self) -> Option<usize> {
        self.waiting.iter().position(|request| !request.is_suspect && !request.outlet.is_stalled())
    }

    /// The caller decides what becomes of the request, and says whether it `waits`.
    fn unseat(&mut self, index: usize, waits: bool) -> Request {
        let (request, seat) = self.running.remove(index);
        self.runner.release(seat, &request.continuation.ids);
        let mut stats = self.stats.lock();
        stats.running -= 1;
        stats.waiting += usize::from(waits);
        request
    }

    /// Where the cache is full, the youngest go back to waiting. So does one that has become long, to be read again.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some((request, seat)) = self.running.get_mut(index) {
            if request.scope.long != request.continuation.is_long_after(0) {
                self.requeue(index);
            } else if self.runner.grow(seat, request.continuation.ids.len()) {
                index += 1;
            } else {
                self.requeue(self.running.len() - 1);
                self.stats.lock().preemptions += 1;
            }
        }
    }

    /// A prompt is admitted only when its turn to be read is near, so that it finds the ones before it in the cache.
    fn admit(&mut self) {
        let unread =
            |(request, seat): &(Request, R::Seat)| request.continuation.ids.len() - R::filled(seat);
        while self.running.len() < self.parallel
            && !self.is_isolating()
            && self.running.iter().map(|it| unread(it) - 1).sum::<usize>() < self.runner.chunk()
            && let Some(next) = self.next_waiting()
            && self.start(next)
        {}
    }

    /// Moves a waiting request to the running ones, if the cache has room for it.
    fn start(&mut self, index: usize) -> bool {
        let Some(seat) = self.runner.admit(&self.waiting[index], self.running.len()) else {
            return false;
        };
        let Some(mut request) = self.waiting.remove(index) else { return false };
        let mut stats = self.stats.lock();
        (stats.waiting, stats.running) = (stats.waiting - 1, stats.running + 1);
        if std::mem::take(&mut request.is_new) {
            stats.prompt_tokens += request.continuation.prompt_len as u64;
            stats.cached_tokens += R::filled(&seat) as u64;
            request.outlet.cached(R::filled(&seat));
        }
        self.running.push((request, seat));
        true
    }

    /// All together, so that a thread which serves them wakes once. No first token waits, and nothing waits for a prompt.
    fn wake(&mut self) {
        let is_urgent = |(Request { continuation, .. }, seat): &(Request, R::Seat)| {
            let len = continuation.ids.len();
            len <= continuation.prompt_len + 1 || len > R::filled(seat) + 1
        };
        if self.woken.elapsed() >= PAUSE || self.running.iter().any(is_urgent) {
            self.running.iter().for_each(|(request, _)| request.outlet.wake());
            self.woken = Instant::now();
        }
    }

    fn step(&mut self) -> Result<()> {
        let mut work: Vec<_> = self
            .running
            .iter_mut()
            .map(|(request, seat)| (seat, &request.continuation.ids[..]))
            .collect();
        if work.is_empty() {
            return Ok(());
        }
        let ready = self.runner.step(&mut work)?;
        self.stats.lock().steps += 1;
        let (mut pieces, mut ended) = (Vec::new(), Vec::new());
        for logits in ready {
            for (&(index, _), piece) in logits.rows.iter().zip(self.choose(&logits)?) {
                match piece {
                    Ok(piece) => {
                        self.running[index].0.is_suspect = false;
                        let finish = self.running[index].0.continuation.finish;
                        ended.extend(finish.map(|finish| (index, Ok(finish))));
                        pieces.push((index, piece));
                    }
                    Err(error) => ended.push((index, Err::<Finish, _>(error))),
                }
            }
        }
        self.stats.lock().generated_tokens +=
            pieces.iter().filter(|it| it.1.id.is_some()).count() as u64;
        pieces.into_iter().for_each(|(index, piece)| self.running[index].0.outlet.piece(piece));
        ended.sort_by_key(|it| it.0);
        for (index, outcome) in ended.into_iter().rev() {
            let is_spoiled = matches!(outcome, Err(Error::NotFinite));
            if is_spoiled && !std::mem::replace(&mut self.running[index].0.is_suspect, true) {
                self.requeue(index);
                continue;
            }
            self.unseat(index, false).outlet.end(outcome);
            if is_spoiled {
                self.runner.reset();
            }
        }
        Ok(())
    }

    /// A token for each row. The scores stay on the device unless one of the rows needs them.
    fn choose(&mut self, Logits { value, rows }: &Logits) -> Result<Vec<Result<Piece>>> {
        let running = &mut self.running;
        let all_can = rows.iter().all(|&(index, _)| running[index].0.continuation.can_delegate());
        if let Some(chooser) = self.generator.chooser().filter(|_| all_can) {
            let draws = rows
                .iter()
                .map(|&(index, row)| (row, running[index].0.continuation.sampler.delegate()));
            let ids: Vec<i32> = chooser.launch(value, draws)?.to_vec()?;
            let accept = |&(index, row): &(usize, usize)| {
                guarded(|| running[index].0.continuation.accept(token(ids[row])?))
            };
            return Ok(rows.iter().map(accept).collect());
        }
        let (array, width) = (value.to_array()?, self.generator.vocabulary());
        let scores: &[f32] = array.as_slice()?;
        let push = |&(index, row): &(usize, usize)| {
            guarded(|| running[index].0.continuation.push(&scores[row * width..][..width]))
        };
        Ok(rows.iter().map(push).collect())
    }
}

/// A panic fails the generations that it concerns, and no others.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Engine("it panicked".into())))
}
