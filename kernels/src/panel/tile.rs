//! The inner loop of every float product: a few rows times one panel, held in registers.
//!
//! The lanes of a vector are the panel's columns. Each value of a row is broadcast from where it
//! lies, so rows can be tokens, the windows of an image, or keys.

use crate::{
    Out,
    activation::clamp,
    simd::{Simd, amx::SIDE, prefetch_far, vectorized},
};

/// The most rows in a tile.
pub(crate) const ROWS: usize = 6;

/// Where a row starts in the input, and in the output.
pub(crate) type Place = [usize; 2];

/// What is done with some rows once they are summed.
pub(crate) type Then<'a> = &'a dyn Fn(&[Place]);

/// A stretch of a sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Run {
    /// From the start of a row.
    pub input: usize,
    /// The panel's first line.
    pub line: usize,
    pub len: usize,
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What an earlier pass left in the output.
    Resume,
}

/// Rows times some lines of a panel.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub input: &'a [f32],
    /// From one value of a row to the next.
    pub step: usize,
    pub runs: &'a [Run],
    /// Its lines hold whole vectors.
    pub panel: &'a [f32],
    /// From one line to the next.
    pub stride: usize,
    /// Whether each value of the input and of the panel is a pair of bf16.
    pub is_paired: bool,
    /// At most [`Simd::PANEL`].
    pub columns: usize,
    pub out: &'a Out<'a>,
    /// Where the first column is, from the start of a row of the output.
    pub column: usize,
    pub start: Start<'a>,
    /// Added at the end. It is laid out as the output is.
    pub residual: Option<&'a [f32]>,
    /// Applied after that.
    pub limits: Option<[f32; 2]>,
    /// What the next pass will read, to be fetched meanwhile.
    pub next: &'a [f32],
}

impl<'a> Pass<'a> {
    /// A plain product of adjacent values.
    pub fn new(
        (input, runs): (&'a [f32], &'a [Run]),
        (panel, stride): (&'a [f32], usize),
        (out, columns): (&'a Out<'a>, usize),
    ) -> Pass<'a> {
        let (start, residual, limits, next) = (Start::Zero, None, None, &[][..]);
        Pass {
            input,
            step: 1,
            runs,
            panel,
            stride,
            is_paired: false,
            columns,
            out,
            column: 0,
            start,
            residual,
            limits,
            next,
        }
    }

    /// Computes the rows at `places`, and gives `then` each few as they are done.
    ///
    /// # Safety
    /// Nothing else may use these columns of those rows of the output meanwhile. To resume, they must
    /// have been written.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(&self, s: S, places: &[Place], then: Option<Then<'_>>) {
        if places.is_empty() {
            return;
        }
        let vectors = self.columns.div_ceil(S::LANES);
        let (mut reach, mut lines) = (0, 0);
        for run in self.runs.iter().filter(|run| run.len > 0) {
            let last = (run.line + run.len - 1) * self.stride + vectors * S::LANES;
            assert!(last <= self.panel.len());
            reach = reach.max(run.input + (run.len - 1) * self.step + 1);
            lines += run.len;
        }
        assert!(!self.is_paired || s.multiplies_pairs());
        assert!((1..=S::PANEL).contains(&self.columns));
        assert!(self.residual.is_none_or(|residual| residual.len() == self.out.len()));
        assert!(!matches!(self.start, Start::Bias(bias) if bias.len() < self.columns));
        let [from, to] = vectorized!(s, {
            let mut last = [0; 2];
            for place in places {
                last = [last[0].max(place[0]), last[1].max(place[1])];
            }
            last
        });
        assert!(from + reach <= self.input.len());
        assert!(to + self.column + self.columns <= self.out.len());

        // The choice must not depend on the rows, which depend on the threads.
        let (runs, rest);
        let has_blocks = || self.step == 1 && self.runs.iter().any(|run| run.len >= SIDE);
        let pass = match self.is_paired.then(|| s.amx()).flatten().filter(|_| has_blocks()) {
            Some(amx) => {
                // SAFETY: the caller's promise, and all sizes were checked above.
                runs = unsafe { self.sum_blocks(s, amx, places) };
                lines = runs.iter().map(|run| run.len).sum();
                if lines == 0 && self.residual.is_none() && self.limits.is_none() {
                    return then.into_iter().for_each(|then| then(places));
                }
                rest = Pass { runs: &runs, start: Start::Resume, next: &[], ..*self };
                &rest
            }
            None => self,
        };

