use std::{
    fmt,
    future::Future,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError, mpsc},
    task::{Context, Poll, Waker},
};

use crate::{Buffer, Error, Result, Value, pjrt::Event, plugins::internal::PerProcess};

/// A transfer or a call that is under way. [`wait`](Pending::wait) for it, or `.await` it on any executor.
///
/// Dropping it neither blocks nor cancels: the work runs to its end, and then frees what it used.
#[must_use = "errors surface only when the work is waited for"]
pub struct Pending<T> {
    /// `None` once the work is known to be over.
    flight: Option<Flight>,
    finish: Option<Box<dyn FnOnce() -> Result<T> + Send + Sync>>,
    signal: Option<Arc<Mutex<Signal>>>,
}

/// An event, and what must live until it is ready.
struct Flight {
    event: Event,
    _keep: Arc<dyn Send + Sync>,
}

enum Signal {
    Waiting(Waker),
    Done,
}

impl<T> Pending<T> {
    pub(crate) fn new(
        event: Event,
        keep: Arc<dyn Send + Sync>,
        finish: impl FnOnce() -> Result<T> + Send + Sync + 'static,
    ) -> Pending<T> {
        Pending {
            flight: Some(Flight { event, _keep: keep }),
            finish: Some(Box::new(finish)),
            signal: None,
        }
    }

    /// All of `parts`, of which there is at least one, and then `finish` on their results.
    pub(crate) fn join<P: 'static>(
        mut parts: Vec<Pending<P>>,
        finish: impl FnOnce(Vec<P>) -> Result<T> + Send + Sync + 'static,
    ) -> Pending<T> {
        let flights = parts.iter_mut().filter_map(|part| part.flight.take());
        let (events, kept): (Vec<_>, Vec<_>) =
            flights.map(|flight| (flight.event, flight._keep)).unzip();
        Pending::new(Event::all(events), Arc::new(kept), move || {
            finish(parts.iter_mut().map(Pending::take).collect::<Result<_>>()?)
        })
    }

    /// Whether [`wait`](Pending::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.flight.as_ref().is_none_or(|flight| flight.event.is_ready())
    }

    /// Blocks until the work is over.
    pub fn wait(mut self) -> Result<T> {
        self.complete()
    }

    fn complete(&mut self) -> Result<T> {
        if let Some(flight) = self.flight.take() {
            flight.event.wait()?;
        }
        self.take()
    }

    fn take(&mut self) -> Result<T> {
        self.finish
            .take()
            .ok_or_else(|| Error::Unsupported("this result was already taken".into()))?()
    }
}

impl Pending<Value> {
    /// The results without waiting, to queue more work on them. A failure surfaces where they are used.
    pub fn detach(mut self) -> Result<Value> {
        self.take()
    }
}

impl Pending<Buffer> {
    /// The buffer without waiting, to queue more work on it. A failure surfaces where it is used.
    pub fn detach(mut self) -> Result<Buffer> {
        self.take()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let this = &mut *self;
        let waiting = || Signal::Waiting(context.waker().clone());
        if let (Some(flight), None) = (&this.flight, &this.signal) {
            let signal = this.signal.insert(Arc::new(Mutex::new(waiting()))).clone();
            flight.event.on_ready(move || {
                let before = std::mem::replace(
                    &mut *signal.lock().unwrap_or_else(PoisonError::into_inner),
                    Signal::Done,
                );
                if let Signal::Waiting(waker) = before {
                    waker.wake();
                }
            })?;
        }
        if let Some(signal) = &this.signal
            && let state @ Signal::Waiting(_) =
                &mut *signal.lock().unwrap_or_else(PoisonError::into_inner)
        {
            *state = waiting();
            return Poll::Pending;
        }
        Poll::Ready(this.complete())
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        // Not a callback on the event: dropping the last handle to a client on one of that
        // client's own threads would have the thread join itself.
        static REAPER: PerProcess<mpsc::Sender<Flight>> = PerProcess::new(|| {
            let (sender, flights) = mpsc::channel::<Flight>();
            let reap = move || flights.into_iter().for_each(|flight| drop(flight.event.wait()));
            let _ = std::thread::Builder::new().name("zmlc-reaper".into()).spawn(reap);
            sender
        });

        if let Some(flight) = self.flight.take().filter(|flight| !flight.event.is_ready())
            && let Err(mpsc::SendError(flight)) = REAPER.get().send(flight)
        {
            let _ = flight.event.wait();
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("ready", &self.is_ready()).finish()
    }
}
