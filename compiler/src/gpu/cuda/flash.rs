//! The kernel for attention on the tensor cores, which stores no scores.
//!
//! A row is one query of one head, and those that share a key head are numbered token by token. A block has a tile of 64 rows of one sequence,
//! 16 for each warp, and goes through a part of their keys in runs. A run's values are fetched while its scores are computed, and then the next run's keys.

use std::{array::from_fn, f32::consts::LOG2_E};

use zmlc_kernel_abi::Float;

use super::{
    parts::{self, LEAST, mean, relative},
    project::sigmoid,
    ptx::{self, Address, Global, Int, Kernel, LANES, Real, Shared, multiply},
};

const WARPS: usize = 4;
pub(super) const TILE: usize = 16 * WARPS;
/// The bytes of one copy, and of a row in the matrices that a warp loads.
pub(super) const CHUNK: usize = 16;
/// The lanes that copy one key.
const COPIERS: usize = 8;
/// About as many blocks as keep a large GPU busy.
const BUSY: usize = 528;
/// A start counts as no further from 0 than this, so that sums of positions fit.
const FARTHEST: usize = 1 << 29;
/// An fp8 number is this many times the f16 that has its bits.
const FP8_FACTOR: f32 = 256.0;

/// It takes the queries, the keys, the values, what [`Order`] needs, the masks, and any sinks.
///
/// It gives the result or, if there are several [parts](Self::parts), what [`join`](Self::join) takes.
#[derive(Clone)]
pub(super) struct Flash {
    /// The batch, the heads and the tokens.
    pub queries: [usize; 3],
    /// The heads and the cells.
    pub keys: [usize; 2],
    /// Of keys and of values.
    pub widths: [usize; 2],
    /// The format of the products. All three operands have it, unless the keys and values are fp8.
    pub float: Float,
    pub is_fp8: bool,
    /// Of the three operands.
    pub places: [Place; 3],
    pub order: Order,
    pub scale: f32,
    pub cap: Option<f32>,
    /// Bools, or floats to add, each with its stride along the batch, the heads, the queries and the keys.
    pub masks: Vec<(Option<Float>, [usize; 4])>,
    /// Whether each head has an f32 score without a value. There are no masks then.
    pub has_sinks: bool,
    pub result: Float,
    pub heads_inside: bool,
}

/// Where an operand's rows are, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub start: usize,
    /// Along the batch, the heads and the positions.
    pub strides: [usize; 3],
}

/// Which keys a query sees.
#[derive(Clone, Copy)]
pub(super) enum Order {
    All,
    /// It takes the position of the first query, for each of the batch.
    Causal {
        window: usize,
    },
    /// It takes each tile's first row, its end, its sequence and what makes positions of its tokens. Then each sequence's row of pages.
    Paged {
        window: usize,
        tiles: usize,
        page: usize,
        row: usize,
    },
}

/// What a block knows of its rows.
struct Tile {
    first: Int,
    end: Int,
    batch: Int,
    /// What is added to a token's number for its position.
    offset: Int,
    pages: Option<Global>,
}

/// One of a lane's two rows.
struct Row {
    number: Int,
    token: Int,
    head: Int,
    best: Real,
    /// The lane's share.
    weight: Real,
}

impl Flash {
    /// Whether the registers hold a warp's queries and sums.
    pub fn fits(&self) -> bool {
        let rows_align = (0..2).all(|side| self.bytes(side).is_multiple_of(CHUNK));
        rows_align && self.widths.iter().all(|&width| width * self.float.size() <= 512)
    }

    fn group(&self) -> usize {
        self.queries[1] / self.keys[0]
    }

    /// Of a key or of a value.
    fn bytes(&self, side: usize) -> usize {
        self.widths[side] * if self.is_fp8 { 1 } else { self.float.size() }
    }

    /// Its pairs of chunks.
    fn steps(&self, side: usize) -> usize {
        self.bytes(side).div_ceil(2 * CHUNK)
    }

    /// Its bytes in shared memory. An odd number of chunks keeps eight rows in different banks.
    fn pitch(&self, side: usize) -> usize {
        (2 * self.steps(side) + 1) * CHUNK
    }

    /// The keys in a run. Wide rows leave room for fewer scores.
    fn run(&self) -> usize {
        let registers = self.widths[0] * self.float.size() / 8 + self.widths[1] / 2;
        match registers + 32 * self.masks.len() {
            ..=128 => 64,
            129..=160 => 32,
            _ => 16,
        }
        .min(1 << (ptx::SHARED / (self.pitch(0) + self.pitch(1))).ilog2())
    }

