//! Fetching the next job's weights while there is nothing else to do.
//!
//! Decoding is bound by memory, which idles between jobs. But a model runs the same jobs in the same
//! order for every token. So a worker notes what it reads first in each job, and when it has finished
//! one, it prefetches what followed that one last time. A wrong guess only wastes the fetch.

use std::{cell::RefCell, collections::HashMap, ops::Range};

use crate::simd::prefetch_far;

/// The bytes of each job that are noted: part of a second-level cache.
const BUDGET: usize = 256 << 10;
/// The jobs that are remembered. Far more than a model has, and a bound on the memory.
const JOBS: usize = 4096;
/// The cache lines to ask for between two looks at the gate.
const STEP: usize = 16;

thread_local! {
    /// The room that is left in the budget, and the addresses so far. A thread that is no worker has no room.
    static TRAIL: RefCell<(usize, Vec<Range<usize>>)> = const { RefCell::new((0, Vec::new())) };
}

/// Says that this task is about to read `weights`.
#[inline]
pub(crate) fn note<T>(weights: &[T]) {
    // In an `atexit` handler, the thread's storage is gone.
    let _ = TRAIL.try_with(|cell| {
        let (room, trail) = &mut *cell.borrow_mut();
        if *room > 0 {
            let (start, len) = (weights.as_ptr().addr(), size_of_val(weights).min(*room));
            trail.push(start..start + len);
            *room -= len;
        }
    });
}

/// One worker's memory of what follows what.
#[derive(Default)]
pub(crate) struct Prefetcher {
    /// For each job, the trail of the one after it. A job is known by the first address that it read.
    successors: HashMap<usize, Vec<Range<usize>>>,
    previous: usize,
    /// What is still to be fetched, last first.
    pending: Vec<Range<usize>>,
}

impl Prefetcher {
    /// Runs a job, noting what it reads.
    pub fn follow<R>(&mut self, job: impl FnOnce() -> R) -> R {
        TRAIL.with_borrow_mut(|(room, trail)| {
            *room = BUDGET;
            trail.clear();
        });
        job()
    }

    /// Learns from the job that [`follow`](Self::follow) ran, and plans for the next.
    pub fn plan(&mut self) {
        TRAIL.with_borrow(|(_, trail)| {
            let Some(first) = trail.first() else { return };
            if self.successors.len() >= JOBS {
                self.successors.clear();
            }
            self.successors.entry(self.previous).or_default().clone_from(trail);
            self.previous = first.start;
            self.pending.clear();
            self.pending
                .extend(self.successors.get(&first.start).into_iter().flatten().rev().cloned());
        });
    }

    /// Fetches a little more. False once there is nothing left.
    pub fn fetch(&mut self) -> bool {
        let Some(range) = self.pending.last_mut() else { return false };
        let end = range.end.min(range.start + 64 * STEP);
        (range.start..end).step_by(64).for_each(prefetch_far);
        range.start = end;
        if end == range.end {
            self.pending.pop();
        }
        true
    }
}

#[test]
fn what_followed_a_job_is_fetched_after_it() {
    let (mut prefetcher, weights) =
        (Prefetcher::default(), [vec![0u8; 100], vec![0u8; 2 * BUDGET]]);
    let mut planned_after = |job: usize| {
        prefetcher.follow(|| note(&weights[job]));
        prefetcher.plan();
        let planned = prefetcher.pending.iter().map(|range| (range.start, range.len())).collect();
        while prefetcher.fetch() {}
        planned
    };
    let plans: [Vec<_>; 4] = [0, 1, 0, 1].map(&mut planned_after);
    let [small, large] = weights.each_ref().map(|weights| weights.as_ptr().addr());
    assert_eq!(plans, [vec![], vec![], vec![(large, BUDGET)], vec![(small, 100)]]);
}
