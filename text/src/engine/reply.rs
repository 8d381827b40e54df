use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use super::{
    continuation::Continuation,
    driver::Driver,
    mailbox::{Mailbox, Outlet, Usage},
    scheduler::Request,
};
use crate::{Finish, Piece, Result};

/// A continuation that an [`Engine`](crate::Engine) works on. It iterates over a [`Piece`] for each token, waiting for
/// those that are not ready. Dropping it stops the work and frees its place.
///
/// If a caller starts to read and then stops, the work pauses and leaves its place to others until the caller catches up.
pub struct Reply {
    mailbox: Arc<Mailbox>,
    /// Until it is handed to the loop.
    request: Option<Box<Request>>,
    ids: Vec<u32>,
    pub(super) usage: Usage,
    finish: Option<Finish>,
    /// Last, so that its thread sees that the reply is gone before it is waited for.
    driver: Arc<Driver>,
}

impl Reply {
    /// The work begins at [`submit`](Self::submit), or when it is first read.
    pub(super) fn new(
        driver: &Arc<Driver>,
        continuation: Continuation,
        salts: Arc<[String]>,
    ) -> Reply {
        let (mailbox, finish) = (Arc::default(), continuation.finish);
        let request = finish
            .is_none()
            .then(|| Request::new(continuation, salts, Outlet::to(&mailbox)).into());
        Reply {
            mailbox,
            request,
            ids: Vec::new(),
            usage: Usage::default(),
            finish,
            driver: driver.clone(),
        }
    }

    pub(super) fn submit(&mut self) -> Result<()> {
        self.request
            .take()
            .map_or_else(|| self.driver.check_process(), |it| self.driver.submit(*it))
    }

    /// The new tokens of the pieces so far, without a stop token.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// How many of the prompt's tokens were in the cache already. It is known from the first piece on.
    pub fn cached_tokens(&self) -> usize {
        self.usage.cached
    }

    /// Why it ended, once all its pieces have been taken.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    pub(super) fn take_scores(&self) -> Option<Vec<f32>> {
        self.mailbox.lock().scores.take()
    }

    /// [`next`](Iterator::next) for async code, on any executor. Pieces after the first that follow
    /// each other within 40 ms may share one wake-up.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Piece>>> {
        self.mailbox.lock().waker = Some(context.waker().clone());
        self.take()
    }

    fn take(&mut self) -> Poll<Option<Result<Piece>>> {
        let mut contents = self.mailbox.lock();
        self.usage = contents.usage;
        if let Some(piece) = contents.next_piece() {
            self.ids.extend(piece.id);
            return Poll::Ready(Some(Ok(piece)));
        }
        match contents.end.take().filter(|_| self.finish.is_none()) {
            None if self.finish.is_none() => Poll::Pending,
            None => Poll::Ready(None),
            Some(outcome) => {
                self.finish = Some(outcome.as_ref().map_or(Finish::Failed, |&it| it));
                Poll::Ready(outcome.err().map(Err))
            }
        }
    }

    /// Notes its end, if that is all that is left.
    pub(super) fn look_ahead(&mut self) {
        self.finish = self.finish.or(self.mailbox.lock().finish());
    }

    /// The next piece, if it comes within one step.
    pub(super) fn advance(&mut self) -> Poll<Option<Result<Piece>>> {
        if self.finish.is_some() {
            return Poll::Ready(None);
        } else if let Err(error) = self.submit() {
            self.finish = Some(Finish::Failed);
            return Poll::Ready(Some(Err(error)));
        } else if let ready @ Poll::Ready(_) = self.take() {
            return ready;
        }
        match self.driver.has_thread() {
            true => self.mailbox.wait(),
            false => self.driver.drive(|| self.mailbox.lock().has_news()),
        }
        self.take()
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        loop {
            if let Poll::Ready(item) = self.advance() {
                return item;
            }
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
