//! Threads that share kernels' tasks with their callers.
//!
//! A model calls a kernel every few microseconds, which is less than waking a thread takes, so a
//! worker spins for a while after each job. Nothing depends on a worker turning up: the caller takes
//! whatever tasks are left, and waits only for those that have begun.
//!
//! Callers each have a gate, so their jobs run side by side. They have cores of their own too, so for each
//! further one a worker stands down. A thread that had to share a core would hold up its whole job.

mod gate;
mod lockstep;
pub(crate) mod rehearsal;

use std::{
    panic::resume_unwind,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crossbeam_utils::CachePadded;

use self::gate::{Gate, Job, MOST_THREADS};
use crate::prefetch::Prefetcher;

/// Below this many multiplications, or their like, sharing a job costs more than it saves.
const WORTH_SHARING: usize = 1 << 16;
/// How long a thread spins before it sleeps. It spans the pause between two tokens.
const PATIENCE: Duration = Duration::from_micros(500);
/// After this long, a spinning thread offers its core to any other that wants it.
const POLITE: Duration = Duration::from_micros(20);
/// For how many microseconds callers still count after they were last seen together. It spans the gaps between their jobs.
const MEMORY: u64 = 500;
/// The callers that can be told apart.
const PLACES: usize = u64::BITS as usize;

pub(crate) struct Pool {
    threads: usize,
    /// Made for the first shared job, so that the workers inherit its treatment of denormals.
    shared: OnceLock<Arc<Shared>>,
}

struct Shared {
    /// A bit for each caller that is in a job worth sharing. Its number is that of its gate.
    places: CachePadded<AtomicU64>,
    gates: Box<[Gate]>,
    /// 0 if there was only one caller lately. Else its low byte counts them, and the rest is when they stop counting.
    crowd: CachePadded<AtomicU64>,
    born: Instant,
    /// The first is a caller's, and stays empty.
    workers: Box<[CachePadded<Worker>]>,
    stopped: AtomicBool,
}

#[derive(Default)]
struct Worker {
    /// The tasks of a worker that cannot start are taken by the others.
    thread: OnceLock<Thread>,
    sleeps: AtomicBool,
}

impl Pool {
    pub fn new(threads: usize) -> Pool {
        Pool { threads: threads.clamp(1, MOST_THREADS), shared: OnceLock::new() }
    }

    /// The caller and the workers.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Whether a job of this much work is offered to the workers.
    pub fn shares(&self, work: usize) -> bool {
        self.threads > 1 && work >= WORTH_SHARING
    }

    /// Calls `run` once for each number below `tasks`. `work` is their total, in multiplications.
    #[inline]
    pub fn for_each(&self, tasks: usize, work: usize, run: impl Fn(usize) + Sync) {
        match tasks > 1 && self.shares(work) {
            true => self.share(&Job { tasks, run: &run }, work),
            false => (0..tasks).for_each(run),
        }
    }

    fn share(&self, job: &Job<'_>, work: usize) {
        // Each helper must have enough to do to repay its coming.
        let wanted = (job.tasks - 1).min(work / WORTH_SHARING);
        if rehearsal::is_rehearsal() {
            return rehearsal::record(job, self.threads.min(wanted + 1));
        }
        let shared = &**self.shared.get_or_init(|| Shared::start(self.threads));
        let take = |places: u64| Some(places | places.wrapping_add(1));
        let others = shared.places.fetch_update(Acquire, Relaxed, take).unwrap_or(u64::MAX);
        let place = Place(shared, others.trailing_ones());
        if others != 0 {
            shared.note_callers(others.count_ones() as usize + 1);
        }
        let helpers = shared.active_workers().min(wanted);
        match shared.gates.get(place.1 as usize).filter(|_| helpers > 0) {
            Some(gate) => {
                gate.run(job, helpers, || shared.wake(1)).unwrap_or_else(|it| resume_unwind(it));
            }
            None => (0..job.tasks).for_each(job.run),
        }
    }
}

/// A caller's bit, which it gives back.
struct Place<'a>(&'a Shared, u32);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.places.fetch_and(!1u64.unbounded_shl(self.1), Release);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.get() {
            shared.stopped.store(true, SeqCst);
            shared.workers.iter().filter_map(|slot| slot.thread.get()).for_each(Thread::unpark);
        }
    }
}