    fn tiles(&self) -> usize {
        match self.order {
            Order::Paged { tiles, .. } => tiles,
            _ => self.queries[0] * (self.queries[2] * self.group()).div_ceil(TILE),
        }
    }

    /// The positions that a sequence can have, and how many of them a query sees.
    fn reach(&self) -> [usize; 2] {
        match self.order {
            Order::All => [self.keys[1]; 2],
            Order::Causal { window } => [self.keys[1], window.min(FARTHEST)],
            Order::Paged { window, page, row, .. } => [page * row, window.min(FARTHEST)],
        }
    }

    /// How many blocks share the keys of one tile.
    pub fn parts(&self) -> usize {
        let ([reach, window], blocks) = (self.reach(), self.tiles() * self.keys[0]);
        (BUSY / blocks).min(reach.min(window) / 256).clamp(1, 32)
    }

    /// Floats that are added may be so large that they cannot be scaled before the best is taken from them.
    fn unit(&self) -> f32 {
        if self.masks.iter().any(|it| it.0.is_some()) { LOG2_E } else { 1.0 }
    }

    fn stored_factor(&self) -> f32 {
        if self.is_fp8 { FP8_FACTOR } else { 1.0 }
    }

    pub fn join(&self) -> Kernel {
        let rows = self.queries.iter().product();
        parts::join([rows, self.parts(), self.widths[1]], self.unit(), self.result)
    }

    pub fn kernel(&self, name: &str) -> Kernel {
        let (parts, run, key_heads) = (self.parts(), self.run(), self.keys[0]);
        let (blocks, room) =
            (self.tiles() * key_heads * parts, run * (self.pitch(0) + self.pitch(1)));
        Kernel::new(name, [blocks, WARPS * LANES], room, |shared| {
            let bases = self.places.map(|place| Global::parameter().plus(place.start));
            // Later tiles see more keys, and so start first.
            let tile = self.tile(Int::from(self.tiles() - 1) - Int::block() / (key_heads * parts));
            let masks = Vec::from_iter(self.masks.iter().map(|_| Global::parameter()));
            let sinks = self.has_sinks.then(Global::parameter);
            let (output, part) = (Global::parameter(), Int::block() % parts);
            let (key_head, rooms) =
                (Int::block() / parts % key_heads, [shared, shared.plus(run * self.pitch(0))]);
            let place = |at: usize, head: Int| {
                let [batch, heads, _] = self.places[at].strides;
                bases[at].at(tile.batch, batch).at(head, heads)
            };
            tile.first.lt(tile.end).then(|| {
                let own = tile.first + Int::thread() / LANES * 16;
                let (has_rows, rows) = (
                    own.lt(tile.end),
                    [0, 8].map(|below| {
                        let number = own + Int::thread() % LANES / 4 + below;
                        let kept = number.min(tile.end - 1);
                        let (token, head) =
                            (kept / self.group(), key_head * self.group() + kept % self.group());
                        let (best, weight) = (Real::variable(LEAST), Real::variable(0.0));
                        if let Some(sinks) = sinks {
                            // One lane of the first part has its weight.
                            best.set(part.lt(1).select(
                                (sinks.at(head, 4).real(Float::F32) * LOG2_E).max(LEAST),
                                LEAST,
                            ));
                            weight.set(part.lt(1).and((Int::thread() % 4).lt(1)).select(1.0, 0.0));
                        }
                        Row { number, token, head, best, weight }
                    }),
                );
                let [earliest, latest] =
                    [tile.first, tile.end - 1].map(|it| self.seen(&tile, it / self.group()));
                let each =
                    ((latest[1] - earliest[0]).max(0) + (parts * run - 1)) / (parts * run) * run;
                let first = earliest[0] + part * each;
                let end = latest[1].min(first + each);
                let fetch = |side: usize, start: Int| {
                    start.lt(end).then(|| {
                        self.fetch(
                            side,
                            &tile,
                            [start, end],
                            place(1 + side, key_head),
                            rooms[side],
                        );
                    })
                };
                fetch(0, first);
                let queries = self.load_queries(
                    rows.each_ref()
                        .map(|it| place(0, it.head).at(it.token, self.places[0].strides[2])),
                );
                let sums = Vec::from_iter(
                    (0..self.widths[1].div_ceil(8)).map(|_| [0.0; 4].map(Real::variable)),
                );

                ptx::repeat(first, end, run, |start| {
                    ptx::await_copies();
                    fetch(1, start);
                    let mut weights = Vec::new();
                    has_rows.then(|| {
                        let scores = self.masked(
                            self.scores(&queries, rooms[0]),
                            (&tile, &rows),
                            &masks,
                            start,
                        );
                        let is_edge = start.lt(latest[0]).or(earliest[1].min(end).lt(start + run));
                        is_edge.then(|| self.hide(&scores, (&tile, &rows), [start, end]));
                        weights = self.weigh(&scores, &rows, &sums);
                    });
                    ptx::await_copies();
                    fetch(0, start + run);
                    has_rows.then(|| self.mix(&weights, rooms[1], &sums));
                });
                rows.iter()
                    .enumerate()
                    .for_each(|row| self.store(row, &tile, &sums, (output, part)));
            });
        })
    }

