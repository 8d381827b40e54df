//! A pass in matrix registers. They take whole blocks of terms, and vectors do the rest.

use super::tile::{Pass, Place, Run, Start};
use crate::{
    scratch::{Scratch, Use},
    simd::{
        Simd,
        amx::{Amx, Blocks, SIDE, Words},
        prefetch_far, vectorized,
    },
};

/// The rows whose sums are made at once.
const ROWS: usize = 2 * SIDE;

impl Pass<'_> {
    /// Leaves the start and the sums of each run's whole blocks in the output, and gives the terms that are left.
    ///
    /// # Safety
    /// As for [`run`](Self::run), whose checks must have passed. Its values must be adjacent pairs.
    pub(super) unsafe fn sum_blocks<S: Simd>(&self, s: S, amx: Amx, places: &[Place]) -> Vec<Run> {
        let whole = |run: &Run| run.len / SIDE * SIDE;
        let pitch = self.runs.iter().map(whole).fold(0, usize::max) | SIDE;
        let (mut scratch, open) = (Scratch::take(Use::Panel), amx.open());
        let [copies, sums] = scratch.floats([ROWS * pitch, ROWS * S::PANEL]);
        let share = self.next.len().div_ceil(places.len().div_ceil(ROWS)).max(1);
        let mut fetched = self.next.chunks(share);
        for places in places.chunks(ROWS) {
            let next = fetched.next().unwrap_or_default();
            next.iter().step_by(16).for_each(|it| prefetch_far(std::ptr::from_ref(it).addr()));
            let apart = places.get(1).and_then(|second| second[0].checked_sub(places[0][0]));
            let apart = apart.filter(|&apart| {
                places.len().is_multiple_of(SIDE)
                    && places.windows(2).all(|two| two[0][0] + apart == two[1][0])
            });
            for (index, run) in self.runs.iter().filter(|it| it.len >= SIDE).enumerate() {
                let (input, len) = (&self.input[run.input..], whole(run));
                let left = match apart {
                    Some(apart) => (input[places[0][0]..].as_ptr().cast(), apart),
                    // The rows past the last keep what they had, and their sums are not read.
                    None => vectorized!(s, {
                        for (place, row) in places.iter().zip(copies.chunks_exact_mut(pitch)) {
                            let blocks = input[place[0]..][..len].as_chunks::<SIDE>().0;
                            row.as_chunks_mut()
                                .0
                                .iter_mut()
                                .zip(blocks)
                                .for_each(|(to, from)| *to = *from);
                        }
                        (copies.as_ptr().cast(), pitch)
                    }),
                };
                let blocks = Blocks {
                    words: Words::Pairs,
                    left,
                    right: (self.panel[run.line * self.stride..].as_ptr().cast(), self.stride),
                    sums: (sums.as_mut_ptr().cast(), S::PANEL),
                    sizes: [places.len(), self.columns, len].map(|it| it.div_ceil(SIDE)),
                    resumes: index > 0,
                };
                // SAFETY: the run was checked, a vector is as wide as a block, and the scratch memory holds any rows.
                unsafe { open.multiply(&blocks) };
            }
            // SAFETY: the caller's promise.
            vectorized!(s, unsafe {
                for (place, sums) in places.iter().zip(sums.chunks_exact(S::PANEL)) {
                    for at in (0..self.columns).step_by(S::LANES) {
                        let (to, count) =
                            (self.out.start().add(place[1] + self.column + at), self.columns - at);
                        let start = match self.start {
                            Start::Zero => s.zero(),
                            Start::Bias(bias) => s.read(&bias[at..]),
                            Start::Resume => s.load_some(to, count),
                        };
                        s.store_some(to, count, s.add(start, s.read(&sums[at..])));
                    }
                }
            });
        }
        let rest = |run: &Run| Run {
            input: run.input + whole(run),
            line: run.line + whole(run),
            len: run.len % SIDE,
        };
        self.runs.iter().map(rest).filter(|run| run.len > 0).collect()
    }
}
