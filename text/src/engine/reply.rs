//! The way from the engine's thread to one caller.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use super::Engine;
use crate::{Error, Finish, Piece, Result};

/// A caller has stopped reading once it has left more than this many pieces for longer than `PATIENCE`.
const BACKLOG: usize = 8;
const PATIENCE: Duration = Duration::from_millis(500);

enum Event {
    Cached(usize),
    Piece(Piece),
    End(Result<Finish>),
}

/// What the engine knows of a caller.
#[derive(Default)]
struct Reader {
    waker: Option<Waker>,
    /// One that has not, and so reads other replies first, is never taken to have stopped.
    has_started: bool,
    unread: usize,
    /// Since when it has left more than `BACKLOG` pieces.
    behind: Option<Instant>,
}

fn lock(reader: &Mutex<Reader>) -> MutexGuard<'_, Reader> {
    reader.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A continuation that an [`Engine`] works on. It iterates over a [`Piece`] for each step, waiting for
/// those that are not ready. Dropping it stops the work and frees its place.
///
/// If a caller starts to read and then stops, the work pauses and leaves its place to others until the caller catches up.
pub struct Reply {
    events: mpsc::Receiver<Event>,
    reader: Arc<Mutex<Reader>>,
    ids: Vec<u32>,
    cached: usize,
    finish: Option<Finish>,
    /// Last, so that its thread sees that the reply is gone before it is waited for.
    _engine: Engine,
}

/// The engine's end.
pub(super) struct Outlet {
    events: mpsc::Sender<Event>,
    reader: Weak<Mutex<Reader>>,
}

pub(super) fn channel(engine: Engine) -> (Outlet, Reply) {
    let ((sender, events), reader) = (mpsc::channel(), Arc::default());
    let outlet = Outlet { events: sender, reader: Arc::downgrade(&reader) };
    (outlet, Reply { events, reader, ids: Vec::new(), cached: 0, finish: None, _engine: engine })
}

impl Outlet {
    pub fn is_abandoned(&self) -> bool {
        self.reader.strong_count() == 0
    }

    /// Whether the caller has stopped reading.
    pub fn is_stalled(&self) -> bool {
        let behind = self.reader.upgrade().and_then(|reader| lock(&reader).behind);
        behind.is_some_and(|since| since.elapsed() > PATIENCE)
    }

    pub fn cached(&self, tokens: usize) {
        let _ = self.events.send(Event::Cached(tokens));
    }

    /// An async caller sees it after the next [`wake`](Self::wake) at the latest.
    pub fn piece(&self, piece: Piece) {
        if let Some(reader) = self.reader.upgrade() {
            let mut reader = lock(&reader);
            reader.unread += 1;
            if reader.has_started && reader.unread > BACKLOG {
                reader.behind.get_or_insert_with(Instant::now);
            }
        }
        let _ = self.events.send(Event::Piece(piece));
    }

    pub fn end(self, outcome: Result<Finish>) {
        let _ = self.events.send(Event::End(outcome));
        self.wake();
    }

    pub fn wake(&self) {
        let waker = self.reader.upgrade().and_then(|reader| lock(&reader).waker.take());
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Reply {
    /// The new tokens of the pieces so far, without a stop token.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// How many of the prompt's tokens were in the cache already. It is known from the first piece on.
    pub fn cached_tokens(&self) -> usize {
        self.cached
    }

    /// Why it ended, once all its pieces have been taken.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// [`next`](Iterator::next) for async code, on any executor. Pieces after the first that follow
    /// each other within 40 ms may share one wake-up.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Piece>>> {
        lock(&self.reader).waker = Some(context.waker().clone());
        self.take(mpsc::Receiver::try_recv)
    }

    fn take(
        &mut self,
        receive: impl Fn(&mpsc::Receiver<Event>) -> Result<Event, mpsc::TryRecvError>,
    ) -> Poll<Option<Result<Piece>>> {
        lock(&self.reader).has_started = true;
        while self.finish.is_none() {
            let error = match receive(&self.events) {
                Err(mpsc::TryRecvError::Empty) => return Poll::Pending,
                Ok(Event::Piece(piece)) => {
                    let mut reader = lock(&self.reader);
                    reader.unread -= 1;
                    reader.behind = reader.behind.filter(|_| reader.unread > BACKLOG);
                    self.ids.extend(piece.id);
                    return Poll::Ready(Some(Ok(piece)));
                }
                Ok(Event::Cached(tokens)) => {
                    self.cached = tokens;
                    continue;
                }
                Ok(Event::End(Ok(finish))) => {
                    self.finish = Some(finish);
                    continue;
                }
                Ok(Event::End(Err(error))) => error,
                Err(mpsc::TryRecvError::Disconnected) => Error::Engine("it has stopped".into()),
            };
            self.finish = Some(Finish::Failed);
            return Poll::Ready(Some(Err(error)));
        }
        Poll::Ready(None)
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        match self.take(|events| Ok(events.recv()?)) {
            Poll::Ready(item) => item,
            Poll::Pending => unreachable!("it waited"),
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply")
            .field("ids", &self.ids)
            .field("finish", &self.finish)
            .finish_non_exhaustive()
    }
}