impl Shared {
    fn start(threads: usize) -> Arc<Shared> {
        let shared = Arc::new(Shared {
            places: CachePadded::default(),
            // With more callers than this, no worker is left.
            gates: (0..PLACES.min(threads - 1)).map(|_| Gate::new(threads)).collect(),
            crowd: CachePadded::default(),
            born: Instant::now(),
            workers: (0..threads).map(|_| CachePadded::default()).collect(),
            stopped: AtomicBool::new(false),
        });
        for (at, slot) in shared.workers.iter().enumerate().skip(1) {
            let (own, name) = (shared.clone(), format!("zmlc-kernel-{at}"));
            if let Ok(handle) = thread::Builder::new().name(name).spawn(move || own.serve(at)) {
                slot.thread.get_or_init(|| handle.thread().clone());
            }
        }
        shared
    }

    fn now(&self) -> u64 {
        self.born.elapsed().as_micros() as u64
    }

    fn note_callers(&self, count: usize) {
        if count >= self.callers() {
            self.crowd.store((self.now() + MEMORY) << 8 | count as u64, SeqCst);
        }
    }

    /// The most that were in jobs at once, lately.
    #[inline]
    fn callers(&self) -> usize {
        match self.crowd.load(SeqCst) {
            0 => 1,
            crowd if crowd >> 8 > self.now() => crowd as u8 as usize,
            crowd => self
                .crowd
                .compare_exchange(crowd, 0, Relaxed, Relaxed)
                .map_or_else(|new| new as u8 as usize, |_| 1)
                .max(1),
        }
    }

    /// How many workers have a core.
    fn active_workers(&self) -> usize {
        self.workers.len().saturating_sub(self.callers())
    }

    fn wake(&self, slot: usize) {
        let slot = &self.workers[slot];
        if slot.sleeps.load(SeqCst) {
            slot.thread.get().into_iter().for_each(Thread::unpark);
        }
    }

    fn serve(&self, slot: usize) {
        let (mut served, mut prefetcher) = (vec![0; self.gates.len()], Prefetcher::default());
        while !self.stopped.load(SeqCst) {
            // A gate with a job that it has not seen, or `Err` if it has no core. Workers start at different gates.
            let look = || {
                let callers = self.callers();
                let gates = callers.min(served.len());
                let mut all = (0..gates).map(|at| if gates > 1 { (at + slot) % gates } else { 0 });
                match slot + callers > self.workers.len() {
                    true => Err(()),
                    false => Ok(all.find(|&at| self.gates[at].serial() != served[at])),
                }
            };
            while look() == Ok(None) && prefetcher.fetch() {}
            spin_until(|| look() != Ok(None));
            let Ok(Some(at)) = look() else {
                self.workers[slot].sleeps.store(true, SeqCst);
                if !matches!(look(), Ok(Some(_))) {
                    thread::park();
                }
                self.workers[slot].sleeps.store(false, SeqCst);
                continue;
            };
            served[at] = self.gates[at].help(slot, |helpers, work| {
                // Each wakes two more, so a caller pays for one and all are up soon.
                let needed = self.active_workers().min(helpers * self.callers());
                (2 * slot..=needed.min(2 * slot + 1)).for_each(|next| self.wake(next));
                prefetcher.follow(work);
            });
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
    use std::{
        panic::{AssertUnwindSafe, catch_unwind},
        sync::Barrier,
    };

    use super::*;

    /// Runs two tasks that can only finish together, so a worker must take one.
    fn meet(pool: &Pool, then: impl Fn() + Sync) {
        let barrier = Barrier::new(2);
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
    fn sleeping_workers_wake_each_other() {
        let (pool, barrier) = (Pool::new(64), Barrier::new(64));
        for _ in 0..3 {
            pool.for_each(64, usize::MAX, |_| _ = barrier.wait());
            thread::sleep(PATIENCE * 40);
        }
    }

    #[test]
    fn the_jobs_of_two_callers_both_get_workers() {
        let (pool, done) = (Pool::new(6), [const { AtomicBool::new(false) }; 2]);
        let call = |own: usize| {
            // The first job stays open until the second has been helped.
            pool.for_each(2, usize::MAX, |_| match on_worker() {
                true => done[own].store(true, SeqCst),
                false if own == 0 => (0..2).for_each(|it| {
                    while !done[it].load(SeqCst) {
                        thread::yield_now()
                    }
                }),
                false => thread::sleep(PATIENCE),
            });
        };
        thread::scope(|scope| {
            scope.spawn(|| call(0));
            while !done[0].load(SeqCst) {
                thread::yield_now();
            }
            let is_helped = (0..20_000).any(|_| (call(1), done[1].load(SeqCst)).1);
            done[1].store(true, SeqCst);
            assert!(is_helped);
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
            eventually(&|| pool.shared.get().unwrap().workers[1].sleeps.load(SeqCst));
        }
        let shared = Arc::downgrade(pool.shared.get().unwrap());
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
