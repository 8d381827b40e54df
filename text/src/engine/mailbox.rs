//! The way from the loop to one caller.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak},
    task::Waker,
    time::{Duration, Instant},
};

use crate::{Error, Finish, Piece, Result};

/// A caller has stopped reading once it has left more than this many pieces for longer than `PATIENCE`.
const BACKLOG: usize = 8;
const PATIENCE: Duration = Duration::from_millis(500);

/// What one generation has cost.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// The tokens of its prompt, those of them that were cached, and the time of the steps until its first token.
    pub prompt: usize,
    pub cached: usize,
    pub prefill: Duration,
    /// The tokens of its later steps, and their time.
    pub decoded: usize,
    pub decoding: Duration,
    /// The guesses that were checked, and those that were right.
    pub drafted: usize,
    pub accepted: usize,
}

#[derive(Default)]
pub(super) struct Contents {
    pieces: VecDeque<Piece>,
    pub end: Option<Result<Finish>>,
    pub usage: Usage,
    pub scores: Option<Vec<f32>>,
    pub waker: Option<Waker>,
    /// A caller that has not, and so reads other replies first, is never taken to have stopped.
    has_started: bool,
    /// Since when it has left more than `BACKLOG` pieces.
    behind: Option<Instant>,
}

impl Contents {
    pub fn has_news(&self) -> bool {
        !self.pieces.is_empty() || self.end.is_some()
    }

    /// Why it ended, if it ended well and has no more pieces.
    pub fn finish(&self) -> Option<Finish> {
        self.end.as_ref().filter(|_| self.pieces.is_empty())?.as_ref().ok().copied()
    }

    pub fn next_piece(&mut self) -> Option<Piece> {
        let piece = self.pieces.pop_front();
        (self.has_started, self.behind) =
            (true, self.behind.filter(|_| self.pieces.len() > BACKLOG));
        piece
    }
}

/// The caller's end.
#[derive(Default)]
pub(super) struct Mailbox {
    contents: Mutex<Contents>,
    filled: Condvar,
}

impl Mailbox {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait(&self) {
        drop(self.filled.wait_while(self.lock(), |it| !it.has_news()));
    }
}

/// The loop's end.
pub(super) struct Outlet {
    mailbox: Weak<Mailbox>,
    /// The pieces of the step that is under way.
    staged: Vec<Piece>,
}

impl Outlet {
    pub fn to(mailbox: &Arc<Mailbox>) -> Outlet {
        Outlet { mailbox: Arc::downgrade(mailbox), staged: Vec::new() }
    }

    pub fn is_abandoned(&self) -> bool {
        self.mailbox.strong_count() == 0
    }

    /// Whether the caller has stopped reading.
    pub fn is_stalled(&self) -> bool {
        let behind = self.mailbox.upgrade().and_then(|it| it.lock().behind);
        behind.is_some_and(|since| since.elapsed() > PATIENCE)
    }

    pub fn stage(&mut self, piece: Piece) {
        self.staged.push(piece);
    }

    pub fn staged(&self) -> usize {
        self.staged.len()
    }

    /// An async caller sees the pieces after the next [`wake`](Self::wake) at the latest.
    pub fn deliver(&mut self, usage: Usage) {
        let pieces = self.staged.drain(..);
        let Some(mailbox) = self.mailbox.upgrade() else { return };
        let mut contents = mailbox.lock();
        contents.pieces.extend(pieces);
        contents.usage = usage;
        if contents.has_started && contents.pieces.len() > BACKLOG {
            contents.behind.get_or_insert_with(Instant::now);
        }
        drop(contents);
        mailbox.filled.notify_one();
    }

    pub fn scores(&self, scores: Option<Vec<f32>>) {
        self.mailbox.upgrade().into_iter().zip([scores]).for_each(|(to, it)| to.lock().scores = it);
    }

    pub fn end(mut self, outcome: Result<Finish>) {
        self.close(outcome);
    }

    fn close(&mut self, outcome: Result<Finish>) {
        let Some(mailbox) = self.mailbox.upgrade() else { return };
        mailbox.lock().end = Some(outcome);
        mailbox.filled.notify_one();
        self.wake();
        self.mailbox = Weak::new();
    }

    pub fn wake(&self) {
        let waker = self.mailbox.upgrade().and_then(|it| it.lock().waker.take());
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.close(Err(Error::Engine("it has stopped".into())));
    }
}
