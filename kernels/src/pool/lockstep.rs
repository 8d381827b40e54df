//! Many short steps in one job. Offering a job takes several trips between cores, and a step takes one.

use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};

use crossbeam_utils::CachePadded;

use super::{Pool, rehearsal::is_rehearsal, spin_until};

/// The steps in one job. Between jobs, a worker can stand down for another caller.
const STEPS: usize = 32;
/// Below this many multiplications in a thread's part of a step, sharing it costs more than it saves.
const WORTH_SHARING: usize = 1 << 15;

/// Twice the steps that a run has finished, and one more while somebody works on the next.
type Progress = CachePadded<AtomicUsize>;

/// Lets the other threads go on if a step panics.
struct Claim<'a>(&'a AtomicUsize, usize);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.store(self.1, Release);
    }
}

impl Pool {
    /// Calls `run` with each step and each of some parts of `units`, and begins no step until the last is done.
    /// `work` is that of one step. A thread keeps to the same units, but takes any that nobody has come for.
    pub fn in_lockstep(
        &self,
        [steps, units]: [usize; 2],
        work: usize,
        run: impl Fn(usize, std::ops::Range<usize>) + Sync,
    ) {
        let runs = self.threads.min(units).min(work / WORTH_SHARING).max(1);
        let part = |at: usize| units * at / runs..units * (at + 1) / runs;
        if is_rehearsal() {
            return (0..steps)
                .for_each(|step| self.for_each(runs, usize::MAX, |at| run(step, part(at))));
        }
        let progress = Vec::from_iter((0..runs).map(|_| Progress::default()));
        for first in (0..steps).step_by(STEPS) {
            self.for_each(runs, work.saturating_mul(STEPS), |own| {
                for step in first..steps.min(first + STEPS) {
                    let all = (own..runs).chain(0..own);
                    for (at, state) in all.clone().map(|at| (at, &progress[at])) {
                        if state.load(Relaxed) == 2 * step
                            && state
                                .compare_exchange(2 * step, 2 * step + 1, Acquire, Relaxed)
                                .is_ok()
                        {
                            let _claim = Claim(state, 2 * step + 2);
                            run(step, part(at));
                        }
                    }
                    for at in all {
                        while !spin_until(|| progress[at].load(Acquire) >= 2 * step + 2) {}
                    }
                }
            });
        }
    }
}

#[test]
fn every_unit_of_a_step_is_done_once_before_the_next_step() {
    for (threads, units) in [(1, 3), (2, 2), (3, 7), (8, 5)] {
        let done = Vec::from_iter((0..units).map(|_| AtomicUsize::new(0)));
        Pool::new(threads).in_lockstep([200, units], usize::MAX, |step, own| {
            assert!(done.iter().all(|it| (step..=step + 1).contains(&it.load(Relaxed))));
            own.for_each(|unit| assert_eq!(done[unit].fetch_add(1, Relaxed), step));
        });
        assert!(done.iter().all(|it| it.load(Relaxed) == 200));
    }
}