    fn tile(&self, index: Int) -> Tile {
        let clamped = |it: Int| it.min(FARTHEST).max(Int::from(0) - FARTHEST);
        if let Order::Paged { row, .. } = self.order {
            let [first, end, sequence, offset] = Global::parameter().at(index, 16).words();
            let pages = Some(Global::parameter().at(sequence, 4 * row));
            return Tile { first, end, batch: 0.into(), offset: clamped(offset), pages };
        }
        let (rows, each) = (self.queries[2] * self.group(), self.tiles() / self.queries[0]);
        let (first, batch) = (index % each * TILE, index / each);
        let offset = match self.order {
            Order::Causal { .. } => clamped(Global::parameter().at(batch, 4).unsigned(4)),
            _ => 0.into(),
        };
        Tile { first, end: (first + TILE).min(rows), batch, offset, pages: None }
    }

    /// The first position that a token sees, and the end.
    fn seen(&self, tile: &Tile, token: Int) -> [Int; 2] {
        let [reach, window] = self.reach();
        if let Order::All = self.order {
            return [0, reach].map(|it| Int::from(it).variable());
        }
        let end = token + tile.offset + 1;
        [(end - window).max(0), end.min(reach)]
    }

    /// Starts to copy a run of keys or of values, with zeros past the end and past their width.
    fn fetch(&self, side: usize, tile: &Tile, [start, end]: [Int; 2], from: Global, room: Shared) {
        let (chunks, padded) = (self.bytes(side) / CHUNK, 2 * self.steps(side));
        let (key, member) = (Int::thread() / COPIERS, Int::thread() % COPIERS);
        let room = room.at(key, self.pitch(side)).at(member, CHUNK);
        for below in (0..self.run()).step_by(WARPS * LANES / COPIERS) {
            let position = start + key + below;
            let (is_inside, mut cell) = (position.lt(end), position.min(end - 1));
            if let (Order::Paged { page, .. }, Some(pages)) = (self.order, tile.pages) {
                let number = pages.at(cell / page, 4).unsigned(4);
                cell = number.max(0).min(self.keys[1] / page - 1) * page + cell % page;
            }
            let row = from.at(cell, self.places[1 + side].strides[2]);
            for first in (0..padded).step_by(COPIERS) {
                let to = room.plus(below * self.pitch(side) + first * CHUNK);
                if first + COPIERS <= chunks {
                    to.copy(None, row.at(member, CHUNK).plus(first * CHUNK), is_inside);
                } else {
                    let chunk = member + first;
                    to.copy(
                        Some(chunk.lt(padded)),
                        row.at(chunk.min(chunks - 1), CHUNK),
                        is_inside.and(chunk.lt(chunks)),
                    );
                }
            }
        }
    }

    /// The left factors, whose words are in the order in which a lane gets those of the keys.
    fn load_queries(&self, rows: [Global; 2]) -> Vec<[Int; 4]> {
        let bytes = self.widths[0] * self.float.size();
        let (stride, apart) = if self.is_fp8 { (8, 4) } else { (4, CHUNK) };
        let rows = rows.map(|row| row.at(Int::thread() % 4, stride));
        let word = |first: usize, at: usize| match first + at / 2 * apart {
            offset if offset < bytes => rows[at % 2].plus(offset).unsigned(4).factor(self.float),
            _ => Int::from(0).variable(),
        };
        (0..bytes).step_by(2 * CHUNK).map(|first| from_fn(|at| word(first, at))).collect()
    }

