//! Who runs the loop: a thread of its own, or whichever caller is waiting for a token.

use std::{
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::JoinHandle,
};

use zmlc_runtime::internal::check_not_forked;

use super::{
    EngineOptions, EngineStats,
    cache::capacity::Budget,
    drafts::{DraftModel, Drafter},
    model::Model,
    runners::{self, Limits, Runner, Setup},
    scheduler::{PAUSE, Request, Scheduler, Stats},
};
use crate::{Error, Result};

/// A scheduler, and the way to it.
pub(super) struct Driver {
    pub model: Arc<Model>,
    pub limits: Limits,
    /// The most generations that it holds.
    capacity: usize,
    stats: Stats,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    /// Told of each arrival if there is a thread, and else of each step.
    changed: Condvar,
}

struct State {
    /// `None` while somebody is using it.
    scheduler: Option<Box<Scheduler>>,
    arrivals: Vec<Request>,
    is_closed: bool,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Shared {
    fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(&self, state: Guard<'a>) -> Guard<'a> {
        self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends the scheduler to `work`, without holding the lock meanwhile. It is `None` if somebody else has it.
    fn lend<T>(&self, mut state: Guard<'_>, work: impl FnOnce(&mut Scheduler) -> T) -> Option<T> {
        let Some(mut scheduler) = state.scheduler.take() else {
            drop(self.wait(state));
            return None;
        };
        scheduler.receive(std::mem::take(&mut state.arrivals));
        drop(state);
        let outcome = work(&mut scheduler);
        self.lock().scheduler = Some(scheduler);
        self.changed.notify_all();
        Some(outcome)
    }

    fn run(&self) {
        loop {
            let mut state = self.lock();
            let scheduler = state.scheduler.as_ref().filter(|_| state.arrivals.is_empty());
            if state.is_closed {
                return;
            } else if scheduler.is_some_and(|it| it.is_empty()) {
                state = self.wait(state);
            } else if scheduler.is_some_and(|it| it.is_stalled()) {
                state = self
                    .changed
                    .wait_timeout(state, PAUSE)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
            self.lend(state, Scheduler::step);
        }
    }
}

/// It leaves an eighth of the budget to any draft model.
pub(super) fn open_runner(
    mut setup: Setup<'_>,
    options: &EngineOptions,
) -> Result<Box<dyn Runner>> {
    if options.parallel == Some(0) {
        let name = "the number of parallel generations";
        return Err(Error::Option { name, value: 0.0, expected: "1 or more" });
    }
    if options.draft.is_some() {
        setup.budget = setup.budget.eighths(7);
    }
    runners::open(setup)
}

impl Model {
    pub(super) fn setup(&self, options: &EngineOptions, is_repeatable: bool) -> Setup<'_> {
        let (model, entry, settings) = (&self.artifact, self.entry, &self.settings);
        let budget = Budget::new(model, options.cache_memory);
        Setup { model, entry, settings, budget, parallel: options.parallel, is_repeatable }
    }
}

impl Driver {
    /// One that its callers drive.
    pub fn new(
        model: Arc<Model>,
        runner: Box<dyn Runner>,
        options: &EngineOptions,
    ) -> Result<Driver> {
        let limits = runner.limits().clone();
        if limits.longest == 0 {
            return Err(Error::CacheTooSmall { tokens: 1, capacity: 0 });
        }
        let open_draft = |draft: &Arc<Model>| {
            model.check_draft(draft)?;
            if limits.widths.last().is_none_or(|&widest| widest == 1) {
                return Err(Error::Invalid(
                    "the model has no program that checks several tokens at once, as a draft needs\n  help: compile it with --batches 1,2,4,8".into(),
                ));
            }
            let setup = draft.setup(options, false);
            let runner = runners::open(Setup { budget: setup.budget.eighths(1), ..setup })?;
            Ok(DraftModel::new(runner, model.vocabulary.min(draft.vocabulary)))
        };
        let drafter =
            Drafter::new(&limits.widths, options.draft.as_ref().map(open_draft).transpose()?);
        let stats = Stats::default();
        let scheduler =
            Some(Box::new(Scheduler::new(model.clone(), runner, drafter, stats.clone())));
        let state = Mutex::new(State { scheduler, arrivals: Vec::new(), is_closed: false });
        let shared = Arc::new(Shared { state, changed: Condvar::new() });
        Ok(Driver { model, limits, capacity: usize::MAX, stats, shared, thread: None })
    }

    /// The same with a thread of its own, and at most `queue` waiting generations.
    pub fn with_thread(mut self, queue: usize) -> Result<Driver> {
        let (shared, thread) =
            (self.shared.clone(), std::thread::Builder::new().name("zmlc-engine".into()));
        self.thread =
            Some(thread.spawn(move || shared.run()).map_err(|it| Error::Engine(it.to_string()))?);
        self.capacity = self.limits.parallel.saturating_add(queue);
        Ok(self)
    }

    pub fn has_thread(&self) -> bool {
        self.thread.is_some()
    }

    pub fn stats(&self) -> EngineStats {
        *self.stats.lock()
    }

    /// A forked child must take no lock, which a thread of its parent may have held.
    pub fn check_process(&self) -> Result<()> {
        Ok(check_not_forked(self.model.artifact.platform().plugin())?)
    }

    pub fn warm_up(&self) -> Result<()> {
        self.check_process()?;
        std::iter::repeat_with(|| self.shared.lend(self.shared.lock(), Scheduler::warm_up))
            .flatten()
            .next()
            .unwrap_or(Ok(()))
    }

    pub fn submit(&self, request: Request) -> Result<()> {
        self.check_process()?;
        let mut stats = self.stats.lock();
        if stats.running + stats.waiting >= self.capacity {
            return Err(Error::QueueFull { limit: self.capacity });
        }
        stats.waiting += 1;
        drop(stats);
        self.shared.lock().arrivals.push(request);
        if self.has_thread() {
            self.shared.changed.notify_all();
        }
        Ok(())
    }

    /// Unless the caller `has_news`, runs one step for everybody, or waits for the one that another caller is running.
    pub fn drive(&self, has_news: impl FnOnce() -> bool) {
        let state = self.shared.lock();
        if !has_news() {
            self.shared.lend(state, Scheduler::step);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            return std::mem::forget((self.shared.clone(), self.thread.take()));
        }
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
        // A process that ends while a program runs may crash.
        self.thread.take().map(JoinHandle::join);
    }
}
