//! Where one caller offers its job to the workers.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicPtr, AtomicU64, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, SeqCst},
        },
    },
};

use crossbeam_utils::CachePadded;

use super::spin_until;

// Its state: the workers inside the job, the most that it has tasks for, three flags, and its serial number.
pub(super) const MOST_THREADS: usize = 0xfff;
const INSIDE: u64 = MOST_THREADS as u64;
const WANTED: u64 = 1 << 12;
const OPEN: u64 = 1 << 24;
const CALLER_SLEEPS: u64 = 1 << 25;
const PANICKED: u64 = 1 << 26;
const SERIAL: u64 = 1 << 27;

pub(super) type Panic = Box<dyn Any + Send>;

pub(super) struct Job<'a> {
    pub tasks: usize,
    pub run: &'a (dyn Fn(usize) + Sync),
}

pub(super) struct Gate {
    /// The state, and the job, which is valid while the gate is open or a worker is inside.
    door: CachePadded<(AtomicU64, AtomicPtr<Job<'static>>)>,
    /// The next task of each thread's own run of them. Others take from it once theirs is done.
    cursors: Box<[CachePadded<AtomicUsize>]>,
    /// A worker's panic. The lock also serves `emptied`.
    panic: Mutex<Option<Panic>>,
    emptied: Condvar,
}

impl Gate {
    pub fn new(threads: usize) -> Gate {
        let cursors = (0..threads).map(|_| CachePadded::default()).collect();
        Gate {
            door: CachePadded::default(),
            cursors,
            panic: Mutex::default(),
            emptied: Condvar::new(),
        }
    }

    /// Runs a job with up to so many `helpers`, once `announce` has been called. Only one thread may at a time.
    pub fn run(&self, job: &Job<'_>, helpers: usize, announce: impl FnOnce()) -> Result<(), Panic> {
        let ((state, offered), runs) = (&*self.door, helpers + 1);
        for (run, cursor) in self.cursors[..runs].iter().enumerate() {
            cursor.store(first_task(job, runs, run), Relaxed);
        }
        offered.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        let serial = (state.load(Relaxed) & !(SERIAL - 1)).wrapping_add(SERIAL);
        state.store(serial | OPEN | (helpers as u64 * WANTED), SeqCst);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            announce();
            self.work(job, runs, 0);
        }));
        self.close();
        match state.load(Relaxed) & PANICKED {
            0 => outcome,
            _ => self.lock().take().map_or(outcome, Err),
        }
    }

    /// The serial number of its latest job.
    #[inline]
    pub fn serial(&self) -> u64 {
        self.door.0.load(SeqCst) / SERIAL
    }

    /// Takes tasks of the latest job, if that is open and has room, within `around`. That is told how many helpers the job
    /// has tasks for. Gives the job's serial number.
    pub fn help(&self, slot: usize, around: impl FnOnce(usize, &dyn Fn())) -> u64 {
        let (state, offered) = &*self.door;
        let wanted = |state: u64| (state / WANTED) & INSIDE;
        let admits = |now: u64| (now & OPEN != 0 && now & INSIDE < wanted(now)).then_some(now + 1);
        let entered = match state.fetch_update(Acquire, Relaxed, admits) {
            Ok(entered) => entered,
            Err(closed) => return closed / SERIAL,
        };
        // SAFETY: the job was stored before the gate opened, and its caller stays in `close` until we leave.
        let (job, helpers) = (unsafe { &*offered.load(Relaxed) }, wanted(entered) as usize);
        let work = || self.work(job, helpers + 1, 1 + (slot - 1) % helpers);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| around(helpers, &work))) {
            *self.lock() = Some(panic);
            state.fetch_or(PANICKED, Relaxed);
        }
        if state.fetch_sub(1, AcqRel) & CALLER_SLEEPS != 0 {
            drop(self.lock());
            self.emptied.notify_one();
        }
        entered / SERIAL
    }

    /// Neighbouring tasks read neighbouring memory, so each thread keeps to its own run while it lasts.
    fn work(&self, job: &Job<'_>, runs: usize, own: usize) {
        for run in (own..runs).chain(0..own) {
            let (cursor, end) = (&self.cursors[run], first_task(job, runs, run + 1));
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
        let state = &self.door.0;
        let empty = || state.load(Acquire) & INSIDE == 0;
        if state.fetch_and(!OPEN, AcqRel) & INSIDE == 0 || spin_until(empty) {
            return;
        }
        // A worker has probably lost its core. Sleeping gives it this one.
        let guard = self.lock();
        state.fetch_or(CALLER_SLEEPS, AcqRel);
        drop(self.emptied.wait_while(guard, |_| !empty()));
    }

    fn lock(&self) -> MutexGuard<'_, Option<Panic>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn first_task(job: &Job<'_>, runs: usize, run: usize) -> usize {
    (job.tasks * run).div_ceil(runs)
}