        // Tiles of nearly equal height, since a short one cannot keep the multipliers busy.
        let tiles = places.len().div_ceil(ROWS) as u32;
        let height = (places.len() as u32).div_ceil(tiles) as usize;
        let shorter = height * tiles as usize - places.len();
        let (tall, short) = places.split_at(places.len() - shorter * (height - 1));
        let share =
            (size_of_val(pass.next) as u32).div_ceil((tiles * lines as u32).max(1)) as usize;
        // Prefetching an address that is not mapped would walk the page tables each time.
        let mut fetch = if pass.next.is_empty() { pass.panel } else { pass.next }.as_ptr().addr();
        for (places, height) in [(tall, height), (short, height - 1)] {
            macro_rules! tiles {
                ($rows:literal) => {
                    match vectors {
                        4 if S::ROOMY => tiles!($rows, 4),
                        3 if S::ROOMY => tiles!($rows, 3),
                        2 => tiles!($rows, 2),
                        _ => tiles!($rows, 1),
                    }
                };
                ($rows:literal, $vectors:literal) => {
                    match S::PAIRS && self.is_paired {
                        true => tiles!($rows, $vectors, true),
                        false => tiles!($rows, $vectors, false),
                    }
                };
                ($rows:literal, $vectors:literal, $paired:literal) => {
                    vectorized!(s, {
                        for rows in places.as_chunks::<$rows>().0 {
                            // SAFETY: the caller's promise, and all sizes were checked above.
                            unsafe {
                                pass.tile::<S, $rows, $vectors, $paired>(s, rows, [fetch, share])
                            };
                            fetch += share * lines;
                            if let Some(then) = then {
                                then(rows);
                            }
                        }
                    })
                };
            }
            match height {
                _ if places.is_empty() => {}
                6 => tiles!(6),
                5 => tiles!(5),
                4 => tiles!(4),
                3 => tiles!(3),
                2 => tiles!(2),
                _ => tiles!(1),
            }
        }
    }

    /// `R` rows by `V` vectors. For each line it prefetches `share` bytes from `fetch` on.
    ///
    /// # Safety
    /// As for [`run`](Self::run), whose checks must have passed.
    #[inline(always)]
    unsafe fn tile<S: Simd, const R: usize, const V: usize, const PAIRED: bool>(
        &self,
        s: S,
        places: &[Place; R],
        [mut fetch, share]: [usize; 2],
    ) {
        let count = |v: usize| if v + 1 < V { S::LANES } else { self.columns - v * S::LANES };
        // SAFETY: the caller's promise keeps every address within its slice.
        unsafe {
            let place = |r: usize, side: usize| places[r][side];
            let at = |r: usize, v: usize| place(r, 1) + self.column + v * S::LANES;
            let (out, mut sums) = (self.out.start(), [[s.zero(); V]; R]);
            match self.start {
                Start::Resume => {
                    for r in 0..R {
                        for v in 0..V {
                            sums[r][v] = s.load_some(out.add(at(r, v)), count(v));
                        }
                    }
                }
                Start::Bias(bias) => {
                    for v in 0..V {
                        let bias = s.load_some(bias.as_ptr().add(v * S::LANES), count(v));
                        for r in 0..R {
                            sums[r][v] = bias;
                        }
                    }
                }
                Start::Zero => {}
            }
            for r in 0..R {
                for v in (0..V).step_by(16 / S::LANES) {
                    s.prefetch(out.add(at(r, v)));
                    if let Some(residual) = self.residual {
                        s.prefetch(residual.as_ptr().add(at(r, v)));
                    }
                }
            }

            let mut rows = [self.input.as_ptr(); R];
            for r in 0..R {
                rows[r] = rows[r].add(place(r, 0));
            }
            let (step, stride, half) = (self.step, self.stride, share / 2);
            for run in self.runs {
                let (mut from, mut line) =
                    (run.input, self.panel.as_ptr().wrapping_add(run.line * stride));
                macro_rules! multiply {
                    ($step:expr) => {
                        let mut weights = [s.zero(); V];
                        for v in 0..V {
                            weights[v] = s.load(line.add(v * S::LANES));
                        }
                        for r in 0..R {
                            let x = s.splat(*rows[r].add(from));
                            for v in 0..V {
                                sums[r][v] = match PAIRED {
                                    true => s.fma_pairs(x, weights[v], sums[r][v]),
                                    false => s.fma(x, weights[v], sums[r][v]),
                                };
                            }
                        }
                        (from, line) = (from + $step, line.wrapping_add(stride));
                    };
                }
                // Two lines to a turn, where one prefetch covers both, leave less beside the multiplications.
                let pairs = if R + 1 >= ROWS && share <= 32 && step == 1 { run.len / 2 } else { 0 };
                for _ in 0..pairs {
                    prefetch_far(fetch);
                    fetch += 2 * share;
                    multiply!(1);
                    multiply!(1);
                }
                for _ in 2 * pairs..run.len {
                    prefetch_far(fetch);
                    if S::ROOMY && V > 2 {
                        prefetch_far(fetch + half);
                    }
                    fetch += share;
                    multiply!(step);
                }
            }

            if let Some(residual) = self.residual {
                for r in 0..R {
                    for v in 0..V {
                        let added = s.load_some(residual.as_ptr().add(at(r, v)), count(v));
                        sums[r][v] = s.add(sums[r][v], added);
                    }
                }
            }
            if let Some(limits) = self.limits {
                for r in 0..R {
                    for v in 0..V {
                        sums[r][v] = clamp(s, sums[r][v], limits);
                    }
                }
            }
            for r in 0..R {
                for v in 0..V {
                    s.store_some(out.add(at(r, v)), count(v), sums[r][v]);
                }
            }
        }
    }
}
