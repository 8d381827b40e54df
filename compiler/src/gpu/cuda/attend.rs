//! The kernels for a decoder's attention of a few tokens, over only the cells that they see.
//!
//! A block has one head of one token, and one part of its cells. Within it, a team of lanes has one cell at a time.

use std::f32::consts::LOG2_E;

use zmlc_kernel_abi::{Float, RopeLayout, StepLayout};

use super::{
    parts::{self, LEAST, joined, mean},
    project::sigmoid,
    ptx::{self, Address, Global, Int, Kernel, LANES, Real, Shared},
};

/// The features of a cell that one lane has.
pub(super) const FEATURES: usize = 8;
/// The cells that a team loads at once.
const CELLS: usize = 4;
const WARPS: usize = 16;
/// About as many blocks as keep a large GPU busy.
const BUSY: usize = 128;

/// A rotation, and the rows in its table.
pub(super) type Rope = (RopeLayout, usize);

/// It takes each token's position and any rows of pages, the queries, any new keys and values, and the two caches.
/// What rotates is followed by its cosines and sines.
///
/// It gives the result or, if there are several [parts](Self::parts), what [`join`](Self::join) takes. Then the caches, if it writes them.
pub(super) struct Attend {
    pub layout: StepLayout,
    pub cache: Float,
    pub scale: f32,
    pub cap: Option<f32>,
    pub window: usize,
    /// The pages in a token's row.
    pub pages_per_row: usize,
    pub rope: Option<Rope>,
    /// If it also stores the one token's keys and values, the keys' rotation.
    pub stores: Option<Option<Rope>>,
}

/// Rows of features, and how they turn.
struct Rows(Global, Option<(Rope, [Global; 2])>);

impl Rows {
    fn parameters(rope: Option<Rope>) -> Rows {
        Rows(Global::parameter(), rope.map(|it| (it, [(); 2].map(|()| Global::parameter()))))
    }

    fn get(&self, row: Int, feature: Int, width: usize) -> Real {
        let own = |feature: Int| self.0.at(row, 4 * width).at(feature, 4).real(Float::F32);
        let Some(((RopeLayout { pairs, interleaved, run, .. }, rows), tables)) = self.1 else {
            return own(feature);
        };
        let turning = feature.min(2 * pairs - 1);
        let (pair, is_first, other) = match interleaved {
            true => (turning >> 1, (turning & 1).lt(1), turning ^ 1),
            false => (turning % pairs, turning.lt(pairs), (turning + pairs) % (2 * pairs)),
        };
        let [cos, sin] =
            tables.map(|it| it.at(row / run % rows * pairs + pair, 4).real(Float::F32));
        let (x, crossed) = (own(feature), own(other) * sin);
        feature.lt(2 * pairs).select(x.times_plus(cos, is_first.select(crossed * -1.0, crossed)), x)
    }
}

impl Attend {
    /// The lanes in a team.
    fn team(&self) -> usize {
        (self.layout.width / FEATURES).next_power_of_two()
    }

    /// The positions that a sequence can have.
    fn reach(&self) -> usize {
        self.layout.page.map_or(self.layout.cells, |page| page * self.pages_per_row)
    }

    fn rows(&self) -> usize {
        self.layout.tokens * self.layout.heads[0]
    }

    /// How many blocks share the cells of one head.
    pub fn parts(&self) -> usize {
        let turn = WARPS * LANES / self.team() * CELLS;
        (BUSY / self.rows()).min(self.reach().min(self.window).div_ceil(2 * turn)).clamp(1, 16)
    }

    pub fn kernel(&self) -> Kernel {
        let StepLayout { heads: [heads, key_heads], width, cells, page, .. } = self.layout;
        let (parts, bytes) = (self.parts(), width * self.cache.size());
        let room = 4 * (width + WARPS * (width + 2));
        Kernel::new("zmlc_attend", [self.rows() * parts, WARPS * LANES], room, |shared| {
            let (positions, pages) =
                (Global::parameter(), page.map(|it| (it, Global::parameter())));
            let queries = Rows::parameters(self.rope);
            let new = self.stores.map(|rope| [rope, None].map(Rows::parameters));
            let (caches, output) = ([(); 2].map(|()| Global::parameter()), Global::parameter());
            let caches =
                new.as_ref().map_or(caches, |_| caches.map(|_| Global::parameter().changing()));

            let (row, part) = (Int::block() / parts, Int::block() % parts);
            let (token, key_head) = (row / heads, row % heads / (heads / key_heads));
            let caches = caches.map(|it| it.at(key_head * cells, bytes));
            let (position, feature) =
                (positions.at(token, 4).words::<1>()[0], Int::thread().min(width - 1));
            let is_own = Some(Int::thread().lt(width));
            let query = queries.get(row, feature, width)
                * self.scale
                * self.cap.map_or(LOG2_E, |it| 2.0 / it);
            shared.at(feature, 4).store(is_own, &[query.0]);
            let cell = |position: Int| {
                pages.map_or(position, |(page, rows)| {
                    let [number] = rows.at(token * self.pages_per_row + position / page, 4).words();
                    number.max(0).min(cells / page - 1) * page + position % page
                })
            };
            // A paged step's padding has no position, and is not stored.
            let stores = if page.is_some() {
                is_own.map(|it| it.and(Int::from(0).lt(position + 1)))
            } else {
                is_own
            };
            // Every block that reads these caches writes the same bits, and so waits for no other.
            for (rows, cache) in new.iter().flatten().zip(caches) {
                let place = cache
                    .at(cell(position.max(0).min(self.reach() - 1)), bytes)
                    .at(feature, self.cache.size());
                place.store_real(stores, rows.get(key_head, feature, width), self.cache);
            }
            ptx::sync_block();

            let seen =
                [(position.max(0) - (self.window - 1)).max(0), position.min(self.reach() - 1) + 1];
            let sums = self.scan(shared, caches, seen, part, cell);
            self.finish(
                shared.plus(4 * width),
                sums,
                output.at(Int::block(), self.output_row() * 4),
            );
        })
    }