    /// For each eight keys, two of them for both of the lane's rows.
    fn scores(&self, queries: &[[Int; 4]], room: Shared) -> Vec<[Real; 4]> {
        let lane = Int::thread() % LANES;
        let room = room.at(lane % 8 + lane / 16 * 8, self.pitch(0)).at(lane / 8 % 2, CHUNK);
        let mut scores = vec![[Real::from(0.0); 4]; self.run() / 8];
        for step in 0..self.steps(0) {
            for (sixteen, both) in scores.chunks_mut(2).enumerate() {
                let words =
                    room.plus(16 * sixteen * self.pitch(0) + 2 * step * CHUNK).matrices(false);
                for (sums, words) in both.iter_mut().zip(words.chunks(2)) {
                    let (first, keys) = match self.is_fp8 {
                        true => (
                            2 * step,
                            Vec::from_iter(
                                words
                                    .iter()
                                    .map(|&it| [[0, 1], [2, 3]].map(|bytes| widened(it, bytes))),
                            ),
                        ),
                        false => (step, vec![[0, 1].map(|at| words[at].factor(self.float))]),
                    };
                    for (&left, right) in queries[first..].iter().zip(keys) {
                        *sums = multiply(self.float, left, right, *sums);
                    }
                }
            }
        }
        scores
    }

    /// The position of one of the lane's scores.
    fn key(start: Int, eight: usize, at: usize) -> Int {
        start + Int::thread() % 4 * 2 + (8 * eight + at % 2)
    }

    /// Scaled and capped too.
    fn masked(
        &self,
        mut scores: Vec<[Real; 4]>,
        (tile, rows): (&Tile, &[Row; 2]),
        masks: &[Global],
        start: Int,
    ) -> Vec<[Real; 4]> {
        let (scale, units) = (self.scale * self.stored_factor(), LOG2_E / self.unit());
        for score in scores.as_flattened_mut() {
            *score = match self.cap {
                Some(cap) => {
                    sigmoid(*score * (2.0 * scale / cap)).times_plus(2.0, -1.0) * (cap * units)
                }
                None => *score * (scale * units),
            };
        }
        for (&(float, strides), mask) in self.masks.iter().zip(masks) {
            let [batch, head, query, key] = strides;
            let rows = rows
                .each_ref()
                .map(|it| mask.at(tile.batch, batch).at(it.head, head).at(it.token, query));
            for (eight, four) in scores.iter_mut().enumerate() {
                let cells = [0, 1].map(|at| Flash::key(start, eight, at).min(self.keys[1] - 1));
                let load = |row: Global| {
                    cells.map(|it| row.at(it, key).unsigned(float.map_or(1, Float::size)))
                };
                let upper = load(rows[0]);
                let words = [upper, if head + query == 0 { upper } else { load(rows[1]) }];
                for (score, &word) in four.iter_mut().zip(words.as_flattened()) {
                    *score = match float {
                        Some(float) => *score + word.widened(float)[0],
                        None => word.lt(1).select(f32::NEG_INFINITY, *score),
                    };
                }
            }
        }
        scores
    }

    /// Overwrites the scores of the keys that a row does not see, or that are another part's.
    fn hide(&self, scores: &[[Real; 4]], (tile, rows): (&Tile, &[Row; 2]), [start, end]: [Int; 2]) {
        let seen = rows
            .each_ref()
            .map(|it| self.seen(tile, it.token))
            .map(|[first, last]| [first - 1, last.min(end)]);
        for (index, &score) in scores.as_flattened().iter().enumerate() {
            let (key, [before, end]) = (Flash::key(start, index / 4, index), seen[index % 4 / 2]);
            score.set(before.lt(key).and(key.lt(end)).select(score, f32::NEG_INFINITY));
        }
    }

