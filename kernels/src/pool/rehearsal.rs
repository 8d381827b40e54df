//! Timing each task of each job on one thread, from which the time on many can be estimated.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::gate::Job;

/// A job that would have been shared.
#[derive(Debug, Clone)]
pub struct Rehearsed {
    /// The most that would take its tasks.
    pub threads: usize,
    /// The time of each.
    pub tasks: Vec<Duration>,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static JOBS: Mutex<Vec<Rehearsed>> = Mutex::new(Vec::new());

/// While `run` lasts, every pool cuts its jobs as usual, but leaves all tasks to their callers. Gives those jobs.
pub fn rehearse(run: impl FnOnce()) -> Vec<Rehearsed> {
    IS_ON.store(true, Relaxed);
    run();
    IS_ON.store(false, Relaxed);
    std::mem::take(&mut JOBS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// In a rehearsal, no task may take over another's work.
#[inline]
pub(crate) fn is_rehearsal() -> bool {
    IS_ON.load(Relaxed)
}

#[cold]
pub(super) fn record(job: &Job<'_>, threads: usize) {
    let timed = |task: usize| {
        let start = Instant::now();
        (job.run)(task);
        start.elapsed()
    };
    let tasks = (0..job.tasks).map(timed).collect();
    JOBS.lock().unwrap_or_else(PoisonError::into_inner).push(Rehearsed { threads, tasks });
}
