//! Threads that share one kernel's tasks with its caller.
//!
//! A model calls a kernel every few microseconds, which is less than waking a thread takes, so a
//! worker spins for a while after each job. Nothing depends on a worker turning up: the caller takes
//! whatever tasks are left, and waits only for those that have begun.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError,
        atomic::{
            AtomicBool, AtomicPtr, AtomicU64, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
        },
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crossbeam_utils::CachePadded;

use crate::prefetch::Prefetcher;

/// Below this many multiplications, or their like, sharing a job costs more than it saves.
const WORTH_SHARING: usize = 1 << 16;
/// How long a thread spins before it sleeps. It spans the pause between two tokens.
const PATIENCE: Duration = Duration::from_micros(500);
/// After this long, a spinning thread offers its core to any other that wants it.
const POLITE: Duration = Duration::from_micros(20);

// The gate's state: the number of workers inside the job, two flags, and the job's serial number.
const INSIDE: u64 = 0xffff;
const OPEN: u64 = 1 << 16;
const CALLER_SLEEPS: u64 = 1 << 17;
const SERIAL: u64 = 1 << 18;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    /// Started from the first shared job, so they inherit its treatment of denormals.
    workers: OnceLock<Vec<Thread>>,
    /// The threads that are in a job worth sharing. Only one that is alone gets the workers.
    callers: CachePadded<AtomicUsize>,
}

struct Shared {
    gate: CachePadded<Gate>,
    /// For each thread, the next task of its own run of them. Others take from it once theirs is done.
    cursors: Box<[CachePadded<AtomicUsize>]>,
    sleepers: CachePadded<AtomicUsize>,
    stopped: AtomicBool,
    /// A worker's panic. The lock also serves `emptied`.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    panicked: AtomicBool,
    emptied: Condvar,
}

#[derive(Default)]
struct Gate {
    state: AtomicU64,
    /// Valid while the gate is open or a worker is inside.
    job: AtomicPtr<Job<'static>>,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    pub fn new(threads: usize) -> Pool {
        let shared = Shared {
            gate: CachePadded::default(),
            cursors: (0..threads.clamp(1, INSIDE as usize))
                .map(|_| CachePadded::default())
                .collect(),
            sleepers: CachePadded::default(),
            stopped: AtomicBool::new(false),
            panic: Mutex::default(),
            panicked: AtomicBool::new(false),
            emptied: Condvar::new(),
        };
        Pool { shared: Arc::new(shared), workers: OnceLock::new(), callers: CachePadded::default() }
    }

    /// The caller and the workers.
    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Whether a job of this much work is offered to the workers.
    pub fn shares(&self, work: usize) -> bool {
        self.shared.cursors.len() > 1 && work >= WORTH_SHARING
    }

    /// Calls `run` once for each number below `tasks`. `work` is their total, in multiplications.
    #[inline]
    pub fn for_each(&self, tasks: usize, work: usize, run: impl Fn(usize) + Sync) {
        match tasks > 1 && self.shares(work) {
            true => self.share(&Job { tasks, run: &run }),
            false => (0..tasks).for_each(run),
        }
    }

    fn share(&self, job: &Job<'_>) {
        let shared = &*self.shared;
        // With other callers about, the cores are taken already.
        let alone = self.callers.fetch_add(1, Acquire) == 0;
        let mut outcome = catch_unwind(AssertUnwindSafe(|| match alone {
            true => {
                self.open(job);
                shared.work(job, 0);
            }
            false => (0..job.tasks).for_each(job.run),
        }));
        if alone {
            shared.close();
            if shared.panicked.load(Relaxed) {
                shared.panicked.store(false, Relaxed);
                let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
                outcome = panic.map_or(outcome, Err);
            }
        }
        self.callers.fetch_sub(1, Release);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }

    fn open(&self, job: &Job<'_>) {
        let shared = &*self.shared;
        let workers = self.workers.get_or_init(|| {
            let start = |seat: usize| {
                let shared = self.shared.clone();
                let builder = thread::Builder::new().name(format!("zmlc-kernel-{seat}"));
                // The tasks of a thread that cannot start are taken by the others.
                builder.spawn(move || shared.serve(seat)).ok().map(|handle| handle.thread().clone())
            };
            (1..shared.cursors.len()).filter_map(start).collect()
        });
        for (seat, cursor) in shared.cursors.iter().enumerate() {
            cursor.store(shared.first_task(job, seat), Relaxed);
        }
        shared.gate.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        shared.gate.state.fetch_add(SERIAL | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            workers.iter().for_each(Thread::unpark);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.workers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

impl Shared {
    fn first_task(&self, job: &Job<'_>, seat: usize) -> usize {
        (job.tasks * seat).div_ceil(self.cursors.len())
    }

    /// Neighbouring tasks read neighbouring memory, so each thread keeps to its own run while it lasts.
    fn work(&self, job: &Job<'_>, seat: usize) {
        for owner in (seat..self.cursors.len()).chain(0..seat) {
            let (cursor, end) = (&self.cursors[owner], self.first_task(job, owner + 1));
            while cursor.load(Relaxed) < end {
                match cursor.fetch_add(1, Relaxed) {
                    task if task < end => (job.run)(task),
                    _ => break,
                }
            }
        }
    }

    /// Lets no more workers in, and waits for those inside.
    fn close(&self) {
        let state = &self.gate.state;
        let empty = || state.load(Acquire) & INSIDE == 0;
        if state.fetch_and(!OPEN, AcqRel) & INSIDE == 0 || spin_until(empty) {
            return;
        }
        // A worker has probably lost its core. Sleeping gives it this one.
        let guard = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
        state.fetch_or(CALLER_SLEEPS, AcqRel);
        drop(self.emptied.wait_while(guard, |_| !empty()));
        state.fetch_and(!CALLER_SLEEPS, Relaxed);
    }

    fn serve(&self, seat: usize) {
        let (state, mut served, mut prefetcher) = (&self.gate.state, 0, Prefetcher::default());
        while !self.stopped.load(SeqCst) {
            let fresh = move |state: u64| state / SERIAL != served;
            while !fresh(state.load(Relaxed)) && prefetcher.fetch() {}
            if !spin_until(|| fresh(state.load(Relaxed))) {
                self.sleepers.fetch_add(1, SeqCst);
                if !fresh(state.load(SeqCst)) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                continue;
            }
            let entry =
                state.fetch_update(Acquire, Relaxed, |now| (now & OPEN != 0).then_some(now + 1));
            served = entry.unwrap_or_else(|closed| closed) / SERIAL;
            if entry.is_err() {
                continue;
            }
            // SAFETY: the job was stored before the gate opened, and its caller stays in `close` until we leave.
            let job = unsafe { &*self.gate.job.load(Relaxed) };
            let lock = || self.panic.lock().unwrap_or_else(PoisonError::into_inner);
            if let Err(panic) =
                prefetcher.follow(|| catch_unwind(AssertUnwindSafe(|| self.work(job, seat))))
            {
                *lock() = Some(panic);
                self.panicked.store(true, Relaxed);
            }
            if state.fetch_sub(1, AcqRel) & CALLER_SLEEPS != 0 {
                drop(lock());
                self.emptied.notify_one();
            }
            prefetcher.plan();
        }
    }
}

/// Gives up after [`PATIENCE`].
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited > POLITE => thread::yield_now(),
            _ => {}
        }
    }
}