    /// Brings the sums to the new best scores, and gives the weights as left factors.
    fn weigh(&self, scores: &[[Real; 4]], rows: &[Row; 2], sums: &[[Real; 4]]) -> Vec<[Int; 4]> {
        let mut weights = scores.to_vec();
        for (row, own) in rows.iter().zip([0..2, 2..4]) {
            let all = scores.iter().flat_map(|it| &it[own.clone()]);
            let best = all.fold(row.best, |best, &it| best.max(it)).across(1..4, Real::max);
            let factor = relative(row.best, best, self.unit());
            sums.iter().flat_map(|it| &it[own.clone()]).for_each(|&sum| sum.set(sum * factor));
            let mut total = row.weight * factor;
            for weight in weights.iter_mut().flat_map(|it| &mut it[own.clone()]) {
                *weight = relative(*weight, best, self.unit());
                total = total + *weight;
            }
            row.best.set(best);
            row.weight.set(total);
        }
        match self.float {
            Float::F32 => weights
                .iter()
                .map(|it| [0, 2, 1, 3].map(|at| it[at].0.factor(self.float)))
                .collect(),
            _ => weights
                .as_flattened()
                .chunks(8)
                .map(|it| from_fn(|at| it[2 * at].narrowed(it[2 * at + 1], self.float)))
                .collect(),
        }
    }

    /// Adds the run's values times their weights to the sums.
    fn mix(&self, weights: &[[Int; 4]], room: Shared, sums: &[[Real; 4]]) {
        let (lane, pitch, mut totals) = (Int::thread() % LANES, self.pitch(1), sums.to_vec());
        let room = match self.float {
            Float::F32 => room.at(lane % 4, 2 * pitch).at(lane / 4, 4),
            _ => room.at(lane % 16, pitch).at(lane / 16, CHUNK),
        };
        for (index, &left) in weights.iter().enumerate() {
            let room = room.plus(index * self.run() / weights.len() * pitch);
            let values =
                (0..self.steps(1)).map(|step| room.plus(2 * step * CHUNK)).flat_map(|place| {
                    if self.float == Float::F32 {
                        return vec![
                            [0, pitch]
                                .map(|below| place.plus(below).unsigned(4).factor(self.float)),
                        ];
                    }
                    let words = place.matrices(true);
                    let chunks = [[words[0], words[1]], [words[2], words[3]]];
                    match self.is_fp8 {
                        // A chunk's even features, and then its odd ones.
                        true => chunks
                            .iter()
                            .flat_map(|it| {
                                [[0, 2], [1, 3]].map(|bytes| it.map(|word| widened(word, bytes)))
                            })
                            .collect(),
                        false => chunks.into(),
                    }
                });
            for (total, right) in totals.iter_mut().zip(values) {
                *total = multiply(self.float, left, right, *total);
            }
        }
        sums.as_flattened()
            .iter()
            .zip(totals.as_flattened())
            .for_each(|(sum, &total)| sum.set(total));
    }

    fn store(
        &self,
        (at, row): (usize, &Row),
        tile: &Tile,
        sums: &[[Real; 4]],
        (output, part): (Global, Int),
    ) {
        let ([_, heads, tokens], width, parts) = (self.queries, self.widths[1], self.parts());
        let number = match self.heads_inside {
            true => (tile.batch * tokens + row.token) * heads + row.head,
            false => (tile.batch * heads + row.head) * tokens + row.token,
        };
        let (weight, member) = (row.weight.across(1..4, |a, b| a + b), Int::thread() % 4);
        let (is_own, factor) = (row.number.lt(tile.end), Real::from(self.stored_factor()));
        let (output, float, factor) = match parts {
            1 => (output.at(number, width * self.result.size()), self.result, mean(factor, weight)),
            _ => (output.at(number * parts + part, 4 * (width + 2)), Float::F32, factor),
        };
        if parts > 1 {
            output.plus(4 * width).store_pair(
                Some(is_own.and(member.lt(1))),
                [row.best, weight],
                float,
            );
        }
        for index in 0..sums.len() {
            let (feature, pair) = match self.is_fp8 {
                true => (
                    member * 4 + (index / 2 * 16 + index % 2 * 2),
                    [0, 1].map(|odd| sums[index / 2 * 2 + odd][2 * at + index % 2]),
                ),
                false => (member * 2 + 8 * index, [0, 1].map(|next| sums[index][2 * at + next])),
            };
            let guard =
                if 8 * (index + 1) > width { is_own.and(feature.lt(width)) } else { is_own };
            output.at(feature, float.size()).store_pair(
                Some(guard),
                pair.map(|it| it * factor),
                float,
            );
        }
    }
}

/// Two of a word's fp8 numbers as a pair of f16, over [`FP8_FACTOR`]. Older cards have no instruction for it.
fn widened(word: Int, [low, high]: [usize; 2]) -> Int {
    let bytes = word.bytes(0, 0x0404 | low << 4 | high << 12);
    bytes & 0x8000_8000 | bytes >> 1 & 0x3f80_3f80
}