    /// The floats that a block gives. A part's sums are followed by their largest score and their total weight.
    pub fn output_row(&self) -> usize {
        self.layout.width + if self.parts() > 1 { 2 } else { 0 }
    }

    /// Over the team's share of the positions `first..end`.
    fn scan(
        &self,
        query: Shared,
        caches: [Global; 2],
        [first, end]: [Int; 2],
        part: Int,
        cell: impl Fn(Int) -> Int,
    ) -> Sums {
        let (width, team, size) = (self.layout.width, self.team(), self.cache.size());
        let (member, teams) = (Int::thread() % team, WARPS * LANES / team);
        // A width that is no power of two leaves lanes over. They repeat the last, with no query.
        let feature = (member * FEATURES).min(width - FEATURES);
        let is_needed = member.lt(width / FEATURES);
        let query = [0, 16].map(|at| query.at(feature, 4).plus(at).reals::<4>()).concat();
        let query = Vec::from_iter(query.into_iter().map(|it| is_needed.select(it, 0.0)));
        let sums = Sums {
            best: Real::variable(LEAST),
            weight: Real::variable(0.0),
            values: [0.0; FEATURES].map(Real::variable),
        };
        let stride = teams * self.parts();
        ptx::repeat(first + part * teams, end, CELLS * stride, |start| {
            let positions: [Int; CELLS] =
                std::array::from_fn(|at| start + Int::thread() / team + at * stride);
            let cells = positions.map(|it| cell(it.min(end - 1)));
            let [keys, values] = caches.map(|cache| {
                cells.map(|cell| {
                    let place = cache.at(cell, width * size).at(feature, size);
                    let words = (0..size / 2).flat_map(|at| place.plus(16 * at).words::<4>());
                    Vec::from_iter(words)
                })
            });
            let widened =
                |words: &[Int]| Vec::from_iter(words.iter().flat_map(|it| it.widened(self.cache)));
            let scores: [Real; CELLS] = std::array::from_fn(|at| {
                let terms = widened(&keys[at]).into_iter().zip(&query);
                let own =
                    terms.fold(Real::from(0.0), |sum, (key, &query)| key.times_plus(query, sum));
                let score = own.across(1..team, |a, b| a + b);
                let capped = |cap: f32| sigmoid(score).times_plus(2.0, -1.0) * (cap * LOG2_E);
                positions[at].lt(end).select(self.cap.map_or(score, capped), f32::NEG_INFINITY)
            });
            let best = scores.into_iter().fold(sums.best, Real::max);
            let mut next = sums.relative_to(best);
            for (score, values) in scores.into_iter().zip(&values) {
                let weight = (score - best).exp2();
                next.weight = next.weight + weight;
                let pairs = next.values.iter_mut().zip(widened(values));
                pairs.for_each(|(sum, value)| *sum = value.times_plus(weight, *sum));
            }
            sums.all().zip(next.all()).for_each(|(old, new)| old.set(new));
        });
        sums
    }

    /// Adds up the teams' sums, first within each warp.
    fn finish(&self, room: Shared, sums: Sums, output: Global) {
        let (width, team) = (self.layout.width, self.team());
        let (warp, lane) = (Int::thread() / LANES, Int::thread() % LANES);
        let (bests, weights, values) = (room, room.plus(4 * WARPS), room.plus(8 * WARPS));
        let best = sums.best.across(team..LANES, Real::max);
        let (sums, add) =
            (sums.relative_to(best), |it: Real| it.across(team..LANES, |a, b| a + b).0);
        bests.at(warp, 4).store(Some(lane.lt(1)), &[best.0]);
        weights.at(warp, 4).store(Some(lane.lt(1)), &[add(sums.weight)]);
        for (at, four) in sums.values.map(add).chunks(4).enumerate() {
            let place = values.at(warp * width + lane * FEATURES, 4).plus(16 * at);
            place.store(Some(lane.lt(width / FEATURES)), four);
        }
        ptx::sync_block();

        (warp * LANES).lt(width).then(|| {
            let (feature, is_own) = (Int::thread().min(width - 1), Some(Int::thread().lt(width)));
            let own = values.at(feature, 4);
            let parts = (0..WARPS).map(|at| {
                [bests.plus(4 * at), weights.plus(4 * at), own.plus(4 * width * at)]
                    .map(|it| it.real(Float::F32))
            });
            let [best, weight, value] = joined(parts.collect(), 1.0);
            if self.parts() == 1 {
                return output.at(feature, 4).store(is_own, &[mean(value, weight).0]);
            }
            output.at(feature, 4).store(is_own, &[value.0]);
            output.plus(4 * width).store(Some(Int::thread().lt(1)), &[best.0, weight.0]);
        });
    }

    /// The kernel that makes the result of the parts.
    pub fn join(&self) -> Kernel {
        parts::join([self.rows(), self.parts(), self.layout.width], 1.0, Float::F32)
    }
}

/// Of values times weights, and of the weights, which are 2 to the power of a score less the best.
#[derive(Clone, Copy)]
struct Sums {
    best: Real,
    weight: Real,
    values: [Real; FEATURES],
}

impl Sums {
    fn relative_to(self, best: Real) -> Sums {
        let factor = (self.best - best).exp2();
        Sums { best, weight: self.weight * factor, values: self.values.map(|it| it * factor) }
    }

    fn all(self) -> impl Iterator<Item = Real> {
        [self.best, self.weight].into_iter().chain(self.values)
    }
}