/// The start of a slice, of which each task takes its own chunk.
struct Chunks<T>(*mut T);

// SAFETY: no two tasks take the same chunk.
unsafe impl<T: Send> Sync for Chunks<T> {}

impl Pool {
    /// Calls `run` with each `chunk` items of `slice`, and their index.
    #[inline]
    pub fn for_chunks<T: Send>(
        &self,
        slice: &mut [T],
        chunk: usize,
        work: usize,
        run: impl Fn(usize, &mut [T]) + Sync,
    ) {
        if (1..=chunk).contains(&slice.len()) {
            return run(0, slice);
        }
        let (whole, len, chunk) = (&Chunks(slice.as_mut_ptr()), slice.len(), chunk.max(1));
        self.for_each(len.div_ceil(chunk), work, move |index| {
            let (whole, start) = (whole, index * chunk);
            // SAFETY: each index comes once, and chunks lie in the slice and do not overlap.
            run(index, unsafe {
                std::slice::from_raw_parts_mut(whole.0.add(start), chunk.min(len - start))
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs two tasks that can only finish together, so a worker must take one.
    fn meet(pool: &Pool, then: impl Fn() + Sync) {
        let barrier = std::sync::Barrier::new(2);
        pool.for_each(2, usize::MAX, |_| {
            barrier.wait();
            then();
        });
    }

    fn on_worker() -> bool {
        thread::current().name().is_some_and(|name| name.starts_with("zmlc-kernel"))
    }

    #[test]
    fn eight_callers_each_get_every_task_run_once() {
        let pool = Pool::new(3);
        thread::scope(|scope| {
            for caller in 0..8 {
                let pool = &pool;
                scope.spawn(move || {
                    for round in 0..2000 {
                        let mut counts = vec![0usize; (caller + round) % 41];
                        pool.for_chunks(&mut counts, 1, usize::MAX, |index, one| {
                            one[0] += index + 1
                        });
                        assert!(counts.iter().copied().eq(1..=counts.len()));
                    }
                });
            }
        });
    }

    #[test]
    fn workers_sleep_when_idle_wake_for_work_and_end_with_the_pool() {
        let pool = Pool::new(2);
        let eventually = |condition: &dyn Fn() -> bool| {
            assert!((0..60_000).any(|_| {
                thread::sleep(Duration::from_millis(1));
                condition()
            }));
        };
        for _ in 0..3 {
            meet(&pool, || {});
            eventually(&|| pool.shared.sleepers.load(SeqCst) == 1);
        }
        let shared = Arc::downgrade(&pool.shared);
        drop(pool);
        eventually(&|| shared.strong_count() == 0);
    }

    #[test]
    fn the_caller_waits_for_a_slow_worker_and_gets_its_panic() {
        let (pool, finished) = (Pool::new(2), AtomicBool::new(false));
        meet(&pool, || {
            if on_worker() {
                thread::sleep(PATIENCE * 20);
                finished.store(true, Relaxed);
            }
        });
        assert!(finished.load(Relaxed));
        let panic =
            catch_unwind(AssertUnwindSafe(|| meet(&pool, || assert!(!on_worker(), "lost"))));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"lost"));
        meet(&pool, || {});
    }
}
